use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;
use prost_reflect::DescriptorPool;
use prost_types::{DescriptorProto, FileDescriptorProto};

use crate::ParsedSchema;
use crate::SchemaType::Protobuf;
use crate::limits::{MAX_IMPORT_DEPTH, MAX_PROTOBUF_NESTING};

const PROTO3: &str = r#"syntax = "proto3";
package shop.v1;

import "confluent/meta.proto";
import public "google/protobuf/timestamp.proto";

option java_package = "a\"b\né";

message Order {
  option deprecated = true;
  reserved 9 to 11, 100 to max;
  reserved "old";

  map<string, Line> lines = 1;

  message Line {
    repeated sint32 counts = 1 [packed = false];
  }

  map<int32, Kind> kinds_by_day = 7;
  oneof payer {
    string name = 2 [json_name = "who"];
    Kind kind = 3;
  }
  optional bytes note = 4 [(confluent.field_meta) = { doc: "d" params: [{ key: "a" value: "1" }, { key: "b" value: "2" }] }];
  google.protobuf.Timestamp at = 5;
}

enum Kind {
  option allow_alias = true;
  reserved -5 to -2;
  A = 0;
  B = 0 [deprecated = true];
}

service Shop {
  rpc Place(stream Order) returns (Order.Line);
  rpc Watch(Order) returns (stream Order) {
    option idempotency_level = NO_SIDE_EFFECTS;
  }
}
"#;

const PROTO2: &str = r#"syntax = "proto2";

import "google/protobuf/descriptor.proto";

extend google.protobuf.FieldOptions {
  repeated double weights = 5000;
}

message M {
  extensions 100 to 199;

  required float f = 1 [default = -inf, (weights) = 1.5, (weights) = -2.0];
  optional bytes b = 2 [default = "\001\"\\"];
  repeated group Item = 3 {
    optional .M M = 1;
    optional int64 n = 2 [default = -7];
  }

  extend M {
    optional string label = 100 [default = "x"];
  }
}
"#;

fn proto3(body: &str) -> String {
    format!("syntax = \"proto3\"; {body}")
}

fn message(fields: &str) -> String {
    proto3(&format!("message M {{ {fields} }} message N {{}} enum E {{ Z = 0; }}"))
}

#[test]
fn text_and_descriptor_keep_everything_but_comments() {
    for text in [PROTO3, PROTO2] {
        let untidy = text.replace("\n\n", " /* a /* b */ // \"{\n").replace(" = ", "=");
        assert_eq!(Protobuf.accept(&untidy).canonical_text(), text);
    }
}

#[test]
fn nested_messages_keep_their_positions_among_the_entries_of_maps() {
    let spelled_out = "message AEntry { option map_entry = true; string key = 1; int32 value = 2; }";
    for (fields, names) in [
        ("map<string, int32> a = 2; message X {} map<string, int32> b = 1;".to_owned(), ["AEntry", "X", "BEntry"]),
        (format!("{spelled_out} map<bool, X> b = 1; message X {{}} repeated AEntry a = 2;"), ["AEntry", "BEntry", "X"]),
    ] {
        let schema = Protobuf.accept(&message(&fields));
        for text in [schema.canonical_text(), schema.normalized_text()] {
            let ParsedSchema::Protobuf(again) = Protobuf.accept(&text) else { unreachable!() };
            let message = again.file().messages().next().unwrap();
            assert_eq!(Vec::from_iter(message.descriptor_proto().nested_type.iter().map(|m| m.name())), names);
            assert!(message.fields().all(|field| field.is_map()));
        }
    }
}

#[test]
fn normalizing_sorts_fields() {
    let normalized = |fields| Protobuf.accept(&message(fields)).normalized_text();
    assert_eq!(
        normalized("map<bool, N> b = 2; map<bool, E> a = 1;"),
        normalized("map<bool, E> a = 1; map<bool, .N> b = 2;")
    );
}

#[test]
fn every_built_in_file_can_be_imported_or_registered() {
    let google = DescriptorPool::global();
    let names = super::imports::builtin_files().map(|(name, _)| name.to_owned());
    let imports: String = names
        .chain(google.files().map(|file| file.name().to_owned()))
        .map(|name| format!("import {name:?};"))
        .collect();
    Protobuf
        .accept(&proto3(&format!("{imports} message M {{ google.type.Money m = 1; confluent.type.Decimal d = 2; }}")));
    for file in google.files() {
        let own_copy = Protobuf.accept(&BASE64_STANDARD.encode(file.encode_to_vec())).canonical_text();
        Protobuf.parse_with(PROTO3, &[(file.name(), &own_copy)]).unwrap();
    }
}

