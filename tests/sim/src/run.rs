//! One run of the simulation: a phase of faults, and then the checks that the cluster recovers, has lost nothing, and
//! goes idle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use siltlog_compactor::{VerifyDepth, verify_chain};
use siltlog_guards::{CLOCK_TOLERANCE_MS, Guard};
use siltlog_metadata::groups::{Group, GroupState};
use siltlog_metadata::{FormatLevel, Offset};
use siltlog_store::Access;
use tokio::time::{sleep, timeout};

use crate::checkers::groups::SHARED_GROUP;
use crate::clients::{backup, consumer, erasure, group_member, http, operator, producer, schemas, transactional};
use crate::executor::{self, OUTSIDE};
use crate::process::{Process, run_one_off};
use crate::topics::{NON_TRANSACTIONAL, PLAIN};
use crate::world::{RunConfig, World};
use crate::{clocks, nemesis, tables, upgrade};

const FAULT_SECONDS: u32 = 20;
/// How many members the consumer group has.
const MEMBERS: usize = 3;
/// How long each step after the fault phase may take. Requests from the fault phase may still take a quarter of this to
/// fail.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// The cluster counts as idle once it has written nothing for this long.
const IDLE_TIME: Duration = Duration::from_secs(15);

/// Runs the simulation for `seed`, and panics if a guarantee is broken. Returns a fingerprint of all that happened.
pub fn run(seed: u64, bias: fn(&mut RunConfig), disabled_guard: Option<Guard>) -> u64 {
    Guard::switch_off(disabled_guard);
    let (fingerprint, world) = executor::block_on(seed, async move {
        let world = World::with_bias(seed, bias);
        // The nodes and the world refer to each other, so without this neither would ever be freed.
        struct RemoveNodesOnDrop(Arc<World>);
        impl Drop for RemoveNodesOnDrop {
            fn drop(&mut self) {
                drop(std::mem::take(&mut *self.0.nodes.lock()));
            }
        }
        let _remove_nodes = RemoveNodesOnDrop(world.clone());
        world.trace(format!("{:?}", world.config));
        if world.config.has_tables {
            tables::run(&world).await
        } else if world.config.has_mirror {
            crate::mirror::run(&world).await
        } else {
            run_without_tables(&world, seed).await
        }
        (world.fingerprint(), Arc::downgrade(&world))
    });
    assert_eq!(world.strong_count(), 0, "a process has left memory behind");
    fingerprint
}

async fn run_without_tables(world: &Arc<World>, seed: u64) {
    if world.config.starts_at_first_level {
        upgrade::create_at_first_level(world).await;
    }
    run_one_off(world, Access::Create, operator::create_topics).await.unwrap();
    if world.config.has_erasures {
        run_one_off(world, Access::Write, erasure::create_topic).await.unwrap();
    }
    let has_schema_clients = seed % 7 == 2;
    fault_phase(world, seed % 7 == 5, has_schema_clients).await;
    check_liveness(world, has_schema_clients).await;
    audit(world).await;
    check_quiescence(world).await;
}

pub async fn finish_in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(STEP_TIMEOUT, work).await.unwrap_or_else(|_| panic!("no progress after the faults: {what}"))
}

pub async fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    finish_in_time(what, waiting).await;
}

/// Starts the nodes, the clients and the faults. Returns once the faults have stopped and the clients have finished.
async fn fault_phase(world: &Arc<World>, has_http_client: bool, has_schema_clients: bool) {
    start_faults(world);
    (0..MEMBERS).for_each(|_| OUTSIDE.spawn(group_member::run(world.clone())));
    let mut clients = vec![
        OUTSIDE.run(operator::change_holds(world.clone())),
        OUTSIDE.run(producer::run_idempotent(world.clone(), 1)),
        OUTSIDE.run(producer::run_idempotent(world.clone(), 2)),
        OUTSIDE.run(transactional::run_producers(world.clone(), "one")),
        OUTSIDE.run(transactional::run_producers(world.clone(), "two")),
        OUTSIDE.run(operator::trim_delete_and_restore(world.clone())),
        OUTSIDE.run(operator::run_commands(world.clone())),
        OUTSIDE.run(upgrade::run(world.clone())),
    ];
    clients.extend(world.config.has_store_clock.then(|| OUTSIDE.run(clocks::inject_faults(world.clone()))));
    clients.extend(has_http_client.then(|| OUTSIDE.run(http::run(world.clone()))));
    clients.extend(has_schema_clients.then(|| OUTSIDE.run(schemas::run(world.clone()))));
    clients.extend((0..2).filter(|_| world.config.has_backups).map(|_| OUTSIDE.run(backup::run(world.clone()))));
    clients.extend(world.config.has_erasures.then(|| OUTSIDE.run(erasure::run(world.clone()))));
    end_faults(world, FAULT_SECONDS).await;
    finish_in_time("clients and commands finish", join_all(clients)).await;
}

