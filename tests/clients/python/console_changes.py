"""Browser tests of the dialogs that can remove data. `tests/suite/http/console_changes.rs` starts the nodes.

console_changes.py CHROMIUM SCENARIO HTTP_ADDRESS...
"""

import sys
import time

from playwright.sync_api import Locator, expect

from browser import Console, open_console

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS


def preview(console: Console) -> Locator:
    return console.page.locator("dialog .preview")


def dialog_error(console: Console) -> Locator:
    return console.page.locator("dialog [role=alert]")


def losses(console: Console, _others: list[str]) -> None:
    """Checks that each dialog previews what would be lost. The node runs with `--default-retention 30d`."""
    for step in (new_topic, settings, holds, resets, restores, concurrent_changes):
        step(console)


def new_topic(console: Console) -> None:
    console.open("topics", "Topics")
    console.press("New topic")
    expect(console.page.locator("dialog")).to_be_visible()
    expect(console.control("Retention")).to_have_attribute("placeholder", "30d, this node's default")
    console.control("Name").fill("t")
    console.control("Partitions").fill("2")
    console.control("Retention").fill("0d")
    console.press("Create")
    expect(preview(console)).to_contain_text("new records will be removed almost at once")
    console.control("Retention").fill("for ever")
    console.press("Create")
    console.expect_page("t")
    expect(console.page.locator(".heading")).to_contain_text("Kept: for ever")


