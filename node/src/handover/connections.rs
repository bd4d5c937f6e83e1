//! Which of a node's connections have carried each producer's partitions, and how far each has got with its requests.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use siltlog_cluster::protocol::handover::ProducerPartition;
use siltlog_metadata::{NodeInfo, TopicRef};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep};

/// All of a node's client connections that have carried a batch.
pub(crate) struct ProducerConnections {
    /// The map is ordered by a key's `producer_topic`, and then by the connection's number.
    by_producer_topic: Mutex<BTreeMap<(u64, u64), Arc<ConnectionState>>>,
    /// The number that the next connection gets.
    next_number: AtomicU64,
    /// Limits the handovers that are asked for at once, since each takes a socket to every other writer.
    pub(super) call_permits: Semaphore,
}

/// The handle through which a connection reports what it has read. The node forgets the connection when this is
/// dropped.
pub struct ProducerConnection {
    all: Arc<ProducerConnections>,
    connection: Arc<ConnectionState>,
}

/// A Produce request that has been read. If it is dropped unanswered, its client will send it again.
pub struct UnansweredRequest {
    connection: Arc<ConnectionState>,
    number: u64,
}

/// A handover that one or more of a connection's requests wait for.
pub(super) struct PendingHandover {
    pub batches: Vec<FirstBatch>,
    /// A moment before the first of the requests arrived.
    pub arrived_after: Instant,
    /// The nodes that were in Metadata when the first of the requests was read.
    pub advertised: Vec<Arc<NodeInfo>>,
    /// The number of the last request that this handover covers.
    pub covers_until: u64,
}

/// A connection's first batch for one producer's partition.
#[derive(Clone)]
pub(super) struct FirstBatch {
    pub key: ProducerPartition,
    pub topic: TopicRef,
}

/// What a connection shares with the handovers that ask about it.
struct ConnectionState {
    number: u64,
    /// Makes an idle connection look at its socket again.
    recheck: Notify,
    progress: Mutex<Progress>,
}

/// How far a connection has got with reading and answering its requests.
#[derive(Default)]
struct Progress {
    /// For each key, the number of the last request that had it.
    last_requests: HashMap<ProducerPartition, u64>,
    /// Produce requests are numbered from 1. This is the number of the last to have been read.
    last_request: u64,
    /// Every Produce request up to this one has its final outcome.
    answered: u64,
    /// The handovers that the connection's requests wait for, one for each such request, in order.
    waiting: VecDeque<PendingHandover>,
    /// How often the socket has been found empty.
    idle_count: u64,
    read_bytes: u64,
    /// Nothing more will be read.
    is_finished: bool,
    closed_at: Option<Instant>,
}

const MAX_CALLS: usize = 32;
/// A connection that has carried more keys than this forgets them, and asks for their handovers again.
const MAX_KEYS: usize = 20_000;
/// This is more than the kernels at both ends buffer. So a connection that has read this much since a handover began
/// has read all that had been sent before it.
const SOCKET_BYTES: u64 = 16 << 20;
/// How long a connection that has not carried a key may take to show that its first batch with the key is not in its
/// socket. It may be waiting for a handover of its own, with no room to read on.
const FIRST_BATCH_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a closed connection's unanswered requests are remembered.
const CLOSED_RETENTION: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(16);

impl Default for ProducerConnections {
    fn default() -> Self {
        Self {
            by_producer_topic: Mutex::default(),
            next_number: AtomicU64::new(0),
            call_permits: Semaphore::new(MAX_CALLS),
        }
    }
}

impl ProducerConnections {
    pub fn track(self: &Arc<Self>) -> ProducerConnection {
        let (number, progress) = (self.next_number.fetch_add(1, Relaxed), Mutex::default());
        ProducerConnection {
            all: self.clone(),
            connection: Arc::new(ConnectionState { number, recheck: Notify::new(), progress }),
        }
    }

    /// Waits until the batches that have arrived under `keys` are answered. Returns whether any has to be sent again,
    /// and could be overtaken by one that reached another writer after `arrived_after`.
    pub(super) async fn hand_over(&self, keys: &[ProducerPartition], arrived_after: Instant) -> bool {
        // The sleep lets the runtime notice what has arrived, in case this process has only just been woken.
        sleep(POLL_INTERVAL).await;
        let mut found = BTreeMap::new();
        for prefix in BTreeSet::from_iter(keys.iter().map(|key| key.producer_topic)) {
            let all = self.by_producer_topic.lock();
            found.extend(all.range((prefix, 0)..=(prefix, u64::MAX)).map(|(_, state)| (state.number, state.clone())));
        }
        // A client learns from the close that it has to send its unanswered requests again, and sends those first.
        let closes = join_all(found.values().map(|connection| connection.hand_over(keys))).await;
        closes.into_iter().flatten().any(|closed_at| closed_at > arrived_after)
    }
}

impl ConnectionState {
    /// Returns when the connection closed, if it left a request with one of `keys` unanswered.
    async fn hand_over(&self, keys: &[ProducerPartition]) -> Option<Instant> {
        let last_request =
            |progress: &Progress| keys.iter().filter_map(|key| progress.last_requests.get(key).copied()).max();
        // A connection that seems idle may have been woken by a request, and on a busy machine not run for a long time.
        // So it has to find its socket empty once more.
        let (began_at, (idle_count, read_bytes)) =
            (Instant::now(), self.with_progress(|progress| (progress.idle_count, progress.read_bytes)));
        self.recheck.notify_one();
        self.wait_until(|progress| {
            let has_caught_up = progress.is_finished
                || progress.idle_count > idle_count
                || progress.read_bytes > read_bytes + SOCKET_BYTES;
            has_caught_up || (began_at.elapsed() > FIRST_BATCH_TIMEOUT && last_request(progress).is_none())
        })
        .await;
        let last = self.with_progress(|progress| last_request(progress))?;
        self.wait_until(|progress| progress.answered >= last).await;
        self.with_progress(|progress| progress.closed_at.filter(|_| progress.answered < last))
    }

