//! The date by which the log stamps and removes records. The process's wall clock may be wrong, so it is checked
//! against the store's clock and against the machine's monotonic clock.
//!
//! When the clocks differ, there is no way to tell for certain which is right. A removal then goes by the earliest of
//! them, so that a wrong clock only keeps records for longer.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_guards::{CLOCK_TOLERANCE_MS, Guard, LONGEST_SHUTDOWN_MS};

/// The store's clock is read again after this long, or sooner if the wall clock jumps.
const CHECK_INTERVAL_MS: i64 = 60_000;
/// A forward step of the store's clock is trusted once it has lasted as long as its own size, or at most this long.
/// Until then it removes nothing early.
const FORWARD_STEP_TIMEOUT_MS: i64 = 24 * 3_600_000;
/// The same limit for a backward step. Until the step is trusted, no record is stamped with the earlier time, at which
/// retention could remove it.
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

/// The clock that a store uses for the modification times of its objects.
pub trait StoreClock: Send + Sync {
    /// Returns `None` if the clock cannot be read at present.
    fn now_ms(&self) -> Option<i64>;

    /// Loads the baseline that the last process saved. A local directory shares the machine's clock, so only the saved
    /// baseline can show a new process that the date has jumped.
    fn load_baseline(&self) -> Option<SavedBaseline> {
        None
    }

    /// Saves the baseline for later processes. `at_ms` is the current monotonic time.
    fn save_baseline(&self, _: ClockBaseline, _at_ms: i64) {}
}

/// A baseline as some process saved it in the store.
#[derive(Debug, Clone, Copy)]
pub struct SavedBaseline {
    pub baseline: ClockBaseline,
    /// The monotonic time at which it was saved.
    pub at_ms: i64,
    /// If this is false, the saved monotonic times belong to a clock that has since restarted, or to another machine's.
    pub is_of_this_boot: bool,
}

/// The trusted relation between the store's clock and the monotonic clock. A jump of the date shows as a departure from
/// it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClockBaseline {
    /// The date minus the monotonic time. It changes only when somebody sets the date.
    pub offset_ms: i64,
    pub step: Option<ClockStep>,
}

/// A jump of the store's clock to a new offset, which is not trusted yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClockStep {
    pub offset_ms: i64,
    /// The monotonic time at which the jump was first seen.
    pub seen_at_ms: i64,
}

/// The current date, for two purposes. The two values are equal while the clocks agree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Now {
    /// The time with which records and commits are stamped.
    pub stamp_ms: i64,
    /// The time that decides whether something is old enough to be removed. It is the earliest of the clocks.
    pub removal_ms: i64,
}

/// Combines the wall clock, the monotonic clock and the store's clock into a [`Now`].
pub(crate) struct CheckedClock {
    pub wall: Arc<dyn Clock>,
    pub monotonic: Arc<dyn Clock>,
    store: Option<Arc<dyn StoreClock>>,
    last_check: Mutex<Option<ClockCheck>>,
}

/// The result of one comparison of the clocks. Each offset is a date minus the monotonic time.
#[derive(Clone, Copy)]
struct ClockCheck {
    at_ms: i64,
    wall_offset_ms: i64,
    /// This is `None` if the store's clock has never been read.
    store_offset_ms: Option<i64>,
    baseline: ClockBaseline,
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
        let is_current = |last: &ClockCheck| {
            monotonic_ms - last.at_ms < CHECK_INTERVAL_MS && agree(last.wall_offset_ms, wall_ms - monotonic_ms)
        };
        let check = last.filter(is_current).unwrap_or_else(|| self.check(last, wall_ms - monotonic_ms, monotonic_ms));
        let unless_agreeing = |usual_ms, other_ms| if agree(usual_ms, other_ms) { usual_ms } else { other_ms };
        let store_ms = check.store_offset_ms.map_or(wall_ms, |offset| unless_agreeing(wall_ms, monotonic_ms + offset));
        let steady_ms = unless_agreeing(store_ms, monotonic_ms + check.baseline.offset_ms);
        Now { stamp_ms: store_ms.max(steady_ms), removal_ms: wall_ms.min(store_ms).min(steady_ms) }
    }

    /// Reads the store's clock, updates and saves the baseline, and logs any disagreement.
    fn check(&self, last: Option<ClockCheck>, wall_offset_ms: i64, at_ms: i64) -> ClockCheck {
        let store_offset_ms = self.read_store_offset().or(last.and_then(|last| last.store_offset_ms));
        let offset_ms = store_offset_ms.unwrap_or(wall_offset_ms);
        let saved = self.store.as_ref().and_then(|store| store.load_baseline());
        let known = saved.and_then(|saved| saved.carry_over(offset_ms, at_ms)).or(last.map(|last| last.baseline));
        let baseline = known.map_or(ClockBaseline { offset_ms, step: None }, |known| known.observe(offset_ms, at_ms));
        if let Some(store) = &self.store {
            store.save_baseline(baseline, at_ms);
        }
        let check = ClockCheck { at_ms, wall_offset_ms, store_offset_ms, baseline };
        check.report(last);
        *self.last_check.lock().insert(check)
    }

    fn read_store_offset(&self) -> Option<i64> {
        let (store, before_ms) = (self.store.as_ref()?, self.monotonic.now_ms());
        let (store_ms, after_ms) = (store.now_ms()?, self.monotonic.now_ms());
        // If the process was paused during the reading, it cannot know when the reading was taken, and so discards it.
        (after_ms - before_ms < CLOCK_TOLERANCE_MS / 2).then_some(store_ms - after_ms)
    }
}

