//! What one run's processes share, and the settings that its seed draws.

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
use tokio::time::Instant;

use crate::chain::TrueChain;
use crate::clients::poster::Post;
use crate::clocks::Clocks;
use crate::history::History;
use crate::process::{Process, Roles};

pub struct World {
    pub plan: Plan,
    pub objects: InMemory,
    pub clocks: Arc<Clocks>,
    pub chain: Mutex<TrueChain>,
    pub history: Mutex<History>,
    pub posts: Mutex<Vec<Post>>,
    /// The servers that are up, by their place in the plan.
    pub nodes: Mutex<BTreeMap<usize, Process>>,
    /// Calls from the first server to the second get no answer.
    pub cuts: Mutex<BTreeSet<(usize, usize)>>,
    /// Servers that cannot reach the store.
    pub outages: Mutex<BTreeSet<usize>>,
    began_at: Instant,
    is_stormy: AtomicBool,
    rng: Mutex<StdRng>,
    trace: Mutex<DefaultHasher>,
    is_traced: bool,
}

/// Each run has only some kinds of fault, since one kind can hide what another would find.
#[derive(Debug)]
pub struct Plan {
    pub servers: Vec<Roles>,
    pub flush_interval: Duration,
    pub gc_grace: Duration,
    pub volume_commits: u64,
    pub ride_bytes: usize,
    pub latency_ms: u64,
    pub hedges: bool,
    /// The chance that a request to the store meets each of these.
    pub refusals: f64,
    pub lost_replies: f64,
    pub late_writes: f64,
    pub conflicts: f64,
    pub stalls: f64,
    /// A reader is given damaged records, or a commit of another history.
    pub lies: f64,
    /// The process is paused or killed on the brink of a write, or just after it.
    pub untimely_pauses: f64,
    pub untimely_deaths: f64,
    /// The chance that a call between peers is lost, late or doubled.
    pub bad_calls: f64,
    /// The peer channel stays cut after the other faults end.
    pub stays_cut: bool,
    /// The chance that a group's member speaks the classic protocol.
    pub classic_members: f64,
    /// Without one, processes' clocks stay wrong, though by less.
    pub has_store_clock: bool,
    /// The store's clock jumps too, along with every machine's.
    pub all_clocks_jump: bool,
    pub starts_at_first_level: bool,
    /// No checkpoint can be written while the faults last.
    pub refuses_checkpoints: bool,
}

impl Plan {
    fn draw(rng: &mut StdRng) -> Self {
        let mut servers = Vec::new();
        for _ in 0..rng.random_range(2..=3) {
            servers.push(Roles { writes: true, reads: rng.random_bool(0.3), compacts: rng.random_bool(0.2) });
        }
        servers.extend(vec![Roles { writes: false, reads: true, compacts: false }; rng.random_range(1..=2)]);
        servers.extend(vec![Roles { writes: false, reads: false, compacts: true }; rng.random_range(0..=2)]);
        let mut chance = |most: f64| if rng.random_bool(0.5) { most * rng.random::<f64>() } else { 0.0 };
        Self {
            refusals: chance(0.08),
            lost_replies: chance(0.1),
            late_writes: chance(0.05),
            conflicts: chance(0.05),
            stalls: chance(0.02),
            lies: chance(0.03) * f64::from(u8::from(chance(1.0) > 0.0)),
            untimely_pauses: chance(0.03),
            untimely_deaths: chance(0.01),
            bad_calls: chance(0.1),
            servers,
            flush_interval: Duration::from_millis(*[2, 30, 100].choose(rng).unwrap()),
            gc_grace: Duration::from_secs(*[0, 0, 1, 4].choose(rng).unwrap()),
            volume_commits: *[3, 10, 1000].choose(rng).unwrap(),
            ride_bytes: *[0, 400, 4000].choose(rng).unwrap(),
            latency_ms: *[3, 10, 30].choose(rng).unwrap(),
            hedges: rng.random(),
            stays_cut: rng.random_bool(0.1),
            classic_members: *[0.0, 0.5, 1.0].choose(rng).unwrap(),
            has_store_clock: rng.random_bool(0.6),
            all_clocks_jump: rng.random(),
            starts_at_first_level: rng.random_bool(0.3),
            refuses_checkpoints: rng.random_bool(0.05),
        }
    }
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        Self::with_plan(seed, |_| {})
    }

    /// `adjust` changes the plan that the seed has drawn.
    pub fn with_plan(seed: u64, adjust: impl FnOnce(&mut Plan)) -> Arc<Self> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut plan = Plan::draw(&mut rng);
        adjust(&mut plan);
        Arc::new(Self {
            plan,
            clocks: Clocks::new(),
            objects: InMemory::new(),
            chain: Mutex::default(),
            posts: Mutex::default(),
            history: Mutex::default(),
            nodes: Mutex::default(),
            cuts: Mutex::default(),
            outages: Mutex::default(),
            began_at: Instant::now(),
            is_stormy: AtomicBool::new(false),
            rng: Mutex::new(rng),
            trace: Mutex::default(),
            is_traced: std::env::var_os("SILTLOG_TRACE").is_some(),
        })
    }

    /// Whether faults are being injected.
    pub fn is_stormy(&self) -> bool {
        self.is_stormy.load(SeqCst)
    }

    pub fn set_stormy(&self, is_stormy: bool) {
        self.is_stormy.store(is_stormy, SeqCst);
    }

    pub fn meets_fault(&self, chance: f64) -> bool {
        self.is_stormy() && self.chance(chance)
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

    /// Adds an event to the run's fingerprint, and prints it under `SILTLOG_TRACE`.
    pub fn note(&self, event: impl Hash + std::fmt::Debug) {
        (self.began_at.elapsed(), &event).hash(&mut *self.trace.lock());
        if self.is_traced {
            println!("{:9.3} {event:?}", self.began_at.elapsed().as_secs_f64());
        }
    }

    pub fn fingerprint(&self) -> u64 {
        self.trace.lock().finish()
    }

    pub fn live_nodes(&self) -> Vec<Process> {
        self.nodes.lock().values().filter(|node| node.pid.is_alive()).cloned().collect()
    }

    pub fn any_writer(&self) -> Option<Process> {
        self.pick(self.live_nodes().into_iter().filter(|node| node.me().is_writer))
    }
}