#[test]
fn an_import_is_a_reference_or_built_in_and_never_a_file() {
    let text = proto3("import \"google/type/date.proto\"; message M { google.type.Own own = 1; }");
    Protobuf.refuse(&text, "google.type.Own");
    let own = proto3("package google.type; message Own {}");
    Protobuf.parse_with(&text, &[("google/type/date.proto", &own)]).unwrap();
    let on_disk = "src/lib.rs";
    assert!(std::path::Path::new(on_disk).exists());
    Protobuf.refuse(&proto3(&format!("import {on_disk:?};")), "is not one of the schema's references");
    Protobuf.refuse(&proto3("import \"../a.proto\";"), "an import must be a relative path");
    let circular = proto3("import \"a\";");
    assert!(Protobuf.parse_with(&circular, &[("a", &circular)]).unwrap_err().to_string().contains("imports itself"));
}

#[test]
fn an_invalid_schema_is_refused_with_a_reason() {
    let descriptor = |file: FileDescriptorProto| BASE64_STANDARD.encode(file.encode_to_vec());
    Protobuf.refuse("// New.\nedition = \"2023\";", "editions are not supported");
    Protobuf
        .refuse(&descriptor(FileDescriptorProto { syntax: Some("editions".into()), ..Default::default() }), "editions");
    let message_type = vec![DescriptorProto { name: Some("A {} message B".into()), ..Default::default() }];
    Protobuf.refuse(&descriptor(FileDescriptorProto { message_type, ..Default::default() }), "not a valid name");
    Protobuf.refuse("nonsense", "neither Protobuf text nor a descriptor");
    Protobuf.refuse(&message("\n\nint32 a 1;"), "line 3:");
    Protobuf.refuse(&message("int32 a = 1; int32 b = 1;"), "'1'");
    Protobuf.refuse(&message("reserved \"a\"; int32 a = 1;"), "is reserved");
    Protobuf.refuse(&message("option map_entry = true;"), "a map's entry");
    let own_options = "package google.protobuf; message FileOptions { optional int32 java_package = 1; }";
    Protobuf.refuse(&format!("{own_options} option java_package = 1;"), "own options");
}

#[test]
fn nesting_is_accepted_up_to_the_limits() {
    let nested = |levels| proto3(&format!("{}{}", "message M {".repeat(levels), "}".repeat(levels)));
    Protobuf.refuse(&nested(MAX_PROTOBUF_NESTING + 1), "levels deep");
    Protobuf.refuse(&nested(32), "recursion limit");
    let deepest = nested(31);
    assert_eq!(Protobuf.compare(&deepest, &deepest), "");
    let mut message = DescriptorProto { name: Some("M".into()), ..Default::default() };
    for _ in 0..97 {
        message = DescriptorProto { name: Some("M".into()), nested_type: vec![message], ..Default::default() };
    }
    let descriptor = FileDescriptorProto { message_type: vec![message], ..Default::default() };
    Protobuf.refuse(&BASE64_STANDARD.encode(descriptor.encode_to_vec()), "levels deep");
    let option = |value: String| {
        let extension = "extend google.protobuf.FileOptions { optional M m = 5000; }";
        format!(
            "import \"google/protobuf/descriptor.proto\"; message M {{ optional M m = 1; }} {extension} option (m){value};"
        )
    };
    Protobuf.accept(&option(format!("{} = {{}}", ".m".repeat(MAX_PROTOBUF_NESTING - 1))));
    Protobuf.refuse(&option(format!("{} = {{}}", ".(m)".repeat(5000))), "parts");
    Protobuf.refuse(&option(format!(" = {{ {} }}", "m <".repeat(5000))), "levels deep");

    let chain = |length: usize, import: &dyn Fn(usize) -> String| {
        let last = Protobuf.accept(&deepest).serialized().unwrap();
        let text = |at| if at == length { last.clone() } else { proto3(&import(at)) };
        let files = Vec::from_iter((1..=length).map(|at| (at.to_string(), text(at))));
        Protobuf.parse_with(&text(0), &Vec::from_iter(files.iter().map(|(name, text)| (&**name, &**text)))).map(drop)
    };
    let next = |at| format!("import \"{}\";", at + 1);
    chain(MAX_IMPORT_DEPTH, &next).unwrap();
    assert!(chain(MAX_IMPORT_DEPTH + 1, &next).unwrap_err().to_string().contains("files deep"));
    let all_later = |at| (at + 1..=50).map(|later| format!("import public \"{later}\";")).collect();
    assert!(chain(50, &all_later).unwrap_err().to_string().contains("routes"));
}

