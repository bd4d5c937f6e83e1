"""Browser tests of the console's bill, lag and warnings. `tests/suite/http/console_figures.rs` starts the nodes.

console_figures.py CHROMIUM SCENARIO KAFKA_ADDRESS HTTP_ADDRESS...
"""

import base64
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition
from playwright.sync_api import Locator, expect

from browser import NARROW, TIMEOUT_MS, WIDE, Console, open_console

HOUR_MS = 3_600_000
SLOW_MESSAGE = "The node has not answered yet"


def ask_test_to(step: str) -> None:
    """Asks the Rust test, over stdout, to do something to the nodes, and waits until it has."""
    print(step, flush=True)
    sys.stdin.readline()


def wait_until(what: str, condition: Callable[[], object]) -> None:
    """Polls `condition` without sleeping, so the condition itself must take some time."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"


def switch_node(console: Console, address: str) -> None:
    console.page.goto("about:blank")
    console.origin = f"http://{address}"


def tile(console: Console, label: str) -> Locator:
    return console.page.locator(f".tiles > div:has(dt:text-is('{label}'))")


def bill(console: Console, _kafka: str, addresses: list[str]) -> None:
    """Checks that every node shows the same bill. The nodes are two writers, a reader and a compactor."""
    nodes = console.rows("nodes")

    def figures_at(address: str) -> tuple[str, ...] | None:
        switch_node(console, address)
        console.open("", "Overview")
        roles = sorted(nodes.locator(".badge:not(.good)").all_text_contents())
        if roles != ["compactor", "reader", "writer", "writer"]:
            return None
        expect(nodes.first).to_contain_text(address)
        expect(nodes.filter(has_text="compactor")).to_contain_text(addresses[-1])
        storage, requests = console.rows("bill").all_inner_texts()
        writes = re.findall(r"([\d,]+) writes and [\d,]+ reads since (.*) UTC", requests)
        assert "the whole bucket" in storage or "not been listed" in storage, storage
        expect(tile(console, "This month so far")).to_contain_text("a month at this pace")
        return (tile(console, "This month so far").locator("strong").inner_text(), storage, *writes[0])

    def agree() -> bool:
        # Every listing of the bucket adds a request to the bill, so only two nodes are compared at a time.
        first, other = figures_at(addresses[0]), figures_at(pending[-1])
        if first is not None and first == other and "the whole bucket" in first[1]:
            pending.pop()
        return not pending

    pending = addresses[1:]
    wait_until("every node shows the same nodes and the same bill", agree)
    expect(console.page.locator("#page")).to_contain_text("commands such as siltlog compact")
    expect(console.page.locator(".warning")).to_have_count(0)

    ask_test_to("add a writer with another secret")
    switch_node(console, addresses[-1])
    console.open("", "Overview")
    expect(nodes.filter(has_text="out of reach")).to_contain_text(["not in the bill"])
    expect(tile(console, "This month so far")).to_contain_text("without 1 node")
    expect(console.page.locator(".warning")).to_contain_text("leaves out requests of 1 of the nodes")
    console.check_layout("bill")


def produce(console: Console, topic: str, partition: int, count: int, age_ms: int = 0) -> None:
    record = {"partition": partition, "value": "v", "timestamp": int(time.time() * 1000) - age_ms}
    console.call("POST", f"topics/{topic}/records", [record] * count)


def stalled_member(console: Console, kafka: str, addresses: list[str]) -> None:
    """Checks that a member that commits no progress stands out, and so does an offset past a partition's end."""
    console.call("POST", "topics", {"name": "work", "partitions": 4})
    settings = {"bootstrap.servers": kafka, "group.id": "crew", "enable.auto.commit": False}
    members = {
        name: Consumer({**settings, "client.id": name, "heartbeat.interval.ms": 100}) for name in ("busy", "stuck")
    }
    for member in members.values():
        member.subscribe(["work"])

    def are_settled() -> bool:
        for member in members.values():
            member.poll(0.05)
        return all(len(member.assignment()) == 2 for member in members.values())

    wait_until("each member has two partitions", are_settled)
    owned = {name: sorted(assigned.partition for assigned in member.assignment()) for name, member in members.items()}
    members["stuck"].commit(offsets=[TopicPartition("work", owned["stuck"][0], 0)], asynchronous=False)
    for partition in range(4):
        produce(console, "work", partition, 30, HOUR_MS)
    members["busy"].commit(offsets=[TopicPartition("work", index, 30) for index in owned["busy"]], asynchronous=False)

    switch_node(console, addresses[2])
    console.open("groups/crew", "crew")
    first, last = owned["stuck"]
    cells: list[str | re.Pattern[str]]
    cells = [re.compile("^stuck"), f"work {first}\N{EN DASH}{last}", "60", re.compile("^1h")]
    expect(console.rows("members").first.locator("td")).to_contain_text(cells)
    expect(console.rows("members").last.locator("td").nth(2)).to_have_text("0")
    console.check_layout("stalled-member")
    console.control("Filter partitions").fill("stuck")
    expect(console.rows("partitions").get_by_role("link")).to_have_text([f"work {first}", f"work {last}"])

    members["busy"].commit(offsets=[TopicPartition("work", owned["busy"][0], 500)], asynchronous=False)
    console.open("groups/crew", "crew")
    expect(console.page.locator(".warning")).to_contain_text("past the end of 1 partition")
    expect(console.rows("partitions").filter(has_text="past the end")).to_contain_text([f"work {owned['busy'][0]}"])
    console.open("", "Overview")
    expect(console.rows("groups").filter(has_text="crew")).to_contain_text("offset past the end")
    for member in members.values():
        member.close()


