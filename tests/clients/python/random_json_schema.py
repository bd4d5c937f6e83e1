"""Random JSON Schemas and values, which confluent-kafka's serializer validates and writes."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONSerializer

import random_values as values
from declared import Json, ListOf, MapOf, StructOf, Timestamp, Type, Value, date_of, text_form
from random_values import Evolution, Sample, Serializer, Writer

MAX_DEPTH = 4


@dataclass
class Node:
    schema: Json
    declared: Type
    # Makes a value, given its depth.
    sample: Callable[[Random, int], Sample]


def scalar(schema: Json, declared: Type, sample: Callable[[Random], Value]) -> Node:
    return Node(schema, declared, lambda rng, _: (text_form(value := sample(rng)) or value, value))


def number(rng: Random) -> float:
    return value if math.isfinite(value := values.double(rng)) else 0.5


def timestamp(rng: Random) -> Timestamp:
    return Timestamp(values.since_epoch(rng, 1))


INTEGER = scalar({"type": "integer"}, "int64", lambda rng: values.integer(rng, 64))
NUMBER = scalar({"type": "number", "examples": [1.5]}, "double", number)
SCALARS = [
    *[INTEGER, INTEGER, NUMBER],
    scalar({"type": "boolean"}, "boolean", lambda rng: rng.random() < 0.5),
    scalar({"type": "string", "maxLength": 1000}, "string", values.string),
    scalar({"type": "string", "enum": ["new", "paid"]}, "string", lambda rng: rng.choice(["new", "paid"])),
    scalar({"type": "string", "format": "date"}, "date", lambda rng: date_of(rng.randrange(-700_000, 2_900_000))),
    scalar({"type": "string", "format": "date-time"}, "timestamp", timestamp),
]


@dataclass
class Generator:
    evolution: Evolution
    definitions: dict[str, Json] = field(default_factory=dict)
    # References to the objects that are still being made.
    open_objects: list[Node] = field(default_factory=list)

    def node(self, path: str, depth: int) -> Node:
        rng = self.evolution.choices(path)
        kinds = {"scalar": 10, "nullable": 3, "object": 2, "container": 3, "recursion": 1}
        match rng.choices(list(kinds), list(kinds.values()))[0] if depth < MAX_DEPTH else "scalar":
            case "nullable":
                return nullable(self.node(f"{path}_or_null", depth + 1), rng)
            case "object":
                return self.object(path, depth, rng.randrange(1, 5))
            case "container":
                return rng.choice([array, map_of])(self.node(f"{path}_item", depth + 1))
            case "recursion":
                target = rng.choice(self.open_objects)
                # Counting it as deeper keeps the values small when an object has several such properties.
                ancestor = replace(target, sample=lambda rng, depth: target.sample(rng, depth + 3))
                return rng.choice([array(ancestor), nullable(ancestor, rng)])
            case _:
                chosen = rng.choice(SCALARS)
                return NUMBER if chosen is INTEGER and self.evolution.is_widened(path) else chosen

    def object(self, path: str, depth: int, max_fields: int) -> Node:
        """Defines an object, and returns a reference to it. Only its first property is required."""
        fields: dict[str, Node] = {}

        def sample(rng: Random, depth: int) -> Sample:
            names = [name for name in fields if name == "f0" or rng.random() < 0.85]
            return values.struct_sample(
                {name: fields[name].sample(rng, depth + 1) for name in rng.sample(names, len(names))}
            )

        reference = Node({"$ref": f"#/definitions/{path}"}, declared := StructOf(), sample)
        self.open_objects.append(reference)
        for name in (f"f{at}" for at in range(max_fields) if at == 0 or self.evolution.has(f"{path}_f{at}")):
            fields[name] = self.node(f"{path}_{name}", depth + 1)
            declared.fields[name] = fields[name].declared
        properties = {name: node.schema for name, node in fields.items()}
        self.definitions[path] = {"type": "object", "properties": properties, "required": ["f0"]}
        return self.open_objects.pop()


def nullable(inner: Node, rng: Random) -> Node:
    if isinstance(inner.schema.get("type"), str) and "enum" not in inner.schema and rng.random() < 0.5:
        schema = inner.schema | {"type": [inner.schema["type"], "null"]}
    else:
        schema = {"anyOf": [{"type": "null"}, inner.schema]}
    return Node(
        schema,
        inner.declared,
        lambda rng, depth: (None, None) if depth > 6 or rng.random() < 0.3 else inner.sample(rng, depth),
    )


def array(item: Node) -> Node:
    def sample(rng: Random, depth: int) -> Sample:
        return values.list_sample([item.sample(rng, depth + 1) for _ in range(values.length(rng, depth))])

    return Node({"type": "array", "items": item.schema}, ListOf(item.declared), sample)


def map_of(entry: Node) -> Node:
    def sample(rng: Random, depth: int) -> Sample:
        return values.map_sample(
            {values.string(rng): entry.sample(rng, depth + 1) for _ in range(values.length(rng, depth))}
        )

    return Node({"type": "object", "additionalProperties": entry.schema}, MapOf(entry.declared), sample)


def writers(evolution: Evolution, max_fields: int) -> list[Writer]:
    """Returns the type of record that one version of a topic has."""
    generator = Generator(evolution)
    root = generator.object("Order", 0, max_fields)
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Order", "allOf": [root.schema]}
    text = json.dumps(schema | {"definitions": generator.definitions})

    def serializer(registry: SchemaRegistryClient, settings: dict[str, Any]) -> Serializer:
        made: Serializer = JSONSerializer(text, registry, conf=settings)
        return made

    return [Writer("Order", root.declared, lambda rng: root.sample(rng, 0), serializer)]
