//! The operations that can make records go, or make a group pass over them. Each has a [preview](crate::Preview).

use siltlog_metadata::transactions::TransactionMetadata;
use siltlog_metadata::{TopicId, TopicRef};
use siltlog_reader::Reader;

use crate::{Admin, AdminError, Alteration, GroupChange, Mode};

/// A caller previews one of these, and then performs the same value, so that what is done is what was shown.
#[derive(Debug, Clone)]
pub enum AdminOperation {
    AlterTopic {
        topic: TopicId,
        change: Alteration,
    },
    /// Moves the start of each of these partitions to its offset.
    TrimTopic {
        topic: TopicId,
        cuts: Vec<(u32, i64)>,
    },
    /// With `purge`, the topic may be one that is already deleted.
    DeleteTopic {
        topic: TopicId,
        purge: bool,
    },
    ChangeGroup {
        group: String,
        change: GroupChange,
    },
    /// Aborts the transaction that was open when this was read, and no later one.
    AbortTransaction(Box<TransactionMetadata>),
}

impl Admin {
    pub async fn perform(&self, reader: &Reader, operation: &AdminOperation) -> Result<(), AdminError> {
        match operation {
            AdminOperation::AlterTopic { topic, change } => {
                self.alter(&TopicRef::Id(*topic), change, Mode::Commit).await.map(drop)
            }
            AdminOperation::TrimTopic { topic, cuts } => {
                let cuts = Vec::from_iter(cuts.iter().map(|&(index, before)| (index, Some(before))));
                self.trim(reader, &TopicRef::Id(*topic), &cuts).await?.into_iter().try_for_each(|start| start.map(drop))
            }
            AdminOperation::DeleteTopic { topic, purge } => self.delete(&TopicRef::Id(*topic), *purge).await.map(drop),
            AdminOperation::ChangeGroup { group, change } => self.change_group(group, change).await,
            AdminOperation::AbortTransaction(transactor) => self.abort_transaction(transactor).await,
        }
    }
}
