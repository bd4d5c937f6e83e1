"""Browser tests of a topic's Records tab. `tests/suite/http/console_records.rs` starts the nodes for each scenario.

console_records.py CHROMIUM SCENARIO HTTP_ADDRESS
"""

import base64
import json
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from playwright.sync_api import Locator, Route, expect

from browser import Console, open_console

NEW_YEAR_MS = 1_767_225_600_000
FROM_IS_GONE = "The place in From is no longer kept"
UNREAD_ARE_GONE = "removed records before this page could read them"


def ask_test_to(step: str) -> None:
    """Asks the Rust test, over stdout, to do something to the store or the nodes, and waits until it has."""
    print(step, flush=True)
    sys.stdin.readline()


def numbered(numbers: Iterable[int], partitions: int, **fields: object) -> list[dict[str, Any]]:
    """Makes a record for each number n, with the value n, a time n seconds into 2026, and partition n % partitions."""
    return [
        {"partition": n % partitions, "timestamp": NEW_YEAR_MS + 1000 * n, "value": str(n), **fields} for n in numbers
    ]


def create(console: Console, topic: str, partitions: int, records: list[dict[str, Any]]) -> None:
    console.call("POST", "topics", {"name": topic, "partitions": partitions})
    if records:
        console.call("POST", f"topics/{topic}/records", records)


def column(console: Console, title: str) -> Locator:
    position = ["Time", "Partition", "Offset", "Key", "Value"].index(title) + 1
    return console.records().locator(f"summary > :nth-child({position})")


def expect_values(console: Console, values: Iterable[object]) -> None:
    expect(column(console, "Value")).to_have_text([str(value) for value in values])


def status(console: Console) -> Locator:
    return console.page.locator(".status")


def warning(console: Console) -> Locator:
    return console.page.locator("[role=alert] .warning")


def fill_in(form: Locator, fields: dict[str, str]) -> None:
    """Sets the named fields and empties the rest. It skips fields that are already right, since typing is slow."""
    found = form.locator("label").evaluate_all("all => all.map(el => [el.firstChild.textContent, el.control.value])")
    for label, value in found:
        if value != fields.get(label, ""):
            form.locator(f"label:has(> :text-is('{label}')) > :is(input, textarea)").fill(fields.get(label, ""))


def search_for(console: Console, view: str = "Newest", **fields: str) -> None:
    """Searches in a view with the named fields filled in and the others empty."""
    form = console.page.locator("form.query")
    fill_in(form, fields)
    form.get_by_text(view, exact=True).press("Enter")


def live(console: Console) -> None:
    catch_up_and_produce(console)
    resume_between_event_ids(console)
    resume_after_a_trim(console)
    resume_after_silence(console)


def catch_up_and_produce(console: Console) -> None:
    # These records are more than the page buffers during a catch-up, and more than a node sends in one round.
    create(console, "t", 12, numbered(range(3000), 12, headers=[{"key": "padding", "value": "x" * 7500}]))
    console.open("topics/t?view=live&from=start", "t")
    expect(status(console)).to_contain_text("Live. 3,000 records so far; the newest 200 are kept.")
    expect_values(console, range(2999, 2799, -1))

    # A record that has just come is shown on top, however old its timestamp is.
    console.call("POST", "topics/t/records", {"value": "backfill", "timestamp": "2020-01-01"})
    expect_values(console, ["backfill", *range(2999, 2800, -1)])

    search_for(console, "Live")
    expect(status(console)).to_contain_text("Live. Waiting for records.")
    console.call("POST", "topics/t/records", {"value": "first"})
    expect_values(console, ["first"])
    console.press("Produce")
    console.control("Value").fill("second")
    console.press("Produce")
    console.expect_done("Stored in partition")
    expect_values(console, ["second", "first"])
    expect(console.page.locator(".tiles")).to_contain_text("3,003")

    console.press("Pause")
    console.press("Add partitions")
    console.control("New total").fill("13")
    console.press("Add")
    console.expect_done("13 partitions")
    console.call("POST", "topics/t/records", {"value": "third", "partition": 12})
    expect(status(console)).to_contain_text("Paused. 3 records so far.")
    expect_values(console, ["second", "first"])
    console.press("Resume")
    expect_values(console, ["third", "second", "first"])

    console.call("DELETE", "topics/t")
    expect(status(console)).to_contain_text("This topic has been deleted.")
    console.call("POST", "topics/t/restore", {})
    console.call("POST", "topics/t/records", {"value": "fourth"})
    console.press("Try again")
    expect_values(console, ["fourth", "third", "second", "first"])

    console.call("DELETE", "topics/t")
    expect(status(console)).to_contain_text("This topic has been deleted.")
    create(console, "t", 13, [])
    console.press("Try again")
    expect(status(console)).to_contain_text("a newer one has its name. Press Search")


