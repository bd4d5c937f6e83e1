"""Runs a group member with kafka-python, for members.py."""

import time

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError

from membership import (
    BACKOFF_SECONDS,
    BATCH_RECORDS,
    FETCH_BYTES,
    HEARTBEAT_MS,
    METADATA_AGE_MS,
    SESSION_MS,
    Member,
    input_ended,
)

TIMEOUT_MS = 10_000


class Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, member: Member) -> None:
        self.member = member
        self.unpositioned: set[TopicPartition] = set()

    def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self.member.forget(revoked)
        self.unpositioned.clear()

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self.unpositioned = set(assigned)


def connect(member: Member) -> KafkaConsumer | None:
    while not input_ended.is_set():
        try:
            return KafkaConsumer(
                bootstrap_servers=member.bootstrap.split(","),
                group_id=member.group,
                enable_auto_commit=False,
                auto_offset_reset="earliest",
                allow_auto_create_topics=False,
                session_timeout_ms=SESSION_MS,
                heartbeat_interval_ms=HEARTBEAT_MS,
                metadata_max_age_ms=METADATA_AGE_MS,
                reconnect_backoff_max_ms=500,
                request_timeout_ms=TIMEOUT_MS,
                bootstrap_timeout_ms=TIMEOUT_MS,
                fetch_max_bytes=FETCH_BYTES,
                max_poll_records=BATCH_RECORDS,
            )
        except KafkaError as error:
            member.log_error("connecting failed", error)
            time.sleep(BACKOFF_SECONDS)
    return None


def poll_and_commit(member: Member, consumer: KafkaConsumer, listener: Listener) -> None:
    batch = consumer.poll(timeout_ms=1000)
    # A partition that a rebalance hands back keeps its position, which may lie past records that were never committed.
    if listener.unpositioned:
        for partition in listener.unpositioned:
            consumer.seek(partition, consumer.committed(partition, timeout_ms=TIMEOUT_MS) or 0)
        listener.unpositioned.clear()
        return
    for partition, records in batch.items():
        for record in records:
            member.polled((partition.topic, partition.partition), record.offset)
    if ends := member.finish_batch():
        consumer.commit({TopicPartition(*partition): OffsetAndMetadata(end, "", -1) for partition, end in ends.items()})
        member.committed(ends)


def run(member: Member) -> None:
    consumer, listener = connect(member), Listener(member)
    if consumer is None:
        return
    consumer.subscribe([member.topic], listener=listener)
    while not input_ended.is_set():
        try:
            poll_and_commit(member, consumer, listener)
        except KafkaError as error:
            member.log_error("poll or commit failed", error)
            time.sleep(BACKOFF_SECONDS)
    consumer.close()
