"""Rebuilds every record of an export from its row, as docs/export.md says to, and compares: EXPORT RECORDS [by-name].

RECORDS is the output of `siltlog consume --format json`. Prints how many rows there are, and how many of them have
their whole value in typed columns. With `by-name`, the files may differ in their columns.
"""

import base64
import json
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.dataset
import pyarrow.parquet

Json = Any
Cell = Any
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROS_PER_UNIT: dict[str, int | Decimal] = {
    "epoch_s": 10**6,
    "epoch_ms": 10**3,
    "epoch_us": 1,
    "truncated_epoch_ns": Decimal("0.001"),
}


def parse(text: str | bytes) -> Json:
    """Parses JSON with every number as a Decimal, so that none is rounded."""
    return json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)


def from_column(cell: Cell, kind: Json) -> Json:
    match kind:
        case _ if cell is None:
            return None
        case {"struct": fields}:
            present = (field for field in fields if cell[field["column"]] is not None)
            return {field["name"]: from_column(cell[field["column"]], field["type"]) for field in present}
        case {"list": element}:
            return [from_column(item, element) for item in cell]
        case "int32" | "int64" | "double":
            return Decimal(repr(cell))
        case "json":
            return parse(cell)
        case "date":
            return cell.isoformat()
        case "timestamp" | "truncated_timestamp":
            digits = "microseconds" if cell.microsecond % 1000 else "milliseconds" if cell.microsecond else "seconds"
            return cell.replace(tzinfo=None).isoformat(timespec=digits) + "Z"
        case "epoch_s" | "epoch_ms" | "epoch_us" | "truncated_epoch_ns":
            return Decimal((cell - EPOCH) // timedelta(microseconds=1)) / MICROS_PER_UNIT[kind]
        case _:
            return cell


def merge(typed: Json, rest: Json) -> Json:
    if isinstance(typed, dict) and isinstance(rest, dict):
        return typed | {name: merge(typed.get(name), value) for name, value in rest.items()}
    return rest


def is_same(left: Json, right: Json) -> bool:
    """Compares JSON values strictly. Python's == would take true for 1, and 0 for -0."""
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(is_same(left[name], right[name]) for name in left)
    if isinstance(left, list):
        return len(left) == len(right) and all(map(is_same, left, right))
    if isinstance(left, Decimal) and left.is_nan():
        return bool(right.is_nan())
    return bool(left == right) and (not isinstance(left, Decimal) or left.is_signed() == right.is_signed())


def field(record: dict[str, Any], name: str) -> bytes | None:
    if f"{name}_base64" in record:
        return base64.b64decode(record[f"{name}_base64"])
    return None if record[name] is None else bytes(record[name], "utf-8")


def check(row: dict[str, Any], fields: Json, folder: str, record: dict[str, Any]) -> None:
    timestamp_ms = (row["_timestamp"] - EPOCH) // timedelta(milliseconds=1)
    assert (row["_far_timestamp"] or timestamp_ms) == record["timestamp"]
    assert date.fromisoformat(folder.removeprefix("date=")) == row["_timestamp"].date()
    assert row["_key"] == field(record, "key")
    assert row["_headers"] == [{name: field(pair, name) for name in ("key", "value")} for pair in record["headers"]]
    value = field(record, "value")
    assert row["_tombstone"] == (value is None)
    if value is None or row["_value"] is not None:
        assert row["_value"] == value
        return
    typed = from_column(row, {"struct": fields})
    assert is_same(typed if row["_rest"] is None else merge(typed, parse(row["_rest"])), parse(value))


def main() -> None:
    export, records_path, *by_name = sys.argv[1:]
    lines = map(json.loads, Path(records_path).read_bytes().splitlines())
    records = {(record["partition"], record["offset"]): record for record in lines}
    count, typed_count, schemas = len(records), 0, []
    for path in Path(export).glob("date=*/*"):
        file = pyarrow.parquet.ParquetFile(path)
        fields = json.loads(file.metadata.metadata[b"siltlog.fields"])
        schemas.append(file.schema_arrow)
        for row in file.read().to_pylist():
            record = records.pop((row["_partition"], row["_offset"]), None)
            assert record is not None, f"it is not in the log, or is in the export twice: {row}"
            try:
                check(row, fields, path.parent.name, record)
            except AssertionError as error:
                raise AssertionError(f"{record}\nbecame {row}") from error
            typed_count += not row["_tombstone"] and row["_value"] is None and row.get("_rest") is None
    assert not records, f"{len(records)} records are missing, such as {next(iter(records.values()))}"

    if not by_name:
        assert all(schema.equals(schemas[0]) for schema in schemas)
        assert pyarrow.dataset.dataset(export, partitioning="hive").to_table().num_rows == count
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        table = connection.read_parquet(f"{export}/**/*.parquet", union_by_name=bool(by_name))
        assert table.to_arrow_table().num_rows == count
    print(count, typed_count)


if __name__ == "__main__":
    main()
