//! Trims: raises the start offsets of partitions, for an operator or for retention.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_guards::Guard;

use crate::apply::require;
use crate::groups;
use crate::{
    Contradiction, Cut, Expire, Fact, Offset, Overdue, Partition, RecordCount, Refusal, State, Topic, Trim, Trimmed,
};

/// A cut that moves its partition's start.
pub(crate) struct AcceptedCut<'a> {
    pub cut: &'a Cut,
    pub partition: &'a Partition,
    /// The new start. It is before the one that was asked for if a hold, a table or an open transaction is in the
    /// way.
    pub start_offset: Offset,
}

impl From<(u32, Offset)> for Cut {
    fn from((partition, before): (u32, Offset)) -> Self {
        Self { partition, before: before.0, ..Self::default() }
    }
}

impl Overdue {
    pub fn new(by_ms: i64, before: Offset) -> Self {
        Self { by_ms, before: before.0 }
    }
}

impl RecordCount {
    pub fn new(from_offset: Offset, records: u64) -> Self {
        Self { from_offset: from_offset.0, records }
    }
}

impl AcceptedCut<'_> {
    /// The number of records between `from_offset` and the new start. It is exact if the submitter has counted them.
    pub fn records_from(&self, from_offset: Offset) -> u64 {
        let counts = &self.cut.record_counts;
        match counts.binary_search_by_key(&from_offset, RecordCount::from_offset) {
            Ok(index) if self.cut.before() == self.start_offset => counts[index].records,
            _ => self.partition.records_in(from_offset..self.start_offset),
        }
    }
}

pub(crate) fn decide_trim(state: &State, trim: &Trim) -> Result<Vec<Fact>, Refusal> {
    decide_cuts(state, state.topic(trim.topic).ok_or(Refusal::NoSuchTopic)?, &trim.cuts, false)
}

pub(crate) fn decide_expire(state: &State, expire: &Expire) -> Result<Vec<Fact>, Refusal> {
    let (mut facts, mut seen) = (Vec::new(), BTreeSet::new());
    for expiry in expire.expiries.iter().filter(|expiry| seen.insert(expiry.topic)) {
        if let Some(topic) = state.any_topic(expiry.topic).filter(|topic| *topic.config.overrides() == expiry.config) {
            facts.extend(decide_cuts(state, topic, &expiry.cuts, true)?);
        }
    }
    Ok(facts)
}

/// Retention stops at holds, tables and open transactions, but an operator's trim does not.
fn decide_cuts(state: &State, topic: &Topic, cuts: &[Cut], is_retention: bool) -> Result<Vec<Fact>, Refusal> {
    let holds = (is_retention && Guard::HonoursHolds.is_on()).then(|| state.holds(topic.id));
    let mut accepted = BTreeMap::<u32, AcceptedCut<'_>>::new();
    for cut in cuts {
        let partition = topic.partition(cut.partition).ok_or(Refusal::NoSuchPartition)?;
        if cut.before() > partition.end_offset {
            return Err(Refusal::OffsetOutOfRange);
        }
        let start_offset = holds.as_ref().map_or(cut.before(), |holds| holds.allow(cut));
        let retention_limit = partition.stable_offset().min(state.retention_limit(topic.id, cut.partition));
        let start_offset = if is_retention { start_offset.min(retention_limit) } else { start_offset };
        if start_offset > accepted.get(&cut.partition).map_or(partition.start_offset, |earlier| earlier.start_offset) {
            accepted.insert(cut.partition, AcceptedCut { cut, partition, start_offset });
        }
    }
    let mut facts = groups::losses_from_cuts(state, topic.id, &accepted);
    for (partition, AcceptedCut { start_offset, .. }) in accepted {
        facts.push(Fact::Trimmed(Trimmed { topic: topic.id, partition, start_offset: start_offset.0 }));
    }
    Ok(facts)
}

pub(crate) fn apply_trimmed(state: &mut State, trimmed: &Trimmed) -> Result<(), Contradiction> {
    state.sessions.note_garbage();
    state.topics.edit_partition(trimmed.topic, trimmed.partition, |partition| {
        let allowed = partition.start_offset..=partition.end_offset;
        require(allowed.contains(&trimmed.start_offset()), "it trims to an offset outside the partition")?;
        partition.start_offset = trimmed.start_offset();
        partition.remove(Offset::ZERO, trimmed.start_offset());
        Ok(())
    })
}
