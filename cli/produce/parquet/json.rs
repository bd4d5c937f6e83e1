//! Writes a row of Parquet as a JSON object, with every digit that it has.

use std::io::Write;
use std::slice::Iter;

use anyhow::{Context, Result, bail};
use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_schema::{DataType, Field, Fields, TimeUnit};
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat};
use parquet::basic::{ConvertedType, LogicalType};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::produce::input::compact;

/// Writes the values of one Arrow type as JSON. It is built once for a file's schema.
pub enum JsonEncoder {
    /// Each field's name as JSON with its colon, and the encoder for its values.
    Struct(Vec<(String, JsonEncoder)>),
    List(Box<JsonEncoder>),
    Map(Box<[JsonEncoder; 2]>),
    Timestamp {
        unit: TimeUnit,
        is_utc: bool,
    },
    Scalar(WriteScalar),
}

type WriteScalar = fn(&dyn Array, usize, &mut Vec<u8>) -> Result<()>;

impl JsonEncoder {
    pub fn of_rows(fields: &Fields, schema: &SchemaDescriptor) -> Result<Self> {
        Self::of_struct(fields, &mut schema.columns().iter())
    }

    fn of_struct(fields: &Fields, leaves: &mut Iter<'_, ColumnDescPtr>) -> Result<Self> {
        let member = |field: &Field| Ok((serde_json::to_string(field.name())? + ":", Self::of(field, leaves)?));
        fields.iter().map(AsRef::as_ref).map(member).collect::<Result<_>>().map(Self::Struct)
    }

    /// Builds the encoder for `field`. `leaves` yields the file's columns from this field's first, which carry the
    /// logical types that Arrow's types lack.
    fn of(field: &Field, leaves: &mut Iter<'_, ColumnDescPtr>) -> Result<Self> {
        match field.data_type() {
            DataType::Struct(fields) => return Self::of_struct(fields, leaves),
            DataType::List(element) => return Ok(Self::List(Box::new(Self::of(element, leaves)?))),
            DataType::Map(entries, _) => {
                let DataType::Struct(pair) = entries.data_type() else {
                    bail!("its map {:?} has no keys", field.name())
                };
                return Ok(Self::Map(Box::new([Self::of(&pair[0], leaves)?, Self::of(&pair[1], leaves)?])));
            }
            _ => {}
        }
        let leaf = leaves.next().context("its schema has more fields than columns")?;
        let is_uuid = leaf.logical_type_ref() == Some(&LogicalType::Uuid);
        Ok(Self::Scalar(match (field.data_type(), leaf.converted_type()) {
            (DataType::Timestamp(unit, zone), _) => return Ok(Self::Timestamp { unit: *unit, is_utc: zone.is_some() }),
            (DataType::Null, _) => |_, _, out| json(&(), out),
            (DataType::Boolean, _) => |array, row, out| json(&array.as_boolean().value(row), out),
            (DataType::Int8, _) => integer::<Int8Type>,
            (DataType::Int16, _) => integer::<Int16Type>,
            (DataType::Int32, _) => integer::<Int32Type>,
            (DataType::Int64, _) => integer::<Int64Type>,
            (DataType::UInt8, _) => integer::<UInt8Type>,
            (DataType::UInt16, _) => integer::<UInt16Type>,
            (DataType::UInt32, _) => integer::<UInt32Type>,
            (DataType::UInt64, _) => integer::<UInt64Type>,
            (DataType::Float16, _) => |array, row, out| float(value::<Float16Type>(array, row).to_f32(), out),
            (DataType::Float32, _) => |array, row, out| float(value::<Float32Type>(array, row), out),
            (DataType::Float64, _) => |array, row, out| float(value::<Float64Type>(array, row), out),
            (DataType::Decimal128(..), _) => decimal::<Decimal128Type>,
            (DataType::Decimal256(..), _) => decimal::<Decimal256Type>,
            (DataType::Date32, _) => date,
            (DataType::Time32(TimeUnit::Millisecond), _) => {
                |array, row, out| time(value::<Time32MillisecondType>(array, row).into(), TimeUnit::Millisecond, out)
            }
            (DataType::Time64(TimeUnit::Microsecond), _) => {
                |array, row, out| time(value::<Time64MicrosecondType>(array, row), TimeUnit::Microsecond, out)
            }
            (DataType::Time64(TimeUnit::Nanosecond), _) => {
                |array, row, out| time(value::<Time64NanosecondType>(array, row), TimeUnit::Nanosecond, out)
            }
            (DataType::Utf8, ConvertedType::JSON) => embedded_json,
            (DataType::Utf8, _) => |array, row, out| json(array.as_string::<i32>().value(row), out),
            (DataType::Binary, ConvertedType::ENUM) => {
                |array, row, out| json(str::from_utf8(array.as_binary::<i32>().value(row))?, out)
            }
            (DataType::Binary, _) => |array, row, out| base64(array.as_binary::<i32>().value(row), out),
            (DataType::FixedSizeBinary(16), _) if is_uuid => |array, row, out| {
                json(&uuid::Uuid::from_slice(array.as_fixed_size_binary().value(row))?.to_string(), out)
            },
            (DataType::FixedSizeBinary(_), _) => |array, row, out| base64(array.as_fixed_size_binary().value(row), out),
            // Intervals are refused too, because the library drops their months.
            (other, _) => {
                bail!("its column {} has the type {other}, which produce does not read; write it as text", leaf.path())
            }
        }))
    }

