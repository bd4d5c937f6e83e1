"""Random values that favour the extremes, and the choices from which the versions of a random schema are made."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from random import Random
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.serialization import SerializationContext

from declared import DAY_NANOS, READABLE_DAYS, Float32, Map, Type, Value, to_float32

# What a reference library is given, and the value that must come back.
Sample = tuple[Any, Value]
Serializer = Callable[[Any, SerializationContext], bytes | None]
STRINGS = [
    "",
    " ",
    "plain",
    "null",
    "12.50",
    "NaN",
    "2026-01-31",
    'a "quote" \\',
    "\0\n\x7f",
    "日本 🙂",
    "{}",
    "x" * 300,
]
DOUBLES = [0.0, -0.0, 1.0, 0.1, 1e22, 5e-324, 1.7976931348623157e308, math.nan, math.inf, -math.inf]
FLOATS = [0.0, -0.0, 1.0, 0.1, 16777216.0, 1e-45, 3.4028234e38, math.nan, math.inf, -math.inf]


@dataclass
class Writer:
    """One version of one type of record."""

    # The name that `_schema_name` must give it.
    name: str
    declared: Type
    # Returns what to give the serializer, and the value that must come back.
    sample: Callable[[Random], Sample]
    # Makes the serializer, given its settings.
    serializer: Callable[[SchemaRegistryClient, dict[str, Any]], Serializer]
    # Whether the reference library would accept these bytes, which have been cut short or added to.
    accepts: Callable[[bytes], bool] = field(default=lambda _: False)
    # If the schema is a union of records, the types of the others, which get columns too.
    other_branches: list[Type] = field(default_factory=list)
    # In such a union, the name under which the JSON form has the record.
    label: str | None = None


@dataclass
class Evolution:
    """Makes the choices for one version of a schema. Each depends on the path of its field, so most are the same as in
    the version before."""

    seed: str
    version: int

    def choices(self, path: str) -> Random:
        """Returns the source of a field's type. Now and then a new version has another."""
        return Random(f"{self.seed} {path} {self._count(f'{path} replaced', 0.05)}")

    def has(self, path: str) -> bool:
        return Random(f"{self.seed} {path} {self.version} present").random() < 0.85

    def is_widened(self, path: str) -> bool:
        return self._count(f"{path} widened", 0.3) > 0

    def _count(self, event: str, chance: float) -> int:
        return sum(Random(f"{self.seed} {event} {version}").random() < chance for version in range(self.version))


def integer(rng: Random, bits: int, is_signed: bool = True) -> int:
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if is_signed else (0, 2**bits - 1)
    return rng.choice([low, high, 0, 1]) if rng.random() < 0.25 else rng.randint(low, high) >> rng.randrange(bits)


def double(rng: Random) -> float:
    return rng.choice([rng.choice(DOUBLES), round(rng.uniform(-100, 100), 2), *struct.unpack("d", rng.randbytes(8))])


def float32(rng: Random) -> Float32:
    return to_float32(rng.choice([rng.choice(FLOATS), rng.uniform(-100, 100), *struct.unpack("f", rng.randbytes(4))]))


def string(rng: Random) -> str:
    return rng.choice(STRINGS) if rng.random() < 0.5 else "".join(rng.choices("abcé€ ", k=rng.randrange(12)))


def binary(rng: Random) -> bytes:
    return rng.choice([b"", b"text", b"\x00\x00\x00\x00\x01", rng.randbytes(rng.randrange(40))])


def decimal(rng: Random, precision: int, scale: int) -> Decimal:
    largest = 10**precision - 1
    unscaled = rng.choice([largest, 0, 1, min(128, largest), rng.randrange(10 ** rng.randint(1, precision))])
    return Decimal(rng.choice([unscaled, -unscaled])).scaleb(-scale)


def since_epoch(rng: Random, unit_nanos: int, bits: int = 64) -> int:
    """Returns a count of units since 1970. A few are outside the years 1 to 9999."""
    first, end = (days * DAY_NANOS // unit_nanos for days in (READABLE_DAYS.start, READABLE_DAYS.stop))
    edge = rng.choice([first - 1, first, end - 1, end, -1, 0, integer(rng, bits)])
    round_count = rng.randrange(2 * 10**9) * 10 ** rng.choice([9, 6, 3]) // unit_nanos
    count: int = rng.choice([edge, round_count, round_count, rng.randrange(first, end)])
    return count if -(2 ** (bits - 1)) <= count < 2 ** (bits - 1) else integer(rng, bits)


def since_midnight(rng: Random, unit_nanos: int) -> int:
    """Returns a count of units since midnight. A few are outside the day."""
    end = DAY_NANOS // unit_nanos
    return rng.choice([-1, 0, end - 1, end + 1, end // 2]) if rng.random() < 0.3 else rng.randrange(end)


def length(rng: Random, depth: int) -> int:
    """Returns the length of a list or a map. It is 0 far from the root, so that a recursive value ends."""
    return rng.randrange(max(4 - depth // 2, 1))


def list_sample(samples: list[Sample]) -> Sample:
    return [given for given, _ in samples], [value for _, value in samples]


def struct_sample(samples: dict[str, Sample]) -> Sample:
    return {name: pair[0] for name, pair in samples.items()}, {name: pair[1] for name, pair in samples.items()}


def map_sample(samples: dict[str, Sample]) -> Sample:
    given, entries = struct_sample(samples)
    return given, Map(entries)
