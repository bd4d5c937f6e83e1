"""Prints the last line of each `tailnum`, in file order, as DuckDB finds them: JSON_LINES.

This is what key compaction must leave of the flights. Flights without a `tailnum` are left out.
"""

import sys

import duckdb

QUERY = """
    SELECT arg_max(line, position)
    FROM read_json_objects($path, format = 'newline_delimited') WITH ORDINALITY AS flights(line, position)
    WHERE (line ->> 'tailnum') IS NOT NULL
    GROUP BY line ->> 'tailnum'
    ORDER BY max(position)
"""


def main() -> None:
    (path,) = sys.argv[1:]
    # DuckDB has JSON support built in, and must not download any extension.
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        for (line,) in connection.execute(QUERY, {"path": path}).fetchall():
            print(line)


if __name__ == "__main__":
    main()
