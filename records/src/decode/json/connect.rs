//! Compiles the schema that Kafka Connect's `JsonConverter` puts beside each payload.

use serde_json::Value as JsonValue;

use super::{JsonReader, Node, NodeKind, add_default, value_type};
use crate::decode::Declaration;
use crate::decode::change::AFTER;
use crate::decode::logical::{LogicalType, Storage};
use crate::json::{Json, Kind};

/// Returns the schema and the payload, if `json` is an object of just those two.
pub(in crate::decode) fn split_envelope(json: Json<'_>) -> Option<(Json<'_>, Json<'_>)> {
    let mut members = json.children();
    let first = members.next().filter(|first| matches!(first.written_name(), b"schema" | b"payload"))?;
    let (second, None) = (members.next()?, members.next()) else { return None };
    match (first.written_name(), second.written_name()) {
        (b"schema", b"payload") => Some((first, second)),
        (b"payload", b"schema") => Some((second, first)),
        _ => None,
    }
    .filter(|(schema, payload)| matches!((schema.kind(), payload.kind()), (Kind::Object, _) | (Kind::Null, Kind::Null)))
}

impl JsonReader {
    /// Returns `None` if `text` is not a schema of Connect's.
    pub fn compile_connect(text: &[u8]) -> Option<Self> {
        let (schema, mut nodes): (JsonValue, _) = (serde_json::from_slice(text).ok()?, Vec::new());
        // Connect always says whether a value is optional. Without this check, a JSON Schema could be taken for one.
        schema.get("optional").or(schema.get("fields"))?;
        compile(&schema, &mut nodes)?;
        let name = schema["name"].as_str().or(schema["type"].as_str())?;
        let mut declaration = Declaration::new(None, name, value_type(&nodes));
        let after = fields(&schema).iter().find(|field| field["field"] == AFTER);
        for column in after.map_or(&[][..], fields) {
            if let (Some(name), Some(default)) = (column["field"].as_str(), column.get("default")) {
                let mut nodes = Vec::new();
                let index = compile(column, &mut nodes)?;
                add_default(&mut declaration, name, default, &nodes, index);
            }
        }
        Some(Self { nodes, declaration: declaration.into() })
    }
}

/// Adds the nodes of `schema`, and returns the index of its own. serde_json has limited how deep this recurses.
fn compile(schema: &JsonValue, nodes: &mut Vec<Node>) -> Option<usize> {
    let index = nodes.len();
    nodes.push(Node { kind: NodeKind::Boolean, logical: None });
    let (kind, storage) = match schema["type"].as_str()? {
        "boolean" => (NodeKind::Boolean, None),
        "int8" | "int16" | "int32" => (NodeKind::Int32, Some(Storage::Integer)),
        "int64" => (NodeKind::Int64, Some(Storage::Integer)),
        "float" | "float32" => (NodeKind::Float, None),
        "double" | "float64" => (NodeKind::Double, None),
        "string" => (NodeKind::String, Some(Storage::String)),
        "bytes" => (NodeKind::Bytes, Some(Storage::Bytes)),
        "array" => (NodeKind::List(compile(&schema["items"], nodes)?), None),
        "map" => {
            let (key, value) = (compile(&schema["keys"], nodes)?, compile(&schema["values"], nodes)?);
            (NodeKind::Map { key: Some(key), value }, None)
        }
        "struct" => {
            let field = |field: &JsonValue| Some((field["field"].as_str()?.to_owned(), compile(field, nodes)?));
            let fields: Vec<_> = schema["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?;
            let names = std::collections::HashSet::<_>::from_iter(fields.iter().map(|(name, _)| name));
            (names.len() == fields.len()).then_some(())?;
            (NodeKind::Struct(fields), Some(Storage::Struct))
        }
        _ => return None,
    };
    let named = schema["name"].as_str().zip(storage);
    let logical =
        named.and_then(|(name, storage)| LogicalType::of_connect_json(name, storage, schema.get("parameters")));
    nodes[index] = Node { kind, logical };
    Some(index)
}

fn fields(schema: &JsonValue) -> &[JsonValue] {
    schema["fields"].as_array().map_or(&[], Vec::as_slice)
}
