//! Defines the table's Arrow and Parquet schema, and encodes records as row groups.

use std::io::Write;
use std::sync::Arc;

use arrow_schema::{DataType, Field as ArrowField, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, Type as Physical, ZstdLevel};
use parquet::errors::Result;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;
use serde_json::json;
use siltlog_metadata::Offset;
use siltlog_records::json::{Document, Kind, Parser};
use siltlog_segment::Record;

use super::canonical::CanonicalWriter;
use super::column::ColumnBuilder;
use super::fill::{ColumnFiller, RestCounts};
use super::layout::{ColumnPrefix, FAR_TIMESTAMP, REST, TOMBSTONE, VALUE};
use super::schema::{ColumnType, Field, ValueMode};
use super::time::readable_ms;

/// Makes the row groups and files of one table. Any number of row groups can be built at once.
pub(crate) struct TableEncoder {
    values: ValueMode,
    fields: Vec<Field>,
    schema: SchemaRef,
    file_schema: TypePtr,
    properties: WriterPropertiesPtr,
    /// The writer factories, one pair for each leaf column. A single factory would make the writers for all the leaves
    /// at once, at 200 KiB each.
    writers: Vec<LeafWriters>,
}

/// A leaf's writer factories for small row groups and for large ones. A few integers take less time and space as deltas
/// than in a dictionary.
struct LeafWriters {
    few: ArrowRowGroupWriterFactory,
    many: ArrowRowGroupWriterFactory,
}

/// Collects records into columns, and then encodes them as one row group.
pub(crate) struct RowGroupBuilder<'a> {
    encoder: &'a TableEncoder,
    columns: Vec<ColumnBuilder>,
    filler: ColumnFiller<'a>,
    parser: Parser,
    rest: CanonicalWriter,
    count: u32,
    columnless_count: u64,
    value_count: usize,
}

/// A row group whose column chunks are encoded and compressed, ready to be appended to a file.
pub(crate) struct EncodedRowGroup {
    pub columns: Vec<ArrowColumnChunk>,
    pub counts: RowCounts,
}

/// Counts what became of some records' values.
#[derive(Default)]
pub(crate) struct RowCounts {
    pub rows: u64,
    /// How many rows have a `_value`.
    pub raw: u64,
    /// How many rows have a value that is neither null nor a JSON object that could be split into columns.
    pub columnless: u64,
    pub rest_counts: RestCounts,
}

/// Under this key each file says which JSON field each column holds.
pub(super) const FIELDS_KEY: &str = "siltlog.fields";
/// Under this key each file gives its format. Files of format 1 lack it.
pub(super) const FORMAT_KEY: &str = "siltlog.format";
/// A row group of up to this many rows stores all its integers as deltas.
const FEW_ROWS: u32 = 4096;
const ZSTD_LEVEL: i32 = 3;
/// Deltas are bit-packed already, so a higher level would find little more.
const DELTAS_ZSTD_LEVEL: i32 = 1;

