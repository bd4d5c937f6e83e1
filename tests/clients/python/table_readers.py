"""Reads Iceberg tables in pyiceberg, Polars, DuckDB and Spark, behind one interface.

Each engine is imported only when it is used, because Spark has an environment of its own. S3's endpoint and keys come
from the AWS_* variables, and the region is always given, so that no engine asks AWS for it.
"""

import importlib.util
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import pyarrow
    from pyiceberg.table import Table
    from pyspark.sql import DataFrame

Cell: TypeAlias = Any
Row = dict[str, Cell]
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {"=": operator.eq, "<": operator.lt, ">": operator.gt}
ENDPOINT = os.environ.get("AWS_ENDPOINT_URL")
KEY, SECRET, REGION = (os.environ[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"))
POSITION = ["_kafka_partition", "_kafka_offset"]


@dataclass(frozen=True)
class Target:
    """A table at one snapshot, found through `catalog` if that is given, and otherwise by its location."""

    name: str
    location: str
    catalog: str | None
    snapshot_id: int | None


@dataclass(frozen=True)
class Filter:
    """Dots in `column` lead into structs. The operator `is` goes with the value `None`."""

    column: str
    operator: str
    value: Cell


class Reader(Protocol):
    # Whether `NaN > 1` is true.
    orders_nan_last: bool

    def open(self, target: Target) -> None: ...

    def rows(self, columns: tuple[str, ...]) -> list[Row]:
        """Reads every row, with all its columns if none is named."""

    def positions(self, where: Filter) -> list[Row]: ...

    def count(self) -> int:
        """Counts the rows, which an engine may do from the metadata alone."""

    def extremes(self, column: str) -> tuple[Any, Any]:
        """Finds a column's least and greatest value, which an engine may take from the files' bounds."""

    def run(self, lines: str) -> None:
        """Runs the lines that Siltlog prints for this engine."""


def load_table(target: Target) -> "Table":
    from pyiceberg.catalog import load_catalog
    from pyiceberg.table import StaticTable

    settings = {"s3.access-key-id": KEY, "s3.secret-access-key": SECRET, "s3.region": REGION}
    if target.catalog:
        return load_catalog("lake", type="rest", uri=target.catalog, **settings).load_table(("siltlog", target.name))
    return StaticTable.from_metadata(target.location, settings | ({"s3.endpoint": ENDPOINT} if ENDPOINT else {}))


def arrow_rows(table: "pyarrow.Table") -> list[Row]:
    rows: list[Row] = table.to_pylist(maps_as_pydicts="strict")
    return rows


class PyIceberg:
    orders_nan_last = False

    def open(self, target: Target) -> None:
        self.table, self.snapshot_id = load_table(target), target.snapshot_id

    def rows(self, columns: tuple[str, ...]) -> list[Row]:
        return arrow_rows(self.table.scan(selected_fields=columns or ("*",), snapshot_id=self.snapshot_id).to_arrow())

    def positions(self, where: Filter) -> list[Row]:
        from pyiceberg.expressions import EqualTo, GreaterThan, IsNull, LessThan

        if where.operator == "is":
            condition = IsNull(where.column)
        else:
            condition = {"=": EqualTo, "<": LessThan, ">": GreaterThan}[where.operator](where.column, where.value)
        return arrow_rows(self.table.scan(condition, tuple(POSITION), snapshot_id=self.snapshot_id).to_arrow())

    def count(self) -> int:
        return int(self.table.scan(selected_fields=tuple(POSITION), snapshot_id=self.snapshot_id).to_arrow().num_rows)

    def extremes(self, column: str) -> tuple[Any, Any]:
        import pyarrow.compute

        values = self.table.scan(selected_fields=(column,), snapshot_id=self.snapshot_id).to_arrow()[column]
        found = pyarrow.compute.min_max(values).as_py()
        return found["min"], found["max"]

    def run(self, lines: str) -> None:
        exec(lines, {})


class Polars:
    orders_nan_last = True

    def open(self, target: Target) -> None:
        import polars

        source = load_table(target) if target.catalog or ENDPOINT else target.location
        self.frame = polars.scan_iceberg(source, snapshot_id=target.snapshot_id)

    def rows(self, columns: tuple[str, ...]) -> list[Row]:
        return self.frame.select(columns or "*").collect().to_dicts()

    def positions(self, where: Filter) -> list[Row]:
        import polars

        root, *inner = where.column.split(".")
        column = polars.col(root)
        for name in inner:
            column = column.struct.field(name)
        condition = column.is_null() if where.operator == "is" else OPERATORS[where.operator](column, where.value)
        return self.frame.filter(condition).select(POSITION).collect().to_dicts()

    def count(self) -> int:
        import polars

        return int(self.frame.select(polars.len()).collect().item())

    def extremes(self, column: str) -> tuple[Any, Any]:
        import polars

        least, greatest = self.frame.select(a=polars.min(column), b=polars.max(column)).collect().row(0)
        return least, greatest

    def run(self, lines: str) -> None:
        exec(lines, {})


def sql_condition(where: Filter, bytes_literal: Callable[[bytes], str], zoned: str, local: str) -> str:
    """Spells a filter on the table `t`. `zoned` and `local` are the engine's names for the two types of timestamp."""
    match where.value:
        case None:
            literal = "NULL"
        case str(text):
            literal = f"'{text}'"
        case bytes(data):
            literal = bytes_literal(data)
        case datetime() as time:
            literal = f"{zoned if time.tzinfo else local} '{time.isoformat(' ')}'"
        case date() as day:
            literal = f"DATE '{day}'"
        case float(number):
            literal = f"CAST('{number}' AS DOUBLE)"
        case Decimal() as number:
            literal = f"{number:f}"
        case other:
            literal = str(other)
    return f"t.{where.column} {where.operator} {literal}"


class DuckDb:
    orders_nan_last = True

    def connect(self) -> None:
        import duckdb

        # The extensions come from Python packages, and DuckDB checks their signatures as it loads them.
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        for name in ("httpfs", "avro", "iceberg"):
            package = importlib.util.find_spec(f"duckdb_extension_{name}")
            assert package and package.origin
            [extension] = Path(package.origin).parent.rglob("*.duckdb_extension")
            self.connection.execute(f"LOAD '{extension}'")
        self.connection.execute("SET TimeZone = 'UTC'")
        if ENDPOINT:
            self.connection.execute(f"""
                CREATE SECRET (TYPE s3, KEY_ID '{KEY}', SECRET '{SECRET}', REGION '{REGION}', URL_STYLE 'path',
                    ENDPOINT '{ENDPOINT.removeprefix("http://")}', USE_SSL false)
            """)

    def open(self, target: Target) -> None:
        self.connect()
        if target.catalog:
            options = f"TYPE iceberg, ENDPOINT '{target.catalog}', AUTHORIZATION_TYPE 'none'"
            self.connection.execute(f"ATTACH '' AS lake ({options})")
            version = f" AT (VERSION => {target.snapshot_id})" if target.snapshot_id else ""
            self.source = f'lake.siltlog."{target.name}"{version}'
        else:
            version = f", snapshot_from_id = {target.snapshot_id}" if target.snapshot_id else ""
            self.source = f"iceberg_scan('{target.location}'{version})"

    def select(self, columns: str, condition: str = "true") -> list[Row]:
        query = f"SELECT {columns} FROM (FROM {self.source}) t WHERE {condition}"
        return arrow_rows(self.connection.execute(query).to_arrow_table())

    def rows(self, columns: tuple[str, ...]) -> list[Row]:
        return self.select(", ".join(columns) or "*")

    def positions(self, where: Filter) -> list[Row]:
        condition = sql_condition(where, lambda data: f"from_hex('{data.hex()}')", "TIMESTAMPTZ", "TIMESTAMP")
        return self.select(", ".join(POSITION), condition)

    def count(self) -> int:
        return int(self.select("count(*) AS n")[0]["n"])

    def extremes(self, column: str) -> tuple[Any, Any]:
        [found] = self.select(f"min(t.{column}) AS a, max(t.{column}) AS b")
        return found["a"], found["b"]

    def run(self, lines: str) -> None:
        self.connect()
        print(self.connection.execute(lines).to_arrow_table())


class Spark:
    orders_nan_last = True

    def __init__(self) -> None:
        from spark_session import iceberg_session

        self.spark = iceberg_session({"spark.sql.session.timeZone": "UTC", "spark.sql.shuffle.partitions": "2"})

    def open(self, target: Target) -> None:
        reader = self.spark.read.format("iceberg")
        if target.snapshot_id:
            reader = reader.option("versionAsOf", target.snapshot_id)
        if target.catalog:
            settings = {"": "org.apache.iceberg.spark.SparkCatalog", ".type": "rest", ".uri": target.catalog}
            for suffix, value in settings.items():
                self.spark.conf.set(f"spark.sql.catalog.checked{suffix}", value)
            self.frame = reader.table(f"checked.siltlog.`{target.name}`")
        else:
            self.frame = reader.load(target.location)

    def collect(self, frame: "DataFrame") -> list[Row]:
        """PySpark gives a timestamp with a zone as the local time, without the zone."""
        from pyspark.sql.types import TimestampType

        zoned = [field.name for field in frame.schema if isinstance(field.dataType, TimestampType)]
        rows = [row.asDict(recursive=True) for row in frame.collect()]
        return [row | {name: row[name].astimezone() for name in zoned if row[name]} for row in rows]

    def rows(self, columns: tuple[str, ...]) -> list[Row]:
        return self.collect(self.frame.select(*columns or "*"))

    def positions(self, where: Filter) -> list[Row]:
        condition = sql_condition(where, lambda data: f"X'{data.hex()}'", "TIMESTAMP", "TIMESTAMP_NTZ")
        return self.collect(self.frame.alias("t").where(condition).select(POSITION))

    def count(self) -> int:
        return int(self.frame.count())

    def extremes(self, column: str) -> tuple[Any, Any]:
        [found] = self.collect(self.frame.selectExpr(f"min({column}) AS a", f"max({column}) AS b"))
        return found["a"], found["b"]

    def run(self, lines: str) -> None:
        exec(lines, {"spark": self.spark})


READERS: dict[str, Callable[[], Reader]] = {"pyiceberg": PyIceberg, "Polars": Polars, "DuckDB": DuckDb, "Spark": Spark}
