//! Parses and combines pins, which are the types that a user's `--schema` file gives to fields.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::number::MAX_PRECISION;
use super::schema::{
    ColumnType, Field, MAX_COLUMNS, MAX_DEPTH, MAX_NAME_BYTES, PLAIN_TYPES, can_name_a_column, count_columns,
};

/// A JSON document that is shaped like the records, with a type in place of each value: `{"total": "decimal(12,2)",
/// "tags": ["string"]}`.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>", into = "Map<String, Value>")]
pub struct Pins {
    document: Map<String, Value>,
    /// The pinned fields, without those that the document leaves to inference.
    fields: Vec<Field>,
}

/// Why a `--schema` file is invalid, or does not fit the destination's columns.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SchemaError(String);

pub const MAX_SCHEMA_BYTES: u64 = 1 << 20;

/// The word that takes back an earlier pin.
const AUTO: &str = "auto";
const EXAMPLE: &str = r#"{"total": "decimal(12,2)", "paid_at": "timestamp", "items": [{"count": "int32"}]}"#;

impl FromStr for Pins {
    type Err = SchemaError;

    fn from_str(text: &str) -> Result<Self, SchemaError> {
        match serde_json::from_str(text) {
            Ok(Value::Object(document)) => document.try_into(),
            Ok(_) => Err(SchemaError(format!("it must be a JSON object such as {EXAMPLE}"))),
            Err(error) => Err(SchemaError(format!("it must be JSON such as {EXAMPLE}: {error}"))),
        }
    }
}

impl TryFrom<Map<String, Value>> for Pins {
    type Error = SchemaError;

    fn try_from(document: Map<String, Value>) -> Result<Self, SchemaError> {
        let fields = parse_fields(&document, "", 0)?;
        match count_columns(&fields) {
            count if count > MAX_COLUMNS => {
                Err(SchemaError(format!("it has {count} columns; the limit is {MAX_COLUMNS}")))
            }
            _ => Ok(Self { document, fields }),
        }
    }
}

impl From<Pins> for Map<String, Value> {
    fn from(pins: Pins) -> Self {
        pins.document
    }
}

impl std::fmt::Display for Pins {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Value::from(self.document.clone()).fmt(out)
    }
}

impl PartialEq for Pins {
    fn eq(&self, other: &Self) -> bool {
        self.document == other.document
    }
}

impl Pins {
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// Whether the field whose names are joined with dots in `path` is pinned, by itself or as a part of another.
    pub fn has_path(&self, path: &str) -> bool {
        fn has(fields: &[Field], path: &str) -> bool {
            fields.iter().any(|field| match path.strip_prefix(&field.name[..]) {
                Some(rest) if let Some(rest) = rest.strip_prefix('.') => {
                    field.kind.inner_fields().is_none_or(|inner| has(inner, rest))
                }
                rest => rest == Some(""),
            })
        }
        has(&self.fields, path)
    }

    /// Returns these pins, together with those of `earlier` for the fields that these do not name.
    pub fn over(&self, earlier: &Self) -> Result<Self, SchemaError> {
        let mut document = earlier.document.clone();
        overlay_members(&mut document, &self.document);
        document.try_into()
    }

    /// Returns `fields` with the pinned fields that it lacks. Fails if it has a pinned field with another type.
    pub fn add_to(&self, mut fields: Vec<Field>) -> Result<Vec<Field>, SchemaError> {
        add_pinned(&mut fields, &self.fields, "")?;
        if count_columns(&fields) > MAX_COLUMNS {
            return Err(SchemaError(format!("there would be more than {MAX_COLUMNS} columns")));
        }
        Ok(fields)
    }
}

fn overlay_members(earlier: &mut Map<String, Value>, later: &Map<String, Value>) {
    later.iter().for_each(|(name, pin)| overlay(earlier.entry(name).or_insert(Value::Null), pin));
}

