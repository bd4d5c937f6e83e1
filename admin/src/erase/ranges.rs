//! Fits the ranges of offsets in which a search has found records into one request.

use siltlog_metadata::erasures::EraseKeys;

/// Leaves `request` with at most `limit` ranges. Every offset that it covered stays covered, by a range or by lying
/// beyond its partition's searched offset.
pub(super) fn coarsen(request: &mut EraseKeys, limit: usize) {
    let ranges = &mut request.ranges;
    ranges.sort_unstable_by_key(|range| (range.partition, range.from_offset));
    let neighbours = ranges.windows(2).filter(|pair| pair[0].partition == pair[1].partition);
    let mut gaps = Vec::from_iter(neighbours.map(|pair| pair[1].from_offset - pair[0].until_offset));
    gaps.sort_unstable();
    // The narrowest gaps are closed, since the compactor has to read all that a range covers.
    let widest = gaps.iter().take(ranges.len().saturating_sub(limit)).fold(0, |widest, gap| widest.max(*gap));
    ranges.dedup_by(|next, joined| {
        let joins = next.partition == joined.partition && next.from_offset - joined.until_offset <= widest;
        if joins {
            joined.until_offset = joined.until_offset.max(next.until_offset);
        }
        joins
    });
    // Only more partitions than `limit` can leave too many.
    for range in ranges.drain(limit.min(ranges.len())..) {
        let searched = &mut request.searched_offsets[range.partition as usize];
        *searched = range.from_offset.min(*searched);
    }
}
