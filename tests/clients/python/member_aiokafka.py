"""Runs a group member with aiokafka, for members.py."""

import asyncio
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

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

REBALANCE_MS = 30_000


class Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Delays a rebalance, which aiokafka runs in the background, until the commit in progress has ended."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.committing = asyncio.Lock()

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        async with self.committing:
            self.member.forget(revoked)

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        pass


async def consume(member: Member, consumer: AIOKafkaConsumer) -> None:
    listener = Listener(member)
    await consumer.start()
    consumer.subscribe([member.topic], listener=listener)
    while not input_ended.is_set():
        # During a rebalance, getmany ignores its own timeout.
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                for partition, records in (await consumer.getmany(timeout_ms=200)).items():
                    for record in records:
                        member.polled((partition.topic, partition.partition), record.offset)
        async with listener.committing:
            if ends := member.finish_batch():
                try:
                    await consumer.commit({TopicPartition(*partition): end for partition, end in ends.items()})
                    member.committed(ends)
                except KafkaError as error:
                    member.log_error("commit failed", error)


async def keep_consuming(member: Member) -> None:
    # Some errors stop the library's background tasks permanently, so every error but a failed commit replaces the
    # consumer.
    while not input_ended.is_set():
        consumer = AIOKafkaConsumer(
            bootstrap_servers=member.bootstrap.split(","),
            group_id=member.group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            session_timeout_ms=SESSION_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
            rebalance_timeout_ms=REBALANCE_MS,
            request_timeout_ms=REBALANCE_MS + 5000,
            metadata_max_age_ms=METADATA_AGE_MS,
            fetch_max_bytes=FETCH_BYTES,
            max_poll_records=BATCH_RECORDS,
        )
        try:
            await consume(member, consumer)
        except KafkaError as error:
            member.log_error("consumer failed", error)
            await asyncio.sleep(BACKOFF_SECONDS)
        try:
            await consumer.stop()
        except KafkaError as error:
            member.log_error("leaving failed", error)
        member.forget_all()


def run(member: Member) -> None:
    asyncio.run(keep_consuming(member))
