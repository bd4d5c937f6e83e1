"""The browser test of the console's Tables pages. `tests/suite/http/console_tables.rs` makes the tables.

console_tables.py CHROMIUM HTTP_ADDRESS [SCREENSHOT_DIRECTORY]
"""

import base64
import re
import sys
from pathlib import Path

from playwright.sync_api import Locator, expect

from browser import Console, open_console

ANY = re.compile(".+")


def log_in(console: Console, user: str) -> None:
    """Names are passwords too."""
    login = base64.b64encode(f"{user}:{user}".encode()).decode()
    console.page.context.set_extra_http_headers({"authorization": f"Basic {login}"})


def tile(console: Console, label: str) -> Locator:
    return console.page.locator(f".tiles > div:has(dt:text-is('{label}')) dd")


def listing(console: Console) -> None:
    page, tables = console.page, console.rows("tables")
    console.open("topics", "Topics")
    page.get_by_role("link", name="Tables").click()
    expect(tables).to_contain_text(["clicks cannot go on", "new not synced yet", "orders", "orders.latest upsert"])
    expect(tables.nth(2).locator("td")).to_have_text(["orders", "orders", "3", ANY, "1", "2", ANY])
    expect(page.locator(".heading")).to_contain_text("4 tables · 1 cannot go on")
    console.check_layout("tables")

    # The topic that has the name `clicks` now is not the table's, so neither links to the other.
    expect(tables.first.get_by_role("link")).to_have_count(1)
    with page.expect_response(lambda response: "v1/tables" in response.url and "clicks" in response.url) as answer:
        console.open("topics/clicks", "clicks")
    assert answer.value.json() == []
    console.open("topics/orders", "orders")
    expect(page.locator(".heading a")).to_have_text(["new", "orders", "orders.latest"])
    page.locator(".heading").get_by_role("link", name="orders", exact=True).click()


def one_table(console: Console) -> None:
    page, code = console.page, console.page.locator("pre.schema")
    expect(tile(console, "Behind by")).to_contain_text("2 records still to come")
    expect(tile(console, "Rows")).to_have_text("3")
    expect(tile(console, "Stayed raw").locator("strong")).to_have_text("1")
    expect(console.rows("columns").filter(has_text="total")).to_contain_text("double")
    expect(console.rows("columns").filter(has_text="<img src=x onerror=alert(1)>")).to_have_count(1)
    expect(page.locator("#page :is(img, script)")).to_have_count(0)
    expect(code).to_contain_text(f"ENDPOINT '{console.origin}/iceberg'")
    expect(code).to_contain_text("PASSWORD")
    console.check_layout("table")

    for choice in ("Polars", "Path"):
        console.press(choice)
    page.reload()
    expect(code).to_contain_text('/tables/orders")')
    expect(code).to_contain_text("pl.scan_iceberg")
    expect(page.locator("[aria-pressed=true]")).to_have_text(["Polars", "Path"])


def troubles(console: Console) -> None:
    page = console.page
    console.open("tables/clicks", "clicks")
    expect(page.locator(".problem")).to_contain_text("This table cannot go on")
    console.check_layout("table-problem")
    page.emulate_media(color_scheme="dark")
    console.check_layout("table-problem-dark")
    page.emulate_media(color_scheme="light")
    console.open("tables/orders.latest", "orders.latest")
    expect(page.locator(".warning").filter(has_text="key")).to_have_count(1)
    console.open("tables/new", "new")
    expect(page.locator(".warning")).to_contain_text("before its first sync")
    console.check_layout("table-new")
    console.open("tables/nope", "Not found")
    page.get_by_role("link", name="Go to the tables").click()
    console.expect_page("Tables")


def limited(console: Console) -> None:
    """`ann` may describe the topic `orders`, and `bob` may do nothing."""
    page = console.page
    log_in(console, "ann")
    console.open("tables", "Tables")
    expect(console.rows("tables")).to_have_count(3)
    console.open("tables/orders", "orders")
    expect(tile(console, "Rows")).to_have_text("3")
    expect(page.locator(".empty:visible")).to_contain_text("you may not read")
    expect(page.locator("section:visible")).to_have_count(0)
    log_in(console, "bob")
    console.open("tables", "Tables")
    expect(page.locator(".empty")).to_contain_text("no tables that you may see")
    console.check_layout("no-tables")


def main() -> None:
    chromium, address, *screenshots = sys.argv[1:]
    with open_console(chromium, address, Path(screenshots[0]) if screenshots else None) as console:
        log_in(console, "root")
        for scenario in (listing, one_table, troubles, limited):
            scenario(console)


if __name__ == "__main__":
    main()
