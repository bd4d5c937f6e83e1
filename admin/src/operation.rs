//! The operations that can remove records, or make a group skip them. Each has a [preview](crate::Preview).

use std::ops::Range;

use siltlog_metadata::transactions::TransactionMetadata;
use siltlog_metadata::{Offset, State, Topic, TopicId, TopicRef};
use siltlog_reader::{OffsetSpec, ReadError, Reader};

use crate::{Admin, AdminError, ErasurePlan, ExecutionMode, GroupChange, TopicChange};

/// An operation that can lose records. A caller previews it and then performs the same value, so that what is done is
/// what was shown.
#[derive(Debug, Clone)]
pub enum AdminOperation {
    AlterTopic {
        topic: TopicId,
        change: TopicChange,
    },
    /// Moves the start of each of these partitions to its offset.
    TrimTopic {
        topic: TopicId,
        cuts: Vec<(u32, Offset)>,
    },
    /// Deletes a topic. With `purge` it cannot be restored, and it may be a topic that is already deleted.
    DeleteTopic {
        topic: TopicId,
        purge: bool,
    },
    /// Erases the records of some keys. [`Admin::plan_erasure`] makes the plan.
    EraseKeys(Box<ErasurePlan>),
    ChangeGroup {
        group: String,
        change: GroupChange,
    },
    /// Aborts the transaction that was open when this metadata was read, and no later one.
    AbortTransaction(Box<TransactionMetadata>),
}

/// Why a request that names a place in a topic could not be turned into an [`AdminOperation`]. Nothing was changed.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Refused(#[from] AdminError),
    /// The index or the records that would give the place's offsets could not be read.
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    /// The place is an offset that none of the chosen partitions has reached.
    #[error("the offset is past the end of the topic, which is {end_offset}")]
    PastEnd { end_offset: Offset },
    /// A list of offsets does not fit the partitions.
    #[error("{0}")]
    InvalidOffsets(String),
}

impl AdminOperation {
    /// The operation that drops the records of `partitions` that lie before the place `before`.
    pub async fn trim_before(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        before: OffsetSpec,
        now_ms: i64,
    ) -> Result<Self, PlanError> {
        check_not_past_end(topic, &partitions, before)?;
        let offsets = match before {
            // For a reader the end is the stable offset, but a trim to the end drops an open transaction's records too.
            OffsetSpec::End => end_offsets(topic, &partitions).collect(),
            _ => reader.offsets_of(state, topic, partitions.clone(), before, now_ms).await?,
        };
        Ok(Self::TrimTopic { topic: topic.id, cuts: partitions.zip(offsets).collect() })
    }
}

impl Admin {
    /// Commits the operation.
    pub async fn perform(&self, reader: &Reader, operation: &AdminOperation) -> Result<(), AdminError> {
        match operation {
            AdminOperation::AlterTopic { topic, change } => {
                self.alter_topic(&TopicRef::Id(*topic), change, ExecutionMode::Commit).await.map(drop)
            }
            AdminOperation::TrimTopic { topic, cuts } => {
                let cuts = Vec::from_iter(cuts.iter().map(|&(index, before)| (index, Some(before))));
                self.trim_topic(reader, &TopicRef::Id(*topic), &cuts)
                    .await?
                    .into_iter()
                    .try_for_each(|start| start.map(drop))
            }
            AdminOperation::DeleteTopic { topic, purge } => {
                self.delete_topic(&TopicRef::Id(*topic), *purge).await.map(drop)
            }
            AdminOperation::EraseKeys(plan) => self.erase(reader, plan, ExecutionMode::Commit).await,
            AdminOperation::ChangeGroup { group, change } => self.change_group(group, change).await,
            AdminOperation::AbortTransaction(transaction) => self.abort_transaction(transaction).await,
        }
    }
}

/// Refuses an offset beyond the end of every one of `partitions`. It is more likely a typing error than a wish to skip
/// or drop every record.
pub(crate) fn check_not_past_end(topic: &Topic, partitions: &Range<u32>, place: OffsetSpec) -> Result<(), PlanError> {
    match (place, end_offsets(topic, partitions).max()) {
        (OffsetSpec::Offset(offset), Some(end_offset)) if offset > end_offset => Err(PlanError::PastEnd { end_offset }),
        _ => Ok(()),
    }
}

fn end_offsets(topic: &Topic, partitions: &Range<u32>) -> impl Iterator<Item = Offset> {
    partitions.clone().filter_map(|index| Some(topic.partition(index)?.end_offset()))
}
