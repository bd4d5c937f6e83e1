//! The errors of reading.

use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::{envelope, keys};
use siltlog_metadata::{Block, Contradiction, Offset, TopicRef};

/// Why records could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("there is no topic {0}")]
    NoSuchTopic(TopicRef),
    #[error("the topic has no such partition")]
    NoSuchPartition,
    #[error("the offset is out of range; the partition starts at {start_offset} and ends at {end_offset}")]
    OutOfRange { start_offset: Offset, end_offset: Offset },
    /// The manifest refers to bytes that the bucket does not have as they were written.
    #[error(
        "{key} is damaged: {why}; restore it from a backup or an earlier version of the object, or see `siltlog verify --deep`"
    )]
    Damaged { key: String, why: String },
    /// The store, or the memory for the read, is unavailable for now. The caller should try again.
    #[error("{0}")]
    Unavailable(String),
}

impl ReadError {
    /// The error for a damaged block, which names the object that holds it.
    pub fn damaged(block: &Block, why: impl ToString) -> Self {
        Self::Damaged { key: keys::block(block).0, why: why.to_string() }
    }

    /// The error for a block that passes its checksum but cannot be used. A block that a newer Siltlog wrote is not
    /// reported as damage, because an operator could then drop it.
    pub(crate) fn rejected(block: &Block, why: Contradiction) -> Self {
        match why {
            Contradiction::UNKNOWN_KIND => envelope::rejected(&keys::block(block).0, why).into(),
            why => Self::damaged(block, why),
        }
    }
}

impl From<ManifestError> for ReadError {
    fn from(error: ManifestError) -> Self {
        Self::Unavailable(error.to_string())
    }
}
