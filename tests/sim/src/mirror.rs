//! A run in which two mirrors copy a model source, under all the faults of an ordinary run. They are also killed at
//! random, while the source has transactions, cleans, trims and truncates.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use siltlog_compactor::{VerifyDepth, verify_chain};
use siltlog_metadata::{Offset, TopicRef};
use siltlog_mirror::model::{ModelRecord, ModelSource, Producer};
use siltlog_mirror::{Mirror, MirrorOptions, Promotion};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::Access;
use siltlog_store::faulty::START_MS;
use siltlog_writer::{AppendError, IncomingBatch};
use tokio::time::{sleep, timeout};

use crate::executor::OUTSIDE;
use crate::process::{Process, Roles, run_one_off};
use crate::run::{check_quiescence, end_faults, finish_in_time, start_faults, wait_until};
use crate::world::{RunConfig, World};

const FAULT_SECONDS: u32 = 20;
const PLAIN: &str = "plain";
const TRIMMED: &str = "trimmed";
const COMPACTED: &str = "compacted";
/// This topic has no transactions, and is truncated now and then.
const TRUNCATED: &str = "truncated";

/// Makes a run one of this kind, with at least one compactor.
pub fn with_mirror(config: &mut RunConfig) {
    (config.has_mirror, config.starts_at_first_level) = (true, false);
    config.node_roles.retain(|roles| roles.writes);
    config.node_roles.push(Roles { writes: false, reads: false, compacts: true });
}

pub async fn run(world: &Arc<World>) {
    let source = ModelSource::new(world.draw(0..u64::MAX));
    let compacts = [("cleanup.policy", "compact"), ("delete.retention.ms", "0"), ("min.cleanable.dirty.ratio", "0.1")];
    for (name, settings) in [(PLAIN, &[][..]), (TRIMMED, &[]), (COMPACTED, &compacts), (TRUNCATED, &[])] {
        source.lock().create(name, 1, settings);
    }
    source.lock().fault_rate = world.draw(0.0..0.1);
    run_one_off(world, Access::Create, async |_| {}).await.unwrap();
    start_faults(world);
    let clients = [
        OUTSIDE.run(change_source(world.clone(), source.clone())),
        OUTSIDE.run(run_mirrors(world.clone(), source.clone())),
        OUTSIDE.run(run_mirrors(world.clone(), source.clone())),
        OUTSIDE.run(try_to_produce(world.clone())),
    ];
    end_faults(world, FAULT_SECONDS).await;
    finish_in_time("clients and commands finish", join_all(clients)).await;
    source.lock().fault_rate = 0.0;
    source.lock().end_transactions(START_MS);
    // This gives late writes the time to land, and every node that was told to stop the time to do so.
    sleep(Duration::from_secs(15)).await;
    wait_until("every node is up", || world.live_nodes().len() == world.config.node_roles.len()).await;
    follow_until_idle(world, &source).await;
    let audit = run_one_off(world, Access::Write, async move |process| audit(&process, &source).await);
    finish_in_time("a new process reads, promotes and compacts everything", audit).await.unwrap();
}

fn options(follows: bool, memory_bytes: usize) -> MirrorOptions {
    let (flush_interval, refresh_interval) = (Duration::from_millis(300), Duration::from_secs(2));
    MirrorOptions { follows, memory_bytes, accepts_loss: true, flush_interval, refresh_interval, ..Default::default() }
}

async fn change_source(world: Arc<World>, source: Arc<ModelSource>) {
    while world.faults_enabled() {
        change_once(&world, &source);
        world.sleep_ms(0..200).await;
    }
}

