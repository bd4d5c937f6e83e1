"""Parses and prints the client programs' tab-separated lines, which ../README.md describes."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

NULL = b"NULL"

Header = tuple[str, bytes | None]


class Record(NamedTuple):
    timestamp: int
    key: bytes | None
    headers: list[Header]
    value: bytes | None

    @classmethod
    def parse(cls, line: bytes) -> "Record":
        timestamp, key, headers, value = line.removesuffix(b"\n").split(b"\t", 3)
        pairs = (header.split(b"=", 1) for header in headers.split(b",") if header)
        return cls(int(timestamp), _read(key), [(name.decode(), _read(text)) for name, text in pairs], _read(value))

    def line(self) -> bytes:
        headers = b",".join([name.encode() + b"=" + _write(value) for name, value in self.headers])
        return b"%d\t%b\t%b\t%b\n" % (self.timestamp, _write(self.key), headers, _write(self.value))


class Acknowledgements:
    """Prints each acknowledgement as it comes, from any thread, and remembers failures."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failures: list[str] = []

    def stored(self, index: int, partition: int | None, offset: int | None) -> None:
        with self._lock:
            print(index, partition, offset, sep="\t", flush=True)

    def failed(self, index: int, error: object) -> None:
        self._failures.append(f"record {index}: {error}")

    def exit_on_failure(self) -> None:
        if self._failures:
            sys.exit(f"{len(self._failures)} records failed, first {self._failures[0]}")


def read_records() -> Iterator[Record]:
    return map(Record.parse, sys.stdin.buffer)


def print_record(partition: int, offset: int, record: Record) -> None:
    sys.stdout.buffer.write(b"%d\t%d\t%b" % (partition, offset, record.line()))


def parse_settings(pairs: Iterable[str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)


def _read(field: bytes) -> bytes | None:
    return None if field == NULL else field


def _write(field: bytes | None) -> bytes:
    return NULL if field is None else field
