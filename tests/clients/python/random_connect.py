"""Random schemas and values of Kafka Connect, which Connect's own JsonConverter writes."""

import base64
import json
import math
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from random import Random

import random_values as values
from declared import (
    DAY_NANOS,
    Digits,
    Json,
    ListOf,
    Map,
    MapOf,
    StructOf,
    Timestamp,
    Type,
    Value,
    date_of,
    time_of,
    timestamp_of,
)
from random_values import Evolution, Sample, Writer

CONNECT, DEBEZIUM = "org.apache.kafka.connect.data", "io.debezium"
MAX_DEPTH = 4


@dataclass
class Node:
    schema: Json
    declared: Type
    sample: Callable[[Random], Sample]


def scalar(
    word: str,
    declared: Type,
    stored: Callable[[Random], Json],
    meaning: Callable[[Json], Value] = lambda same: same,
    name: str | None = None,
) -> Node:
    schema = {"type": word} | ({"name": name, "version": 1} if name else {})
    return Node(schema, declared, lambda rng: (payload := stored(rng), meaning(payload)))


def readable(number: Callable[[Random], float]) -> Callable[[Random], float]:
    """JsonConverter can write NaN, the infinities and -0, but does not read them, so they cannot be given to it."""
    return lambda rng: value if math.isfinite(value := number(rng)) and value else 0.0


