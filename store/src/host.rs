//! The clock, randomness and threads of a process. They are passed in, so that a simulation can replace them.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;

use crate::clock::{CheckedClock, Clock, Now, StoreClock};

/// Everything that the code takes from the machine apart from the bucket: the date, randomness, tasks and blocking
/// threads. Timers come from the tokio runtime, which a simulation pauses.
#[derive(Clone)]
pub struct Host {
    clock: Arc<CheckedClock>,
    rng: Arc<Mutex<StdRng>>,
    threads: OffloadThreads,
    spawner: Option<Spawner>,
}

/// Takes over a process's tasks, so that a simulation can pause or kill them all.
pub type Spawner = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

/// Where [`Host::offload`] runs its work.
#[derive(Clone)]
enum OffloadThreads {
    /// The work runs on the calling task, which keeps a simulation deterministic.
    Inline,
    /// The work runs on the runtime's blocking threads, which also do file I/O.
    Shared,
    /// The work runs on threads that do nothing else.
    Dedicated(Arc<BlockingPool>),
}

/// A runtime that is used only for its blocking threads.
struct BlockingPool(Option<Runtime>);

impl Host {
    /// The host of a real process.
    pub fn system() -> Self {
        #[expect(clippy::disallowed_methods, reason = "this is the one place that reads the system's clock")]
        let clock = || SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        // This clock keeps counting while the machine is suspended, so waking up does not look like a jump of the date.
        let uptime = || {
            let since_boot = clock_gettime(ClockId::Boottime);
            since_boot.tv_sec * 1000 + since_boot.tv_nsec / 1_000_000
        };
        Self {
            clock: Arc::new(CheckedClock::new(Arc::new(clock), Arc::new(uptime), None)),
            rng: Arc::new(Mutex::new(StdRng::from_os_rng())),
            threads: OffloadThreads::Shared,
            spawner: None,
        }
    }

    /// A host on which a run repeats exactly. Each process of a run needs its own seed. `clock` also serves as the
    /// monotonic clock, so a jump of it counts as time passing.
    pub fn simulated(seed: u64, clock: impl Clock + 'static) -> Self {
        let clock = Arc::new(clock);
        Self {
            clock: Arc::new(CheckedClock::new(clock.clone(), clock, None)),
            rng: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))),
            threads: OffloadThreads::Inline,
            spawner: None,
        }
    }

    /// Gives the host a separate monotonic clock, for a simulation in which the date can jump.
    pub fn with_monotonic_clock(self, monotonic: impl Clock + 'static) -> Self {
        Self { clock: Arc::new(CheckedClock::new(self.clock.wall.clone(), Arc::new(monotonic), None)), ..self }
    }

    /// Checks the date against a store's clock from now on.
    pub fn with_store_clock(self, store: Arc<dyn StoreClock>) -> Self {
        let (wall, monotonic) = (self.clock.wall.clone(), self.clock.monotonic.clone());
        Self { clock: Arc::new(CheckedClock::new(wall, monotonic, Some(store))), ..self }
    }

    pub fn with_spawner(self, spawner: Spawner) -> Self {
        Self { spawner: Some(spawner), ..self }
    }

    /// Starts a background task, through the spawner if there is one.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match &self.spawner {
            Some(spawner) => spawner(Box::pin(task)),
            None => drop(tokio::spawn(task)),
        }
    }

    /// Offloads to `count` threads that do nothing else. The allocator keeps freed memory for each thread, so a process
    /// that is mostly computing stays much smaller on a few.
    pub fn with_threads(self, count: usize) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(count).build()?;
        Ok(Self { threads: OffloadThreads::Dedicated(Arc::new(BlockingPool(Some(runtime)))), ..self })
    }

    pub fn now(&self) -> Now {
        self.clock.now()
    }

    /// The date to stamp and to show. Code that removes something by its age must use [`Now::removal_ms`] instead.
    pub fn now_ms(&self) -> i64 {
        self.now().stamp_ms
    }

    pub(crate) fn monotonic_clock(&self) -> Arc<dyn Clock> {
        self.clock.monotonic.clone()
    }

    pub fn random(&self) -> u128 {
        self.rng.lock().random()
    }

    /// Runs long or blocking work where it does not hold up other tasks.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let working = match &self.threads {
            OffloadThreads::Inline => return work(),
            OffloadThreads::Shared => tokio::task::spawn_blocking(work),
            OffloadThreads::Dedicated(pool) => {
                pool.0.as_ref().expect("it is there until it is dropped").spawn_blocking(work)
            }
        };
        match working.await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for BlockingPool {
    fn drop(&mut self) {
        // Dropping a runtime waits for its threads, which panics inside a task.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
