//! Writes JSON in Avro's binary encoding.

mod default;
mod union;

use std::sync::Arc;

use serde_json::Value;
use siltlog_registry::avro::{Field, Kind, NodeId, Schema};

use super::scalar::{self, Decimal};
use super::{
    EncodeError, MAX_ENCODED_BYTES, Result, deeper, expected, items, logical, members, put_zigzag, unknown_field,
    within,
};
use crate::decode::avro::compile::{branch_labels, logical_type};
use crate::decode::logical::LogicalType;
use crate::json::{self, Json};

pub(super) struct AvroWriter {
    schema: Arc<Schema>,
    /// What the decoder makes of each node, by the node's index.
    meanings: Vec<Meaning>,
}

#[derive(Clone, Default)]
struct Meaning {
    logical: Option<LogicalType>,
    /// The name of each of a union's branches in the JSON form, if it has several that are not null.
    labels: Vec<Option<String>>,
}

/// The writing of one value.
struct Writing<'a> {
    schema: &'a Schema,
    meanings: &'a [Meaning],
    out: &'a mut Vec<u8>,
    steps: usize,
}

/// Bare values in nested unions are tried in every combination, so the work has a limit.
const MAX_STEPS: usize = 10_000_000;
const TOO_MUCH: &str = "it takes too much work or space to encode; name the branches of its unions";

impl AvroWriter {
    pub fn new(schema: Arc<Schema>) -> Self {
        let meaning = |id| Meaning {
            logical: logical_type(schema.node(id)),
            labels: if let Kind::Union(branches) = &schema.node(id).kind {
                branch_labels(&schema, branches)
            } else {
                vec![]
            },
        };
        Self { meanings: schema.node_ids().map(meaning).collect(), schema }
    }

    pub fn write(&self, json: Json<'_>, out: &mut Vec<u8>) -> Result<()> {
        // A registry's serializers write a value whose whole schema is `bytes` as it is, without Avro's length.
        let (root, logical) = (self.schema.node(self.schema.root()), self.meanings[self.schema.root().index()].logical);
        if root.kind == Kind::Bytes && root.attributes.get("logicalType").is_none_or(|name| name != "big-decimal") {
            return logical::stored_bytes(logical, 0, json).map(|bytes| out.extend(bytes));
        }
        let mut writing = Writing { schema: &self.schema, meanings: &self.meanings, out, steps: 0 };
        let written = writing.value(self.schema.root(), json, 0);
        // A branch that failed only for lack of steps may have made another seem to be the only one that fits.
        writing.spend(0).and(written)
    }
}

