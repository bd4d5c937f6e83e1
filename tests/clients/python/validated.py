"""Sends valid and invalid values with one idempotent producer to a topic that validates schemas.

    validated.py KAFKA_ADDRESS REGISTRY_URL TOPIC

Prints each value's name with its offset or its error.
"""

import sys
from typing import Any

from confluent_kafka import KafkaError, Message, Producer
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext


def main(address: str, url: str, topic: str) -> None:
    registry = SchemaRegistryClient({"url": url})
    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True})

    def send(name: str, value: bytes | None, headers: list[tuple[str, Any]]) -> None:
        def report(error: KafkaError | None, message: Message) -> None:
            print(name, error.name() if error else message.offset())

        producer.produce(topic, value, headers=headers, on_delivery=report)
        assert producer.flush(60) == 0

    headers: list[tuple[str, Any]] = []
    context = SerializationContext(topic, MessageField.VALUE, headers)
    prefixed = AvroSerializer(registry, '"long"')(1, context)
    bare = AvroSerializer(registry, '"long"', conf={"schema.id.serializer": header_schema_id_serializer})(1, context)
    send("text", b"1", [])
    send("prefix", prefixed, [])
    send("bare", bare, [])
    send("header", bare, headers)
    send("tombstone", None, [])


if __name__ == "__main__":
    main(*sys.argv[1:])
