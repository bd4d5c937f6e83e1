//! Topic operations, holds and one-off commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_groups::CommitOffsets;
use siltlog_metadata::groups::{GroupOperation, MemberIdentity, OffsetAndMetadata, OffsetReset};
use siltlog_metadata::{CreateTopic, DeleteTopic, Offset, Request, RestoreTopic, TopicIdPartition, Trim};
use siltlog_store::Access;

use super::producer;
use crate::history::{AGED, FICKLE, KEYED, PLAIN};
use crate::journal::{TABLE, TRANSACTED};
use crate::ledger::KEEPER;
use crate::process::{Process, one_off};
use crate::world::World;

pub async fn create_topics(node: Process) {
    let compacted = [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0.1")];
    for (part, partitions, config) in [
        (PLAIN[0], 2, &[("retention.ms", "2592000000")][..]),
        (KEYED, 1, &compacted),
        (FICKLE, 1, &[]),
        (AGED, 1, &[("retention.bytes", "400")]),
        (TRANSACTED[0], 2, &[]),
        (TABLE, 1, &compacted),
    ] {
        let config: BTreeMap<_, _> = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let create =
            Request::CreateTopic(CreateTopic { topic: part.topic(), name: format!("t{}", part.0), partitions, config });
        assert_eq!(node.manifest.submit(create).await.unwrap().refusal(), None);
    }
    let reset = GroupOperation::Reset(OffsetReset { offsets: vec![aged(0)], evicts: false });
    assert_eq!(node.manifest.submit(reset.of(KEEPER)).await.unwrap().refusal(), None);
}

fn aged(offset: i64) -> OffsetAndMetadata {
    OffsetAndMetadata::new(TopicIdPartition { topic: AGED.topic(), partition: AGED.1 }, Offset(offset))
}

/// Holds and releases the aged partition, and moves the holder's offset either way, under the compactors' feet.
pub async fn keep(world: Arc<World>) {
    let longest_lull_ms = world.draw(200..2000);
    while world.is_stormy() {
        let (start_offset, coordinator) = {
            let head = &world.chain.lock().head;
            (
                head.topic(AGED.topic()).unwrap().partition(AGED.1).unwrap().start_offset(),
                head.coordinator(KEEPER).cloned(),
            )
        };
        let offsets = vec![aged((start_offset + if world.chance(0.5) { 0 } else { world.draw(0..30) }).0)];
        let commit = CommitOffsets {
            identity: MemberIdentity { generation: -1, ..MemberIdentity::default() },
            offsets,
            retention: None,
        };
        let hold = if world.chance(0.6) { GroupOperation::Hold(i64::MAX) } else { GroupOperation::Release(()) };
        if let Some(node) = world.any_writer().filter(|_| world.chance(0.5)) {
            node.pid.spawn(async move { _ = node.manifest.submit(hold.of(KEEPER)).await });
        } else if let Some(node) = world.live_nodes().into_iter().find(|node| Some(node.me()) == coordinator.as_ref()) {
            let seen = node.manifest.snapshot().next_slot();
            node.pid.spawn(async move { _ = node.node().groups.commit_offsets(KEEPER, &[commit], seen).await });
        }
        world.sleep_ms(0..longest_lull_ms).await;
    }
}

pub fn restore() -> Request {
    Request::RestoreTopic(RestoreTopic { topic: FICKLE.topic(), name: format!("t{}", FICKLE.0) })
}

/// Trims, deletes and restores one topic, through any writer.
pub async fn meddle(world: Arc<World>) {
    let longest_lull_ms = world.draw(200..4000);
    while world.is_stormy() {
        let request = match world.draw(0..6) {
            0 => {
                let mut history = world.history.lock();
                let offset = history.acknowledged_end(FICKLE) * 2 / 3;
                history.trimmed_to = history.trimmed_to.max(offset);
                Request::Trim(Trim { topic: FICKLE.topic(), cuts: vec![(FICKLE.1, Offset(offset)).into()] })
            }
            1 | 2 => Request::DeleteTopic(DeleteTopic { topic: FICKLE.topic(), purge: false }),
            _ => restore(),
        };
        if let Some(node) = world.any_writer() {
            node.pid.spawn(async move { _ = node.manifest.submit(request).await });
        }
        world.sleep_ms(0..longest_lull_ms).await;
    }
}

/// Runs `siltlog produce` and `siltlog compact`, one after another.
pub async fn run_commands(world: Arc<World>) {
    let longest_lull_ms = world.draw(200..6000);
    while world.is_stormy() {
        let shared = world.clone();
        let command = async move |node: Process| match shared.draw(0..3) {
            0 => producer::send_plainly(shared.clone(), node, 4).await,
            1 => _ = node.compact(shared.plan.gc_grace).await,
            _ => _ = node.compact(Duration::ZERO).await,
        };
        one_off(&world, Access::Write, command).await;
        world.sleep_ms(0..longest_lull_ms).await;
    }
}
