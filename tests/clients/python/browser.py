"""Headless Chromium on a node's console, for the tests and the benchmark."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page, ViewportSize, expect, sync_playwright

PATIENCE_MS = 120_000
WIDE = ViewportSize(width=1280, height=860)
NARROW = ViewportSize(width=390, height=800)
# It calls nobody of its own accord, and no name resolves.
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
    page: Page
    origin: str
    screenshots: Path | None
    # Scripts that failed, rules of the page that were broken, and requests that went elsewhere.
    mishaps: list[str] = field(default_factory=list)

    def call(self, method: str, path: str, body: object = None) -> Any:  # noqa: ANN401
        """Calls the API from outside the browser."""
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(urllib.request.Request(f"{self.origin}/v1/{path}", data, method=method)) as answer:
            return json.loads(answer.read() or "null")

    def open(self, place: str, title: str) -> None:
        """Loads a page afresh, so that all it shows comes from its URL."""
        self.page.goto("about:blank")
        self.page.goto(f"{self.origin}/#/{place}")
        self.expect_page(title)

    def expect_page(self, title: str) -> None:
        expect(self.page.locator("#page:not([aria-busy]) h1")).to_have_text(title)

    def rows(self, table: str) -> Locator:
        return self.page.get_by_role("table", name=table).locator("tbody tr")

    def records(self) -> Locator:
        return self.page.locator(".records details")

    def press(self, name: str) -> None:
        """A button of the open dialog, or else of the page."""
        self.scope().get_by_role("button", name=name, exact=True).click()

    def control(self, label: str) -> Locator:
        by_caption = self.scope().locator(f"label:has(> :text-is('{label}')) :is(input, select, textarea)")
        return by_caption.or_(self.scope().locator(f"[aria-label='{label}']")).last

    def scope(self) -> Locator:
        dialog = self.page.locator("dialog[open]")
        return dialog if dialog.count() else self.page.locator("body")

    def expect_done(self, notice: str) -> None:
        expect(self.page.locator("#notice")).to_contain_text(notice)
        expect(self.page.locator("dialog, #page[aria-busy]")).to_have_count(0)

    def look(self, name: str) -> None:
        """Checks that the page fits a wide window and a narrow one, and takes screenshots if they are wanted."""
        for size, label in ((NARROW, "narrow"), (WIDE, "wide")):
            self.page.set_viewport_size(size)
            if self.screenshots:
                self.page.screenshot(path=self.screenshots / f"{name}-{label}.png")
            width = self.page.evaluate("document.documentElement.scrollWidth")
            assert width <= size["width"], f"{name} is {width} pixels wide in a {label} window"


@contextmanager
def visit(chromium: str, address: str, screenshots: Path | None = None) -> Iterator[Console]:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        page = browser.new_context(viewport=WIDE).new_page()
        page.set_default_timeout(PATIENCE_MS)
        console = Console(page, f"http://{address}", screenshots)

        def note(is_mishap: bool, what: str) -> None:
            if is_mishap:
                console.mishaps.append(what)

        page.on("pageerror", lambda error: note(True, f"{error.message}\n{error.stack}"))
        page.on("dialog", lambda dialog: note(True, f"a script opened {dialog.message}"))
        page.on("console", lambda line: note(line.type == "error" and "Failed to load" not in line.text, line.text))
        page.on("request", lambda request: note(not request.url.startswith(console.origin), request.url))
        try:
            yield console
        finally:
            assert not console.mishaps, console.mishaps
