"""Converts JSON Lines to zstd Parquet with DuckDB, and prints the seconds that took: JSON_LINES TARGET [by-date]."""

import sys
import time

import duckdb

ONE_FILE = "COPY (FROM read_json($source)) TO $target (FORMAT parquet, COMPRESSION zstd)"
BY_DATE = """
    COPY (SELECT *, time_hour::DATE AS date FROM read_json($source))
    TO $target (FORMAT parquet, COMPRESSION zstd, PARTITION_BY (date))
"""


def main() -> None:
    source, target, *by_date = sys.argv[1:]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        start = time.perf_counter()
        connection.execute(BY_DATE if by_date else ONE_FILE, {"source": source, "target": target})
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
