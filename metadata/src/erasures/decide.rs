//! Decides on the request that begins an erasure.

use super::{
    EraseKeys, Erasure, ErasureStage, HASH_BYTES, MAX_ERASURES_BYTES, MAX_HASHES_PER_ERASURE, MAX_RANGES_PER_ERASURE,
    PartitionRange,
};
use crate::{Fact, Refusal, State};

/// `now_ms` is the time of the commit.
pub(crate) fn decide_erase(state: &State, request: &EraseKeys, now_ms: i64) -> Result<Vec<Fact>, Refusal> {
    let topic = state.any_topic(request.topic).ok_or(Refusal::NoSuchTopic)?;
    let end_offsets = Vec::from_iter(topic.partitions().map(|(_, partition)| partition.end_offset().0));
    let is_inside = |range: &PartitionRange| {
        let end_offset = end_offsets.get(range.partition as usize).copied().unwrap_or(0);
        (0..range.until_offset).contains(&range.from_offset) && range.until_offset <= end_offset
    };
    let size_bytes = request.key_hashes.len();
    if !size_bytes.is_multiple_of(HASH_BYTES)
        || !(1..=MAX_HASHES_PER_ERASURE).contains(&(size_bytes / HASH_BYTES))
        || request.ranges.len() > MAX_RANGES_PER_ERASURE
        || !request.ranges.iter().all(is_inside)
    {
        return Err(Refusal::Invalid);
    }
    if state.erasures.size_bytes() + size_bytes as u64 > MAX_ERASURES_BYTES {
        return Err(Refusal::ErasuresFull);
    }
    // The keys may have had more records since the search.
    let unsearched = end_offsets.iter().zip(0..).filter_map(|(&until_offset, partition)| {
        let from_offset = request.searched_offsets.get(partition as usize).map_or(0, |offset| (*offset).max(0));
        (from_offset < until_offset).then_some(PartitionRange { partition, from_offset, until_offset })
    });
    let ranges = request.ranges.iter().copied().chain(unsearched).collect();
    // An erasure in a restored mirror can reach past the partitions' ends, and a later one must not cover less.
    let earlier = state.erasures(topic.id).map(|erasures| erasures.last());
    let covered = |(end_offset, index): (&i64, u32)| earlier.map_or(0, |it| it.end_offset(index).0).max(*end_offset);
    let end_offsets = end_offsets.iter().zip(0..).map(covered).collect();
    Ok(vec![Fact::ErasureBegun(Box::new(Erasure {
        topic: topic.id,
        number: state.erasures(topic.id).map_or(0, |erasures| erasures.last().number) + 1,
        slot: state.next_slot(),
        time_ms: now_ms,
        key_hashes: request.key_hashes.clone(),
        keys: request.keys,
        records: request.records,
        has_other_registry: request.has_other_registry,
        end_offsets,
        ranges,
        stage: ErasureStage::Hidden.into(),
        stage_epoch: state.epoch().0,
        fence: None,
        restarts: 0,
    }))])
}
