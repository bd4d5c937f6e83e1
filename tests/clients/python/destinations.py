"""Prints each destination and its count of flights, as DuckDB finds them: JSON_LINES."""

import sys

import duckdb


def main() -> None:
    (path,) = sys.argv[1:]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        query = "SELECT dest, count(*) FROM read_json($path) GROUP BY dest"
        for destination, count in connection.execute(query, {"path": path}).fetchall():
            print(destination, count)


if __name__ == "__main__":
    main()
