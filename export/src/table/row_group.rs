//! Collects records into the columns of one row group.

use arrow_schema::{DataType, TimeUnit};
use siltlog_records::decode::{DecodeError, Value};
use siltlog_records::json::{Document, Kind};

use super::canonical::CanonicalWriter;
use super::change::RowChange;
use super::column::ColumnBuilder;
use super::declared::{CHANGE, DECODED_KEY, SCHEMA_ID, SCHEMA_NAME};
use super::encode::{EncodedRowGroup, TableEncoder};
use super::fill::RestCounts;
use super::fill_typed::TypedFiller;
use super::row::{Row, RowDecoder, RowDecoding, RowValue};
use super::schema::{ValueMode, split_fields};
use super::time::readable_ms;

/// Collects records into columns, and then encodes them as one row group.
pub struct RowGroupBuilder<'a> {
    encoder: &'a TableEncoder,
    columns: Vec<ColumnBuilder>,
    decoder: RowDecoder,
    filler: TypedFiller<'a>,
    value_column_count: usize,
    /// Fills the columns for a row's schema and its decoded key.
    decoder_filler: TypedFiller<'a>,
    has_change_column: bool,
    /// How many units of the timestamp column make a millisecond.
    units_per_ms: i64,
    rest: CanonicalWriter,
    counts: RowCounts,
}

/// Counts what became of some records' values.
#[derive(Default)]
pub struct RowCounts {
    pub rows: u64,
    /// How many rows have a `_value`.
    pub raw: u64,
    /// How many rows have a `_far_timestamp`.
    pub far_timestamps: u64,
    /// How many rows have a value that is neither null nor something that could be split into columns.
    pub columnless: u64,
    /// How many of those values name a schema.
    pub undecoded: u64,
    /// Where one of them is, and why it was not decoded.
    pub undecoded_example: Option<String>,
    pub rest_counts: RestCounts,
}

/// Where a record's value has gone.
enum Placement {
    Columns {
        has_rest: bool,
    },
    /// It is kept whole. If it names a schema, the error says why.
    Raw(Option<DecodeError>),
}

impl<'a> RowGroupBuilder<'a> {
    pub fn new(encoder: &'a TableEncoder, decoding: &RowDecoding) -> Self {
        let (value_fields, decoder_fields) = split_fields(&encoder.fields);
        let mut decoder = decoding.decoder();
        // A decoded row is told from JSON by this column, which a destination that keeps its columns may lack.
        decoder.skips_typed_values = !decoder_fields.iter().any(|field| field.name == SCHEMA_NAME);
        Self {
            encoder,
            columns: encoder.schema.fields().iter().map(ColumnBuilder::new).collect(),
            decoder,
            filler: TypedFiller::new(value_fields),
            value_column_count: value_fields.len(),
            decoder_filler: TypedFiller::new(decoder_fields),
            has_change_column: decoder_fields.iter().any(|field| field.name == CHANGE),
            units_per_ms: match encoder.schema.field(2).data_type() {
                DataType::Timestamp(TimeUnit::Microsecond, _) => 1000,
                _ => 1,
            },
            rest: CanonicalWriter::default(),
            counts: RowCounts::default(),
        }
    }

    /// Returns how many values, at any depth, have been split into columns so far.
    pub fn value_count(&self) -> usize {
        self.filler.value_count + self.decoder_filler.value_count
    }

