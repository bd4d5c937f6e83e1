//! The messages that stand for a single value, such as a timestamp.

use chrono::NaiveDate;

use crate::decode::logical::{self, LogicalType, SECONDS};
use crate::decode::{DecodeError, Member, Value, ValueType};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WellKnownType {
    Timestamp,
    Duration,
    Date,
    TimeOfDay,
    /// A decimal that carries its own scale.
    Decimal,
    /// A message whose one field is its value.
    Wrapper,
    /// `Struct` or `ListValue`, whose one field is a JSON object or array.
    JsonContainer,
    JsonValue,
}

const WRAPPERS: [&str; 9] = ["Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes"];

impl WellKnownType {
    /// Recognizes a message by its name and by the names of its fields, since a user's file may use the name too.
    pub fn of(name: &str, fields: &[&str]) -> Option<Self> {
        let wrapped = name.strip_prefix("google.protobuf.").and_then(|name| name.strip_suffix("Value"));
        Some(match (name, fields) {
            ("google.protobuf.Timestamp", ["seconds", "nanos"]) => Self::Timestamp,
            ("google.protobuf.Duration", ["seconds", "nanos"]) => Self::Duration,
            ("google.type.Date", ["year", "month", "day"]) => Self::Date,
            ("google.type.TimeOfDay", ["hours", "minutes", "seconds", "nanos"]) => Self::TimeOfDay,
            ("confluent.type.Decimal", ["value", "precision", "scale"]) => Self::Decimal,
            ("google.protobuf.Struct", ["fields"]) | ("google.protobuf.ListValue", ["values"]) => Self::JsonContainer,
            ("google.protobuf.Value", ["null_value", _, _, _, _, _]) => Self::JsonValue,
            // Connect's converter gives Debezium's decimal no package.
            (_, ["scale", "value"]) if name.ends_with(".VariableScaleDecimal") => Self::Decimal,
            (_, ["value"]) if wrapped.is_some_and(|wrapped| WRAPPERS.contains(&wrapped)) => Self::Wrapper,
            _ => return None,
        })
    }

    /// Returns `None` for a wrapper, which has the type of its field.
    pub fn value_type(self) -> Option<ValueType> {
        Some(match self {
            Self::Timestamp => ValueType::TimestampNanos,
            Self::Duration => ValueType::decimal(12, 9),
            Self::Date => ValueType::Date,
            Self::TimeOfDay => ValueType::String,
            Self::Decimal => ValueType::UNBOUNDED_DECIMAL,
            Self::Wrapper => return None,
            Self::JsonContainer | Self::JsonValue => ValueType::Json,
        })
    }

    /// Returns the value that the message stands for. One that stands for none, such as a date with no year, stays a
    /// struct.
    pub fn convert(self, mut members: Vec<Member<'_>>) -> Result<Value<'_>, DecodeError> {
        let integer = |at: usize| members[at].1.as_integer();
        let meant = match self {
            Self::Timestamp => {
                integer(0).zip(integer(1)).and_then(|(seconds, nanos)| logical::timestamp(seconds, nanos))
            }
            Self::Duration => integer(0).zip(integer(1)).map(|(seconds, nanos)| Value::Decimal {
                unscaled: i128::from(seconds) * i128::from(SECONDS) + i128::from(nanos),
                scale: 9,
            }),
            Self::Date => date(&members),
            Self::TimeOfDay => time(&members),
            Self::Decimal => return decimal(Value::Struct(members)),
            Self::Wrapper | Self::JsonContainer => members.pop().map(|(_, value)| value),
            Self::JsonValue => {
                let mut cases = members.into_iter().skip(1).map(|(_, value)| value);
                return Ok(cases.find(|value| *value != Value::Null).unwrap_or(Value::Null));
            }
        };
        Ok(meant.unwrap_or(Value::Struct(members)))
    }
}

fn date(members: &[Member<'_>]) -> Option<Value<'static>> {
    let part = |at: usize| u16::try_from(members[at].1.as_integer()?).ok();
    logical::date(NaiveDate::from_ymd_opt(part(0)?.into(), part(1)?.into(), part(2)?.into())?.to_epoch_days().into())
}

fn time(members: &[Member<'_>]) -> Option<Value<'static>> {
    let part = |at: usize, end: i64| members[at].1.as_integer().filter(|part| (0..end).contains(part));
    logical::time(((part(0, 25)? * 60 + part(1, 60)?) * 60 + part(2, 60)?) * SECONDS + part(3, SECONDS)?)
}

/// Protobuf leaves out bytes that are empty, which are then zero.
fn decimal(message: Value<'_>) -> Result<Value<'_>, DecodeError> {
    match message.member("value") {
        Some(Value::Bytes(bytes)) if bytes.is_empty() => Ok(Value::Decimal { unscaled: 0, scale: 0 }),
        _ => LogicalType::VariableScaleDecimal.apply(message),
    }
}
