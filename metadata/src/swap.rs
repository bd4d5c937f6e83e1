//! Takes a compactor's output, where its inputs are still what they were.

use std::collections::BTreeSet;
use std::ops::Range;

use siltlog_guards::Guard;

use super::apply::require;
use super::catalog::BlockTableBuilder;
use super::fact::{Fact, Replaced, Swapped};
use super::{Contradiction, Extent, Partition, Refusal, Replacement, State, Swap, Totals};

/// Pushes the place of each replacement that is left out.
pub(super) fn decide(state: &State, swap: &Swap, left_out: &mut Vec<u32>) -> Result<Vec<Fact>, Refusal> {
    // Its session may be newer than its objects, which may have been collected.
    if swap.epoch < state.floor {
        return Err(Refusal::Changed);
    }
    let (mut cataloguer, mut replaced, mut seen) = (BlockTableBuilder::default(), Vec::new(), BTreeSet::new());
    for (replacement, place) in swap.replacements.iter().zip(0..) {
        let Replacement { topic, partition, ref new, ref removal, .. } = *replacement;
        let Some(offsets) = judge(state, replacement).filter(|_| seen.insert((topic, partition))) else {
            left_out.push(place);
            continue;
        };
        replaced.push(Replaced {
            topic,
            partition,
            from_offset: offsets.start,
            until_offset: offsets.end,
            extents: new.iter().map(|extent| cataloguer.extent(extent)).collect(),
            gaps_until: removal.as_ref().map_or(0, |removal| removal.gaps_until),
            compacted_ms: removal.as_ref().and_then(|removal| removal.compacted_ms),
            cleaning: removal.as_ref().and_then(|removal| removal.cleaning).map(|[_, after]| after),
        });
    }
    if replaced.is_empty() {
        return Err(Refusal::Changed);
    }
    Ok(vec![Fact::Swapped(Swapped { catalog: cataloguer.finish(), replaced })])
}

/// The offsets that it replaces, if it can be taken.
fn judge(state: &State, replacement: &Replacement) -> Option<Range<i64>> {
    let Replacement { old, new, removal, .. } = replacement;
    let topic = state.topics.get(&replacement.topic)?;
    let partition = topic.partition(replacement.partition)?;
    let offsets = old.first().zip(old.last()).map_or(0..0, |(first, last)| first.offsets.start..last.offsets.end);
    let live = old.iter().filter(|extent| extent.offsets.end > partition.start_offset);
    if !live.eq(partition.extents_in(offsets.clone())) && Guard::ChecksSwapInputs.is_on() {
        return None;
    }
    let is_sound = match removal {
        Some(removal) => {
            removal.config == topic.config
                && removal.gaps_until <= partition.end_offset
                && removal.cleaning.is_none_or(|[before, _]| before == partition.cleaning)
        }
        None => {
            let [had, has] = [old, new].map(|extents| extents.iter().sum::<Totals>().records);
            let trimmed = (partition.start_offset - offsets.start).max(0) as u64;
            (had.saturating_sub(trimmed)..=had).contains(&has)
        }
    };
    let gaps_until = partition.gaps_until.max(removal.as_ref().map_or(0, |removal| removal.gaps_until));
    (is_sound && Partition { gaps_until, ..partition.clone() }.is_covered(offsets.clone(), new)).then_some(offsets)
}

impl Partition {
    pub(super) fn replace(&mut self, replaced: &Replaced, extents: Vec<Extent>) -> Result<(), Contradiction> {
        let offsets = replaced.from_offset..replaced.until_offset;
        let is_inside = |extent: &Extent| offsets.start <= extent.offsets.start && extent.offsets.end <= offsets.end;
        require(
            offsets.end.max(replaced.gaps_until) <= self.end_offset && self.extents_in(offsets.clone()).all(is_inside),
            "it replaces offsets that are not whole extents",
        )?;
        self.gaps_until = self.gaps_until.max(replaced.gaps_until);
        self.compacted_ms = self.compacted_ms.max(replaced.compacted_ms);
        require(self.is_covered(offsets.clone(), &extents), "it leaves a gap or an overlap in a partition's offsets")?;
        self.remove(offsets.start, offsets.end);
        let start_offset = self.start_offset;
        extents.into_iter().filter(|extent| extent.offsets.end > start_offset).for_each(|extent| self.insert(extent));
        self.cleaning = replaced.cleaning.unwrap_or(self.cleaning);
        Ok(())
    }
}