impl TableEncoder {
    pub fn new(values: ValueMode, fields: Vec<Field>, prefix: &ColumnPrefix) -> Result<Self> {
        let schema = Arc::new(arrow_schema(values, &fields, prefix));
        let [_, offset, ..] = prefix.names();
        let described = serde_json::to_string(&fields).expect("fields are plain data");
        let metadata = [(FIELDS_KEY, described), (FORMAT_KEY, "2".into()), ("pandas", pandas_types(&fields))];
        let common = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let deltas = common
            .clone()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(DELTAS_ZSTD_LEVEL)?))
            .set_dictionary_enabled(false)
            .set_encoding(Encoding::DELTA_BINARY_PACKED);
        let standard = common
            .set_column_dictionary_enabled(VALUE.into(), false)
            .set_key_value_metadata(Some(metadata.map(|(key, value)| KeyValue::new(key.into(), value)).into()));
        let [properties, deltas] = [standard, deltas].map(|builder| Arc::new(builder.build()));
        let (file_schema, mut writers) = (ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr(), Vec::new());
        for field in schema.fields() {
            ColumnBuilder::new(field).into_leaves(0, &mut |leaf, _| {
                let alone = Arc::new(Schema::new([leaf]));
                let converted = ArrowSchemaConverter::new().convert(&alone)?;
                let is_integer = matches!(converted.column(0).physical_type(), Physical::INT32 | Physical::INT64);
                let factory = |has_deltas: bool| {
                    let properties = if has_deltas { deltas.clone() } else { properties.clone() };
                    let model = SerializedFileWriter::new(std::io::sink(), converted.root_schema_ptr(), properties);
                    model.map(|model| ArrowRowGroupWriterFactory::new(&model, alone.clone()))
                };
                writers.push(LeafWriters { few: factory(is_integer)?, many: factory(*field.name() == offset)? });
                Ok(())
            })?;
        }
        Ok(Self { values, fields, schema, file_schema, properties, writers })
    }

    pub fn begin_file<W: Write + Send>(&self, out: W) -> Result<SerializedFileWriter<W>> {
        SerializedFileWriter::new(out, self.file_schema.clone(), self.properties.clone())
    }

    pub fn begin_row_group(&self) -> RowGroupBuilder<'_> {
        let columns = self.schema.fields().iter().map(ColumnBuilder::new).collect();
        let filler = ColumnFiller::new(&self.fields);
        let (parser, rest) = (Parser::default(), CanonicalWriter::default());
        RowGroupBuilder { encoder: self, columns, filler, parser, rest, count: 0, columnless_count: 0, value_count: 0 }
    }
}

impl RowGroupBuilder<'_> {
    /// Returns how many JSON values, at any depth, have been split into columns so far.
    pub fn value_count(&self) -> usize {
        self.value_count
    }

    pub fn push(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let (row, values) = (self.count, self.encoder.values);
        self.count += 1;
        let [partitions, offsets, times, keys, typed @ .., raw, tombstones, headers, far_times] = &mut self.columns[..]
        else {
            unreachable!("every table has a row's own columns")
        };
        partitions.push_integer(row, partition.into());
        offsets.push_integer(row, offset.0);
        times.push_integer(row, readable_ms(record.timestamp_ms));
        if readable_ms(record.timestamp_ms) != record.timestamp_ms {
            far_times.push_integer(row, record.timestamp_ms);
        }
        record.key.inspect(|key| keys.push_bytes(row, key));
        let (pairs, first_position) = headers.push_list(row, record.headers.len());
        for (header, position) in record.headers.iter().zip(first_position..) {
            let pair = pairs.push_struct(position);
            pair[0].push_bytes(position, header.key);
            header.value.inspect(|value| pair[1].push_bytes(position, value));
        }
        tombstones.push_boolean(row, record.value.is_none());

        let Some(value) = record.value else { return };
        let [typed @ .., rests] = typed else { return raw.push_bytes(row, value) };
        match self.parser.parse_document(value) {
            Some(Document { root, has_half_pair }) if root.kind() == Kind::Object => {
                self.value_count += root.value_count();
                self.rest.text.clear();
                if self.filler.fill(typed, row, root, &mut self.rest) {
                    rests.push_bytes(row, &self.rest.text);
                }
                // No column can show a name that comes twice, or half a surrogate pair, so `_value` keeps the original
                // too.
                if std::mem::take(&mut self.rest.has_repeats) || has_half_pair {
                    raw.push_bytes(row, value);
                }
            }
            other => {
                self.columnless_count += 1;
                match other.filter(|other| values == ValueMode::Json && !other.has_half_pair) {
                    Some(other) => rests.push_bytes(row, other.root.text()),
                    None => raw.push_bytes(row, value),
                }
            }
        }
    }

    /// Encodes the columns one leaf at a time, since each writer holds megabytes while it works.
    pub fn finish(self) -> Result<EncodedRowGroup> {
        let (mut rest_counts, mut chunks) = (RestCounts::default(), Vec::new());
        self.filler.report("", &mut rest_counts);
        let [.., raw, _, _, _] = &self.columns[..] else { unreachable!("every table has a row's own columns") };
        let (rows, raw, columnless) = (self.count.into(), raw.len() as u64, self.columnless_count);
        for column in self.columns {
            column.into_leaves(self.count as usize, &mut |field, array| {
                let LeafWriters { few, many } = &self.encoder.writers[chunks.len()];
                let mut writer = if self.count <= FEW_ROWS { few } else { many }.create_column_writers(0)?.remove(0);
                compute_leaves(&field, &array)?.iter().try_for_each(|leaf| writer.write(leaf))?;
                chunks.push(writer.close()?);
                Ok(())
            })?;
        }
        Ok(EncodedRowGroup { columns: chunks, counts: RowCounts { rows, raw, columnless, rest_counts } })
    }
}

