"""Runs the lines that Siltlog gives for querying a table, and prints the name of each engine that shows TEXT.

pasted_queries.py TEXT < QUERIES_AS_JSON
"""

import io
import json
import os
import sys
from contextlib import redirect_stdout

from table_readers import READERS


def main() -> None:
    # By default, Polars leaves out the middle columns of a wide table.
    os.environ.update(POLARS_FMT_MAX_COLS="-1", POLARS_TABLE_WIDTH="1000")
    for query in json.load(sys.stdin):
        with redirect_stdout(io.StringIO()) as shown:
            READERS[query["engine"]]().run(query["code"])
        assert sys.argv[1] in shown.getvalue(), shown.getvalue()
        print(query["engine"])


if __name__ == "__main__":
    main()
