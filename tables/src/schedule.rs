//! Decides when a node takes a turn on each table.
//!
//! The node that made a table's last commit is its owner. Any other stands by, and takes over only once the table has
//! been overdue for a while. This only saves work, so it may rest on timers.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use siltlog_metadata::tables::{Table, TableSettings};
use siltlog_metadata::{State, TableId};
use tokio::time::{Instant, sleep, sleep_until};

use crate::sync::{TableCache, TurnPlan};
use crate::{TableError, TableSyncer};

/// How often the state is looked at for new records, once a table may be synced again.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The pause after a failure is the table's own interval, within these bounds.
const RETRY_PAUSE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// A problem's text can differ each time, so it is replaced no more often than this.
const PROBLEM_INTERVAL: Duration = Duration::from_secs(600);
/// A node that stands by takes a turn after this many idle intervals without a commit, in case the owner has gone.
const STANDBY_IDLE_INTERVALS: u32 = 6;

impl TableSyncer {
    /// Keeps every table of the store up to date. Drop the future to stop it.
    pub async fn run_forever(&self) {
        let (mut states, mut kept, mut running) = (self.manifest.subscribe(), BTreeSet::new(), FuturesUnordered::new());
        loop {
            let ids = Vec::from_iter(states.borrow_and_update().all_tables().map(|table| table.definition.id));
            for id in ids.into_iter().filter(|id| kept.insert(*id)) {
                running.push(async move {
                    self.keep(id).await;
                    id
                });
            }
            let changed = async {
                sleep(POLL_INTERVAL).await;
                if states.changed().await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                Some(id) = running.next() => drop(kept.remove(&id)),
                () = changed => {}
            }
        }
    }

    /// Takes turns on one table, until it is no longer in the state.
    async fn keep(&self, id: TableId) {
        let (mut cache, mut plan) = (TableCache::default(), TurnPlan { reads_records: true, defers_to_nodes: false });
        let (mut last_read, mut has_failed, mut reported) = (Instant::now(), false, None::<Instant>);
        while let Some(table) = self.table(id) {
            let (every, started) = (duration(table.definition.settings.every_ms), Instant::now());
            last_read = if plan.reads_records { started } else { last_read };
            let outcome = self.take_turn(id, &mut cache, plan).await;
            let failed_before = std::mem::replace(&mut has_failed, outcome.is_err());
            plan = TurnPlan { reads_records: true, defers_to_nodes: true };
            match outcome {
                Ok(outcome) if outcome.has_other_owner => {
                    cache = TableCache::default();
                    self.stand_by(id).await;
                    plan.defers_to_nodes = false;
                }
                Ok(outcome) if outcome.has_backlog => {}
                Ok(outcome) if outcome.has_upkeep => plan.reads_records = last_read.elapsed() >= every,
                Ok(_) => self.wait_for_work(&table, last_read).await,
                Err(TableError::LostRace) => {
                    has_failed = failed_before;
                    sleep(POLL_INTERVAL).await;
                }
                Err(error) => {
                    let is_new = table.problem.is_none() || reported.is_none_or(|at| at.elapsed() >= PROBLEM_INTERVAL);
                    // One failure is mostly a hiccup of the store, which is not worth an alert.
                    if failed_before && is_new {
                        tracing::warn!("table {:?} cannot go on: {error}", table.definition.name);
                        let problem = self.report_progress(id, &cache, Some(error.to_string())).await;
                        reported = problem.is_ok().then(Instant::now);
                    }
                    let [shortest, longest] = RETRY_PAUSE;
                    sleep(if failed_before { every.clamp(shortest, longest) } else { shortest }).await;
                }
            }
        }
    }

    /// Waits, as the owner, until `table` has records that are due or has been changed, or until its upkeep may be due.
    async fn wait_for_work(&self, table: &Table, last_read: Instant) {
        let settings = &table.definition.settings;
        let (due, idle_until) =
            (last_read + duration(settings.every_ms), Instant::now() + self.idle_interval(settings));
        loop {
            let now = Instant::now();
            sleep_until(if now < due { due.min(now + POLL_INTERVAL) } else { now + POLL_INTERVAL }).await;
            let (state, now) = (self.manifest.snapshot(), Instant::now());
            let Some(current) = state.any_table(table.definition.id) else { return };
            let is_changed = current.is_deleted
                || current.generation != table.generation
                || current.definition.settings != table.definition.settings;
            if is_changed || now >= idle_until || (now >= due && has_work(&state, current)) {
                return;
            }
        }
    }

    /// Waits until the owner of a table seems to have gone.
    async fn stand_by(&self, id: TableId) {
        // The jitter keeps several nodes from taking over at once.
        let patience =
            self.options.sizes.takeover.mul_f64(1.0 + f64::from(self.manifest.host().random() as u8) / 512.0);
        let (mut version, mut committed, mut waiting_since) = (0, Instant::now(), None);
        loop {
            sleep(POLL_INTERVAL).await;
            let (state, now) = (self.manifest.snapshot(), Instant::now());
            let Some(table) = state.any_table(id) else { return };
            if std::mem::replace(&mut version, table.progress.version) != version {
                (committed, waiting_since) = (now, None);
            }
            waiting_since = has_work(&state, table).then(|| waiting_since.unwrap_or(now));
            let settings = &table.definition.settings;
            let due = waiting_since.map(|since| since.max(committed + duration(settings.every_ms)));
            let idle_until = committed + patience + STANDBY_IDLE_INTERVALS * self.idle_interval(settings);
            if now >= idle_until || due.is_some_and(|due| now >= due + patience) {
                return;
            }
        }
    }

    /// How often an idle table is looked at, for snapshots and rows that have expired.
    fn idle_interval(&self, settings: &TableSettings) -> Duration {
        let soonest_ms = settings.snapshot_retention_ms.min(settings.retention_ms.map_or(i64::MAX, |ms| ms / 10));
        self.options.sizes.idle_interval.min(duration(soonest_ms.max(settings.every_ms)))
    }

    fn table(&self, id: TableId) -> Option<Table> {
        self.manifest.snapshot().any_table(id).cloned()
    }
}

/// Whether the state alone shows that a table needs a turn.
fn has_work(state: &State, table: &Table) -> bool {
    let mut partitions = state.any_topic(table.definition.topic).into_iter().flat_map(|topic| topic.partitions());
    table.is_deleted
        || table.problem.is_some()
        || crate::sync::replaced_topic(state, table).is_some()
        || partitions.any(|(index, partition)| partition.stable_offset() > table.next_offset(index))
}

/// A span is cut to a year, so that adding it to an instant cannot overflow.
fn duration(ms: i64) -> Duration {
    Duration::from_millis(ms.clamp(0, 365 * 24 * 60 * 60 * 1000) as u64)
}
