"""Moves records in Siltlog's JSON form between stdin or stdout and partition 0 of a topic, through confluent-kafka.

forms.py produce|consume ADDRESS TOPIC
"""

import base64
import json
import sys
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition


def decode_field(record: dict[str, Any], name: str) -> bytes | None:
    if f"{name}_base64" in record:
        return base64.b64decode(record[f"{name}_base64"])
    return None if record[name] is None else str(record[name]).encode()


def encode_field(name: str, raw: bytes | str | None) -> dict[str, str | None]:
    if not isinstance(raw, bytes):
        return {name: raw}
    try:
        return {name: raw.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(raw).decode()}


def produce(address: str, topic: str) -> None:
    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True})
    for line in sys.stdin.buffer:
        record = json.loads(line)
        headers: Any = [(header["key"], decode_field(header, "value")) for header in record["headers"]]
        key, value = decode_field(record, "key"), decode_field(record, "value")
        producer.produce(topic, key=key, value=value, partition=0, timestamp=record["timestamp"], headers=headers)
    producer.flush()


def consume(address: str, topic: str) -> None:
    consumer = Consumer({"bootstrap.servers": address, "group.id": "unused", "enable.auto.commit": False})
    start, end = consumer.get_watermark_offsets(TopicPartition(topic, 0))
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    for message in consumer.consume(end - start):
        pairs: Any = message.headers() or []
        headers = [{"key": key, **encode_field("value", value)} for key, value in pairs]
        payload = encode_field("key", message.key()) | encode_field("value", message.value())
        print(json.dumps({"partition": 0, "timestamp": message.timestamp()[1], **payload, "headers": headers}))
    consumer.close()


if __name__ == "__main__":
    {"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