impl SavedBaseline {
    /// Converts the saved baseline to the current monotonic clock, given that the store's clock is now at `offset_ms`.
    /// Returns `None` if a shutdown explains the difference, in which case the date is trusted as it is.
    fn carry_over(self, offset_ms: i64, at_ms: i64) -> Option<ClockBaseline> {
        if self.is_of_this_boot {
            return Some(self.baseline);
        }
        // This is the offset that the clock would have if the restart had taken no time.
        let old_offset_ms = self.baseline.offset_ms + self.at_ms - at_ms;
        let is_plausible = (-CLOCK_TOLERANCE_MS..=LONGEST_SHUTDOWN_MS).contains(&(offset_ms - old_offset_ms));
        // A step keeps credit for the time that it has lasted, or a machine that is restarted daily would never trust
        // it.
        let is_same_direction =
            |step: &ClockStep| (step.offset_ms > self.baseline.offset_ms) == (offset_ms > old_offset_ms);
        let lasted_ms = self.baseline.step.filter(is_same_direction).map_or(0, |step| self.at_ms - step.seen_at_ms);
        let step = Some(ClockStep { offset_ms, seen_at_ms: at_ms - lasted_ms });
        (!is_plausible).then_some(ClockBaseline { offset_ms: old_offset_ms, step })
    }
}

impl ClockBaseline {
    /// Returns the baseline that follows when the store's clock is seen at `offset_ms`.
    fn observe(self, offset_ms: i64, at_ms: i64) -> Self {
        if agree(self.offset_ms, offset_ms) {
            return Self { step: None, ..self };
        }
        let known = self.step.filter(|step| agree(step.offset_ms, offset_ms));
        let step = known.unwrap_or(ClockStep { offset_ms, seen_at_ms: at_ms });
        if at_ms < self.trusted_at_ms(step) {
            Self { step: Some(step), ..self }
        } else {
            Self { offset_ms, step: None }
        }
    }

    /// The monotonic time from which `step` is trusted.
    fn trusted_at_ms(self, step: ClockStep) -> i64 {
        let size_ms = step.offset_ms - self.offset_ms;
        step.seen_at_ms
            + size_ms.abs().min(if size_ms > 0 { FORWARD_STEP_TIMEOUT_MS } else { BACKWARD_STEP_TIMEOUT_MS })
    }
}

impl ClockCheck {
    /// How far the process's clock is ahead of the store's, if they disagree.
    fn skew_ms(&self) -> Option<i64> {
        self.store_offset_ms.map(|offset_ms| self.wall_offset_ms - offset_ms).filter(|skew_ms| !agree(*skew_ms, 0))
    }

    fn clocks_agree(&self) -> bool {
        self.skew_ms().is_none() && self.baseline.step.is_none()
    }

