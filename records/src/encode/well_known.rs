//! Writes the Protobuf messages that stand for a single value, such as a timestamp.

use chrono::Datelike;
use prost_reflect::MessageDescriptor;
use serde_json::json;

use super::protobuf::ProtobufWriter;
use super::scalar::{self, Decimal};
use super::{Result, expected, logical};
use crate::decode::logical::SECONDS;
use crate::decode::protobuf::well_known::WellKnownType;
use crate::json::{Json, Kind};

/// Protobuf allows durations of up to 10,000 years.
const MAX_DURATION_SECONDS: i128 = 315_576_000_000;
/// Protobuf allows timestamps in the years 1 to 9999.
const TIMESTAMP_SECONDS: std::ops::Range<i128> = -62_135_596_800..253_402_300_800;

impl ProtobufWriter {
    /// Writes a message from its fields, or from the value that it stands for.
    pub fn message(&self, message: &MessageDescriptor, json: Json<'_>, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let fields = &message.descriptor_proto().field;
        let known = WellKnownType::of(message.full_name(), &Vec::from_iter(fields.iter().map(|field| field.name())));
        let field = |at: usize| message.get_field(fields[at].number() as u32).expect("the number is the message's own");
        let second = i128::from(SECONDS);
        let members = match known {
            Some(WellKnownType::JsonContainer) => return self.field(&field(0), json, depth, out),
            Some(WellKnownType::JsonValue) => {
                let cases = [Kind::Number, Kind::String, Kind::Boolean, Kind::Object, Kind::Array];
                match cases.iter().position(|case| *case == json.kind()) {
                    Some(case) => return self.field(&field(case + 1), json, depth, out),
                    None => json!({"null_value": 0}),
                }
            }
            None => return self.fields(message, json, depth, out),
            Some(_) if json.kind() == Kind::Object => return self.fields(message, json, depth, out),
            Some(WellKnownType::Wrapper) => return self.field(&field(0), json, depth, out),
            Some(WellKnownType::Timestamp) => {
                let nanos = logical::timestamp_nanos(json)?;
                if !TIMESTAMP_SECONDS.contains(&nanos.div_euclid(second)) {
                    return Err(expected("a time in the years 1 to 9999", json));
                }
                json!({"seconds": nanos.div_euclid(second), "nanos": nanos.rem_euclid(second)})
            }
            Some(WellKnownType::Duration) => {
                let text = scalar::number_text(json);
                let seconds = Decimal::parse(text.strip_suffix('s').unwrap_or(&text));
                let nanos = seconds.and_then(|seconds| i128::try_from(seconds.unscaled_at(9)?).ok());
                let nanos = nanos.filter(|nanos| (nanos / second).abs() <= MAX_DURATION_SECONDS);
                let nanos = nanos.ok_or_else(|| expected("a number of seconds with at most 9 decimal places", json))?;
                json!({"seconds": nanos / second, "nanos": nanos % second})
            }
            Some(WellKnownType::Date) => {
                let date = logical::date(json)?;
                json!({"year": date.year(), "month": date.month(), "day": date.day()})
            }
            Some(WellKnownType::TimeOfDay) => {
                let nanos = logical::time_nanos(json)?;
                let (minutes, seconds, nanos) = (nanos / SECONDS / 60, nanos / SECONDS % 60, nanos % SECONDS);
                json!({"hours": minutes / 60, "minutes": minutes % 60, "seconds": seconds, "nanos": nanos})
            }
            Some(WellKnownType::Decimal) => logical::decimal_struct(json, fields.len() == 3)?,
        };
        logical::write_struct(&members, |json| self.fields(message, json, depth, out))
    }
}
