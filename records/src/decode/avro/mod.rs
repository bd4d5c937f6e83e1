//! Decodes Avro's binary encoding, always with the schema that the value was written with.

pub(crate) mod compile;

use std::sync::Arc;

use super::input::{self, Input};
use super::logical::{self, LogicalType};
use super::value::ValueBudget;
use super::{Declaration, DecodeError, TypedValue, Value};

/// An Avro schema in a form that is quick to read values with. Its root is its first node.
pub(super) struct AvroReader {
    nodes: Vec<Node>,
    declaration: Arc<Declaration>,
}

struct Node {
    kind: NodeKind,
    logical: Option<LogicalType>,
    /// The full name of a named type, or else the word for the type.
    name: String,
}

/// A type, whose parts are given as the indexes of other nodes.
enum NodeKind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    /// Bytes that hold a decimal's own bytes and then its scale.
    BigDecimal,
    Fixed(usize),
    Enum(Vec<String>),
    Array(usize),
    Map(usize),
    Union(Vec<Branch>),
    Record {
        fields: Vec<(String, usize)>,
        name_bytes: usize,
    },
}

struct Branch {
    node: usize,
    /// The name under which the branch's value goes. It is `None` for null, and where null is the only other branch.
    label: Option<String>,
}

/// The reading of one value.
struct Reading<'a> {
    nodes: &'a [Node],
    input: Input<'a>,
    budget: ValueBudget,
}

impl AvroReader {
    pub fn read<'a>(&'a self, payload: &'a [u8], budget: ValueBudget) -> Result<TypedValue<'a>, DecodeError> {
        // A registry's serializers write a value whose whole schema is `bytes` as it is, without Avro's length.
        if let Node { kind: NodeKind::Bytes, logical, .. } = &self.nodes[0] {
            let stored = Value::Bytes(payload.into());
            let value = if let Some(logical) = logical { logical.apply(stored)? } else { stored };
            let (declaration, name) = (&self.declaration, &self.declaration.name);
            return Ok(TypedValue { declaration, name, label: None, value, stable_bytes: None });
        }
        let mut reading = Reading { nodes: &self.nodes, input: Input(payload), budget };
        let (mut root, mut name, mut label) = (0, &self.declaration.name, None);
        if let Some(branches) = record_branches(&self.nodes) {
            let branch = reading.choose(branches)?;
            (root, name, label) = (branch.node, &self.nodes[branch.node].name, branch.label.as_deref());
        }
        let value = reading.value(root, 0)?;
        reading.input.finish()?;
        Ok(TypedValue { declaration: &self.declaration, name, label, value, stable_bytes: None })
    }
}

/// The branches of a schema that is a union of records, which is how one subject allows several types of record.
fn record_branches(nodes: &[Node]) -> Option<&[Branch]> {
    let NodeKind::Union(branches) = &nodes[0].kind else { return None };
    let is_record = |branch: &Branch| matches!(nodes[branch.node].kind, NodeKind::Null | NodeKind::Record { .. });
    branches.iter().all(is_record).then_some(branches)
}

