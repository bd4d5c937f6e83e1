//! The reasons for which a topic stops. Each gives the cause, and then how to go on.

use siltlog_metadata::Offset;
use siltlog_metadata::mirrors::{MirrorProblem, MirrorSource};
use siltlog_segment::BatchError;

/// Why a topic, or one of its partitions, is not being copied.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Problem {
    #[error(
        "a topic of this name exists here, and is not a mirror; leave it out with --exclude, or free the name with \
         `siltlog topic delete`"
    )]
    NotAMirror,
    #[error(
        "the topic here is a copy of {:?} in cluster {} at {}, and this source is cluster {cluster_id}; check the \
         source's address, or leave the topic out with --exclude",
        ours.topic_name, ours.cluster_id, ours.address
    )]
    OtherSource { ours: MirrorSource, cluster_id: String },
    #[error("the source has deleted the topic and created it again; {START_AGAIN}")]
    Recreated,
    #[error(
        "the source no longer has the topic, or does not let this user describe it; the copy stays as it is, and \
         `siltlog topic promote --force` ends its mirroring"
    )]
    Gone,
    #[error(
        "the source has truncated partition {partition}{}, or has created it again, so the copy has records before \
         offset {end_offset} that the source no longer has; {START_AGAIN}",
        source_offset.map(|offset| format!(" to offset {offset}")).unwrap_or_default()
    )]
    Truncated { partition: u32, end_offset: Offset, source_offset: Option<Offset> },
    #[error(
        "the source has removed offsets {from_offset} to {} of partition {partition} before they were copied; to go \
         on without their records, run the mirror once with --accept-loss",
        *until_offset - 1
    )]
    Lost { partition: u32, from_offset: Offset, until_offset: Offset },
    #[error(
        "partition {partition} has records in message format {magic} at offset {offset}, and only format 2 (Kafka 0.11 \
         and later) can be copied; wait until the source has dropped them, or drop them there with \
         kafka-delete-records"
    )]
    OldFormat { partition: u32, offset: Offset, magic: u8 },
    #[error(
        "the source's partition {partition} cannot be read at offset {offset}: {why}; if that lasts, drop the records \
         up to there at the source, and run the mirror once with --accept-loss"
    )]
    Unreadable { partition: u32, offset: Offset, why: BatchError },
    #[error("the source's {0} has no meaning here, and it decides which records are kept; give a value with --config")]
    Retention(String),
    #[error("the source refuses: {0}")]
    Refused(String),
    #[error("gave up after trying again and again: {0}; run the mirror again to go on")]
    GaveUp(String),
    #[error("the topic cannot be created or given its partitions here: {0}")]
    Rejected(&'static str),
}

const START_AGAIN: &str = "to copy it afresh, run `siltlog topic delete` here, and keep the old copy with `siltlog \
                           topic restore --as`; to go on from this copy without the source, run `siltlog topic promote \
                           --force`";

impl Problem {
    pub fn unreadable(partition: u32, offset: Offset, why: BatchError) -> Self {
        match why {
            BatchError::Magic(magic @ (0 | 1)) => Self::OldFormat { partition, offset, magic },
            why => Self::Unreadable { partition, offset, why },
        }
    }

    /// Whether the problem could go out of sight while it lasts, as when a truncated partition grows again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Truncated { .. })
    }

    /// The problem as the state records it. It is `None` if the topic here is not this mirror's to describe.
    pub fn stored(&self) -> Option<MirrorProblem> {
        let is_ours = !matches!(self, Self::NotAMirror | Self::OtherSource { .. });
        is_ours.then(|| MirrorProblem { reason: self.to_string(), is_final: self.is_final() })
    }
}
