"""Prints a topic's values as confluent-kafka's deserializers read them.

    deserializers.py KAFKA_ADDRESS REGISTRY_URL TOPIC [PROTOBUF_MESSAGE]

Each line is JSON. Values that JSON lacks, such as decimals and times, are printed as Python prints them.
"""

import base64
import json
import sys
from collections.abc import Callable
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory, struct_pb2, timestamp_pb2


def deserializer(registry: SchemaRegistryClient, topic: str, message: str) -> Callable[..., Any]:
    schema = registry.get_latest_version(f"{topic}-value", fmt="serialized").schema
    self_describing: dict[str, Callable[..., Any]] = {
        "AVRO": AvroDeserializer(registry),
        "JSON": JSONDeserializer(None, schema_registry_client=registry),
    }
    if schema.schema_type != "PROTOBUF":
        return self_describing[schema.schema_type or "AVRO"]
    pool = descriptor_pool.DescriptorPool()
    for module in (struct_pb2, timestamp_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(base64.b64decode(str(schema.schema_str)))
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(message))
    protobuf = ProtobufDeserializer(message_class, schema_registry_client=registry)
    return lambda value, context: json_format.MessageToDict(protobuf(value, context))


def main(address: str, url: str, topic: str, message: str = "") -> None:
    deserialize = deserializer(SchemaRegistryClient({"url": url}), topic, message)
    consumer = Consumer({"bootstrap.servers": address, "group.id": "unused", "enable.auto.commit": False})
    _, end = consumer.get_watermark_offsets(TopicPartition(topic, 0), timeout=60)
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    for record in consumer.consume(end, timeout=60):
        print(json.dumps(deserialize(record.value(), SerializationContext(topic, MessageField.VALUE)), default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
