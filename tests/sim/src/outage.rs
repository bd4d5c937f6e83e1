//! A run whose one fault is an outage of the store that outlasts its producers' timeouts. They have no sequences, and
//! send a batch again whenever it fails or times out, so every attempt that is stored without an acknowledgement is
//! a duplicate or a record that was reported as failed.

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

use crate::clients::{consumer, operator, producer};
use crate::executor::{self, OUTSIDE};
use crate::history::{PLAIN, Sending};
use crate::process::{Process, one_off};
use crate::world::World;

struct Attempt {
    sending: usize,
    sent_at: Instant,
    is_acknowledged: bool,
}

/// A writer takes this long, at most, to notice that the store has stalled.
const IN_FLIGHT: Duration = Duration::from_millis(1500);

#[test]
fn with_every_seed_an_outage_repeats_only_what_each_writer_had_in_flight() {
    // These runs differ little from each other, so a tenth of the seeds is enough.
    for seed in seeds(0..60).step_by(10) {
        executor::block_on(seed, run(seed));
    }
}

async fn run(seed: u64) {
    let world = World::new(seed);
    one_off(&world, Access::Create, operator::create_topics).await.unwrap();
    let places = 0..world.plan.servers.len();
    places.clone().for_each(|place| OUTSIDE.spawn(Process::supervise(world.clone(), place)));
    sleep(Duration::from_secs(8)).await;

    let outage = Duration::from_millis(world.draw(12_000..70_000));
    let until = Instant::now() + outage + Duration::from_secs(10);
    let writers = world.live_nodes().into_iter().filter(|node| node.me().is_writer);
    let clients = Vec::from_iter(writers.map(|node| node.pid.run(produce(world.clone(), node, until))));
    world.sleep_ms(2000..3000).await;
    world.outages.lock().extend(places);
    sleep(outage).await;
    world.outages.lock().clear();
    let clients = join_all(clients).await;
    // Whatever is still queued lands by then.
    sleep(Duration::from_secs(10)).await;

    let shared = world.clone();
    let read = async move |node: Process| consumer::read_to_end(&shared, &node, PLAIN[0], 0).await;
    one_off(&world, Access::Read, read).await.unwrap();
    for attempts in clients.into_iter().map(Result::unwrap) {
        let history = world.history.lock();
        let (acknowledged, failed): (Vec<_>, Vec<_>) = attempts.iter().partition(|one| one.is_acknowledged);
        assert!(acknowledged.iter().all(|one| history.was_read(one.sending)), "seed {seed} loses a record");
        assert!(attempts.last().unwrap().is_acknowledged, "with seed {seed} a writer does not recover");
        let extra = Vec::from_iter(failed.iter().filter(|one| history.was_read(one.sending)).map(|one| one.sent_at));
        let span = extra.last().map(|last| *last - extra[0]);
        assert!(span <= Some(IN_FLIGHT), "with seed {seed}, failed attempts from a span of {span:?} are stored");
    }
    // The servers refer to the world, and so would keep it for ever.
    drop(std::mem::take(&mut *world.nodes.lock()));
}

/// Runs in the node's process, and gives its attempts in the order sent.
async fn produce(world: Arc<World>, node: Process, until: Instant) -> Vec<Attempt> {
    // Those of sarama and of most other clients, less the time by which the node answers early.
    let timeout = Duration::from_millis(world.pick([9500, 29_500]).unwrap());
    let (resends, mut attempts) = (Arc::new(Mutex::new(VecDeque::<Sending>::new())), Vec::new());
    let mut stream = node.writer.stream();
    while Instant::now() < until {
        if stream.is_broken() {
            stream = node.writer.stream();
        }
        stream.set_timeout(Some(timeout));
        let sending = resends.lock().pop_front().unwrap_or_else(|| producer::compose(&world, PLAIN[0], 0));
        let id = {
            let mut history = world.history.lock();
            let original = history.sendings.len();
            history.sent(Sending { original, by: node.pid, ..sending.clone() })
        };
        let (batch, sent_at) = (producer::encode(id, &sending, None), Instant::now());
        let memory = node.writer.budget().take(batch.len()).await;
        let incoming = IncomingBatch { topic: TopicRef::Id(PLAIN[0].topic()), partition: PLAIN[0].1, batch };
        let (receipt, shared, resends) = (stream.append(vec![incoming], memory).await, world.clone(), resends.clone());
        attempts.push(node.pid.run(async move {
            let outcome = receipt.outcomes(sleep(timeout)).await.remove(0).map(|appended| appended.base_offset.0);
            shared.history.lock().answered(id, &outcome);
            resends.lock().extend(outcome.is_err().then_some(sending));
            Attempt { sending: id, sent_at, is_acknowledged: outcome.is_ok() }
        }));
        world.sleep_ms(20..400).await;
    }
    join_all(attempts).await.into_iter().map(Result::unwrap).collect()
}
