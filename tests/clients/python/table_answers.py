"""Compares what engines read from Iceberg tables with the tables' source records: table_answers.py ENGINE...

Each line of stdin is a check, in JSON. A line is printed for each engine and check that agree. The first difference
ends the program.

- `name`, `location`, `catalog` and `snapshot_id` find a table. It must have a row for each of the first `records` lines
  of the file `source` or, with `key`, for the last of each value of that field and for all that lack one. Filters on
  each column in `filters`, and the extremes of those columns, must agree with those rows. With `columns`,
  only those are read.
- With `only`, which is a column and a value, the one query is for that value, and it must find `records` rows.
- With `lines`, each engine runs its own lines.
"""

import base64
import gc
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, date, datetime
from decimal import Context, Decimal
from functools import cache, reduce
from itertools import islice
from typing import Any

from table_readers import OPERATORS, POSITION, READERS, Cell, Filter, PyIceberg, Reader, Row, Target

EXACT = Context(prec=99)


def canonical(value: object) -> str:
    """Spells a cell and the JSON that it came from in the same way. A null field is left out."""
    match value:
        case int() | str() | None:
            return repr(value)
        case float():
            return canonical(Decimal(repr(value)) if math.isfinite(value) else json.dumps(value))
        case Decimal():
            return f"{value.normalize(EXACT):f}"
        case dict():
            fields = sorted([f"{name}: {canonical(inner)}" for name, inner in value.items() if inner is not None])
            return "{" + ", ".join(fields) + "}"
        case list():
            return "[" + ", ".join(map(canonical, value)) + "]"
        case bytes():
            return repr(base64.b64encode(value).decode())
        case datetime() if value.tzinfo:
            return repr(value.astimezone(UTC).isoformat().replace("+00:00", "Z"))
        case date():
            return repr(value.isoformat())
    raise TypeError(repr(value))


def count_rows(rows: Iterable[Row], empty_is_null: bool) -> Counter[str]:
    if empty_is_null:
        rows = ({name: cell for name, cell in row.items() if cell not in ([], {})} for row in rows)
    return Counter(map(canonical, rows))


@cache
def source_rows(
    path: str, records: int, key: str | None, columns: tuple[str, ...], empty_is_null: bool
) -> Counter[str]:
    with open(path) as lines:
        rows = [json.loads(line, parse_float=Decimal) for line in islice(lines, records)]
    latest = {at if key is None or row.get(key) is None else (row[key],): row for at, row in enumerate(rows)}
    selected = ({name: row[name] for name in columns} if columns else row for row in latest.values())
    return count_rows(selected, empty_is_null)


def fields_of(row: Row) -> Row:
    """Leaves out the columns that Siltlog adds. A field whose name is taken has a column that ends in `_`."""
    return {name.removesuffix("_"): cell for name, cell in row.items() if name[0] != "_" or name[-1] == "_"}


def cell_of(row: Row, column: str) -> Cell:
    return reduce(lambda struct, name: struct and struct[name], column.split("."), row)


def is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def matches(reader: Reader, cell: Cell, where: Filter) -> bool:
    if cell is None or where.operator == "is":
        return cell is where.value
    if is_nan(cell):
        return where.operator == ">" and reader.orders_nan_last
    return bool(OPERATORS[where.operator](cell, where.value))


def positions(rows: list[Row]) -> list[tuple[int, ...]]:
    return sorted(tuple(row[name] for name in POSITION) for row in rows)


def check_filters(reader: Reader, rows: list[Row], column: str) -> None:
    cells = [cell_of(row, column) for row in rows]
    values = sorted({cell for cell in cells if cell is not None and not is_nan(cell)})
    least, middle, greatest = values[0], values[len(values) // 2], values[-1]
    comparisons = [("=", least), ("=", middle), ("=", greatest), ("<", middle), (">", middle), ("is", None)]
    for where in (Filter(column, operator, value) for operator, value in comparisons):
        wanted = positions([row for row, cell in zip(rows, cells, strict=True) if matches(reader, cell, where)])
        found = positions(reader.positions(where))
        assert found == wanted, f"{where} finds {len(found)} rows, {found[:5]}, and not {len(wanted)}, {wanted[:5]}"
    if "." not in column and not any(map(is_nan, cells)):
        extremes = reader.extremes(column)
        assert extremes == (least, greatest), f"{column} has the extremes {extremes}, and not {least, greatest}"


def check_table(reader: Reader, check: dict[str, Any]) -> None:
    reader.open(Target(check["name"], check["location"], check.get("catalog"), check.get("snapshot_id")))
    if "only" in check:
        column, value = check["only"]
        where = Filter(column, "=", datetime.fromisoformat(value) if column == "_kafka_timestamp" else value)
        assert len(reader.positions(where)) == check["records"]
        return
    columns = tuple(check.get("columns") or ())
    # pyiceberg 0.12 rebuilds a list or a map of structs without its nulls, in any table.
    rows, empty_is_null = reader.rows(columns), isinstance(reader, PyIceberg)
    wanted = source_rows(check["source"], check["records"], check.get("key"), columns, empty_is_null)
    found = count_rows(map(fields_of, rows), empty_is_null)
    missing, extra = (list(islice(rest, 2)) for rest in (wanted - found, found - wanted))
    assert not missing and not extra, f"{len(rows)} rows, which lack {missing} and have {extra}"
    assert reader.count() == len(rows)
    for column in check.get("filters", []):
        check_filters(reader, rows, column)


def main() -> None:
    # Rows have no cycles, and searching millions of them for one would take most of the time.
    gc.set_threshold(1_000_000)
    checks = [json.loads(line) for line in sys.stdin]
    for engine in sys.argv[1:]:
        reader = READERS[engine]()
        for check in checks:
            try:
                if "lines" in check:
                    reader.run(check["lines"][engine])
                else:
                    check_table(reader, check)
            except Exception as error:
                error.add_note(f"in {engine}, for {check}")
                raise
            print("agreed", engine, flush=True)


if __name__ == "__main__":
    main()
