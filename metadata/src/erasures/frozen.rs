//! Edits a state that has no chain, such as a point of a backup, as an erasure's commits would have.

use std::sync::Arc;

use super::{ErasureStage, filter};
use crate::{Contradiction, FormatLevel, Offset, Replacement, State, TopicId};

impl State {
    /// How many erasures the cluster has ever had.
    pub fn erasure_count(&self) -> u64 {
        self.all_erasures().map(|erasures| erasures.last().number).sum()
    }

    /// This state with the erasures of a later one, all of them finished. The caller must remove their records.
    pub fn with_erasures_of(&self, later: &Self) -> Self {
        let mut state = self.clone();
        if self.format_level < FormatLevel::SECOND {
            return state;
        }
        for mut erasures in later.all_erasures().cloned() {
            let topic = erasures.topic;
            for erasure in erasures.list.iter_mut().map(Arc::make_mut) {
                (erasure.stage, erasure.ranges) = (ErasureStage::Collected.into(), Vec::new());
                (erasure.fence, erasure.stage_epoch) = (None, erasure.stage_epoch.min(self.epoch().0));
            }
            state.erasures.by_topic.insert(topic, erasures);
            // A mirror fetches the same records at the later offsets again, and must leave the erased ones out.
            let ends = if self.is_mirrored(topic) { filter::install } else { end_at_partition_ends };
            ends(&mut state, topic).expect("it only removes the filters of partitions that exist");
        }
        state
    }

    /// Puts extents that may have fewer records in place of others.
    pub fn replace_erased(&mut self, replacement: Replacement) -> Result<(), Contradiction> {
        let Replacement { topic, partition, old, new, .. } = replacement;
        self.topics.edit_partition(topic, partition, |partition| partition.replace_erased(&old, new))
    }

    /// Takes erased records off the count of the producer's open transaction, if their batch belongs to that.
    pub fn uncount_open_records(&mut self, id: (TopicId, u32), producer_id: i64, base_offset: Offset, records: u64) {
        let edited = self.topics.edit_partition(id.0, id.1, |partition| {
            partition.uncount_open_records(producer_id, base_offset, records);
            Ok(())
        });
        edited.expect("the records came from that partition");
    }
}

/// Makes the topic's erasures cover no offset that is still to be given out, since a new record will get that.
pub(crate) fn end_at_partition_ends(state: &mut State, topic: TopicId) -> Result<(), Contradiction> {
    let Some(mut erasures) = state.erasures(topic).cloned() else { return Ok(()) };
    for erasure in erasures.list.iter_mut().map(Arc::make_mut) {
        for (end_offset, index) in erasure.end_offsets.iter_mut().zip(0..) {
            *end_offset = (*end_offset).min(state.any_partition(topic, index).map_or(0, |it| it.end_offset().0));
        }
    }
    state.erasures.by_topic.insert(topic, erasures);
    filter::install(state, topic)
}
