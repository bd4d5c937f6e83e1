"""Loads each of the console's pages twice, and prints as JSON how many seconds each took to show its rows.

console_times.py CHROMIUM ADDRESS TOPIC GROUP
"""

import json
import sys

from browser import Console, open_console


def seconds_to_show(console: Console, route: str, content: str) -> float:
    console.page.goto("about:blank")
    console.page.goto(f"{console.origin}/#/{route}", wait_until="commit")
    shown_ms = console.page.evaluate(
        """(content) => new Promise(function poll(resolve) {
            requestAnimationFrame(() => (document.querySelector(content) ? resolve(performance.now()) : poll(resolve)));
        })""",
        content,
    )
    return float(shown_ms) / 1000


def main(chromium: str, address: str, topic: str, group: str) -> None:
    pages = [
        ("Overview", "", "table[aria-label=nodes]"),
        ("Topics", "topics", "table[aria-label=topics]"),
        ("A topic's partitions", f"topics/{topic}?tab=partitions", "table[aria-label=partitions]"),
        ("Its newest records", f"topics/{topic}", ".records details"),
        ("Its oldest records", f"topics/{topic}?view=oldest", ".records details"),
        ("Groups", "groups", "table[aria-label=groups]"),
        ("A group", f"groups/{group}", "td svg.strip"),
    ]
    with open_console(chromium, address) as console:
        # This first load is not timed, so that the browser's start-up does not count against the console.
        seconds_to_show(console, "none", "h1")
        times = [(name, [seconds_to_show(console, *page) for _ in range(2)]) for name, *page in pages]
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
