//! Records as people see them: their JSON form, the JSON and times inside them, filters, cursors, searching a topic and
//! following one.
//!
//! Invariant: every command and every HTTP route reads and writes a record, a value or a time in the same way, because
//! they all do it through this crate. Nothing here writes to the bucket.

mod cursor;
pub mod decode;
pub mod encode;
pub mod erased;
mod filter;
pub mod follow;
pub mod json;
pub mod key_index;
mod key_set;
pub mod parse;
pub mod record;
pub mod search;
mod selector;
pub mod time;
pub mod validate;

pub use cursor::Cursor;
pub use filter::{Filter, from_hex};
pub use key_set::{KeyMatcher, KeySet};
pub use selector::RecordSelector;
