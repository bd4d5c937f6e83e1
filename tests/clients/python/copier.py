"""Copies a topic in transactions with confluent-kafka, and aborts a third of them: BOOTSTRAP INPUT OUTPUT SIZE.

Like Kafka's TransactionalMessageCopier it keeps each record's partition, prints its progress as JSON, and exits at the
end of the input. Its group and its transactional id are named after the input.
"""

import json
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

TIMEOUT_SECONDS = 60
# librdkafka marks errors as retriable only in its transactional calls. A consumer's calls fail with these codes when a
# broker starts or stops.
TRANSIENT = {
    KafkaError._DESTROY_BROKER,
    KafkaError._TRANSPORT,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
}

T = TypeVar("T")


def retry(step: Callable[[], T]) -> T:
    while True:
        try:
            return step()
        except KafkaException as failure:
            error = failure.args[0]
            if error.fatal() or error.txn_requires_abort() or not (error.retriable() or error.code() in TRANSIENT):
                raise


class Copier:
    def __init__(self, bootstrap: str, source: str, target: str) -> None:
        common = {"bootstrap.servers": bootstrap, "reconnect.backoff.max.ms": "500"}
        self.target = target
        self.producer = Producer(common | {"transactional.id": source, "batch.num.messages": "10"})
        # This must come before reading the group's offsets, because it ends any transaction that the last copier left
        # open, and with it that transaction's offsets.
        retry(self.producer.init_transactions)
        group = {"group.id": source, "enable.auto.commit": "false", "fetch.wait.max.ms": "50"}
        self.consumer = Consumer(common | group)
        numbers = retry(lambda: self.consumer.list_topics(source, TIMEOUT_SECONDS)).topics[source].partitions
        self.partitions = [TopicPartition(source, number) for number in numbers]
        ranges = [retry(partial(self.consumer.get_watermark_offsets, tp, TIMEOUT_SECONDS)) for tp in self.partitions]
        self.total = sum(end for _, end in ranges)
        self.remaining = 0
        self.processed = 0
        self.rewind()

    def rewind(self) -> None:
        """Seeks to the offsets that the broker has for the group, so that wrong ones would show in the copy."""
        committed = retry(lambda: self.consumer.committed(self.partitions, TIMEOUT_SECONDS))
        for tp in committed:
            if tp.error is not None:
                raise KafkaException(tp.error)
        self.remaining = self.total - sum(max(tp.offset, 0) for tp in committed)
        self.consumer.assign([TopicPartition(tp.topic, tp.partition, max(tp.offset, 0)) for tp in committed])

    def copy(self, size: int) -> None:
        messages = self.consumer.consume(min(size, self.remaining), 0.2)
        if not messages:
            return
        self.producer.begin_transaction()
        try:
            ends = {}
            for message in messages:
                topic, partition, offset = message.topic(), message.partition(), message.offset()
                if message.error() is not None or topic is None or partition is None or offset is None:
                    raise RuntimeError(message.error())
                self.producer.produce(self.target, message.value(), message.key(), partition)
                ends[partition] = TopicPartition(topic, partition, offset + 1)
            group = self.consumer.consumer_group_metadata()
            retry(lambda: self.producer.send_offsets_to_transaction([*ends.values()], group))
            if random.randrange(3):
                retry(self.producer.commit_transaction)
                self.remaining -= len(messages)
                self.processed += len(messages)
                return
            # Flush first, or the abort would drop the unsent records and the broker would never see them.
            self.producer.flush()
        except KafkaException as failure:
            if not failure.args[0].txn_requires_abort():
                raise
            print(failure, file=sys.stderr)
        retry(self.producer.abort_transaction)
        self.rewind()


def main() -> None:
    bootstrap, source, target, size = sys.argv[1:]
    copier = Copier(bootstrap, source, target)
    while copier.remaining:
        copier.copy(int(size))
        print(json.dumps({"totalProcessed": copier.processed, "remaining": copier.remaining}), flush=True)
    copier.consumer.close()


if __name__ == "__main__":
    main()
