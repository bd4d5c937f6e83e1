"""Browser tests of the console's main pages. `tests/suite/http/console.rs` prepares the store for each scenario.

console.py CHROMIUM HTTP_ADDRESS KAFKA_ADDRESS SCENARIO [SCREENSHOT_DIRECTORY]
"""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import quote

from confluent_kafka import Consumer
from playwright.sync_api import Route, expect

from browser import Console, open_console

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;/?#%"


def flights(console: Console, _kafka: str) -> None:
    """Visits every page of a cluster that holds the flights and two consumer groups."""
    page = console.page
    console.open("", "Overview")
    expect(console.rows("nodes")).to_contain_text(["writer"])
    expect(console.rows("groups")).to_contain_text(["archive"])
    expect(page.locator(".tiles")).to_contain_text("1 topic, 12 partitions")
    console.check_layout("overview")

    page.get_by_role("link", name="Topics").click()
    expect(console.rows("topics")).to_contain_text([f"{336_776 - 12 * 2000:,}"])
    console.check_layout("topics")
    page.get_by_role("link", name="flights").click()
    records_of_flights(console)

    page.get_by_role("link", name="Partitions").click()
    expect(console.rows("partitions")).to_have_count(12)
    console.press("Records")
    page.reload()
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Records")
    console.check_layout("partitions")
    page.get_by_role("link", name="Settings").click()
    expect(console.rows("settings").first).to_contain_text("retention.ms")
    console.check_layout("settings")
    console.open("topics/flights?tab=groups", "flights")
    expect(console.rows("groups")).to_have_count(2)
    console.check_layout("topic-groups")
    groups_of_flights(console)

    console.open("topics/none", "Not found")
    console.check_layout("not-found")
    keyboard_and_theme(console)


def records_of_flights(console: Console) -> None:
    page, records = console.page, console.records()
    expect(records).to_have_count(50)
    console.press("Show more")
    expect(records).to_have_count(100)
    console.press("Oldest")
    console.control("Key").fill("N14228")
    console.control("Text").fill('"dest":"IAH"')
    console.control("From").fill("2013-06-01")
    console.press("Search")
    expect(page.locator(".status")).to_contain_text("there are no more")
    found = records.all_text_contents()
    assert found[0] >= "2013-06-01" and all("N14228" in text and "IAH" in text for text in found), found
    page.reload()
    expect(records).to_have_text(found)
    records.first.locator("summary").click()
    expect(records.first.locator("pre.json")).to_contain_text('"dest": "IAH"')
    console.check_layout("record")
    page.go_back()
    expect(records).to_have_count(50)

    console.open("topics/flights?view=oldest&partition=3&from=5000", "flights")
    expect(records.first).to_contain_text("5,000")
    console.check_layout("records")
    console.open("topics/flights?view=live&key=N1", "flights")
    expect(page.locator(".status")).to_contain_text("Live.")
    console.call("POST", "topics/flights/records", [{"key": "N2", "value": "b"}, {"key": "N1", "value_base64": "/wBB"}])
    expect(records).to_have_count(1)
    records.first.locator("summary").click()
    expect(records.first.locator("pre.hex")).to_contain_text("ff 00 41")
    console.check_layout("live")


def groups_of_flights(console: Console) -> None:
    page, bars = console.page, console.page.locator("td svg.strip")
    console.open("groups", "Groups")
    expect(console.rows("groups")).to_contain_text(["archive", "delays"])
    console.check_layout("groups")
    page.get_by_role("link", name="delays").click()
    expect(bars).to_have_count(12)
    lag = console.call("GET", "groups/delays")["partitions"][0]
    bar = console.rows("partitions").filter(
        has=page.get_by_role("link", name=f"flights {lag['partition']}", exact=True)
    )
    share = (lag["committed"] - lag["start_offset"]) / (lag["end_offset"] - lag["start_offset"])
    assert abs(float((bar.locator("line.position").get_attribute("x1") or "")[:-1]) - 100 * share) < 0.1
    console.check_layout("group")

    console.open("groups/archive", "archive")
    expect(bars.first).to_have_attribute("aria-label", re.compile("1,700 records lost"))
    console.check_layout("group-lost")
    console.press("Hold")
    console.control("At most").fill("3d")
    console.press("Hold")
    console.expect_done("Retention waits")
    console.press("Reset offsets")
    console.press("Preview")
    expect(page.locator("dialog")).to_contain_text("20,400 lost records will be cleared")
    assert console.call("GET", "groups/archive")["lost"] == 20_400
    console.check_layout("reset")
    console.press("Confirm")
    console.expect_done("Reset 12 partitions")
    group = console.call("GET", "groups/archive")
    assert (group["lost"], group["hold_seconds"], group["partitions"][0]["committed"]) == (0, 3 * 86_400, 2000), group


