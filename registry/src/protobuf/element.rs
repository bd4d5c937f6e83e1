//! A part of a file's descriptor, read by reflection because the generated types would drop custom options.

use prost::Message;
use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use prost_types::FileDescriptorProto;

use crate::{InvalidSchema, invalid};

#[derive(Clone)]
pub(super) struct Element(DynamicMessage);

impl Element {
    pub fn decode_file(bytes: &[u8]) -> Result<Self, InvalidSchema> {
        match DynamicMessage::decode(FileDescriptorProto::default().descriptor(), bytes) {
            Ok(file) => Ok(Self(file)),
            Err(error) => invalid!("the schema is neither Protobuf text nor a descriptor in base64: {error}"),
        }
    }

    pub fn text(&self, field: &str) -> Option<String> {
        self.get(field, |value| value.as_str().map(str::to_owned))
    }

    /// An integer, or the number of an enum's value.
    pub fn number(&self, field: &str) -> Option<i32> {
        self.get(field, |value| value.as_i32().or(value.as_enum_number()))
    }

    pub fn is_set(&self, field: &str) -> bool {
        self.get(field, Value::as_bool).unwrap_or(false)
    }

    pub fn options(&self) -> Option<Self> {
        self.get("options", |value| value.as_message().cloned().map(Self))
    }

    pub fn children(&self, field: &str) -> Vec<Self> {
        self.list(field, |value| value.as_message().cloned().map(Self))
    }

    pub fn list<T>(&self, field: &str, convert: impl Fn(&Value) -> Option<T>) -> Vec<T> {
        self.get(field, |value| Some(value.as_list()?.iter().filter_map(&convert).collect())).unwrap_or_default()
    }

    pub fn name(&self) -> Result<String, InvalidSchema> {
        let name = self.text("name").unwrap_or_default();
        if !is_identifier(&name) {
            invalid!("{name:?} is not a valid name");
        }
        Ok(name)
    }

    /// A package, or a reference to a type. It is empty if it is not set.
    pub fn dotted_name(&self, field: &str) -> Result<String, InvalidSchema> {
        let name = self.text(field).unwrap_or_default();
        if !name.is_empty() && !name.strip_prefix('.').unwrap_or(&name).split('.').all(is_identifier) {
            invalid!("{name:?} is not a valid name");
        }
        Ok(name)
    }

    pub fn message(&self) -> &DynamicMessage {
        &self.0
    }

    pub fn encoded_len(&self) -> usize {
        self.0.encoded_len()
    }

    fn get<T>(&self, field: &str, convert: impl FnOnce(&Value) -> Option<T>) -> Option<T> {
        if self.0.has_field_by_name(field) { convert(&*self.0.get_field_by_name(field)?) } else { None }
    }
}

/// Names in a descriptor are checked before they are printed, or they could add declarations to the text.
pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
