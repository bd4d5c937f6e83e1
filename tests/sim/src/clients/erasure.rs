//! The clients of `ERASABLE`: a producer, a consumer, and an operator who erases keys and trims. They report to the
//! `ErasureChecker`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join3;
use siltlog_admin::{AdminOperation, KeysToErase};
use siltlog_metadata::erasures::ErasureStage;
use siltlog_metadata::{CreateTopic, Offset, Request, State, TopicRef, Trim};
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError};
use siltlog_records::decode::SchemaCatalog;
use siltlog_segment::{BatchBuilder, Batches, Codec, PlacedBatch, Record};
use siltlog_writer::IncomingBatch;

use super::producer::TIMESTAMP_MS;
use crate::checkers::erasure::KEYS;
use crate::process::Process;
use crate::topics::ERASABLE;
use crate::world::World;

/// Creates the topic. It has the settings of `DELETABLE`, so that it shares sealed segments with other topics.
pub async fn create_topic(process: Process) {
    let (topic, name) = (ERASABLE.topic(), format!("t{}", ERASABLE.topic_number));
    let create = Request::CreateTopic(CreateTopic { topic, name, partitions: 1, ..CreateTopic::default() });
    assert_eq!(process.manifest.submit(create).await.unwrap().refusal(), None);
}

/// Runs the three clients while the faults last.
pub async fn run(world: Arc<World>) {
    join3(repeat(&world, 500, produce), repeat(&world, 800, consume), repeat(&world, 4000, operate)).await;
}

/// Starts `action` on a random writer again and again, with pauses of up to about `max_interval_ms`.
async fn repeat<F: Future<Output = ()> + 'static>(
    world: &Arc<World>,
    max_interval_ms: u64,
    action: fn(Arc<World>, Process) -> F,
) {
    let max_interval_ms = world.draw(max_interval_ms / 4..max_interval_ms);
    while world.faults_enabled() {
        world.any_writer().into_iter().for_each(|process| process.pid.spawn(action(world.clone(), process)));
        world.sleep_ms(1..max_interval_ms).await;
    }
}

async fn produce(world: Arc<World>, process: Process) {
    let Some(_connection) = process.connect() else { return };
    let (mut builder, mut ids) = (BatchBuilder::default(), Vec::new());
    for _ in 0..world.draw(1..4) {
        let key = world.draw(0..KEYS);
        let (id, value) = world.chain.lock().erasures.on_send(key);
        builder.push(&Record {
            timestamp_ms: TIMESTAMP_MS,
            key: Some(&[key]),
            value: Some(&value),
            headers: Vec::new(),
        });
        ids.push(id);
    }
    let (topic, batch) = (TopicRef::Id(ERASABLE.topic()), builder.finish(Codec::None, None));
    let memory = process.writer.budget().take(batch.len()).await;
    let receipt = process.writer.stream().append(vec![IncomingBatch { topic, partition: 0, batch }], memory).await;
    if let Ok(appended) = receipt.outcomes(std::future::pending::<()>()).await.remove(0) {
        (appended.base_offset.0..).zip(ids).for_each(|(offset, id)| world.chain.lock().erasures.on_stored(offset, id));
    }
}

/// Makes one fetch from a random offset, on any node that serves them.
async fn consume(world: Arc<World>, writer: Process) {
    let process = world.pick(world.live_nodes().into_iter().filter(|node| node.me().is_reader)).unwrap_or(writer);
    let end_offset = world.chain.lock().erasures.known_end();
    let offset = world.draw(0..=end_offset);
    process.pid.spawn(async move { _ = fetch_once(&world, &process, offset).await });
}

