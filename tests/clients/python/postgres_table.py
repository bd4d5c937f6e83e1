"""Compares copies of a table in PostgreSQL with the table itself: EXPORT [ICEBERG_TABLE]...

The copies are an export of latest values and upsert tables, which pyiceberg reads, all made from Debezium's topic.
The first line of stdin lists each column's name and type, and each further line is a row as `to_json` writes it.
"""

import re
import sys
from datetime import date, datetime, timedelta

import pyarrow.parquet
from pyiceberg.table import StaticTable

from declared import EPOCH, Digits, Json, ListOf, Timestamp, Type, Value, parse, time_text, to_float32
from declared_columns import check_cell, check_type

TYPES: dict[str, Type] = {
    "smallint": "int32",
    "integer": "int32",
    "bigint": "int64",
    "numeric": "unbounded decimal",
    "real": "float",
    "double precision": "double",
    "boolean": "boolean",
    "text": "string",
    "bytea": "bytes",
    "date": "date",
    "time without time zone": "string",
    "timestamp without time zone": "local timestamp",
    "timestamp(3) without time zone": "local timestamp",
    "timestamp with time zone": "timestamp",
    "uuid": "string",
    "jsonb": "json",
}


def column_for(sql_type: str) -> Type:
    if sql_type.endswith("[]"):
        return ListOf(column_for(sql_type[:-2]))
    if digits := re.fullmatch(r"numeric\((\d+),(\d+)\)", sql_type):
        return Digits(int(digits[1]) - int(digits[2]), int(digits[2]))
    return TYPES[sql_type]


def value_of(sql_type: str, stored: Json) -> Value:
    match sql_type.split()[0].removesuffix("(3)"):
        case _ if stored is None:
            return None
        case _ if sql_type.endswith("[]"):
            return [value_of(sql_type[:-2], item) for item in stored]
        case "real":
            return to_float32(float(stored))
        case "double":
            return float(stored)
        case "bytea":
            return bytes.fromhex(stored.removeprefix("\\x"))
        case "date":
            return date.fromisoformat(stored)
        case "time":
            return time_text(nanos_since_epoch(f"1970-01-01T{stored}"))
        case "timestamp":
            return Timestamp(nanos_since_epoch(stored), is_local="without" in sql_type)
        case _:
            return stored


def nanos_since_epoch(text: str) -> int:
    """The server's time zone is UTC, so an offset is always zero."""
    return (datetime.fromisoformat(text).replace(tzinfo=None) - EPOCH) // timedelta(microseconds=1) * 1000


def with_small_types(table: pyarrow.Table) -> pyarrow.Table:
    """pyiceberg gives some strings, bytes and lists Arrow's types with 64-bit offsets."""

    def small(found: pyarrow.DataType) -> pyarrow.DataType:
        if pyarrow.types.is_large_list(found) or pyarrow.types.is_list(found):
            return pyarrow.list_(small(found.value_type))
        return {pyarrow.large_string(): pyarrow.string(), pyarrow.large_binary(): pyarrow.binary()}.get(found, found)

    return table.cast(pyarrow.schema(field.with_type(small(field.type)) for field in table.schema))


def compare(table: pyarrow.Table, columns: Json, expected_rows: list[Json]) -> None:
    names = [name for name in table.column_names if name != "date" and not name.startswith("_")]
    assert names == [name for name, _ in columns], names
    for name, sql_type in columns:
        check_type(column_for(sql_type), table.schema.field(name).type, name)

    rows = table.sort_by("id").to_pylist()
    expected_rows.sort(key=lambda row: row["id"])
    ids, expected_ids = ([int(row["id"]) for row in each] for each in (rows, expected_rows))
    assert ids == expected_ids, f"the copy has the ids {ids}, and the database has {expected_ids}"
    for row, expected in zip(rows, expected_rows, strict=True):
        assert row["_rest"] is None and row["_value"] is None, row
        for name, sql_type in columns:
            check_cell(
                column_for(sql_type), value_of(sql_type, expected[name]), row[name], ..., f"{name} of {row['id']}"
            )


def main() -> None:
    export, *tables = sys.argv[1:]
    columns, *expected_rows = map(parse, sys.stdin.buffer)
    compare(pyarrow.parquet.read_table(export), columns, expected_rows)
    for location in tables:
        print(location)
        compare(with_small_types(StaticTable.from_metadata(location).scan().to_arrow()), columns, expected_rows)


if __name__ == "__main__":
    main()
