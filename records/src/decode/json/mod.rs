//! Decodes JSON that has a schema: the one that Kafka Connect embeds in it, or a JSON Schema from a registry.

mod connect;
mod schema;

use std::borrow::Cow;
use std::sync::Arc;

use base64_simd::STANDARD;

pub(super) use self::connect::split_envelope;
use super::logical::LogicalType;
use super::types::Shape;
use super::{Declaration, DecodeError, Member, TypedValue, Value, ValueType};
use crate::json::{Json, Kind, Parser};

/// A schema for JSON in a form that is quick to read values with. Its root is its first node.
pub(super) struct JsonReader {
    nodes: Vec<Node>,
    declaration: Arc<Declaration>,
}

struct Node {
    kind: NodeKind,
    logical: Option<LogicalType>,
}

/// A type, whose parts are given as the indexes of other nodes.
enum NodeKind {
    /// A value that is taken as it is written, and is declared to have this type.
    Verbatim(ValueType),
    Boolean,
    Int32,
    Int64,
    Float,
    Double,
    String,
    /// A string of base64.
    Bytes,
    List(usize),
    /// An object, or an array of pairs if the keys are not strings.
    Map {
        key: Option<usize>,
        value: usize,
    },
    Struct(Vec<(String, usize)>),
    /// A value of any of these nodes. If there are several, it is taken as it is written.
    AnyOf(Vec<usize>),
}

/// The reading of one value.
struct Reading<'a> {
    nodes: &'a [Node],
    /// What does not fit the schema is taken as it is written, and is not an error.
    is_open: bool,
}

const MISFIT: DecodeError = DecodeError::Malformed("its payload does not fit its schema");
const REPEATED_NAME: DecodeError = DecodeError::Malformed("an object repeats a name");
pub(super) const NOT_JSON: DecodeError = DecodeError::Malformed("it is not JSON");
/// The most references and single alternatives that are followed in a row. They may form a circle.
const MAX_INDIRECTIONS: usize = 32;

impl JsonReader {
    pub fn read<'a>(&'a self, json: Json<'a>) -> Result<TypedValue<'a>, DecodeError> {
        let value = Reading { nodes: &self.nodes, is_open: self.declaration.is_open }.value(0, json)?;
        Ok(TypedValue {
            declaration: &self.declaration,
            name: &self.declaration.name,
            label: None,
            value,
            stable_bytes: None,
        })
    }
}

fn value_type(nodes: &[Node]) -> ValueType {
    ValueType::of_node(0, &|index| nodes[index].shape())
}

/// Yields a node, and then each reference or single alternative that it leads to.
fn indirections(nodes: &[Node], index: usize) -> impl Iterator<Item = usize> {
    let next = |index: &usize| match &nodes[*index].kind {
        NodeKind::AnyOf(branches) if let [only] = branches[..] => Some(only),
        _ => None,
    };
    std::iter::successors(Some(index), next).take(MAX_INDIRECTIONS)
}

/// Notes a column's default, which is written as a value of the node at `index` would be.
fn add_default(declaration: &mut Declaration, column: &str, default: &serde_json::Value, nodes: &[Node], index: usize) {
    let (text, mut parser) = (default.to_string(), Parser::default());
    let default =
        parser.parse(text.as_bytes()).and_then(|json| Reading { nodes, is_open: false }.value(index, json).ok());
    default.inspect(|default| declaration.add_column_default(column, default));
}

impl Node {
    fn shape(&self) -> Shape<'_> {
        Shape::Leaf(match &self.kind {
            _ if let Some(logical) = self.logical => logical.value_type(),
            NodeKind::Verbatim(declared) => declared.clone(),
            NodeKind::Boolean => ValueType::Boolean,
            NodeKind::Int32 => ValueType::Int32,
            NodeKind::Int64 => ValueType::Int64,
            NodeKind::Float => ValueType::Float,
            NodeKind::Double => ValueType::Double,
            NodeKind::String => ValueType::String,
            NodeKind::Bytes => ValueType::Bytes,
            NodeKind::List(element) => return Shape::List(*element),
            NodeKind::Map { value, .. } => return Shape::Map(*value),
            NodeKind::Struct(fields) => {
                return Shape::Struct(fields.iter().map(|(name, node)| (&name[..], *node)).collect());
            }
            NodeKind::AnyOf(branches) => return Shape::AnyOf(branches.clone()),
        })
    }
}

