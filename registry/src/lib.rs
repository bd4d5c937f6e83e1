//! Parses, prints and compares Avro, Protobuf and JSON schemas.
//! Invariant: nothing here opens a file or a URL, and no schema takes more stack or work than [`limits`] allows.

pub mod avro;
mod comparison;
pub mod json;
mod json_text;
pub mod limits;
pub mod protobuf;
#[cfg(test)]
mod testing;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use comparison::Incompatibility;
use limits::{MAX_DEPENDENCIES, MAX_DEPENDENCY_BYTES, MAX_SCHEMA_BYTES};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SchemaType {
    Avro,
    Protobuf,
    Json,
}

impl fmt::Display for SchemaType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avro => "Avro",
            Self::Protobuf => "Protobuf",
            Self::Json => "JSON Schema",
        })
    }
}

/// A schema that another refers to, under the name that the reference gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub name: String,
    pub text: String,
}

/// Why a text is not a schema that can be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSchema(String);

impl InvalidSchema {
    fn new(reason: impl fmt::Display) -> Self {
        Self(abbreviate(&reason.to_string(), 1000))
    }

    /// Says where the fault is.
    fn within(self, place: impl fmt::Display) -> Self {
        Self(format!("{}: {}", abbreviate(&place.to_string(), 200), self.0))
    }

    fn in_reference(self, name: &str) -> Self {
        self.within(format_args!("in the reference {name:?}"))
    }
}

/// Returns an [`InvalidSchema`] with a formatted reason.
macro_rules! invalid {
    ($($reason:tt)*) => { return Err($crate::InvalidSchema::new(format_args!($($reason)*))) };
}
use invalid;

/// Cuts text from a schema to a length, and replaces what a terminal would act on.
fn abbreviate(text: &str, max_chars: usize) -> String {
    let text = text.replace(char::is_control, "\u{fffd}");
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

#[derive(Clone, Debug)]
pub enum ParsedSchema {
    Avro(Arc<avro::Schema>),
    Protobuf(Arc<protobuf::Schema>),
    Json(Arc<json::Schema>),
}

impl ParsedSchema {
    /// `dependencies` are all references, transitively, each before whatever refers to it. A Protobuf schema is text or
    /// a descriptor in base64. A name may be given twice only with the same text.
    pub fn parse(kind: SchemaType, text: &str, dependencies: &[Dependency]) -> Result<Self, InvalidSchema> {
        check_size(text)?;
        if text.trim().is_empty() {
            invalid!("the schema is empty");
        }
        if dependencies.len() > MAX_DEPENDENCIES {
            invalid!("the schema depends on {} others, and the limit is {MAX_DEPENDENCIES}", dependencies.len());
        }
        if dependencies.iter().map(|dependency| dependency.text.len()).sum::<usize>() > MAX_DEPENDENCY_BYTES {
            invalid!("the schemas that this one depends on have more than {MAX_DEPENDENCY_BYTES} bytes together");
        }
        let dependencies = &one_for_each_name(dependencies)?;
        Ok(match kind {
            SchemaType::Avro => Self::Avro(Arc::new(avro::Schema::parse(text, dependencies)?)),
            SchemaType::Protobuf => Self::Protobuf(Arc::new(protobuf::Schema::parse(text, dependencies)?)),
            SchemaType::Json => Self::Json(Arc::new(json::Schema::parse(text, dependencies)?)),
        })
    }

    pub fn kind(&self) -> SchemaType {
        match self {
            Self::Avro(_) => SchemaType::Avro,
            Self::Protobuf(_) => SchemaType::Protobuf,
            Self::Json(_) => SchemaType::Json,
        }
    }

    /// The text to store and return. It parses to a schema with the same canonical text, and is equal for both forms of
    /// a Protobuf schema.
    pub fn canonical_text(&self) -> String {
        match self {
            Self::Avro(schema) => schema.canonical_text(),
            Self::Protobuf(schema) => schema.canonical_text(),
            Self::Json(schema) => schema.canonical_text(),
        }
    }

    /// The canonical text, with everything sorted whose order has no meaning.
    pub fn normalized_text(&self) -> String {
        match self {
            Self::Avro(schema) => schema.normalized_text(),
            Self::Protobuf(schema) => schema.normalized_text(),
            Self::Json(schema) => schema.normalized_text(),
        }
    }

    /// A Protobuf schema as a `FileDescriptorProto` in base64.
    pub fn serialized(&self) -> Option<String> {
        match self {
            Self::Protobuf(schema) => Some(schema.serialized()),
            Self::Avro(_) | Self::Json(_) => None,
        }
    }

    /// Why a reader with this schema could not read data that was written with `writer`.
    pub fn incompatibilities(&self, writer: &Self) -> Vec<Incompatibility> {
        match (self, writer) {
            (Self::Avro(reader), Self::Avro(writer)) => avro::incompatibilities(reader, writer),
            (Self::Protobuf(reader), Self::Protobuf(writer)) => protobuf::incompatibilities(reader, writer),
            (Self::Json(reader), Self::Json(writer)) => json::incompatibilities(reader, writer),
            _ => vec![Incompatibility {
                path: String::new(),
                reason: format!("the reader's schema is {}, and the writer's is {}", self.kind(), writer.kind()),
            }],
        }
    }
}

/// Leaves out repetitions. A name with two texts is refused, because either choice would misread some of the data.
fn one_for_each_name(dependencies: &[Dependency]) -> Result<Vec<Dependency>, InvalidSchema> {
    let (mut texts, mut distinct) = (BTreeMap::new(), Vec::new());
    for dependency @ Dependency { name, text } in dependencies {
        match texts.insert(name, text) {
            None => distinct.push(dependency.clone()),
            Some(earlier) if earlier == text => {}
            Some(_) => invalid!("the reference {name:?} leads to two different schemas"),
        }
    }
    Ok(distinct)
}

/// This is also asked of a canonical text, which must parse again after it has been stored.
fn check_size(text: &str) -> Result<(), InvalidSchema> {
    if text.len() > MAX_SCHEMA_BYTES {
        invalid!("the schema takes {} bytes, and the limit is {MAX_SCHEMA_BYTES}", text.len());
    }
    Ok(())
}