impl RowCounts {
    pub fn merge(&mut self, other: Self) {
        self.rows += other.rows;
        self.raw += other.raw;
        self.columnless += other.columnless;
        self.rest_counts.merge(other.rest_counts);
    }
}

/// Returns the value under `key` in a file's key-value metadata.
pub(crate) fn metadata_value<'a>(metadata: &'a ParquetMetaData, key: &str) -> Option<&'a str> {
    metadata.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?.value.as_deref()
}

pub(super) fn arrow_schema(values: ValueMode, fields: &[Field], prefix: &ColumnPrefix) -> Schema {
    let [partition, offset, time, key, headers] = prefix.names();
    let bytes = |name: &str| ArrowField::new(name, DataType::Binary, true);
    let header = DataType::Struct(vec![bytes("key"), bytes("value")].into());
    let mut columns = vec![
        ArrowField::new(partition, DataType::Int32, false),
        ArrowField::new(offset, DataType::Int64, false),
        ArrowField::new(time, timestamp(TimeUnit::Millisecond), false),
        bytes(&key),
    ];
    columns.extend(fields.iter().map(arrow_field));
    columns.extend((values != ValueMode::Raw).then(|| ArrowField::new(REST, DataType::Utf8, true)));
    columns.extend([
        bytes(VALUE),
        ArrowField::new(TOMBSTONE, DataType::Boolean, false),
        ArrowField::new(headers, list(header), false),
        ArrowField::new(FAR_TIMESTAMP, DataType::Int64, true),
    ]);
    Schema::new(columns)
}

/// Returns the `pandas` metadata that gives integer columns a nullable type. Without it, pandas turns integers into
/// floats as soon as one is null, which rounds ids.
fn pandas_types(fields: &[Field]) -> String {
    let integers = fields.iter().filter(|field| field.kind == ColumnType::Int64).map(|Field { column, .. }| {
        json!({"name": column, "field_name": column, "pandas_type": "int64", "numpy_type": "Int64", "metadata": null})
    });
    json!({"index_columns": [], "columns": Vec::from_iter(integers)}).to_string()
}

fn arrow_field(field: &Field) -> ArrowField {
    ArrowField::new(&field.column, data_type(&field.kind), true)
}

fn data_type(kind: &ColumnType) -> DataType {
    match kind {
        ColumnType::Boolean => DataType::Boolean,
        ColumnType::Int32 => DataType::Int32,
        ColumnType::Int64 => DataType::Int64,
        ColumnType::Double => DataType::Float64,
        ColumnType::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
        ColumnType::String | ColumnType::Json => DataType::Utf8,
        ColumnType::Date => DataType::Date32,
        ColumnType::Timestamp
        | ColumnType::TruncatedTimestamp
        | ColumnType::EpochS
        | ColumnType::EpochMs
        | ColumnType::EpochUs
        | ColumnType::TruncatedEpochNs => timestamp(TimeUnit::Microsecond),
        ColumnType::TimestampNs | ColumnType::EpochNs => timestamp(TimeUnit::Nanosecond),
        ColumnType::List(element) => list(data_type(element)),
        ColumnType::Struct(fields) => DataType::Struct(fields.iter().map(arrow_field).collect()),
    }
}

fn timestamp(unit: TimeUnit) -> DataType {
    DataType::Timestamp(unit, Some("UTC".into()))
}

fn list(element: DataType) -> DataType {
    DataType::List(ArrowField::new("element", element, true).into())
}
