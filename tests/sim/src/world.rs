//! The state that all the processes of one run share, and the configuration that the run's seed draws.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use object_store::memory::InMemory;
use parking_lot::Mutex;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::prelude::*;
use siltlog_store::faulty::Bucket;
use tokio::time::Instant;

use crate::checkers::chain::TrueChain;
use crate::checkers::history::History;
use crate::clients::http::HttpRequest;
use crate::clocks::Clocks;
use crate::process::{Process, Roles};

/// The environment of one run: the bucket, the clocks, the faults in force, the checkers and the source of randomness.
pub struct World {
    pub config: RunConfig,
    /// The contents of the bucket. Processes reach them only through a `FaultyBucket`.
    pub objects: InMemory,
    /// The bucket to which the store is backed up.
    pub backup: Bucket,
    pub clocks: Arc<Clocks>,
    pub chain: Mutex<TrueChain>,
    pub history: Mutex<History>,
    /// The requests of the HTTP client, in the order in which it began them.
    pub http_requests: Mutex<Vec<HttpRequest>>,
    /// The process of each node that has started, by the node's index in `RunConfig::node_roles`.
    pub nodes: Mutex<BTreeMap<usize, Process>>,
    /// Pairs of node indexes. Calls from the first node of a pair to the second get no response.
    pub cut_links: Mutex<BTreeSet<(usize, usize)>>,
    /// The indexes of the nodes that cannot reach the store.
    pub store_outages: Mutex<BTreeSet<usize>>,
    began_at: Instant,
    faults_enabled: AtomicBool,
    rng: Mutex<StdRng>,
    /// A hash of every event so far, and of its time.
    fingerprint: Mutex<DefaultHasher>,
    is_traced: bool,
}

/// The nodes, settings and fault rates of one run. Each run has only some kinds of fault, because one kind can hide a
/// bug that another would find.
#[derive(Debug)]
pub struct RunConfig {
    /// The roles of each node. A node keeps its index here when it restarts, and uses it as its peer address.
    pub node_roles: Vec<Roles>,
    pub flush_interval: Duration,
    pub gc_grace: Duration,
    pub volume_commits: u64,
    pub inline_bytes: usize,
    /// The bound on the time that a request to the store takes in each direction, unless it stalls.
    pub latency_ms: u64,
    pub hedges: bool,
    /// The chance that a request to the store fails and has no effect.
    pub error_rate: f64,
    /// The chance that a write is carried out, but its sender gets an error.
    pub lost_response_rate: f64,
    /// The chance that a write fails at once, and yet takes effect up to several seconds later.
    pub late_write_rate: f64,
    /// The chance that a put-if-absent gets "already exists" whether or not the object does, as with S3's 409.
    pub conflict_rate: f64,
    /// The chance that a request or its response is delayed by up to 12 s.
    pub stall_rate: f64,
    /// The chance that a read-only process is given damaged records, or a commit from a different history.
    pub corrupt_read_rate: f64,
    /// The chance that a process is paused just before a write leaves it, or while the write is in flight.
    pub pause_at_write_rate: f64,
    /// The chance that a process is killed at that same moment.
    pub kill_at_write_rate: f64,
    /// The chance that a call between peers is lost, delayed or duplicated.
    pub peer_fault_rate: f64,
    /// The peer channel stays cut after the other faults end.
    pub links_stay_cut: bool,
    /// The chance that a group member uses the classic protocol and not that of KIP-848.
    pub classic_member_share: f64,
    /// The store has a clock to compare with. Without one, processes' clocks stay wrong, though by less.
    pub has_store_clock: bool,
    /// The store's clock sometimes jumps, and every process's clock jumps with it.
    pub all_clocks_jump: bool,
    /// The store begins at the first format level, and is upgraded during the run.
    pub starts_at_first_level: bool,
    /// No checkpoint can be written while the faults last.
    pub refuses_checkpoints: bool,
    /// The store is backed up during the run, unless that has tables.
    pub has_backups: bool,
    /// The run has the topic `ERASABLE` and its clients.
    pub has_erasures: bool,
    /// The run is of the kind that `tables/` describes.
    pub has_tables: bool,
    /// The run is of the kind that `mirror.rs` describes.
    pub has_mirror: bool,
    /// The chance that a process is paused just as it commits a version of a table.
    pub pause_at_version_rate: f64,
}

