use serde::Serialize;

/// What a pass did. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Summary {
    /// Of fresh batches.
    pub sealed_bytes: u64,
    pub merged_segments: u64,
    /// Rewritten to leave their dead bytes behind, or to change their storage class.
    pub rewritten_segments: u64,
    pub expired_records: u64,
    /// Removed by key compaction.
    pub compacted_records: u64,
    pub purged_topics: u64,
    pub paged_extents: u64,
    /// Segments and pages.
    pub written_objects: u64,
    pub written_bytes: u64,
    pub deleted_objects: u64,
    pub deleted_bytes: u64,
    /// When the dead objects that are waiting out their grace can be deleted.
    pub collect_at: Option<i64>,
    /// What had to be left as it is, and why.
    pub problems: Vec<String>,
}
