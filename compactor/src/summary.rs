//! The report of a pass.

use serde::Serialize;

/// What a pass did. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct PassSummary {
    /// The bytes of fresh batches that were sealed.
    pub sealed_bytes: u64,
    pub merged_segments: u64,
    /// The segments that were rewritten to leave their dead bytes behind, or to change their storage class.
    pub rewritten_segments: u64,
    /// The segments that hold newly repacked batches, and the size of those batches as produced.
    pub repacked_segments: u64,
    pub repacked_bytes: u64,
    pub expired_records: u64,
    /// The records that key compaction removed.
    pub compacted_records: u64,
    /// The records that erasures removed.
    pub erased_records: u64,
    /// The erasures whose last bytes this pass deleted, and those of which the bucket may still hold some.
    pub finished_erasures: u64,
    pub unfinished_erasures: u64,
    pub purged_topics: u64,
    pub paged_extents: u64,
    /// The segments and pages that were written.
    pub written_objects: u64,
    pub written_bytes: u64,
    pub deleted_objects: u64,
    pub deleted_bytes: u64,
    /// When the dead objects that are waiting out their grace period can be deleted.
    pub collect_at: Option<i64>,
    /// Whether they also wait for a backup that is running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_backup: bool,
    /// What had to be left as it is, and why.
    pub problems: Vec<String>,
}
