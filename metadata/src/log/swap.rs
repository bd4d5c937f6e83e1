//! Swaps: puts a compactor's output in place of its inputs, wherever those inputs have not changed meanwhile.

use std::collections::BTreeSet;
use std::ops::Range;

use siltlog_guards::Guard;

use crate::apply::require;
use crate::erasures;
use crate::submission::require_pair;
use crate::{
    BlockTableBuilder, Cleaning, Contradiction, Epoch, Extent, Fact, Offset, Partition, Refusal, Removal, Replaced,
    State, StoredReplacement, Swap, Swapped, TopicConfig, TopicId, Totals,
};

/// The extents that are to take the place of others in one partition.
#[derive(Debug, Clone, PartialEq)]
pub struct Replacement {
    pub topic: TopicId,
    pub partition: u32,
    /// Consecutive extents that the state holds. Any that have been trimmed away since are ignored.
    pub old: Vec<Extent>,
    pub new: Vec<Extent>,
    /// Without this, `new` must hold every record that `old` does.
    pub removal: Option<Removal>,
}

impl Swap {
    /// `epoch` is the earliest in which any of the new objects was uploaded.
    pub fn new(epoch: Epoch, replacements: Vec<Replacement>) -> Self {
        let mut table = BlockTableBuilder::default();
        let store = |Replacement { topic, partition, old, new, removal }| {
            let [old, new] = [old, new].map(|extents| extents.iter().map(|extent| table.extent(extent)).collect());
            StoredReplacement { topic, partition, old, new, removal }
        };
        let replacements = replacements.into_iter().map(store).collect();
        Self { epoch: epoch.0, block_table: table.finish(), replacements, ..Self::default() }
    }

    /// Decodes and checks the replacements.
    pub(super) fn open(&self) -> Result<Vec<Replacement>, Contradiction> {
        let blocks = self.block_table.open(None)?;
        let open = |stored: &StoredReplacement| {
            let (old, new) = (blocks.extents(&stored.old)?, blocks.extents(&stored.new)?);
            stored.removal.iter().try_for_each(|removal| require_pair(&removal.cleaning))?;
            Ok(Replacement {
                topic: stored.topic,
                partition: stored.partition,
                old,
                new,
                removal: stored.removal.clone(),
            })
        };
        self.replacements.iter().map(open).collect()
    }
}

impl Removal {
    /// `cleaning` holds the progress that the removal began from, and the progress afterwards.
    pub fn new(
        config: &TopicConfig,
        gaps_until: Offset,
        compacted_ms: Option<i64>,
        cleaning: Option<[Cleaning; 2]>,
    ) -> Self {
        let cleaning = cleaning.into_iter().flatten().collect();
        Self { config: config.overrides().clone(), gaps_until: gaps_until.0, compacted_ms, cleaning, ..Self::default() }
    }

    /// The removal of erased records.
    pub fn erasure() -> Self {
        Self { erases: true, ..Self::default() }
    }
}

/// Accepts the replacements that still fit, and pushes the index of each of the others to `left_out`.
pub(crate) fn decide_swap(state: &State, swap: &Swap, left_out: &mut Vec<u32>) -> Result<Vec<Fact>, Refusal> {
    // The floor must be checked here too: the session may be newer than the objects, which may have been collected.
    if swap.epoch() < state.floor() {
        return Err(Refusal::Changed);
    }
    // Leaving the topic's partitions out would not do, since the new objects would still hold the erased records.
    if swap.copied_topics.iter().any(|topic| state.is_behind_fence(*topic, swap.planned_at.unwrap_or_default())) {
        return Err(Refusal::Changed);
    }
    let (mut table, mut replaced, mut seen) = (BlockTableBuilder::default(), Vec::new(), BTreeSet::new());
    for (replacement, index) in swap.open().map_err(|_| Refusal::Invalid)?.iter().zip(0..) {
        let Replacement { topic, partition, ref new, ref removal, .. } = *replacement;
        let Some(offsets) = replaced_offsets(state, replacement).filter(|_| seen.insert((topic, partition))) else {
            left_out.push(index);
            continue;
        };
        replaced.push(Replaced {
            topic,
            partition,
            from_offset: offsets.start.0,
            until_offset: offsets.end.0,
            extents: new.iter().map(|extent| table.extent(extent)).collect(),
            gaps_until: removal.as_ref().map_or(0, |removal| removal.gaps_until),
            compacted_ms: removal.as_ref().and_then(|removal| removal.compacted_ms),
            cleaning: removal.as_ref().and_then(|removal| removal.cleaning.last().copied()),
        });
    }
    if replaced.is_empty() {
        return Err(Refusal::Changed);
    }
    let mut facts = vec![Fact::Swapped(Swapped { block_table: table.finish(), replaced })];
    if swap.is_salvaged {
        facts.extend(erasures::restart_all(state));
    }
    Ok(facts)
}