#[test]
fn thousands_of_messages_are_compared() {
    let file = |kind: &str| {
        let link = |at| format!("message M{at} {{ M{0} a = 1; map<string, M{0}> b = 2; }}", at + 1);
        proto3(&format!("{} message M2000 {{ {kind} last = 1; }}", String::from_iter((0..2000).map(link))))
    };
    let [reader, writer] = ["float", "double"].map(|kind| Protobuf.parse_with(&file(kind), &[]).unwrap());
    assert_eq!(Vec::from_iter(reader.incompatibilities(&writer).iter().map(|found| &found.path)), ["M2000.last"]);
}

#[test]
fn changes_that_keep_data_readable_are_compatible_both_ways() {
    for (one, other) in [
        ("int32 a = 1;", "int32 renamed = 1; N added = 2;"),
        ("int32 a = 1; string b = 2; fixed32 c = 3;", "E a = 1; bytes b = 2; sfixed32 c = 3;"),
        ("string a = 1; N b = 2; int32 c = 3;", "repeated string a = 1; repeated N b = 2; optional int64 c = 3;"),
        ("map<string, int32> a = 1; M next = 2;", "map<string, int64> renamed = 1; M next = 2;"),
        ("int32 a = 1;", "oneof o { int32 a = 1; int32 b = 2; }"),
        ("oneof o { int32 a = 1; int32 b = 2; }", "oneof renamed { int32 a = 1; int32 b = 2; } enum F { Y = 0; }"),
    ] {
        assert_eq!(Protobuf.compare(&message(one), &message(other)), "");
        assert_eq!(Protobuf.compare(&message(other), &message(one)), "");
    }
}

#[test]
fn changes_that_lose_data_name_the_field() {
    for (reader, writer, reason) in [
        ("string a = 1;", "int32 a = 1;", "M.a: field 1 is string for the reader, and int32 for the writer"),
        ("M a = 1;", "N a = 1;", "M.a: field 1 is M for the reader, and N for the writer"),
        ("map<bool, N> a = 1;", "map<bool, E> a = 1;", "M.a.value: field 2 is N for the reader, and E for the writer"),
        ("int32 a = 1;", "repeated int32 a = 1;", "M.a: field 1 is a number that is repeated only for the writer"),
        ("", "message Inner {}", "M.Inner: the reader lacks this message"),
        ("oneof o { N a = 1; }", "oneof o { N a = 1; N b = 2; }", "M.b: the reader's oneof o lacks field 2"),
        (
            "oneof o { N a = 1; N b = 2; }",
            "N a = 1; N b = 2;",
            "M.o: the reader has a and b in this oneof, and the writer can set both",
        ),
        (
            "oneof o { N a = 1; N b = 2; }",
            "oneof o { N a = 1; } N b = 2;",
            "M.o: the reader has a and b in this oneof, and the writer can set both",
        ),
    ] {
        assert_eq!(Protobuf.compare(&message(reader), &message(writer)), reason);
    }
    let (required, empty) = ("message M { required int32 a = 1; }", "message M {}");
    assert_eq!(Protobuf.compare(required, empty), "M.a: the reader requires field 1, and the writer does not");
    assert_eq!(Protobuf.compare(empty, required), "M.a: the reader lacks field 1, which is required");
    assert_eq!(
        Protobuf.compare("package a;", "package b;"),
        "the reader's package is \"a\", and the writer's is \"b\""
    );
}

#[test]
fn imported_messages_are_compared_where_they_are_used() {
    let text = proto3("import \"n\"; message M { N n = 1; }");
    let with = |kind| Protobuf.parse_with(&text, &[("n", &proto3(&format!("message N {{ {kind} x = 1; }}")))]).unwrap();
    assert_eq!(with("float").incompatibilities(&with("double"))[0].path, "M.n.x");
}
