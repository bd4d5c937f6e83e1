//! Takes a block's batches apart into columns, and joins the columns into the same batches again.

use crate::body::{BodyReader, BodyWriter};
use crate::fields::AvroLayouts;
use crate::plain::{self, HEADER_BYTES, Record, at};
use crate::prediction::{FIELD_COUNT, Predictor};
use crate::values::{Splitting, ValueReader, ValueWriter};
use crate::{UnpackError, WRONG_SIZE, fields, numbers};

/// An item takes eight bytes or more while a block is packed or unpacked, which can be many times its own size. This
/// bounds that memory for a large batch of tiny records or fields.
const MAX_ITEMS: usize = 1 << 20;

/// All the columns of a block.
#[derive(Default)]
pub struct BatchColumns<'a> {
    numbers: NumberColumns,
    keys: ValueWriter<'a>,
    values: ValueWriter<'a>,
    headers: ValueWriter<'a>,
}

/// The columns that have one number for each batch, or one for each record.
#[derive(Default)]
struct NumberColumns {
    record_counts: Vec<i64>,
    /// How far each batch's first timestamp lies after its base timestamp.
    first_timestamp_deltas: Vec<i64>,
    header_differences: [Vec<i64>; FIELD_COUNT],
    attributes: Vec<i64>,
    timestamps: Vec<i64>,
    /// How many offsets of its batch are skipped just before each record.
    offset_gaps: Vec<i64>,
}

impl<'a> BatchColumns<'a> {
    /// Returns `None` if a record is malformed, or is spelled in a way that [`join`] would not reproduce, or if
    /// the columns would have more than [`MAX_ITEMS`].
    pub fn split(batches: &[&'a [u8]], splitting: Splitting, layouts: &mut AvroLayouts<'_>) -> Option<Self> {
        let (mut columns, mut predictor) = (Self::default(), Predictor::default());
        for batch in batches {
            let (first_record, base_timestamp) =
                (columns.numbers.timestamps.len(), plain::get(batch, at::BASE_TIMESTAMP));
            let (mut records, mut next_offset_delta) = (&batch[HEADER_BYTES..], 0);
            while !records.is_empty() {
                let record = Record::take(&mut records)?;
                columns.numbers.attributes.push(record.attributes.into());
                columns.numbers.timestamps.push(base_timestamp.wrapping_add(record.timestamp_delta));
                columns.numbers.offset_gaps.push(record.offset_delta.wrapping_sub(next_offset_delta));
                next_offset_delta = record.offset_delta.wrapping_add(1);
                columns.keys.push(record.key, |key, out| fields::of_value(key, layouts, out));
                columns.values.push(record.value, |value, out| match splitting {
                    Splitting::ByField => fields::of_value(value, layouts, out),
                    Splitting::Whole => fields::whole(value, out),
                });
                columns.headers.push(Some(record.headers), fields::of_headers);
                if columns.item_count() > MAX_ITEMS {
                    return None;
                }
            }
            let numbers = &mut columns.numbers;
            let timestamps = &numbers.timestamps[first_record..];
            if plain::get(batch, at::RECORD_COUNT) != timestamps.len() as i64 {
                return None;
            }
            numbers.record_counts.push(timestamps.len() as i64);
            numbers.first_timestamp_deltas.push(timestamps.first().unwrap_or(&0).wrapping_sub(base_timestamp));
            for (column, difference) in
                numbers.header_differences.iter_mut().zip(predictor.differences(batch, timestamps))
            {
                column.push(difference);
            }
        }
        Some(columns)
    }

    /// Each record has three numbers of its own, and its key, value and headers each have a shape and their fields.
    fn item_count(&self) -> usize {
        6 * self.numbers.timestamps.len() + self.keys.field_count + self.values.field_count + self.headers.field_count
    }

    pub fn has_split_values(&self) -> bool {
        self.values.has_split()
    }

    pub fn write(&self, body: &mut BodyWriter) {
        self.numbers.write(body);
        for writer in [&self.keys, &self.values, &self.headers] {
            writer.write(body);
        }
    }
}

impl NumberColumns {
    fn write(&self, body: &mut BodyWriter) {
        let of_batches =
            [&self.record_counts, &self.first_timestamp_deltas].into_iter().chain(&self.header_differences);
        for column in of_batches.chain([&self.attributes, &self.timestamps, &self.offset_gaps]) {
            numbers::write(column, body);
        }
    }

    /// Reads the columns, and checks that their lengths agree.
    fn read(body: &mut BodyReader<'_>) -> Result<Self, UnpackError> {
        let mut columns = Self { record_counts: numbers::read(body)?, ..Self::default() };
        for column in [&mut columns.first_timestamp_deltas].into_iter().chain(&mut columns.header_differences) {
            *column = numbers::read_exactly(columns.record_counts.len(), body)?;
        }
        let record_count = numbers::total(&columns.record_counts)?;
        for column in [&mut columns.attributes, &mut columns.timestamps, &mut columns.offset_gaps] {
            *column = numbers::read_exactly(record_count, body)?;
        }
        Ok(columns)
    }
}

/// Reads what [`BatchColumns::write`] wrote, and returns the batches. It gives up once they exceed `plain_bytes`.
pub fn join(body: &mut BodyReader<'_>, plain_bytes: usize) -> Result<Vec<u8>, UnpackError> {
    let numbers = NumberColumns::read(body)?;
    let mut keys = ValueReader::read(body, plain_bytes)?;
    let mut values = ValueReader::read(body, plain_bytes)?;
    let mut headers = ValueReader::read(body, plain_bytes)?;

    let (mut out, mut predictor, mut records) = (Vec::with_capacity(plain_bytes), Predictor::default(), 0..0);
    for (index, &record_count) in numbers.record_counts.iter().enumerate() {
        records = records.end..records.end + record_count as usize;
        let timestamps = &numbers.timestamps[records.clone()];
        let base_timestamp = timestamps.first().unwrap_or(&0).wrapping_sub(numbers.first_timestamp_deltas[index]);
        let start = out.len();
        if start + HEADER_BYTES > plain_bytes {
            return Err(WRONG_SIZE);
        }
        out.extend_from_slice(&[0; HEADER_BYTES]);
        let mut offset_delta = -1i64;
        for record in records.clone() {
            offset_delta = offset_delta.wrapping_add(1).wrapping_add(numbers.offset_gaps[record]);
            let record = Record {
                attributes: numbers.attributes[record] as u8,
                timestamp_delta: numbers.timestamps[record].wrapping_sub(base_timestamp),
                offset_delta,
                key: keys.next()?,
                value: values.next()?,
                headers: headers.next()?.unwrap_or_default(),
            };
            record.put(&mut out);
            if out.len() > plain_bytes {
                return Err(WRONG_SIZE);
            }
        }
        let batch = &mut out[start..];
        plain::set(batch, at::RECORD_COUNT, record_count);
        plain::set(batch, at::BASE_TIMESTAMP, base_timestamp);
        predictor.restore(batch, timestamps, numbers.header_differences.each_ref().map(|column| column[index]));
        plain::finish(batch);
    }
    Ok(out)
}
