//! Compiles a parsed Avro schema into a reader, and works out the types that it declares.

use std::collections::HashMap;

use serde_json::Value as JsonValue;
use siltlog_registry::avro::{self, Kind, NodeId, Schema};

use super::{AvroReader, Branch, Node, NodeKind, record_branches};
use crate::decode::change::AFTER;
use crate::decode::logical::{LogicalType, MICROS, MILLIS, Storage};
use crate::decode::numbering::Numbering;
use crate::decode::types::Shape;
use crate::decode::{Declaration, SchemaOrigin, Value, ValueType};

impl AvroReader {
    pub fn compile(origin: SchemaOrigin, schema: &Schema) -> Self {
        let nodes = Numbering::compile_from([schema.root()], |node, numbers| compile(schema, *node, numbers));
        let shape_of = |index: usize| match record_branches(&nodes).filter(|_| index == 0) {
            Some(branches) => Shape::AnyOf(branches.iter().map(|branch| branch.node).collect()),
            None => nodes[index].shape(),
        };
        let mut declaration = Declaration::new(Some(origin), &nodes[0].name, ValueType::of_node(0, &shape_of));
        let after = fields(schema, schema.root()).iter().find(|field| field.name == AFTER);
        for column in after.map_or(&[][..], |after| fields(schema, after.node)) {
            let default = column.default.as_ref().and_then(|default| scalar(non_null(schema, column.node), default));
            default.inspect(|default| declaration.add_column_default(&column.name, default));
        }
        Self { nodes, declaration: declaration.into() }
    }
}

impl Node {
    fn shape(&self) -> Shape<'_> {
        Shape::Leaf(match &self.kind {
            _ if let Some(logical) = self.logical => logical.value_type(),
            NodeKind::Null => ValueType::Null,
            NodeKind::Boolean => ValueType::Boolean,
            NodeKind::Int => ValueType::Int32,
            NodeKind::Long => ValueType::Int64,
            NodeKind::Float => ValueType::Float,
            NodeKind::Double => ValueType::Double,
            NodeKind::Bytes | NodeKind::Fixed(_) => ValueType::Bytes,
            NodeKind::String | NodeKind::Enum(_) => ValueType::String,
            NodeKind::BigDecimal => ValueType::UNBOUNDED_DECIMAL,
            NodeKind::Array(element) => return Shape::List(*element),
            NodeKind::Map(entry) => return Shape::Map(*entry),
            NodeKind::Record { fields, .. } => {
                return Shape::Struct(fields.iter().map(|(name, node)| (&name[..], *node)).collect());
            }
            NodeKind::Union(branches) if branches.iter().all(|branch| branch.label.is_none()) => {
                return Shape::AnyOf(branches.iter().map(|branch| branch.node).collect());
            }
            NodeKind::Union(branches) => {
                let labelled = branches.iter().filter_map(|branch| Some((branch.label.as_deref()?, branch.node)));
                return Shape::Struct(labelled.collect());
            }
        })
    }
}

fn compile(schema: &Schema, id: NodeId, numbers: &mut Numbering<NodeId>) -> Node {
    let node = schema.node(id);
    let kind = match &node.kind {
        Kind::Null => NodeKind::Null,
        Kind::Boolean => NodeKind::Boolean,
        Kind::Int => NodeKind::Int,
        Kind::Long => NodeKind::Long,
        Kind::Float => NodeKind::Float,
        Kind::Double => NodeKind::Double,
        Kind::Bytes if attribute(node, "logicalType") == Some("big-decimal") => NodeKind::BigDecimal,
        Kind::Bytes => NodeKind::Bytes,
        Kind::String => NodeKind::String,
        Kind::Fixed { size, .. } => NodeKind::Fixed(*size),
        Kind::Enum { symbols, .. } => NodeKind::Enum(symbols.clone()),
        Kind::Array(element) => NodeKind::Array(numbers.of(*element)),
        Kind::Map(entry) => NodeKind::Map(numbers.of(*entry)),
        Kind::Union(branches) => {
            let labelled = branches.iter().zip(branch_labels(schema, branches));
            NodeKind::Union(labelled.map(|(branch, label)| Branch { node: numbers.of(*branch), label }).collect())
        }
        Kind::Record { fields, .. } => NodeKind::Record {
            fields: fields.iter().map(|field| (field.name.clone(), numbers.of(field.node))).collect(),
            name_bytes: fields.iter().map(|field| field.name.len()).sum(),
        },
    };
    Node { kind, logical: logical_type(node), name: type_name(&node.kind).to_owned() }
}

/// Names each branch that is not null, unless there is only one. A namespace is left out where that is unambiguous.
pub(crate) fn branch_labels(schema: &Schema, branches: &[NodeId]) -> Vec<Option<String>> {
    let kinds = branches.iter().map(|branch| &schema.node(*branch).kind);
    let names = Vec::from_iter(kinds.map(|kind| (!matches!(kind, Kind::Null)).then(|| type_name(kind))));
    let simple = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    let mut uses = HashMap::<String, usize>::new();
    names.iter().flatten().for_each(|name| *uses.entry(simple(name)).or_default() += 1);
    let label = |name: &str| Some(simple(name)).filter(|simple| uses[simple] == 1).unwrap_or(name.to_owned());
    let has_several = names.iter().flatten().count() > 1;
    names.iter().map(|name| name.filter(|_| has_several).map(label)).collect()
}

