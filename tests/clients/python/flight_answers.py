"""Prints the flights' count, each carrier's mean delay and each aircraft's latest flight: ENGINE PATH [FROM UNTIL]

With the ENGINE `source`, DuckDB reads the original JSON Lines between two dates. With `duckdb` or `pyarrow`, that
library reads an export.
"""

import sys
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.compute
import pyarrow.dataset
import pyarrow.parquet

Rows = list[tuple[Any, ...]]
COLUMNS = [
    *("tailnum", "year", "month", "day", "dep_time", "sched_dep_time", "dep_delay", "arr_time", "sched_arr_time"),
    *("arr_delay", "carrier", "flight", "origin", "dest", "air_time", "distance", "hour", "minute", "time_hour"),
]
SOURCE = """
    SELECT * FROM read_json($path, timestampformat = 'none') WITH ORDINALITY
    WHERE time_hour >= $start AND time_hour < $until
"""
EXPORT = "SELECT *, _offset AS ordinality FROM read_parquet($path || '/*/*.parquet')"


def by_duckdb(query: str, parameters: dict[str, str]) -> tuple[int, Rows, Rows]:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute(f"CREATE TABLE flights AS {query}", parameters)
        [(count,)] = connection.sql("SELECT count(*) FROM flights").fetchall()
        delays = connection.sql("SELECT carrier, avg(dep_delay) FROM flights GROUP BY carrier").fetchall()
        latest = connection.sql(f"""
            SELECT {", ".join(COLUMNS)} FROM flights WHERE tailnum IS NOT NULL
            QUALIFY ordinality = max(ordinality) OVER (PARTITION BY tailnum)
        """).fetchall()
        return count, delays, latest


def by_pyarrow(export: str) -> tuple[int, Rows, Rows]:
    for path in Path(export).glob("*/*.parquet"):
        group = pyarrow.parquet.read_metadata(path).row_group(0)
        assert all(group.column(index).compression == "ZSTD" for index in range(group.num_columns))
        assert all(group.column(index).statistics.has_min_max for index in range(3))
    flights = pyarrow.dataset.dataset(export, partitioning="hive").to_table()
    delays = flights.group_by("carrier").aggregate([("dep_delay", "mean")]).to_pylist()
    lasts = flights.filter(pyarrow.compute.field("tailnum").is_valid()).group_by("tailnum")
    lasts = lasts.aggregate([("_offset", "max")])
    latest = lasts.join(flights.select([*COLUMNS, "_offset"]), ["tailnum", "_offset_max"], ["tailnum", "_offset"])
    rows = [tuple(row.values()) for row in latest.select(COLUMNS).to_pylist()]
    return flights.num_rows, [(row["carrier"], row["dep_delay_mean"]) for row in delays], rows


def main() -> None:
    engine, path, *dates = sys.argv[1:]
    if engine == "source":
        start, until = dates or ("0", "9")
        count, delays, latest = by_duckdb(SOURCE, {"path": path, "start": start, "until": until})
    else:
        count, delays, latest = by_pyarrow(path) if engine == "pyarrow" else by_duckdb(EXPORT, {"path": path})
    print("count", count)
    for carrier, delay in sorted(delays):
        print("delay", carrier, None if delay is None else f"{delay:.9f}")
    for row in sorted(latest):
        print("latest", *row)


if __name__ == "__main__":
    main()
