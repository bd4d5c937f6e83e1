"""Times one query in DuckDB on a table and on an export of the same flights: TABLE_LOCATION EXPORT_FOLDER.

It also counts the files of the table's days.
"""

import json
import sys
import time
from collections import Counter
from statistics import median

from pyiceberg.table import StaticTable

from table_readers import DuckDb

ROUNDS = 15
QUERY = "SELECT carrier, count(*), round(avg(arr_delay), 6) FROM {} GROUP BY carrier ORDER BY carrier"


def main() -> None:
    location, export = sys.argv[1:]
    sources = {
        "table_ms": ("iceberg_scan($path)", location),
        "export_ms": ("read_parquet($path)", f"{export}/date=*/*.parquet"),
    }
    duckdb, answers = DuckDb(), []
    duckdb.connect()
    times_ms: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(1 + ROUNDS):
        for name, (source, path) in sources.items():
            start = time.perf_counter()
            answers.append(duckdb.connection.execute(QUERY.format(source), {"path": path}).fetchall())
            times_ms[name].append((time.perf_counter() - start) * 1000)
    assert answers[0] and all(answer == answers[0] for answer in answers), "the table and the export disagree"

    files_by_day = Counter(task.file.partition[0] for task in StaticTable.from_metadata(location).scan().plan_files())
    # The first round is a warm-up.
    figures = {name: median(samples[1:]) for name, samples in times_ms.items()}
    print(json.dumps(figures | {"most_files_in_a_day": max(files_by_day.values())}))


if __name__ == "__main__":
    main()
