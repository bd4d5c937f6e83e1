//! Remembers how far the search for erased records has come and what has stopped it, and reports that.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::erasures::{ErasureStage, TopicErasures};
use siltlog_metadata::{Epoch, Offset, SegmentId, State, TopicId};

use crate::{Compactor, PassMode};

/// Why an erasure has to wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    /// The state counts the records of an open transaction, so they stay until it has ended.
    OpenTransaction,
    Damage,
}

/// What earlier rounds have learnt about erasures.
#[derive(Default)]
pub(crate) struct ErasureHints {
    pub(super) by_topic: BTreeMap<TopicId, TopicHints>,
    /// The epoch in which a sweep could not delete all that was dead. It is not tried again at every pass.
    pub(super) incomplete_sweep: Option<Epoch>,
}

/// What is known about a topic's erasures, for as long as the last one's number and restarts are `stamp`.
#[derive(Default)]
pub(super) struct TopicHints {
    pub stamp: (u64, u32),
    /// The extents that have no erased record, each by its segment, its partition and its end.
    pub clean_extents: BTreeSet<(SegmentId, u32, Offset)>,
    pub obstacle: Option<Obstacle>,
}

impl Compactor {
    pub(super) fn obstacle(&self, topic: TopicId) -> Option<Obstacle> {
        self.hints.lock().erasures.by_topic.get(&topic)?.obstacle
    }

    pub(super) fn note_obstacle(&self, topic: TopicId, obstacle: Option<Obstacle>) {
        self.hints.lock().erasures.by_topic.entry(topic).or_default().obstacle = obstacle;
    }

    /// Says which erasures are stuck, and why. A node only has to wait for a transaction, so it does not report that.
    pub(crate) fn erasure_problems(&self, mode: PassMode, state: &State) -> Vec<String> {
        let describe = |erasures: &TopicErasures| {
            let (topic, stage) = (erasures.topic(), erasures.uncollected().last()?.stage());
            let is_unswept = stage == ErasureStage::Rewritten
                && self.hints.lock().erasures.incomplete_sweep == Some(state.epoch())
                && self.hints.lock().has_damaged_page();
            let why = match self.obstacle(topic).or(is_unswept.then_some(Obstacle::Damage))? {
                Obstacle::OpenTransaction if matches!(mode, PassMode::Background { .. }) => return None,
                Obstacle::OpenTransaction => "some of its records are in an open transaction; compact again later",
                Obstacle::Damage => "an object is damaged; see `siltlog verify`",
            };
            let name = state.any_topic(topic).map_or_else(|| topic.to_string(), |topic| topic.name.to_string());
            Some(format!("an erasure of the topic {name:?} is not finished, because {why}"))
        };
        state.all_erasures().filter_map(describe).collect()
    }
}
