//! What operators do to groups. None of it needs the group's coordinator, or any server.

use std::time::Duration;

use siltlog_manifest::state::groups::request::{Action, Forgiveness, Parts, Reset};
use siltlog_manifest::state::groups::{Group, Offset, Part};
use siltlog_manifest::state::{Refusal, State};

use crate::{Admin, AdminError, Mode};

/// What a Kafka client can name.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

impl Admin {
    /// Sets offsets and clears their partitions' losses. It makes the group if there is none.
    pub async fn reset_group(&self, group: &str, offsets: &[(Part, i64)], evicts: bool) -> Result<(), AdminError> {
        let offsets = offsets.iter().map(|&(part, offset)| Offset::bare(part, offset)).collect();
        check_group_name(group)?;
        self.change_group(group, Action::Reset(Reset { offsets, evicts })).await
    }

    /// Clears losses, and moves no offset.
    pub async fn forgive_group(&self, group: &str, forgiveness: Forgiveness) -> Result<(), AdminError> {
        self.change_group(group, Action::Forgive(forgiveness)).await
    }

    /// Makes retention wait up to `hold_ms` for the group; with `None`, not at all.
    pub async fn hold_group(&self, group: &str, hold_ms: Option<i64>) -> Result<(), AdminError> {
        self.change_group(group, hold_ms.map_or(Action::Release(()), Action::Hold)).await
    }

    pub async fn delete_group(&self, group: &str, evicts: bool) -> Result<(), AdminError> {
        self.change_group(group, Action::Delete(evicts)).await
    }

    /// Refused if a member may be reading one of their topics.
    pub async fn delete_offsets(&self, group: &str, parts: Vec<Part>) -> Result<(), AdminError> {
        self.change_group(group, Action::DeleteOffsets(Parts { parts })).await
    }

    async fn change_group(&self, group: &str, action: Action) -> Result<(), AdminError> {
        let refused = |refusal| match refusal {
            Refusal::NoSuchGroup => AdminError::NoSuchGroup(group.to_owned()),
            Refusal::GroupActive => AdminError::GroupActive(group.to_owned()),
            Refusal::GroupsFull => AdminError::TooManyGroups,
            Refusal::NoSuchTopic => AdminError::Changed,
            _ => AdminError::untold(),
        };
        self.run(&*self.manifest.sync().await?, action.of(group), Mode::Commit, refused).await
    }
}

pub fn check_group_name(name: &str) -> Result<(), AdminError> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(AdminError::InvalidGroupName) }
}

/// Whether a reset or a deletion is to put the group's members out. Once every writer has stopped, none can be active.
pub fn must_evict(state: &State, group: &Group, force: bool) -> Result<bool, AdminError> {
    match force || group.roster.is_empty() {
        true => Ok(force),
        false if state.writers().next().is_none() => Ok(true),
        false => Err(AdminError::GroupActive(group.name.to_string())),
    }
}

pub fn hold_ms(most: Duration) -> Result<i64, &'static str> {
    i64::try_from(most.as_millis())
        .ok()
        .filter(|hold_ms| *hold_ms > 0)
        .ok_or("it must be from 1ms to 292 million years")
}
