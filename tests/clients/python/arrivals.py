"""Tails the orders workload through librdkafka: BOOTSTRAP TOPIC SKIPPED COUNTED

It ignores the first SKIPPED records, and prints the end-to-end latency of the next COUNTED. Latency is measured from a
record's timestamp, which orders.py sets to the moment that the record was due to be sent.
"""

import json
import sys
import time

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition


def main() -> None:
    bootstrap, topic, skipped, counted = sys.argv[1:]
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": "unused", "enable.auto.commit": False})
    partitions = consumer.list_topics(topic, 60).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    print("assigned", flush=True)

    latencies_ms: list[float] = []
    while len(latencies_ms) < int(skipped) + int(counted):
        message = consumer.poll(1)
        if message is not None:
            if message.error() is not None:
                raise KafkaException(message.error())
            latencies_ms.append(time.time() * 1000 - message.timestamp()[1])
    consumer.close()

    measured = sorted(latencies_ms[int(skipped) :])
    count = len(measured)
    print(json.dumps({"p50_ms": measured[count // 2], "p99_ms": measured[count * 99 // 100], "max_ms": measured[-1]}))


if __name__ == "__main__":
    main()