impl RunConfig {
    fn draw(rng: &mut StdRng) -> Self {
        let mut node_roles = Vec::new();
        for _ in 0..rng.random_range(2..=3) {
            node_roles.push(Roles { writes: true, reads: rng.random_bool(0.3), compacts: rng.random_bool(0.2) });
        }
        node_roles.extend(vec![Roles { writes: false, reads: true, compacts: false }; rng.random_range(1..=2)]);
        node_roles.extend(vec![Roles { writes: false, reads: false, compacts: true }; rng.random_range(0..=2)]);
        let mut rate = |max: f64| if rng.random_bool(0.5) { max * rng.random::<f64>() } else { 0.0 };
        Self {
            error_rate: rate(0.08),
            lost_response_rate: rate(0.1),
            late_write_rate: rate(0.05),
            conflict_rate: rate(0.05),
            stall_rate: rate(0.02),
            corrupt_read_rate: rate(0.03) * f64::from(u8::from(rate(1.0) > 0.0)),
            pause_at_write_rate: rate(0.03),
            kill_at_write_rate: rate(0.01),
            peer_fault_rate: rate(0.1),
            node_roles,
            flush_interval: Duration::from_millis(*[2, 30, 100].choose(rng).unwrap()),
            gc_grace: Duration::from_secs(*[0, 0, 1, 4].choose(rng).unwrap()),
            volume_commits: *[3, 10, 1000].choose(rng).unwrap(),
            inline_bytes: *[0, 400, 4000].choose(rng).unwrap(),
            latency_ms: *[3, 10, 30].choose(rng).unwrap(),
            hedges: rng.random(),
            links_stay_cut: rng.random_bool(0.1),
            classic_member_share: *[0.0, 0.5, 1.0].choose(rng).unwrap(),
            has_store_clock: rng.random_bool(0.6),
            all_clocks_jump: rng.random(),
            starts_at_first_level: rng.random_bool(0.3),
            refuses_checkpoints: rng.random_bool(0.05),
            has_backups: rng.random_bool(0.25),
            has_erasures: false,
            has_tables: false,
            has_mirror: false,
            pause_at_version_rate: 0.0,
        }
    }
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        Self::with_bias(seed, |_| {})
    }

    /// Creates the world for `seed`. `bias` may change the configuration that the seed has drawn.
    pub fn with_bias(seed: u64, bias: impl FnOnce(&mut RunConfig)) -> Arc<Self> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut config = RunConfig::draw(&mut rng);
        bias(&mut config);
        let mut chain = TrueChain::default();
        chain.tables = config.has_tables.then(Default::default);
        Arc::new(Self {
            config,
            clocks: Clocks::new(),
            objects: InMemory::new(),
            backup: Bucket::default(),
            chain: Mutex::new(chain),
            http_requests: Mutex::default(),
            history: Mutex::default(),
            nodes: Mutex::default(),
            cut_links: Mutex::default(),
            store_outages: Mutex::default(),
            began_at: Instant::now(),
            faults_enabled: AtomicBool::new(false),
            rng: Mutex::new(rng),
            fingerprint: Mutex::default(),
            is_traced: std::env::var_os("SILTLOG_TRACE").is_some(),
        })
    }

    /// Whether the run is in its fault phase.
    pub fn faults_enabled(&self) -> bool {
        self.faults_enabled.load(SeqCst)
    }

    pub fn set_faults_enabled(&self, faults_enabled: bool) {
        self.faults_enabled.store(faults_enabled, SeqCst);
    }

    /// Returns true with probability `chance` in the fault phase, and false outside it.
    pub fn should_inject(&self, chance: f64) -> bool {
        self.faults_enabled() && self.chance(chance)
    }

    pub fn chance(&self, chance: f64) -> bool {
        self.rng.lock().random_bool(chance)
    }

    pub fn draw<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.rng.lock().random_range(range)
    }

    pub fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        items.into_iter().choose(&mut *self.rng.lock())
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        items.shuffle(&mut *self.rng.lock());
    }

    pub fn sleep_ms(&self, range: Range<u64>) -> tokio::time::Sleep {
        tokio::time::sleep(Duration::from_millis(self.draw(range)))
    }

    /// Adds an event to the run's fingerprint, and prints it if `SILTLOG_TRACE` is set.
    pub fn trace(&self, event: impl Hash + std::fmt::Debug) {
        (self.began_at.elapsed(), &event).hash(&mut *self.fingerprint.lock());
        if self.is_traced {
            println!("{:9.3} {event:?}", self.began_at.elapsed().as_secs_f64());
        }
    }

    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.lock().finish()
    }

    /// Returns the process of each node that is alive, even if it is paused.
    pub fn live_nodes(&self) -> Vec<Process> {
        self.nodes.lock().values().filter(|process| process.pid.is_alive()).cloned().collect()
    }

    /// Picks the process of a live writer at random.
    pub fn any_writer(&self) -> Option<Process> {
        self.pick(self.live_nodes().into_iter().filter(|process| process.me().is_writer))
    }
}
