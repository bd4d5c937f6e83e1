use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// What the code takes from the machine beside the bucket: the date, randomness and spare threads. Timers are the
/// tokio runtime's, which a simulation pauses.
#[derive(Clone)]
pub struct Host {
    clock: Arc<dyn Clock>,
    rng: Arc<Mutex<StdRng>>,
    has_threads: bool,
}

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
        Self { clock: Arc::new(clock), rng: Arc::new(Mutex::new(StdRng::from_os_rng())), has_threads: true }
    }

    /// A host on which a run repeats exactly. Each process of a run needs its own seed.
    pub fn simulated(seed: u64, clock: impl Clock + 'static) -> Self {
        Self { clock: Arc::new(clock), rng: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))), has_threads: false }
    }

    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
    }

    pub fn random(&self) -> u128 {
        self.rng.lock().random()
    }

    /// Runs long or blocking work where it does not hold up other tasks.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if !self.has_threads {
            return work();
        }
        match tokio::task::spawn_blocking(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }
}
