"""Converts MDN's browser compatibility data to JSON Lines, with a line for each feature: DATA_JSON JSON_LINES."""

import json
import sys
from collections.abc import Iterator


def features(node: object) -> Iterator[object]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from [child] if name == "__compat" else features(child)


def main() -> None:
    source, destination = sys.argv[1:]
    with open(source, encoding="utf-8") as data, open(destination, "w", encoding="utf-8") as lines:
        for feature in features(json.load(data)):
            print(json.dumps(feature, separators=(",", ":"), ensure_ascii=False), file=lines)


if __name__ == "__main__":
    main()
