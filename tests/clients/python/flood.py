"""Measures the throughput of one librdkafka client. Flood.java and go/flood do the same for other libraries.

produce BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [SETTING=VALUE]...
consume BOOTSTRAP TOPIC RECORDS
"""

import itertools
import json
import os
import random
import sys
import time

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from lines import parse_settings

VALUE_BYTES = 1024


def produce(bootstrap: str, topic: str, warm_up_seconds: str, seconds: str, *settings: str) -> None:
    rng = random.Random(1)
    values = itertools.cycle([rng.randbytes(VALUE_BYTES) for _ in range(16_384)])
    acknowledged = 0

    def count(error: KafkaError | None, _: Message) -> None:
        nonlocal acknowledged
        if error is not None:
            raise KafkaException(error)
        acknowledged += 1

    producer = Producer({"bootstrap.servers": bootstrap} | parse_settings(settings))
    producer.list_topics(topic, 60)

    def flood(duration_seconds: float) -> None:
        end = time.monotonic() + duration_seconds
        while time.monotonic() < end:
            try:
                for value in itertools.islice(values, 100):
                    producer.produce(topic, value, on_delivery=count)
                producer.poll(0)
            except BufferError:
                producer.poll(0.01)

    flood(int(warm_up_seconds))
    print("measuring", flush=True)
    start, before = time.monotonic(), acknowledged
    flood(int(seconds))
    report(start, acknowledged - before)


def consume(bootstrap: str, topic: str, records: str) -> None:
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": "unused", "enable.auto.commit": False})
    partitions = consumer.list_topics(topic, 60).topics[topic].partitions
    print("measuring", flush=True)
    start, left = time.monotonic(), int(records)
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    while left > 0:
        messages = consumer.consume(min(left, 1000), 1)
        for message in messages:
            if message.error() is not None:
                raise KafkaException(message.error())
        left -= len(messages)
    report(start, int(records))


def report(start: float, records: int) -> None:
    print(json.dumps({"seconds": time.monotonic() - start, "value_bytes": records * VALUE_BYTES}), flush=True)
    # Exit without flushing, since records that are still buffered are not part of the measurement.
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "produce":
        produce(*sys.argv[2:])
    else:
        consume(*sys.argv[2:])
