//! A client of the HTTP API. Each request spans two partitions, and is resent with the same idempotency key until it is
//! acknowledged.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_node::{AppendClient, AppendRequest, AppendRequestError, RecordSource, RequestKey};
use siltlog_segment::Record;
use siltlog_store::Grant;
use siltlog_writer::AppendError;
use tokio::time::Instant;

use super::producer::{TIMESTAMP_MS, draw_batch};
use super::record_value;
use crate::checkers::history::SendAttempt;
use crate::process::Process;
use crate::topics::PLAIN;
use crate::world::World;

/// One request, however often it was sent.
#[derive(Default)]
pub struct HttpRequest {
    /// For each time that the request was sent, the ids in the `History` of its two batches.
    attempts: Vec<[usize; 2]>,
    is_acknowledged: bool,
}

/// Makes one request after another during the fault phase.
pub async fn run(world: Arc<World>) {
    while world.faults_enabled() {
        let number = {
            let mut http_requests = world.http_requests.lock();
            http_requests.push(HttpRequest::default());
            http_requests.len() - 1
        };
        while !world.http_requests.lock()[number].is_acknowledged {
            world.sleep_ms(1..400).await;
            let Some(process) = world.any_writer() else { continue };
            // An attempt goes on after its client has given up on it.
            let max_wait = Duration::from_millis(world.draw(20..3000));
            let _ = tokio::time::timeout(max_wait, process.pid.run(send_once(world.clone(), process.clone(), number)))
                .await;
        }
    }
}

/// Returns the idempotency key of request `number`. Each attempt has its own values, so that the audit can tell which
/// one was stored. But all claim to have the same body, so that they count as repeats.
fn request_key(number: usize) -> RequestKey {
    RequestKey::new(number.to_string().into(), b"")
}

/// The two batches of one attempt, each with its id in the `History`.
struct Records([(usize, SendAttempt); 2]);

impl RecordSource for Records {
    type Error = AppendRequestError;

    fn for_each(
        &self,
        _: i64,
        mut visit: impl FnMut(Option<u32>, &Record<'_>) -> Result<(), AppendRequestError>,
    ) -> Result<(), AppendRequestError> {
        for (id, attempt) in &self.0 {
            for (index, key) in attempt.keys.iter().enumerate() {
                let (key, value) = ([*key], record_value((*id, index), attempt.size_bytes));
                let record =
                    Record { timestamp_ms: TIMESTAMP_MS, key: Some(&key), value: Some(&value), headers: Vec::new() };
                visit(Some(attempt.partition.index), &record)?;
            }
        }
        Ok(())
    }

    fn is_malformed(_: &AppendRequestError) -> bool {
        false
    }
}

/// A client that has every permission, and whose responses take no memory.
impl AppendClient<AppendRequestError> for &Process {
    type ResponsePermit = ();

    async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        work()
    }

    async fn head(&self) -> Result<Arc<State>, AppendRequestError> {
        self.manifest.sync().await.map_err(|_| AppendRequestError::TimedOut)
    }

    async fn take_memory(&mut self) -> Result<Grant, AppendRequestError> {
        Ok(self.writer.budget().take(4096).await)
    }

    async fn reserve_response(&self, _: usize) -> Result<(), AppendRequestError> {
        Ok(())
    }

    async fn check_write(&self, _: &str) -> Result<(), AppendRequestError> {
        Ok(())
    }

    async fn check_create(&self, _: &str) -> Result<(), AppendRequestError> {
        Ok(())
    }
}

/// Sends request `number` once, and reports the outcome to the `History`. It must run in `process`.
async fn send_once(world: Arc<World>, process: Process, number: usize) {
    let Some(_connection) = process.connect() else { return };
    let records = Records(PLAIN.map(|partition| {
        let (attempt, mut history) = (draw_batch(&world, partition, world.draw(0..u64::MAX)), world.history.lock());
        let attempt = SendAttempt { first_attempt: history.attempts.len(), pid: process.pid, ..attempt };
        (history.on_send(attempt.clone()), attempt)
    }));
    let ids = records.0.each_ref().map(|(id, _)| *id);
    world.http_requests.lock()[number].attempts.push(ids);
    let request = AppendRequest {
        topic: format!("t{}", PLAIN[0].topic_number),
        topic_id: None,
        auto_create: false,
        records,
        key: Some(request_key(number)),
        arrived_ms: process.manifest.host().now_ms(),
        deadline: Instant::now() + Duration::from_secs(25),
    };
    let outcome = process.node().append_atomically(request, &process).await;
    let outcome = outcome.map(|stored| (stored.stored_bytes.is_some(), stored.first_offsets));
    world.trace(("HTTP request", number, ids, format!("{outcome:?}")));
    world.http_requests.lock()[number].is_acknowledged |= outcome.is_ok();
    for (index, id) in ids.into_iter().enumerate() {
        let outcome = match &outcome {
            Ok((true, first_offsets)) => Ok(first_offsets[index].offset),
            // Either this attempt or another has used the key.
            Ok((false, _))
            | Err(AppendRequestError::Append(AppendError::AlreadyStored | AppendError::OutcomeUnknown(_))) => {
                Err(AppendError::OutcomeUnknown(String::new()))
            }
            Err(AppendRequestError::TimedOut | AppendRequestError::Append(AppendError::NotStored(_))) => {
                Err(AppendError::NotStored(String::new()))
            }
            Err(error) => panic!("an HTTP request was refused for no good reason: {error:?}"),
        };
        world.history.lock().on_response(id, &outcome);
    }
}

/// Asserts that each attempt was stored completely or not at all, and only together with its own idempotency record.
/// Call this once everything has been read.
///
/// A request may be stored more than once, because the chain accepts a key again after its idempotency record has
/// expired.
pub fn audit(world: &World) {
    let (history, chain) = (world.history.lock(), world.chain.lock());
    for (number, request) in world.http_requests.lock().iter().enumerate() {
        let found = Vec::from_iter(request.attempts.iter().map(|ids| ids.map(|id| history.was_read(id))));
        assert!(found.iter().all(|[first, second]| first == second), "HTTP request {number} is stored only in part");
        let stored = found.iter().filter(|found| found[0]).count();
        let key_uses =
            chain.idempotency_key_uses.get(&request_key(number).id_in(PLAIN[0].topic())).copied().unwrap_or(0);
        assert!(
            stored == key_uses && stored > 0,
            "HTTP request {number} is stored {stored} times, and has {key_uses} idempotency records"
        );
    }
}
