//! Which of a node's connections have carried each producer's partitions, and how far each has got with its requests.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::Rank;

pub struct ProducerConnections {
    /// By key, and then by the connection's number.
    by_key: Mutex<BTreeMap<(u64, u64), Arc<Connection>>>,
    count: AtomicU64,
    /// Limits the handovers that are asked for at once, since each takes a socket to every other writer.
    pub(super) calls: Semaphore,
}

/// A connection's own handle on its record, which is removed when this is dropped.
pub(in crate::kafka) struct Tracker {
    all: Arc<ProducerConnections>,
    connection: Arc<Connection>,
}

/// A Produce request counts as unanswered until this is dropped.
pub(in crate::kafka) struct Unanswered(Arc<Connection>, u64);

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::kafka) enum Reading {
    /// A request is being read, or will never be read because the connection is closing.
    #[default]
    Busy,
    /// The socket is empty.
    Idle,
    /// A request is waiting for a handover.
    Waiting(Rank),
    /// The client has sent its last request, and all have been read.
    Finished,
}

struct Connection {
    number: u64,
    closing: CancellationToken,
    /// Has an idle connection look at its socket again.
    recheck: Notify,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    partitions: HashMap<u64, Partition>,
    reading: Reading,
    idle_count: u64,
    read_bytes: u64,
    /// The numbers of the last Produce requests to have been queued and answered, counting from 1.
    queued: u64,
    answered: u64,
    is_closed: bool,
}

#[derive(Default)]
struct Partition {
    last_request: u64,
    /// Another writer has taken it over since its last batch here.
    has_moved: bool,
    /// The set of writers when it last came back, and how often it has come back in that set.
    returns: (u128, u32),
}

/// A partition goes back and forth while the nodes that a client asks disagree about one that is joining or leaving.
const MAX_RETURNS: u32 = 8;
const MAX_CALLS: usize = 32;
/// A connection that has carried more keys than this forgets them, and asks for their handovers again.
const MAX_KEYS: usize = 20_000;
/// More than the kernels at both ends buffer, so a connection that has read this much has read all that had been sent.
const SOCKET_BYTES: u64 = 16 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

impl Default for ProducerConnections {
    fn default() -> Self {
        Self { by_key: Mutex::default(), count: AtomicU64::new(0), calls: Semaphore::new(MAX_CALLS) }
    }
}

impl ProducerConnections {
    pub(in crate::kafka) fn track(self: &Arc<Self>, closing: CancellationToken) -> Tracker {
        let connection = Connection {
            number: self.count.fetch_add(1, Relaxed),
            closing,
            recheck: Notify::new(),
            progress: Mutex::default(),
        };
        Tracker { all: self.clone(), connection: Arc::new(connection) }
    }

    /// Waits until the batches that have arrived under `keys` are answered. Returns whether any may have to be sent again.
    pub(super) async fn hand_over(&self, keys: &[u64], rank: Rank) -> bool {
        let mut found = BTreeMap::<u64, (Arc<Connection>, Vec<u64>)>::new();
        for &key in keys {
            for (&(_, number), connection) in self.by_key.lock().range((key, 0)..=(key, u64::MAX)) {
                found.entry(number).or_insert_with(|| (connection.clone(), Vec::new())).1.push(key);
            }
        }
        join_all(found.values().map(|(connection, keys)| connection.hand_over(keys, rank))).await.contains(&true)
    }
}

