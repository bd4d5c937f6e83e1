"""Writes inputs for `siltlog produce` in the working directory: flights JSON_LINES | types | bombs."""

import datetime as dt
import json
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq

CONFIG: dict[str, str | bool | int | float | list[str]] = {"autoinstall_known_extensions": False}
DUCKDB_TYPES = """
    SELECT '0e3f1c52-7f0b-4a52-9c3e-5d1b2a7c9e10'::UUID AS id, '{"a": [1, 2]}'::JSON AS doc,
        'b'::ENUM('a', 'b') AS kind, 'infinity'::TIMESTAMP AS never, '-infinity'::DATE AS always,
        1.5::DECIMAL(4, 2) AS small, MAP {'k': NULL} AS tags
"""


def flights(source: str) -> None:
    """Writes the flights as several layouts of JSON, and as Parquet with each codec."""
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    Path("array.json").write_text(json.dumps(rows))
    Path("pretty.json").write_text(json.dumps(rows, indent=2))
    Path("objects.json").write_text("".join(json.dumps(row, indent=2) + "\n" for row in rows))
    table = pa.Table.from_pylist(rows)
    times = table["time_hour"].cast(pa.timestamp("us", "UTC"))
    table = table.set_column(table.num_columns - 1, "time_hour", times)
    for codec in ["snappy", "gzip", "zstd", "lz4", "brotli"]:
        pq.write_table(table, f"{codec}.parquet", compression=codec, row_group_size=len(rows) // 3)
    with duckdb.connect(config=CONFIG) as connection:
        connection.execute("COPY (FROM 'snappy.parquet') TO 'duckdb.parquet'")


def types() -> None:
    """Writes Parquet files with unusual column types and extreme values."""
    columns = {
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "least": pa.array([-(2**63), 0]),
        "price": pa.array([Decimal("12345678901234567890123456789012345.678"), Decimal("-0.050")]),
        "wide": pa.array([Decimal("1" * 60), None], pa.decimal256(60)),
        "ratio": pa.array([float("nan"), float("-inf")]),
        "single": pa.array([0.1, 3], pa.float32()),
        "at": pa.array([1767225600123456789, -1], pa.timestamp("ns", "Europe/Oslo")),
        "local": pa.array([1767225600000, None], pa.timestamp("ms")),
        "day": pa.array([dt.date(2026, 1, 31), dt.date(1, 1, 1)]),
        "time": pa.array([dt.time(8, 5, 0, 250), None]),
        "bytes": pa.array([b"\xff\0", b""]),
        "text": pa.array(['é"\n', ""]).dictionary_encode(),
        "nested": pa.array([{"list": [[1, None], []], "flag": True}, None]),
        "map": pa.array([[(1, "a"), (2, None)], []], pa.map_(pa.int32(), pa.string())),
        "none": pa.array([None, None]),
    }
    pq.write_table(pa.table(columns), "types.parquet")
    spark = {
        "near": pa.array([1767225600123456789], pa.timestamp("ns")),
        "far": pa.array([[dt.datetime(9999, 12, 31, 23, 59, 59, 999999)]]),
    }
    pq.write_table(pa.table(spark), "int96.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    with duckdb.connect(config=CONFIG) as connection:
        connection.execute(f"COPY ({DUCKDB_TYPES}) TO 'duckdb.parquet'")
        connection.execute("COPY (SELECT INTERVAL 1 MONTH AS span) TO 'interval.parquet'")
    pq.write_table(pa.table({"a": [dt.timedelta(seconds=1)]}), "duration.parquet")
    pandas.DataFrame({"a": pandas.period_range("2026-01", periods=1, freq="M")}).to_parquet("period.parquet")
    polars.DataFrame({"a": polars.Series([1], dtype=polars.Int128)}).write_parquet("int128.parquet")
    pq.write_table(pa.table({"a": [1]}, metadata={"siltlog.fields": "[]"}), "edited.parquet")


def bombs() -> None:
    """Writes small Parquet files that become very large when they are decoded."""
    indices = pa.repeat(pa.scalar(0, pa.int32()), 100_000)
    repeated = pa.DictionaryArray.from_arrays(indices, pa.array(["x" * 500_000]))
    pq.write_table(pa.table({"text": repeated}), "rows.parquet", compression="zstd")
    mixed = pa.DictionaryArray.from_arrays(pa.array([0] + [1] * 100_000, pa.int32()), pa.array(["", "x" * 100_000]))
    pq.write_table(pa.table({"text": mixed}), "mixed.parquet", compression="zstd", store_schema=False)
    pq.write_table(pa.table({"x" * 10_000: pa.nulls(2_000_000, pa.int8())}), "name.parquet", store_schema=False)
    page = pa.table({"text": ["x" * 20_000] * 1000})
    pq.write_table(
        page, "page.parquet", compression="zstd", use_dictionary=False, data_page_size=1 << 30, write_statistics=False
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["flights", source]:
            flights(source)
        case ["types"]:
            types()
        case ["bombs"]:
            bombs()
        case _:
            sys.exit(__doc__)
