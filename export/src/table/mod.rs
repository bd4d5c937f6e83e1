//! Converts records to the columns of a table, and back. It does no I/O.
//!
//! Invariant: a row holds its whole record. What a column cannot hold exactly is kept in `_rest` or `_value`. For a
//! value that has a schema, that means its JSON form.
//!
//! Invariant: a row depends on what its JSON means and not on how it was spelled. So a record that is taken out of one
//! table and put into another gets the row that it would have got straight from the log.

mod canonical;
mod cell;
mod column;
mod declared;
mod decode;
mod encode;
mod fill;
mod fill_typed;
mod layout;
mod names;
mod number;
mod pin_check;
mod pins;
mod row;
mod row_group;
mod schema;
mod schemas_met;
mod stats;
mod time;

pub(crate) use canonical::CanonicalWriter;
pub(crate) use declared::{DeclaredTypes, MIXED_KINDS};
pub use decode::RowReader;
pub(crate) use encode::{EncodedRowGroup, RUN_KEY, TableEncoder, metadata_value};
pub(crate) use fill::RestCounts;
pub use layout::{ColumnPrefix, Partitioning};
pub(crate) use layout::{Period, TableLayout};
pub(crate) use pin_check::{PinCheck, PinCounter};
pub use pins::{MAX_SCHEMA_BYTES, Pins, SchemaError};
pub(crate) use row::{Row, RowDecoder, RowDecoding, RowValue, TypedRow};
pub(crate) use row_group::{RowCounts, RowGroupBuilder};
#[cfg(test)]
pub(crate) use schema::ColumnType;
pub(crate) use schema::{Field, count_columns};
pub use schema::{MAX_COLUMNS, ValueMode};
pub(crate) use schemas_met::LongCounts;
pub(crate) use stats::FieldStats;
