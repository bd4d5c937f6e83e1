//! The date by which the log stamps and removes records. The process's own clock may be wrong, so it is held against the
//! store's clock and against the machine's monotonic one.
//!
//! Where they differ, nobody can tell for certain which is right. A removal then goes by the earliest of them, so that a
//! wrong clock only keeps records for longer.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_guards::{CLOCK_TOLERANCE_MS, Guard, LONGEST_SHUTDOWN_MS};

const CHECK_SPACING_MS: i64 = 60_000;
/// A step of the store's clock is believed once it has stood for as long as its own size, or at most for this long. Until
/// then a step forward removes nothing early.
const FORWARD_STEP_TIMEOUT_MS: i64 = 24 * 3_600_000;
/// The same for a step back, which until then dates no record in the past, where retention would take it.
const BACKWARD_STEP_TIMEOUT_MS: i64 = 3_600_000;

/// A count of milliseconds: since 1970 (UTC) for a date, and since the machine started for a monotonic clock.
pub trait Clock: Send + Sync {
    fn now_ms(&self) -> i64;
}

impl<F: Fn() -> i64 + Send + Sync> Clock for F {
    fn now_ms(&self) -> i64 {
        self()
    }
}

/// The clock by which a store dates its objects.
pub trait StoreClock: Send + Sync {
    /// `None` if it cannot be read at present.
    fn now_ms(&self) -> Option<i64>;

    /// What the last process has saved. A local directory has the machine's own clock, so only this shows a new process
    /// that the date has jumped.
    fn load_baseline(&self) -> Option<SavedBaseline> {
        None
    }

    /// `at_ms` is by the monotonic clock.
    fn save_baseline(&self, _: Baseline, _at_ms: i64) {}
}

#[derive(Debug, Clone, Copy)]
pub struct SavedBaseline {
    pub baseline: Baseline,
    pub at_ms: i64,
    /// If not, its monotonic times are those of a clock that has since started again.
    pub is_of_this_boot: bool,
}

/// How the store's clock has stood to the monotonic one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Baseline {
    /// The date less the monotonic time. It changes only when somebody sets the date.
    pub offset_ms: i64,
    pub step: Option<ClockStep>,
}

/// Another offset, which is not believed yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClockStep {
    pub offset_ms: i64,
    /// By the monotonic clock.
    pub seen_at_ms: i64,
}

/// The present date. The two are the same while the clocks agree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Now {
    /// What records and commits are dated with.
    pub stamp_ms: i64,
    /// What decides whether something is old enough to be removed.
    pub removal_ms: i64,
}

pub(crate) struct CheckedClock {
    pub wall: Arc<dyn Clock>,
    pub monotonic: Arc<dyn Clock>,
    store: Option<Arc<dyn StoreClock>>,
    last_check: Mutex<Option<Check>>,
}

/// Each offset is a date less the monotonic time.
#[derive(Clone, Copy)]
struct Check {
    at_ms: i64,
    wall_offset_ms: i64,
    /// `None` if the store's clock has never been read.
    store_offset_ms: Option<i64>,
    baseline: Baseline,
}

impl CheckedClock {
    pub fn new(wall: Arc<dyn Clock>, monotonic: Arc<dyn Clock>, store: Option<Arc<dyn StoreClock>>) -> Self {
        Self { wall, monotonic, store, last_check: Mutex::new(None) }
    }

    pub fn now(&self) -> Now {
        let (wall_ms, monotonic_ms) = (self.wall.now_ms(), self.monotonic.now_ms());
        if !Guard::ChecksClock.is_on() {
            return Now { stamp_ms: wall_ms, removal_ms: wall_ms };
        }
        let last = *self.last_check.lock();
        let holds = |last: &Check| {
            monotonic_ms - last.at_ms < CHECK_SPACING_MS && agree(last.wall_offset_ms, wall_ms - monotonic_ms)
        };
        let check = last.filter(holds).unwrap_or_else(|| self.check(last, wall_ms - monotonic_ms, monotonic_ms));
        let unless_agreeing = |usual_ms, other_ms| if agree(usual_ms, other_ms) { usual_ms } else { other_ms };
        let store_ms = check.store_offset_ms.map_or(wall_ms, |offset| unless_agreeing(wall_ms, monotonic_ms + offset));
        let steady_ms = unless_agreeing(store_ms, monotonic_ms + check.baseline.offset_ms);
        Now { stamp_ms: store_ms.max(steady_ms), removal_ms: wall_ms.min(store_ms).min(steady_ms) }
    }

    fn check(&self, last: Option<Check>, wall_offset_ms: i64, at_ms: i64) -> Check {
        let store_offset_ms = self.read_store_offset().or(last.and_then(|last| last.store_offset_ms));
        let offset_ms = store_offset_ms.unwrap_or(wall_offset_ms);
        let saved = self.store.as_ref().and_then(|store| store.load_baseline());
        let known = saved.and_then(|saved| saved.carry_over(offset_ms, at_ms)).or(last.map(|last| last.baseline));
        let baseline = known.map_or(Baseline { offset_ms, step: None }, |known| known.after(offset_ms, at_ms));
        if let Some(store) = &self.store {
            store.save_baseline(baseline, at_ms);
        }
        let check = Check { at_ms, wall_offset_ms, store_offset_ms, baseline };
        check.report(last);
        *self.last_check.lock().insert(check)
    }

