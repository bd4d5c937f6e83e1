//! The table's layout in Arrow and Parquet, and its row groups.

use std::io::Write;
use std::sync::Arc;

use arrow_schema::{DataType, Field as ArrowField, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, Type as Physical, ZstdLevel};
use parquet::errors::Result;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;
use siltlog_segment::Record;

use super::column::Column;
use super::fill::{Filler, Leftovers, Rest};
use super::schema::{Field, Type, Values, own};
use super::time::readable_ms;
use siltlog_records::json::{Kind, Parser};

/// Makes row groups, any number at once, and the files that they go in.
pub(crate) struct Encoder {
    values: Values,
    fields: Vec<Field>,
    schema: SchemaRef,
    file_schema: TypePtr,
    properties: WriterPropertiesPtr,
    /// One for each leaf. A single one would make all their writers at once, at 200 KiB each.
    writers: Vec<Writers>,
}

/// For a leaf with few values and with many. A few integers take less time and room as deltas than in a dictionary.
struct Writers {
    few: ArrowRowGroupWriterFactory,
    many: ArrowRowGroupWriterFactory,
}

pub(crate) struct Rows<'a> {
    encoder: &'a Encoder,
    columns: Vec<Column>,
    filler: Filler<'a>,
    parser: Parser,
    rest: Rest,
    count: u32,
    value_count: usize,
}

pub(crate) struct RowGroup {
    pub columns: Vec<ArrowColumnChunk>,
    pub row_count: u64,
    /// The rows that have a `_value`.
    pub raw_count: u64,
    pub leftovers: Leftovers,
}

/// Under this key each file says which JSON field each column holds.
const FIELDS_KEY: &str = "siltlog.fields";
const FEW_ROWS: u32 = 4096;
const ZSTD_LEVEL: i32 = 3;
/// Deltas are packed already, and leave little for a search to find.
const DELTAS_ZSTD_LEVEL: i32 = 1;

impl Encoder {
    pub fn new(values: Values, fields: Vec<Field>) -> Result<Self> {
        let bytes = |name| ArrowField::new(name, DataType::Binary, true);
        let header = DataType::Struct(vec![bytes("key"), bytes("value")].into());
        let mut columns = vec![
            ArrowField::new(own::PARTITION, DataType::Int32, false),
            ArrowField::new(own::OFFSET, DataType::Int64, false),
            ArrowField::new(own::TIMESTAMP, timestamp(TimeUnit::Millisecond), false),
            bytes(own::KEY),
        ];
        columns.extend(fields.iter().map(arrow_field));
        columns.extend((values != Values::Raw).then(|| ArrowField::new(own::REST, DataType::Utf8, true)));
        columns.extend([
            bytes(own::VALUE),
            ArrowField::new(own::TOMBSTONE, DataType::Boolean, false),
            ArrowField::new(own::HEADERS, list(header), false),
            ArrowField::new(own::FAR_TIMESTAMP, DataType::Int64, true),
        ]);
        let schema = Arc::new(Schema::new(columns));
        let described = serde_json::to_string(&fields).expect("fields are plain data");
        let common = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let deltas = common
            .clone()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(DELTAS_ZSTD_LEVEL)?))
            .set_dictionary_enabled(false)
            .set_encoding(Encoding::DELTA_BINARY_PACKED);
        let usual = common
            .set_column_dictionary_enabled(own::VALUE.into(), false)
            .set_key_value_metadata(Some(vec![KeyValue::new(FIELDS_KEY.into(), described)]));
        let [properties, deltas] = [usual, deltas].map(|builder| Arc::new(builder.build()));
        let (file_schema, mut writers) = (ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr(), Vec::new());
        for field in schema.fields() {
            Column::new(field).into_leaves(0, &mut |leaf, _| {
                let alone = Arc::new(Schema::new([leaf]));
                let converted = ArrowSchemaConverter::new().convert(&alone)?;
                let is_integer = matches!(converted.column(0).physical_type(), Physical::INT32 | Physical::INT64);
                let factory = |has_deltas: bool| {
                    let properties = if has_deltas { deltas.clone() } else { properties.clone() };
                    let model = SerializedFileWriter::new(std::io::sink(), converted.root_schema_ptr(), properties);
                    model.map(|model| ArrowRowGroupWriterFactory::new(&model, alone.clone()))
                };
                writers.push(Writers { few: factory(is_integer)?, many: factory(field.name() == own::OFFSET)? });
                Ok(())
            })?;
        }
        Ok(Self { values, fields, schema, file_schema, properties, writers })
    }

    pub fn begin_file<W: Write + Send>(&self, out: W) -> Result<SerializedFileWriter<W>> {
        SerializedFileWriter::new(out, self.file_schema.clone(), self.properties.clone())
    }

    pub fn begin_rows(&self) -> Rows<'_> {
        let columns = self.schema.fields().iter().map(Column::new).collect();
        let filler = Filler::new(&self.fields);
        let (parser, rest) = (Parser::default(), Rest::default());
        Rows { encoder: self, columns, filler, parser, rest, count: 0, value_count: 0 }
    }
}