fn overlay(earlier: &mut Value, later: &Value) {
    match (earlier, later) {
        (Value::Object(earlier), Value::Object(later)) => overlay_members(earlier, later),
        (Value::Array(earlier), Value::Array(later)) => earlier.iter_mut().zip(later).for_each(|(a, b)| overlay(a, b)),
        (earlier, later) => earlier.clone_from(later),
    }
}

fn add_pinned(fields: &mut Vec<Field>, pins: &[Field], prefix: &str) -> Result<(), SchemaError> {
    for pin in pins {
        let Some(field) = fields.iter_mut().find(|field| field.name == pin.name) else {
            fields.push(pin.clone());
            continue;
        };
        let (path, existing_type) = (format!("{prefix}{}", pin.name), field.kind.to_string());
        let mut pair = (&mut field.kind, &pin.kind);
        while let (ColumnType::List(existing), ColumnType::List(pinned)) = pair {
            pair = (existing, pinned);
        }
        match pair {
            (ColumnType::Struct(fields), ColumnType::Struct(pins)) => add_pinned(fields, pins, &format!("{path}."))?,
            (existing, pinned) if existing.to_string() == pinned.to_string() => {}
            _ => return Err(SchemaError(format!("{path:?} is already {existing_type} there, not {}", pin.kind))),
        }
    }
    Ok(())
}

fn parse_fields(members: &Map<String, Value>, prefix: &str, depth: usize) -> Result<Vec<Field>, SchemaError> {
    let field = |(name, value): (&String, &Value)| {
        let path = format!("{prefix}{}", &name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
        if !can_name_a_column(name) {
            return Err(SchemaError(format!(
                "{path:?}: a name has 1 to {MAX_NAME_BYTES} bytes and no control characters"
            )));
        }
        Ok(parse_type(value, &path, depth)?.map(|kind| Field::new(name, kind)))
    };
    members.iter().map(field).filter_map(Result::transpose).collect()
}

/// Parses one value of the document as a type. Returns `None` if all of it is left to inference.
fn parse_type(value: &Value, path: &str, depth: usize) -> Result<Option<ColumnType>, SchemaError> {
    let bad = |why: &str| SchemaError(format!("{path:?}: {why}"));
    match value {
        Value::String(word) if word.eq_ignore_ascii_case(AUTO) => Ok(None),
        Value::String(word) => parse_type_name(word).map(Some).ok_or_else(|| {
            let words = PLAIN_TYPES.map(|(word, _)| word).join(", ");
            bad(&format!(
                "there is no type {word:?}; use {words}, {AUTO}, or decimal(P,S) with S <= P <= {MAX_PRECISION}"
            ))
        }),
        Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => {
            Err(bad(&format!("the limit is {MAX_DEPTH} levels")))
        }
        Value::Array(elements) if elements.len() == 1 => {
            Ok(parse_type(&elements[0], path, depth + 1)?.map(|element| ColumnType::List(element.into())))
        }
        Value::Object(members) if !members.is_empty() => {
            let fields = parse_fields(members, &format!("{path}."), depth + 1)?;
            Ok((!fields.is_empty()).then_some(ColumnType::Struct(fields)))
        }
        _ => Err(bad(&format!("give a type's name, a list of one type, or an object of types, as in {EXAMPLE}"))),
    }
}

fn parse_type_name(word: &str) -> Option<ColumnType> {
    let word = word.to_ascii_lowercase().replace(' ', "");
    let Some(sizes) = word.strip_prefix("decimal(").and_then(|rest| rest.strip_suffix(')')) else {
        return PLAIN_TYPES.into_iter().find_map(|(name, kind)| (name == word).then_some(kind));
    };
    let (precision, scale) = sizes.split_once(',').unwrap_or((sizes, "0"));
    let (precision, scale) = (precision.parse().ok()?, scale.parse().ok()?);
    ((1..=MAX_PRECISION).contains(&precision) && scale <= precision).then_some(ColumnType::Decimal { precision, scale })
}
