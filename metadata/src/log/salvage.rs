//! Infers which offsets a lost commit gave out. They become gaps, so that no offset is ever given out twice.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::apply::CommitInfo;
use crate::topics;
use crate::{Fact, Offset, Replaced, Salvage, Swapped, TopicIdPartition, Trimmed};

pub(super) fn prepare(salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
    match fact {
        Fact::Appended(appended) => {
            let mut seen = BTreeSet::new();
            for extent in appended.blocks.iter().flat_map(|block| &block.extents) {
                let topic_partition = TopicIdPartition { topic: extent.topic, partition: extent.partition };
                if seen.insert(topic_partition) {
                    extend_partition(salvage, topic_partition, extent.span.base_offset(), commit);
                }
                // Only a live topic accepts records. If this one stayed deleted, it would be purged with them.
                topics::ensure_live(salvage, extent.topic, commit);
            }
        }
        &Fact::Trimmed(Trimmed { topic, partition, start_offset }) => {
            extend_partition(salvage, TopicIdPartition { topic, partition }, Offset(start_offset), commit);
        }
        Fact::Swapped(swapped) => {
            for &Replaced { topic, partition, until_offset, gaps_until, .. } in &swapped.replaced {
                extend_partition(
                    salvage,
                    TopicIdPartition { topic, partition },
                    Offset(until_offset.max(gaps_until)),
                    commit,
                );
            }
        }
        _ => {}
    }
}

/// Makes the partition exist and end no earlier than `end_offset`. The offsets that this adds are a gap.
pub(crate) fn extend_partition(
    salvage: &mut Salvage,
    topic_partition: TopicIdPartition,
    end_offset: Offset,
    commit: CommitInfo,
) {
    let TopicIdPartition { topic, partition: index } = topic_partition;
    topics::ensure_partition(salvage, topic, index, commit);
    // The partition is still missing if its index is beyond the limit. The fact that names it is then left out.
    let _ = salvage.state.topics.edit_partition(topic, index, |partition| {
        if partition.end_offset < end_offset {
            salvage.gaps.push((topic_partition, partition.end_offset..end_offset));
            (partition.end_offset, partition.gaps_until) = (end_offset, end_offset);
        }
        Ok(())
    });
}

/// Takes a swap's offsets out of the gaps. A compactor that knew the lost commit has copied their records, so they are
/// not lost.
pub(crate) fn close_gaps(salvage: &mut Salvage, swapped: &Swapped) {
    for replaced in &swapped.replaced {
        let copied = TopicIdPartition { topic: replaced.topic, partition: replaced.partition };
        let remainders = |(topic_partition, gap): (TopicIdPartition, Range<Offset>)| {
            let (from, until) = if topic_partition == copied {
                (replaced.from_offset(), replaced.until_offset())
            } else {
                (Offset::MIN, Offset::MIN)
            };
            [(topic_partition, gap.start..gap.end.min(from)), (topic_partition, gap.start.max(until)..gap.end)]
        };
        salvage.gaps = salvage.gaps.drain(..).flat_map(remainders).filter(|(_, gap)| !gap.is_empty()).collect();
    }
}

/// The gaps, without the offsets that have since been trimmed or purged anyway.
pub(crate) fn retained_gaps(salvage: &Salvage) -> Vec<(TopicIdPartition, Range<Offset>)> {
    let retained = |(topic_partition, gap): &(TopicIdPartition, Range<Offset>)| {
        let start_offset = salvage.state.any_partition(topic_partition.topic, topic_partition.partition)?.start_offset;
        Some((*topic_partition, gap.start.max(start_offset)..gap.end)).filter(|(_, gap)| !gap.is_empty())
    };
    salvage.gaps.iter().filter_map(retained).collect()
}