/// Erases a key or two as `siltlog topic erase` does, or trims, which leaves records that no search finds.
async fn operate(world: Arc<World>, process: Process) {
    let (end_offset, earlier) = {
        let erasures = &world.chain.lock().erasures;
        (erasures.known_end(), erasures.erasure_count())
    };
    if world.chance(0.3) {
        let cuts = vec![(ERASABLE.index, Offset(end_offset / 2)).into()];
        return drop(process.manifest.submit(Request::Trim(Trim { topic: ERASABLE.topic(), cuts })).await);
    }
    let keys = BTreeSet::from_iter((0..world.draw(1..3)).map(|_| world.draw(0..KEYS)));
    let texts = Vec::from_iter(keys.iter().map(|key| format!("{key:02x}")));
    let given = KeysToErase::new(texts.iter().map(String::as_str), true, |_| String::new()).unwrap();
    let (admin, manifest) = (&process.node().admin, process.manifest.clone());
    let catalog = SchemaCatalog::of_state(move || manifest.snapshot());
    let Ok(plan) = admin.plan_erasure(&process.reader, ERASABLE.topic(), &given, catalog, &|_| {}).await else {
        return;
    };
    // The operator takes a while to confirm, and the keys get more records meanwhile.
    world.sleep_ms(0..1000).await;
    if world.faults_enabled() && admin.perform(&process.reader, &AdminOperation::EraseKeys(plan.into())).await.is_ok() {
        world.chain.lock().erasures.assert_erased(&keys, end_offset, earlier);
    }
}

/// Fetches from `position` and checks what comes. Returns the offset to go on from.
async fn fetch_once(world: &World, process: &Process, mut position: i64) -> i64 {
    let known = process.manifest.snapshot().erasures(ERASABLE.topic()).map_or(0, |erasures| erasures.last().number);
    let (topic, max_bytes) = (TopicRef::Id(ERASABLE.topic()), world.draw(1..5000));
    let partitions = vec![FetchPartition { topic, partition: ERASABLE.index, offset: Offset(position), max_bytes }];
    let fetch = Fetch { partitions, max_bytes, min_bytes: 1, isolation: Isolation::Committed, compresses: true };
    let give_up = tokio::time::sleep(Duration::from_millis(200));
    let fetched = match process.reader.fetch(&fetch, &mut ReadAhead::default(), give_up).await.partitions.remove(0) {
        Ok(fetched) => fetched,
        Err(ReadError::Unavailable(_)) => return position,
        Err(ReadError::Damaged { .. }) if process.corruption.of_records.load(SeqCst) => return position,
        Err(ReadError::OutOfRange { start_offset, .. }) if position < start_offset.0 => return start_offset.0,
        Err(error) => panic!("a consumer cannot read {ERASABLE:?} at {position}: {error}"),
    };
    let erasures = &mut world.chain.lock().erasures;
    for batch in Batches(fetched.batches.to_bytes()).map(Result::unwrap) {
        let visit = |Offset(offset), record: &Record<'_>| {
            erasures.on_read(offset, record.value.expect("every record has a value"), known);
            erasures.on_skip(position..offset);
            position = position.max(offset + 1);
        };
        PlacedBatch { base_offset: batch.base_offset(), batch }.for_each(visit).unwrap();
    }
    erasures.on_skip(position..fetched.next_offset.0);
    fetched.next_offset.0
}

pub fn are_all_collected(state: &State) -> bool {
    state.all_erasures().all(|erasures| erasures.last().stage() == ErasureStage::Collected)
}

/// Reads the whole partition after a compactor with no grace period has run, which must have finished every erasure.
pub async fn audit(world: &World, process: &Process) {
    let state = process.manifest.snapshot();
    assert!(are_all_collected(&state), "a compactor with no grace period has left an erasure unfinished");
    world.chain.lock().erasures.assert_all_gone();
    let (mut position, end_offset) = (0, state.any_partition(ERASABLE.topic(), ERASABLE.index).unwrap().end_offset());
    assert!(end_offset.0 >= world.chain.lock().erasures.known_end(), "a record of {ERASABLE:?} is lost");
    while position < end_offset.0 {
        position = fetch_once(world, process, position).await;
    }
}