def time_node(word: str, name: str, unit_nanos: int) -> Node:
    return scalar(
        word,
        "string",
        lambda rng: rng.randrange(DAY_NANOS // unit_nanos),
        lambda count: time_of(count, unit_nanos),
        name,
    )


def timestamp_node(name: str, unit_nanos: int) -> Node:
    is_local = name.startswith(DEBEZIUM)
    return scalar(
        "int64",
        "local timestamp" if is_local else "timestamp",
        lambda rng: values.since_epoch(rng, unit_nanos),
        lambda count: timestamp_of(count, unit_nanos, is_local),
        name,
    )


def zoned_sample(rng: Random) -> Sample:
    nanos, hours = rng.randrange(-(10**15), 10**15) * 1000, rng.choice([0, 2, -11])
    return Timestamp(nanos + hours * 3600 * 10**9, is_local=True).text() + (
        f"{hours:+03}:00" if hours else "Z"
    ), Timestamp(nanos)


def unscaled(number: Decimal, scale: int) -> str:
    whole = int(number.scaleb(scale))
    return base64.b64encode(whole.to_bytes(whole.bit_length() // 8 + 1, signed=True)).decode()


def variable_scale_sample(rng: Random) -> Sample:
    number = values.decimal(rng, 18, scale := rng.choice([0, 2, 9, -1]))
    return {"scale": scale, "value": unscaled(number, scale)}, number


def decimal_node(precision: int, scale: int, states_precision: bool) -> Node:
    parameters = {"scale": str(scale)} | ({"connect.decimal.precision": str(precision)} if states_precision else {})
    return Node(
        {"type": "bytes", "name": f"{CONNECT}.Decimal", "version": 1, "parameters": parameters},
        Digits(precision - scale, scale) if states_precision else "unbounded decimal",
        lambda rng: (unscaled(number := values.decimal(rng, precision, scale), scale), number),
    )


INT32 = scalar("int32", "int32", lambda rng: values.integer(rng, 32))
INT64 = scalar("int64", "int64", lambda rng: values.integer(rng, 64))
STRING = scalar("string", "string", values.string)
VARIABLE_SCALE_FIELDS = [{"field": "scale", "type": "int32"}, {"field": "value", "type": "bytes"}]
SCALARS = [
    *[INT32, INT32, INT64, STRING],
    scalar("int8", "int32", lambda rng: values.integer(rng, 8)),
    scalar("int16", "int32", lambda rng: values.integer(rng, 16)),
    scalar("float", "float", readable(values.float32)),
    scalar("double", "double", readable(values.double)),
    scalar("boolean", "boolean", lambda rng: rng.random() < 0.5),
    scalar("bytes", "bytes", lambda rng: base64.b64encode(values.binary(rng)).decode(), base64.b64decode),
    scalar("int32", "date", lambda rng: values.since_epoch(rng, DAY_NANOS, bits=32), date_of, f"{CONNECT}.Date"),
    scalar("int32", "date", lambda rng: values.since_epoch(rng, DAY_NANOS, bits=32), date_of, f"{DEBEZIUM}.time.Date"),
    time_node("int32", f"{CONNECT}.Time", 10**6),
    time_node("int32", f"{DEBEZIUM}.time.Time", 10**6),
    time_node("int64", f"{DEBEZIUM}.time.MicroTime", 10**3),
    time_node("int64", f"{DEBEZIUM}.time.NanoTime", 1),
    timestamp_node(f"{CONNECT}.Timestamp", 10**6),
    timestamp_node(f"{DEBEZIUM}.time.Timestamp", 10**6),
    timestamp_node(f"{DEBEZIUM}.time.MicroTimestamp", 10**3),
    timestamp_node(f"{DEBEZIUM}.time.NanoTimestamp", 1),
    Node({"type": "string", "name": f"{DEBEZIUM}.time.ZonedTimestamp"}, "timestamp", zoned_sample),
    Node(
        {"type": "struct", "name": f"{DEBEZIUM}.data.VariableScaleDecimal", "fields": VARIABLE_SCALE_FIELDS},
        "unbounded decimal",
        variable_scale_sample,
    ),
    *[decimal_node(12, 2, True), decimal_node(28, 9, True), decimal_node(15, 4, False)],
]


def node(evolution: Evolution, path: str, depth: int) -> Node:
    rng = evolution.choices(path)
    match rng.choices(["scalar", "array", "map", "struct"], [8, 1, 1, 1])[0] if depth < MAX_DEPTH else "scalar":
        case "array":
            required = array(node(evolution, f"{path}[]", depth + 1))
        case "map":
            required = map_of(rng.choice([STRING, INT32]), node(evolution, f"{path}{{}}", depth + 1))
        case "struct":
            required = struct(evolution, path, depth, rng.randrange(5))
        case _:
            required = rng.choice(SCALARS)
    if required is INT32 and evolution.is_widened(path):
        required = INT64
    if rng.random() < 0.5:
        return required
    schema = required.schema | {"optional": True}
    return Node(schema, required.declared, lambda rng: (None, None) if rng.random() < 0.2 else required.sample(rng))


def array(item: Node) -> Node:
    def sample(rng: Random) -> Sample:
        return values.list_sample([item.sample(rng) for _ in range(rng.randrange(4))])

    return Node({"type": "array", "items": item.schema}, ListOf(item.declared), sample)


def map_of(key: Node, entry: Node) -> Node:
    def sample(rng: Random) -> Sample:
        samples = {key.sample(rng)[0]: entry.sample(rng) for _ in range(rng.randrange(4))}
        # Only a map whose keys are strings is written as an object.
        pairs = [(name, payload) for name, (payload, _) in samples.items()]
        return dict(pairs) if key is STRING else pairs, Map({str(name): value for name, (_, value) in samples.items()})

    return Node({"type": "map", "keys": key.schema, "values": entry.schema}, MapOf(entry.declared), sample)


def struct(evolution: Evolution, path: str, depth: int, max_fields: int) -> Node:
    names = [f"f{number}" for number in range(max_fields) if evolution.has(f"{path}.f{number}")]
    fields = {name: node(evolution, f"{path}.{name}", depth + 1) for name in names}

    def sample(rng: Random) -> Sample:
        return values.struct_sample({name: field.sample(rng) for name, field in fields.items()})

    schema = {
        "type": "struct",
        "name": path,
        "fields": [field.schema | {"field": name} for name, field in fields.items()],
    }
    return Node(schema, StructOf({name: field.declared for name, field in fields.items()}), sample)


def writers(converter: "subprocess.Popen[bytes]", evolution: Evolution, max_fields: int) -> list[Writer]:
    """Returns the type of record that one version of a topic has. `converter` runs ConnectJson.java."""
    root, decimal_format = struct(evolution, "shop.Order", 0, max_fields), ["BASE64", "NUMERIC"][evolution.version % 2]

    def convert(payload: Json, _context: object) -> bytes:
        assert converter.stdin and converter.stdout
        converter.stdin.write(f"{decimal_format} {json.dumps({'schema': root.schema, 'payload': payload})}\n".encode())
        converter.stdin.flush()
        written: bytes = converter.stdout.readline().strip()
        assert written, "JsonConverter has failed"
        return written

    return [Writer("shop.Order", root.declared, root.sample, lambda _registry, _settings: convert)]
