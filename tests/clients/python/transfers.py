"""Runs a transaction through librdkafka for each line of stdin: BOOTSTRAP TOPIC [SETTING=VALUE]...

Transaction N puts the value N in every partition. Every third is aborted. It prints `committed N` or `aborted N`.
"""

import sys
from collections.abc import Callable

from confluent_kafka import KafkaException, Producer


def insist(call: Callable[[], object]) -> bool:
    """Returns false if the transaction has to be aborted."""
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
    producer = Producer(config | dict(setting.split("=", 1) for setting in settings))
    insist(producer.init_transactions)
    partitions = producer.list_topics(topic, 60).topics[topic].partitions
    for number, _ in enumerate(sys.stdin):
        producer.begin_transaction()
        for partition in partitions:
            producer.produce(topic, str(number), partition=partition)
        producer.flush()
        is_committed = number % 3 != 2 and insist(producer.commit_transaction)
        if not is_committed:
            insist(producer.abort_transaction)
        print("committed" if is_committed else "aborted", number, flush=True)


if __name__ == "__main__":
    main()
