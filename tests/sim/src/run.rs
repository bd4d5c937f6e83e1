//! One run: a storm of faults, then a calm in which everything must get done, be found, and come to rest.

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

use crate::clients::{consumer, member, operator, poster, producer, transactor};
use crate::executor::{self, OUTSIDE};
use crate::history::{PARTS, PLAIN};
use crate::ledger::SHARED;
use crate::process::{Process, one_off};
use crate::world::{Plan, World};
use crate::{clocks, nemesis, upgrade};

const STORM_SECONDS: u32 = 20;
const MEMBERS: usize = 3;
/// For each step of the calm. Requests from the storm may still take a quarter of it to fail.
const PATIENCE: Duration = Duration::from_secs(60);
/// With no write at all.
const REST: Duration = Duration::from_secs(15);

/// Panics if something does not hold. Returns the fingerprint of all that happened.
pub fn run(seed: u64, adjust: fn(&mut Plan), off: Option<Guard>) -> u64 {
    Guard::switch_off(off);
    let (fingerprint, world) = executor::block_on(seed, async move {
        let world = World::with_plan(seed, adjust);
        // The servers refer to the world, and so would keep it for ever.
        struct Ending(Arc<World>);
        impl Drop for Ending {
            fn drop(&mut self) {
                drop(std::mem::take(&mut *self.0.nodes.lock()));
            }
        }
        let _ending = Ending(world.clone());
        world.note(format!("{:?}", world.plan));
        if world.plan.starts_at_first_level {
            upgrade::create_at_first_level(&world).await;
        }
        one_off(&world, Access::Create, operator::create_topics).await.unwrap();
        storm(&world, seed % 7 == 5).await;
        make_progress(&world).await;
        audit(&world).await;
        come_to_rest(&world).await;
        (world.fingerprint(), Arc::downgrade(&world))
    });
    assert_eq!(world.strong_count(), 0, "a process has left memory behind");
    fingerprint
}

async fn within<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("no progress after the faults: {what}"))
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    within(what, waiting).await;
}

async fn storm(world: &Arc<World>, has_poster: bool) {
    world.set_stormy(true);
    (0..world.plan.servers.len()).for_each(|place| OUTSIDE.spawn(Process::supervise(world.clone(), place)));
    OUTSIDE.spawn(nemesis::rage(world.clone()));
    (0..MEMBERS).for_each(|_| OUTSIDE.spawn(member::live(world.clone())));
    let mut clients = vec![
        OUTSIDE.run(operator::keep(world.clone())),
        OUTSIDE.run(producer::send_idempotently(world.clone(), 1)),
        OUTSIDE.run(producer::send_idempotently(world.clone(), 2)),
        OUTSIDE.run(transactor::live(world.clone(), "one")),
        OUTSIDE.run(transactor::live(world.clone(), "two")),
        OUTSIDE.run(operator::meddle(world.clone())),
        OUTSIDE.run(operator::run_commands(world.clone())),
        OUTSIDE.run(upgrade::operate(world.clone())),
    ];
    clients.extend(world.plan.has_store_clock.then(|| OUTSIDE.run(clocks::disturb(world.clone()))));
    clients.extend(has_poster.then(|| OUTSIDE.run(poster::live(world.clone()))));
    // In steps, so that a leap of an hour does not end it.
    for _ in 0..STORM_SECONDS {
        sleep(Duration::from_secs(1)).await;
    }
    world.note("the storm ends");
    world.set_stormy(false);
    executor::resume_all();
    world.outages.lock().clear();
    let places = 0..if world.plan.stays_cut { world.plan.servers.len() } else { 0 };
    *world.cuts.lock() = places.clone().flat_map(|from| places.clone().map(move |to| (from, to))).collect();
    within("clients and commands finish", join_all(clients)).await;
}