def settings(console: Console) -> None:
    """Each partition gets 600 records that are three days old. A tenth have no key, and the rest share nine keys."""
    page, timestamp = console.page, int(time.time() * 1000) - 3 * DAY_MS
    records = [
        {"partition": n % 2, "key": str(n // 2 % 10) if n // 2 % 10 else None, "value": "v", "timestamp": timestamp}
        for n in range(1200)
    ]
    console.call("POST", "topics/t/records", records)
    console.call("POST", "groups/g/offsets", {"topic": "t", "to": 100, "partition": 0})
    console.open("topics/t?tab=settings", "t")
    console.press("Change cleanup.policy")
    console.control("Value").fill("compact")
    # This clicks Confirm the moment that it appears, as the second click of a double click could.
    page.evaluate(
        """() => new MutationObserver((_, observer) => {
            const button = document.querySelector("dialog .actions button:last-child");
            if (button.textContent !== "Confirm") return;
            observer.disconnect();
            button.click();
        }).observe(document.querySelector("dialog"), { childList: true, subtree: true })"""
    )
    console.scope().get_by_role("button", name="Change").dblclick()
    for expected in ("1,182 records in 2 partitions of t", "120 records with no key", "g will lose 491 unread records"):
        expect(preview(console)).to_contain_text(expected)
    expect(page.get_by_role("button", name="Confirm")).to_be_enabled()
    assert console.call("GET", "topics/t")["config"]["cleanup.policy"] == "delete"
    console.check_layout("compaction-preview")
    console.press("Cancel")

    # Another operator changes the topic under the page.
    config = {"cleanup.policy": "compact", "min.compaction.lag.ms": 7 * DAY_MS, "retention.ms": DAY_MS}
    console.call("PATCH", "topics/t", {"config": config})
    expect(console.rows("settings").first).to_contain_text("Not in force, because cleanup.policy lacks delete")
    console.press("Change min.compaction.lag.ms")
    console.control("Value").fill("1d")
    console.press("Change")
    expect(preview(console)).to_contain_text("1,062 records that a later one with the same key replaces")
    console.press("Cancel")
    console.call("PATCH", "topics/t", {"config": {"cleanup.policy": "delete"}})


def holds(console: Console) -> None:
    page, held_seconds = console.page, 3 * 86_400 + 45 * 60
    console.call("PUT", "groups/g/hold", {"max": "3d 45m"})
    console.open("groups/g", "g")
    console.press("Change hold")
    expect(console.control("At most")).to_have_value("3d 45m")
    console.press("Hold")
    console.expect_done("Retention waits")
    assert console.call("GET", "groups/g")["hold_seconds"] == held_seconds

    console.press("Change hold")
    console.control("At most").fill("soon")
    console.press("Hold")
    expect(dialog_error(console)).to_contain_text("At most: ")
    console.control("At most").fill("1d")
    console.press("Hold")
    expect(preview(console)).to_contain_text("The group g will lose 1,100 unread records")
    assert console.call("GET", "groups/g")["hold_seconds"] == held_seconds
    console.press("Cancel")
    for action, expected in (("Release", "g will lose 1,100 unread"), ("Delete", "1,200 records in 2 partitions of t")):
        console.press(action)
        expect(preview(console)).to_contain_text(expected)
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)


def resets(console: Console) -> None:
    console.call("PATCH", "topics/t", {"config": {"retention.ms": -1}})
    console.press("Reset offsets")
    console.control("Move to").select_option("end")
    console.press("Preview")
    expect(preview(console)).to_contain_text("The group g will pass over 1,100 unread records")
    expect(console.rows("new offsets").nth(0).locator("td")).to_have_text(["0", "100", "600", "600"])
    expect(console.rows("new offsets").nth(1).locator("td")).to_have_text(["1", "no commit", "600", "600"])
    console.check_layout("reset-preview")
    console.control("Move to").select_option("")
    console.control("Offset or time").fill("6,000")
    console.press("Preview")
    expect(dialog_error(console)).to_contain_text("Offset or time: the offset is past the end")
    expect(dialog_error(console)).to_contain_text("move to the head")

    console.control("Offset or time").fill("5")
    console.press("Preview")
    expect(preview(console)).to_contain_text("2 partitions of 2 will move")
    console.call("DELETE", "groups/g")
    console.press("Confirm")
    expect(dialog_error(console)).to_have_text("This group has been deleted.")
    assert [group["group"] for group in console.call("GET", "groups")] == ["late"]

    console.open("groups/late", "late")
    console.press("Reset offsets")
    console.control("Move to").select_option("")
    console.control("Offset or time").fill("2020-01-01")
    console.press("Preview")
    expect(preview(console)).to_contain_text("In 1 partition that place is no longer kept")


def restores(console: Console) -> None:
    console.open("topics/t", "t")
    console.press("Delete")
    expect(preview(console)).to_contain_text("1,200 records in 2 partitions of t will go with it")
    console.press("Delete")
    console.expect_page("Topics")
    console.call("POST", "topics/t/records", {"value": "newer"})
    console.call("DELETE", "topics/t")
    console.open("topics", "Topics")
    console.rows("deleted").filter(has_text="1,200").get_by_role("button").click()
    console.press("Restore")
    console.expect_page("t")
    expect(console.page.locator(".tiles")).to_contain_text("1,200")


def concurrent_changes(console: Console) -> None:
    """Someone else acts between each preview and its confirmation."""
    old = [{"value": "v", "timestamp": int(time.time() * 1000) - 3 * DAY_MS}] * 100
    console.call("POST", "topics/busy/records", old)
    console.call("POST", "groups/reader/offsets", {"topic": "busy", "to": "start"})
    console.open("groups/reader", "reader")
    console.press("Reset offsets")
    console.control("Move to").select_option("")
    console.control("Offset or time").fill("1d 4h")
    console.press("Preview")
    expect(preview(console)).to_contain_text("will pass over 100 unread records")
    console.call("POST", "topics/busy/records", old)
    console.press("Confirm")
    console.expect_done("Reset")
    assert console.call("GET", "groups/reader")["lag"] == 100

    console.call("PUT", "groups/reader/hold", {"max": "30d"})
    console.open("topics/busy?tab=settings", "busy")
    console.press("Change retention.ms")
    console.control("Value").fill("1d")
    console.press("Change")
    expect(preview(console)).to_contain_text("100 unread records that only a hold keeps")
    console.call("DELETE", "groups/reader/hold")
    console.press("Confirm")
    expect(dialog_error(console)).to_contain_text("This has changed since it was shown")
    expect(preview(console)).to_contain_text("reader will lose 100 unread records")

    def replace_topic_and_press(action: str) -> None:
        console.call("DELETE", "topics/busy")
        console.call("POST", "topics/busy/records", old)
        console.press(action)
        expect(dialog_error(console)).to_contain_text("another has taken its name")
        assert console.call("GET", "topics/busy")["config"]["retention.ms"] == str(30 * DAY_MS)
        console.press("Cancel")

    replace_topic_and_press("Confirm")
    console.open("topics/busy", "busy")
    console.press("Delete")
    expect(preview(console)).to_contain_text("100 records")
    replace_topic_and_press("Delete")


def permissions(console: Console, others: list[str]) -> None:
    """The user `ann` may read and write the topic `t` and read the group `g`, and `root` is an admin."""
    page = console.page
    buttons = page.locator("#page :is(.heading, tbody) button")
    page.context.set_extra_http_headers({"authorization": "Basic YW5uOmFubg=="})
    console.open("topics", "Topics")
    expect(buttons).to_have_count(0)
    console.open("topics/t", "t")
    expect(buttons).to_have_text(["Produce"])
    expect(page.locator("nav.tabs a")).to_have_text(["Records", "Partitions", "Groups"])
    console.open("groups/g", "g")
    expect(buttons).to_have_text(["Reset offsets", "Reset"])

    page.context.set_extra_http_headers({"authorization": "Basic cm9vdDpyb290"})
    console.open("topics", "Topics")
    expect(buttons).to_have_text(["New topic", "Restore"])
    console.origin = f"http://{others[0]}"
    for route, title in (("topics", "Topics"), ("topics/t?tab=settings", "t"), ("groups/g", "g")):
        console.open(route, title)
        expect(page.locator(".heading")).to_contain_text("This node is not a writer")
        expect(buttons).to_have_count(0)


if __name__ == "__main__":
    chromium, scenario, address, *other_addresses = sys.argv[1:]
    with open_console(chromium, address) as opened:
        {"losses": losses, "permissions": permissions}[scenario](opened, other_addresses)
