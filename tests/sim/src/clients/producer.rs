//! Plain and idempotent producers. They report every attempt and its response to the `History`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use siltlog_metadata::TopicRef;
use siltlog_segment::{BatchBuilder, BatchSequence, Record};
use siltlog_store::faulty::START_MS;
use siltlog_writer::{AppendError, AppendStream, IncomingBatch};
use tokio::sync::oneshot;

use super::{codec_of, record_value};
use crate::checkers::history::SendAttempt;
use crate::executor::OUTSIDE;
use crate::process::Process;
use crate::topics::{NON_TRANSACTIONAL, PLAIN, Partition};
use crate::world::World;

/// The timestamp of every record. It is a day before the run begins, so that it is in the past even for a process whose
/// clock is hours slow.
pub const TIMESTAMP_MS: i64 = START_MS - 24 * 3_600_000;
/// How many batches an idempotent producer has in flight on one connection.
const MAX_IN_FLIGHT: usize = 5;

/// Draws the contents of a new batch. `send` fills in its first attempt and its process.
pub fn draw_batch(world: &World, partition: Partition, ordering_key: u64) -> SendAttempt {
    let keys = (0..world.draw(1..4)).map(|_| world.draw(0..8)).collect();
    let size_bytes = if world.chance(0.1) { 500 } else { 5 };
    SendAttempt { partition, first_attempt: usize::MAX, ordering_key, keys, size_bytes, pid: OUTSIDE }
}

pub fn encode(id: usize, attempt: &SendAttempt, sequence: Option<BatchSequence>) -> Bytes {
    let mut builder = BatchBuilder::default();
    for (index, key) in attempt.keys.iter().enumerate() {
        let value = record_value((id, index), attempt.size_bytes);
        builder.push(&Record {
            timestamp_ms: TIMESTAMP_MS,
            key: Some(&[*key]),
            value: Some(&value),
            headers: Vec::new(),
        });
    }
    builder.finish(codec_of(id), sequence)
}

/// Queues a batch with the writer, and returns a receiver for its base offset or error. It must run in `process`.
pub async fn send(
    world: &Arc<World>,
    process: &Process,
    stream: &mut AppendStream,
    attempt: SendAttempt,
    sequence: Option<BatchSequence>,
) -> oneshot::Receiver<Result<i64, AppendError>> {
    let id = {
        let mut history = world.history.lock();
        let first_attempt = attempt.first_attempt.min(history.attempts.len());
        history.on_send(SendAttempt { first_attempt, pid: process.pid, ..attempt.clone() })
    };
    let (partition, batch) = (attempt.partition, encode(id, &attempt, sequence));
    let memory = process.writer.budget().take(batch.len()).await;
    let incoming = vec![IncomingBatch { topic: TopicRef::Id(partition.topic()), partition: partition.index, batch }];
    let (receipt, world) = (stream.append(incoming, memory).await, world.clone());
    process.pid.run(async move {
        let outcome =
            receipt.outcomes(std::future::pending::<()>()).await.remove(0).map(|appended| appended.base_offset.0);
        world.trace(("batch", id, partition, format_args!("{outcome:?}").to_string()));
        world.history.lock().on_response(id, &outcome);
        outcome
    })
}

/// Sends up to `count` batches, each only once, without waiting for a response in between. It must run in `process`.
pub async fn run_plain(world: Arc<World>, process: Process, count: usize) {
    let connect = || {
        let (mut stream, ordering_key) = (process.writer.stream(), world.draw(0..u64::MAX));
        // Half of the streams have a timeout, so their batches are withdrawn when the store stalls.
        stream.set_timeout((ordering_key % 2 == 0).then_some(Duration::from_millis(ordering_key % 6000)));
        (stream, ordering_key)
    };
    let ((mut stream, mut ordering_key), mut waiting) = (connect(), VecDeque::new());
    let (max_interval_ms, _connection) = (world.draw(100..800), process.connect());
    for _ in (0..count).take_while(|_| world.faults_enabled() && process.connect().is_some()) {
        if stream.is_broken() {
            (stream, ordering_key) = connect();
        }
        let attempt = draw_batch(&world, world.pick(NON_TRANSACTIONAL).unwrap(), ordering_key);
        waiting.push_back(send(&world, &process, &mut stream, attempt, None).await);
        if waiting.len() > 4 * MAX_IN_FLIGHT {
            let _ = waiting.pop_front().unwrap().await;
        }
        world.sleep_ms(0..max_interval_ms).await;
    }
    join_all(waiting).await;
}

/// Sends each batch until it is acknowledged, to whichever writer is up, as Kafka's producers do.
pub async fn run_idempotent(world: Arc<World>, producer_id: i64) {
    let partition = world.pick(PLAIN).unwrap();
    let (mut window, mut next_sequence) = (VecDeque::<(SendAttempt, BatchSequence)>::new(), 0);
    while world.faults_enabled() || !window.is_empty() {
        world.sleep_ms(1..400).await;
        while world.faults_enabled() && window.len() < 3 * MAX_IN_FLIGHT && world.chance(0.7) {
            // This first attempt is never sent. It only fixes the batch's place in the order.
            let mut history = world.history.lock();
            let attempt = SendAttempt {
                first_attempt: history.attempts.len(),
                ..draw_batch(&world, partition, producer_id as u64)
            };
            let id = history.on_send(attempt.clone());
            history.on_response(id, &Err(AppendError::NotStored(String::new())));
            let sequence = BatchSequence { producer_id, producer_epoch: 0, base_sequence: next_sequence };
            next_sequence += attempt.keys.len() as i32;
            window.push_back((attempt, sequence));
        }
        // Like Java's producer when its partition moves, this one goes on at a new node while batches are still in
        // flight at the old one.
        let batches = Vec::from(window.clone());
        let moves = if world.chance(0.5) { world.draw(1..=2) } else { 0 };
        let requests = batches
            .chunks(world.draw(1..=MAX_IN_FLIGHT))
            .take(1 + moves)
            .map(|chunk| send_on_one_connection(&world, chunk.to_vec()));
        let responses = join_all(requests).await.concat();
        window.drain(..responses.into_iter().take_while(|is_stored| *is_stored).count());
    }
}

/// Sends the batches on one connection, and returns for each whether it was acknowledged in time.
async fn send_on_one_connection(world: &Arc<World>, batches: Vec<(SendAttempt, BatchSequence)>) -> Vec<bool> {
    let failure = vec![false; batches.len()];
    let Some(process) = world.any_writer() else { return failure };
    let (max_wait, world) = (Duration::from_millis(world.draw(1000..8000)), world.clone());
    let responses = process.pid.run(async move {
        let _connection = process.connect()?;
        let (mut stream, mut outcomes) = (process.writer.stream(), Vec::new());
        stream.set_may_overtake_across_nodes(true);
        for (attempt, sequence) in batches {
            outcomes.push(send(&world, &process, &mut stream, attempt, Some(sequence)).await);
        }
        let outcomes = join_all(outcomes).await.into_iter();
        Some(outcomes.map(|outcome| matches!(outcome, Ok(Ok(_) | Err(AppendError::AlreadyStored)))).collect())
    });
    tokio::time::timeout(max_wait, responses).await.ok().and_then(Result::ok).flatten().unwrap_or(failure)
}