async fn make_progress(world: &Arc<World>) {
    until("every batch is answered", || world.history.lock().is_settled()).await;
    // Whoever was told to stop has done so by now.
    sleep(Duration::from_secs(8)).await;
    until("every server is up", || world.live_nodes().len() == world.plan.servers.len()).await;
    let nodes = world.live_nodes();
    let writes = nodes.iter().filter(|node| node.me().is_writer).cloned().map(|node| {
        let world = world.clone();
        node.pid.run(async move {
            // Behind any deletion that is still waiting there.
            node.manifest.submit(operator::restore()).await.unwrap();
            let sending = || producer::compose(&world, PLAIN[0], world.draw(0..u64::MAX));
            // A compactor with no grace can make any one outcome unknown.
            while producer::send(&world, &node, &mut node.writer.stream(), sending(), None)
                .await
                .await
                .unwrap()
                .is_err()
            {}
        })
    });
    within("every writer acknowledges", join_all(writes)).await.into_iter().for_each(Result::unwrap);
    within("a transaction commits", transactor::commit_one(world)).await;
    until("every transaction ends", || world.chain.lock().head.open_transactions().next().is_none()).await;
    let end_offset = world.history.lock().acknowledged_end(PLAIN[0]);
    let has_all = |node: &Process| {
        node.manifest.snapshot().topic(PLAIN[0].topic()).unwrap().partition(0).unwrap().end_offset()
            >= Offset(end_offset)
    };
    until("every node hears of it unasked", || world.live_nodes().iter().all(has_all)).await;
    // With the channel cut, a dead writer may stay listed, and its groups wait for it.
    if !world.plan.stays_cut {
        let is_whole =
            |group: &Group| group.membership.state() == GroupState::Stable && group.membership.len() == MEMBERS;
        until("the group settles", || world.chain.lock().head.group(SHARED).is_some_and(is_whole)).await;
        world.chain.lock().ledger.heard.clear();
        until("every partition is committed", || world.chain.lock().ledger.heard.len() == PLAIN.len()).await;
    }
}

async fn audit(world: &Arc<World>) {
    let shared = world.clone();
    let audit = async move |node: Process| {
        let world = shared;
        while node.manifest.sync().await.unwrap().deleted_topics().count() > 0 {
            node.manifest.submit(operator::restore()).await.unwrap();
        }
        for part in PARTS {
            let stored = consumer::read_to_end(&world, &node, part, 0).await;
            let state = node.manifest.snapshot();
            let start_offset = state.any_topic(part.topic()).unwrap().partition(part.1).unwrap().start_offset();
            world.history.lock().assert_complete(part, start_offset.0, &stored);
        }
        poster::audit(&world);
        node.compact(world.plan.gc_grace).await.expect("a compactor fails after the faults");
        if world.plan.has_store_clock {
            let (head, now_ms) = (node.manifest.snapshot(), world.clocks.true_ms());
            let is_future = world.chain.lock().latest_ms > now_ms + CLOCK_TOLERANCE_MS;
            assert!(world.plan.all_clocks_jump || !is_future, "a commit is dated in the future");
            let is_stuck = head.format_level() > FormatLevel::FIRST && head.has_future_times(now_ms);
            assert!(!is_stuck, "something is still dated in the future, and cannot expire");
        }
        transactor::read_all(&world, &node).await;
        let damage = node.compactor(Duration::ZERO).verify(VerifyDepth::Deep).await.unwrap().damage;
        assert!(damage.is_empty(), "verify finds damage: {damage:?}");
        let (damage, _) = verify_chain(node.manifest.store()).await.unwrap();
        assert!(damage.is_empty(), "verify finds damage: {damage:?}");
    };
    within("a new process reads and compacts everything", one_off(world, Access::Write, audit)).await.unwrap();
}

async fn come_to_rest(world: &Arc<World>) {
    let resting = async {
        loop {
            let puts = world.chain.lock().puts;
            for _ in 0..REST.as_secs() {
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
    within("an idle cluster stops writing", resting).await;
    if world.plan.stays_cut {
        return;
    }
    let (head, nodes) = (world.chain.lock().head.clone(), world.live_nodes());
    let doors = || nodes.iter().filter(|node| node.me().is_writer || node.me().is_reader);
    let writers: BTreeSet<_> = doors().filter(|node| node.me().is_writer).map(|node| node.me().id).collect();
    assert_eq!(BTreeSet::from_iter(head.writers().map(|writer| writer.id)), writers, "the list of writers is wrong");
    assert!(head.sequencer().is_some(), "there is no sequencer");
    for node in doors() {
        let known = BTreeSet::from_iter(node.node().cluster.nodes().iter().map(|server| server.id));
        assert_eq!(known, doors().map(|node| node.me().id).collect(), "a node does not know the others");
    }
}
