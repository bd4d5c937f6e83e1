use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::runtime::Runtime;

/// What the code takes from the machine beside the bucket: the date, randomness, tasks and spare threads. Timers are the
/// tokio runtime's, which a simulation pauses.
#[derive(Clone)]
pub struct Host {
    clock: Arc<dyn Clock>,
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

/// The date. It may jump either way, and differ between nodes.
pub trait Clock: Send + Sync {
    /// Milliseconds since 1970, UTC.
    fn now_ms(&self) -> i64;
}

impl<F: Fn() -> i64 + Send + Sync> Clock for F {
    fn now_ms(&self) -> i64 {
        self()
    }
}

impl Host {
    pub fn system() -> Self {
        #[expect(clippy::disallowed_methods, reason = "this is the one place that reads the system's clock")]
        let clock = || SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        Self {
            clock: Arc::new(clock),
            rng: Arc::new(Mutex::new(StdRng::from_os_rng())),
            threads: Threads::Shared,
            spawner: None,
        }
    }

    /// A host on which a run repeats exactly. Each process of a run needs its own seed.
    pub fn simulated(seed: u64, clock: impl Clock + 'static) -> Self {
        Self {
            clock: Arc::new(clock),
            rng: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))),
            threads: Threads::None,
            spawner: None,
        }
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

    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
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
