//! Writes JSON in Protobuf's binary encoding. Fields may have their own names, or those of Protobuf's JSON.

use std::collections::{BTreeMap, HashMap};

use prost_reflect::{Cardinality, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, Syntax};
use siltlog_registry::protobuf::Schema;

use super::scalar::{self, float, integer};
use super::{EncodeError, Result, deeper, items, logical, members, put_varint, put_zigzag, unknown_field, within};
use crate::decode::logical::LogicalType;
use crate::decode::protobuf::compile::connect_type;
use crate::json::{self, Json};

pub(super) struct ProtobufWriter {
    message: MessageDescriptor,
    /// The encoded path to the message among those of its file, with which each value begins.
    indexes: Vec<u8>,
    /// The logical types that Kafka Connect has given to fields, by the field's full name.
    logical_types: HashMap<String, LogicalType>,
}

/// Protobuf's wire types.
const VARINT: u32 = 0;
const FIXED_64: u32 = 1;
const DELIMITED: u32 = 2;
const START_GROUP: u32 = 3;
const END_GROUP: u32 = 4;
const FIXED_32: u32 = 5;

impl ProtobufWriter {
    pub fn new(schema: &Schema, name: Option<&str>) -> Result<Self> {
        let file = schema.file();
        let own = file.parent_pool().all_messages().filter(|message| message.parent_file() == file);
        let own = Vec::from_iter(own.filter(|message| !message.is_map_entry()));
        let short_name = |message: &'_ MessageDescriptor| {
            message.full_name()[file.package_name().len()..].trim_start_matches('.').to_owned()
        };
        let is_named = |message: &&MessageDescriptor| {
            name.is_none_or(|name| name == message.full_name() || name == short_name(message))
        };
        let Some(message) = own.iter().find(is_named).cloned() else {
            return Err(EncodeError::new(match name {
                Some(name) if !own.is_empty() => {
                    let names = Vec::from_iter(own.iter().take(20).map(short_name)).join(", ");
                    format!("the schema has no message {name:?}; it has {names}")
                }
                _ => "the schema has no message".to_owned(),
            }));
        };
        // A descriptor's path alternates between the number of a field and a position in it.
        let (positions, mut indexes) = (Vec::from_iter(message.path().iter().copied().skip(1).step_by(2)), Vec::new());
        let positions = if positions == [0] { Vec::new() } else { positions };
        [positions.len() as i32].iter().chain(&positions).for_each(|number| put_zigzag((*number).into(), &mut indexes));
        let fields = file.parent_pool().all_messages().flat_map(|message| Vec::from_iter(message.fields()));
        let logical_types =
            fields.filter_map(|field| Some((field.full_name().to_owned(), connect_type(&field)?))).collect();
        Ok(Self { message, indexes, logical_types })
    }

    pub fn write(&self, json: Json<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.indexes);
        self.message(&self.message, json, 0, out)
    }

    pub fn fields(&self, message: &MessageDescriptor, json: Json<'_>, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let (mut given, mut cases) = (BTreeMap::new(), HashMap::new());
        for (name, value) in members(json)? {
            let field = message.get_field_by_name(&name).or_else(|| message.get_field_by_json_name(&name));
            let field = field.ok_or_else(|| unknown_field(&name))?;
            if value.kind() == json::Kind::Null {
                continue;
            }
            if let Some(oneof) = field.containing_oneof()
                && let Some(other) = cases.insert(oneof.name().to_owned(), name.clone())
                && other != field.name()
                && other != field.json_name()
            {
                let reason = format!("{other} is set too, and they are both in the oneof {}", oneof.name());
                return Err(within(name)(EncodeError::new(reason)));
            }
            if given.insert(field.number(), (field, value)).is_some() {
                return Err(within(name)(EncodeError::new("it is given twice")));
            }
        }
        let mut required = message.fields().filter(|field| field.cardinality() == Cardinality::Required);
        if let Some(field) = required.find(|field| !given.contains_key(&field.number())) {
            return Err(within(field.name())(EncodeError::new("it is missing, and is required")));
        }
        given
            .values()
            .try_for_each(|(field, value)| self.field(field, *value, depth, out).map_err(within(field.name())))
    }

    pub fn field(&self, field: &FieldDescriptor, json: Json<'_>, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let (start, depth) = (out.len(), deeper(depth)?);
        if let (true, Kind::Message(entry)) = (field.is_map(), field.kind()) {
            members(json)?;
            let (key_field, value_field) = (entry.map_entry_key_field(), entry.map_entry_value_field());
            let mut keys = std::collections::HashSet::new();
            for value in json.children() {
                let (name, start) = (value.name().unwrap_or_default(), out.len());
                let written = map_key(&key_field.kind(), &name, out).and_then(|wire_type| {
                    insert_tag(key_field.number(), wire_type, start, out);
                    // "1" and "1.0" are different names and the same key.
                    if !keys.insert(out[start..].to_vec()) {
                        return Err(EncodeError::new("it is given twice"));
                    }
                    self.tagged(&value_field, value, deeper(depth)?, out)
                });
                written.map_err(within(name))?;
                insert_tag(field.number(), DELIMITED, start, out);
            }
        } else if field.is_packed() {
            items(json)?
                .try_for_each(|(at, item)| self.payload(field, item, depth, out).map(drop).map_err(within(at)))?;
            if out.len() > start {
                insert_tag(field.number(), DELIMITED, start, out);
            }
        } else if field.is_list() {
            items(json)?
                .try_for_each(|(at, item)| self.tagged(field, item, deeper(depth)?, out).map_err(within(at)))?;
        } else {
            let wire_type = self.payload(field, json, depth, out)?;
            let is_zero = out[start..].iter().all(|byte| *byte == 0) && (wire_type != DELIMITED || out.len() == start);
            if is_zero && !field.supports_presence() {
                out.truncate(start);
            } else {
                insert_tag(field.number(), wire_type, start, out);
            }
        }
        Ok(())
    }

    fn tagged(&self, field: &FieldDescriptor, json: Json<'_>, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        let wire_type = self.payload(field, json, depth, out)?;
        insert_tag(field.number(), wire_type, start, out);
        Ok(())
    }

    /// Writes one value without its tag or length, and returns its wire type.
    fn payload(&self, field: &FieldDescriptor, json: Json<'_>, depth: usize, out: &mut Vec<u8>) -> Result<u32> {
        match field.kind() {
            Kind::Message(message) => {
                self.message(&message, json, depth, out)?;
                return Ok(if field.is_group() { START_GROUP } else { DELIMITED });
            }
            Kind::String => out.extend_from_slice(scalar::string(json)?.as_bytes()),
            Kind::Bytes => out.extend(scalar::bytes(json)?),
            Kind::Bool => {
                out.push(scalar::boolean(json)?.into());
                return Ok(VARINT);
            }
            kind => {
                let (text, logical) = (scalar::number_text(json), self.logical_types.get(field.full_name()).copied());
                let count = logical::time_count(logical, json).filter(|_| text.parse::<i64>().is_err()).transpose()?;
                return number(&kind, &count.map_or(text, |count| count.to_string().into()), out);
            }
        }
        Ok(DELIMITED)
    }
}

