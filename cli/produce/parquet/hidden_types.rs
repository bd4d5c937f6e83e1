//! Refuses columns of types that Parquet lacks. Their writers store bare numbers or bytes and keep the meaning in an
//! embedded Arrow schema, so the values would be misread.

use anyhow::{Result, bail};
use arrow_ipc::{Field, Type};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::file::metadata::ParquetMetaData;

/// Fails if the file's Arrow schema has such a type. The schema is walked in its stored form, since the library panics
/// when it converts a type that it lacks.
pub fn check(footer: &ParquetMetaData) -> Result<()> {
    let mut pairs = footer.file_metadata().key_value_metadata().into_iter().flatten();
    let encoded = pairs.find(|pair| pair.key == ARROW_SCHEMA_META_KEY).and_then(|pair| pair.value.as_ref());
    let bytes = encoded.and_then(|text| base64_simd::STANDARD.decode_to_vec(text).ok()).unwrap_or_default();
    // A continuation marker and a length come first.
    let message = bytes.get(8..).and_then(|bytes| arrow_ipc::root_as_message(bytes).ok());
    let fields = message.and_then(|message| message.header_as_schema()?.fields());
    fields.into_iter().flatten().try_for_each(check_field)
}

fn check_field(field: Field<'_>) -> Result<()> {
    let is_period = field.custom_metadata().into_iter().flatten().any(|pair| pair.value() == Some("pandas.period"));
    let what = match field.type_type() {
        Type::Duration => "durations",
        Type::Int if field.type_as_int().is_some_and(|int| int.bitWidth() > 64) => "integers of 128 bits",
        _ if is_period => "periods",
        _ => return field.children().into_iter().flatten().try_for_each(check_field),
    };
    let name = field.name().unwrap_or_default();
    bail!("its column {name:?} has {what}, which produce does not read; write it as text or as a usual number")
}