def keyboard_and_theme(console: Console) -> None:
    page = console.page
    console.open("", "Overview")
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    console.expect_page("Topics")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(console.control("Name")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="New topic")).to_be_focused()
    console.open("groups", "Groups")
    page.keyboard.type("/del")
    expect(console.rows("groups")).to_contain_text(["delays"])
    expect(console.rows("groups")).to_have_count(1)

    def background() -> str:
        return str(page.evaluate("getComputedStyle(document.body).backgroundColor"))

    light = background()
    page.emulate_media(color_scheme="dark")
    dark = background()
    page.emulate_media(color_scheme="light")
    console.press("Theme: auto")
    console.press("Theme: light")
    console.open("groups/delays", "delays")
    assert background() == dark != light
    console.check_layout("dark")


def forms(console: Console, kafka: str) -> None:
    """Creates, fills, changes, deletes and restores a topic through the dialogs, starting from an empty cluster."""
    page = console.page
    console.open("", "Overview")
    expect(page.locator("#page")).to_contain_text(kafka)
    console.check_layout("empty-overview")
    console.open("groups", "Groups")
    expect(page.locator("#page")).to_contain_text("no consumer groups yet")
    console.open("topics", "Topics")
    console.press("New topic")
    console.control("Name").fill("a b")
    console.control("Partitions").fill("2")
    console.control("Retention").fill("14d")
    console.press("Create")
    expect(page.locator("dialog [role=alert]")).to_contain_text("a b")
    console.check_layout("new-topic")
    console.control("Name").fill("orders")
    console.press("Create")
    console.expect_page("orders")
    expect(page.locator(".status")).to_contain_text("This topic has no records")
    console.check_layout("empty-topic")

    console.press("Produce")
    console.control("Form of the key").select_option("hex")
    console.control("Key").fill("ff 00")
    console.control("Value").fill('{"n":12345678901234567890}')
    console.press("Add a header")
    console.control("Header name").fill("h")
    console.control("Header value").fill("v")
    console.control("Partition").fill("1")
    console.check_layout("produce")
    console.press("Produce")
    console.expect_done("partition 1 at offset 0")
    [record] = console.call("GET", "topics/orders/partitions/1/records")["records"]
    assert (record["key_base64"], record["headers"]) == ("/wA=", [{"key": "h", "value": "v"}]), record
    console.records().locator("summary").click()
    expect(page.locator("pre.json")).to_contain_text('"n": 12345678901234567890')

    console.press("Add partitions")
    console.control("New total").fill("120")
    console.press("Add")
    console.expect_done("120 partitions")
    console.open("topics/orders?tab=partitions&partitions.page=2", "orders")
    console.press("Next")
    expect(console.rows("partitions")).to_have_count(20)

    console.call("POST", "topics/orders/records", {"value": "old", "timestamp": "2020-01-01", "partition": 0})
    console.open("topics/orders?tab=settings", "orders")
    console.press("Change retention.ms")
    console.control("Value").fill("1d")
    console.press("Change")
    expect(page.locator("dialog")).to_contain_text("1 record in 1 partition of orders will be removed")
    assert console.call("GET", "topics/orders")["config"]["retention.ms"] == str(14 * 86_400_000)
    console.press("Confirm")
    console.expect_done("retention.ms is now")
    assert console.call("GET", "topics/orders")["config"]["retention.ms"] == "86400000"

    console.press("Delete")
    console.press("Delete")
    console.expect_page("Topics")
    assert console.call("GET", "topics") == []
    console.press("Restore orders")
    console.press("Restore")
    console.expect_page("orders")
    expect(console.records()).to_have_count(2)


def mistakes_and_failures(console: Console, _kafka: str) -> None:
    """Checks that mistyped settings, lost responses and failed requests are explained and do no harm."""
    page = console.page
    console.call("POST", "topics/t/records", {"value": "one"})
    console.open("topics/t?tab=settings", "t")
    console.press("Change retention.ms")
    console.control("Value").fill("7 fortnights")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("one of ms, s, m, h, d, w, y")
    console.control("Value").fill("7")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("That is only 7ms")
    expect(page.locator(".preview")).to_be_focused()
    page.keyboard.press("Enter")
    console.control("Value").fill("1 week 12h")
    console.press("Change")
    expect(page.locator("dialog")).to_contain_text("No record goes yet")
    console.press("Confirm")
    console.expect_done("retention.ms is now 7d 12h")

    def lose_response(route: Route) -> None:
        route.fetch()
        route.abort()

    page.route("**/v1/topics/t/records?*", lose_response, times=1)
    console.press("Produce")
    console.press("Produce")
    expect(page.locator("dialog")).to_contain_text("may or may not have been done")
    console.press("Produce")
    console.expect_done("at offset 1")

    page.route("**/v1/groups?brief=true", lambda route: route.abort(), times=1)
    console.open("", "Overview")
    expect(page.locator("#page")).to_contain_text("The node does not answer")
    expect(page.locator("#page")).to_contain_text("There are no consumer groups yet")
    page.locator("h1").dblclick(position={"x": 10, "y": 10})
    expect(page.locator("#connection-status")).to_contain_text("while text is selected")


