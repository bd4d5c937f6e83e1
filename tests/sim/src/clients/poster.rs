//! A client of the HTTP door: each request spans two partitions, and is sent with one ticket until it is answered.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{FirstOffset, IdempotencyKey, IdempotencyKeyId};
use siltlog_writer::{AppendError, AtomicAppend, Dated};

use super::producer::{compose, encode};
use crate::history::{PLAIN, Sending};
use crate::node::Node;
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

fn ticket_id(number: usize) -> IdempotencyKeyId {
    (number as u128).into()
}

async fn attempt(world: Arc<World>, node: Node, number: usize) {
    let Some(topic) = node.manifest.snapshot().topic(PLAIN[0].topic()).cloned() else { return };
    let mut batches = Vec::new();
    let ids = PLAIN.map(|part| {
        let (sending, mut history) = (compose(&world, part, world.draw(0..u64::MAX)), world.history.lock());
        let id = history.sendings.len();
        batches.push((part.1, encode(id, &sending, None)));
        history.sent(Sending { original: id, by: node.pid, ..sending })
    });
    world.posts.lock()[number].attempts.push(ids);
    let made_ms = node.manifest.host().now_ms();
    let whole = AtomicAppend::new(&topic, batches, made_ms).unwrap();
    let ticket = IdempotencyKey { id: ticket_id(number), digest: 0, partitions: 2 };
    let memory = node.writer.budget().take(whole.size_bytes()).await;
    let outcome =
        node.writer.append_whole(whole, Some(Dated { ticket, made_ms }), memory, std::future::pending::<()>()).await;
    world.note(("post", number, ids, format!("{outcome:?}")));
    world.posts.lock()[number].is_acknowledged |= matches!(outcome, Ok(_) | Err(AppendError::OldRepeat));
    for (place, id) in ids.into_iter().enumerate() {
        let offset = |starts: &Vec<FirstOffset>| starts[place].offset;
        let outcome = outcome.as_ref().map(offset).map_err(|error| match error {
            // Either this attempt or another has taken the ticket.
            AppendError::OldRepeat | AppendError::OutcomeUnknown(_) => AppendError::OutcomeUnknown(String::new()),
            AppendError::NotStored(why) => AppendError::NotStored(why.clone()),
            error => panic!("a post was refused for no good reason: {error}"),
        });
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
        let taken = chain.tickets.get(&ticket_id(number)).copied().unwrap_or(0);
        assert!(stored == taken && stored > 0, "post {number} is stored {stored} times, and has {taken} stubs");
    }
}
