"""Checks that records with random schemas come back equal from `siltlog export` and `siltlog consume --decode`.

decoded_round_trip.py SILTLOG FORMAT FIRST..END KAFKA_ADDRESS REGISTRY_URL OTHER_REGISTRY_URL [CONVERTER_COMMAND]...

Each seed has a topic, to which three versions of its schemas are written. The topic is exported after each version, and
then once more to a new folder. With every third seed the schemas are in the other registry, whose ids mean something
else in the store's own. SILTLOG is the binary, which finds its store in the environment.
"""

import base64
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from confluent_kafka import KafkaError, Message, Producer
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.serialization import MessageField, SerializationContext

import random_avro
import random_connect
import random_json_schema
import random_protobuf
from declared import is_json_form, parse
from decoded_export import Encoded, Position, Sent, check_engines, check_export
from random_values import Evolution, Serializer, Writer

VERSIONS = 3
RECORDS_PER_VERSION = 40
PREFIX_BYTES = 5
GUID_BYTES = 16
# The records fall on two days.
TIMESTAMPS_MS = range(1_767_225_600_000, 1_767_398_400_000)
MakeWriters = Callable[[Evolution, int], list[Writer]]


@dataclass
class Encoder:
    """A writer, with its serializers for the prefix and for the header."""

    writer: Writer
    serializers: list[Serializer]
    topic: str
    part: MessageField

    def both_forms(self, rng: Random) -> list[Encoded]:
        given, value = self.writer.sample(rng)
        forms = []
        for serializer in self.serializers:
            headers: list[Any] = []
            raw = serializer(given, SerializationContext(self.topic, self.part, headers))
            forms.append(Encoded(raw, headers, self.writer, None, value))
        prefixed, in_header = forms
        if prefixed.raw and in_header.headers:
            prefixed.schema_id = in_header.schema_id = int.from_bytes(prefixed.raw[1:PREFIX_BYTES])
        return forms

    def encode(self, rng: Random) -> Encoded:
        return rng.choices(self.both_forms(rng), [7, 3])[0]

    def damage(self, rng: Random) -> Encoded:
        """Returns a value that has been cut short or added to, or that names a schema which does not exist."""
        prefixed, in_header = self.both_forms(rng)
        assert prefixed.raw is not None and in_header.raw is not None
        payload, [(header_name, header)] = in_header.raw, in_header.headers
        choices = [
            Encoded(b"\0\x7f\xff\xff\xff" + prefixed.raw[PREFIX_BYTES:], []),
            Encoded(payload, [(header_name, header[:1] + bytes(GUID_BYTES) + header[1 + GUID_BYTES :])]),
        ]
        cut, added = payload[: rng.randrange(len(payload) + 1)], payload + rng.choice([b"\0", b"\x80", b"}", payload])
        for changed in (cut, added):
            if changed != payload and not self.writer.accepts(changed):
                choices += [
                    Encoded(prefixed.raw.removesuffix(payload) + changed, []),
                    Encoded(changed, in_header.headers),
                ]
        return rng.choice(choices)


@dataclass
class Topic:
    name: str
    producer: Producer
    registry: SchemaRegistryClient
    encoders: dict[str, list[Encoder]] = field(default_factory=lambda: {MessageField.KEY: [], MessageField.VALUE: []})
    sent: dict[Position, Sent] = field(default_factory=dict)

    def add_writers(self, part: MessageField, writers: list[Writer]) -> None:
        settings: list[dict[str, Any]] = [{}, {"schema.id.serializer": header_schema_id_serializer}]
        for writer in writers:
            serializers = [writer.serializer(self.registry, each) for each in settings]
            self.encoders[part].append(Encoder(writer, serializers, self.name, part))

    def produce(self, rng: Random, has_damage: bool) -> int:
        """Writes records of every version so far, and returns how many of them are damaged."""
        damaged_count, key_encoders = 0, self.encoders[MessageField.KEY]
        for number in range(RECORDS_PER_VERSION):
            key = rng.choice(key_encoders).encode(rng) if key_encoders else Encoded(b"key %d" % number, [])
            encoder = rng.choice(self.encoders[MessageField.VALUE])
            match rng.choices(["good", "damaged", "tombstone"], [17, 2 * has_damage, 1])[0]:
                case "good":
                    value = encoder.encode(rng)
                case "damaged":
                    value, damaged_count = encoder.damage(rng), damaged_count + 1
                case _:
                    value = Encoded(None, [])
            self.producer.produce(
                self.name,
                value.raw,
                key.raw,
                partition=rng.randrange(2),
                timestamp=rng.choice(TIMESTAMPS_MS),
                headers=[*key.headers, *value.headers],
                on_delivery=partial(self.remember, Sent(key, value)),
            )
        self.producer.flush()
        return damaged_count

    def remember(self, sent: Sent, error: KafkaError | None, message: Message) -> None:
        assert error is None, error
        self.sent[message.partition(), message.offset()] = sent


