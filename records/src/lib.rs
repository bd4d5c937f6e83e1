//! Reads what records hold: JSON, and the times in it. No I/O.
//!
//! Invariant: every command reads a value or a time in the same way.

pub mod json;
pub mod time;
