//! Works out the types that a JSON Schema declares. Keywords that only constrain a value are ignored.

use serde_json::Value as JsonValue;
use siltlog_registry::json::{DocumentId, Schema};

use super::{JsonReader, Node, NodeKind, add_default, indirections, value_type};
use crate::decode::change::AFTER;
use crate::decode::logical::{LogicalType, Storage};
use crate::decode::numbering::Numbering;
use crate::decode::{Declaration, SchemaOrigin, ValueType};

/// A subschema, and which of its keywords are meant. Two are equal only if they are at the same place.
#[derive(Clone, Copy)]
struct Subschema<'a> {
    document: DocumentId,
    keywords: &'a JsonValue,
    /// Only this one of the types in `type` is meant, and not the keywords that combine schemas.
    only_type: Option<&'a str>,
}

impl JsonReader {
    pub fn compile_schema<'a>(origin: SchemaOrigin, schema: &'a Schema) -> Self {
        let root = Subschema { document: DocumentId::ROOT, keywords: schema.root(), only_type: None };
        let compile = |subschema: &Subschema<'a>, numbers: &mut Numbering<Subschema<'a>>| match subschema.only_type {
            Some(word) => (subschema.compile_type(word, numbers), None),
            None => (subschema.compile_alternatives(schema, numbers), subschema.keywords.get("default")),
        };
        let (nodes, defaults): (Vec<_>, Vec<_>) = Numbering::compile_from([root], compile).into_iter().unzip();
        let name = ["title", "$id", "type"].into_iter().find_map(|keyword| schema.root()[keyword].as_str());
        let mut declaration = Declaration::new(Some(origin), name.unwrap_or("json"), value_type(&nodes));
        let after = fields(&nodes, 0).iter().find(|(name, _)| name == AFTER);
        for (name, column) in after.map_or(&[][..], |(_, after)| fields(&nodes, *after)) {
            let default = indirections(&nodes, *column).find_map(|node| defaults[node]);
            default.inspect(|default| add_default(&mut declaration, name, default, &nodes, *column));
        }
        Self { nodes, declaration: Declaration { is_open: true, ..declaration }.into() }
    }
}

fn fields(nodes: &[Node], index: usize) -> &[(String, usize)] {
    match &nodes[indirections(nodes, index).last().unwrap_or(index)].kind {
        NodeKind::Struct(fields) => fields,
        _ => &[],
    }
}

impl<'a> Subschema<'a> {
    /// Gathers everything that says what the value may be: its types, a reference, and the branches of combinators.
    fn compile_alternatives(self, schema: &'a Schema, numbers: &mut Numbering<Self>) -> Node {
        let list = |keyword: &str| self.keywords[keyword].as_array().into_iter().flatten();
        let implied = self.keywords.get("properties").map(|_| "object");
        let words = list("type").chain([&self.keywords["type"]]).filter_map(JsonValue::as_str);
        let words = words.chain(implied.filter(|_| self.keywords.get("type").is_none()));
        let types = words.filter(|word| *word != "null").map(|word| Self { only_type: Some(word), ..self });
        let target = self.keywords["$ref"].as_str().and_then(|reference| schema.resolve(self.document, reference));
        let target = target.map(|(document, keywords)| Self { document, keywords, only_type: None });
        let branches = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(list).filter(|branch| branch["type"] != "null");
        let all = types.chain(target).chain(branches.map(|branch| self.child(branch)));
        let alternatives = Vec::from_iter(all.map(|alternative| numbers.of(alternative)));
        let kind = if alternatives.is_empty() { undeclared() } else { NodeKind::AnyOf(alternatives) };
        Node { kind, logical: None }
    }

    /// Connect's converter says more about a type in `connect.type`, and names a logical type in `title`.
    fn compile_type(self, word: &str, numbers: &mut Numbering<Self>) -> Node {
        let text = |keyword: &str| self.keywords[keyword].as_str().unwrap_or_default();
        let mut child = |keywords: &'a JsonValue| numbers.of(self.child(keywords));
        let (kind, storage) = match (word, text("connect.type"), text("format")) {
            ("boolean", ..) => (NodeKind::Boolean, None),
            ("number" | "string", "bytes", _) => (NodeKind::Bytes, Some(Storage::Bytes)),
            ("integer", "int8" | "int16" | "int32", _) => (NodeKind::Int32, Some(Storage::Integer)),
            ("integer", ..) => (NodeKind::Int64, Some(Storage::Integer)),
            ("number", "float32", _) => (NodeKind::Float, None),
            ("number", "float64", _) => (NodeKind::Double, None),
            ("number", ..) => (NodeKind::Verbatim(ValueType::Double), None),
            ("string", _, "date") => (NodeKind::Verbatim(ValueType::Date), None),
            ("string", _, "date-time") => (NodeKind::Verbatim(ValueType::TimestampNanos), None),
            ("string", ..) => (NodeKind::String, Some(Storage::String)),
            ("array", ..) if self.keywords["items"].is_object() && self.keywords.get("prefixItems").is_none() => {
                (NodeKind::List(child(&self.keywords["items"])), None)
            }
            ("object", ..)
                if let Some(properties) = self.keywords["properties"].as_object().filter(|all| !all.is_empty()) =>
            {
                let fields = properties.iter().map(|(name, property)| (name.clone(), child(property)));
                (NodeKind::Struct(fields.collect()), Some(Storage::Struct))
            }
            ("object", ..)
                if self.keywords["additionalProperties"].as_object().is_some_and(|entry| !entry.is_empty()) =>
            {
                (NodeKind::Map { key: None, value: child(&self.keywords["additionalProperties"]) }, None)
            }
            _ => (undeclared(), None),
        };
        let parameters = self.keywords.get("connect.parameters");
        Node {
            kind,
            logical: storage.and_then(|storage| LogicalType::of_connect_json(text("title"), storage, parameters)),
        }
    }

    fn child(self, keywords: &'a JsonValue) -> Self {
        Self { document: self.document, keywords, only_type: None }
    }

    fn identity(&self) -> (*const JsonValue, Option<&str>) {
        (self.keywords, self.only_type)
    }
}

impl PartialEq for Subschema<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Subschema<'_> {}

impl std::hash::Hash for Subschema<'_> {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}

fn undeclared() -> NodeKind {
    NodeKind::Verbatim(ValueType::Undeclared)
}
