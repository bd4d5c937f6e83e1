"""Loads each of the console's pages twice, and prints the seconds from the navigation until it shows its rows, as JSON.

console_times.py CHROMIUM ADDRESS TOPIC GROUP
"""

import json
import sys

from browser import Console, visit


def seconds_to_fill(console: Console, place: str, content: str) -> float:
    console.page.goto("about:blank")
    console.page.goto(f"{console.origin}/#/{place}", wait_until="commit")
    shown_ms = console.page.evaluate(
        """(content) => new Promise(function look(resolve) {
            requestAnimationFrame(() => (document.querySelector(content) ? resolve(performance.now()) : look(resolve)));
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
    with visit(chromium, address) as console:
        # The browser's own start is not the console's.
        seconds_to_fill(console, "none", "h1")
        times = [(name, [seconds_to_fill(console, *page) for _ in range(2)]) for name, *page in pages]
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