impl Writing<'_> {
    fn value(&mut self, id: NodeId, json: Json<'_>, depth: usize) -> Result<()> {
        self.spend(1)?;
        match &self.schema.node(id).kind {
            Kind::Union(branches) => self.union(id, branches, json, depth),
            Kind::Record { fields, .. } => match self.meanings[id.index()].logical {
                Some(LogicalType::VariableScaleDecimal) if json.kind() != json::Kind::Object => {
                    logical::write_struct(&logical::decimal_struct(json, false)?, |json| {
                        self.record(fields, json, depth)
                    })
                }
                _ => self.record(fields, json, deeper(depth)?),
            },
            Kind::Array(item) => self.block(items(json)?.collect(), |this, (at, json)| {
                this.value(*item, json, deeper(depth)?).map_err(within(at))
            }),
            Kind::Map(entry) => {
                members(json)?;
                self.block(json.children().collect(), |this, json| {
                    let name = json.name().unwrap_or_default();
                    this.bytes(name.as_bytes());
                    this.value(*entry, json, deeper(depth)?).map_err(within(name))
                })
            }
            _ => self.scalar(id, json),
        }
    }

    fn scalar(&mut self, id: NodeId, json: Json<'_>) -> Result<()> {
        let (node, logical) = (self.schema.node(id), self.meanings[id.index()].logical);
        let logical_name = node.attributes.get("logicalType").and_then(Value::as_str);
        let number = || match scalar::number_text(json) {
            text if json.kind() == json::Kind::Number || scalar::is_non_finite(&text) => Ok(text),
            _ => Err(expected("a number", json)),
        };
        let integer = || match logical::time_count(logical, json) {
            Some(count) => count.map(|count| count.to_string().into()),
            None => number(),
        };
        self.spend(json.text().len() / 64)?;
        match &node.kind {
            Kind::Null if json.kind() == json::Kind::Null => {}
            Kind::Boolean => self.out.push(scalar::boolean(json)?.into()),
            Kind::Int => put_zigzag(scalar::integer::<i32>(&integer()?, "an int")?.into(), self.out),
            Kind::Long => put_zigzag(scalar::integer(&integer()?, "a long")?, self.out),
            Kind::Float => self.out.extend(scalar::float::<f32>(&number()?, "float")?.to_le_bytes()),
            Kind::Double => self.out.extend(scalar::float::<f64>(&number()?, "double")?.to_le_bytes()),
            Kind::String => {
                // Deserializers parse such a string, and fail if they cannot.
                (logical_name == Some("uuid")).then(|| logical::uuid(json)).transpose()?;
                self.bytes(scalar::string(json)?.as_bytes());
            }
            Kind::Bytes if logical_name == Some("big-decimal") => {
                let (Decimal { unscaled, scale }, mut inner) = (Decimal::read(json)?, Vec::new());
                let digits = unscaled.to_signed_bytes_be();
                put_zigzag(digits.len() as i64, &mut inner);
                inner.extend(digits);
                put_zigzag(scale.into(), &mut inner);
                self.bytes(&inner);
            }
            Kind::Bytes => self.bytes(&logical::stored_bytes(logical, 0, json)?),
            Kind::Fixed { size, .. } => match logical::stored_bytes(logical, MAX_ENCODED_BYTES.min(*size), json)? {
                bytes if bytes.len() == *size => self.out.extend(bytes),
                _ => return Err(expected(format_args!("a value of {size} bytes"), json)),
            },
            Kind::Enum { name, symbols, .. } => {
                let symbol = scalar::string(json).ok();
                let index = symbols.iter().position(|known| Some(known.as_str()) == symbol.as_deref());
                put_zigzag(
                    index.ok_or_else(|| expected(format_args!("a symbol of {}", name.full), json))? as i64,
                    self.out,
                );
            }
            kind => return Err(expected(kind.word(), json)),
        }
        Ok(())
    }

    fn record(&mut self, fields: &[Field], json: Json<'_>, depth: usize) -> Result<()> {
        let mut members = members(json)?;
        self.spend(fields.len() + members.len())?;
        let values = Vec::from_iter(fields.iter().map(|field| members.remove(field.name.as_str())));
        // A misspelt name is reported as itself, and not as the field that it leaves missing.
        if let Some(name) = members.keys().next() {
            return Err(unknown_field(name));
        }
        fields.iter().zip(values).try_for_each(|(field, value)| {
            let written = match value {
                Some(json) => self.value(field.node, json, depth),
                None => self.missing(field, depth),
            };
            written.map_err(within(&field.name))
        })
    }

    /// Writes the items of an array or a map as one block.
    fn block<T, E>(&mut self, items: Vec<T>, mut write: impl FnMut(&mut Self, T) -> Result<(), E>) -> Result<(), E> {
        self.steps += items.len() / 16;
        if !items.is_empty() {
            put_zigzag(items.len() as i64, self.out);
        }
        items.into_iter().try_for_each(|item| write(self, item))?;
        self.out.push(0);
        Ok(())
    }

    fn bytes(&mut self, bytes: &[u8]) {
        put_zigzag(bytes.len() as i64, self.out);
        self.out.extend_from_slice(bytes);
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += if self.out.len() > MAX_ENCODED_BYTES { MAX_STEPS + 1 } else { steps };
        if self.steps > MAX_STEPS { Err(EncodeError::new(TOO_MUCH)) } else { Ok(()) }
    }
}