fn type_name(kind: &Kind) -> &str {
    match kind {
        Kind::Null => "null",
        Kind::Boolean => "boolean",
        Kind::Int => "int",
        Kind::Long => "long",
        Kind::Float => "float",
        Kind::Double => "double",
        Kind::Bytes => "bytes",
        Kind::String => "string",
        Kind::Array(_) => "array",
        Kind::Map(_) => "map",
        Kind::Union(_) => "union",
        Kind::Fixed { name, .. } | Kind::Enum { name, .. } | Kind::Record { name, .. } => &name.full,
    }
}

/// Returns the node's logical type. As Avro specifies, one that is unknown or does not suit its type is ignored.
pub(crate) fn logical_type(node: &avro::Node) -> Option<LogicalType> {
    let number = |name: &str| node.attributes.get(name).and_then(JsonValue::as_u64).and_then(|n| i32::try_from(n).ok());
    Some(match (attribute(node, "logicalType").unwrap_or_default(), &node.kind) {
        ("date", Kind::Int) => LogicalType::Date,
        ("time-millis", Kind::Int) => LogicalType::Time { unit_nanos: MILLIS },
        ("time-micros", Kind::Long) => LogicalType::Time { unit_nanos: MICROS },
        ("timestamp-millis", Kind::Long) => LogicalType::Timestamp { unit_nanos: MILLIS },
        ("timestamp-micros", Kind::Long) => LogicalType::Timestamp { unit_nanos: MICROS },
        ("timestamp-nanos", Kind::Long) => LogicalType::Timestamp { unit_nanos: 1 },
        ("local-timestamp-millis", Kind::Long) => LogicalType::LocalTimestamp { unit_nanos: MILLIS },
        ("local-timestamp-micros", Kind::Long) => LogicalType::LocalTimestamp { unit_nanos: MICROS },
        ("local-timestamp-nanos", Kind::Long) => LogicalType::LocalTimestamp { unit_nanos: 1 },
        ("uuid", Kind::Fixed { size: 16, .. }) => LogicalType::Uuid,
        ("duration", Kind::Fixed { size: 12, .. }) => LogicalType::Duration,
        // Connect's converter makes up a precision for a decimal that has none, so its own parameters come first.
        _ if let Some(logical) = connect_type(node) => logical,
        ("decimal", Kind::Bytes | Kind::Fixed { .. }) => {
            let scale = if node.attributes.contains_key("scale") { number("scale")? } else { 0 };
            let precision = number("precision").filter(|precision| *precision >= scale.max(1))?;
            LogicalType::Decimal { precision: Some(precision as u32), scale }
        }
        _ => return None,
    })
}

fn connect_type(node: &avro::Node) -> Option<LogicalType> {
    let storage = match node.kind {
        Kind::Int | Kind::Long => Storage::Integer,
        Kind::String => Storage::String,
        Kind::Bytes | Kind::Fixed { .. } => Storage::Bytes,
        Kind::Record { .. } => Storage::Struct,
        _ => return None,
    };
    let name = attribute(node, "connect.name").unwrap_or(type_name(&node.kind));
    LogicalType::of_connect_json(name, storage, node.attributes.get("connect.parameters"))
}

fn attribute<'a>(node: &'a avro::Node, name: &str) -> Option<&'a str> {
    node.attributes.get(name)?.as_str()
}

/// The node itself, or for a union its first branch that is not null.
fn non_null(schema: &Schema, id: NodeId) -> &avro::Node {
    let node = schema.node(id);
    let Kind::Union(branches) = &node.kind else { return node };
    branches.iter().map(|branch| schema.node(*branch)).find(|branch| !matches!(branch.kind, Kind::Null)).unwrap_or(node)
}

fn fields(schema: &Schema, id: NodeId) -> &[avro::Field] {
    if let Kind::Record { fields, .. } = &non_null(schema, id).kind { fields } else { &[] }
}

/// Reads a field's default, if it is a scalar. Avro spells bytes there as a string with one character for each.
fn scalar<'a>(node: &avro::Node, default: &'a JsonValue) -> Option<Value<'a>> {
    let stored = match node.kind {
        Kind::Boolean => Value::Boolean(default.as_bool()?),
        Kind::Int | Kind::Long => Value::Integer(default.as_i64()?),
        Kind::Float => Value::Float(default.as_f64()? as f32),
        Kind::Double => Value::Double(default.as_f64()?),
        Kind::String | Kind::Enum { .. } => Value::String(default.as_str()?.into()),
        Kind::Bytes => Value::Bytes(default.as_str()?.chars().map(|byte| byte.try_into().ok()).collect::<Option<_>>()?),
        _ => return None,
    };
    match logical_type(node) {
        Some(logical) => logical.apply(stored).ok(),
        None => Some(stored),
    }
}