/// Starts the nodes and the nemesis.
pub fn start_faults(world: &Arc<World>) {
    world.set_faults_enabled(true);
    (0..world.config.node_roles.len())
        .for_each(|node_index| OUTSIDE.spawn(Process::supervise(world.clone(), node_index)));
    OUTSIDE.spawn(nemesis::run(world.clone()));
}

/// Ends the faults after this many seconds.
pub async fn end_faults(world: &World, seconds: u32) {
    // The phase sleeps in steps, so that it does not end when the nemesis skips an hour.
    for _ in 0..seconds {
        sleep(Duration::from_secs(1)).await;
    }
    world.trace("the faults end");
    world.set_faults_enabled(false);
    executor::resume_all();
    world.store_outages.lock().clear();
    let cut_nodes = 0..if world.config.links_stay_cut { world.config.node_roles.len() } else { 0 };
    *world.cut_links.lock() = cut_nodes.clone().flat_map(|from| cut_nodes.clone().map(move |to| (from, to))).collect();
}

/// Checks that, without faults, all outstanding work finishes and new work succeeds.
async fn check_liveness(world: &Arc<World>, has_schema_clients: bool) {
    wait_until("every batch is answered", || world.history.lock().all_answered()).await;
    // This gives every node that was told to stop the time to do so.
    sleep(Duration::from_secs(8)).await;
    wait_until("every node is up", || world.live_nodes().len() == world.config.node_roles.len()).await;
    let processes = world.live_nodes();
    let writes = processes.iter().filter(|process| process.me().is_writer).cloned().map(|process| {
        let world = world.clone();
        process.pid.run(async move {
            // The restore queues behind any deletion of the topic that is still waiting at this writer.
            process.manifest.submit(operator::restore_request()).await.unwrap();
            let new_attempt = || producer::draw_batch(&world, PLAIN[0], world.draw(0..u64::MAX));
            // The write is retried, because a compactor with no grace period can make any single outcome unknown.
            while producer::send(&world, &process, &mut process.writer.stream(), new_attempt(), None)
                .await
                .await
                .unwrap()
                .is_err()
            {}
        })
    });
    finish_in_time("every writer acknowledges", join_all(writes)).await.into_iter().for_each(Result::unwrap);
    for process in processes.iter().filter(|process| has_schema_clients && process.me().is_writer) {
        let registering = process.pid.run(schemas::register_one(world.clone(), process.clone()));
        finish_in_time("every writer registers a schema", registering).await.unwrap();
    }
    finish_in_time("a transaction commits", transactional::commit_one(world)).await;
    wait_until("every transaction ends", || world.chain.lock().head.open_transactions().next().is_none()).await;
    let end_offset = world.history.lock().acknowledged_end(PLAIN[0]);
    let has_all = |process: &Process| {
        process.manifest.snapshot().topic(PLAIN[0].topic()).unwrap().partition(0).unwrap().end_offset()
            >= Offset(end_offset)
    };
    wait_until("every node learns of the new records without a request", || world.live_nodes().iter().all(has_all))
        .await;
    if world.config.node_roles.iter().any(|roles| roles.compacts) {
        wait_until("the nodes finish every erasure", || erasure::are_all_collected(&world.chain.lock().head)).await;
    }
    // While the peer channel is cut, a dead writer may stay listed, and the groups that it coordinates wait for it.
    if !world.config.links_stay_cut {
        let is_settled =
            |group: &Group| group.membership.state() == GroupState::Stable && group.membership.len() == MEMBERS;
        wait_until("the group settles", || world.chain.lock().head.group(SHARED_GROUP).is_some_and(is_settled)).await;
        world.chain.lock().groups.acknowledged_partitions.clear();
        wait_until("every partition is committed", || {
            world.chain.lock().groups.acknowledged_partitions.len() == PLAIN.len()
        })
        .await;
    }
}

