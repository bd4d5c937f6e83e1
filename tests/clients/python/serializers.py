"""Sends and reads records through confluent-kafka's serializers, in each format and with references.

    serializers.py produce KAFKA_ADDRESS REGISTRY_URL ID_FORM SCHEMA_SOURCE
    serializers.py consume KAFKA_ADDRESS REGISTRY_URL COUNT

There is one topic for each format, named after it. ID_FORM is `prefix` or `header`. SCHEMA_SOURCE is `register`,
`look-up` or `latest`. `produce` sends one order to each topic, and prints the topic and the bytes that name the schema.
`consume` reads COUNT orders from each topic, and prints each as JSON.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format, timestamp_pb2

ORDER = {"id": "o-1", "total": {"cents": 250}}
AVRO_MONEY = {"type": "record", "name": "Money", "namespace": "shop", "fields": [{"name": "cents", "type": "int"}]}
AVRO_ORDER = {
    "type": "record",
    "name": "Order",
    "namespace": "shop",
    "fields": [{"name": "id", "type": "string"}, {"name": "total", "type": "shop.Money"}],
}
JSON_MONEY = {"type": "object", "properties": {"cents": {"type": "integer"}}}
JSON_ORDER = {
    "title": "Order",
    "type": "object",
    "properties": {"id": {"type": "string"}, "total": {"$ref": "money.json"}},
}
# The order is not its file's first message, so its records carry a path of indexes.
PROTOBUF_FILES = [
    """name: "shop/money.proto" package: "shop" syntax: "proto3"
    message_type { name: "Money" field { name: "cents" number: 1 label: LABEL_OPTIONAL type: TYPE_INT32 } }""",
    """name: "shop/order.proto" package: "shop" syntax: "proto3"
    dependency: "shop/money.proto" dependency: "google/protobuf/timestamp.proto"
    message_type { name: "Refund"
      field { name: "at" number: 1 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" } }
    message_type { name: "Order"
      field { name: "id" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
      field { name: "total" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".shop.Money" } }""",
]

Codec = Callable[[Any, SerializationContext], Any]


def order_class() -> type[Any]:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in PROTOBUF_FILES:
        pool.AddSerializedFile(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    order: type[Any] = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))
    return order


def with_reference(registry: SchemaRegistryClient, kind: str, order: object, name: str, money: object) -> Schema:
    subject = f"{kind.lower()}-money"
    registry.register_schema(subject, Schema(json.dumps(money), kind))
    return Schema(json.dumps(order, indent=2), kind, [SchemaReference(name, subject, 1)])


def produce(address: str, registry: SchemaRegistryClient, id_form: str, source: str) -> None:
    settings: dict[str, Any] = {"auto.register.schemas": source == "register", "use.latest.version": source == "latest"}
    if id_form == "header":
        settings["schema.id.serializer"] = header_schema_id_serializer
    avro = with_reference(registry, "AVRO", AVRO_ORDER, "shop.Money", AVRO_MONEY)
    json_schema = with_reference(registry, "JSON", JSON_ORDER, "money.json", JSON_MONEY)
    message = json_format.ParseDict(ORDER, order_class()())
    orders: list[tuple[str, Codec, Any]] = [
        ("avro", AvroSerializer(registry, avro, conf=settings), ORDER),
        ("json", JSONSerializer(json_schema, registry, conf=settings), ORDER),
        ("protobuf", ProtobufSerializer(type(message), registry, conf=settings), message),
    ]
    producer = Producer({"bootstrap.servers": address})
    for topic, serialize, order in orders:
        headers: list[tuple[str, Any]] = []
        value = serialize(order, SerializationContext(topic, MessageField.VALUE, headers))
        producer.produce(topic, value, headers=headers)
        print(topic, (headers[0][1][:17] if headers else value[:5]).hex())
    assert producer.flush(60) == 0


def consume(address: str, registry: SchemaRegistryClient, count: int) -> None:
    protobuf = ProtobufDeserializer(order_class(), schema_registry_client=registry)
    deserializers: dict[str, Codec] = {
        "avro": AvroDeserializer(registry),
        "json": JSONDeserializer(None, schema_registry_client=registry),
        "protobuf": lambda value, context: json_format.MessageToDict(protobuf(value, context)),
    }
    consumer = Consumer({"bootstrap.servers": address, "group.id": "unused", "enable.auto.commit": False})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING) for topic in deserializers])
    for record in consumer.consume(count * len(deserializers), timeout=60):
        topic = str(record.topic())
        context = SerializationContext(topic, MessageField.VALUE, record.headers())
        print(json.dumps(deserializers[topic](record.value(), context)))


if __name__ == "__main__":
    command, kafka_address, url, *rest = sys.argv[1:]
    client = SchemaRegistryClient({"url": url})
    if command == "produce":
        produce(kafka_address, client, *rest)
    else:
        consume(kafka_address, client, int(rest[0]))
