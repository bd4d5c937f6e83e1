//! Logical types, which give a meaning such as a date or a decimal to a stored integer, string or byte array. Avro has
//! its own names for them, and Kafka Connect and Debezium have theirs in every format.

use std::ops::RangeInclusive;

use chrono::DateTime;
use num_bigint::BigInt;

use super::write::write_decimal;
use super::{DecodeError, Digits, Instant, Value, ValueType};

/// How a stored value is to be understood. A `unit_nanos` is the length of the unit in which it counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogicalType {
    Date,
    Time {
        unit_nanos: i64,
    },
    Timestamp {
        unit_nanos: i64,
    },
    LocalTimestamp {
        unit_nanos: i64,
    },
    /// A time in ISO 8601, with an offset from UTC.
    ZonedTimestamp,
    /// The bytes of a two's complement integer, most significant first.
    Decimal {
        precision: Option<u32>,
        scale: i32,
    },
    /// A struct of a `scale` and such bytes as its `value`.
    VariableScaleDecimal,
    /// Sixteen bytes.
    Uuid,
    /// Avro's twelve bytes of months, days and milliseconds.
    Duration,
}

/// How a schema stores a value, as far as that decides which logical types it can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    Integer,
    String,
    Bytes,
    Struct,
}

pub(super) const MILLIS: i64 = 1_000_000;
pub(super) const MICROS: i64 = 1_000;
pub(crate) const SECONDS: i64 = 1_000_000_000;
const DAY_NANOS: i64 = 86_400 * SECONDS;
/// The years 1 to 9999, which ISO 8601 spells with four digits and every query engine reads.
const READABLE_DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
/// Printing a longer decimal would take time that grows with the square of its length.
const MAX_DECIMAL_BYTES: usize = 4096;
const DURATION_FIELDS: [&str; 3] = ["months", "days", "milliseconds"];

impl LogicalType {
    /// Returns the type that Kafka Connect or Debezium means by a schema's `name`. `parameter` looks up one of the
    /// schema's parameters.
    pub fn of_connect(name: &str, storage: Storage, parameter: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let name = name.strip_prefix("org.apache.kafka.connect.").or_else(|| name.strip_prefix("io.debezium."))?;
        Some(match (name, storage) {
            ("data.Date" | "time.Date", Storage::Integer) => Self::Date,
            ("data.Time" | "time.Time", Storage::Integer) => Self::Time { unit_nanos: MILLIS },
            ("time.MicroTime", Storage::Integer) => Self::Time { unit_nanos: MICROS },
            ("time.NanoTime", Storage::Integer) => Self::Time { unit_nanos: 1 },
            ("data.Timestamp", Storage::Integer) => Self::Timestamp { unit_nanos: MILLIS },
            ("time.Timestamp", Storage::Integer) => Self::LocalTimestamp { unit_nanos: MILLIS },
            ("time.MicroTimestamp", Storage::Integer) => Self::LocalTimestamp { unit_nanos: MICROS },
            ("time.NanoTimestamp", Storage::Integer) => Self::LocalTimestamp { unit_nanos: 1 },
            ("time.ZonedTimestamp", Storage::String) => Self::ZonedTimestamp,
            ("data.Decimal", Storage::Bytes) => Self::Decimal {
                precision: parameter("connect.decimal.precision").and_then(|text| text.parse().ok()),
                scale: parameter("scale")?.parse().ok()?,
            },
            ("data.VariableScaleDecimal", Storage::Struct) => Self::VariableScaleDecimal,
            _ => return None,
        })
    }

    /// As [`Self::of_connect`], for a schema whose parameters are a JSON object.
    pub fn of_connect_json(name: &str, storage: Storage, parameters: Option<&serde_json::Value>) -> Option<Self> {
        Self::of_connect(name, storage, |name| {
            parameters?.get(name).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        })
    }

    pub fn value_type(self) -> ValueType {
        match self {
            Self::Date => ValueType::Date,
            Self::Time { .. } | Self::Uuid => ValueType::String,
            Self::Timestamp { unit_nanos: 1 } => ValueType::TimestampNanos,
            Self::Timestamp { .. } | Self::ZonedTimestamp => ValueType::Timestamp,
            Self::LocalTimestamp { .. } => ValueType::LocalTimestamp,
            Self::Decimal { precision: Some(precision), scale } => ValueType::Decimal(Digits::of(precision, scale)),
            Self::Decimal { scale, .. } => ValueType::Decimal(Digits { is_unbounded: true, ..Digits::of(0, scale) }),
            Self::VariableScaleDecimal => ValueType::UNBOUNDED_DECIMAL,
            Self::Duration => ValueType::Struct(DURATION_FIELDS.map(|name| (name.into(), ValueType::Int64)).into()),
        }
    }

