//! A run whose only fault is an outage of the store that outlasts its producers' timeouts.
//!
//! The producers are not idempotent, and they resend a batch whenever it fails or times out. So every attempt that is
//! stored without an acknowledgement is a duplicate, or a record that was reported as failed. The test checks that such
//! attempts do not pile up during the outage.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use siltlog_metadata::TopicRef;
use siltlog_store::Access;
use siltlog_store::faulty::seeds;
use siltlog_writer::IncomingBatch;
use tokio::time::{Instant, sleep};

use crate::checkers::history::SendAttempt;
use crate::clients::{consumer, operator, producer};
use crate::executor::{self, OUTSIDE};
use crate::process::{Process, run_one_off};
use crate::topics::PLAIN;
use crate::world::World;

/// When an attempt was sent, and whether it was acknowledged. `id` is its id in the `History`.
struct AttemptOutcome {
    id: usize,
    sent_at: Instant,
    is_acknowledged: bool,
}

/// A writer takes this long, at most, to notice that the store has stalled.
const STALL_DETECTION_TIME: Duration = Duration::from_millis(1500);

#[test]
fn with_every_seed_an_outage_repeats_only_what_each_writer_had_in_flight() {
    // These runs differ little from each other, so a tenth of the seeds is enough.
    for seed in seeds(0..60).step_by(10) {
        executor::block_on(seed, run(seed));
    }
}

async fn run(seed: u64) {
    let world = World::new(seed);
    run_one_off(&world, Access::Create, operator::create_topics).await.unwrap();
    let node_indexes = 0..world.config.node_roles.len();
    node_indexes.clone().for_each(|node_index| OUTSIDE.spawn(Process::supervise(world.clone(), node_index)));
    sleep(Duration::from_secs(8)).await;

    let outage = Duration::from_millis(world.draw(12_000..70_000));
    let until = Instant::now() + outage + Duration::from_secs(10);
    let writers = world.live_nodes().into_iter().filter(|process| process.me().is_writer);
    let clients = Vec::from_iter(writers.map(|process| process.pid.run(produce(world.clone(), process, until))));
    world.sleep_ms(2000..3000).await;
    world.store_outages.lock().extend(node_indexes);
    sleep(outage).await;
    world.store_outages.lock().clear();
    let clients = join_all(clients).await;
    // This gives whatever is still queued the time to land.
    sleep(Duration::from_secs(10)).await;

    let shared = world.clone();
    let read = async move |process: Process| consumer::read_to_end(&shared, &process, PLAIN[0], 0).await;
    run_one_off(&world, Access::Read, read).await.unwrap();
    for attempts in clients.into_iter().map(Result::unwrap) {
        let history = world.history.lock();
        let (acknowledged, failed): (Vec<_>, Vec<_>) = attempts.iter().partition(|attempt| attempt.is_acknowledged);
        assert!(acknowledged.iter().all(|attempt| history.was_read(attempt.id)), "seed {seed} loses a record");
        assert!(attempts.last().unwrap().is_acknowledged, "with seed {seed} a writer does not recover");
        let stored_failures =
            Vec::from_iter(failed.iter().filter(|attempt| history.was_read(attempt.id)).map(|attempt| attempt.sent_at));
        let span = stored_failures.last().map(|last| *last - stored_failures[0]);
        assert!(
            span <= Some(STALL_DETECTION_TIME),
            "with seed {seed}, failed attempts from a span of {span:?} are stored"
        );
    }
    // The nodes and the world refer to each other, so without this neither would ever be freed.
    drop(std::mem::take(&mut *world.nodes.lock()));
}

/// Produces to one writer until `until`, and returns the attempts in the order sent. It must run in that writer's
/// process.
async fn produce(world: Arc<World>, process: Process, until: Instant) -> Vec<AttemptOutcome> {
    // These are the request timeouts of sarama and of most other clients, less the time by which a node responds early.
    let timeout = Duration::from_millis(world.pick([9500, 29_500]).unwrap());
    let (resends, mut attempts) = (Arc::new(Mutex::new(VecDeque::<SendAttempt>::new())), Vec::new());
    let mut stream = process.writer.stream();
    while Instant::now() < until {
        if stream.is_broken() {
            stream = process.writer.stream();
        }
        stream.set_timeout(Some(timeout));
        let attempt = resends.lock().pop_front().unwrap_or_else(|| producer::draw_batch(&world, PLAIN[0], 0));
        let id = {
            let mut history = world.history.lock();
            let first_attempt = history.attempts.len();
            history.on_send(SendAttempt { first_attempt, pid: process.pid, ..attempt.clone() })
        };
        let (batch, sent_at) = (producer::encode(id, &attempt, None), Instant::now());
        let memory = process.writer.budget().take(batch.len()).await;
        let incoming = IncomingBatch { topic: TopicRef::Id(PLAIN[0].topic()), partition: PLAIN[0].index, batch };
        let (receipt, shared, resends) = (stream.append(vec![incoming], memory).await, world.clone(), resends.clone());
        attempts.push(process.pid.run(async move {
            let outcome = receipt.outcomes(sleep(timeout)).await.remove(0).map(|appended| appended.base_offset.0);
            shared.history.lock().on_response(id, &outcome);
            resends.lock().extend(outcome.is_err().then_some(attempt));
            AttemptOutcome { id, sent_at, is_acknowledged: outcome.is_ok() }
        }));
        world.sleep_ms(20..400).await;
    }
    join_all(attempts).await.into_iter().map(Result::unwrap).collect()
}