    fn read_store_offset(&self) -> Option<i64> {
        let (store, before_ms) = (self.store.as_ref()?, self.monotonic.now_ms());
        let (store_ms, after_ms) = (store.now_ms()?, self.monotonic.now_ms());
        // A process that was paused meanwhile does not know when the reading was taken.
        (after_ms - before_ms < CLOCK_TOLERANCE_MS / 2).then_some(store_ms - after_ms)
    }
}

impl SavedBaseline {
    /// The baseline for a store whose clock is at `offset_ms` now. `None` if the date is simply to be believed.
    fn carry_over(self, offset_ms: i64, at_ms: i64) -> Option<Baseline> {
        if self.is_of_this_boot {
            return Some(self.baseline);
        }
        // As if the restart had taken no time.
        let old_offset_ms = self.baseline.offset_ms + self.at_ms - at_ms;
        let is_plausible = (-CLOCK_TOLERANCE_MS..=LONGEST_SHUTDOWN_MS).contains(&(offset_ms - old_offset_ms));
        // A step keeps the time that it has stood, or a machine that is restarted daily would never believe it.
        let is_same_way = |step: &ClockStep| (step.offset_ms > self.baseline.offset_ms) == (offset_ms > old_offset_ms);
        let stood_ms = self.baseline.step.filter(is_same_way).map_or(0, |step| self.at_ms - step.seen_at_ms);
        let step = Some(ClockStep { offset_ms, seen_at_ms: at_ms - stood_ms });
        (!is_plausible).then_some(Baseline { offset_ms: old_offset_ms, step })
    }
}

impl Baseline {
    /// What it becomes when the store's clock is seen at `offset_ms`.
    fn after(self, offset_ms: i64, at_ms: i64) -> Self {
        if agree(self.offset_ms, offset_ms) {
            return Self { step: None, ..self };
        }
        let known = self.step.filter(|step| agree(step.offset_ms, offset_ms));
        let step = known.unwrap_or(ClockStep { offset_ms, seen_at_ms: at_ms });
        if at_ms < self.believes_at_ms(step) {
            Self { step: Some(step), ..self }
        } else {
            Self { offset_ms, step: None }
        }
    }

    fn believes_at_ms(self, step: ClockStep) -> i64 {
        let size_ms = step.offset_ms - self.offset_ms;
        step.seen_at_ms
            + size_ms.abs().min(if size_ms > 0 { FORWARD_STEP_TIMEOUT_MS } else { BACKWARD_STEP_TIMEOUT_MS })
    }
}

impl Check {
    /// How far the process's clock is ahead of the store's, if they disagree.
    fn skew_ms(&self) -> Option<i64> {
        self.store_offset_ms.map(|offset_ms| self.wall_offset_ms - offset_ms).filter(|skew_ms| !agree(*skew_ms, 0))
    }

    fn is_sound(&self) -> bool {
        self.skew_ms().is_none() && self.baseline.step.is_none()
    }

    fn report(&self, last: Option<Self>) {
        if let Some(skew_ms) = self.skew_ms() {
            let (size, side) = (show(skew_ms), if skew_ms > 0 { "ahead of" } else { "behind" });
            tracing::warn!(
                "this machine's clock is {size} {side} the store's. Until they agree, records are dated by the store's \
                 clock, and removed by the earlier of the two"
            );
        }
        if let Some(step) = self.baseline.step {
            let size_ms = step.offset_ms - self.baseline.offset_ms;
            let (size, rest) = (show(size_ms), show(self.baseline.believes_at_ms(step) - self.at_ms));
            let effect = if size_ms > 0 { "forward; records are removed" } else { "back; records are dated" };
            tracing::warn!(
                "the clock has jumped {size} {effect} as if it had not, until the new time has stood {rest} more"
            );
        }
        if self.is_sound() && last.is_some_and(|last| !last.is_sound()) {
            tracing::info!("the clocks agree again");
        }
    }
}

fn agree(one_ms: i64, other_ms: i64) -> bool {
    one_ms.abs_diff(other_ms) <= CLOCK_TOLERANCE_MS as u64
}

