"""Random Avro schemas and values, which fastavro encodes within confluent-kafka's serializer."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, date, timedelta
from random import Random
from typing import Any
from uuid import UUID

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer

import random_values as values
from declared import (
    DAY_NANOS,
    EPOCH,
    Digits,
    Json,
    ListOf,
    MapOf,
    StructOf,
    Timestamp,
    Type,
    Value,
    date_of,
    time_of,
    timestamp_of,
)
from random_values import Evolution, Sample, Serializer, Writer

UNIT_NANOS = {"millis": 10**6, "micros": 10**3, "nanos": 1}
MAX_DEPTH = 4


@dataclass
class Node:
    # The word for the type, or its full name. A union has at most one branch for each.
    word: str
    # The schema, in which a nested one is a Node.
    schema: Json
    declared: Type
    # Makes a value, given its depth.
    sample: Callable[[Random, int], Sample]


def plain(word: str, declared: Type, sample: Callable[[Random], Value]) -> Node:
    return Node(word, word, declared, lambda rng, _: (value := sample(rng), value))


def logical(word: str, name: str, declared: Type, sample: Callable[[Random], Sample]) -> Node:
    return Node(word, {"type": word, "logicalType": name}, declared, lambda rng, _: sample(rng))


def date_sample(rng: Random) -> Sample:
    value = date_of(days := values.since_epoch(rng, DAY_NANOS, bits=32))
    return value if isinstance(value, date) else days, value


def time_node(unit: str) -> Node:
    def sample(rng: Random) -> Sample:
        return (count := values.since_midnight(rng, UNIT_NANOS[unit])), time_of(count, UNIT_NANOS[unit])

    return logical("int" if unit == "millis" else "long", f"time-{unit}", "string", sample)


def timestamp_node(unit: str, is_local: bool) -> Node:
    def sample(rng: Random) -> Sample:
        value = timestamp_of(count := values.since_epoch(rng, UNIT_NANOS[unit]), UNIT_NANOS[unit], is_local)
        # A datetime has no nanoseconds, and fastavro takes one without a zone to be in the machine's zone.
        if is_local or unit == "nanos" or not isinstance(value, Timestamp):
            return count, value
        return EPOCH.replace(tzinfo=UTC) + timedelta(microseconds=value.nanos // 1000), value

    name = f"{'local-' if is_local else ''}timestamp-{unit}"
    return logical("long", name, "local timestamp" if is_local else "timestamp", sample)


NULL = plain("null", "null", lambda _: None)
INT = plain("int", "int32", lambda rng: values.integer(rng, 32))
LONG = plain("long", "int64", lambda rng: values.integer(rng, 64))
FLOAT = plain("float", "float", values.float32)
DOUBLE = plain("double", "double", values.double)
STRING = plain("string", "string", values.string)
BYTES = plain("bytes", "bytes", values.binary)
SCALARS = [
    *[NULL, INT, INT, LONG, FLOAT, DOUBLE, STRING, BYTES],
    plain("boolean", "boolean", lambda rng: rng.random() < 0.5),
    logical("int", "date", "date", date_sample),
    logical("string", "uuid", "string", lambda rng: (uuid := UUID(bytes=rng.randbytes(16)), str(uuid))),
    # The specification says to ignore a logical type that is unknown, or that does not suit its type.
    logical("long", "furlongs", "int64", lambda rng: LONG.sample(rng, 0)),
    logical("string", "timestamp-millis", "string", lambda rng: STRING.sample(rng, 0)),
    *[time_node(unit) for unit in ("millis", "micros")],
    *[timestamp_node(unit, is_local) for unit in UNIT_NANOS for is_local in (False, True)],
]
WIDER = [(INT, LONG), (LONG, DOUBLE), (FLOAT, DOUBLE)]


@dataclass
class Generator:
    evolution: Evolution
    # The named types that are complete, and the records that are still being made.
    named: list[Node] = field(default_factory=list)
    open_records: list[Node] = field(default_factory=list)

    def node(self, path: str, depth: int, may_be_union: bool = True) -> Node:
        rng = self.evolution.choices(path)
        kinds: dict[str, float] = {"scalar": 10, "decimal": 2, "named scalar": 2, "reused": 1}
        if depth < MAX_DEPTH:
            kinds |= {"record": 2, "deep": 0.2, "container": 3, "recursion": may_be_union, "union": 4 * may_be_union}
        match rng.choices(list(kinds), list(kinds.values()))[0]:
            case "decimal":
                return self.decimal(rng, path)
            case "named scalar":
                return self.named_scalar(rng, path)
            case "reused" if self.named:
                return self.named[rng.randrange(1000) % len(self.named)]
            case "record":
                return self.record(path, depth, [f"f{number}" for number in range(rng.randrange(5))])
            case "deep":
                return nested(rng.choice(SCALARS), path, rng.randint(12, 18))
            case "container":
                return rng.choice([array, map_of])(self.node(f"{path}_item", depth + 1))
            case "recursion" if self.open_records:
                return rng.choice([array, map_of, nullable])(rng.choice(self.open_records))
            case "union":
                return self.union(rng, path, depth)
            case _:
                scalar = rng.choice(SCALARS)
                wider = (wide for narrow, wide in WIDER if narrow is scalar and self.evolution.is_widened(path))
                return next(wider, scalar)

    def union(self, rng: Random, path: str, depth: int) -> Node:
        branches = [self.node(f"{path}_{at}", depth + 1, may_be_union=False) for at in range(rng.choice([1, 1, 2, 4]))]
        if rng.random() < 0.1:
            branches += [self.enum(f"{namespace}_{path}.Twin") for namespace in ("left", "right")]
        if rng.random() < 0.7:
            branches.insert(rng.choice([0, len(branches)]), NULL)
        return union(list({branch.word: branch for branch in branches}.values()))

    def record(self, path: str, depth: int, names: list[str]) -> Node:
        fields: dict[str, Node] = {}

        def sample(rng: Random, depth: int) -> Sample:
            return values.struct_sample({name: node.sample(rng, depth + 1) for name, node in fields.items()})

        declared = StructOf()
        record = Node(f"shop.{path}", {"type": "record", "name": path, "namespace": "shop"}, declared, sample)
        self.open_records.append(record)
        for name in names:
            if self.evolution.has(f"{path}_{name}"):
                fields[name] = self.node(f"{path}_{name}", depth + 1)
                declared.fields[name] = fields[name].declared
        record.schema["fields"] = [{"name": name, "type": node} for name, node in fields.items()]
        self.open_records.pop()
        if depth > 0:
            self.named.append(record)
        return record

    def decimal(self, rng: Random, path: str) -> Node:
        precision = rng.choice([1, 4, 9, 10, 18, 19, 28, 38, 39, 60])
        scale = rng.choice([0, min(2, precision), precision])
        if self.evolution.is_widened(path):
            precision, scale = precision + 3, scale + 1
        schema = {"logicalType": "decimal", "precision": precision, "scale": scale, "type": "bytes"}
        node = plain("bytes", Digits(precision - scale, scale), lambda rng: values.decimal(rng, precision, scale))
        if rng.random() < 0.4:
            node.word = f"shop.{path}"
            schema |= {"type": "fixed", "name": node.word, "size": precision // 2 + rng.choice([1, 9])}
        node.schema = schema
        return node

    def named_scalar(self, rng: Random, path: str) -> Node:
        def fixed(size: int, declared: Type, value_of: Callable[[bytes], Value], **attributes: str) -> Node:
            schema = {"type": "fixed", "name": f"shop.{path}", "size": size, **attributes}
            return Node(f"shop.{path}", schema, declared, lambda rng, _: (raw := rng.randbytes(size), value_of(raw)))

        parts = StructOf(dict.fromkeys(["months", "days", "milliseconds"], "int64"))
        choices = [
            *[self.enum(f"shop.{path}")] * 2,
            fixed(rng.choice([1, 16]), "bytes", bytes),
            fixed(16, "string", lambda raw: str(UUID(bytes=raw)), logicalType="uuid"),
            fixed(
                12,
                parts,
                lambda raw: dict(zip(parts.fields, struct.unpack("<3I", raw), strict=True)),
                logicalType="duration",
            ),
        ]
        self.named.append(rng.choice(choices))
        return self.named[-1]

    def enum(self, name: str) -> Node:
        # Each version moves the symbols, so a value is only right if it is read with its own version.
        symbols = [f"NEW{number}" for number in range(self.evolution.version)] + ["RED", "null", "_1"]
        node = plain(name, "string", lambda rng: rng.choice(symbols))
        node.schema = {"type": "enum", "name": name, "symbols": symbols}
        return node


def array(item: Node) -> Node:
    def sample(rng: Random, depth: int) -> Sample:
        return values.list_sample([item.sample(rng, depth + 1) for _ in range(values.length(rng, depth))])

    return Node("array", {"type": "array", "items": item}, ListOf(item.declared), sample)


def map_of(entry: Node) -> Node:
    def sample(rng: Random, depth: int) -> Sample:
        return values.map_sample(
            {values.string(rng): entry.sample(rng, depth + 1) for _ in range(values.length(rng, depth))}
        )

    return Node("map", {"type": "map", "values": entry}, MapOf(entry.declared), sample)


def nested(inner: Node, path: str, levels: int) -> Node:
    """Wraps a type in so many records."""
    name = f"shop.{path}_level{levels}"
    schema = {"type": "record", "name": name, "fields": [{"name": "inner", "type": inner}]}
    declared = StructOf({"inner": inner.declared})
    outer = Node(name, schema, declared, lambda rng, depth: values.struct_sample({"inner": inner.sample(rng, depth)}))
    return outer if levels == 1 else nested(outer, path, levels - 1)


def nullable(inner: Node) -> Node:
    return union([NULL, inner])


def union(branches: list[Node]) -> Node:
    simple = {branch.word: branch.word.rpartition(".")[2] for branch in branches if branch is not NULL}
    labels = {word: name if list(simple.values()).count(name) == 1 else word for word, name in simple.items()}
    types = {labels[branch.word]: branch.declared for branch in branches if branch is not NULL}

    def sample(rng: Random, depth: int) -> Sample:
        branch = NULL if depth > 6 and NULL in branches else rng.choice(branches)
        given, value = branch.sample(rng, depth + 1)
        # A tuple tells fastavro which branch to write.
        return (branch.word, given), {labels[branch.word]: value} if len(types) > 1 and branch is not NULL else value

    return Node("union", branches, StructOf(types) if len(types) > 1 else next(iter(types.values()), "null"), sample)


def spelled(schema: Json, defined: set[str], references: dict[str, Json]) -> Json:
    """Returns a schema as JSON, with each named type defined where it first occurs. Enums go into `references`."""
    match schema:
        case Node(word) if word in defined:
            return word
        case Node(word, {"type": "enum"}) if len(word) % 2:
            references[word] = schema.schema
            return word
        case Node(word):
            defined.update([word] if "." in word else [])
            return spelled(schema.schema, defined, references)
        case dict():
            return {name: spelled(part, defined, references) for name, part in schema.items()}
        case list():
            return [spelled(part, defined, references) for part in schema]
        case _:
            return schema


def writer_of(root: Node, name: str, declared: Type, sample: Callable[[Random], Sample]) -> Writer:
    def serializer(registry: SchemaRegistryClient, settings: dict[str, Any]) -> Serializer:
        enums: dict[str, Json] = {}
        text = json.dumps(spelled(root, set(), enums))
        references = []
        for name, enum in enums.items():
            registry.register_schema(name, schema := Schema(json.dumps(enum), "AVRO"))
            references.append(SchemaReference(name, name, registry.lookup_schema(name, schema).version))
        made: Serializer = AvroSerializer(registry, Schema(text, "AVRO", references), conf=settings)
        return made

    return Writer(name, declared, sample, serializer)


def writers(evolution: Evolution, max_fields: int) -> list[Writer]:
    """Returns the types of record that one version of a topic has."""
    generator, shape = Generator(evolution), Random(evolution.seed).choice(["one", "one", "two", "union", "bare"])
    if shape == "bare":
        item = generator.node("Bare", 1)
        # The serializer takes a primitive type only as an object, and it writes bytes without their length.
        primitives = [replace(node, schema={"type": node.word}) for node in (STRING, LONG, BYTES)]
        bare = Random(f"{evolution.seed} bare").choice([*primitives, array(item), map_of(item)])
        writer = writer_of(bare, bare.word, bare.declared, lambda rng: bare.sample(rng, 0))
        writer.accepts = lambda _: bare.word == "bytes"
        return [writer]
    # `date` and `_schema_id` are also the names of the export's own columns.
    names = {"Order": ["id", "date", "_schema_id"], "Refund": ["id"]}
    records = [
        generator.record(name, 0, names[name] + [f"{name.lower()}{number}" for number in range(max_fields)])
        for name in list(names)[: 1 if shape == "one" else 2]
    ]
    return [record_writer(record, records if shape == "union" else []) for record in records]


def record_writer(record: Node, branches: list[Node]) -> Writer:
    """If there are `branches`, the schema is their union."""

    def sample(rng: Random) -> Sample:
        given, value = record.sample(rng, 0)
        return (record.word, given) if branches else given, value

    writer = writer_of(union(branches) if branches else record, record.word, record.declared, sample)
    writer.other_branches = [branch.declared for branch in branches if branch is not record]
    writer.label = record.schema["name"] if branches else None
    return writer
