//! The columns of a block's keys, of its values, or of its records' headers. All three are called values here.
//!
//! A value is cut into **steps**. A step is some literal bytes, such as `,"month":`, and then usually the next item of
//! one column. The list of a value's steps is its **shape**. Most values share a few shapes, so little remains of a
//! value but a reference to its shape and an item in each of its columns. A null value has the shape with no steps.
//!
//! Reading only concatenates. It knows no format of values, so the ways of cutting can change without a change
//! to the format.

mod buffer;
mod read;
mod write;

pub use read::ValueReader;
pub use write::ValueWriter;

/// Whether the records' values are cut into fields.
#[derive(Clone, Copy)]
pub enum Splitting {
    ByField,
    Whole,
}

/// The most columns that a block's values may have.
const MAX_COLUMNS: usize = 4096;

/// How a column's items are stored, and how they are spelled in a value.
mod kind {
    pub const TEXT: i64 = 0;
    pub const DECIMAL: i64 = 1;
    pub const VARINT: i64 = 2;
    pub const COUNT: usize = 3;
}

/// What a step has in place of its column's position if it is only a literal.
const NO_COLUMN: i64 = -1;
