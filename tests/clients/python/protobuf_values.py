"""Fills Protobuf messages at random, and works out from their descriptors what they must be decoded as."""

import json
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from random import Random
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

import random_values as values
from declared import (
    DAY_NANOS,
    READABLE_DAYS,
    Digits,
    Float32,
    Json,
    ListOf,
    Map,
    MapOf,
    StructOf,
    Timestamp,
    Type,
    Value,
    time_text,
)

# Google's library makes its classes at run time, so they have no static types.
Message = Any
Descriptor = Any

SCALARS: dict[int, tuple[Type, Callable[[Random], Value]]] = {
    **dict.fromkeys(
        [Field.TYPE_INT32, Field.TYPE_SINT32, Field.TYPE_SFIXED32], ("int32", lambda rng: values.integer(rng, 32))
    ),
    **dict.fromkeys(
        [Field.TYPE_INT64, Field.TYPE_SINT64, Field.TYPE_SFIXED64], ("int64", lambda rng: values.integer(rng, 64))
    ),
    **dict.fromkeys(
        [Field.TYPE_UINT32, Field.TYPE_FIXED32], ("int64", lambda rng: values.integer(rng, 32, is_signed=False))
    ),
    **dict.fromkeys(
        [Field.TYPE_UINT64, Field.TYPE_FIXED64], (Digits(20, 0), lambda rng: values.integer(rng, 64, is_signed=False))
    ),
    Field.TYPE_FLOAT: ("float", values.float32),
    Field.TYPE_DOUBLE: ("double", values.double),
    Field.TYPE_BOOL: ("boolean", lambda rng: rng.random() < 0.5),
    Field.TYPE_STRING: ("string", values.string),
    Field.TYPE_BYTES: ("bytes", values.binary),
}
WELL_KNOWN_TYPES: dict[str, Type] = {
    "google.protobuf.Timestamp": "timestamp",
    "google.protobuf.Duration": Digits(12, 9),
    "google.protobuf.Struct": "json",
    "google.protobuf.Value": "json",
    "google.protobuf.ListValue": "json",
    "google.type.Date": "date",
    "google.type.TimeOfDay": "string",
    "confluent.type.Decimal": "unbounded decimal",
}


def is_map(field: Descriptor) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_wrapper(message: Descriptor) -> bool:
    return bool(message.file.name == "google/protobuf/wrappers.proto")


def declared_type(message: Descriptor, known: dict[str, StructOf]) -> Type:
    def type_of(field: Descriptor) -> Type:
        if is_map(field):
            return MapOf(type_of(field.message_type.fields_by_name["value"]))
        single = (
            declared_type(field.message_type, known)
            if field.message_type
            else "string"
            if field.enum_type
            else SCALARS[field.type][0]
        )
        return ListOf(single) if field.is_repeated else single

    if message.full_name in WELL_KNOWN_TYPES:
        return WELL_KNOWN_TYPES[message.full_name]
    if is_wrapper(message):
        return type_of(message.fields[0])
    if message.full_name not in known:
        known[message.full_name] = struct = StructOf()
        struct.fields.update({field.name: type_of(field) for field in message.fields})
    return known[message.full_name]


