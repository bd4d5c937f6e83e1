"""What the group members of every library share; ../README.md describes their lines."""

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
class Run:
    first: int
    end: int


class Member:
    """One member's arguments, and the runs that it has polled but not yet committed."""

    def __init__(self, bootstrap: str, topic: str, group: str, number: int, options: dict[str, str]) -> None:
        self.bootstrap, self.topic, self.group, self.number, self.options = bootstrap, topic, group, number, options
        self._batch: dict[Partition, list[Run]] = {}
        self._uncommitted: dict[Partition, list[Run]] = {}

    def polled(self, partition: Partition, offset: int) -> None:
        runs = self._batch.setdefault(partition, [])
        if runs and runs[-1].end == offset:
            runs[-1].end += 1
        else:
            runs.append(Run(offset, offset + 1))

    def finish_batch(self) -> dict[Partition, int]:
        """Prints the batch, and returns the offsets to commit, those of earlier failed commits included."""
        for partition, runs in self._batch.items():
            self._print_runs("read", partition, runs)
            self._uncommitted.setdefault(partition, []).extend(runs)
        self._batch.clear()
        return {partition: runs[-1].end for partition, runs in self._uncommitted.items()}

    def committed(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._print_runs("committed", partition, self._uncommitted.pop(partition, []))

    def forget(self, revoked: Iterable[HasPartition]) -> None:
        for one in revoked:
            self._batch.pop((one.topic, one.partition), None)
            self._uncommitted.pop((one.topic, one.partition), None)

    def forget_all(self) -> None:
        self._batch.clear()
        self._uncommitted.clear()

    def print(self, event: str, *fields: object) -> None:
        with _output:
            sys.stdout.write("\t".join(map(str, (event, self.group, *fields))) + "\n")
            sys.stdout.flush()

    def note(self, what: str, error: object) -> None:
        sys.stderr.write(f"{self.group}: {what}: {error!r}\n")

    def _print_runs(self, event: str, partition: Partition, runs: list[Run]) -> None:
        for run in runs:
            self.print(event, *partition, run.first, run.end)
