//! Prints the options of a Protobuf element, and the literals in them.

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, ReflectMessage, Value};
use prost_types::field_descriptor_proto::Type;

use super::element::{Element, is_identifier};
use super::names::Symbols;
use crate::{InvalidSchema, invalid};

/// Each option as `name = value`, in the order of their numbers. Those that `pool` does not define are left out.
pub(super) fn assignments(
    element: &Element,
    pool: &DescriptorPool,
    symbols: &Symbols,
    scope: &str,
) -> Result<Vec<String>, InvalidSchema> {
    let Some(options) = element.options() else { return Ok(Vec::new()) };
    let builtin = options.message().descriptor();
    let descriptor = pool.get_message_by_name(builtin.full_name()).unwrap_or(builtin);
    let options = DynamicMessage::decode(descriptor, &*options.message().encode_to_vec())
        .map_err(|error| InvalidSchema::new(format_args!("an option is not valid: {error}")))?;
    let mut assignments = Vec::new();
    for (field, value) in options.fields() {
        if field.name() == "uninterpreted_option" {
            invalid!("the descriptor has options that its compiler has not interpreted");
        }
        assignments.extend(literals(value, &field.kind()).iter().map(|value| format!("{} = {value}", field.name())));
    }
    for (extension, value) in options.extensions() {
        let name = format!(".{}", extension.full_name());
        let name = symbols.shorten(&name, scope);
        assignments.extend(literals(value, &extension.kind()).iter().map(|value| format!("({name}) = {value}")));
    }
    Ok(assignments)
}

/// One literal for each item of a list or a map, and otherwise just one.
fn literals(value: &Value, kind: &Kind) -> Vec<String> {
    let literal = match value {
        Value::List(items) => return items.iter().flat_map(|item| literals(item, kind)).collect(),
        Value::Map(entries) => {
            let Some(entry) = kind.as_message() else { return Vec::new() };
            let (key_kind, value_kind) = (entry.map_entry_key_field().kind(), entry.map_entry_value_field().kind());
            let entries = entries.iter().map(|(key, value)| {
                let (key, value) = (literals(&key.clone().into(), &key_kind), literals(value, &value_kind));
                format!("{{ key: {} value: {} }}", key.concat(), value.concat())
            });
            let mut entries: Vec<String> = entries.collect();
            entries.sort();
            return entries;
        }
        Value::Message(message) => aggregate(message),
        Value::Bool(value) => value.to_string(),
        Value::I32(value) => value.to_string(),
        Value::I64(value) => value.to_string(),
        Value::U32(value) => value.to_string(),
        Value::U64(value) => value.to_string(),
        // The parser takes `inf` only as a field's default.
        Value::F32(value) => format!("{value:?}").replace("inf", "1e999").to_lowercase(),
        Value::F64(value) => format!("{value:?}").replace("inf", "1e999").to_lowercase(),
        Value::String(text) => quoted(text.as_bytes()),
        Value::Bytes(bytes) => quoted(bytes),
        Value::EnumNumber(number) => {
            match kind.as_enum().and_then(|kind| kind.values().find(|v| v.number() == *number)) {
                Some(value) => value.name().to_owned(),
                None => number.to_string(),
            }
        }
    };
    vec![literal]
}

fn aggregate(message: &DynamicMessage) -> String {
    let fields = message.fields().map(|(field, value)| match field.kind() {
        Kind::Message(group) if field.is_group() => (group.name().to_owned(), field.kind(), value),
        kind => (field.name().to_owned(), kind, value),
    });
    let extensions =
        message.extensions().map(|(field, value)| (format!("[{}]", field.full_name()), field.kind(), value));
    let mut text = "{".to_owned();
    for (name, kind, value) in fields.chain(extensions) {
        match &literals(value, &kind)[..] {
            [literal] => text += &format!(" {name}: {literal}"),
            literals => text += &format!(" {name}: [{}]", literals.join(", ")),
        }
    }
    text + " }"
}

/// The literal for a field's default, which a descriptor holds as text.
pub(super) fn default_literal(default: &str, field_type: Option<Type>) -> Result<String, InvalidSchema> {
    let literal = match field_type {
        Some(Type::String) => Some(quoted(default.as_bytes())),
        // A descriptor has these escaped already.
        Some(Type::Bytes) => {
            let has_bare_quote = default.replace("\\\\", "").replace("\\\"", "").contains('"');
            (!has_bare_quote).then(|| format!("\"{default}\""))
        }
        Some(Type::Float) => default.parse::<f32>().ok().map(|number| format!("{number:?}").to_lowercase()),
        Some(Type::Double) => default.parse::<f64>().ok().map(|number| format!("{number:?}").to_lowercase()),
        _ => (is_identifier(default) || default.parse::<i128>().is_ok()).then(|| default.to_owned()),
    };
    literal.ok_or_else(|| InvalidSchema::new(format_args!("{default:?} is not a valid default")))
}

pub(super) fn quoted(bytes: &[u8]) -> String {
    let mut text = String::from('"');
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' => text.extend(['\\', c]),
                '\n' => text += "\\n",
                _ if c.is_ascii_control() => text += &format!("\\{:03o}", u32::from(c)),
                _ => text.push(c),
            }
        }
        text.extend(chunk.invalid().iter().map(|byte| format!("\\{byte:03o}")));
    }
    text + "\""
}
