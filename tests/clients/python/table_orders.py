"""The orders workload, which also times each record from its acknowledgement until the topic's table has it.

table_orders.py HTTP_ADDRESS BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [SETTING=VALUE]...

A record can be queried once the catalog has answered with a current snapshot whose offsets are past it.
"""

import json
import sys
import time
import urllib.error
import urllib.request
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from confluent_kafka import Message

from orders import percentile, produce_orders

POLL_SECONDS = 0.1
GIVE_UP_SECONDS = 300


def next_offsets(url: str) -> list[int]:
    """The first offset of each partition that the table's current snapshot does not have."""
    try:
        with urllib.request.urlopen(url) as response:
            metadata = json.load(response)["metadata"]
    except urllib.error.HTTPError as error:
        # The catalog has no table before its first sync.
        if error.code == 404:
            return []
        raise
    current = [each for each in metadata["snapshots"] if each["snapshot-id"] == metadata["current-snapshot-id"]]
    offsets: list[int] = json.loads(current[0]["summary"]["siltlog.offsets"]) if current else []
    return offsets


def offset_in(offsets: list[int], partition: int) -> int:
    return offsets[partition] if partition < len(offsets) else 0


def watch(url: str, ends: dict[int, int], has_ended: Event) -> list[tuple[float, list[int]]]:
    """Polls the table until it has reached `ends`, and returns the time and the offsets of each answer."""
    answers, deadline = [], float("inf")
    while time.monotonic() < deadline:
        is_last = has_ended.is_set()
        offsets = next_offsets(url)
        answers.append((time.monotonic(), offsets))
        if is_last:
            if all(offset_in(offsets, partition) >= end for partition, end in ends.items()):
                return answers
            deadline = min(deadline, time.monotonic() + GIVE_UP_SECONDS)
        time.sleep(POLL_SECONDS)
    raise TimeoutError("the table has not caught up")


def main() -> None:
    address, bootstrap, topic, warm_up_seconds, seconds, *settings = sys.argv[1:]
    acknowledged: list[tuple[float, int, int]] = []
    ends: dict[int, int] = {}

    def record(message: Message) -> None:
        partition, offset = message.partition(), message.offset()
        assert partition is not None and offset is not None
        acknowledged.append((time.monotonic(), partition, offset))
        ends[partition] = max(ends.get(partition, 0), offset + 1)

    with ThreadPoolExecutor() as threads:
        has_ended = Event()
        watching = threads.submit(
            watch, f"http://{address}/iceberg/v1/namespaces/siltlog/tables/{topic}", ends, has_ended
        )
        try:
            figures = produce_orders(bootstrap, topic, int(warm_up_seconds), int(seconds), settings, record)
        finally:
            has_ended.set()
        answers = watching.result()

    reached = {partition: [offset_in(offsets, partition) for _, offsets in answers] for partition in ends}
    waits = sorted(answers[bisect_right(reached[partition], offset)][0] - at for at, partition, offset in acknowledged)
    figures |= {"queryable_p50_seconds": percentile(waits, 50), "queryable_p99_seconds": percentile(waits, 99)}
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
