//! The clocks of the processes and of the store, and the ways in which they go wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use parking_lot::Mutex;
use siltlog_store::faulty::START_MS;
use siltlog_store::{ClockBaseline, Host, SavedBaseline, StoreClock};
use tokio::time::Instant;

use crate::world::World;

/// All the clocks of a run. It acts as the store's clock, and when that jumps, every process's clock jumps too, as with
/// a store in a local directory.
pub struct Clocks {
    began_at: Instant,
    /// How far all the clocks together are ahead of the true time.
    jump_ms: AtomicI64,
    baseline: Mutex<Option<SavedBaseline>>,
    /// How far each process's own clock is off.
    errors_ms: Mutex<Vec<Arc<AtomicI64>>>,
}

const YEAR_MS: i64 = 365 * 24 * 3_600_000;
/// Without a store's clock nothing can correct a process's clock, so its error is kept too small to expire anything in
/// a run.
const MAX_UNCHECKED_ERROR_MS: i64 = 2 * 3_600_000;

impl Clocks {
    pub fn new() -> Arc<Self> {
        let (jump_ms, baseline, errors_ms) = Default::default();
        Arc::new(Self { began_at: Instant::now(), jump_ms, baseline, errors_ms })
    }

    pub fn true_ms(&self) -> i64 {
        START_MS + self.began_at.elapsed().as_millis() as i64
    }

    /// Creates the `Host` of a new process, whose clock may be wrong.
    pub fn host(self: &Arc<Self>, world: &World) -> Host {
        let max_error_ms = if world.config.has_store_clock { YEAR_MS } else { MAX_UNCHECKED_ERROR_MS };
        let is_wrong = if world.config.has_store_clock { world.should_inject(0.3) } else { world.chance(0.3) };
        let error_ms = Arc::new(AtomicI64::new(if is_wrong { world.draw(-max_error_ms..max_error_ms) } else { 0 }));
        self.errors_ms.lock().push(error_ms.clone());
        let (clocks, began_at) = (self.clone(), self.began_at);
        let wall = move || clocks.true_ms() + clocks.jump_ms.load(SeqCst) + error_ms.load(SeqCst);
        let host = Host::simulated(world.draw(0..u64::MAX), wall);
        let host = host.with_monotonic_clock(move || began_at.elapsed().as_millis() as i64);
        if world.config.has_store_clock { host.with_store_clock(self.clone()) } else { host }
    }
}

impl StoreClock for Clocks {
    fn now_ms(&self) -> Option<i64> {
        Some(self.true_ms() + self.jump_ms.load(SeqCst))
    }

    fn load_baseline(&self) -> Option<SavedBaseline> {
        *self.baseline.lock()
    }

    fn save_baseline(&self, baseline: ClockBaseline, at_ms: i64) {
        *self.baseline.lock() = Some(SavedBaseline { baseline, at_ms, is_of_this_boot: true });
    }
}

/// Repeatedly makes one process's clock, or all the clocks at once, wrong by a year or right again. All are right when
/// the fault phase has ended.
pub async fn inject_faults(world: Arc<World>) {
    let (clocks, max_interval_ms) = (&world.clocks, world.draw(1000..8000));
    while world.faults_enabled() {
        if world.config.all_clocks_jump && world.chance(0.5) {
            let jump_ms = YEAR_MS - clocks.jump_ms.load(SeqCst);
            world.trace(("all clocks are ahead by", jump_ms));
            clocks.jump_ms.store(jump_ms, SeqCst);
        } else if let Some(error_ms) =
            world.pick(clocks.errors_ms.lock().iter().filter(|error_ms| Arc::strong_count(error_ms) > 1))
        {
            error_ms.store(world.draw(-1..=1) * YEAR_MS, SeqCst);
        }
        world.sleep_ms(0..max_interval_ms).await;
    }
    clocks.jump_ms.store(0, SeqCst);
    clocks.errors_ms.lock().iter().for_each(|error_ms| error_ms.store(0, SeqCst));
}
