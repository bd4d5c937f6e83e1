//! From records to the columns of a table. No I/O.
//!
//! Invariant: a row holds its whole record. What a column cannot hold exactly is kept, as it was written, in `_rest` or
//! `_value`.

mod column;
mod encode;
mod fill;
mod names;
mod number;
mod pins;
mod schema;
mod survey;
mod time;

pub(crate) use encode::{Encoder, RowGroup};
pub(crate) use fill::Leftovers;
pub use pins::{MAX_SCHEMA_BYTES, Pins, SchemaError};
#[cfg(test)]
pub(crate) use schema::Type;
pub(crate) use schema::{Field, count_columns};
pub use schema::{MAX_COLUMNS, Values};
pub(crate) use siltlog_records::json::Parser;
pub(crate) use survey::Survey;
pub(crate) use time::Day;
