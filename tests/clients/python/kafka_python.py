"""Drives kafka-python: COMMAND BOOTSTRAP TOPIC [SETTING=VALUE]..., with settings spelt as Java spells them."""

import sys
from functools import partial
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.producer.future import RecordMetadata

from lines import Acknowledgements, Record, parse_settings, print_record, read_records

Settings = dict[str, Any]


def produce(topic: str, settings: Settings) -> None:
    producer = KafkaProducer(**settings)
    acknowledgements = Acknowledgements()

    def stored(index: int, metadata: RecordMetadata) -> None:
        acknowledgements.stored(index, metadata.partition, metadata.offset)

    for index, record in enumerate(read_records()):
        sent = producer.send(
            topic, key=record.key, value=record.value, headers=record.headers, timestamp_ms=record.timestamp
        )
        sent.add_callback(partial(stored, index))
        sent.add_errback(partial(acknowledgements.failed, index))
    producer.flush()
    producer.close()
    acknowledgements.exit_on_failure()


def consume(topic: str, settings: Settings) -> None:
    start = settings.pop("from", None)
    consumer = KafkaConsumer(enable_auto_commit=False, **settings)
    partitions = [TopicPartition(topic, partition) for partition in consumer.partitions_for_topic(topic)]
    consumer.assign(partitions)
    starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
    for partition in partitions:
        consumer.seek(partition, starts[partition] if start is None else start)
    while any(consumer.position(partition) < ends[partition] for partition in partitions):
        for messages in consumer.poll(timeout_ms=100, max_records=10_000).values():
            for message in messages:
                record = Record(message.timestamp, message.key, message.headers, message.value)
                print_record(message.partition, message.offset, record)
    consumer.close()


def parse_value(value: str) -> str | int | bool | None:
    words = {"true": True, "false": False, "none": None}
    return int(value) if value.isdigit() else words.get(value, value)


def main() -> None:
    command, bootstrap, topic, *pairs = sys.argv[1:]
    settings = {name.replace(".", "_"): parse_value(value) for name, value in parse_settings(pairs).items()}
    {"produce": produce, "consume": consume}[command](topic, {"bootstrap_servers": bootstrap} | settings)


if __name__ == "__main__":
    main()