impl Rows<'_> {
    /// Of the JSON values that were taken apart, at any depth.
    pub fn value_count(&self) -> usize {
        self.value_count
    }

    pub fn push(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        let (row, values) = (self.count, self.encoder.values);
        self.count += 1;
        let [partitions, offsets, times, keys, typed @ .., raw, tombstones, headers, far_times] = &mut self.columns[..]
        else {
            unreachable!("every table has a row's own columns")
        };
        partitions.push_integer(row, partition.into());
        offsets.push_integer(row, offset);
        times.push_integer(row, readable_ms(record.timestamp_ms));
        if readable_ms(record.timestamp_ms) != record.timestamp_ms {
            far_times.push_integer(row, record.timestamp_ms);
        }
        record.key.inspect(|key| keys.push_bytes(row, key));
        let (pairs, first_place) = headers.push_list(row, record.headers.len());
        for (header, place) in record.headers.iter().zip(first_place..) {
            let pair = pairs.push_struct(place);
            pair[0].push_bytes(place, header.key);
            header.value.inspect(|value| pair[1].push_bytes(place, value));
        }
        tombstones.push_boolean(row, record.value.is_none());

        let Some(value) = record.value else { return };
        let [typed @ .., rests] = typed else { return raw.push_bytes(row, value) };
        match self.parser.parse(value) {
            Some(object) if object.kind() == Kind::Object => {
                self.value_count += object.weight();
                self.rest.json.clear();
                if self.filler.fill(typed, row, object, &mut self.rest) {
                    rests.push_bytes(row, &self.rest.json);
                }
                if std::mem::take(&mut self.rest.has_repeats) {
                    raw.push_bytes(row, value);
                }
            }
            Some(other) if values == Values::Json => rests.push_bytes(row, other.text()),
            _ => raw.push_bytes(row, value),
        }
    }

    /// One leaf at a time, since each writer holds megabytes while it works.
    pub fn finish(self) -> Result<RowGroup> {
        let (mut leftovers, mut chunks) = (Leftovers::default(), Vec::new());
        self.filler.report("", &mut leftovers);
        let [.., raw, _, _, _] = &self.columns[..] else { unreachable!("every table has a row's own columns") };
        let raw_count = raw.len() as u64;
        for column in self.columns {
            column.into_leaves(self.count as usize, &mut |field, array| {
                let Writers { few, many } = &self.encoder.writers[chunks.len()];
                let mut writer = if self.count <= FEW_ROWS { few } else { many }.create_column_writers(0)?.remove(0);
                compute_leaves(&field, &array)?.iter().try_for_each(|leaf| writer.write(leaf))?;
                chunks.push(writer.close()?);
                Ok(())
            })?;
        }
        Ok(RowGroup { columns: chunks, row_count: self.count.into(), raw_count, leftovers })
    }
}

fn arrow_field(field: &Field) -> ArrowField {
    ArrowField::new(&field.column, data_type(&field.kind), true)
}

fn data_type(kind: &Type) -> DataType {
    match kind {
        Type::Boolean => DataType::Boolean,
        Type::Int32 => DataType::Int32,
        Type::Int64 => DataType::Int64,
        Type::Double => DataType::Float64,
        Type::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
        Type::String | Type::Json => DataType::Utf8,
        Type::Date => DataType::Date32,
        Type::Timestamp | Type::EpochS | Type::EpochMs | Type::EpochUs => timestamp(TimeUnit::Microsecond),
        Type::TimestampNs | Type::EpochNs => timestamp(TimeUnit::Nanosecond),
        Type::List(element) => list(data_type(element)),
        Type::Struct(fields) => DataType::Struct(fields.iter().map(arrow_field).collect()),
    }
}

fn timestamp(unit: TimeUnit) -> DataType {
    DataType::Timestamp(unit, Some("UTC".into()))
}

fn list(element: DataType) -> DataType {
    DataType::List(ArrowField::new("element", element, true).into())
}
