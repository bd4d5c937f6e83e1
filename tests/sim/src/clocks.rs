//! The clocks of the machines and of the store, and how they go wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use parking_lot::Mutex;
use siltlog_store::faulty::START_MS;
use siltlog_store::{ClockBaseline, Host, SavedBaseline, StoreClock};
use tokio::time::Instant;

use crate::world::World;

/// The store's clock. As with a local directory, every machine's clock jumps when it does.
pub struct Clocks {
    began_at: Instant,
    jump_ms: AtomicI64,
    baseline: Mutex<Option<SavedBaseline>>,
    /// How far each process's own clock is off.
    errors_ms: Mutex<Vec<Arc<AtomicI64>>>,
}

const YEAR_MS: i64 = 365 * 24 * 3_600_000;
/// Where nothing can correct a clock, it is still near enough to expire nothing in a run.
const MAX_UNCHECKED_ERROR_MS: i64 = 2 * 3_600_000;

impl Clocks {
    pub fn new() -> Arc<Self> {
        let (jump_ms, baseline, errors_ms) = Default::default();
        Arc::new(Self { began_at: Instant::now(), jump_ms, baseline, errors_ms })
    }

    pub fn true_ms(&self) -> i64 {
        START_MS + self.began_at.elapsed().as_millis() as i64
    }

    /// The host of a new process.
    pub fn host(self: &Arc<Self>, world: &World) -> Host {
        let most_ms = if world.plan.has_store_clock { YEAR_MS } else { MAX_UNCHECKED_ERROR_MS };
        let is_wrong = if world.plan.has_store_clock { world.meets_fault(0.3) } else { world.chance(0.3) };
        let error_ms = Arc::new(AtomicI64::new(if is_wrong { world.draw(-most_ms..most_ms) } else { 0 }));
        self.errors_ms.lock().push(error_ms.clone());
        let (clocks, began_at) = (self.clone(), self.began_at);
        let wall = move || clocks.true_ms() + clocks.jump_ms.load(SeqCst) + error_ms.load(SeqCst);
        let host = Host::simulated(world.draw(0..u64::MAX), wall);
        let host = host.with_monotonic_clock(move || began_at.elapsed().as_millis() as i64);
        if world.plan.has_store_clock { host.with_store_clock(self.clone()) } else { host }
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

/// Sets one process's clock, or all clocks at once, a year wrong and right again. They are right once the storm is over.
pub async fn disturb(world: Arc<World>) {
    let (clocks, longest_lull_ms) = (&world.clocks, world.draw(1000..8000));
    while world.is_stormy() {
        if world.plan.all_clocks_jump && world.chance(0.5) {
            let jump_ms = YEAR_MS - clocks.jump_ms.load(SeqCst);
            world.note(("all clocks are ahead by", jump_ms));
            clocks.jump_ms.store(jump_ms, SeqCst);
        } else if let Some(error_ms) =
            world.pick(clocks.errors_ms.lock().iter().filter(|one| Arc::strong_count(one) > 1))
        {
            error_ms.store(world.draw(-1..=1) * YEAR_MS, SeqCst);
        }
        world.sleep_ms(0..longest_lull_ms).await;
    }
    clocks.jump_ms.store(0, SeqCst);
    clocks.errors_ms.lock().iter().for_each(|error_ms| error_ms.store(0, SeqCst));
}