fn map_key(kind: &Kind, name: &str, out: &mut Vec<u8>) -> Result<u32> {
    match (kind, name.parse::<bool>()) {
        (Kind::String, _) => out.extend_from_slice(name.as_bytes()),
        (Kind::Bool, Ok(key)) => out.push(key.into()),
        (Kind::Bool, Err(_)) => return Err(EncodeError::new("the key must be true or false")),
        _ => return number(kind, name, out),
    }
    Ok(if *kind == Kind::String { DELIMITED } else { VARINT })
}

/// Writes a number or an enum's value, and returns its wire type.
fn number(kind: &Kind, text: &str, out: &mut Vec<u8>) -> Result<u32> {
    let start = out.len();
    match kind {
        Kind::Int32 => put_varint(integer::<i32>(text, "an int32")? as u64, out),
        Kind::Int64 => put_varint(integer::<i64>(text, "an int64")? as u64, out),
        Kind::Uint32 => put_varint(integer::<u32>(text, "a uint32")?.into(), out),
        Kind::Uint64 => put_varint(integer(text, "a uint64")?, out),
        Kind::Sint32 => put_zigzag(integer::<i32>(text, "an sint32")?.into(), out),
        Kind::Sint64 => put_zigzag(integer(text, "an sint64")?, out),
        Kind::Enum(kind) => put_varint(enum_number(kind, text)? as u64, out),
        _ => {
            match kind {
                Kind::Fixed32 => out.extend(integer::<u32>(text, "a fixed32")?.to_le_bytes()),
                Kind::Fixed64 => out.extend(integer::<u64>(text, "a fixed64")?.to_le_bytes()),
                Kind::Sfixed32 => out.extend(integer::<i32>(text, "an sfixed32")?.to_le_bytes()),
                Kind::Sfixed64 => out.extend(integer::<i64>(text, "an sfixed64")?.to_le_bytes()),
                Kind::Float => out.extend(float::<f32>(text, "float")?.to_le_bytes()),
                _ => out.extend(float::<f64>(text, "double")?.to_le_bytes()),
            }
            return Ok(if out.len() - start == size_of::<u32>() { FIXED_32 } else { FIXED_64 });
        }
    }
    Ok(VARINT)
}

/// A proto3 enum may also hold a number that has no symbol.
fn enum_number(kind: &EnumDescriptor, text: &str) -> Result<i32> {
    let is_known = |number: &i32| kind.parent_file().syntax() == Syntax::Proto3 || kind.get_value(*number).is_some();
    let number =
        kind.get_value_by_name(text).map(|value| value.number()).or_else(|| text.parse().ok().filter(is_known));
    let shown = || super::shortened(text.as_bytes());
    number.ok_or_else(|| EncodeError::new(format_args!("{} is not a symbol of {}", shown(), kind.full_name())))
}

/// Makes a field of the bytes from `start` on.
fn insert_tag(number: u32, wire_type: u32, start: usize, out: &mut Vec<u8>) {
    let end = out.len();
    put_varint((number << 3 | wire_type).into(), out);
    if wire_type == DELIMITED {
        put_varint((end - start) as u64, out);
    }
    out[start..].rotate_left(end - start);
    if wire_type == START_GROUP {
        put_varint((number << 3 | END_GROUP).into(), out);
    }
}
