//! Avro schemas, as Java's Avro 1.12 reads and compares them.

mod compatibility;
mod parse;
mod print;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

pub(crate) use compatibility::incompatibilities;

use crate::{Dependency, InvalidSchema, check_size, json_text};

/// A schema and the named types of its dependencies. Types refer to each other by [`NodeId`], and may do so in circles.
#[derive(Debug)]
pub struct Schema {
    nodes: Vec<Node>,
    root: NodeId,
    canonical: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(usize);

impl NodeId {
    /// A number below [`Schema::node_count`], for tables that have an entry for each node.
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub kind: Kind,
    /// The properties that `kind` does not hold, such as `logicalType`, `scale` and `connect.name`. None is checked,
    /// because a reader must ignore a logical type that is not valid.
    pub attributes: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed { name: Name, size: usize },
    Enum { name: Name, symbols: Vec<String>, default: Option<String> },
    Array(NodeId),
    Map(NodeId),
    Union(Vec<NodeId>),
    Record { name: Name, fields: Vec<Field> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub full: String,
    /// These are full names too.
    pub aliases: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub node: NodeId,
    /// This may not fit the field's type. Registries accept such defaults, so schemas in use have them.
    pub default: Option<Value>,
    pub aliases: Vec<String>,
}

impl Schema {
    pub(crate) fn parse(text: &str, dependencies: &[Dependency]) -> Result<Self, InvalidSchema> {
        let mut parser = parse::Parser::default();
        let mut seen = std::collections::HashSet::new();
        // One schema may be referred to under several names, and must not define its types twice.
        for Dependency { name, text } in dependencies.iter().filter(|dependency| seen.insert(&dependency.text)) {
            json_text::parse(text)
                .and_then(|json| parser.parse(&json, ""))
                .map_err(|error| error.in_reference(name))?;
        }
        let json = json_text::parse(text)?;
        let root = parser.parse(&json, "")?;
        let nodes = parser.finish()?;
        let schema = Self { canonical: print::canonical(&json, &nodes), nodes, root };
        check_size(&schema.canonical_text())?;
        Ok(schema)
    }

    pub fn root(&self) -> NodeId {
        self.root
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len()).map(NodeId)
    }

    pub(crate) fn canonical_text(&self) -> String {
        self.canonical.to_string()
    }

    pub(crate) fn normalized_text(&self) -> String {
        print::normalized(&self.canonical, &self.nodes).to_string()
    }
}

impl Kind {
    fn primitive(word: &str) -> Option<Self> {
        [Self::Null, Self::Boolean, Self::Int, Self::Long, Self::Float, Self::Double, Self::Bytes, Self::String]
            .into_iter()
            .find(|kind| kind.word() == word)
    }

    /// The type's word in a schema, such as `int` or `record`.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::Long => "long",
            Self::Float => "float",
            Self::Double => "double",
            Self::Bytes => "bytes",
            Self::String => "string",
            Self::Fixed { .. } => "fixed",
            Self::Enum { .. } => "enum",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Union(_) => "union",
            Self::Record { .. } => "record",
        }
    }

    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Fixed { name, .. } | Self::Enum { name, .. } | Self::Record { name, .. } => Some(name),
            _ => None,
        }
    }
}

impl Name {
    pub fn simple(&self) -> &str {
        split_name(&self.full).1
    }
}

/// Splits a full name into its namespace, which may be empty, and its simple name.
fn split_name(full: &str) -> (&str, &str) {
    full.rsplit_once('.').unwrap_or(("", full))
}

/// The full name that `name` stands for in `namespace`.
fn qualify(name: &str, namespace: &str) -> String {
    match name.rsplit_once('.').unwrap_or((namespace, name)) {
        ("", simple) => simple.to_owned(),
        (namespace, simple) => format!("{namespace}.{simple}"),
    }
}

/// The full name of the type that `definition` defines inside the namespace `enclosing`.
fn defined_name(definition: &Map<String, Value>, enclosing: &str) -> Option<String> {
    let namespace = definition.get("namespace").and_then(Value::as_str).unwrap_or(enclosing);
    Some(qualify(definition.get("name")?.as_str()?, namespace))
}

/// The properties that Avro itself defines for a type.
fn reserved_properties(word: &str) -> &'static [&'static str] {
    match word {
        "record" | "error" => &["type", "name", "namespace", "doc", "fields", "aliases"],
        "enum" => &["type", "name", "namespace", "doc", "symbols", "default", "aliases"],
        "fixed" => &["type", "name", "namespace", "doc", "size", "aliases"],
        "array" => &["type", "items"],
        "map" => &["type", "values"],
        _ => &["type"],
    }
}
