"""The settings and bookkeeping that the Python group members share. ../README.md describes their output."""

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

SESSION_MS = 10_000
HEARTBEAT_MS = 1000
METADATA_AGE_MS = 2000
BATCH_RECORDS = 2000
FETCH_BYTES = 2 << 20
BACKOFF_SECONDS = 0.2

# A topic and the number of one of its partitions.
Partition = tuple[str, int]

input_ended = threading.Event()
_output = threading.Lock()


class HasPartition(Protocol):
    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...


@dataclass
class OffsetRange:
    """Consecutive offsets from `first` up to, but not including, `end`."""

    first: int
    end: int


class Member:
    """One member's arguments, and the offset ranges that it has polled but not yet committed."""

    def __init__(self, bootstrap: str, topic: str, group: str, number: int, options: dict[str, str]) -> None:
        self.bootstrap, self.topic, self.group, self.number, self.options = bootstrap, topic, group, number, options
        self._batch: dict[Partition, list[OffsetRange]] = {}
        self._uncommitted: dict[Partition, list[OffsetRange]] = {}

    def polled(self, partition: Partition, offset: int) -> None:
        ranges = self._batch.setdefault(partition, [])
        if ranges and ranges[-1].end == offset:
            ranges[-1].end += 1
        else:
            ranges.append(OffsetRange(offset, offset + 1))

    def finish_batch(self) -> dict[Partition, int]:
        """Prints the batch, and returns the offsets to commit, those of earlier failed commits included."""
        for partition, ranges in self._batch.items():
            self._print_ranges("read", partition, ranges)
            self._uncommitted.setdefault(partition, []).extend(ranges)
        self._batch.clear()
        return {partition: ranges[-1].end for partition, ranges in self._uncommitted.items()}

    def committed(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._print_ranges("committed", partition, self._uncommitted.pop(partition, []))

    def forget(self, revoked: Iterable[HasPartition]) -> None:
        for tp in revoked:
            self._batch.pop((tp.topic, tp.partition), None)
            self._uncommitted.pop((tp.topic, tp.partition), None)

    def forget_all(self) -> None:
        self._batch.clear()
        self._uncommitted.clear()

    def print(self, event: str, *fields: object) -> None:
        with _output:
            sys.stdout.write("\t".join(map(str, (event, self.group, *fields))) + "\n")
            sys.stdout.flush()

    def log_error(self, what: str, error: object) -> None:
        sys.stderr.write(f"{self.group}: {what}: {error!r}\n")

    def _print_ranges(self, event: str, partition: Partition, ranges: list[OffsetRange]) -> None:
        for offsets in ranges:
            self.print(event, *partition, offsets.first, offsets.end)
