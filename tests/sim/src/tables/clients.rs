//! The producers of the tables' topics, and the operator who erases keys, and creates, syncs, rebuilds and deletes the
//! tables.

use std::sync::Arc;

use serde_json::json;
use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash};
use siltlog_metadata::tables::{
    CreateTable, DeleteTable, RebuildTable, TableDefinition, TablePartitioning, TableSettings,
};
use siltlog_metadata::{AlterTopic, CreateTopic, DeleteTopic, Offset, Request, RestoreTopic, TableId, TopicRef, Trim};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::Access;
use siltlog_store::faulty::START_MS;
use siltlog_writer::IncomingBatch;

use super::{DAY_MS, EXPIRED_BEFORE_MS, checker};
use crate::process::{Process, run_one_off};
use crate::topics::{ACCOUNTS, EVENTS, TRANSACTIONAL, TRANSACTIONAL_COMPACTED};
use crate::world::World;

/// Tables are deleted and created again under these names.
pub const NAMES: [&str; 3] = ["a", "b", "c"];

pub async fn create_topics(process: Process) {
    let compacted =
        [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0.1"), ("delete.retention.ms", "900")];
    for (partition, config) in [(EVENTS, &[("retention.bytes", "300")][..]), (ACCOUNTS, &compacted)] {
        let config = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let (topic, name) = (partition.topic(), format!("t{}", partition.topic_number));
        let create = Request::CreateTopic(CreateTopic { topic, name, partitions: 2, config });
        assert_eq!(process.manifest.submit(create).await.unwrap().refusal(), None);
    }
}

/// Sends batches of JSON to any writer. The checker learns from the chain which of them were stored.
pub async fn produce(world: Arc<World>) {
    let (drifts_at, max_interval_ms, mut count) = (world.draw(10..150), world.draw(200..800), 0);
    while world.faults_enabled() {
        let topic = world.pick([EVENTS, ACCOUNTS]).unwrap().topic();
        let partition = world.draw(0..world.chain.lock().head.any_topic(topic).unwrap().partition_count());
        let mut builder = BatchBuilder::default();
        for _ in 0..world.draw(1..5) {
            count += 1;
            // A key stays in one partition, and no two records have one timestamp, so no order has ties.
            let key = format!("{partition}-{}", world.draw(0..6));
            let latest_ms = if world.chance(0.1) { EXPIRED_BEFORE_MS - 10 * DAY_MS } else { START_MS - DAY_MS };
            let timestamp_ms = latest_ms - world.draw(0..3) * DAY_MS - world.draw(0..100) * 10_000 - count;
            let key = (topic == ACCOUNTS.topic() || world.chance(0.9)).then_some(key.as_bytes());
            let value = draw_value(&world, count, drifts_at);
            builder.push(&Record { timestamp_ms, key, value: value.as_deref(), headers: Vec::new() });
        }
        if let Some(process) = world.any_writer() {
            let batch = builder.finish(Codec::None, None);
            let incoming = vec![IncomingBatch { topic: TopicRef::Id(topic), partition, batch }];
            process.pid.spawn(async move {
                let Some(_connection) = process.connect() else { return };
                let receipt = process.writer.stream().append(incoming, process.writer.budget().take(0).await).await;
                receipt.outcomes(std::future::pending::<()>()).await;
            });
        }
        world.sleep_ms(0..max_interval_ms).await;
    }
}

/// After record number `drifts_at`, a field turns from whole numbers to fractions. New fields appear throughout.
fn draw_value(world: &World, number: i64, drifts_at: i64) -> Option<Vec<u8>> {
    let amount = match world.draw(0..40) {
        0..5 => return None,
        5 => return Some(vec![0xff, number as u8]),
        6 => json!("unknown"),
        _ if number > drifts_at => json!(number as f64 + 0.5),
        _ => json!(number),
    };
    Some(
        json!({ "id": number, "amount": amount, format!("since_{}", number / drifts_at % 4): true }).to_string().into(),
    )
}

/// Runs `siltlog table sync` and `siltlog compact`, one after another.
pub async fn run_commands(world: Arc<World>) {
    let max_interval_ms = world.draw(200..5000);
    while world.faults_enabled() {
        let shared = world.clone();
        let command = async move |process: Process| {
            let syncer = process.table_syncer();
            for table in process.manifest.snapshot().all_tables().filter(|_| shared.chance(0.7)) {
                _ = syncer.sync(table.definition.id).await;
            }
            if shared.chance(0.5) {
                _ = process.compact(shared.config.gc_grace).await;
            }
        };
        run_one_off(&world, Access::Write, command).await;
        world.sleep_ms(0..max_interval_ms).await;
    }
}

/// Creates a table under this name whenever there is none, and now and then rebuilds or deletes it.
pub async fn manage_table(world: Arc<World>, name: &'static str) {
    let mean_life_ms = world.pick([4000.0, 10_000.0, 100_000.0]).unwrap();
    while world.faults_enabled() {
        let table = world.chain.lock().head.table_named_like(name).map(|table| table.definition.id);
        let request = match table {
            None => {
                // As with `siltlog table create`, a table adopts the files that another has left.
                let kept = checker(&world).occupant(name).cloned();
                let predecessor = kept.as_ref().map(|kept| kept.id);
                let id = TableId::from_random(world.draw(0..u128::MAX));
                let definition =
                    TableDefinition { id, predecessor, ..kept.unwrap_or_else(|| draw_definition(&world, name)) };
                Some(Request::CreateTable(CreateTable { definition }))
            }
            Some(table) => world.chance(500.0 / mean_life_ms).then(|| match world.draw(0..5) {
                0..2 => Request::RebuildTable(RebuildTable { table }),
                kind => Request::DeleteTable(DeleteTable { table, keep_files: kind == 2 }),
            }),
        };
        submit_anywhere(&world, request);
        world.sleep_ms(0..1000).await;
    }
}

fn draw_definition(world: &World, name: &str) -> TableDefinition {
    let partition =
        world.pick([EVENTS, EVENTS, ACCOUNTS, ACCOUNTS, TRANSACTIONAL[0], TRANSACTIONAL_COMPACTED]).unwrap();
    // The transactional producers give all records one timestamp, and put a key in any partition.
    let is_upsert = partition != TRANSACTIONAL[0] && world.chance(0.5);
    let partitionings =
        [TablePartitioning::Day, TablePartitioning::Day, TablePartitioning::Month, TablePartitioning::None];
    TableDefinition {
        name: name.into(),
        topic: partition.topic(),
        is_upsert,
        is_ordered_by_time: is_upsert && partition != TRANSACTIONAL_COMPACTED && world.chance(0.5),
        partitioning: world.pick(partitionings).unwrap().into(),
        store_url: "simulated".into(),
        settings: TableSettings {
            every_ms: 1000,
            retention_ms: world.chance(0.3).then_some(START_MS - EXPIRED_BEFORE_MS),
            snapshot_retention_ms: world.pick([0, 0, 2000, DAY_MS]).unwrap(),
            pins: String::new(),
        },
        ..TableDefinition::default()
    }
}

/// Trims, grows, deletes and restores the topic of `EVENTS`.
pub async fn change_topic(world: Arc<World>) {
    let (topic, max_interval_ms) = (EVENTS.topic(), world.draw(2000..20_000));
    while world.faults_enabled() {
        let request = match world.draw(0..6) {
            _ if world.chain.lock().head.topic(topic).is_none() => {
                Request::RestoreTopic(RestoreTopic { topic, name: "restored".into() })
            }
            0..2 => {
                let end_offset = world.chain.lock().head.any_partition(topic, 0).unwrap().end_offset();
                let offset = Offset(world.draw(0..=end_offset.0));
                let mut checker = checker(&world);
                let trimmed_to = checker.trimmed_to.entry((topic, 0)).or_default();
                *trimmed_to = offset.0.max(*trimmed_to);
                Request::Trim(Trim { topic, cuts: vec![(0, offset).into()] })
            }
            2 => Request::DeleteTopic(DeleteTopic { topic, purge: false }),
            _ => Request::AlterTopic(AlterTopic::new(topic, Some(world.draw(3..5)), None)),
        };
        submit_anywhere(&world, Some(request));
        for _ in 0..world.draw(0..max_interval_ms / 500) {
            world.sleep_ms(if world.faults_enabled() { 0..1000 } else { 0..1 }).await;
        }
    }
}

/// Now and then erases a key, which the producers go on using. In half of the runs it erases none, since each erasure
/// takes away the snapshots that the checker would otherwise see expire.
pub async fn erase_keys(world: Arc<World>) {
    let rate = world.pick([0.0, 0.0, 0.05, 0.2]).unwrap();
    while world.faults_enabled() {
        let topic = world.pick([EVENTS, ACCOUNTS]).unwrap().topic();
        let key = format!("{}-{}", world.draw(0..2), world.draw(0..6));
        let key_hashes = ErasedKeyHash::pack([ErasedKeyHash::of(topic, key.as_bytes())]);
        let erase = Request::EraseKeys(EraseKeys { topic, key_hashes, keys: 1, ..EraseKeys::default() });
        submit_anywhere(&world, world.chance(rate).then_some(erase));
        world.sleep_ms(0..1000).await;
    }
}

fn submit_anywhere(world: &World, request: Option<Request>) {
    if let Some((request, process)) = request.zip(world.any_writer()) {
        world.trace(format!("{request:?}"));
        process.pid.spawn(async move { _ = process.manifest.submit(request).await });
    }
}
