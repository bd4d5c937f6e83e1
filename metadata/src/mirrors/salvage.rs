//! Infers what a lost commit did to a mirrored topic.

use super::{Mirror, Mirrored};
use crate::apply::CommitInfo;
use crate::{Fact, Offset, OpenTransaction, Salvage, TopicId, TopicIdPartition, log, topics};

pub(super) fn prepare(salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
    match fact {
        Fact::MirrorChanged(mirror) => topics::ensure_partition(salvage, mirror.topic, 0, commit),
        Fact::Mirrored(mirrored) => prepare_runs(salvage, mirrored, commit),
        // Only a promoted topic takes producers' records, and a mirror must not append behind those.
        Fact::Appended(appended) => {
            for extent in appended.blocks.iter().flat_map(|block| &block.extents) {
                if salvage.state.is_mirrored(extent.topic) {
                    let topic_partition = TopicIdPartition { topic: extent.topic, partition: extent.partition };
                    abort_ended(salvage, topic_partition, &[], extent.span.base_offset(), commit);
                    salvage.assume(Fact::MirrorPromoted(extent.topic), commit);
                }
            }
        }
        _ => {}
    }
}

fn prepare_runs(salvage: &mut Salvage, mirrored: &Mirrored, commit: CommitInfo) {
    for run in &mirrored.runs {
        let topic_partition = TopicIdPartition { topic: run.topic, partition: run.position.partition };
        topics::ensure_partition(salvage, run.topic, topic_partition.partition, commit);
        topics::ensure_live(salvage, run.topic, commit);
        ensure_mirror(salvage, run.topic, commit);
        abort_ended(salvage, topic_partition, &run.open_before, run.from_offset(), commit);
        log::extend_partition(salvage, topic_partition, run.from_offset(), commit);
    }
}

/// Writes a marker for each aborted transaction whose own marker was in a lost commit, as far as the offsets before
/// `until_offset` have room. Without one, its records would count as committed.
fn abort_ended(
    salvage: &mut Salvage,
    TopicIdPartition { topic, partition }: TopicIdPartition,
    still_open: &[OpenTransaction],
    until_offset: Offset,
    commit: CommitInfo,
) {
    let _ = salvage.state.topics.edit_partition(topic, partition, |partition| {
        let mut room = until_offset.count_since(partition.end_offset());
        let has_ended = |open: &OpenTransaction| {
            let key = |open: &OpenTransaction| (open.producer_id, open.first_offset);
            let has_ended = room > 0 && !still_open.iter().any(|later| key(later) == key(open));
            room -= u64::from(has_ended);
            has_ended
        };
        partition.abort_open_transactions(has_ended, commit.time_ms);
        Ok(())
    });
}

fn ensure_mirror(salvage: &mut Salvage, topic: TopicId, commit: CommitInfo) {
    if salvage.state.mirror(topic).is_none() {
        salvage.notes.push(
            "a mirrored topic's source was in the lost commit, so it is no longer copied; `siltlog topic promote \
             --force` opens it to producers"
                .into(),
        );
        salvage.assume(Fact::MirrorChanged(Box::new(Mirror { topic, ..Mirror::default() })), commit);
    }
}
