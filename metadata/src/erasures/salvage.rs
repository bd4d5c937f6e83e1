//! Keeps erasures in force past a lost commit.

use super::{AdvanceErasures, Erasure, FenceErasures, restart_all};
use crate::apply::CommitInfo;
use crate::{Fact, Offset, Salvage, TopicId, TopicIdPartition, log};

pub(super) fn prepare(salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
    match fact {
        Fact::ErasureBegun(erasure) => {
            for (&end_offset, partition) in erasure.end_offsets.iter().zip(0..) {
                let topic_partition = TopicIdPartition { topic: erasure.topic, partition };
                log::extend_partition(salvage, topic_partition, Offset(end_offset), commit);
            }
            stand_in_for_lost(salvage, erasure.topic, erasure.number.saturating_sub(1), commit);
        }
        &Fact::ErasuresFenced(FenceErasures { topic, through, .. })
        | &Fact::ErasuresAdvanced(AdvanceErasures { topic, through, .. }) => {
            stand_in_for_lost(salvage, topic, through, commit);
        }
        _ => {}
    }
}

/// Gives each lost erasure's number to one that has no keys, so that the later erasures still follow on.
fn stand_in_for_lost(salvage: &mut Salvage, topic: TopicId, through: u64, commit: CommitInfo) {
    let known = salvage.state.erasures(topic).map_or(0, |erasures| erasures.last().number);
    for number in known + 1..=through {
        let name = salvage.state.any_topic(topic).map_or_else(|| topic.to_string(), |topic| topic.name.to_string());
        salvage.notes.push(format!(
            "erasure {number} of the topic {name:?} was in the lost commit, so its records may be read again; repeat \
             `siltlog topic erase` with its keys"
        ));
        let lost = Erasure { topic, number, slot: commit.slot, time_ms: commit.time_ms, ..Erasure::default() };
        salvage.assume(Fact::ErasureBegun(Box::new(lost)), commit);
    }
}

/// Has the compactor do every unfinished erasure again, since its swaps may have been in a lost commit.
pub(crate) fn restart_after_loss(salvage: &mut Salvage) {
    let commit =
        CommitInfo { slot: salvage.state.next_slot, time_ms: salvage.state.last_commit_ms, records_position: 0 };
    restart_all(&salvage.state).into_iter().for_each(|fact| salvage.assume(fact, commit));
}