def quiet_partition(console: Console, kafka: str) -> None:
    """With its default settings, librdkafka commits nothing for a partition that it has read nothing from."""
    page, group = console.page, "a-group-with-quite-a-long-name"
    console.call("POST", "topics", {"name": "t", "partitions": 2, "config": {"retention.ms": 24 * HOUR_MS}})
    produce(console, "t", 0, 1)
    member = Consumer({"bootstrap.servers": kafka, "group.id": group, "auto.offset.reset": "earliest"})
    member.subscribe(["t"])
    assert member.poll(120) is not None
    member.close()
    console.open(f"groups/{group}", group)
    expect(tile(console, "Lag")).to_have_text("Lag0nothing is unread")

    produce(console, "t", 1, 80, 20 * HOUR_MS)
    console.open(f"groups/{group}", group)
    expect(tile(console, "Lag")).to_contain_text("Lag80the oldest is 20h")
    expect(console.rows("partitions").first).to_contain_text("no commit")
    console.open("", "Overview")
    expect(console.rows("groups").filter(has_text=group)).to_contain_text("80")

    ask_test_to("trim the 80 records")
    console.open(f"groups/{group}", group)
    expect(tile(console, "Lag")).to_have_text("Lag80all gone before they were read")
    console.check_layout("total-loss")
    page.set_viewport_size(NARROW)
    for route, title, table, column in ((f"groups/{group}", group, "partitions", 5), ("groups", "Groups", "groups", 6)):
        console.open(route, title)
        lost = console.rows(table).first.locator("td").nth(column)
        expect(lost.locator(".failure")).to_have_text("80")
        expect(page.get_by_role("table", name=table).locator("th").nth(column)).to_have_text("Lost")
        box = lost.bounding_box()
        assert box is not None and box["width"] > 0 and box["x"] + box["width"] <= NARROW["width"], box
    page.set_viewport_size(WIDE)


def groups(console: Console, kafka: str, addresses: list[str]) -> None:
    """Checks the groups' lag and losses. The nodes are two writers, a reader and a compactor."""
    quiet_partition(console, kafka)
    stalled_member(console, kafka, addresses)


