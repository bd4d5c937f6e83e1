"""Drives confluent-kafka, which is librdkafka: COMMAND BOOTSTRAP TOPIC [SETTING=VALUE]..."""

import sys
import threading
from functools import partial
from typing import Any, cast

from confluent_kafka import OFFSET_INVALID, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from lines import Acknowledgements, Header, Record, parse_settings, print_record, read_records

TIMEOUT_SECONDS = 60

Settings = dict[str, Any]


def produce(topic: str, settings: Settings) -> None:
    producer = Producer(settings)
    acknowledgements = Acknowledgements()
    input_ended = threading.Event()

    def report(index: int, error: KafkaError | None, message: Message) -> None:
        if error is None:
            acknowledgements.stored(index, message.partition(), message.offset())
        else:
            acknowledgements.failed(index, error)

    # Delivery reports come only from poll, and must keep coming while the main thread waits for input.
    def poll() -> None:
        while not input_ended.is_set():
            producer.poll(0.05)

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    for index, record in enumerate(read_records()):
        producer.produce(
            topic,
            key=record.key,
            value=record.value,
            timestamp=record.timestamp,
            headers=list(record.headers),
            on_delivery=partial(report, index),
        )
    input_ended.set()
    poller.join()
    producer.flush()
    acknowledgements.exit_on_failure()


def consume(topic: str, settings: Settings) -> None:
    start = int(settings.pop("from", OFFSET_INVALID))
    follows = settings.pop("follow", None) is not None
    # The library requires a group id even when no group is joined.
    group: Settings = {"group.id": "unused", "enable.auto.commit": False, "auto.offset.reset": "earliest"}
    consumer = Consumer(group | {"enable.partition.eof": not follows, "check.crcs": True} | settings)
    metadata = consumer.list_topics(topic, TIMEOUT_SECONDS).topics[topic]
    if metadata.error is not None:
        raise KafkaException(metadata.error)
    unfinished = set(metadata.partitions)
    # Without `from`, the start is OFFSET_INVALID, so librdkafka first asks whether the group has committed an offset.
    consumer.assign([TopicPartition(topic, partition, start) for partition in unfinished])
    while unfinished:
        for message in consumer.consume(1000, 0.05):
            error, partition = message.error(), cast(int, message.partition())
            if error is None:
                headers = cast(list[Header], message.headers() or [])
                record = Record(message.timestamp()[1], message.key(), headers, message.value())
                print_record(partition, cast(int, message.offset()), record)
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(partition)
            else:
                raise KafkaException(error)
        sys.stdout.buffer.flush()
    consumer.close()


def brokers(topic: str, settings: Settings) -> None:
    admin = AdminClient(settings)
    for broker in admin.list_topics(topic, TIMEOUT_SECONDS).brokers.values():
        print(broker.id, f"{broker.host}:{broker.port}", sep="\t")


def groups(topic: str, settings: Settings) -> None:
    admin = AdminClient(settings)
    listing = admin.list_consumer_groups().result(TIMEOUT_SECONDS)
    if listing.errors:
        raise KafkaException(listing.errors[0])
    print(*sorted(group.group_id for group in listing.valid), sep="\n")


def ends(topic: str, settings: Settings) -> None:
    count = int(settings.pop("partitions"))
    # This consumer subscribes to nothing, so on each new connection its Metadata request asks for no topics.
    consumer = Consumer({"group.id": "unused"} | settings)
    for partition in range(count):
        print(consumer.get_watermark_offsets(TopicPartition(topic, partition), TIMEOUT_SECONDS)[1])
    consumer.close()


def create(topic: str, settings: Settings) -> None:
    partitions = int(settings.pop("partitions"))
    admin = AdminClient(settings)
    admin.create_topics([NewTopic(topic, partitions)])[topic].result(TIMEOUT_SECONDS)


def delete(topic: str, settings: Settings) -> None:
    admin = AdminClient(settings)
    admin.delete_topics([topic])[topic].result(TIMEOUT_SECONDS)


def main() -> None:
    command, bootstrap, topic, *settings = sys.argv[1:]
    commands = {run.__name__: run for run in (produce, consume, brokers, groups, ends, create, delete)}
    commands[command](topic, {"bootstrap.servers": bootstrap} | parse_settings(settings))


if __name__ == "__main__":
    main()
