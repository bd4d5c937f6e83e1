//! What operators do to groups. None of it needs the group's coordinator, or any server.

use std::time::Duration;

use siltlog_metadata::groups::request::{ClearLosses, GroupOperation, PartitionList, Reset};
use siltlog_metadata::groups::{Group, OffsetAndMetadata, TopicIdPartition};
use siltlog_metadata::{Refusal, Request, State, Topic, TopicId};

use crate::{Admin, AdminError, Mode};

/// With `evicts`, the group's members are put out of it. Otherwise they make the change a refusal.
#[derive(Debug, Clone)]
pub enum GroupChange {
    /// Sets offsets and clears their partitions' losses. It makes the group if there is none.
    Reset {
        offsets: Vec<(TopicIdPartition, i64)>,
        evicts: bool,
    },
    /// Clears the losses in a topic, or in one partition of it, and moves no offset.
    ClearLosses {
        topic: TopicId,
        partition: Option<u32>,
    },
    /// Makes retention wait up to this long for the group.
    Hold {
        hold_ms: i64,
    },
    Release,
    /// Refused if a member may be reading one of their topics.
    DeleteOffsets(Vec<TopicIdPartition>),
    Delete {
        evicts: bool,
    },
}

/// What a Kafka client can name.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

impl Admin {
    pub async fn change_group(&self, group: &str, change: &GroupChange) -> Result<(), AdminError> {
        let request = change.request(group)?;
        self.run(&*self.manifest.sync().await?, request, Mode::Commit, |refusal| refused(refusal, group)).await
    }
}

impl GroupChange {
    /// The state that would follow from `state`.
    pub(crate) fn rehearse(&self, state: &State, group: &str, now_ms: i64) -> Result<State, AdminError> {
        state.after(&self.request(group)?, now_ms).map_err(|refusal| refused(refusal, group))
    }

    /// Whether it can change what the group reads of the topic, or what retention takes from it.
    pub(crate) fn concerns(&self, topic: TopicId) -> bool {
        match self {
            Self::Reset { offsets, .. } => offsets.iter().any(|(part, _)| part.topic == topic),
            Self::ClearLosses { topic: cleared, .. } => *cleared == topic,
            Self::DeleteOffsets(parts) => parts.iter().any(|part| part.topic == topic),
            Self::Hold { .. } | Self::Release | Self::Delete { .. } => true,
        }
    }

    fn request(&self, group: &str) -> Result<Request, AdminError> {
        let action = match *self {
            Self::Reset { ref offsets, evicts } => {
                check_group_name(group)?;
                let offsets = offsets.iter().map(|&(part, offset)| OffsetAndMetadata::bare(part, offset)).collect();
                GroupOperation::Reset(Reset { offsets, evicts })
            }
            Self::ClearLosses { topic, partition } => GroupOperation::ClearLosses(ClearLosses { topic, partition }),
            Self::Hold { hold_ms } => GroupOperation::Hold(hold_ms),
            Self::Release => GroupOperation::Release(()),
            Self::DeleteOffsets(ref parts) => GroupOperation::DeleteOffsets(PartitionList { parts: parts.clone() }),
            Self::Delete { evicts } => GroupOperation::Delete(evicts),
        };
        Ok(action.of(group))
    }
}

fn refused(refusal: Refusal, group: &str) -> AdminError {
    match refusal {
        Refusal::NoSuchGroup => AdminError::NoSuchGroup(group.to_owned()),
        Refusal::GroupActive => AdminError::GroupActive(group.to_owned()),
        Refusal::GroupsFull => AdminError::TooManyGroups,
        Refusal::NoSuchTopic => AdminError::Changed,
        _ => AdminError::untold(),
    }
}

pub fn check_group_name(name: &str) -> Result<(), AdminError> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(AdminError::InvalidGroupName) }
}

/// Whether a reset or a deletion is to put the group's members out. Once every writer has stopped, none can be active.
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

pub fn hold_ms(most: Duration) -> Result<i64, &'static str> {
    i64::try_from(most.as_millis())
        .ok()
        .filter(|hold_ms| *hold_ms > 0)
        .ok_or("it must be from 1ms to 292 million years")
}