fn change_once(world: &World, source: &ModelSource) {
    let (mut cluster, choice) = (source.lock(), world.draw(0..100));
    match choice {
        0..5 => cluster.topic(COMPACTED).partitions[0].clean(false),
        5..7 => {
            let log = &mut cluster.topic(TRIMMED).partitions[0];
            log.trim(Offset(world.draw(0..=log.offsets().stable_offset.0)));
        }
        7 => cluster.topic(PLAIN).partitions.push(Default::default()),
        8..20 => {
            // The topic at once grows past where it was, so that only the leader epoch shows the truncation.
            let (log, dropped) = (&mut cluster.topic(TRUNCATED).partitions[0], if choice == 8 { 3 } else { 0 });
            log.truncate(dropped);
            for value in (0..=dropped).map(|_| Some(world.draw(0..u64::MAX).to_string())) {
                log.append(Producer::Plain, vec![ModelRecord { key: "k".into(), value, timestamp_ms: START_MS }]);
            }
        }
        _ => cluster.step(world.pick([PLAIN, TRIMMED, COMPACTED]).unwrap(), START_MS),
    }
}

/// Runs `siltlog mirror` again and again, and kills it at random.
async fn run_mirrors(world: Arc<World>, source: Arc<ModelSource>) {
    while world.faults_enabled() {
        let options = options(world.chance(0.7), world.pick([3000, 64 << 20]).unwrap());
        let (source, life) = (source.clone(), Duration::from_millis(world.draw(0..8000)));
        let mirror = async move |process: Process| {
            let mirror = Mirror::new(process.manifest.clone(), source, options).unwrap();
            let _ = timeout(life, mirror.run()).await;
            let report = mirror.report();
            let is_expected = |(name, why): (&str, &str)| name == TRUNCATED || why.starts_with("gave up");
            assert!(report.stopped().all(is_expected), "a mirror has stopped a topic for no reason: {report:?}");
            process.pid.kill();
        };
        run_one_off(&world, Access::Write, mirror).await;
        world.sleep_ms(0..3000).await;
    }
}

async fn produce(process: &Process) -> Result<Offset, AppendError> {
    let mut builder = BatchBuilder::default();
    builder.push(&Record { timestamp_ms: process.manifest.host().now_ms(), key: Some(b"here"), ..Record::default() });
    let batch =
        IncomingBatch { topic: TopicRef::Name(PLAIN.into()), partition: 0, batch: builder.finish(Codec::None, None) };
    let pending = process.writer.stream().append(vec![batch], process.writer.budget().take(0).await).await;
    Ok(pending.outcomes(std::future::pending::<()>()).await.remove(0)?.base_offset)
}

async fn try_to_produce(world: Arc<World>) {
    while world.faults_enabled() {
        if let Some(process) = world.any_writer() {
            process
                .pid
                .spawn(async move { assert!(produce(&process).await.is_err(), "a mirrored topic took a record") });
        }
        world.sleep_ms(0..2000).await;
    }
}

/// Checks that a mirror which follows catches up, and that the cluster then stops writing while it runs.
async fn follow_until_idle(world: &Arc<World>, source: &Arc<ModelSource>) {
    let (shared, source) = (world.clone(), source.clone());
    let follow = async move |process: Process| {
        let mirror = Mirror::new(process.manifest.clone(), source, options(true, 64 << 20)).unwrap();
        tokio::select! {
            biased;
            ended = mirror.run() => panic!("a mirror that follows has ended: {ended:?}"),
            () = check_quiescence(&shared) => {}
        }
    };
    run_one_off(world, Access::Write, follow).await.unwrap();
}

async fn audit(process: &Process, source: &ModelSource) {
    for _ in 0..2 {
        for name in [PLAIN, TRIMMED, COMPACTED, TRUNCATED] {
            source.assert_copied(&process.reader, &process.manifest.sync().await.unwrap(), name).await;
        }
        process.compact(Duration::ZERO).await.expect("a compactor fails after the faults");
    }
    let damage = process.compactor(Duration::ZERO).verify(VerifyDepth::Deep).await.unwrap().damage;
    assert!(damage.is_empty(), "verify finds damage: {damage:?}");
    assert!(verify_chain(process.manifest.store()).await.unwrap().0.is_empty(), "verify finds damage in the chain");
    let promotion = Promotion::check(&process.manifest, PLAIN, source, true).await.unwrap();
    promotion.commit(&process.manifest).await.unwrap();
    let end_offset = source.log(PLAIN, 0).offsets().end_offset;
    assert_eq!(produce(process).await, Ok(end_offset), "a promoted topic does not go on from its source's end");
}
