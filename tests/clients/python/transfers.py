"""Runs a transaction through librdkafka for each line of stdin: BOOTSTRAP TOPIC [group=NAME] [SETTING=VALUE]...

Transaction N puts the value N in every partition, and with a group commits N as its offset in partition 0. Every
third is aborted. It prints `committed N` or `aborted N`.
"""

import sys
from collections.abc import Callable
from functools import partial

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

METADATA_TIMEOUT_SECONDS = 60


def retry(call: Callable[[], object]) -> bool:
    """Repeats a call until it succeeds or fails permanently. Returns False if the transaction has to be aborted."""
    while True:
        try:
            call()
        except KafkaException as failure:
            error = failure.args[0]
            if error.txn_requires_abort():
                return False
            if not error.retriable():
                raise
        else:
            return True


def main() -> None:
    bootstrap, topic, *settings = sys.argv[1:]
    config = {"bootstrap.servers": bootstrap, "transactional.id": topic, "transaction.timeout.ms": "600000"}
    config |= dict(setting.split("=", 1) for setting in settings)
    # This consumer exists only to supply the group's metadata, so it is given no broker to connect to.
    group = Consumer({"group.id": config.pop("group")}).consumer_group_metadata() if "group" in config else None
    producer = Producer(config)
    retry(producer.init_transactions)
    partitions = producer.list_topics(topic, METADATA_TIMEOUT_SECONDS).topics[topic].partitions
    for number, _ in enumerate(sys.stdin):
        producer.begin_transaction()
        for partition in partitions:
            producer.produce(topic, str(number), partition=partition)
        producer.flush()
        offsets = [TopicPartition(topic, 0, number)]
        has_offsets = group is None or retry(partial(producer.send_offsets_to_transaction, offsets, group))
        is_committed = has_offsets and number % 3 != 2 and retry(producer.commit_transaction)
        if not is_committed:
            retry(producer.abort_transaction)
        print("committed" if is_committed else "aborted", number, flush=True)


if __name__ == "__main__":
    main()