    /// Gives `stored` its meaning. A date or a time outside the readable range, such as PostgreSQL's `infinity`, stays
    /// as it was stored.
    pub fn apply(self, stored: Value<'_>) -> Result<Value<'_>, DecodeError> {
        let meant = match (self, &stored) {
            (Self::Date, Value::Integer(days)) => date(*days),
            (Self::Time { unit_nanos }, Value::Integer(count)) => count.checked_mul(unit_nanos).and_then(time),
            (Self::Timestamp { unit_nanos }, Value::Integer(count)) => {
                instant(*count, unit_nanos).map(Value::Timestamp)
            }
            (Self::LocalTimestamp { unit_nanos }, Value::Integer(count)) => {
                instant(*count, unit_nanos).map(Value::LocalTimestamp)
            }
            (Self::ZonedTimestamp, Value::String(text)) => DateTime::parse_from_rfc3339(text)
                .ok()
                .and_then(|time| timestamp(time.timestamp(), time.timestamp_subsec_nanos().into())),
            (Self::Decimal { scale, .. }, Value::Bytes(bytes)) => Some(decimal(bytes, scale)?),
            (Self::VariableScaleDecimal, Value::Struct(_)) => {
                let scale = stored.member("scale").map_or(Some(0), |scale| scale.as_integer()?.try_into().ok());
                let (Some(scale), Some(Value::Bytes(bytes))) = (scale, stored.member("value")) else {
                    return Err(DecodeError::Malformed("a decimal lacks its scale or its value"));
                };
                Some(decimal(bytes, scale)?)
            }
            (Self::Uuid, Value::Bytes(bytes)) => {
                uuid::Uuid::from_slice(bytes).ok().map(|uuid| Value::String(uuid.to_string().into()))
            }
            (Self::Duration, Value::Bytes(bytes)) => {
                let counts = bytes.as_chunks().0.iter().map(|count| Value::Integer(u32::from_le_bytes(*count).into()));
                Some(Value::Struct(DURATION_FIELDS.map(Into::into).into_iter().zip(counts).collect()))
            }
            _ => None,
        };
        Ok(meant.unwrap_or(stored))
    }
}

pub(super) fn date(days: i64) -> Option<Value<'static>> {
    READABLE_DAYS.contains(&days).then_some(Value::Date(days as i32))
}

pub(super) fn time(nanos: i64) -> Option<Value<'static>> {
    (0..=DAY_NANOS).contains(&nanos).then_some(Value::Time(nanos))
}

pub(super) fn timestamp(seconds: i64, nanos: i64) -> Option<Value<'static>> {
    let micros = instant(seconds, SECONDS).filter(|_| (0..SECONDS).contains(&nanos))?.micros + nanos / MICROS;
    Some(Value::Timestamp(Instant { micros, nanos: (nanos % MICROS) as u16 }))
}

fn instant(count: i64, unit_nanos: i64) -> Option<Instant> {
    let instant = match unit_nanos {
        1 => Instant { micros: count.div_euclid(MICROS), nanos: count.rem_euclid(MICROS) as u16 },
        _ => Instant { micros: count.checked_mul(unit_nanos / MICROS)?, nanos: 0 },
    };
    READABLE_DAYS.contains(&instant.micros.div_euclid(DAY_NANOS / MICROS)).then_some(instant)
}

pub(super) fn decimal(bytes: &[u8], scale: i32) -> Result<Value<'static>, DecodeError> {
    match bytes {
        [] => Err(DecodeError::Malformed("a decimal has no bytes")),
        [first, rest @ ..] if rest.len() < size_of::<i128>() => {
            let unscaled = rest.iter().fold(i128::from(*first as i8), |number, byte| number << 8 | i128::from(*byte));
            Ok(Value::Decimal { unscaled, scale })
        }
        _ if bytes.len() > MAX_DECIMAL_BYTES => Err(DecodeError::TooLarge),
        _ => {
            let (unscaled, mut text) = (BigInt::from_signed_bytes_be(bytes), Vec::new());
            if let Ok(unscaled) = i128::try_from(&unscaled) {
                return Ok(Value::Decimal { unscaled, scale });
            }
            write_decimal(&unscaled.to_string(), scale, &mut text);
            Ok(Value::Json(text.into()))
        }
    }
}
