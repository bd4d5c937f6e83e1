//! What an operator does: creating, trimming, deleting and restoring topics, setting holds, and running one-off
//! commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_groups::CommitOffsets;
use siltlog_metadata::groups::{GroupOperation, MemberIdentity, OffsetAndMetadata, OffsetReset};
use siltlog_metadata::{CreateTopic, DeleteTopic, Offset, Request, RestoreTopic, TopicIdPartition, Trim};
use siltlog_store::Access;

use super::producer;
use crate::checkers::groups::HOLDING_GROUP;
use crate::process::{Process, run_one_off};
use crate::topics::{COMPACTED, DELETABLE, PLAIN, SIZE_LIMITED, TRANSACTIONAL, TRANSACTIONAL_COMPACTED};
use crate::world::World;

/// Creates the topics of `topics.rs`, and `HOLDING_GROUP`.
pub async fn create_topics(process: Process) {
    let compacted = [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0.1")];
    for (partition, partitions, config) in [
        (PLAIN[0], 2, &[("retention.ms", "2592000000")][..]),
        (COMPACTED, 1, &compacted),
        (DELETABLE, 1, &[]),
        (SIZE_LIMITED, 1, &[("retention.bytes", "400")]),
        (TRANSACTIONAL[0], 2, &[]),
        (TRANSACTIONAL_COMPACTED, 1, &compacted),
    ] {
        let config: BTreeMap<_, _> = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let create = Request::CreateTopic(CreateTopic {
            topic: partition.topic(),
            name: format!("t{}", partition.topic_number),
            partitions,
            config,
        });
        assert_eq!(process.manifest.submit(create).await.unwrap().refusal(), None);
    }
    let reset = GroupOperation::Reset(OffsetReset { offsets: vec![size_limited_offset(0)], evicts: false });
    assert_eq!(process.manifest.submit(reset.of(HOLDING_GROUP)).await.unwrap().refusal(), None);
}

fn size_limited_offset(offset: i64) -> OffsetAndMetadata {
    OffsetAndMetadata::new(
        TopicIdPartition { topic: SIZE_LIMITED.topic(), partition: SIZE_LIMITED.index },
        Offset(offset),
    )
}

/// Sets and releases the hold of `HOLDING_GROUP`, and moves its offset forwards and back, while compactors apply
/// retention.
pub async fn change_holds(world: Arc<World>) {
    let max_interval_ms = world.draw(200..2000);
    while world.faults_enabled() {
        let (start_offset, coordinator) = {
            let head = &world.chain.lock().head;
            (
                head.topic(SIZE_LIMITED.topic()).unwrap().partition(SIZE_LIMITED.index).unwrap().start_offset(),
                head.coordinator(HOLDING_GROUP).cloned(),
            )
        };
        let offsets =
            vec![size_limited_offset((start_offset + if world.chance(0.5) { 0 } else { world.draw(0..30) }).0)];
        let commit = CommitOffsets {
            identity: MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() },
            offsets,
            retention: None,
        };
        let hold = if world.chance(0.6) { GroupOperation::Hold(i64::MAX) } else { GroupOperation::Release(()) };
        if let Some(process) = world.any_writer().filter(|_| world.chance(0.5)) {
            process.pid.spawn(async move { _ = process.manifest.submit(hold.of(HOLDING_GROUP)).await });
        } else if let Some(process) =
            world.live_nodes().into_iter().find(|process| Some(process.me()) == coordinator.as_ref())
        {
            let seen = process.manifest.snapshot().next_slot();
            process
                .pid
                .spawn(async move { _ = process.node().groups.commit_offsets(HOLDING_GROUP, &[commit], seen).await });
        }
        world.sleep_ms(0..max_interval_ms).await;
    }
}

pub fn restore_request() -> Request {
    Request::RestoreTopic(RestoreTopic { topic: DELETABLE.topic(), name: format!("t{}", DELETABLE.topic_number) })
}

/// Trims, deletes and restores the topic of `DELETABLE`, through any writer.
pub async fn trim_delete_and_restore(world: Arc<World>) {
    let max_interval_ms = world.draw(200..4000);
    while world.faults_enabled() {
        let request = match world.draw(0..6) {
            0 => {
                let mut history = world.history.lock();
                let offset = history.acknowledged_end(DELETABLE) * 2 / 3;
                history.trimmed_to = history.trimmed_to.max(offset);
                Request::Trim(Trim { topic: DELETABLE.topic(), cuts: vec![(DELETABLE.index, Offset(offset)).into()] })
            }
            1 | 2 => Request::DeleteTopic(DeleteTopic { topic: DELETABLE.topic(), purge: false }),
            _ => restore_request(),
        };
        if let Some(process) = world.any_writer() {
            process.pid.spawn(async move { _ = process.manifest.submit(request).await });
        }
        world.sleep_ms(0..max_interval_ms).await;
    }
}

/// Runs `siltlog produce` and `siltlog compact`, one after another.
pub async fn run_commands(world: Arc<World>) {
    let max_interval_ms = world.draw(200..6000);
    while world.faults_enabled() {
        let shared = world.clone();
        let command = async move |process: Process| match shared.draw(0..3) {
            0 => producer::run_plain(shared.clone(), process, 4).await,
            1 => _ = process.compact(shared.config.gc_grace).await,
            _ => _ = process.compact(Duration::ZERO).await,
        };
        run_one_off(&world, Access::Write, command).await;
        world.sleep_ms(0..max_interval_ms).await;
    }
}