/// The offsets that the replacement covers, or `None` if its inputs have changed or it would lose records.
fn replaced_offsets(state: &State, replacement: &Replacement) -> Option<Range<Offset>> {
    let Replacement { old, new, removal, .. } = replacement;
    let topic = state.any_topic(replacement.topic)?;
    let partition = topic.partition(replacement.partition)?;
    let offsets = old
        .first()
        .zip(old.last())
        .map_or(Offset::ZERO..Offset::ZERO, |(first, last)| first.offsets.start..last.offsets.end);
    let live = old.iter().filter(|extent| extent.offsets.end > partition.start_offset);
    if !live.cloned().eq(partition.extents_in(offsets.clone())) && Guard::ChecksSwapInputs.is_on() {
        return None;
    }
    let [old_records, new_records] = [old, new].map(|extents| extents.iter().sum::<Totals>().records);
    let trimmed = partition.start_offset.count_since(offsets.start);
    let is_valid = match removal {
        Some(Removal { erases: true, .. }) => {
            let ranges = partition.erasure_filter().map_or(&[][..], |filter| filter.ranges());
            let inside = |range: &Range<Offset>| range.end.min(offsets.end).count_since(range.start.max(offsets.start));
            let erasable: u64 = ranges.iter().map(inside).sum();
            (old_records.saturating_sub(trimmed + erasable)..=old_records).contains(&new_records)
        }
        Some(removal) => {
            let compaction_limit = state.compaction_limit(topic.id, replacement.partition);
            removal.config == *topic.config.overrides()
                && (removal.drops_lost || compaction_limit.is_some_and(|limit| removal.gaps_until() <= limit))
                && removal.gaps_until() <= partition.end_offset
                && removal.cleaning.first().is_none_or(|before| *before == partition.cleaning)
        }
        None => (old_records.saturating_sub(trimmed)..=old_records).contains(&new_records),
    };
    let gaps_until = partition.gaps_until.max(removal.as_ref().map_or(Offset::ZERO, Removal::gaps_until));
    (is_valid && Partition { gaps_until, ..partition.clone() }.is_covered(offsets.clone(), new)).then_some(offsets)
}

pub(crate) fn apply_swapped(state: &mut State, swapped: &Swapped) -> Result<(), Contradiction> {
    state.sessions.note_garbage();
    let blocks = swapped.block_table.open(None)?;
    for replaced in &swapped.replaced {
        let extents = blocks.extents(&replaced.extents)?;
        state
            .topics
            .edit_partition(replaced.topic, replaced.partition, |partition| partition.replace(replaced, extents))?;
    }
    Ok(())
}

impl Partition {
    /// Puts `new`, which may have fewer records, in place of some consecutive extents.
    pub(crate) fn replace_erased(&mut self, old: &[Extent], new: Vec<Extent>) -> Result<(), Contradiction> {
        let Some((first, last)) = old.first().zip(old.last()) else { return Ok(()) };
        let [old_records, new_records] = [old, &new].map(|extents| extents.iter().sum::<Totals>().records);
        let (from_offset, until_offset) = (first.offsets.start.0, last.offsets.end.0);
        let gaps_until = if new_records < old_records { until_offset } else { 0 };
        self.replace(&Replaced { from_offset, until_offset, gaps_until, ..Replaced::default() }, new)
    }

    fn replace(&mut self, replaced: &Replaced, extents: Vec<Extent>) -> Result<(), Contradiction> {
        let offsets = replaced.from_offset()..replaced.until_offset();
        let is_inside = |extent: Extent| offsets.start <= extent.offsets.start && extent.offsets.end <= offsets.end;
        require(
            offsets.end.max(replaced.gaps_until()) <= self.end_offset
                && self.extents_in(offsets.clone()).all(is_inside),
            "it replaces offsets that are not whole extents",
        )?;
        self.gaps_until = self.gaps_until.max(replaced.gaps_until());
        self.compacted_ms = self.compacted_ms.max(replaced.compacted_ms);
        require(self.is_covered(offsets.clone(), &extents), "it leaves a gap or an overlap in a partition's offsets")?;
        self.remove(offsets.start, offsets.end);
        let start_offset = self.start_offset;
        self.insert(extents.into_iter().filter(|extent| extent.offsets.end > start_offset));
        self.cleaning = replaced.cleaning.unwrap_or(self.cleaning);
        Ok(())
    }
}
