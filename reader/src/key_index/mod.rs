//! The key index of a repacked segment, which says which of its blocks can hold a key. `docs/format.md` has its layout.
//!
//! Invariant: the index only rules blocks out, and each record's own key decides whether it matches. Wherever the index
//! is absent, damaged or incomplete, the blocks are read.
//!
//! This module knows keys only as hashes. `records/src/key_index.rs` says what is hashed.

mod builder;
mod check;
mod directory;
mod gaps;
mod lookup;
#[cfg(test)]
mod tests;

pub use self::builder::{BlockKeys, KeyIndexBuilder};
pub use self::check::{BlockFilter, KeyIndexCheck};
pub use self::directory::{IndexedSchema, KeyDirectory};
pub use self::lookup::{KeyDecoding, KeyLookup};
