"""The columns that declared types must get in an export, and the cells that values must get in them."""

from datetime import UTC, timedelta
from decimal import Decimal
from enum import IntEnum
from typing import Any

import pyarrow

from declared import (
    EPOCH,
    Digits,
    Json,
    ListOf,
    MapOf,
    OutOfRange,
    StructOf,
    Timestamp,
    Type,
    Value,
    is_json_form,
    is_same_float,
    parse,
    text_form,
)

Cell = Any
MAX_DEPTH = 16
MAX_PRECISION = 38
INTEGER_DIGITS: dict[Type, Digits] = {"int32": Digits(10, 0), "int64": Digits(19, 0)}
# As in plain JSON, these count as missing values in a string column.
EMPTY: list[Json] = [[], {}]
ARROW_TYPES: dict[Type, pyarrow.DataType] = {
    "boolean": pyarrow.bool_(),
    "int32": pyarrow.int32(),
    "int64": pyarrow.int64(),
    "float": pyarrow.float32(),
    "double": pyarrow.float64(),
    "string": pyarrow.string(),
    "text": pyarrow.string(),
    "json": pyarrow.string(),
    "bytes": pyarrow.binary(),
    "date": pyarrow.date32(),
    "timestamp": pyarrow.timestamp("us", "UTC"),
    "local timestamp": pyarrow.timestamp("us"),
}


class Fit(IntEnum):
    """How much of a value its column holds."""

    EXACT = 0
    # The column has the value in another form, and `_rest` may have it too.
    CONVERTED = 1
    # `_rest` must have the value.
    LOST = 2


def unrolled(declared: Type, ancestors: tuple[Type, ...] = ()) -> Type:
    """Returns a type as a tree, in which a struct is JSON wherever it occurs within itself."""
    match declared:
        case ListOf(element):
            return ListOf(unrolled(element, ancestors))
        case MapOf(entry):
            return MapOf(unrolled(entry, ancestors))
        case StructOf() if declared in ancestors:
            return "json"
        case StructOf(fields):
            return StructOf({name: unrolled(field, (*ancestors, declared)) for name, field in fields.items()})
        case _:
            return declared


def merged(left: Type, right: Type) -> Type:
    """Returns the type of a field that two versions declare differently. Both types must have been unrolled."""
    numbers = [INTEGER_DIGITS.get(kind, kind) for kind in (left, right)]
    match left, right:
        case ("null", other) | (other, "null"):
            return other
        case _ if left == right:
            return left
        case ("json", _) | (_, "json"):
            return "json"
        case ListOf(ours), ListOf(theirs):
            return ListOf(merged(ours, theirs))
        case MapOf(ours), MapOf(theirs):
            return MapOf(merged(ours, theirs))
        case StructOf(our_fields), StructOf(their_fields):
            names = our_fields | their_fields
            return StructOf(
                {name: merged(our_fields.get(name, "null"), their_fields.get(name, "null")) for name in names}
            )
        case "int32" | "int64", "int32" | "int64":
            return "int64"
    match numbers:
        case Digits() as first, Digits() as second:
            return Digits(max(first.whole, second.whole), max(first.scale, second.scale))
        case Digits() | "unbounded decimal", Digits() | "unbounded decimal":
            return "unbounded decimal"
        case Digits() | "unbounded decimal" | "float" | "double", Digits() | "unbounded decimal" | "float" | "double":
            return "double"
        case _:
            return "text"


def column_of(kind: Type, depth: int = 0) -> Type:
    """Returns the column for a merged type, or "null" if it gets none. `depth` is 0 for the whole value."""
    match kind:
        case Digits(whole, scale) if whole + scale > MAX_PRECISION:
            return "json"
        case ListOf() | MapOf() | StructOf() if depth > MAX_DEPTH:
            return "json"
        case ListOf("null"):
            return "json"
        case MapOf("null"):
            return MapOf("json")
        case ListOf(element):
            return ListOf(column_of(element, depth + 1))
        case MapOf(entry):
            return MapOf(column_of(entry, depth + 1))
        case StructOf(fields):
            columns = {name: column_of(field, depth + 1) for name, field in fields.items() if field != "null"}
            return StructOf(columns) if columns or depth == 0 else "json"
        case _:
            return kind


