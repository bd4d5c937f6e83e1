"""Compares an export with the records that were sent, and with what other engines read from it."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import duckdb
import pandas
import polars
import pyarrow.parquet

from declared import StructOf, Type, Value, parse
from declared_columns import Cell, check_cell, check_type, column_of, merged, unrolled
from random_values import Writer

Position = tuple[int | None, int | None]
Row = dict[str, Cell]
OWN_COLUMNS = {"date", "_partition", "_offset", "_timestamp", "_key", "_rest", "_value", "_tombstone", "_headers"}
OWN_COLUMNS |= {"_far_timestamp", "_schema_id", "_schema_name", "_key_decoded"}


@dataclass
class Encoded:
    """A key or a value. One that must not be decoded has no writer."""

    raw: bytes | None
    headers: list[tuple[str, Any]]
    writer: Writer | None = None
    schema_id: int | None = None
    value: Value = None

    def fields(self) -> dict[str, Value]:
        """A value that is not a record has its one column under the name `value`."""
        is_struct = self.writer is None or isinstance(self.writer.declared, StructOf)
        return self.value or {} if is_struct else {"value": self.value}


@dataclass
class Sent:
    key: Encoded
    value: Encoded


def merged_type(parts: list[Encoded], wraps: bool) -> Type:
    """Returns the type of all the parts. With `wraps`, what is not a struct becomes the field `value` of one."""
    writers = {id(part.writer): part.writer for part in parts if part.writer}.values()
    trees = [unrolled(each) for writer in writers for each in [writer.declared, *writer.other_branches]]
    wrapped = [StructOf({"value": tree}) if wraps and not isinstance(tree, StructOf) else tree for tree in trees]
    return reduce(merged, wrapped, "null")


def read_rows(table: pyarrow.Table) -> list[Row]:
    return sorted(table.to_pylist(), key=lambda row: (row["_partition"], row["_offset"]))


def check_export(export: Path, sent: dict[Position, Sent]) -> list[str]:
    """Checks every column's type and every cell, and returns the rows in a form that can be compared."""
    schemas = [pyarrow.parquet.read_schema(path) for path in export.glob("date=*/*.parquet")]
    assert all(schema.equals(schemas[0]) for schema in schemas), f"the files have different columns: {schemas}"
    schema, rows = schemas[0], read_rows(pyarrow.parquet.read_table(export))
    value_column = column_of(merged_type([record.value for record in sent.values()], wraps=True))
    key_column = column_of(merged_type([record.key for record in sent.values()], wraps=False), depth=1)
    assert isinstance(value_column, StructOf)
    names = {name: f"{name}_" if name in OWN_COLUMNS else name for name in value_column.fields}
    assert set(schema.names) - OWN_COLUMNS == set(names.values()), f"{schema} should have {sorted(names.values())}"
    columns = {names[name]: column for name, column in value_column.fields.items()}
    columns |= {"_schema_id": "int32", "_schema_name": "string", "_key_decoded": key_column}
    for name, column in columns.items():
        if column == "null":
            assert name not in schema.names
        else:
            check_type(column, schema.field(name).type, name)

    assert [(row["_partition"], row["_offset"]) for row in rows] == sorted(sent)
    for row in rows:
        record = sent[row["_partition"], row["_offset"]]
        key, value, rest = record.key, record.value, row["_rest"] and parse(row["_rest"])
        try:
            assert (row["_key"], row["_tombstone"]) == (key.raw, value.raw is None)
            assert row["_value"] == (None if value.writer else value.raw)
            assert (row["_schema_id"], row["_schema_name"]) == (value.schema_id, value.writer and value.writer.name)
            check_cell(value_column, value.fields(), {name: row[names[name]] for name in names}, rest, "value")
            check_cell(key_column, key.value, row.get("_key_decoded"), ..., "key")
        except AssertionError as error:
            raise AssertionError(f"{export}: {error}\nin the row {row}"[:4000]) from error
    return [repr(comparable(row)) for row in rows]


def comparable(cell: Cell) -> Cell:
    """Removes the differences that do not matter: in the order of fields, and in how an engine presents a map."""
    match cell:
        case dict():
            return sorted((name, comparable(member)) for name, member in cell.items())
        case [(str(), _), *_] if isinstance(cell[0], tuple):
            return comparable(dict(cell))
        case [{"key": str(), "value": _}, *_]:
            return comparable({entry["key"]: entry["value"] for entry in cell})
        case list():
            return [comparable(item) for item in cell]
        case _ if hasattr(cell, "tzinfo"):
            return cell.isoformat()
        case _:
            return cell


def check_engines(export: Path) -> None:
    """Checks that DuckDB, Polars and pandas, called as docs/export.md says, read the values that pyarrow reads."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        tables = {
            "DuckDB": connection.read_parquet(str(export)).to_arrow_table(),
            "Polars": polars.read_parquet(export).to_arrow(),
            "pandas": pyarrow.Table.from_pandas(pandas.read_parquet(export, dtype_backend="pyarrow")),
        }
    expected = read_rows(pyarrow.parquet.read_table(export).drop_columns("date"))
    for engine, table in tables.items():
        for ours, theirs in zip(expected, read_rows(table), strict=True):
            for name, cell in ours.items():
                is_same = repr(comparable(cell)) == repr(comparable(theirs[name]))
                assert is_same, f"{export}: {engine} reads {theirs[name]!r} in {name}, and pyarrow reads {cell!r}"