@contextmanager
def outage(console: Console, topic: str, cut_at: str | None = None) -> Iterator[None]:
    """Opens the Live view, and answers its reconnections with a proxy's 502 until the block ends.

    The first connection delivers the existing records, or is cut off in the middle of the text `cut_at`.
    """
    has_begun, is_over = False, False

    def respond(route: Route) -> None:
        nonlocal has_begun
        if is_over:
            route.continue_()
        elif has_begun:
            route.fulfill(status=502, content_type="text/html", body="Bad Gateway")
        else:
            has_begun, text = True, route.fetch(url=f"{route.request.url}&wait=0s").text()
            end = len(text) if cut_at is None else text.index(cut_at) + len(cut_at) // 2
            route.fulfill(content_type="text/event-stream", body=text[:end])

    console.page.route(f"**/{topic}/tail?*", respond)
    console.open(f"topics/{topic}?view=live&from=start", topic)
    expect(status(console)).to_contain_text(re.compile(r"answered 502\. Reconnecting… \d+ records so far"))
    yield
    is_over = True


def resume_between_event_ids(console: Console) -> None:
    """With 130 partitions only the last of a series of events has an id, so the node repeats the whole series."""
    create(console, "many", 130, numbered(range(150), 130))
    with outage(console, "many", '"value":"70"'):
        assert 0 < console.records().count() < 150
    expect(status(console)).to_contain_text("Live. 150 records so far.")
    expect_values(console, range(149, -1, -1))


def resume_after_a_trim(console: Console) -> None:
    create(console, "trimmed", 2, numbered(range(4), 2))
    with outage(console, "trimmed"):
        expect_values(console, [3, 2, 1, 0])
        console.call("PATCH", "topics/trimmed", {"partitions": 3})
        console.call("POST", "topics/trimmed/records", numbered(range(6, 18), 3))
        ask_test_to("topic trim trimmed --before 3 --yes")
    expect(warning(console)).to_contain_text(UNREAD_ARE_GONE)
    expect(warning(console)).to_contain_text(" ".join(f"Partition {n} now starts at offset 3." for n in range(3)))
    expect_values(console, [17, 16, 15, 13, 12, 10, 9, 3, 2, 1, 0])


def resume_after_silence(console: Console) -> None:
    page = console.page
    create(console, "quiet", 1, numbered(range(2), 1))
    page.clock.install()
    console.open("topics/quiet?view=live&from=start", "quiet")
    expect(status(console)).to_contain_text("Live. 2 records so far.")
    with page.expect_request("**/tail?*") as again:
        page.clock.fast_forward(36_000)
    assert again.value.headers["last-event-id"].endswith(":0:2"), again.value.headers
    console.call("POST", "topics/quiet/records", numbered([2], 1))
    expect_values(console, [2, 1, 0])


def search(console: Console) -> None:
    find_what_is_shown(console)
    find_decoded(console)
    find_by_time(console)
    paste_and_mistype(console)
    search_removed_records(console)


def find_what_is_shown(console: Console) -> None:
    long_key = bytes(range(128, 228))
    keys = {"short": b"\xff\0A", "long": long_key, "letter": b"A", "lines": b"a\nb"}
    records = [{"key_base64": base64.b64encode(key).decode(), "value": value} for value, key in keys.items()]
    escaped = r'{"name":"M\u00fcller"}'
    create(console, "keys", 1, [*records, {"value": escaped}])
    # This gives the records a key index, which the searches by key then go through.
    ask_test_to("compact --gc-grace 0s")
    console.open("topics/keys?view=oldest", "keys")
    expect(console.records()).to_have_count(5)
    shown = column(console, "Key").all_text_contents()
    assert shown[0] == "ff 00 41", shown
    console.records().nth(1).locator("summary").click()
    console.page.locator("pre.hex").select_text()
    copied = console.page.evaluate("getSelection().toString()")
    assert bytes.fromhex(copied) == long_key, copied

    for view, fields, value in (
        ("Newest", {"Text": "Müller"}, escaped),
        ("Newest", {"Text": shown[1]}, "long"),
        ("Newest", {"Key": shown[0]}, "short"),
        ("Live", {"Key": copied, "From": "start"}, "long"),
        ("Live", {"Text": "Müller", "From": "start"}, escaped),
    ):
        search_for(console, view, **fields)
        expect_values(console, [value])

    for index, value in ((1, "long"), (3, "lines")):
        search_for(console, "Oldest")
        console.records().nth(index).locator("summary").click()
        console.page.get_by_role("link", name="Find records with this key").click()
        expect_values(console, [value])


