"""Reads a topic of flights into a new Iceberg table with Spark, and prints the figures: BOOTSTRAP TOPIC RECORDS.

Like Siltlog's, the table has typed fields, each record's place, time, key and headers, zstd, and daily partitions.
"""

import json
import sys
import time
from pathlib import Path

from pyspark.sql.functions import from_json, partitioning

from spark_session import iceberg_session

FIELDS = """
    year long, month long, day long, dep_time long, sched_dep_time long, dep_delay long, arr_time long,
    sched_arr_time long, arr_delay long, carrier string, flight long, tailnum string, origin string, dest string,
    air_time long, distance long, hour long, minute long, time_hour timestamp
"""
SETTINGS = {
    # The tests' sessions leave out the optimising compiler, which would be unfair here.
    "spark.driver.extraJavaOptions": f"-Djava.io.tmpdir={Path.cwd()}",
    "spark.driver.memory": "4g",
    "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
    "spark.sql.catalog.lake.type": "hadoop",
    "spark.sql.catalog.lake.warehouse": str(Path.cwd() / "warehouse"),
    "spark.sql.session.timeZone": "UTC",
}


def main() -> None:
    bootstrap, topic, records = sys.argv[1:]
    source = {"kafka.bootstrap.servers": bootstrap, "subscribe": topic, "includeHeaders": "true"}
    with iceberg_session(SETTINGS) as spark:
        start = time.perf_counter()
        read = spark.read.format("kafka").options(**source).load()
        parsed = read.withColumn("fields", from_json(read.value.cast("string"), FIELDS))
        rows = parsed.select("fields.*", "partition", "offset", "timestamp", parsed.key.cast("string"), "headers")
        table = rows.writeTo("lake.db.flights").tableProperty("write.parquet.compression-codec", "zstd")
        table.partitionedBy(partitioning.days("timestamp")).create()
        seconds = time.perf_counter() - start

        assert spark.table("lake.db.flights").where("carrier IS NOT NULL").count() == int(records)
        sizes = [file.file_size_in_bytes for file in spark.table("lake.db.flights.files").collect()]
    print(json.dumps({"seconds": seconds, "files": len(sizes), "size_bytes": sum(sizes)}))


if __name__ == "__main__":
    main()
