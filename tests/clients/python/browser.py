"""Drives a node's console in headless Chromium, for the tests and the benchmark."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page, ViewportSize, expect, sync_playwright

TIMEOUT_MS = 120_000
WIDE = ViewportSize(width=1280, height=860)
NARROW = ViewportSize(width=390, height=800)
# These keep Chromium off the network: it makes no background requests, and resolves no host name.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Console:
    """A browser page on the console, with the steps and checks that the scenarios share."""

    page: Page
    origin: str
    screenshots: Path | None
    # Uncaught exceptions, logged errors such as content security policy violations, alerts that a script opened, and
    # requests to other origins. Any of these fails the scenario.
    errors: list[str] = field(default_factory=list)

    def call(self, method: str, path: str, body: object = None) -> Any:  # noqa: ANN401
        """Calls the API from outside the browser."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.origin}/v1/{path}", data, method=method)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    def open(self, route: str, title: str) -> None:
        """Loads a page from scratch, so that everything it shows comes from its URL."""
        self.page.goto("about:blank")
        self.page.goto(f"{self.origin}/#/{route}")
        self.expect_page(title)

    def expect_page(self, title: str) -> None:
        expect(self.page.locator("#page:not([aria-busy]) h1")).to_have_text(title)

    def rows(self, table: str) -> Locator:
        return self.page.get_by_role("table", name=table).locator("tbody tr")

    def records(self) -> Locator:
        return self.page.locator(".records details")

    def press(self, name: str) -> None:
        """Clicks the named button in the open dialog, or on the page if no dialog is open."""
        self.scope().get_by_role("button", name=name, exact=True).click()

    def control(self, label: str) -> Locator:
        """Finds a form control by its visible label or its aria-label."""
        by_caption = self.scope().locator(f"label:has(> :text-is('{label}')) :is(input, select, textarea)")
        return by_caption.or_(self.scope().locator(f"[aria-label='{label}']")).last

    def scope(self) -> Locator:
        """Returns the open dialog, or the page's body if no dialog is open."""
        dialog = self.page.locator("dialog[open]")
        return dialog if dialog.count() else self.page.locator("body")

    def expect_done(self, notice: str) -> None:
        """Waits until a dialog's action has shown this notice, the dialog has closed and the page has loaded."""
        expect(self.page.locator("#notice")).to_contain_text(notice)
        expect(self.page.locator("dialog, #page[aria-busy]")).to_have_count(0)

    def check_layout(self, name: str) -> None:
        """Checks that the page fits a wide window and a narrow one, and takes screenshots if they are wanted."""
        for size, label in ((NARROW, "narrow"), (WIDE, "wide")):
            self.page.set_viewport_size(size)
            if self.screenshots:
                self.page.screenshot(path=self.screenshots / f"{name}-{label}.png")
            width = self.page.evaluate("document.documentElement.scrollWidth")
            assert width <= size["width"], f"{name} is {width} pixels wide in a {label} window"


@contextmanager
def open_console(chromium: str, address: str, screenshots: Path | None = None) -> Iterator[Console]:
    """Starts Chromium, and on exit fails if the page has had any error."""
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        page = browser.new_context(viewport=WIDE).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        console = Console(page, f"http://{address}", screenshots)

        def record_error(is_error: bool, what: str) -> None:
            if is_error:
                console.errors.append(what)

        page.on("pageerror", lambda error: record_error(True, f"{error.message}\n{error.stack}"))
        page.on("dialog", lambda dialog: record_error(True, f"a script opened {dialog.message}"))
        page.on("console", lambda log: record_error(log.type == "error" and "Failed to load" not in log.text, log.text))
        page.on("request", lambda request: record_error(not request.url.startswith(console.origin), request.url))
        try:
            yield console
        finally:
            assert not console.errors, console.errors
