"""Runs a transaction through librdkafka for each line of stdin: BOOTSTRAP TOPIC [SETTING=VALUE]...

Transaction N puts the value N in every partition. Every third is aborted. It prints `committed N` or `aborted N`.

librdkafka can wait for ever once its coordinator has left Metadata. Then a new producer takes the id over, which ends
the transaction, and the log says how it ended.
"""

import os
import sys
from collections.abc import Callable

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

PATIENCE_S = 25.0
MANUAL = {"enable.auto.commit": False}
# Closing one that is stuck could hang.
producers: list[Producer] = []


def insist(call: Callable[[float], object]) -> bool:
    """Returns false if the transaction has to be aborted."""
    while True:
        try:
            call(PATIENCE_S)
        except KafkaException as failure:
            error = failure.args[0]
            if error.txn_requires_abort():
                return False
            if error.code() == KafkaError._TIMED_OUT:
                raise TimeoutError from failure
            if not error.retriable():
                raise
        else:
            return True


def start(config: dict[str, str]) -> Producer:
    while True:
        producers.append(Producer(config))
        try:
            insist(producers[-1].init_transactions)
        except TimeoutError:
            continue
        return producers[-1]


def is_stored(bootstrap: str, topic: str, value: str) -> bool:
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": topic, "enable.partition.eof": True} | MANUAL)
    # The end of the log, as of now; the end that a fetch reports may lag.
    _, end = consumer.get_watermark_offsets(TopicPartition(topic, 0)) or (0, 0)
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    while True:
        message = consumer.poll(1)
        if message is None:
            continue
        error = message.error()
        if error is None and message.value() == value.encode():
            return True
        if error is not None and error.code() == KafkaError._PARTITION_EOF and (message.offset() or 0) >= end:
            return False


def main() -> None:
    bootstrap, topic, *settings = sys.argv[1:]
    config = {"bootstrap.servers": bootstrap, "transactional.id": topic, "transaction.timeout.ms": "600000"}
    config |= dict(setting.split("=", 1) for setting in settings)
    producer = start(config)
    partitions = producer.list_topics(topic, 60).topics[topic].partitions
    for number, _ in enumerate(sys.stdin):
        producer.begin_transaction()
        for partition in partitions:
            producer.produce(topic, str(number), partition=partition)
        producer.flush(PATIENCE_S)
        try:
            is_committed = number % 3 != 2 and insist(producer.commit_transaction)
            if not is_committed:
                insist(producer.abort_transaction)
        except TimeoutError:
            print("a new producer takes over", file=sys.stderr)
            producer = start(config)
            is_committed = is_stored(bootstrap, topic, str(number))
        print("committed" if is_committed else "aborted", number, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