def check_type(column: Type, found: pyarrow.DataType, path: str) -> None:
    problem = f"{path} has the type {found}, and not {column}"
    match column:
        case ListOf(element):
            assert pyarrow.types.is_list(found), problem
            check_type(element, found.value_type, f"{path}[]")
        case MapOf(entry):
            assert pyarrow.types.is_map(found) and found.key_type == pyarrow.string(), problem
            check_type(entry, found.item_type, f"{path}{{}}")
        case StructOf(fields):
            assert pyarrow.types.is_struct(found) and sorted(found.names) == sorted(fields), problem
            for name, field in fields.items():
                check_type(field, found.field(name).type, f"{path}.{name}")
        case Digits(whole, scale):
            assert found == pyarrow.decimal128(whole + scale, scale), problem
        case "unbounded decimal":
            assert pyarrow.types.is_decimal128(found), problem
        case _:
            assert getattr(found, "storage_type", found) == ARROW_TYPES[column], problem


def check_cell(column: Type, value: Value, cell: Cell, rest: Json, path: str) -> Fit:
    """Checks a value against its cell, and against what `_rest` has at its place. With `rest=...`, only the cell."""
    problem = f"{path} is {value!r}, but its {column} column has {cell!r}, and _rest has {rest!r}"
    match column:
        case _ if value is None:
            assert cell is None, problem
            fit = Fit.EXACT
        case StructOf():
            assert cell is not None, problem
            return check_fields(column, value, cell, rest, path)
        case MapOf(entry):
            assert cell is not None and sorted(name for name, _ in cell) == sorted(value), problem
            fits = (check_cell(entry, value[name], item, ..., f"{path}[{name!r}]") for name, item in cell)
            fit = max(fits, default=Fit.EXACT)
        case ListOf(element):
            assert cell is not None and len(cell) == len(value), problem
            pairs = enumerate(zip(value, cell, strict=True))
            fit = max((check_cell(element, *pair, ..., f"{path}[{at}]") for at, pair in pairs), default=Fit.EXACT)
        case _:
            is_right, fit = judge_scalar(column, value, cell)
            assert is_right, problem
    if rest is not ... and (rest is not None or fit == Fit.LOST):
        assert fit != Fit.EXACT and is_json_form(value, rest, in_table=True), problem
    return fit


def check_fields(column: StructOf, value: Value, cell: Cell, rest: Json, path: str) -> Fit:
    columns = column.fields
    assert all(value[name] is None for name in value.keys() - columns.keys()), f"{path} lacks a column for {value}"
    rests = dict.fromkeys(columns, ...) if rest is ... else rest or {}
    assert rests.keys() <= columns.keys(), f"_rest has {rest} at {path}"
    fits = (
        check_cell(kind, value.get(name), cell[name], rests.get(name), f"{path}.{name}")
        for name, kind in columns.items()
    )
    return max(fits, default=Fit.EXACT)


def judge_scalar(column: Type, value: Value, cell: Cell) -> tuple[bool, Fit]:
    """Returns whether the cell is right, and how much of the value it holds."""
    match column, value:
        case "json", _:
            return cell is not None and is_json_form(value, parse(cell), in_table=True), Fit.EXACT
        case "text", _ if text_form(value) is not None:
            return cell == text_form(value), Fit.CONVERTED
        case "text", list() | dict() if any(is_json_form(value, empty, in_table=True) for empty in EMPTY):
            return cell is None, Fit.LOST
        case ("text", _) | ("string", OutOfRange()):
            return cell is not None and is_json_form(value, parse(cell), in_table=True), Fit.CONVERTED
        case _, OutOfRange():
            return cell is None, Fit.LOST
        case _, Timestamp(nanos, is_local):
            instant = EPOCH.replace(tzinfo=None if is_local else UTC) + timedelta(microseconds=nanos // 1000)
            return cell == instant, Fit.LOST if nanos % 1000 else Fit.EXACT
        case "double", int() | Decimal():
            if cell is None:
                return abs(Decimal(value)) > 2**53 or len(Decimal(value).as_tuple().digits) > 15, Fit.LOST
            is_rounded = Decimal(repr(cell)) != value and cell != value
            return cell == float(value), Fit.LOST if is_rounded else Fit.CONVERTED
        case _, float():
            return isinstance(cell, float) and is_same_float(value, cell), Fit.EXACT
        case _:
            return cell == value and isinstance(cell, bool) == isinstance(value, bool), Fit.EXACT
