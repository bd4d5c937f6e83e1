//! Defines the table's Arrow and Parquet schema, and encodes columns as row groups.

use std::io::Write;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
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

use super::column::{ColumnBuilder, Leaf, map_entries};
use super::layout::{ColumnPrefix, FAR_TIMESTAMP, REST, TOMBSTONE, VALUE};
use super::row_group::RowCounts;
use super::schema::{ColumnType, Field, ValueMode};

/// Makes the row groups and files of one table. Any number of row groups can be built at once.
pub struct TableEncoder {
    pub(super) values: ValueMode,
    pub(super) fields: Vec<Field>,
    pub(super) schema: SchemaRef,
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

/// A row group whose column chunks are encoded and compressed, ready to be appended to a file.
pub struct EncodedRowGroup {
    pub columns: Vec<ArrowColumnChunk>,
    pub counts: RowCounts,
}

/// Under this key each file says which JSON field each column holds.
pub(super) const FIELDS_KEY: &str = "siltlog.fields";
/// Under this key each file gives its format. Files of format 1 lack it.
pub(super) const FORMAT_KEY: &str = "siltlog.format";
/// Under this key each file gives the number of the run that it was staged for. Files of format 1 lack it.
pub const RUN_KEY: &str = "siltlog.run";
/// A row group of up to this many rows stores all its integers as deltas.
const FEW_ROWS: usize = 4096;
pub(crate) const ZSTD_LEVEL: i32 = 3;
/// Deltas are bit-packed already, so a higher level would find little more.
const DELTAS_ZSTD_LEVEL: i32 = 1;

impl TableEncoder {
    pub fn new(values: ValueMode, fields: Vec<Field>, prefix: &ColumnPrefix) -> Result<Self> {
        let schema = arrow_schema(values, &fields, prefix, TimeUnit::Millisecond);
        Self::with_schema(values, fields, schema, true)
    }