impl<'a> Reading<'a> {
    /// Reads a value. The most common types are read inline, and the others by [`Self::compound`].
    #[inline(always)]
    fn value(&mut self, node: usize, depth: usize) -> Result<Value<'a>, DecodeError> {
        let mut node = &self.nodes[node];
        if let NodeKind::Union(branches) = &node.kind {
            let branch = self.choose(branches)?;
            node = &self.nodes[branch.node];
            if let Some(label) = &branch.label {
                self.budget.spend(1, label.len(), depth)?;
                return Ok(Value::Struct(vec![(label.into(), self.compound(node, depth + 1)?)]));
            }
        }
        match node.kind {
            _ if node.logical.is_some() => self.compound(node, depth),
            NodeKind::Null => Ok(Value::Null),
            NodeKind::Int => Ok(Value::Integer(self.input.zigzag_32()?.into())),
            NodeKind::Long => Ok(Value::Integer(self.input.zigzag()?)),
            NodeKind::String => Ok(Value::String(input::text(self.bytes()?)?.into())),
            _ => self.compound(node, depth),
        }
    }

    /// Reads a value of any type but a union, and applies its logical type.
    fn compound(&mut self, node: &'a Node, depth: usize) -> Result<Value<'a>, DecodeError> {
        let stored = match &node.kind {
            NodeKind::Null => Value::Null,
            NodeKind::Boolean => Value::Boolean(input::boolean(self.input.array::<1>()?[0].into())?),
            NodeKind::Int => Value::Integer(self.input.zigzag_32()?.into()),
            NodeKind::Long => Value::Integer(self.input.zigzag()?),
            NodeKind::Float => Value::Float(f32::from_le_bytes(self.input.array()?)),
            NodeKind::Double => Value::Double(f64::from_le_bytes(self.input.array()?)),
            NodeKind::Bytes => Value::Bytes(self.bytes()?.into()),
            NodeKind::String => Value::String(input::text(self.bytes()?)?.into()),
            NodeKind::BigDecimal => big_decimal(Input(self.bytes()?))?,
            NodeKind::Fixed(size_bytes) => Value::Bytes(self.input.take(*size_bytes)?.into()),
            NodeKind::Enum(symbols) => {
                let symbol = self.choose(symbols)?;
                self.budget.spend(0, symbol.len(), depth)?;
                Value::String(symbol.into())
            }
            NodeKind::Array(element) => Value::List(self.blocks(depth, |this| this.value(*element, depth + 1))?),
            NodeKind::Map(entry) => Value::map(
                self.blocks(depth, |this| Ok((input::text(this.bytes()?)?.into(), this.value(*entry, depth + 1)?)))?,
            ),
            NodeKind::Record { fields, name_bytes } => {
                self.budget.spend(fields.len(), *name_bytes, depth)?;
                let mut members = Vec::with_capacity(fields.len());
                for (name, field) in fields {
                    members.push((name.into(), self.value(*field, depth + 1)?));
                }
                Value::Struct(members)
            }
            NodeKind::Union(_) => unreachable!("Avro allows no union directly within a union"),
        };
        match node.logical {
            Some(logical) => logical.apply(stored),
            None => Ok(stored),
        }
    }

    /// Reads the index of a union's branch or of an enum's symbol.
    #[inline]
    fn choose<T>(&mut self, choices: &'a [T]) -> Result<&'a T, DecodeError> {
        let chosen = usize::try_from(self.input.zigzag()?).ok().and_then(|index| choices.get(index));
        chosen.ok_or(DecodeError::Malformed("a union or an enum has no such index"))
    }

    #[inline]
    fn bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = self.input.zigzag()?;
        self.input.take(length)
    }

    /// Reads the items of an array or a map. They come in blocks, and a negative count is followed by a block's size.
    fn blocks<T>(
        &mut self,
        depth: usize,
        item: impl Fn(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Vec<T>, DecodeError> {
        let mut items = Vec::new();
        loop {
            let count = self.input.zigzag()?;
            if count == 0 {
                return Ok(items);
            }
            let size_bytes = if count < 0 { Some(self.input.zigzag()?) } else { None };
            let (count, bytes_before) = (count.unsigned_abs() as usize, self.input.0.len());
            self.budget.spend(count, 0, depth)?;
            for _ in 0..count {
                items.push(item(self)?);
            }
            if size_bytes.is_some_and(|size_bytes| size_bytes != (bytes_before - self.input.0.len()) as i64) {
                return Err(DecodeError::Malformed("a block is not of the size that it states"));
            }
        }
    }
}

fn big_decimal(mut input: Input<'_>) -> Result<Value<'static>, DecodeError> {
    let length = input.zigzag()?;
    let (bytes, scale) = (input.take(length)?, input.zigzag_32()?);
    input.finish()?;
    logical::decimal(bytes, scale)
}