def markup(console: Console, kafka: str) -> None:
    """Checks that HTML in records, names and URLs is shown as text and never interpreted."""
    page = console.page

    def expect_text(times: int) -> None:
        expect(page.locator("#page")).to_contain_text(
            re.compile(f"({re.escape(MARKUP)}.*){{{times}}}".replace("/", "\\/"), re.S)
        )
        expect(page.locator("#page :is(img, script), dialog :is(img, script)")).to_have_count(0)

    record = {"key": MARKUP, "value": MARKUP, "headers": [{"key": MARKUP, "value": MARKUP}]}
    console.call("POST", "topics/t/records", [record, {"value": {"<b>name</b>": "<b>value</b>"}}])
    console.open("topics/t?view=oldest", "t")
    for index in (0, 1):
        console.records().nth(index).locator("summary").click()
    expect_text(6)
    expect(page.locator("pre.json")).to_contain_text('"<b>name</b>": "<b>value</b>"')
    console.check_layout("markup")
    console.open(f"topics/t?view=live&from=start&text={quote(MARKUP, safe='')}", "t")
    expect(console.control("Text")).to_have_value(MARKUP)
    expect_text(2)
    console.open(f"topics/{quote(MARKUP, safe='')}", "Not found")
    expect_text(0)

    console.call("POST", f"groups/{quote(MARKUP, safe='')}/offsets", {"topic": "t", "to": "start"})
    # A commit would change the preview of the deletion, which the dialog then shows again.
    names = {"group.id": MARKUP, "client.id": MARKUP}
    member = Consumer({"bootstrap.servers": kafka, "enable.auto.commit": False, **names})
    member.subscribe(["t"])
    assert member.poll(120) is not None
    for route, title in (("topics/t?tab=groups", "t"), ("groups", "Groups")):
        console.open(route, title)
        expect_text(1)
    console.rows("groups").get_by_role("link").click()
    console.expect_page(MARKUP)
    expect(console.rows("members")).to_contain_text([MARKUP])
    console.check_layout("members")
    console.press("Delete")
    console.press("Delete")
    expect(page.locator("dialog [role=alert]")).to_contain_text("<img src=x")
    expect_text(2)
    member.close()
    console.press("Delete")
    console.expect_page("Groups")
    assert console.call("GET", "groups") == []


def limited(console: Console, _kafka: str) -> None:
    """The user may only describe the topic `open`, and both the user's name and the password are `<b>ann`."""
    page = console.page
    page.context.set_extra_http_headers({"authorization": "Basic PGI+YW5uOjxiPmFubg=="})
    console.open("", "Overview")
    expect(page.locator("#page")).to_contain_text("lacks the right describe on the cluster")
    expect(page.locator("#user")).to_have_text("<b>ann")
    console.open("topics", "Topics")
    expect(console.rows("topics")).to_have_count(1)
    console.open("topics/open", "open")
    expect(console.rows("partitions")).to_have_count(1)
    console.open("topics/open?tab=records", "open")
    expect(page.locator("#page")).to_contain_text("lacks the right read")
    expect(page.locator("#page")).not_to_contain_text("for ever")
    console.check_layout("limited")
    console.open("groups", "Groups")
    expect(page.locator("#page")).to_contain_text("no consumer groups that you may see")


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>Elsewhere</title>")


def cross_origin(console: Console, _kafka: str) -> None:
    """Checks that a page from another origin, served here on a second loopback port, cannot read or change a topic."""
    console.call("POST", "topics/t/records", {"value": "private"})
    server = HTTPServer(("127.0.0.1", 0), BlankPage)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    page = console.page.context.new_page()
    page.goto(f"http://127.0.0.1:{server.server_port}/")
    outcomes = page.evaluate(
        """async (topic) => {
            const tail = new EventSource(`${topic}/tail?from=start`);
            const attempts = await Promise.allSettled([
                new Promise((resolve, reject) => Object.assign(tail, { onmessage: resolve, onerror: reject })),
                fetch(`${topic}/partitions/0/records`),
                fetch(topic, { method: "DELETE" }),
                fetch(`${topic}/records`, { method: "POST", mode: "no-cors", body: '{"value": "planted"}' }),
            ]);
            return attempts.map((attempt) => attempt.status);
        }""",
        f"{console.origin}/v1/topics/t",
    )
    assert outcomes[:3] == ["rejected"] * 3, outcomes
    assert console.call("GET", "topics/t")["partitions"][0]["end_offset"] == 1


SCENARIOS = {
    "flights": flights,
    "forms": forms,
    "mistakes_and_failures": mistakes_and_failures,
    "markup": markup,
    "limited": limited,
    "cross_origin": cross_origin,
}

if __name__ == "__main__":
    chromium, http_address, kafka_address, scenario, *directory = sys.argv[1:]
    with open_console(chromium, http_address, Path(directory[0]) if directory else None) as opened:
        SCENARIOS[scenario](opened, kafka_address)