    fn report(&self, last: Option<Self>) {
        if let Some(skew_ms) = self.skew_ms() {
            let (size, side) = (format_span(skew_ms), if skew_ms > 0 { "ahead of" } else { "behind" });
            tracing::warn!(
                "this machine's clock is {size} {side} the store's. Until they agree, records are dated by the store's \
                 clock, and removed by the earlier of the two"
            );
        }
        if let Some(step) = self.baseline.step {
            let size_ms = step.offset_ms - self.baseline.offset_ms;
            let (size, remaining) = (format_span(size_ms), format_span(self.baseline.trusted_at_ms(step) - self.at_ms));
            let effect = if size_ms > 0 { "forward; records are removed" } else { "back; records are dated" };
            tracing::warn!(
                "the clock has jumped {size} {effect} as if it had not, until the new time has stood {remaining} more"
            );
        }
        if self.clocks_agree() && last.is_some_and(|last| !last.clocks_agree()) {
            tracing::info!("the clocks agree again");
        }
    }
}

fn agree(first_ms: i64, second_ms: i64) -> bool {
    first_ms.abs_diff(second_ms) <= CLOCK_TOLERANCE_MS as u64
}

fn format_span(span_ms: i64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs((span_ms.unsigned_abs() + 500) / 1000))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

    use super::*;

    const DATE_MS: i64 = 1_800_000_000_000;
    const YEAR_MS: i64 = 365 * 24 * 3_600_000;

    /// A simulated machine and its store, each of whose clocks may be wrong.
    #[derive(Default)]
    struct Machine {
        uptime_ms: AtomicI64,
        wall_error_ms: AtomicI64,
        store_error_ms: AtomicI64,
        boot_offset_ms: AtomicI64,
        saved: Mutex<Option<SavedBaseline>>,
    }

    impl StoreClock for Machine {
        fn now_ms(&self) -> Option<i64> {
            Some(self.date_ms() + self.store_error_ms.load(SeqCst))
        }

        fn load_baseline(&self) -> Option<SavedBaseline> {
            *self.saved.lock()
        }

        fn save_baseline(&self, baseline: ClockBaseline, at_ms: i64) {
            *self.saved.lock() = Some(SavedBaseline { baseline, at_ms, is_of_this_boot: true });
        }
    }

    impl Machine {
        fn date_ms(&self) -> i64 {
            DATE_MS + self.boot_offset_ms.load(SeqCst) + self.uptime_ms.load(SeqCst)
        }

        fn restart_after(&self, pause_ms: i64) {
            self.boot_offset_ms.fetch_add(self.uptime_ms.swap(0, SeqCst) + pause_ms, SeqCst);
            self.saved.lock().iter_mut().for_each(|saved| saved.is_of_this_boot = false);
        }

        fn process(self: &Arc<Self>) -> CheckedClock {
            let (for_wall, for_monotonic) = (self.clone(), self.clone());
            let wall = move || for_wall.date_ms() + for_wall.wall_error_ms.load(SeqCst);
            CheckedClock::new(
                Arc::new(wall),
                Arc::new(move || for_monotonic.uptime_ms.load(SeqCst)),
                Some(self.clone()),
            )
        }

        fn set_errors(&self, wall_ms: i64, store_ms: i64) {
            self.wall_error_ms.store(wall_ms, SeqCst);
            self.store_error_ms.store(store_ms, SeqCst);
        }

        /// Returns the errors of `stamp_ms` and `removal_ms` against the true date.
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
    fn a_long_shutdown_is_trusted_after_a_day_of_running_however_that_is_split() {
        let machine = Arc::<Machine>::default();
        machine.process().now();
        for is_trusted in [false, true] {
            machine.restart_after(YEAR_MS);
            assert_ne!(machine.errors(&machine.process()), [0, 0]);
            machine.uptime_ms.fetch_add(FORWARD_STEP_TIMEOUT_MS / 2, SeqCst);
            assert_eq!(machine.errors(&machine.process()) == [0, 0], is_trusted);
        }
    }

    #[test]
    fn a_step_that_lasts_is_trusted() {
        for (step_ms, wait_ms) in
            [(YEAR_MS, FORWARD_STEP_TIMEOUT_MS), (-YEAR_MS, BACKWARD_STEP_TIMEOUT_MS), (120_000, 120_000)]
        {
            let machine = Arc::<Machine>::default();
            machine.process().now();
            machine.set_errors(step_ms, step_ms);
            for (pause_ms, is_trusted) in [(0, false), (wait_ms - 1, false), (1, true)] {
                machine.uptime_ms.fetch_add(pause_ms, SeqCst);
                assert_eq!(machine.errors(&machine.process()) == [step_ms; 2], is_trusted);
            }
        }
    }
}
