use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;

use crate::clock::{CheckedClock, Clock, Now, StoreClock};

/// What the code takes from the machine beside the bucket: the date, randomness, tasks and spare threads. Timers are the
/// tokio runtime's, which a simulation pauses.
#[derive(Clone)]
pub struct Host {
    clock: Arc<CheckedClock>,
    rng: Arc<Mutex<StdRng>>,
    threads: Threads,
    spawner: Option<Spawner>,
}

/// Takes over a process's tasks, so that a simulation can pause or kill them all.
pub type Spawner = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

#[derive(Clone)]
enum Threads {
    None,
    /// The runtime's, which also wait for files.
    Shared,
    Own(Arc<Pool>),
}

/// A runtime that is used only for its blocking threads.
struct Pool(Option<Runtime>);

impl Host {
    pub fn system() -> Self {
        #[expect(clippy::disallowed_methods, reason = "this is the one place that reads the system's clock")]
        let clock = || SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        // This clock also counts the time for which the machine is suspended, so waking up is no jump of the date.
        let uptime = || {
            let since_boot = clock_gettime(ClockId::Boottime);
            since_boot.tv_sec * 1000 + since_boot.tv_nsec / 1_000_000
        };
        Self {
            clock: Arc::new(CheckedClock::new(Arc::new(clock), Arc::new(uptime), None)),
            rng: Arc::new(Mutex::new(StdRng::from_os_rng())),
            threads: Threads::Shared,
            spawner: None,
        }
    }

    /// A host on which a run repeats exactly. Each process of a run needs its own seed. Its monotonic clock is `clock` too,
    /// so whatever that does counts as time passing.
    pub fn simulated(seed: u64, clock: impl Clock + 'static) -> Self {
        let clock = Arc::new(clock);
        Self {
            clock: Arc::new(CheckedClock::new(clock.clone(), clock, None)),
            rng: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))),
            threads: Threads::None,
            spawner: None,
        }
    }

    /// For a simulation in which the date can jump.
    pub fn with_monotonic_clock(self, monotonic: impl Clock + 'static) -> Self {
        Self { clock: Arc::new(CheckedClock::new(self.clock.wall.clone(), Arc::new(monotonic), None)), ..self }
    }

    /// Holds the date against a store's clock from now on.
    pub fn with_store_clock(self, store: Arc<dyn StoreClock>) -> Self {
        let (wall, monotonic) = (self.clock.wall.clone(), self.clock.monotonic.clone());
        Self { clock: Arc::new(CheckedClock::new(wall, monotonic, Some(store))), ..self }
    }

    pub fn with_spawner(self, spawner: Spawner) -> Self {
        Self { spawner: Some(spawner), ..self }
    }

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
        Ok(Self { threads: Threads::Own(Arc::new(Pool(Some(runtime)))), ..self })
    }

    pub fn now(&self) -> Now {
        self.clock.now()
    }

    /// The date to stamp and to show. Whatever removes something goes by [`Now::removal_ms`].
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
            Threads::None => return work(),
            Threads::Shared => tokio::task::spawn_blocking(work),
            Threads::Own(pool) => pool.0.as_ref().expect("it is there until it is dropped").spawn_blocking(work),
        };
        match working.await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Waiting for the threads would panic inside a task.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
