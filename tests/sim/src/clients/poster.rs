//! A client of the HTTP API. Each request spans two partitions, and is sent with one idempotency key until it is answered.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_node::{AppendClient, AppendRequest, AppendRequestError, RecordSource, RequestKey};
use siltlog_segment::Record;
use siltlog_store::Grant;
use siltlog_writer::AppendError;
use tokio::time::Instant;

use super::producer::{TIMESTAMP_MS, compose};
use super::value;
use crate::history::{PLAIN, Sending};
use crate::process::Process;
use crate::world::World;

/// One request, however often it was sent.
#[derive(Default)]
pub struct Post {
    /// The sendings of each attempt.
    attempts: Vec<[usize; 2]>,
    is_acknowledged: bool,
}

pub async fn live(world: Arc<World>) {
    while world.is_stormy() {
        let number = {
            let mut posts = world.posts.lock();
            posts.push(Post::default());
            posts.len() - 1
        };
        while !world.posts.lock()[number].is_acknowledged {
            world.sleep_ms(1..400).await;
            let Some(node) = world.any_writer() else { continue };
            // An attempt goes on after its client has given up on it.
            let patience = Duration::from_millis(world.draw(20..3000));
            let _ = tokio::time::timeout(patience, node.pid.run(attempt(world.clone(), node.clone(), number))).await;
        }
    }
}

/// Each attempt has its own values, by which the audit tells which one was stored. Yet all claim the same body.
fn request_key(number: usize) -> RequestKey {
    RequestKey::new(number.to_string().into(), b"")
}

/// One attempt's sendings, each with its id in the history.
struct Records([(usize, Sending); 2]);

impl RecordSource for Records {
    type Error = AppendRequestError;

    fn for_each(
        &self,
        _: i64,
        mut visit: impl FnMut(Option<u32>, &Record<'_>) -> Result<(), AppendRequestError>,
    ) -> Result<(), AppendRequestError> {
        for (id, sending) in &self.0 {
            for (place, key) in sending.keys.iter().enumerate() {
                let (key, value) = ([*key], value((*id, place), sending.size_bytes));
                let record =
                    Record { timestamp_ms: TIMESTAMP_MS, key: Some(&key), value: Some(&value), headers: Vec::new() };
                visit(Some(sending.part.1), &record)?;
            }
        }
        Ok(())
    }

    fn is_malformed(_: &AppendRequestError) -> bool {
        false
    }
}

/// A client that has every right, and whose responses take no memory.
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

async fn attempt(world: Arc<World>, node: Process, number: usize) {
    let Some(_connection) = node.connect() else { return };
    let records = Records(PLAIN.map(|part| {
        let (sending, mut history) = (compose(&world, part, world.draw(0..u64::MAX)), world.history.lock());
        let sending = Sending { original: history.sendings.len(), by: node.pid, ..sending };
        (history.sent(sending.clone()), sending)
    }));
    let ids = records.0.each_ref().map(|(id, _)| *id);
    world.posts.lock()[number].attempts.push(ids);
    let request = AppendRequest {
        topic: format!("t{}", PLAIN[0].0),
        topic_id: None,
        auto_create: false,
        records,
        key: Some(request_key(number)),
        arrived_ms: node.manifest.host().now_ms(),
        deadline: Instant::now() + Duration::from_secs(25),
    };
    let outcome = node.node().append_atomically(request, &node).await;
    let outcome = outcome.map(|stored| (stored.stored_bytes.is_some(), stored.first_offsets));
    world.note(("post", number, ids, format!("{outcome:?}")));
    world.posts.lock()[number].is_acknowledged |= outcome.is_ok();
    for (place, id) in ids.into_iter().enumerate() {
        let outcome = match &outcome {
            Ok((true, first_offsets)) => Ok(first_offsets[place].offset),
            // Either this attempt or another has taken the key.
            Ok((false, _))
            | Err(AppendRequestError::Append(AppendError::OldDuplicate | AppendError::OutcomeUnknown(_))) => {
                Err(AppendError::OutcomeUnknown(String::new()))
            }
            Err(AppendRequestError::TimedOut | AppendRequestError::Append(AppendError::NotStored(_))) => {
                Err(AppendError::NotStored(String::new()))
            }
            Err(error) => panic!("a post was refused for no good reason: {error:?}"),
        };
        world.history.lock().answered(id, &outcome);
    }
}

/// Once everything has been read. The chain takes a ticket again only after it has outlived its stub.
pub fn audit(world: &World) {
    let (history, chain) = (world.history.lock(), world.chain.lock());
    for (number, post) in world.posts.lock().iter().enumerate() {
        let found = Vec::from_iter(post.attempts.iter().map(|ids| ids.map(|id| history.was_read(id))));
        assert!(found.iter().all(|[first, second]| first == second), "post {number} has landed in part");
        let stored = found.iter().filter(|found| found[0]).count();
        let taken = chain.tickets.get(&request_key(number).id_in(PLAIN[0].topic())).copied().unwrap_or(0);
        assert!(stored == taken && stored > 0, "post {number} is stored {stored} times, and has {taken} stubs");
    }
}
