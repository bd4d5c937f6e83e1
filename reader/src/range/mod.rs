//! The one way to read a range of committed records, for `consume` and for HTTP's fetch, tail and search.
//!
//! Invariant: the index only rules records out, and each record's own timestamp decides whether it is in the range. So
//! a range is exact in whatever order its records were written.
//!
//! Invariant: a record is decompressed only under a grant that covers it, so memory does not depend on how well
//! batches compress.
//!
//! `scan.rs` keeps both promises. `follow.rs` gives it the answers to fetches, and `step.rs` the extents of one
//! partition in either direction. With a key, `by_key.rs` chooses those extents, and `history.rs` reads them in place
//! of fetches. `search.rs` is apart from these: it finds the records that an erasure removes.

mod bounds;
mod by_key;
mod follow;
mod history;
mod memory;
mod scan;
mod search;
mod step;

pub use self::bounds::{TimeRange, TrimmedPartition};
pub use self::follow::{PartitionCursor, RangeReader, RoundOutcome};
pub(crate) use self::memory::DecompressionBudget;
pub use self::memory::ScanGrant;
pub use self::scan::{Direction, RecordSink};
pub use self::search::{KeySearch, LeafExaminer, UnsearchedRange};
pub use self::step::{StepOutcome, StepRequest};
