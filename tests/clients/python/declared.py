"""Declared types and decoded values in terms that every format shares, as docs/decoding.md describes them.

A value is None, a bool, int, float, Decimal, str, bytes, date or list, a dict for a struct, or one of the classes here.
"""

import base64
import json
import math
import struct
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal, getcontext
from typing import Any, Literal

Json = Any
Value = Any
EPOCH = datetime(1970, 1, 1)
READABLE_DAYS = range((date.min - EPOCH.date()).days, (date.max - EPOCH.date()).days + 1)
DAY_NANOS = 86_400 * 10**9
# With the default of 28 digits, arithmetic would round the longer decimals.
getcontext().prec = 200


@dataclass(frozen=True)
class Digits:
    """The type of a decimal."""

    whole: int
    scale: int


@dataclass(frozen=True)
class ListOf:
    element: "Type"


@dataclass(frozen=True)
class MapOf:
    entry: "Type"


@dataclass(eq=False)
class StructOf:
    """A record, a message or a union. A recursive type contains the same object again."""

    fields: dict[str, "Type"] = field(default_factory=dict)


# "text" is for a field whose versions have nothing in common, and "json" for a value of no fixed shape.
Scalar = Literal["null", "boolean", "int32", "int64", "float", "double", "string", "bytes", "text", "json"]
Type = (
    Scalar | Literal["date", "timestamp", "local timestamp", "unbounded decimal"] | Digits | ListOf | MapOf | StructOf
)


class Float32(float):
    """A number that was stored in four bytes."""


class Map(dict[str, Value]):
    """Entries whose names are data, so that one whose value is null is not left out."""


@dataclass
class Timestamp:
    nanos: int
    is_local: bool = False

    def text(self) -> str:
        days, nanos = divmod(self.nanos, DAY_NANOS)
        return f"{EPOCH.date() + timedelta(days)}T{time_text(nanos)}{'' if self.is_local else 'Z'}"


@dataclass
class OutOfRange:
    """A date or a time that ISO 8601 cannot spell, in the form in which it was stored."""

    stored: Value


def date_of(days: int) -> Value:
    return EPOCH.date() + timedelta(days) if days in READABLE_DAYS else OutOfRange(days)


def time_of(count: int, unit_nanos: int) -> Value:
    return time_text(count * unit_nanos) if 0 <= count * unit_nanos <= DAY_NANOS else OutOfRange(count)


def timestamp_of(count: int, unit_nanos: int, is_local: bool = False) -> Value:
    is_readable = count * unit_nanos // DAY_NANOS in READABLE_DAYS
    return Timestamp(count * unit_nanos, is_local) if is_readable else OutOfRange(count)


def time_text(nanos: int) -> str:
    seconds, fraction = divmod(nanos, 10**9)
    decimals = f".{fraction:09}"
    while decimals.endswith("000"):
        decimals = decimals[:-3]
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimals.rstrip('.')}"


def to_float32(number: float) -> Float32:
    return Float32(struct.unpack("f", struct.pack("f", number))[0])


def parse(text: str | bytes) -> Json:
    """Parses JSON with every number as a Decimal, so that none is rounded."""
    return json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)


def is_same_float(value: float, found: float) -> bool:
    """Tells 0 from -0, and takes NaN for NaN, which == does not."""
    return repr(float(value)) == repr(float(to_float32(found) if isinstance(value, Float32) else found))


def text_form(value: Value) -> str | None:
    """Returns the string that is the value's JSON form, or None if its JSON form is no string."""
    match value:
        case str():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case date():
            return value.isoformat()
        case Timestamp():
            return value.text()
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case _:
            return None


def is_json_form(value: Value, found: Json, in_table: bool = False) -> bool:
    """Compares a value with parsed JSON. In a table's JSON, a struct's null fields are left out, and NaN and the
    infinities are bare words."""
    match value:
        case OutOfRange():
            return is_json_form(value.stored, found, in_table)
        case _ if text_form(value) is not None and not (in_table and isinstance(value, float)):
            return bool(found == text_form(value))
        case None | bool():
            return found is value
        case float():
            return isinstance(found, Decimal) and is_same_float(value, float(found))
        case int() | Decimal():
            return isinstance(found, Decimal) and found == value
        case list():
            has_length = isinstance(found, list) and len(found) == len(value)
            return has_length and all(is_json_form(*pair, in_table) for pair in zip(value, found, strict=True))
        case _:
            keeps_nulls = isinstance(value, Map) or not in_table
            names = {name for name in value if keeps_nulls or value[name] is not None}
            has_names = isinstance(found, dict) and found.keys() == names
            return has_names and all(is_json_form(value[name], found[name], in_table) for name in names)
