//! The changes that operators make to groups. None of them needs the group's coordinator, or any running node.

use std::time::Duration;

use siltlog_metadata::groups::{ClearLosses, Group, GroupOperation, OffsetAndMetadata, OffsetReset, PartitionList};
use siltlog_metadata::{Offset, Refusal, Request, State, Topic, TopicId, TopicIdPartition};

use crate::{Admin, AdminError, ExecutionMode};

/// A change to one group. A variant with `evicts` set evicts the group's members; with it unset, the change is refused
/// if the group has any.
#[derive(Debug, Clone)]
pub enum GroupChange {
    /// Sets offsets and clears the losses in their partitions. It creates the group if there is none.
    Reset { offsets: Vec<(TopicIdPartition, Offset)>, evicts: bool },
    /// Clears the losses in a topic, or in one partition of it, and moves no offset.
    ClearLosses { topic: TopicId, partition: Option<u32> },
    /// Makes retention wait up to this long for the group.
    Hold { hold_ms: i64 },
    /// Ends the group's hold.
    Release,
    /// Deletes the offsets in these partitions. It is refused if a member may be reading one of their topics.
    DeleteOffsets(Vec<TopicIdPartition>),
    /// Deletes the group, with its offsets and its hold.
    Delete { evicts: bool },
}

/// The longest group name that Kafka's protocol can carry.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

impl Admin {
    pub async fn change_group(&self, group: &str, change: &GroupChange) -> Result<(), AdminError> {
        let request = change.request(group)?;
        self.run(&*self.manifest.sync().await?, request, ExecutionMode::Commit, |refusal| {
            from_group_refusal(refusal, group)
        })
        .await
    }
}

impl GroupChange {
    /// The state that would follow from `state` if the change were made to `group`.
    pub(crate) fn apply_to(&self, state: &State, group: &str, now_ms: i64) -> Result<State, AdminError> {
        state.preview(&self.request(group)?, now_ms).map_err(|refusal| from_group_refusal(refusal, group))
    }

    /// Whether the change can affect what the group reads of the topic, or what retention removes from it.
    pub(crate) fn affects_topic(&self, topic: TopicId) -> bool {
        match self {
            Self::Reset { offsets, .. } => offsets.iter().any(|(partition, _)| partition.topic == topic),
            Self::ClearLosses { topic: cleared, .. } => *cleared == topic,
            Self::DeleteOffsets(partitions) => partitions.iter().any(|partition| partition.topic == topic),
            Self::Hold { .. } | Self::Release | Self::Delete { .. } => true,
        }
    }

    fn request(&self, group: &str) -> Result<Request, AdminError> {
        let action = match *self {
            Self::Reset { ref offsets, evicts } => {
                check_group_name(group)?;
                let offsets =
                    offsets.iter().map(|&(partition, offset)| OffsetAndMetadata::new(partition, offset)).collect();
                GroupOperation::Reset(OffsetReset { offsets, evicts })
            }
            Self::ClearLosses { topic, partition } => GroupOperation::ClearLosses(ClearLosses { topic, partition }),
            Self::Hold { hold_ms } => GroupOperation::Hold(hold_ms),
            Self::Release => GroupOperation::Release(()),
            Self::DeleteOffsets(ref partitions) => {
                GroupOperation::DeleteOffsets(PartitionList { partitions: partitions.clone() })
            }
            Self::Delete { evicts } => GroupOperation::Delete(evicts),
        };
        Ok(action.of(group))
    }
}

fn from_group_refusal(refusal: Refusal, group: &str) -> AdminError {
    match refusal {
        Refusal::NoSuchGroup => AdminError::NoSuchGroup(group.to_owned()),
        Refusal::GroupActive => AdminError::GroupActive(group.to_owned()),
        Refusal::GroupsFull => AdminError::TooManyGroups,
        Refusal::NoSuchTopic => AdminError::Changed,
        _ => AdminError::outcome_unknown(),
    }
}

pub fn check_group_name(name: &str) -> Result<(), AdminError> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(AdminError::InvalidGroupName) }
}

/// Whether a reset or a deletion must evict the group's members. Without `force`, a group with members is refused,
/// unless every writer has stopped: its members then cannot be active.
pub fn must_evict(state: &State, group: &Group, force: bool) -> Result<bool, AdminError> {
    match force || group.membership.is_empty() {
        true => Ok(force),
        false if state.writers().next().is_none() => Ok(true),
        false => Err(AdminError::GroupActive(group.name.to_string())),
    }
}

/// The topics that the group's consumers may read, but that its hold does not cover because it has no offset in them.
pub fn topics_outside_hold<'a>(state: &'a State, group: &'a Group) -> impl Iterator<Item = &'a Topic> {
    state.topics().filter(|topic| {
        group.subscribes() && group.membership.may_read(topic) && group.positions_in(topic.id).next().is_none()
    })
}

/// Converts the length of a hold to milliseconds. The error says which lengths are allowed.
pub fn hold_ms(max: Duration) -> Result<i64, &'static str> {
    i64::try_from(max.as_millis()).ok().filter(|hold_ms| *hold_ms > 0).ok_or("it must be from 1ms to 292 million years")
}
