"""Prints the flights as input for `siltlog produce --format json`: JSON_LINES json|avro|protobuf REGISTRY_URL.

The keys and timestamps are the same in every format. Avro and Protobuf values come from confluent-kafka's serializers.
"""

import base64
import json
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, timestamp_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

Flight = dict[str, Any]
Encoder = Callable[[Flight, SerializationContext], bytes | None]
NULLABLE = {"dep_time", "dep_delay", "arr_time", "arr_delay", "tailnum", "air_time"}


def avro_encoder(registry: SchemaRegistryClient, example: Flight) -> Encoder:
    types = {int: "int", str: "string", datetime: {"type": "long", "logicalType": "timestamp-millis"}}
    fields = [
        {"name": name, "type": ["null", types[type(value)]] if name in NULLABLE else types[type(value)]}
        for name, value in example.items()
    ]
    serializer: Encoder = AvroSerializer(registry, json.dumps({"type": "record", "name": "Flight", "fields": fields}))
    return serializer


def protobuf_encoder(registry: SchemaRegistryClient, example: Flight) -> Encoder:
    types = {int: Field.TYPE_SINT32, str: Field.TYPE_STRING, datetime: Field.TYPE_MESSAGE}
    file = FileDescriptorProto(name="flight.proto", syntax="proto3", dependency=[timestamp_pb2.DESCRIPTOR.name])
    message = file.message_type.add(name="Flight")
    for number, (name, value) in enumerate(example.items(), start=1):
        field = message.field.add(name=name, number=number, type=types[type(value)], label=Field.LABEL_OPTIONAL)
        if isinstance(value, datetime):
            field.type_name = ".google.protobuf.Timestamp"
        if name in NULLABLE:
            field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{name}")
    message_class = GetMessageClass(descriptor_pool.Default().Add(file).message_types_by_name["Flight"])
    serializer = ProtobufSerializer(message_class, registry)
    return lambda flight, context: serializer(message_class(**flight), context)


def main() -> None:
    source, name, url = sys.argv[1:]
    make_encoder = {"json": None, "avro": avro_encoder, "protobuf": protobuf_encoder}[name]
    encode, context = None, SerializationContext(name, MessageField.VALUE)
    with open(source, "rb") as lines:
        for line in lines:
            flight = json.loads(line)
            flight["time_hour"] = datetime.fromisoformat(flight["time_hour"])
            if make_encoder and not encode:
                encode = make_encoder(SchemaRegistryClient({"url": url}), flight)
            value = encode(flight, context) if encode else line.rstrip()
            assert value is not None
            timestamp_ms = int(flight["time_hour"].timestamp()) * 1000
            record = {
                "key": flight["tailnum"],
                "timestamp": timestamp_ms,
                "value_base64": base64.b64encode(value).decode(),
            }
            print(json.dumps(record))


if __name__ == "__main__":
    main()
