"""Browser tests of the console's Schemas pages. `tests/suite/http/console_schemas.rs` registers the schemas.

console_schemas.py CHROMIUM HTTP_ADDRESS SCENARIO [SCREENSHOT_DIRECTORY]
"""

import json
import sys
from pathlib import Path

from playwright.sync_api import expect

from browser import Console, open_console

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;/?#%"


def browse(console: Console) -> None:
    page, subjects = console.page, console.rows("subjects")
    console.open("", "Overview")
    page.get_by_role("link", name="Schemas").click()
    expect(subjects).to_contain_text([MARKUP, "Address", "gone", "orders-eu-value", "orders-key", "orders-value"])
    expect(subjects.filter(has_text="gone")).to_contain_text("deleted")
    expect(subjects.last.locator("td")).to_contain_text(["orders-value", "Avro", "3"])
    console.check_layout("subjects")
    page.keyboard.type("/S-VAL")
    page.reload()
    expect(subjects).to_have_count(1)

    console.open("topics/orders", "orders")
    expect(page.locator(".heading a")).to_have_text(["orders-key", "orders-value"])
    console.check_layout("topic-subjects")
    page.get_by_role("link", name="orders-value").click()
    versions(console)
    markup(console)

    console.open("schemas/orders-eu-value?version=2&compare=1", "orders-eu-value")
    expect(page.locator(".heading")).to_contain_text("Protobuf")
    expect(page.locator(".tiles")).to_contain_text("Backward")
    expect(page.locator(".diff ins")).to_have_text(["string note = 2;"])
    console.open("schemas/gone", "gone")
    expect(page.locator(".heading")).to_contain_text("This subject has been deleted")
    console.open("schemas/orders-value?version=9", "Not found")
    console.open("schemas/orders", "Not found")
    page.get_by_role("link", name="Go to the schemas").click()
    console.expect_page("Schemas")


def versions(console: Console) -> None:
    page, schema = console.page, console.page.locator("pre.schema")
    console.expect_page("orders-value")
    expect(page.locator(".tiles")).to_contain_text("Full, transitive")
    expect(console.rows("versions")).to_contain_text(["Version 3", "Version 2", "Version 1 deleted"])
    # A number that JavaScript would round must be shown as it was registered.
    expect(schema).to_contain_text('"default": 9007199254740993')
    assert [field["name"] for field in json.loads(schema.inner_text())["fields"]] == ["id", "state", "ship", "total"]
    console.check_layout("subject")

    console.control("Version").focus()
    for key in ("Tab", "End"):
        page.keyboard.press(key)
    expect(schema.locator("del")).to_contain_text(['"name": "coupon"'])
    expect(schema.locator("ins")).to_contain_text(["Address, version 1", '"name": "ship"', '"name": "total"'])
    changes = schema.inner_text()
    page.reload()
    expect(schema).to_have_text(changes, use_inner_text=True)
    expect(schema.locator("em").first).to_contain_text("unchanged line")
    console.check_layout("subject-changes")
    page.emulate_media(color_scheme="dark")
    console.check_layout("subject-changes-dark")
    page.emulate_media(color_scheme="light")
    page.go_back()
    expect(page.locator(".diff")).to_have_count(0)

    page.get_by_role("link", name="Since 2").click()
    expect(page.locator(".note")).to_contain_text("From version 2 to version 3: 5 lines added and 0 removed.")
    console.control("Compare with").select_option("3")
    expect(page.locator(".empty")).to_contain_text("have the same text")
    page.get_by_role("link", name="Address, version 1").first.click()
    console.expect_page("Address")


def markup(console: Console) -> None:
    page = console.page
    console.open("schemas", "Schemas")
    page.get_by_role("link", name=MARKUP).click()
    console.expect_page(MARKUP)
    assert json.loads(page.locator("pre.schema").inner_text())["title"] == f"{MARKUP} 2"
    page.get_by_role("link", name="Since 1").click()
    expect(page.locator(".diff del")).to_contain_text("<script>alert(2)</script>")
    page.reload()
    console.expect_page(MARKUP)
    expect(page.locator("#page :is(img, script)")).to_have_count(0)
    console.check_layout("subject-markup")


def limited(console: Console) -> None:
    """`ann` may read `orders-value` and describe `orders-key`, and `bob` may do nothing. Names are passwords too."""
    page = console.page
    page.context.set_extra_http_headers({"authorization": "Basic YW5uOmFubg=="})
    console.open("schemas", "Schemas")
    expect(console.rows("subjects")).to_have_count(2)
    expect(console.rows("subjects").locator("td.name")).to_have_text(["orders-key", "orders-value"])
    page.get_by_role("link", name="orders-value").click()
    expect(page.locator("pre.schema")).to_contain_text("string")
    console.check_layout("subject-limited")
    for subject in ("orders-key", "secret-value"):
        console.open(f"schemas/{subject}", "This page cannot be shown")
        expect(page.locator("#page")).to_contain_text("lacks the right")

    page.context.set_extra_http_headers({"authorization": "Basic Ym9iOmJvYg=="})
    console.open("schemas", "Schemas")
    expect(page.locator(".empty")).to_contain_text("no subjects that you may see")
    expect(page.locator(".command")).to_have_text(f"{console.origin}/registry")
    console.check_layout("no-subjects")


def main() -> None:
    chromium, address, scenario, *screenshots = sys.argv[1:]
    with open_console(chromium, address, Path(screenshots[0]) if screenshots else None) as console:
        {"browse": browse, "limited": limited}[scenario](console)


if __name__ == "__main__":
    main()
