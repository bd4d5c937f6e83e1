//! Turns the rows of an exported file back into records.

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type};
use arrow_array::types::{TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{DataType, TimeUnit};
use base64_simd::STANDARD;
use chrono::{DateTime, NaiveDate};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::file::metadata::ParquetMetaData;
use siltlog_metadata::Offset;
use siltlog_records::decode::Part;
use siltlog_records::json::{Json, Kind, Parser};
use siltlog_segment::Record;

use super::canonical::quote;
use super::declared::{CHANGE, DECODED_KEY, SCHEMA_ID, SCHEMA_NAME};
use super::encode::{FIELDS_KEY, FORMAT_KEY, arrow_schema, metadata_value};
use super::layout::ColumnPrefix;
use super::number::{Decimal, write_double};
use super::record_columns::{RecordColumns, bytes, damaged};
use super::row::{Row, StoredDecoding};
use super::schema::{ColumnType, Field, ValueMode, split_fields};
use super::time::canonical_text;
use crate::ExportError;

/// Rebuilds records from one file's rows. The partition, offset, timestamp, key and headers come back exactly, and the
/// value as equivalent JSON. A value that had a schema comes back as its JSON form.
pub struct RowReader {
    fields: Vec<Field>,
    has_rest: bool,
    is_format_1: bool,
    parser: Parser,
    value: ValueWriter,
    key: ValueWriter,
    change: ValueWriter,
}

/// Writes a record's value as JSON, from its columns and `_rest`.
#[derive(Default)]
struct ValueWriter {
    text: Vec<u8>,
    /// Set once a row has had a value in `_rest` or `_value` that a column might hold.
    has_unplaced_values: bool,
}

impl RowReader {
    /// Returns `None` if no export wrote the file, and an error if its columns are not those that its metadata
    /// describes.
    pub fn of(metadata: &ParquetMetaData) -> Option<Result<Self, ExportError>> {
        metadata_value(metadata, FIELDS_KEY).map(|described| Self::new(metadata, described))
    }

    fn new(metadata: &ParquetMetaData, described: &str) -> Result<Self, ExportError> {
        let fields: Vec<Field> = serde_json::from_str(described).map_err(|error| damaged(&error.to_string()))?;
        let file = metadata.file_metadata();
        let found = parquet_to_arrow_schema(file.schema_descr(), None).map_err(ExportError::Decode)?;
        let unit = match found.fields().get(2).map(|times| times.data_type()) {
            Some(DataType::Timestamp(TimeUnit::Microsecond, _)) => TimeUnit::Microsecond,
            _ => TimeUnit::Millisecond,
        };
        let is_laid_out_for = |values: &ValueMode| {
            let expected = arrow_schema(*values, &fields, &ColumnPrefix::default(), unit);
            let mut pairs = expected.fields().iter().zip(found.fields());
            expected.fields().len() == found.fields().len()
                && pairs.all(|(expected, found)| expected.data_type().equals_datatype(found.data_type()))
        };
        let values = [ValueMode::Auto, ValueMode::Raw].into_iter().find(is_laid_out_for);
        let has_rest = values.ok_or_else(|| damaged("its columns are not those that it describes"))? == ValueMode::Auto;
        let is_format_1 = metadata_value(metadata, FORMAT_KEY).is_none();
        let (value, key, change) = Default::default();
        Ok(Self { fields, has_rest, is_format_1, parser: Parser::default(), value, key, change })
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// Whether the file is of format 1, whose rules leave more values out of their columns than those of format 2.
    pub fn is_format_1(&self) -> bool {
        self.is_format_1
    }

    pub fn has_unplaced_values(&self) -> bool {
        self.value.has_unplaced_values
    }

    /// Whether some of the file's values may have been decoded with a schema.
    pub fn has_decoded_values(&self) -> bool {
        split_fields(&self.fields).1.iter().any(|field| field.name == SCHEMA_NAME)
    }

    /// Gives `visit` each row's partition, offset and record. `batch` must have all of the file's columns.
    pub fn for_each<E: From<ExportError>>(
        &mut self,
        batch: &RecordBatch,
        mut visit: impl FnMut(u32, Offset, &Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.for_each_row(batch, |Row { partition, offset, record, stored }| {
            if stored.schema.is_none() {
                return visit(partition, offset, record);
            }
            // The value is now JSON, so a consumer must not be told to read it with that schema.
            let mut record = record.clone();
            record.headers.retain(|header| header.key != Part::Value.header_name());
            visit(partition, offset, &record)
        })
    }

    pub fn for_each_row<E: From<ExportError>>(
        &mut self,
        batch: &RecordBatch,
        mut visit: impl FnMut(Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let [_, _, _, _, typed @ .., raw, tombstones, _, _] = batch.columns() else {
            return Err(damaged("it lacks a row's own columns").into());
        };
        let rests = typed.last().filter(|_| self.has_rest).map(|rests| rests.as_string::<i32>());
        let (fields, decoder_fields) = split_fields(&self.fields);
        let [schema_ids, schema_names, decoded_keys, changes] = [SCHEMA_ID, SCHEMA_NAME, DECODED_KEY, CHANGE]
            .map(|name| decoder_fields.iter().zip(&typed[fields.len()..]).find(|(field, _)| field.name == name));
        let own = RecordColumns::of(batch)?;
        for row in 0..batch.num_rows() {
            let value = if tombstones.as_boolean().value(row) {
                None
            } else if let Some(raw) = bytes(raw, row) {
                self.value.has_unplaced_values |=
                    self.parser.parse(raw).is_some_and(|json| json.kind() == Kind::Object);
                Some(raw)
            } else {
                let rest = rests.filter(|rests| rests.is_valid(row)).map(|rests| rests.value(row).as_bytes());
                match rest
                    .map(|rest| self.parser.parse(rest).ok_or_else(|| damaged("_rest is not JSON")))
                    .transpose()?
                {
                    Some(other) if other.kind() != Kind::Object => rest,
                    rest => {
                        self.value.text.clear();
                        self.value.object(fields, typed, row, rest)?;
                        Some(&self.value.text[..])
                    }
                }
            };
            let (partition, offset, record) = own.record(row, value);
            let [id, name, key, change] = [schema_ids, schema_names, decoded_keys, changes]
                .map(|found| found.filter(|(_, column)| column.is_valid(row)));
            let id = id.and_then(|(_, ids)| Some(ids.as_primitive_opt::<Int32Type>()?.value(row)));
            let schema = name.and_then(|(_, names)| Some((id, names.as_string_opt::<i32>()?.value(row))));
            self.key.text.clear();
            key.map(|(field, keys)| self.key.cell(&field.kind, keys, row)).transpose()?;
            self.change.text.clear();
            change.map(|(field, changes)| self.change.cell(&field.kind, changes, row)).transpose()?;
            let (key, change) = (key.map(|_| &self.key.text[..]), change.map(|_| &self.change.text[..]));
            let stored = StoredDecoding { schema, key, change };
            visit(Row { partition, offset, record: &record, stored })?;
        }
        Ok(())
    }
}

impl ValueWriter {
    /// Writes an object of the columns that are not null, with `rest` laid over them.
    fn object(
        &mut self,
        fields: &[Field],
        columns: &[ArrayRef],
        row: usize,
        rest: Option<Json<'_>>,
    ) -> Result<(), ExportError> {
        let mut rest_members =
            Vec::from_iter(rest.into_iter().flat_map(Json::children).map(|member| (member.name(), member)));
        self.text.push(b'{');
        for (field, column) in fields.iter().zip(columns) {
            let at = rest_members.iter().position(|(name, _)| name.as_deref() == Some(&field.name));
            let (other, is_in_column) = (at.map(|at| rest_members.remove(at).1), column.is_valid(row));
            match (other, &field.kind) {
                (None, _) if !is_in_column => {}
                (None, kind) => self.name(&field.name).cell(kind, column, row)?,
                (Some(other), ColumnType::Struct(fields)) if is_in_column && other.kind() == Kind::Object => {
                    self.name(&field.name).object(fields, column.as_struct().columns(), row, Some(other))?;
                }
                (Some(other), _) => {
                    self.has_unplaced_values |=
                        !other.is_null_or_empty() && (!is_in_column || other.kind() == Kind::Array);
                    self.name(&field.name).text.extend_from_slice(other.text());
                }
            }
        }
        for (name, other) in rest_members {
            self.has_unplaced_values |= !other.is_null_or_empty();
            self.name(&name.unwrap_or_default()).text.extend_from_slice(other.text());
        }
        self.text.push(b'}');
        Ok(())
    }

    fn name(&mut self, name: &str) -> &mut Self {
        if self.text.last() != Some(&b'{') {
            self.text.push(b',');
        }
        quote(name, &mut self.text);
        self.text.push(b':');
        self
    }

    fn cell(&mut self, kind: &ColumnType, column: &ArrayRef, row: usize) -> Result<(), ExportError> {
        let out = &mut self.text;
        let micros = || column.as_primitive::<TimestampMicrosecondType>().value(row);
        let nanos = || column.as_primitive::<TimestampNanosecondType>().value(row);
        let number = |out: &mut Vec<u8>, value: i64, scale| Decimal::from_scaled(value.into(), scale).write(out);
        let out_of_range = || damaged("a date or a time is out of range");
        match kind {
            _ if column.is_null(row) => out.extend_from_slice(b"null"),
            ColumnType::Boolean => {
                out.extend_from_slice(if column.as_boolean().value(row) { b"true" } else { b"false" })
            }
            ColumnType::Int32 => number(out, column.as_primitive::<Int32Type>().value(row).into(), 0),
            ColumnType::Int64 => {
                write!(out, "{}", column.as_primitive::<Int64Type>().value(row)).expect("a vector takes any write")
            }
            ColumnType::Float => write_double(column.as_primitive::<Float32Type>().value(row).into(), out),
            ColumnType::Double => write_double(column.as_primitive::<Float64Type>().value(row), out),
            ColumnType::Decimal { scale, .. } => {
                Decimal::from_scaled(column.as_primitive::<Decimal128Type>().value(row), (*scale).into()).write(out);
            }
            ColumnType::String => quote(column.as_string::<i32>().value(row), out),
            ColumnType::Bytes => quote(&STANDARD.encode_to_string(column.as_binary::<i32>().value(row)), out),
            ColumnType::Json => out.extend_from_slice(column.as_string::<i32>().value(row).as_bytes()),
            ColumnType::Date => {
                let date = NaiveDate::from_epoch_days(column.as_primitive::<Date32Type>().value(row));
                quote(&date.ok_or_else(out_of_range)?.to_string(), out);
            }
            ColumnType::Timestamp | ColumnType::TruncatedTimestamp | ColumnType::LocalTimestamp => {
                let time = DateTime::from_timestamp_micros(micros()).ok_or_else(out_of_range)?;
                quote(&canonical_text(time, *kind != ColumnType::LocalTimestamp), out);
            }
            ColumnType::TimestampNs => quote(&canonical_text(DateTime::from_timestamp_nanos(nanos()), true), out),
            ColumnType::EpochS => number(out, micros(), 6),
            ColumnType::EpochMs => number(out, micros(), 3),
            ColumnType::EpochUs => number(out, micros(), 0),
            ColumnType::TruncatedEpochNs => number(out, micros(), -3),
            ColumnType::EpochNs => number(out, nanos(), 0),
            ColumnType::List(element) => {
                let lists = column.as_list::<i32>();
                let [first, end] = [row, row + 1].map(|row| lists.value_offsets()[row] as usize);
                out.push(b'[');
                for at in first..end {
                    self.text.extend((at > first).then_some(b','));
                    self.cell(element, lists.values(), at)?;
                }
                self.text.push(b']');
            }
            ColumnType::Map(value) => {
                let maps = column.as_map();
                let [first, end] = [row, row + 1].map(|row| maps.value_offsets()[row] as usize);
                out.push(b'{');
                for at in first..end {
                    self.name(maps.keys().as_string::<i32>().value(at)).cell(value, maps.values(), at)?;
                }
                self.text.push(b'}');
            }
            ColumnType::Struct(fields) => self.object(fields, column.as_struct().columns(), row, None)?,
        }
        Ok(())
    }
}
