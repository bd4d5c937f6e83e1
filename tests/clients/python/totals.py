"""Prints counts and sums of a table of orders: ENGINE PATH.

The engine `source` reads JSON lines with no library. The others are given an export's folder and no options.
"""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# In order: the counts of rows, ids, distinct ids and coupons, the sums of amount and fee, and the greatest account.
Totals = Iterable[Any]
SQL = "SELECT count(*), count(id), count(DISTINCT id), count(coupon), sum(amount), sum(ship.fee), max(account) FROM t"


def source(path: str) -> Totals:
    orders = [json.loads(line) for line in Path(path).read_text().splitlines()]
    ids = [str(order["id"]) for order in orders]
    return (
        len(orders),
        len(ids),
        len(set(ids)),
        sum("coupon" in order for order in orders),
        sum(float(order["amount"]) for order in orders if order["amount"] != "n/a"),
        sum(order["ship"].get("fee", 0) for order in orders),
        max(order.get("account", 0) for order in orders),
    )


def in_duckdb(path: str) -> Totals:
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.read_parquet(path).create_view("t")
        return connection.execute(SQL).fetchall()[0]


def in_polars(path: str) -> Totals:
    import polars

    table = polars.read_parquet(path)
    counts = table.height, table["id"].count(), table["id"].n_unique(), table["coupon"].count()
    return *counts, table["amount"].sum(), table["ship"].struct.field("fee").sum(), table["account"].max()


def in_pandas(path: str) -> Totals:
    import pandas

    table = pandas.read_parquet(path)
    counts = len(table), table["id"].count(), table["id"].nunique(), table["coupon"].count()
    return *counts, table["amount"].sum(), table["ship"].str["fee"].sum(), table["account"].max()


def in_spark(path: str) -> Totals:
    from spark_session import session

    with session({}) as spark:
        spark.read.parquet(path).createTempView("t")
        return tuple(spark.sql(SQL).first())


ENGINES: dict[str, Callable[[str], Totals]] = {
    "source": source,
    "duckdb": in_duckdb,
    "polars": in_polars,
    "pandas": in_pandas,
    "spark": in_spark,
}


def main() -> None:
    engine, path = sys.argv[1:]
    *counts, amount, fee, account = ENGINES[engine](path)
    print(*map(int, counts), f"{amount:.2f} {fee:.2f}", int(account))


if __name__ == "__main__":
    main()
