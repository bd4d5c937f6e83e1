"""Prints what Spark's Kafka source reads, as `consume` would: JARS batch|stream BOOTSTRAP TOPIC FROM_MS UNTIL_MS.

A streaming read cannot be given an end time, so it ignores UNTIL_MS and stops at the end of the topic.
"""

import sys

from lines import Record, print_record
from spark_session import session

RECORDS_PER_TRIGGER = 20_000


def main() -> None:
    jars, mode, bootstrap, topic, start, until = sys.argv[1:]
    source = {
        "kafka.bootstrap.servers": bootstrap,
        "subscribe": topic,
        "startingTimestamp": start,
        "includeHeaders": "true",
    }
    with session({"spark.driver.extraClassPath": f"{jars}/*"}) as spark:
        if mode == "batch":
            table = spark.read.format("kafka").options(**source, endingTimestamp=until).load()
        else:
            stream = spark.readStream.format("kafka").options(**source, maxOffsetsPerTrigger=RECORDS_PER_TRIGGER).load()
            sink = stream.writeStream.format("memory").queryName("replay")
            sink.trigger(availableNow=True).start().awaitTermination()
            table = spark.table("replay")
        rows = table.selectExpr("partition", "offset", "unix_millis(timestamp)", "key", "headers", "value").collect()
    for partition, offset, timestamp, key, headers, value in rows:
        print_record(partition, offset, Record(timestamp, key, headers or [], value))


if __name__ == "__main__":
    main()