def fill(message: Message, rng: Random, depth: int) -> None:
    message.SetInParent()
    match message.DESCRIPTOR.full_name:
        case "google.protobuf.Timestamp":
            message.seconds = min(
                max(values.since_epoch(rng, 10**9), READABLE_DAYS[0] * 86_400), READABLE_DAYS.stop * 86_400 - 1
            )
            message.nanos = rng.choice([0, 5 * 10**8, 1000, 10**9 - 1])
        case "google.protobuf.Duration":
            message.FromNanoseconds(rng.choice([values.integer(rng, 64), 315_576_000_000 * 10**9, -1]))
        case "google.protobuf.Struct":
            message.update({values.string(rng): any_json(rng, 1) for _ in range(rng.randrange(3))})
        case "google.protobuf.ListValue":
            message.extend(any_json(rng, 1) for _ in range(rng.randrange(3)))
        case "google.protobuf.Value":
            (holder := message.list_value.__class__()).append(any_json(rng, 0))
            message.CopyFrom(holder.values[0])
        case "google.type.Date":
            day = date.fromordinal(rng.choice([1, date.max.toordinal(), rng.randrange(700_000, 750_000)]))
            message.year, message.month, message.day = day.year, day.month, day.day
        case "google.type.TimeOfDay":
            seconds, message.nanos = divmod(rng.choice([0, DAY_NANOS - 1, rng.randrange(86_400) * 10**9]), 10**9)
            message.hours, message.minutes, message.seconds = seconds // 3600, seconds // 60 % 60, seconds % 60
        case "confluent.type.Decimal":
            unscaled, message.scale = values.integer(rng, 64), rng.choice([0, 2, 9, -3])
            message.value = unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)
        case _:
            for field in message.DESCRIPTOR.fields:
                if rng.random() < (0.5 if field.containing_oneof else 0.8) and not (field.message_type and depth > 4):
                    fill_field(message, field, rng, depth + 1)


def fill_field(message: Message, field: Descriptor, rng: Random, depth: int) -> None:
    def scalar(field: Descriptor) -> Value:
        return rng.choice(field.enum_type.values).number if field.enum_type else SCALARS[field.type][1](rng)

    target = getattr(message, field.name)
    for _ in range(values.length(rng, depth) if field.is_repeated else 1):
        if is_map(field):
            key, entry = field.message_type.fields
            if entry.message_type:
                fill(target[scalar(key)], rng, depth)
            else:
                target[scalar(key)] = scalar(entry)
        elif field.message_type:
            fill(target.add() if field.is_repeated else target, rng, depth)
        elif field.is_repeated:
            target.append(scalar(field))
        else:
            setattr(message, field.name, scalar(field))


def any_json(rng: Random, depth: int) -> Json:
    scalars = [None, True, values.string(rng), rng.choice([0.0, 1.0, 0.1, -1e300])]
    if depth > 2 or rng.random() < 0.6:
        return rng.choice(scalars)
    items = [any_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, {values.string(rng): item for item in items}])


def value_of(message: Message) -> Value:
    match message.DESCRIPTOR.full_name:
        case "google.protobuf.Timestamp":
            return Timestamp(message.ToNanoseconds())
        case "google.protobuf.Duration":
            return Decimal(message.ToNanoseconds()).scaleb(-9)
        case "google.protobuf.Struct" | "google.protobuf.ListValue":
            return field_value(message, message.DESCRIPTOR.fields[0])
        case "google.protobuf.Value":
            kind = message.WhichOneof("kind")
            return None if kind == "null_value" else field_value(message, message.DESCRIPTOR.fields_by_name[kind])
        case "google.type.Date":
            return date(message.year, message.month, message.day)
        case "google.type.TimeOfDay":
            return time_text(((message.hours * 60 + message.minutes) * 60 + message.seconds) * 10**9 + message.nanos)
        case "confluent.type.Decimal":
            return Decimal(int.from_bytes(message.value, signed=True)).scaleb(-message.scale)
        case _ if is_wrapper(message.DESCRIPTOR):
            return field_value(message, message.DESCRIPTOR.fields[0])
        case _:
            return {field.name: field_value(message, field) for field in message.DESCRIPTOR.fields}


def field_value(message: Message, field: Descriptor) -> Value:
    def single(field: Descriptor, stored: Value) -> Value:
        if field.message_type:
            return value_of(stored)
        if field.enum_type:
            return field.enum_type.values_by_number[stored].name
        return Float32(stored) if field.type == Field.TYPE_FLOAT else stored

    stored = getattr(message, field.name)
    if is_map(field):
        entry = field.message_type.fields_by_name["value"]
        return Map({key if isinstance(key, str) else json.dumps(key): single(entry, stored[key]) for key in stored})
    if field.is_repeated:
        return [single(field, item) for item in stored]
    return None if field.has_presence and not message.HasField(field.name) else single(field, stored)
