"""Runs a group member with confluent-kafka, for members.py."""

from typing import Any, cast

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from membership import (
    BACKOFF_SECONDS,
    BATCH_RECORDS,
    FETCH_BYTES,
    HEARTBEAT_MS,
    METADATA_AGE_MS,
    SESSION_MS,
    Member,
    Partition,
    input_ended,
)

ASSIGNORS = {"eager": "range", "cooperative": "cooperative-sticky"}


def settings_of(member: Member) -> dict[str, Any]:
    options = member.options
    settings: dict[str, Any] = {
        "bootstrap.servers": member.bootstrap,
        "group.id": member.group,
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        "topic.metadata.refresh.interval.ms": METADATA_AGE_MS,
        "reconnect.backoff.max.ms": 500,
        "retry.backoff.max.ms": 500,
        "socket.timeout.ms": 10_000,
        "fetch.max.bytes": FETCH_BYTES,
        "queued.max.messages.kbytes": 2 * FETCH_BYTES // 1024,
        "fetch.queue.backoff.ms": 20,
    }
    if options["protocol"] == "consumer":
        settings["group.protocol"] = "consumer"
    else:
        settings["group.protocol"] = "classic"
        settings["partition.assignment.strategy"] = ASSIGNORS[options["protocol"]]
        settings["session.timeout.ms"] = SESSION_MS
        settings["heartbeat.interval.ms"] = HEARTBEAT_MS
    if "assignor" in options:
        settings["group.remote.assignor"] = options["assignor"]
    if "instance" in options:
        settings["group.instance.id"] = f"{options['instance']}-{member.group}-{member.number}"
    return settings


def poll(member: Member, consumer: Consumer, last: dict[Partition, int]) -> None:
    """Polls up to a batch. `last` holds the latest offset polled from each partition since it was assigned."""
    # Records are polled singly, because consume() hides which of them came before a rebalance callback that it ran.
    for index in range(BATCH_RECORDS):
        message = consumer.poll(0 if index else BACKOFF_SECONDS)
        if message is None:
            return
        error = message.error()
        if error is None:
            partition, offset = cast(Partition, (message.topic(), message.partition())), cast(int, message.offset())
            # librdkafka pauses the partitions that it keeps through a rebalance, and a pause that races with a poll
            # makes it fetch that one record again. The group's offsets play no part in that, so it is not reported as a
            # read.
            if last.get(partition) == offset:
                member.log_error("polled twice", (partition, offset))
            else:
                member.polled(partition, offset)
            last[partition] = offset
        elif error.fatal() or error.code() == KafkaError._FATAL:
            raise KafkaException(error)
        else:
            member.log_error("poll failed", error)


def commit(member: Member, consumer: Consumer, ends: dict[Partition, int]) -> None:
    offsets = [TopicPartition(topic, partition, end) for (topic, partition), end in ends.items()]
    try:
        results = consumer.commit(offsets=offsets, asynchronous=False)
    except KafkaException as error:
        member.log_error("commit failed", error)
        return
    for result in results:
        if result.error is None:
            member.committed([(result.topic, result.partition)])
        else:
            member.log_error("commit failed", result.error)


def run(member: Member) -> None:
    last: dict[Partition, int] = {}

    def assigned(_: Consumer, partitions: list[TopicPartition]) -> None:
        if partitions:
            member.print("assigned", len(partitions))

    def revoked(_: Consumer, partitions: list[TopicPartition]) -> None:
        member.forget(partitions)
        for tp in partitions:
            last.pop((tp.topic, tp.partition), None)

    consumer = Consumer(settings_of(member))
    consumer.subscribe([member.topic], on_assign=assigned, on_revoke=revoked, on_lost=revoked)
    while not input_ended.is_set():
        poll(member, consumer, last)
        if ends := member.finish_batch():
            commit(member, consumer, ends)
    consumer.close()
