"""The orders workload through librdkafka: BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [SETTING=VALUE]...

Latency is measured from the moment that a record was due to be sent, so a producer that falls behind cannot hide it.
Orders.java runs the same workload with the Java client.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from lines import parse_settings

RECORDS_PER_SECOND = 3000
VALUE_BYTES = 1500
CUSTOMERS = 100_000


def percentile(ascending: list[float], percent: int) -> float:
    return ascending[len(ascending) * percent // 100]


def produce_orders(
    bootstrap: str,
    topic: str,
    warm_up_seconds: int,
    seconds: int,
    settings: list[str],
    on_measured: Callable[[Message], None] | None = None,
) -> dict[str, float]:
    """Returns the latencies of the acknowledgements after the warm-up, each of which `on_measured` is told of."""
    warm_up = warm_up_seconds * RECORDS_PER_SECOND
    total = warm_up + seconds * RECORDS_PER_SECOND
    rng = random.Random(1)
    values = [rng.randbytes(VALUE_BYTES) for _ in range(4096)]
    latencies_ms: list[float] = []

    producer = Producer({"bootstrap.servers": bootstrap} | parse_settings(settings))

    def report(index: int, due: float, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            raise KafkaException(error)
        if index >= warm_up:
            latencies_ms.append((time.monotonic() - due) * 1000)
            if on_measured:
                on_measured(message)

    # Send one record first, or connecting and getting a producer id would leave a backlog that outlasts the warm-up.
    producer.produce(topic, values[0], on_delivery=partial(report, -1, 0))
    producer.flush()

    start, start_ms = time.monotonic(), time.time() * 1000
    for index in range(total):
        due = start + index / RECORDS_PER_SECOND
        # poll's timeout is in whole milliseconds, so a shorter one would make this loop spin.
        while time.monotonic() < due:
            producer.poll(0.001)
        if index == warm_up:
            print("measuring", flush=True)
        key = b"customer-%d" % rng.randrange(CUSTOMERS)
        value, due_ms = values[index % len(values)], int(start_ms + (due - start) * 1000)
        producer.produce(topic, value, key, timestamp=due_ms, on_delivery=partial(report, index, due))
        producer.poll(0)
    while len(producer):
        producer.poll(0.001)

    latencies_ms.sort()
    return {"p50_ms": percentile(latencies_ms, 50), "p99_ms": percentile(latencies_ms, 99), "max_ms": latencies_ms[-1]}


def main() -> None:
    bootstrap, topic, warm_up_seconds, seconds, *settings = sys.argv[1:]
    print(json.dumps(produce_orders(bootstrap, topic, int(warm_up_seconds), int(seconds), settings)), flush=True)


if __name__ == "__main__":
    main()
