use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use siltlog_metadata::TopicRef;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};
use siltlog_store::faulty::START_MS;
use siltlog_writer::{AppendError, AppendStream, IncomingBatch};
use tokio::sync::oneshot;

use super::value;
use crate::executor::OUTSIDE;
use crate::history::{PARTS, PLAIN, Part, Sending};
use crate::process::Process;
use crate::world::World;

/// Before any process's idea of now.
pub const TIMESTAMP_MS: i64 = START_MS - 24 * 3_600_000;
const WINDOW: usize = 5;

pub fn compose(world: &World, part: Part, line: u64) -> Sending {
    let keys = (0..world.draw(1..4)).map(|_| world.draw(0..8)).collect();
    let size_bytes = if world.chance(0.1) { 500 } else { 5 };
    Sending { part, original: usize::MAX, line, keys, size_bytes, by: OUTSIDE }
}

pub fn encode(id: usize, sending: &Sending, sequence: Option<BatchSequence>) -> Bytes {
    let mut builder = BatchBuilder::default();
    for (place, key) in sending.keys.iter().enumerate() {
        let value = value((id, place), sending.size_bytes);
        builder.push(&Record {
            timestamp_ms: TIMESTAMP_MS,
            key: Some(&[*key]),
            value: Some(&value),
            headers: Vec::new(),
        });
    }
    builder.finish(Codec::None, sequence)
}

/// Must run in the node's process. Gives the batch's original, and its outcome to come.
pub async fn send(
    world: &Arc<World>,
    node: &Process,
    stream: &mut AppendStream,
    sending: Sending,
    sequence: Option<BatchSequence>,
) -> oneshot::Receiver<Result<i64, AppendError>> {
    let id = {
        let mut history = world.history.lock();
        let original = sending.original.min(history.sendings.len());
        history.sent(Sending { original, by: node.pid, ..sending.clone() })
    };
    let (part, batch) = (sending.part, encode(id, &sending, sequence));
    let memory = node.writer.budget().take(batch.len()).await;
    let incoming = vec![IncomingBatch { topic: TopicRef::Id(part.topic()), partition: part.1, batch }];
    let (receipt, world) = (stream.append(incoming, memory).await, world.clone());
    node.pid.run(async move {
        let outcome =
            receipt.outcomes(std::future::pending::<()>()).await.remove(0).map(|appended| appended.base_offset.0);
        world.note(("batch", id, part, format_args!("{outcome:?}").to_string()));
        world.history.lock().answered(id, &outcome);
        outcome
    })
}

/// Sends up to `count` batches, each once, without waiting between them for an answer. Runs in the node's process.
pub async fn send_plainly(world: Arc<World>, node: Process, count: usize) {
    let connect = || {
        let (mut stream, line) = (node.writer.stream(), world.draw(0..u64::MAX));
        // Half of the streams have their batches withdrawn when the writer stalls.
        stream.set_timeout((line % 2 == 0).then_some(Duration::from_millis(line % 6000)));
        (stream, line)
    };
    let ((mut stream, mut line), mut waiting) = (connect(), VecDeque::new());
    let (longest_lull_ms, _connection) = (world.draw(100..800), node.connect());
    for _ in (0..count).take_while(|_| world.is_stormy() && node.connect().is_some()) {
        if stream.is_broken() {
            (stream, line) = connect();
        }
        let sending = compose(&world, world.pick(PARTS).unwrap(), line);
        waiting.push_back(send(&world, &node, &mut stream, sending, None).await);
        if waiting.len() > 4 * WINDOW {
            let _ = waiting.pop_front().unwrap().await;
        }
        world.sleep_ms(0..longest_lull_ms).await;
    }
    join_all(waiting).await;
}

/// Sends each batch until it is acknowledged, to whichever writer is up, as Kafka's producers do.
pub async fn send_idempotently(world: Arc<World>, producer_id: i64) {
    let part = world.pick(PLAIN).unwrap();
    let (mut window, mut next_sequence) = (VecDeque::<(Sending, BatchSequence)>::new(), 0);
    while world.is_stormy() || !window.is_empty() {
        world.sleep_ms(1..400).await;
        while world.is_stormy() && window.len() < 3 * WINDOW && world.chance(0.7) {
            // A sending that is never made gives the batch its place in the order.
            let mut history = world.history.lock();
            let sending = Sending { original: history.sendings.len(), ..compose(&world, part, producer_id as u64) };
            let id = history.sent(sending.clone());
            history.answered(id, &Err(AppendError::NotStored(String::new())));
            let sequence = BatchSequence { producer_id, producer_epoch: 0, base_sequence: next_sequence };
            next_sequence += sending.keys.len() as i32;
            window.push_back((sending, sequence));
        }
        // As Java's producer: if its partition moves, it goes on at the new node while batches are still at the old.
        let batches = Vec::from(window.clone());
        let moves = if world.chance(0.5) { world.draw(1..=2) } else { 0 };
        let requests =
            batches.chunks(world.draw(1..=WINDOW)).take(1 + moves).map(|some| request(&world, some.to_vec()));
        let answers = join_all(requests).await.concat();
        window.drain(..answers.into_iter().take_while(|is_stored| *is_stored).count());
    }
}

/// Sends the batches on one connection, and says of each whether it was acknowledged in time.
async fn request(world: &Arc<World>, batches: Vec<(Sending, BatchSequence)>) -> Vec<bool> {
    let failure = vec![false; batches.len()];
    let Some(node) = world.any_writer() else { return failure };
    let (patience, world) = (Duration::from_millis(world.draw(1000..8000)), world.clone());
    let answers = node.pid.run(async move {
        let _connection = node.connect()?;
        let (mut stream, mut outcomes) = (node.writer.stream(), Vec::new());
        stream.set_in_flight_elsewhere(true);
        for (sending, sequence) in batches {
            outcomes.push(send(&world, &node, &mut stream, sending, Some(sequence)).await);
        }
        let outcomes = join_all(outcomes).await.into_iter();
        Some(outcomes.map(|outcome| matches!(outcome, Ok(Ok(_) | Err(AppendError::OldDuplicate)))).collect())
    });
    tokio::time::timeout(patience, answers).await.ok().and_then(Result::ok).flatten().unwrap_or(failure)
}