    pub fn write(&self, array: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
        if array.is_null(row) {
            return json(&(), out);
        }
        match self {
            Self::Scalar(write) => write(array, row, out),
            Self::Timestamp { unit, is_utc } => timestamp(array, row, *unit, *is_utc, out),
            Self::Struct(members) => enclose(
                b"{}",
                members.iter().zip(array.as_struct().columns()),
                out,
                |((name, encoder), column), out| {
                    out.extend_from_slice(name.as_bytes());
                    encoder.write(column, row, out)
                },
            ),
            Self::List(element) => {
                let list = array.as_list::<i32>();
                let elements = list.value_offsets()[row]..list.value_offsets()[row + 1];
                enclose(b"[]", elements, out, |at, out| element.write(list.values(), at as usize, out))
            }
            Self::Map(pair) => {
                let ([keys, values], map) = (&**pair, array.as_map());
                enclose(b"{}", map.value_offsets()[row]..map.value_offsets()[row + 1], out, |at, out| {
                    let start = out.len();
                    keys.write(map.keys(), at as usize, out)?;
                    // JSON's names are strings, whatever the map's keys are.
                    if out[start] != b'"' {
                        json(&String::from_utf8(out.split_off(start))?, out)?;
                    }
                    out.push(b':');
                    values.write(map.values(), at as usize, out)
                })
            }
        }
    }
}

fn enclose<T>(
    brackets: &[u8; 2],
    parts: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(brackets[0]);
    for (index, part) in parts.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(part, out)?;
    }
    out.push(brackets[1]);
    Ok(())
}

fn json(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) -> Result<()> {
    Ok(serde_json::to_writer(out, value)?)
}

fn value<T: ArrowPrimitiveType>(array: &dyn Array, row: usize) -> T::Native {
    array.as_primitive::<T>().value(row)
}

fn integer<T: ArrowPrimitiveType<Native: Serialize>>(array: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
    json(&value::<T>(array, row), out)
}

/// Writes a float. Infinities and NaN become strings: JSON has no numbers for them, and a bare `NaN` would make the
/// whole record unreadable to most parsers.
fn float(number: impl Serialize + Into<f64> + Copy, out: &mut Vec<u8>) -> Result<()> {
    match number.into() {
        f64::INFINITY => json("Infinity", out),
        f64::NEG_INFINITY => json("-Infinity", out),
        wide if wide.is_nan() => json("NaN", out),
        _ => json(&number, out),
    }
}

fn decimal<T: DecimalType>(array: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
    let decimals = array.as_primitive::<T>();
    // With the column's own precision, the library would cut digits off a value that exceeds it.
    Ok(out.write_all(T::format_decimal(decimals.value(row), u8::MAX, decimals.scale()).as_bytes())?)
}

fn base64(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    json(&base64_simd::STANDARD.encode_to_string(bytes), out)
}

fn embedded_json(array: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
    let text = array.as_string::<i32>().value(row);
    if serde_json::from_str::<IgnoredAny>(text).is_err() {
        return json(text, out);
    }
    let mut embedded = Vec::from(text);
    compact(&mut embedded);
    Ok(out.write_all(&embedded)?)
}

/// Returns the name of an infinite date or time. DuckDB and PostgreSQL store those as the greatest count and its
/// negative.
fn infinity(count: i64, greatest: i64) -> Option<&'static str> {
    (count.unsigned_abs() == greatest as u64).then_some(if count > 0 { "infinity" } else { "-infinity" })
}

fn date(array: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
    let days = value::<Date32Type>(array, row);
    if let Some(infinity) = infinity(days.into(), i32::MAX.into()) {
        return json(infinity, out);
    }
    let date = NaiveDate::from_epoch_days(days).with_context(|| format!("day {days} since 1970 is no date"))?;
    Ok(write!(out, "\"{date}\"")?)
}

/// Splits a count of `unit` into whole seconds and nanoseconds.
fn split_seconds(count: i64, unit: TimeUnit) -> (i64, u32) {
    let per_second = match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    };
    (count.div_euclid(per_second), (count.rem_euclid(per_second) * (1_000_000_000 / per_second)) as u32)
}

fn time(count: i64, unit: TimeUnit, out: &mut Vec<u8>) -> Result<()> {
    let (seconds, nanoseconds) = split_seconds(count, unit);
    if (seconds, nanoseconds) == (24 * 60 * 60, 0) {
        return json("24:00:00", out);
    }
    let time =
        seconds.try_into().ok().and_then(|whole| NaiveTime::from_num_seconds_from_midnight_opt(whole, nanoseconds));
    Ok(write!(out, "\"{}\"", time.with_context(|| format!("second {seconds} is no time of day"))?)?)
}

fn timestamp(array: &dyn Array, row: usize, unit: TimeUnit, is_utc: bool, out: &mut Vec<u8>) -> Result<()> {
    let count = match unit {
        TimeUnit::Second => value::<TimestampSecondType>(array, row),
        TimeUnit::Millisecond => value::<TimestampMillisecondType>(array, row),
        TimeUnit::Microsecond => value::<TimestampMicrosecondType>(array, row),
        TimeUnit::Nanosecond => value::<TimestampNanosecondType>(array, row),
    };
    if let Some(infinity) = infinity(count, i64::MAX) {
        return json(infinity, out);
    }
    let (seconds, nanoseconds) = split_seconds(count, unit);
    let time = DateTime::from_timestamp(seconds, nanoseconds);
    let time = time.with_context(|| format!("second {seconds} since 1970 is no timestamp"))?;
    let text = time.to_rfc3339_opts(SecondsFormat::AutoSi, true);
    json(if is_utc { text.as_str() } else { text.trim_end_matches('Z') }, out)
}