    pub fn push(&mut self, row: Row<'_>) {
        let (position, record) = (self.counts.rows as u32, row.record);
        self.counts.rows += 1;
        push_record_columns(&mut self.columns, position, row, self.units_per_ms);
        let [_, _, _, _, typed @ .., raw, _, _, _] = &mut self.columns[..] else { unreachable!("{OWN_COLUMNS}") };
        let [typed @ .., rests] = typed else {
            return record.value.into_iter().for_each(|value| raw.push_bytes(position, value));
        };
        let (value_columns, decoder_columns) = typed.split_at_mut(self.value_column_count);
        let (value, key) = self.decoder.decode(row);
        let (mut schema, rest) = (row.stored.schema, &mut self.rest);
        rest.text.clear();
        let mut change = row.stored.change.map(|json| Value::Json(json.into()));
        let placement = match value {
            RowValue::Tombstone => Placement::Columns { has_rest: false },
            RowValue::Json(Document { root, has_half_pair }) if root.kind() == Kind::Object => {
                self.filler.value_count += root.value_count();
                let has_rest = self.filler.json.fill(value_columns, position, root, rest);
                // No column can show a name that comes twice, or half a surrogate pair, so `_value` keeps the original
                // too.
                if std::mem::take(&mut rest.has_repeats) || has_half_pair {
                    raw.push_bytes(position, record.value.unwrap_or_default());
                }
                Placement::Columns { has_rest }
            }
            RowValue::Json(Document { root, has_half_pair: false }) if self.encoder.values == ValueMode::Json => {
                self.counts.columnless += 1;
                rest.text.extend_from_slice(root.text());
                Placement::Columns { has_rest: true }
            }
            RowValue::Typed(typed) => match self.filler.fill(value_columns, position, &typed.members, rest) {
                Some(has_rest) => {
                    schema = typed.schema.map(|found| (found.declaration.id, found.name));
                    change = typed.event.filter(|_| self.has_change_column).map(RowChange::value).or(change);
                    Placement::Columns { has_rest }
                }
                None => Placement::Raw(Some(DecodeError::TooLarge)),
            },
            RowValue::Raw(error) => Placement::Raw(error),
            RowValue::Json(_) => Placement::Raw(None),
        };
        match placement {
            Placement::Columns { has_rest: true } => rests.push_bytes(position, &rest.text),
            Placement::Columns { has_rest: false } => {}
            Placement::Raw(error) => {
                self.counts.columnless += 1;
                error.inspect(|error| self.counts.add_undecoded(row, error));
                raw.push_bytes(position, record.value.unwrap_or_default());
            }
        }
        if !decoder_columns.is_empty() {
            // The key's bytes come first, because the new column may hold a part that the earlier one could not.
            let key = key.ok().flatten().map(|key| key.value).or(row.stored.key.map(|json| Value::Json(json.into())));
            let members = [
                (SCHEMA_ID, schema.and_then(|(id, _)| id).map(|id| Value::Integer(id.into()))),
                (SCHEMA_NAME, schema.map(|(_, name)| Value::String(name.into()))),
                (DECODED_KEY, key),
                (CHANGE, change),
            ];
            // What does not fit of a key needs no `_rest`, since the row has the key's bytes.
            let members = members.map(|(name, value)| (name.into(), value.unwrap_or(Value::Null)));
            self.decoder_filler.fill(decoder_columns, position, &members, rest);
        }
    }

    pub fn finish(mut self) -> parquet::errors::Result<EncodedRowGroup> {
        self.filler.report(&mut self.counts.rest_counts);
        let [.., raw, _, _, far_times] = &self.columns[..] else { unreachable!("{OWN_COLUMNS}") };
        (self.counts.raw, self.counts.far_timestamps) = (raw.len() as u64, far_times.len() as u64);
        let columns = self.encoder.encode_columns(self.columns, self.counts.rows as usize)?;
        Ok(EncodedRowGroup { columns, counts: self.counts })
    }
}

const OWN_COLUMNS: &str = "every table has a row's own columns";

/// Fills the columns that do not depend on what the value holds.
fn push_record_columns(columns: &mut [ColumnBuilder], position: u32, row: Row<'_>, units_per_ms: i64) {
    let Row { partition, offset, record, .. } = row;
    let [partitions, offsets, times, keys, .., tombstones, headers, far_times] = columns else {
        unreachable!("{OWN_COLUMNS}")
    };
    partitions.push_integer(position, partition.into());
    offsets.push_integer(position, offset.0);
    times.push_integer(position, readable_ms(record.timestamp_ms) * units_per_ms);
    if readable_ms(record.timestamp_ms) != record.timestamp_ms {
        far_times.push_integer(position, record.timestamp_ms);
    }
    record.key.inspect(|key| keys.push_bytes(position, key));
    let (pairs, first_position) = headers.push_list(position, record.headers.len());
    for (header, position) in record.headers.iter().zip(first_position..) {
        let pair = pairs.push_struct(position);
        pair[0].push_bytes(position, header.key);
        header.value.inspect(|value| pair[1].push_bytes(position, value));
    }
    tombstones.push_boolean(position, record.value.is_none());
}

impl RowCounts {
    pub fn merge(&mut self, other: Self) {
        self.rows += other.rows;
        self.raw += other.raw;
        self.far_timestamps += other.far_timestamps;
        self.columnless += other.columnless;
        self.undecoded += other.undecoded;
        self.undecoded_example = self.undecoded_example.take().or(other.undecoded_example);
        self.rest_counts.merge(other.rest_counts);
    }

    fn add_undecoded(&mut self, Row { partition, offset, .. }: Row<'_>, error: &DecodeError) {
        self.undecoded += 1;
        self.undecoded_example.get_or_insert_with(|| format!("at offset {offset} of partition {partition}, {error}"));
    }
}