impl Connection {
    async fn hand_over(&self, keys: &[u64], rank: Rank) -> bool {
        // A connection that seems idle may have been woken by a request, and on a busy machine not run for a long time.
        // So it has to find its socket empty once more, after the runtime has had a turn to notice what has arrived.
        tokio::time::sleep(POLL_INTERVAL).await;
        let (idle_count, read_bytes) = self.with(|now| (now.idle_count, now.read_bytes));
        self.recheck.notify_one();
        self.until(|now| match now.reading {
            Reading::Finished => true,
            Reading::Waiting(own) if own > rank => true,
            _ => now.idle_count > idle_count || now.read_bytes > read_bytes + SOCKET_BYTES,
        })
        .await;
        let last = self.with(|now| keys.iter().filter_map(|key| Some(now.partitions.get(key)?.last_request)).max());
        let was_unanswered = self.with(|now| Some(now.answered) < last);
        self.until(|now| Some(now.answered) >= last).await;
        if self.closing.is_cancelled() && self.with(|now| now.reading != Reading::Finished) {
            // The client learns only from the close that it has to send its last requests again.
            self.until(|_| false).await;
            if was_unanswered || self.with(|now| now.reading != Reading::Idle) {
                return true;
            }
        }
        let mut progress = self.progress.lock();
        for key in keys {
            progress.partitions.entry(*key).and_modify(|partition| partition.has_moved = true);
        }
        false
    }

    fn with<T>(&self, work: impl FnOnce(&mut Progress) -> T) -> T {
        work(&mut self.progress.lock())
    }

    /// Also ends when the connection has closed. It polls, so that the usual request has nobody to wake.
    async fn until(&self, condition: impl Fn(&Progress) -> bool) {
        while !self.with(|now| now.is_closed || condition(now)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Tracker {
    pub fn set_reading(&self, reading: Reading) {
        let mut progress = self.connection.progress.lock();
        progress.reading = reading;
        progress.idle_count += u64::from(reading == Reading::Idle);
    }

    /// Resolves when a handover wants to know that the socket is still empty.
    pub async fn recheck(&self) {
        self.connection.recheck.notified().await;
    }

    pub fn read(&self, size_bytes: usize) {
        self.connection.progress.lock().read_bytes += size_bytes as u64;
    }

    pub fn has_produced(&self) -> bool {
        self.connection.progress.lock().queued > 0
    }

    /// Notes a request's keys, and returns those whose earlier batches may be at another writer.
    pub(super) fn arrived(&self, keys: &[u64], writer_set: impl Fn() -> u128) -> Vec<u64> {
        let (mut progress, mut arrived) = (self.connection.progress.lock(), Vec::new());
        if progress.partitions.len() > MAX_KEYS {
            self.forget(&mut progress);
        }
        for &key in keys.iter().take(MAX_KEYS) {
            match progress.partitions.get_mut(&key) {
                None => {
                    progress.partitions.insert(key, Partition::default());
                    self.all.by_key.lock().insert((key, self.connection.number), self.connection.clone());
                    arrived.push(key);
                }
                // Two producers that share a key and send to different nodes would take it from each other for ever. So it
                // counts as coming back only a few times until a writer joins or leaves.
                Some(partition) if partition.has_moved => {
                    let set = writer_set();
                    partition.has_moved = false;
                    let count = if partition.returns.0 == set { partition.returns.1.saturating_add(1) } else { 1 };
                    partition.returns = (set, count);
                    arrived.extend((count <= MAX_RETURNS).then_some(key));
                }
                Some(_) => {}
            }
        }
        arrived
    }

    /// Notes that the request is going to the writer.
    pub(super) fn queue(&self, keys: &[u64]) -> Unanswered {
        let mut progress = self.connection.progress.lock();
        progress.queued += 1;
        let number = progress.queued;
        for key in keys {
            progress.partitions.entry(*key).and_modify(|partition| partition.last_request = number);
        }
        Unanswered(self.connection.clone(), number)
    }

    fn forget(&self, progress: &mut Progress) {
        let mut by_key = self.all.by_key.lock();
        for (key, _) in progress.partitions.drain() {
            by_key.remove(&(key, self.connection.number));
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let mut progress = self.connection.progress.lock();
        progress.is_closed = true;
        self.forget(&mut progress);
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.with(|now| now.answered = now.answered.max(self.1));
    }
}