    fn with_progress<T>(&self, work: impl FnOnce(&mut Progress) -> T) -> T {
        work(&mut self.progress.lock())
    }

    /// Waits until `condition` holds or the connection has closed. It polls, so that the usual request has nobody to
    /// wake.
    async fn wait_until(&self, condition: impl Fn(&Progress) -> bool) {
        let mut interval = POLL_INTERVAL;
        while !self.with_progress(|progress| progress.closed_at.is_some() || condition(progress)) {
            sleep(interval).await;
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
    }
}

impl ProducerConnection {
    /// Records that the socket has been found empty.
    pub fn set_idle(&self) {
        self.connection.progress.lock().idle_count += 1;
    }

    /// Resolves when a handover wants to know that the socket is still empty.
    pub async fn recheck(&self) {
        self.connection.recheck.notified().await;
    }

    pub fn add_read_bytes(&self, size_bytes: usize) {
        self.connection.progress.lock().read_bytes += size_bytes as u64;
    }

    /// Records that nothing more will be read.
    pub fn set_finished(&self) {
        self.connection.progress.lock().is_finished = true;
    }

    pub fn has_unanswered(&self) -> bool {
        self.connection.with_progress(|progress| progress.answered < progress.last_request)
    }

    /// Whether one of its requests waits for a handover.
    pub fn is_waiting(&self) -> bool {
        !self.connection.progress.lock().waiting.is_empty()
    }

    /// If the connection leaves requests unanswered, its record stays for the handovers that are on their way.
    pub fn close(self) {
        self.connection.progress.lock().closed_at = Some(Instant::now());
        if self.has_unanswered() {
            tokio::spawn(sleep(CLOSED_RETENTION).map(|()| drop(self)));
        }
    }

    /// Records a request by the key and the topic of each batch. It must wait for a handover if any key is new on this
    /// connection.
    pub(super) fn record_request<'a>(
        &self,
        batches: impl Iterator<Item = (ProducerPartition, &'a TopicRef)>,
        arrived_after: Instant,
        advertised: impl FnOnce() -> Vec<Arc<NodeInfo>>,
    ) -> UnansweredRequest {
        let (mut progress, mut first_batches) = (self.connection.progress.lock(), Vec::new());
        if progress.last_requests.len() > MAX_KEYS {
            self.remove_from_index(&progress);
            progress.last_requests.clear();
        }
        progress.last_request += 1;
        let number = progress.last_request;
        for (key, topic) in batches.take(MAX_KEYS) {
            if progress.last_requests.insert(key, number).is_none() {
                self.all
                    .by_producer_topic
                    .lock()
                    .insert((key.producer_topic, self.connection.number), self.connection.clone());
                first_batches.push(FirstBatch { key, topic: topic.clone() });
            }
        }
        if !first_batches.is_empty() {
            progress.waiting.push_back(PendingHandover {
                batches: first_batches,
                arrived_after,
                advertised: advertised(),
                covers_until: number,
            });
        }
        UnansweredRequest { connection: self.connection.clone(), number }
    }

    fn remove_from_index(&self, progress: &Progress) {
        let mut by_producer_topic = self.all.by_producer_topic.lock();
        for key in progress.last_requests.keys() {
            by_producer_topic.remove(&(key.producer_topic, self.connection.number));
        }
    }
}

impl Drop for ProducerConnection {
    fn drop(&mut self) {
        let mut progress = self.connection.progress.lock();
        progress.closed_at.get_or_insert_with(Instant::now);
        self.remove_from_index(&progress);
    }
}

impl UnansweredRequest {
    /// The handover that this request waits for, if any. It also covers the requests that have been read behind it.
    pub(super) fn pending_handover(&self) -> Option<PendingHandover> {
        let waiting = &self.connection.progress.lock().waiting;
        let first = waiting.front().filter(|first| first.covers_until == self.number)?;
        let batches = waiting.iter().flat_map(|handover| &handover.batches).cloned().collect();
        Some(PendingHandover {
            batches,
            covers_until: waiting.back()?.covers_until,
            advertised: first.advertised.clone(),
            ..*first
        })
    }

    /// Records that the requests up to number `covers_until` wait for no handover any more.
    pub(super) fn end_handover(&self, covers_until: u64) {
        self.connection
            .with_progress(|progress| progress.waiting.retain(|handover| handover.covers_until > covers_until));
    }

    /// A request that has nothing to store needs no handover.
    pub fn skip_handover(&self) {
        self.end_handover(self.number);
    }

    /// Records that the client will not send this request again. That does not count if the client has to send an
    /// earlier request again.
    pub fn mark_answered(self) {
        self.connection.with_progress(|progress| progress.answered += u64::from(progress.answered + 1 == self.number));
    }
}

impl Drop for UnansweredRequest {
    /// A request that is discarded waits for nothing.
    fn drop(&mut self) {
        self.connection
            .with_progress(|progress| progress.waiting.retain(|handover| handover.covers_until != self.number));
    }
}