impl<'a> Reading<'a> {
    fn value(&self, index: usize, json: Json<'a>) -> Result<Value<'a>, DecodeError> {
        let node = &self.nodes[indirections(self.nodes, index).last().unwrap_or(index)];
        let stored = match (&node.kind, json.kind()) {
            (NodeKind::Verbatim(_) | NodeKind::AnyOf(_), _) | (_, Kind::Null) => return verbatim(json),
            (NodeKind::List(element), Kind::Array) => {
                Some(Value::List(json.children().map(|child| self.value(*element, child)).collect::<Result<_, _>>()?))
            }
            (NodeKind::Map { key, value }, Kind::Object | Kind::Array) => self.map(*key, *value, json)?,
            (NodeKind::Struct(fields), Kind::Object) => Some(self.fields(fields, json)?),
            // With `decimal.format=NUMERIC`, a decimal is a number and not bytes.
            (NodeKind::Bytes, Kind::Number) if node.logical.is_some() => decimal(json),
            (kind, _) => scalar(kind, json),
        };
        match (stored, node.logical) {
            (Some(stored), Some(logical)) => logical.apply(stored),
            (Some(stored), None) => Ok(stored),
            (None, _) if self.is_open => verbatim(json),
            (None, _) => Err(MISFIT),
        }
    }

    fn fields(&self, fields: &'a [(String, usize)], object: Json<'a>) -> Result<Value<'a>, DecodeError> {
        let (mut members, mut is_in_order) = (Vec::with_capacity(fields.len()), true);
        for (at, child) in object.children().enumerate() {
            let name = child.name().ok_or(NOT_JSON)?;
            let expected = fields.get(at).filter(|(expected, _)| *expected == name);
            is_in_order &= expected.is_some();
            let value = match expected.or_else(|| fields.iter().find(|(found, _)| *found == name)) {
                Some((_, node)) => self.value(*node, child)?,
                None if self.is_open => verbatim(child)?,
                None => return Err(MISFIT),
            };
            members.push((name, value));
        }
        if is_in_order { Ok(Value::Struct(members)) } else { without_repeats(members).map(Value::Struct) }
    }

    fn map(&self, key: Option<usize>, value: usize, json: Json<'a>) -> Result<Option<Value<'a>>, DecodeError> {
        let mut entries = Vec::new();
        for child in json.children() {
            entries.push(match key {
                _ if json.kind() == Kind::Object => (child.name().ok_or(NOT_JSON)?, self.value(value, child)?),
                Some(key) if let [first, second] = Vec::from_iter(child.children().take(3))[..] => {
                    (self.value(key, first)?.into_name(), self.value(value, second)?)
                }
                _ => return Ok(None),
            });
        }
        without_repeats(entries).map(|entries| Some(Value::map(entries)))
    }
}

fn scalar<'a>(kind: &NodeKind, json: Json<'a>) -> Option<Value<'a>> {
    // Java writes NaN and the infinities as strings.
    let number = || match json.text() {
        [b'"', word @ .., _] if matches!(word, b"NaN" | b"Infinity" | b"-Infinity") => str::from_utf8(word).ok(),
        text => str::from_utf8(text).ok(),
    };
    Some(match kind {
        NodeKind::Boolean if json.kind() == Kind::Boolean => Value::Boolean(json.text() == b"true"),
        NodeKind::Int32 => Value::Integer(i32::try_from(json.integer()?).ok()?.into()),
        NodeKind::Int64 => Value::Integer(json.integer()?),
        NodeKind::Float => Value::Float(number()?.parse().ok()?),
        NodeKind::Double => Value::Double(number()?.parse().ok()?),
        NodeKind::String => Value::String(text(json)?),
        NodeKind::Bytes => Value::Bytes(STANDARD.decode_to_vec(json.string()?).ok()?.into()),
        _ => return None,
    })
}

/// Reads a number with the digits that it was written with.
fn decimal(json: Json<'_>) -> Option<Value<'_>> {
    let text = str::from_utf8(json.text()).ok().filter(|_| !json.is_non_finite())?;
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let scale = (fraction.len() as i32).checked_sub(exponent.parse().ok()?)?;
    let exact = [whole, fraction].concat().parse().map(|unscaled| Value::Decimal { unscaled, scale });
    Some(exact.unwrap_or(Value::Json(json.text().into())))
}

/// Takes JSON as it is written, with no schema to give it a meaning.
pub(super) fn verbatim(json: Json<'_>) -> Result<Value<'_>, DecodeError> {
    Ok(match json.kind() {
        Kind::Null => Value::Null,
        Kind::Boolean => Value::Boolean(json.text() == b"true"),
        Kind::Number if json.is_non_finite() => scalar(&NodeKind::Double, json).ok_or(NOT_JSON)?,
        Kind::Number => json.integer().map_or(Value::Json(json.text().into()), Value::Integer),
        Kind::String => Value::String(text(json).ok_or(NOT_JSON)?),
        Kind::Array => Value::List(json.children().map(verbatim).collect::<Result<_, _>>()?),
        Kind::Object => {
            let members = json.children().map(|child| Ok((child.name().ok_or(NOT_JSON)?, verbatim(child)?)));
            Value::Map(without_repeats(members.collect::<Result<_, _>>()?)?)
        }
    })
}

fn text(json: Json<'_>) -> Option<Cow<'_, str>> {
    match json.string()? {
        Cow::Borrowed(bytes) => str::from_utf8(bytes).ok().map(Cow::Borrowed),
        Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
    }
}

/// Readers disagree about which of two members with one name counts, so such an object is not decoded.
fn without_repeats(members: Vec<Member<'_>>) -> Result<Vec<Member<'_>>, DecodeError> {
    let mut names = Vec::from_iter(members.iter().map(|(name, _)| name));
    names.sort_unstable();
    if names.windows(2).any(|pair| pair[0] == pair[1]) { Err(REPEATED_NAME) } else { Ok(members) }
}