    /// `schema` is what [`arrow_schema`] gives for `fields`, with any metadata added. Without `has_deltas`, the files
    /// use no encoding that older readers of Iceberg tables refuse.
    pub fn with_schema(values: ValueMode, fields: Vec<Field>, schema: Schema, has_deltas: bool) -> Result<Self> {
        let (offset, schema) = (schema.field(1).name().clone(), Arc::new(schema));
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
            .set_column_dictionary_enabled(offset.as_str().into(), false)
            .set_key_value_metadata(Some(metadata.map(|(key, value)| KeyValue::new(key.into(), value)).into()));
        let [properties, deltas] = [standard, deltas].map(|builder| Arc::new(builder.build()));
        let (file_schema, mut writers) = (ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr(), Vec::new());
        for field in schema.fields() {
            ColumnBuilder::new(field).into_leaves(0, &mut |leaf| {
                let alone = Arc::new(Schema::new([leaf.field]));
                let converted = ArrowSchemaConverter::new().convert(&alone)?;
                // A map's values share their factory with its keys, which come first and cannot be deltas.
                let is_integer = matches!(converted.column(0).physical_type(), Physical::INT32 | Physical::INT64);
                let factory = |wants_deltas: bool| {
                    let properties = if has_deltas && wants_deltas { deltas.clone() } else { properties.clone() };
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

    /// Whether a file has exactly these columns, for the same fields.
    pub fn has_columns_of(&self, file: &ParquetMetaData) -> bool {
        let described = |pairs: Option<&Vec<KeyValue>>| pairs?.iter().find(|pair| pair.key == FIELDS_KEY).cloned();
        file.file_metadata().schema().get_fields() == self.file_schema.get_fields()
            && described(file.file_metadata().key_value_metadata()) == described(self.properties.key_value_metadata())
    }

    /// Encodes the columns one leaf at a time, since each writer holds megabytes while it works.
    pub(super) fn encode_columns(&self, columns: Vec<ColumnBuilder>, rows: usize) -> Result<Vec<ArrowColumnChunk>> {
        let mut chunks = Vec::new();
        for column in columns {
            column.into_leaves(rows, &mut |Leaf { field, array, index }| {
                let LeafWriters { few, many } = &self.writers[chunks.len()];
                let mut writer = if rows <= FEW_ROWS { few } else { many }.create_column_writers(0)?.remove(index);
                writer.write(&compute_leaves(&field, &array)?[index])?;
                let mut chunk = writer.close()?;
                drop_bounds_if_nan(&mut chunk, &array)?;
                chunks.push(chunk);
                Ok(())
            })?;
        }
        Ok(chunks)
    }
}

/// Parquet's least and greatest value leave NaN out, so DuckDB and pyarrow would skip a NaN that matches a filter.
fn drop_bounds_if_nan(chunk: &mut ArrowColumnChunk, array: &ArrayRef) -> Result<()> {
    let metadata = &mut chunk.close_mut().metadata;
    if matches!(metadata.column_type(), Physical::FLOAT | Physical::DOUBLE) && has_nan(array) {
        *metadata = metadata.clone().into_builder().clear_statistics().build()?;
    }
    Ok(())
}

/// Whether there is a NaN in the last leaf of `array`.
fn has_nan(array: &ArrayRef) -> bool {
    match array.data_type() {
        DataType::Float32 => array.as_primitive::<Float32Type>().values().iter().any(|value| value.is_nan()),
        DataType::Float64 => array.as_primitive::<Float64Type>().values().iter().any(|value| value.is_nan()),
        DataType::List(_) => has_nan(array.as_list::<i32>().values()),
        DataType::Map(..) => has_nan(array.as_map().values()),
        DataType::Struct(_) => array.as_struct().columns().last().is_some_and(has_nan),
        _ => false,
    }
}

/// Returns the value under `key` in a file's key-value metadata.
pub fn metadata_value<'a>(metadata: &'a ParquetMetaData, key: &str) -> Option<&'a str> {
    metadata.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?.value.as_deref()
}

/// The columns of a file with these fields. `unit` is that of the records' own timestamps.
pub fn arrow_schema(values: ValueMode, fields: &[Field], prefix: &ColumnPrefix, unit: TimeUnit) -> Schema {
    let [partition, offset, time, key, headers] = prefix.names();
    let bytes = |name: &str| ArrowField::new(name, DataType::Binary, true);
    let header = DataType::Struct(vec![bytes("key"), bytes("value")].into());
    let mut columns = vec![
        ArrowField::new(partition, DataType::Int32, false),
        ArrowField::new(offset, DataType::Int64, false),
        ArrowField::new(time, timestamp(unit), false),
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
        ColumnType::Float => DataType::Float32,
        ColumnType::Double => DataType::Float64,
        ColumnType::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
        ColumnType::String | ColumnType::Json => DataType::Utf8,
        ColumnType::Bytes => DataType::Binary,
        ColumnType::Date => DataType::Date32,
        ColumnType::LocalTimestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
        ColumnType::Timestamp
        | ColumnType::TruncatedTimestamp
        | ColumnType::EpochS
        | ColumnType::EpochMs
        | ColumnType::EpochUs
        | ColumnType::TruncatedEpochNs => timestamp(TimeUnit::Microsecond),
        ColumnType::TimestampNs | ColumnType::EpochNs => timestamp(TimeUnit::Nanosecond),
        ColumnType::List(element) => list(data_type(element)),
        ColumnType::Map(value) => DataType::Map(map_entries(data_type(value)), false),
        ColumnType::Struct(fields) => DataType::Struct(fields.iter().map(arrow_field).collect()),
    }
}

fn timestamp(unit: TimeUnit) -> DataType {
    DataType::Timestamp(unit, Some("UTC".into()))
}

fn list(element: DataType) -> DataType {
    DataType::List(ArrowField::new("element", element, true).into())
}