def limited(console: Console, _kafka: str, _addresses: list[str]) -> None:
    """Each user's password is their name. Group `blind` has lost 100 records of the topic `secret`."""
    page = console.page

    def log_in(user: str) -> None:
        login = base64.b64encode(f"{user}:{user}".encode()).decode()
        page.context.set_extra_http_headers({"authorization": f"Basic {login}"})
        console.open("", "Overview")

    # Ann may describe the cluster and the group `blind`, and no topic.
    log_in("ann")
    expect(page.locator(".warning")).to_contain_text("1 group reads topics that you may not see")
    expect(page.locator(".warning")).to_contain_text("1 group that you may not see is left out")
    expect(page.locator("#page")).not_to_contain_text("has lost a record")
    console.open("groups", "Groups")
    expect(console.rows("groups").locator("td").last).to_have_text("\N{EN DASH}")
    console.open("groups/blind", "blind")
    expect(tile(console, "Lost")).to_contain_text("hidden from you")
    expect(page.locator("#page")).not_to_contain_text("secret")
    console.check_layout("hidden-group")
    # She may delete the group. The preview says that this affects records in hidden topics, but not how many.
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("In topics that you may not see, records will be removed")
    expect(page.get_by_role("dialog")).not_to_contain_text("50")
    page.keyboard.press("Escape")

    # Bob may describe the topic `open` and the group `own`, which has lost 3 of its 10 records.
    log_in("bob")
    expect(console.rows("topics").locator("td")).to_contain_text(["open", "1", "7"])
    expect(console.rows("groups")).to_contain_text(["own"])
    expect(page.locator("#page")).to_contain_text("the bill are left out")
    console.check_layout("limited-overview")
    page.get_by_role("link", name="open").click()
    expect(tile(console, "A month")).to_contain_text("GLACIER_IR costs more than STANDARD")
    # He may read as the group, but a reset also needs permission to read the topic.
    console.open("groups/own", "own")
    expect(console.rows("partitions")).to_contain_text(["open 0"])
    expect(page.get_by_role("button", name="Reset")).to_have_count(0)


def ratio(console: Console, _kafka: str, _addresses: list[str]) -> None:
    """The topic `half` has had the same records twice, and only the first of them are repacked."""
    [usage] = console.call("GET", "usage?topic=half")
    shown = f"{usage['stored_bytes'] / usage['retained_bytes']:.3f}"
    console.open("topics", "Topics")
    expect(console.rows("topics")).to_contain_text(["\N{EN DASH}", shown])
    console.open("topics/half", "half")
    expect(tile(console, "Ratio")).to_contain_text(re.compile(f"{shown}.*own compression; (49|50)% is repacked"))
    console.check_layout("ratio")
    console.open("topics/empty", "empty")
    expect(tile(console, "Ratio").locator("strong")).to_have_text("\N{EN DASH}")


def hang(console: Console, _kafka: str, _addresses: list[str]) -> None:
    """Checks that the banner, and an open dialog, say so while the node does not answer."""
    page, banner = console.page, console.page.locator("#connection-status")
    page.clock.install()

    def expect_slow_message(element: Locator, text: str) -> None:
        def is_shown() -> bool:
            page.clock.fast_forward(2000)
            return any(text in shown for shown in element.all_text_contents())

        wait_until("the page says that the node hangs", is_shown)

    # A paused node could not serve the page itself, so for the first load only an API request is left hanging.
    page.route("**/v1/user", lambda _route: None, times=1)
    page.goto(f"{console.origin}/#/topics")
    expect_slow_message(banner, SLOW_MESSAGE)

    console.open("topics", "Topics")
    ask_test_to("pause")
    page.get_by_role("link", name="Groups").click()
    expect_slow_message(banner, SLOW_MESSAGE)
    ask_test_to("resume")
    console.expect_page("Groups")
    expect(banner).to_be_empty()

    console.open("topics", "Topics")
    console.press("New topic")
    console.control("Name").fill("t")
    ask_test_to("pause")
    console.press("Create")
    expect_slow_message(page.locator("dialog .connection-status"), SLOW_MESSAGE)
    console.check_layout("hang")
    ask_test_to("resume")
    expect(page.locator("#connection-status:empty")).to_be_attached()
    expect(page.locator("dialog .connection-status")).to_have_count(0)


if __name__ == "__main__":
    chromium, scenario, kafka_address, *http_addresses = sys.argv[1:]
    directory = os.environ.get("SCREENSHOTS")
    with open_console(chromium, http_addresses[0], Path(directory) if directory else None) as opened:
        scenarios = {run.__name__: run for run in (bill, groups, limited, ratio, hang)}
        scenarios[scenario](opened, kafka_address, http_addresses)