def find_decoded(console: Console) -> None:
    fields = [{"name": "id", "type": "long"}, {"name": "name", "type": "string"}]
    body = {"schema": json.dumps({"type": "record", "name": "User", "fields": fields})}
    assert console.page.request.post(urljoin(console.page.url, "registry/subjects/u/versions"), data=body).ok
    # The first has the greatest long, which JavaScript would round.
    payloads = [b"\xfe" + b"\xff" * 8 + b"\x01\x06<b>", b"\x0e\x06Ann", b"\x0e"]
    encoded = [base64.b64encode(b"\0\0\0\0\1" + payload).decode() for payload in payloads]
    create(console, "users", 1, [{"key_base64": both, "value_base64": both} for both in encoded])
    ask_test_to("compact --gc-grace 0s")
    console.open("topics/users?view=oldest", "users")
    large, small = '{"id":9223372036854775807,"name":"<b>"}', '{"id":7,"name":"Ann"}'
    expect_values(console, [large, small, "00 00 00 00 01 0e"])
    for index, note in ((0, "User (schema 1)"), (2, "Not decoded, since it is not a value of its schema")):
        console.records().nth(index).locator("summary").click()
        expect(console.records().nth(index)).to_contain_text(note)
    expect(console.page.locator("pre.json").last).to_contain_text('"id": 9223372036854775807')
    console.check_layout("decoded")
    console.page.get_by_role("link", name="Find records with this key").first.click()
    expect_values(console, [large])
    search_for(console, "Live", Text='"id":7,', From="start")
    expect_values(console, [small])