fn show(span_ms: i64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs((span_ms.unsigned_abs() + 500) / 1000))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

    use super::*;

    const DATE_MS: i64 = 1_800_000_000_000;
    const YEAR_MS: i64 = 365 * 24 * 3_600_000;

    /// One machine and its store, each of whose clocks may be off.
    #[derive(Default)]
    struct Machine {
        uptime_ms: AtomicI64,
        wall_error_ms: AtomicI64,
        store_error_ms: AtomicI64,
        off_ms: AtomicI64,
        saved: Mutex<Option<SavedBaseline>>,
    }

    impl StoreClock for Machine {
        fn now_ms(&self) -> Option<i64> {
            Some(self.date_ms() + self.store_error_ms.load(SeqCst))
        }

        fn load_baseline(&self) -> Option<SavedBaseline> {
            *self.saved.lock()
        }

        fn save_baseline(&self, baseline: Baseline, at_ms: i64) {
            *self.saved.lock() = Some(SavedBaseline { baseline, at_ms, is_of_this_boot: true });
        }
    }

    impl Machine {
        fn date_ms(&self) -> i64 {
            DATE_MS + self.off_ms.load(SeqCst) + self.uptime_ms.load(SeqCst)
        }

        fn restart_after(&self, pause_ms: i64) {
            self.off_ms.fetch_add(self.uptime_ms.swap(0, SeqCst) + pause_ms, SeqCst);
            self.saved.lock().iter_mut().for_each(|saved| saved.is_of_this_boot = false);
        }

        fn process(self: &Arc<Self>) -> CheckedClock {
            let (one, other) = (self.clone(), self.clone());
            let wall = move || one.date_ms() + one.wall_error_ms.load(SeqCst);
            CheckedClock::new(Arc::new(wall), Arc::new(move || other.uptime_ms.load(SeqCst)), Some(self.clone()))
        }

        fn set_errors(&self, wall_ms: i64, store_ms: i64) {
            self.wall_error_ms.store(wall_ms, SeqCst);
            self.store_error_ms.store(store_ms, SeqCst);
        }

        /// How far off the stamp and the time of removal are.
        fn errors(&self, clock: &CheckedClock) -> [i64; 2] {
            let Now { stamp_ms, removal_ms } = clock.now();
            [stamp_ms - self.date_ms(), removal_ms - self.date_ms()]
        }
    }

    #[test]
    fn a_process_whose_clock_is_wrong_stamps_by_the_stores_and_removes_nothing_early() {
        let machine = Arc::<Machine>::default();
        machine.set_errors(YEAR_MS, 0);
        let clock = machine.process();
        assert_eq!(machine.errors(&clock), [0, 0]);
        machine.set_errors(-YEAR_MS, 0);
        assert_eq!(machine.errors(&clock), [0, -YEAR_MS]);
        machine.set_errors(500, 0);
        assert_eq!(machine.errors(&clock), [500, 500]);
    }

    #[test]
    fn a_step_of_every_clock_loses_nothing_in_a_running_process_or_a_new_one() {
        let machine = Arc::<Machine>::default();
        let running = machine.process();
        assert_eq!(machine.errors(&running), [0, 0]);
        for (step_ms, errors) in [(YEAR_MS, [YEAR_MS, 0]), (-YEAR_MS, [0, -YEAR_MS]), (0, [0, 0])] {
            machine.set_errors(step_ms, step_ms);
            assert_eq!([machine.errors(&running), machine.errors(&machine.process())], [errors; 2]);
        }
    }

    #[test]
    fn a_machine_that_starts_with_a_wrong_date_loses_nothing() {
        for (error_ms, errors) in [(YEAR_MS, [YEAR_MS, 0]), (-60_000, [0, -60_000])] {
            let machine = Arc::<Machine>::default();
            machine.process().now();
            machine.restart_after(0);
            machine.set_errors(error_ms, error_ms);
            assert_eq!(machine.errors(&machine.process()), errors);
            machine.restart_after(FORWARD_STEP_TIMEOUT_MS);
            machine.set_errors(0, 0);
            assert_eq!(machine.errors(&machine.process()), [0, 0]);
        }
    }

    #[test]
    fn a_long_shutdown_is_believed_after_a_day_of_running_however_that_is_split() {
        let machine = Arc::<Machine>::default();
        machine.process().now();
        for is_believed in [false, true] {
            machine.restart_after(YEAR_MS);
            assert_ne!(machine.errors(&machine.process()), [0, 0]);
            machine.uptime_ms.fetch_add(FORWARD_STEP_TIMEOUT_MS / 2, SeqCst);
            assert_eq!(machine.errors(&machine.process()) == [0, 0], is_believed);
        }
    }

    #[test]
    fn a_step_that_stands_is_believed() {
        for (step_ms, wait_ms) in
            [(YEAR_MS, FORWARD_STEP_TIMEOUT_MS), (-YEAR_MS, BACKWARD_STEP_TIMEOUT_MS), (120_000, 120_000)]
        {
            let machine = Arc::<Machine>::default();
            machine.process().now();
            machine.set_errors(step_ms, step_ms);
            for (pause_ms, is_believed) in [(0, false), (wait_ms - 1, false), (1, true)] {
                machine.uptime_ms.fetch_add(pause_ms, SeqCst);
                assert_eq!(machine.errors(&machine.process()) == [step_ms; 2], is_believed);
            }
        }
    }
}
