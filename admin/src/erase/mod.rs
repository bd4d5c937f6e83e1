//! Erases all the records of some keys from a topic, and reports where their bytes remain.
//!
//! Invariant: no request, preview, report or error holds a key. A key is named by its position in the input.

mod keys;
mod plan;
mod ranges;
mod report;
#[cfg(test)]
mod tests;

pub use self::keys::{KeysToErase, MAX_ERASED_KEYS};
pub use self::plan::{ErasureImpact, ErasurePlan, UnsearchedOffsets};
pub use self::report::{BytesStatus, ErasureReport, Place, PlaceReport};
