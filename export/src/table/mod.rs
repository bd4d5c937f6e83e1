//! Converts records to the columns of a table, and back. It does no I/O.
//!
//! Invariant: a row holds its whole record. What a column cannot hold exactly is kept in `_rest` or `_value`. For a
//! value that has a schema, that means its JSON form.
//!
//! Invariant: a row depends on what its JSON means and not on how it was spelled. So a record that is taken out of one
//! table and put into another gets the row that it would have got straight from the log.

mod canonical;
mod cell;
mod change;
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
mod record_columns;
mod row;
mod row_group;
mod schema;
mod schemas_met;
mod stats;
mod time;

pub use canonical::CanonicalWriter;
pub use change::RowChange;
pub use declared::{CHANGE, DECODED_KEY, DeclaredTypes, MIXED_KINDS, SCHEMA_ID, SCHEMA_NAME};
pub use decode::RowReader;
pub(crate) use encode::ZSTD_LEVEL;
pub use encode::{EncodedRowGroup, RUN_KEY, TableEncoder, arrow_schema, metadata_value};
pub use fill::RestCounts;
pub use layout::{ColumnPrefix, FAR_TIMESTAMP, Partitioning, Period, REST, TOMBSTONE, TableLayout, VALUE};
pub use pin_check::{PinCheck, PinCounter};
pub use pins::{MAX_SCHEMA_BYTES, Pins, SchemaError};
pub(crate) use record_columns::for_each_key;
pub use row::{Row, RowDecoder, RowDecoding, RowValue, TypedRow};
pub use row_group::{RowCounts, RowGroupBuilder};
pub use schema::{ColumnType, Field, MAX_COLUMNS, ValueMode, count_columns};
pub use schemas_met::LongCounts;
pub use stats::FieldStats;