def find_by_time(console: Console) -> None:
    """Two producers take turns in each partition, and the clock of one is 5 s behind."""
    times = {n: NEW_YEAR_MS + 100 * n - 5000 * (n // 2 % 2) for n in range(160)}
    create(console, "clocks", 2, [{"partition": n % 2, "timestamp": ms, "value": str(n)} for n, ms in times.items()])
    console.open("topics/clocks", "clocks")
    bound = NEW_YEAR_MS + 5000
    printed = datetime.fromtimestamp(bound / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S")
    later, earlier = [n for n in times if times[n] >= bound], [n for n in times if times[n] < bound]
    for view, wanted in (("Oldest", later), ("Newest", earlier), ("Live", later)):
        search_for(console, view, From=printed)
        if view != "Live":
            expect(console.records()).to_have_count(50)
            console.press("Show more")
        expect(status(console)).to_contain_text(re.compile(f"{len(wanted)} records(, and there are no more| so far)"))
        assert sorted(map(int, column(console, "Value").all_text_contents())) == wanted, view


def paste_and_mistype(console: Console) -> None:
    create(console, "t", 1, numbered(range(1486), 1))
    console.open("topics/t", "t")
    expect(console.records()).to_have_count(50)
    offset, time = (column(console, title).nth(1).inner_text() for title in ("Offset", "Time"))
    assert offset == "1,484", offset
    for position in (offset, f" {time} UTC"):
        for view, values in (("Newest", range(1484, 1434, -1)), ("Oldest", [1484, 1485]), ("Live", [1485, 1484])):
            search_for(console, view, From=position, Partition="0")
            expect_values(console, values)

    for view, label, typed, message in (
        ("Newest", "From", "yesterday", "From must be an offset (1,485), a time"),
        ("Newest", "Partition", "one", "Partition must be a whole number"),
        ("Live", "Partition", "99,999,999,999", "Partition must be 0, since the topic has only one."),
        ("Live", "From", "yesterday", "From must be an offset (1,485), a time"),
    ):
        search_for(console, view, **{label: typed})
        expect(status(console)).to_contain_text(message)
        expect(status(console).locator("button")).to_have_count(0)
    search_for(console, "Live", From="2,000")
    expect(status(console)).to_have_text("From must be at most 1,486, which is where partition 0 ends.")

    create(console, "recent", 1001, [{"value": "old", "timestamp": "2020-01-01"}, {"value": "new", "partition": 1000}])
    console.open("topics/recent", "recent")
    for fields in ({"From": "3d 4h"}, {"Partition": "1,000", "Text": "new"}):
        search_for(console, "Oldest", **fields)
        expect_values(console, ["new"])
    search_for(console, Partition="1,001")
    expect(status(console)).to_have_text("Partition must be from 0 to 1000.")


def search_removed_records(console: Console) -> None:
    console.open("topics/t?view=oldest", "t")
    expect_values(console, range(50))
    ask_test_to("topic trim t --before 1480 --yes")
    console.press("Show more")
    expect_values(console, [*range(50), *range(1480, 1486)])
    expect(warning(console)).to_contain_text(f"{UNREAD_ARE_GONE}. Partition 0 now starts at offset 1,480.")

    left = list(range(1480, 1486))
    for position, start in (("7", "1,480."), ("2026-01-01", "1,480 (2026-01-01 00:24:40.000 UTC).")):
        for view, values in (("Oldest", left), ("Newest", []), ("Live", left[::-1])):
            search_for(console, view, From=position)
            expect(warning(console)).to_contain_text(FROM_IS_GONE)
            expect(warning(console)).to_contain_text(f"Partition 0 now starts at offset {start}")
            expect_values(console, values)
    for position in ("1,480", "2026-01-01 00:24:40.000"):
        search_for(console, "Oldest", From=position)
        expect_values(console, left)
        expect(warning(console)).to_have_count(0)

    create(console, "six", 6, numbered(range(18), 6))
    ask_test_to("topic trim six --before 2 --yes")
    console.open("topics/six?view=live&from=1", "six")
    expect(warning(console)).to_contain_text("at offset 2. Records have also gone from 2 more partitions.")
    expect_values(console, range(17, 11, -1))
    console.check_layout("removed")


def produce(console: Console) -> None:
    page = console.page
    config = {"cleanup.policy": "compact", "max.message.bytes": 1000}
    console.call("POST", "topics", {"name": "t", "partitions": 2, "config": config})
    page.clock.install()
    console.open("topics/t", "t")

    def send(key: str = "k", value: str = "v", partition: str = "", form: str = "text") -> Locator:
        dialog = page.locator("dialog")
        fill_in(dialog, {"Key": key, "Value": value, "Partition": partition})
        for choice in dialog.locator(f"select:not(:has([value={form}]:checked))").element_handles():
            choice.select_option(form)
        dialog.locator("button.primary").press("Enter")
        return dialog.locator(".failure")

    console.press("Produce")
    expect(send(key="")).to_have_text("Key must be filled in, since the topic is compacted.")
    expect(send(key="f", form="hex")).to_contain_text("Key is not hex")
    expect(send(key="-_", form="base64")).to_have_text(re.compile("^Key is not Base64"))
    expect(send(key="/wA=", value="v", form="base64")).to_have_text(re.compile("^Value is not Base64"))
    expect(send(partition="1.5")).to_contain_text("Partition must be a whole number")
    expect(send(partition="1,000")).to_have_text("Partition must be from 0 to 1.")
    too_large = send(value=base64.b64encode(random.Random(0).randbytes(3000)).decode())
    expect(too_large).to_have_text(re.compile(r"^Key, Value and the headers .* max\.message\.bytes .* allows 1000\.$"))
    send(value="stored")
    console.expect_done("at offset 0")
    expect_values(console, ["stored"])

    console.call("DELETE", "topics/t")
    console.press("Produce")
    expect(send()).to_have_text("This topic has been deleted, so it takes no records.")
    assert console.call("GET", "topics") == []

    create(console, "t", 1, [])
    expect(send()).to_contain_text("A newer one has its name")
    console.press("Cancel")
    # After a refresh the page's figures follow the newer topic, but what it produces must not.
    page.clock.fast_forward(30_000)
    expect(page.locator(".warning")).to_contain_text("This topic has been deleted since the page was opened")
    console.press("Produce")
    expect(send()).to_contain_text("A newer one has its name")
    console.press("Cancel")
    console.press("Show the newer topic")
    expect(status(console)).to_contain_text("This topic has no records")
    console.press("Produce")
    send()
    console.expect_done("at offset 0")


def restart(console: Console) -> None:
    """Checks that Live survives restarts behind a proxy. In each step the test produces to three partitions."""
    console.open("topics/t?view=live", "t")
    expect(status(console)).to_contain_text("Live. Waiting for records.")
    for _ in range(3):
        ask_test_to("stop the node")
        expect(status(console)).to_contain_text(re.compile(r"answered 50[23]\. Reconnecting…"))
        ask_test_to("go on to the next node")
        ends = [partition["end_offset"] for partition in console.call("GET", "topics/t")["partitions"]]
        expect(status(console)).to_contain_text(f"Live. {sum(ends):,} records so far")
        values = [int(value) for value in column(console, "Value").all_text_contents()]
        assert len(values) == min(sum(ends), 200), values
        for partition, end in enumerate(ends):
            shown = [value for value in values if value % 3 == partition]
            assert shown == list(range(3 * end - 3 + partition, -1, -3))[: len(shown)], values


if __name__ == "__main__":
    chromium, scenario, address = sys.argv[1:]
    screenshots = os.environ.get("SCREENSHOTS")
    with open_console(chromium, address, Path(screenshots) if screenshots else None) as opened:
        {run.__name__: run for run in (live, search, produce, restart)}[scenario](opened)
    print("done", flush=True)
