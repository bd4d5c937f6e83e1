//! Writes the fields that a record's JSON leaves out.

use serde_json::Value;
use siltlog_registry::avro::{Field, Kind, NodeId};

use super::Writing;
use crate::encode::{EncodeError, Result, deeper, put_zigzag};

impl Writing<'_> {
    /// Writes the field's default, or else null if its type allows that.
    pub(super) fn missing(&mut self, field: &Field, depth: usize) -> Result<()> {
        let written = self.default(field.node, field.default.as_ref().unwrap_or(&Value::Null), depth);
        written.ok_or_else(|| match field.default {
            Some(_) => EncodeError::new("it is missing, and its default in the schema does not fit its type"),
            None => EncodeError::new("it is missing, and has no default"),
        })
    }

    /// Writes a field's default. A schema spells it as it is stored: without logical types, and with a character for
    /// each byte. It belongs to the first branch of a union that can hold it.
    fn default(&mut self, id: NodeId, default: &Value, depth: usize) -> Option<()> {
        self.spend(1).ok()?;
        let (schema, inner) = (self.schema, deeper(depth));
        let bytes = |text: &str| text.chars().map(|byte| u8::try_from(byte).ok()).collect::<Option<Vec<u8>>>();
        let float = || default.as_f64().or_else(|| default.as_str()?.parse().ok());
        match (&schema.node(id).kind, default) {
            (Kind::Null, Value::Null) => {}
            (Kind::Boolean, Value::Bool(value)) => self.out.push((*value).into()),
            (Kind::Int, _) => put_zigzag(i32::try_from(default.as_i64()?).ok()?.into(), self.out),
            (Kind::Long, _) => put_zigzag(default.as_i64()?, self.out),
            (Kind::Float, _) => self.out.extend((float()? as f32).to_le_bytes()),
            (Kind::Double, _) => self.out.extend(float()?.to_le_bytes()),
            (Kind::String, Value::String(text)) => self.bytes(text.as_bytes()),
            (Kind::Bytes, Value::String(text)) => self.bytes(&bytes(text)?),
            (Kind::Fixed { size, .. }, Value::String(text)) => {
                self.out.extend(bytes(text).filter(|b| b.len() == *size)?)
            }
            (Kind::Enum { symbols, .. }, Value::String(symbol)) => {
                put_zigzag(symbols.iter().position(|known| known == symbol)? as i64, self.out);
            }
            (Kind::Array(item), Value::Array(items)) => {
                let depth = inner.ok()?;
                self.block(items.iter().collect(), |this, value| this.default(*item, value, depth).ok_or(())).ok()?;
            }
            (Kind::Map(entry), Value::Object(entries)) => {
                let depth = inner.ok()?;
                let write = |this: &mut Self, (name, value): (&String, _)| {
                    this.bytes(name.as_bytes());
                    this.default(*entry, value, depth).ok_or(())
                };
                self.block(entries.iter().collect(), write).ok()?;
            }
            (Kind::Record { fields, .. }, Value::Object(members)) => {
                let depth = inner.ok()?;
                for field in fields {
                    self.default(field.node, members.get(&field.name).or(field.default.as_ref())?, depth)?;
                }
            }
            (Kind::Union(branches), _) => {
                let start = self.out.len();
                return branches.iter().zip(0..).find_map(|(branch, at)| {
                    self.out.truncate(start);
                    put_zigzag(at, self.out);
                    self.default(*branch, default, depth)
                });
            }
            _ => return None,
        }
        Some(())
    }
}
