//! What a schema says about one type of record, apart from how to read its bytes.

use super::{JsonStyle, Value, ValueType};

/// One type of record: an Avro schema, a Protobuf message, a JSON Schema, or the schema in Kafka Connect's JSON.
#[derive(Debug, PartialEq)]
pub struct Declaration {
    /// The schema's id in the registry. Kafka Connect's JSON has none.
    pub id: Option<i32>,
    /// A hash of the registry's schema, and of those that it refers to.
    pub fingerprint: Option<u64>,
    /// The full name of the record or message, or else the word for its type, such as `string`.
    pub name: String,
    pub value_type: ValueType,
    /// Values may have parts that `value_type` does not describe, as JSON Schema allows.
    pub is_open: bool,
    pub has_unbounded_decimals: bool,
    /// If this is a Debezium envelope, the columns of its table that have defaults, with each default as JSON.
    pub column_defaults: Vec<(String, Vec<u8>)>,
}

/// Which schema of a registry a declaration comes from.
#[derive(Debug, Clone, Copy)]
pub(super) struct SchemaOrigin {
    pub id: Option<i32>,
    pub fingerprint: u64,
}

const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";

impl Declaration {
    pub(super) fn new(origin: Option<SchemaOrigin>, name: &str, value_type: ValueType) -> Self {
        let is_unbounded = |found: &ValueType| matches!(found, ValueType::Decimal(digits) if digits.is_unbounded);
        let has_unbounded_decimals = value_type.contains(&is_unbounded);
        let (id, fingerprint) = (origin.and_then(|origin| origin.id), origin.map(|origin| origin.fingerprint));
        Self {
            id,
            fingerprint,
            name: name.into(),
            value_type,
            is_open: false,
            has_unbounded_decimals,
            column_defaults: Vec::new(),
        }
    }

    pub(super) fn add_column_default(&mut self, column: &str, default: &Value<'_>) {
        // Debezium gives these zeros in place of a default that is a function, such as `now()`.
        let is_unknown = match default {
            Value::Null | Value::Date(0) | Value::Time(0) => true,
            Value::Timestamp(instant) | Value::LocalTimestamp(instant) => instant.micros == 0,
            other => other.as_str() == Some(NIL_UUID),
        };
        self.column_defaults.extend((!is_unknown).then(|| (column.to_owned(), default.to_json(JsonStyle::Table))));
    }
}