def siltlog(*args: str) -> str:
    result = subprocess.run([sys.argv[1], *args], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"siltlog {' '.join(args)}: {result.stderr}"
    return result.stdout


def check_consume(output: str, sent: dict[Position, Sent]) -> None:
    records = {
        (int(record["partition"]), int(record["offset"])): record for record in map(parse, output.split("\n")[:-1])
    }
    assert records.keys() == sent.keys()
    for position, record in records.items():
        for part, encoded in [("key", sent[position].key), ("value", sent[position].value)]:
            if encoded.writer:
                value = {encoded.writer.label: encoded.value} if encoded.writer.label else encoded.value
                assert is_json_form(value, record[part]), f"{value!r} is printed as {record}"
            elif f"{part}_base64" in record:
                assert base64.b64decode(record[f"{part}_base64"]) == encoded.raw, record
            else:
                assert record[part] == (None if encoded.raw is None else encoded.raw.decode()), record


def check_seed(topic: Topic, rng: Random, make_writers: MakeWriters, is_framed: bool, flags: list[str]) -> None:
    siltlog("topic", "create", topic.name, "-p", "2")
    has_keys, runs, fresh = rng.random() < 0.4, Path(topic.name, "runs"), Path(topic.name, "fresh")
    max_fields, damaged_total = rng.choice([6, 20, 60]), 0
    for version in range(VERSIONS):
        topic.add_writers(MessageField.VALUE, make_writers(Evolution(topic.name, version), max_fields))
        topic.add_writers(MessageField.KEY, make_writers(Evolution(f"{topic.name} key", version), 2)[:has_keys])
        damaged_count = topic.produce(rng, has_damage=is_framed)
        summary = json.loads(siltlog("export", topic.name, "--to", str(runs), "--json", *flags))
        # The count of undecoded records covers the files that a run rewrites, as well as those that it adds.
        damaged_total += damaged_count
        assert summary["undecoded_records"] == (damaged_total if summary["rewritten_files"] else damaged_count), summary
        rows = check_export(runs, topic.sent)
    siltlog("export", topic.name, "--to", str(fresh), *flags)
    for rewritten, row in zip(rows, check_export(fresh, topic.sent), strict=True):
        assert rewritten == row, f"after rewrites a row is\n{rewritten}\nbut in a fresh export it is\n{row}"
    check_engines(runs)
    check_consume(siltlog("consume", topic.name, "--decode", "--format", "json", *flags), topic.sent)


def main() -> None:
    name, seeds, address, own_url, other_url, *converter_command = sys.argv[2:]
    formats: dict[str, MakeWriters] = {
        "avro": random_avro.writers,
        "protobuf": random_protobuf.writers,
        "json": random_json_schema.writers,
    }
    if converter_command:
        converter = subprocess.Popen(converter_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        formats["connect"] = partial(random_connect.writers, converter)
    producer = Producer({"bootstrap.servers": address})
    for seed in range(*map(int, seeds.split(".."))):
        print("seed", seed, flush=True)
        is_other = seed % 3 == 2
        registry = SchemaRegistryClient({"url": other_url if is_other else own_url})
        # The versions of a random schema need not be compatible.
        registry.set_compatibility(level="NONE")
        topic = Topic(f"{name}-{seed}", producer, registry)
        check_seed(topic, Random(seed), formats[name], name != "connect", ["--registry", other_url] if is_other else [])


if __name__ == "__main__":
    main()
