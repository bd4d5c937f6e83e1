"""Random Protobuf files and messages, which Google's library encodes within confluent-kafka's serializer."""

from functools import partial
from random import Random
from typing import Any

from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import any_pb2, duration_pb2, empty_pb2, field_mask_pb2, struct_pb2, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.type import date_pb2, timeofday_pb2

from protobuf_values import SCALARS, declared_type, fill, value_of
from random_values import Evolution, Writer

MODULES = [any_pb2, duration_pb2, empty_pb2, field_mask_pb2, struct_pb2, timestamp_pb2, wrappers_pb2]
MODULES += [date_pb2, timeofday_pb2, decimal_pb2]
WELL_KNOWN = [message for module in MODULES for message in module.DESCRIPTOR.message_types_by_name.values()]
MAP_KEYS = [
    Field.TYPE_STRING,
    Field.TYPE_STRING,
    Field.TYPE_INT32,
    Field.TYPE_SINT64,
    Field.TYPE_FIXED64,
    Field.TYPE_BOOL,
]
WIDER = {Field.TYPE_INT32: Field.TYPE_INT64, Field.TYPE_UINT32: Field.TYPE_UINT64, Field.TYPE_FLOAT: Field.TYPE_DOUBLE}


def common_file() -> FileDescriptorProto:
    """A file that the others import, which the serializer registers as a reference."""
    file = FileDescriptorProto(name="common/money.proto", package="common", syntax="proto3")
    money = file.message_type.add(name="Money")
    money.field.add(name="currency", number=1, type=Field.TYPE_STRING, label=Field.LABEL_OPTIONAL)
    money.field.add(name="cents", number=2, type=Field.TYPE_SINT64, label=Field.LABEL_OPTIONAL)
    return file


class Generator:
    """Makes one version of a file, whose messages are nested at random and refer to each other."""

    def __init__(self, evolution: Evolution, max_fields: int) -> None:
        self.evolution, rng = evolution, Random(evolution.seed)
        self.file = FileDescriptorProto(
            name="shop.proto", package="shop", syntax=rng.choice(["proto2", "proto3", "proto3"])
        )
        colors = self.file.enum_type.add(name="Color")
        for name, number in [("NO_COLOR", 0), ("RED", 1), ("DARK", -5), ("BRIGHT", 2**31 - 1)]:
            colors.value.add(name=name, number=number)
        self.messages: dict[str, DescriptorProto] = {}
        for number in range(5):
            parent = rng.choice(["shop", "shop", *self.messages])
            siblings = self.messages[parent].nested_type if parent in self.messages else self.file.message_type
            self.messages[f"{parent}.M{number}"] = siblings.add(name=f"M{number}")
        self.roots = rng.sample(list(self.messages), rng.choice([1, 1, 2]))
        for name, message in self.messages.items():
            self.add_fields(name, message, max_fields if name in self.roots else rng.randrange(4))

    def add_fields(self, name: str, message: DescriptorProto, count: int) -> None:
        numbers = [*range(1, count), 2**29 - 1][:count]
        paths = {number: f"{message.name.lower()}_f{number}" for number in numbers}
        fields = [
            message.field.add(name=path, number=number) for number, path in paths.items() if self.evolution.has(path)
        ]
        in_oneof = fields[:3] if self.evolution.choices(name).random() < 0.6 else []
        if in_oneof:
            message.oneof_decl.add(name="choice")
        for field in fields:
            rng, field.label = self.evolution.choices(field.name), Field.LABEL_OPTIONAL
            form = (
                "oneof"
                if field in in_oneof
                else rng.choice(["single"] * 4 + ["optional", "repeated", "repeated", "map"])
            )
            if form == "map":
                entry = message.nested_type.add(
                    name=field.name.title().replace("_", "") + "Entry", options={"map_entry": True}
                )
                entry.field.add(name="key", number=1, type=rng.choice(MAP_KEYS), label=Field.LABEL_OPTIONAL)
                self.set_type(entry.field.add(name="value", number=2, label=Field.LABEL_OPTIONAL), rng)
                field.type, field.type_name, field.label = (
                    Field.TYPE_MESSAGE,
                    f".{name}.{entry.name}",
                    Field.LABEL_REPEATED,
                )
                continue
            self.set_type(field, rng)
            is_packable = field.type not in (Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE)
            if form == "oneof":
                field.oneof_index = 0
            elif form == "repeated":
                field.label = Field.LABEL_REPEATED
                if is_packable and rng.random() < 0.5:
                    field.options.packed = self.file.syntax == "proto2"
            elif form == "optional" and self.file.syntax == "proto3":
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field.name}")

    def set_type(self, field: Field, rng: Random) -> None:
        match rng.choices(["scalar", "enum", "message", "imported", "well-known"], [12, 2, 3, 1, 6])[0]:
            case "scalar":
                scalar = rng.choice(list(SCALARS))
                field.type = WIDER.get(scalar, scalar) if self.evolution.is_widened(field.name) else scalar
            case "enum":
                field.type, field.type_name = Field.TYPE_ENUM, ".shop.Color"
            case "message":
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{rng.choice(list(self.messages))}"
            case "imported":
                self.set_imported_type(field, "common.Money", "common/money.proto")
            case _:
                known = rng.choice(WELL_KNOWN + [timestamp_pb2.Timestamp.DESCRIPTOR] * 2)
                self.set_imported_type(field, known.full_name, known.file.name)

    def set_imported_type(self, field: Field, name: str, file: str) -> None:
        field.type, field.type_name = Field.TYPE_MESSAGE, f".{name}"
        if file not in self.file.dependency:
            self.file.dependency.append(file)


def writers(evolution: Evolution, max_fields: int) -> list[Writer]:
    """Returns the types of record that one version of a topic has."""
    generator, pool = Generator(evolution, max_fields), DescriptorPool()
    for module in MODULES:
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(common_file())
    pool.Add(generator.file)
    return [writer_of(GetMessageClass(pool.FindMessageTypeByName(name))) for name in generator.roots]


def writer_of(message_class: Any) -> Writer:  # noqa: ANN401
    def sample(rng: Random) -> tuple[Any, Any]:
        fill(message := message_class(), rng, 0)
        return message, value_of(message)

    def accepts(payload: bytes) -> bool:
        try:
            message_class().ParseFromString(payload)
        except DecodeError:
            return False
        return True

    descriptor = message_class.DESCRIPTOR
    return Writer(
        descriptor.full_name, declared_type(descriptor, {}), sample, partial(ProtobufSerializer, message_class), accepts
    )