/// Reads, compacts and verifies everything in a new process, which knows only what is in the bucket.
async fn audit(world: &Arc<World>) {
    let world_for_process = world.clone();
    let audit = async move |process: Process| {
        let world = world_for_process;
        while process.manifest.sync().await.unwrap().deleted_topics().count() > 0 {
            process.manifest.submit(operator::restore_request()).await.unwrap();
        }
        for partition in NON_TRANSACTIONAL {
            let stored = consumer::read_to_end(&world, &process, partition, 0).await;
            let state = process.manifest.snapshot();
            let start_offset =
                state.any_topic(partition.topic()).unwrap().partition(partition.index).unwrap().start_offset();
            world.history.lock().assert_complete(partition, start_offset.0, &stored);
        }
        http::audit(&world);
        if world.config.has_backups {
            backup::audit(&world, &process).await;
        }
        process.compact(world.config.gc_grace).await.expect("a compactor fails after the faults");
        if world.config.has_store_clock {
            let (head, now_ms) = (process.manifest.snapshot(), world.clocks.true_ms());
            let is_dated_ahead = world.chain.lock().latest_ms > now_ms + CLOCK_TOLERANCE_MS;
            assert!(world.config.all_clocks_jump || !is_dated_ahead, "a commit is dated in the future");
            let has_future_times = head.format_level() > FormatLevel::FIRST && head.has_future_times(now_ms);
            assert!(!has_future_times, "something is still dated in the future, and cannot expire");
        }
        repack_and_read(&world, &process).await;
        if world.config.has_erasures {
            erasure::audit(&world, &process).await;
        }
        transactional::read_all(&world, &process).await;
        let damage = process.compactor(Duration::ZERO).verify(VerifyDepth::Deep).await.unwrap().damage;
        assert!(damage.is_empty(), "verify finds damage: {damage:?}");
        let (damage, _) = verify_chain(process.manifest.store()).await.unwrap();
        assert!(damage.is_empty(), "verify finds damage: {damage:?}");
    };
    finish_in_time("a new process reads and compacts everything", run_one_off(world, Access::Write, audit))
        .await
        .unwrap();
}

/// Repacks whatever the run has left, and checks that the records of a plain topic are all still there.
async fn repack_and_read(world: &World, process: &Process) {
    process.compact(Duration::ZERO).await.expect("a compactor fails after the faults");
    let state = process.manifest.snapshot();
    for partition in PLAIN {
        let stored = consumer::read_to_end(world, process, partition, 0).await;
        world.history.lock().assert_complete(partition, 0, &stored);
        while crate::clients::key_lookup::look_up(world, process, partition).await.is_err() {
            process.manifest.sync().await.unwrap();
        }
        let topic = state.any_topic(partition.topic()).unwrap();
        let sealed = topic.partition(partition.index).unwrap().extents().filter(|extent| !extent.is_fresh());
        let sealed = sealed.filter(|extent| extent.written_ms <= process.manifest.host().now_ms());
        let waiting_bytes: u64 = sealed.map(|extent| extent.totals.batch_bytes - extent.totals.repacked_bytes).sum();
        assert!(waiting_bytes == 0 || !state.repacks(topic), "history is left that has not been repacked");
    }
}

/// Checks that the idle cluster stops writing, and that its nodes agree on which nodes are in it.
pub async fn check_quiescence(world: &Arc<World>) {
    let until_idle = async {
        loop {
            let puts = world.chain.lock().puts;
            for _ in 0..IDLE_TIME.as_secs() {
                sleep(Duration::from_secs(1)).await;
                if world.chain.lock().puts > puts {
                    break;
                }
            }
            if world.chain.lock().puts == puts {
                return;
            }
        }
    };
    finish_in_time("an idle cluster stops writing", until_idle).await;
    if world.config.links_stay_cut {
        return;
    }
    let (head, processes) = (world.chain.lock().head.clone(), world.live_nodes());
    let serving_nodes = || processes.iter().filter(|process| process.me().is_writer || process.me().is_reader);
    let writers: BTreeSet<_> =
        serving_nodes().filter(|process| process.me().is_writer).map(|process| process.me().id).collect();
    assert_eq!(BTreeSet::from_iter(head.writers().map(|writer| writer.id)), writers, "the list of writers is wrong");
    assert!(head.sequencer().is_some(), "there is no sequencer");
    for process in serving_nodes() {
        let known = BTreeSet::from_iter(process.node().cluster.nodes().iter().map(|peer| peer.id));
        assert_eq!(known, serving_nodes().map(|process| process.me().id).collect(), "a node does not know the others");
    }
}
