//! Decides when a node takes a turn on each table. `owner.rs` says which node that is.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use siltlog_metadata::tables::{Table, TableSettings};
use siltlog_metadata::{State, TableId};
use tokio::time::{Instant, sleep, sleep_until};

use crate::owner::OwnerWatch;
use crate::sync::{TableCache, TurnPlan, has_pending_erasure};
use crate::{TableError, TableSyncer};

/// How often the state is looked at for new records, once a table may be synced again.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The pause after a failure is the table's own interval, within these bounds.
const RETRY_PAUSE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// A problem's text can differ each time, so it is replaced no more often than this.
const PROBLEM_INTERVAL: Duration = Duration::from_secs(600);

impl TableSyncer {
    /// Keeps every table of the store up to date. Drop the future to stop it.
    pub async fn run_forever(&self) {
        tokio::join!(biased; self.keep_all(), self.balance_forever());
    }

    async fn keep_all(&self) {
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
        let (mut cache, mut plan, mut watch) = (TableCache::default(), TurnPlan { reads_records: true }, None);
        let (mut last_read, mut has_failed, mut reported) = (Instant::now(), false, None::<Instant>);
        while let Some(table) = self.table(id) {
            let watch = watch.get_or_insert_with(|| OwnerWatch::new(&table, self.manifest.host().now_ms()));
            if self.has_other_owner(&table) {
                if watch.is_alive || cache.summary.commits > 0 {
                    cache = TableCache::default();
                }
                // The index would keep the hashes of keys that are erased while this node stands by.
                cache.upsert.clear();
                self.stand_by(&table, watch).await;
                plan.reads_records = true;
            }
            let Some(table) = self.table(id) else { return };
            let (every, started) = (duration(table.definition.settings.every_ms), Instant::now());
            last_read = if plan.reads_records { started } else { last_read };
            let commits_before = cache.summary.commits;
            let outcome = self.take_turn(id, &mut cache, plan).await;
            // Only progress makes an owner, or nodes would pass a table that cannot go on back and forth for ever. An
            // owner whose problem another node has cleared is replaced too, or it would report the problem again and
            // again.
            let has_cleared_problem =
                table.problem.is_some() && self.table(id).is_some_and(|now| now.problem.is_none());
            if (cache.summary.commits > commits_before || (outcome.is_ok() && has_cleared_problem))
                && table.owner != Some(self.id)
            {
                self.take_over(&table).await;
            }
            let failed_before = std::mem::replace(&mut has_failed, outcome.is_err());
            plan.reads_records = true;
            match outcome {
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

    /// Waits until `table` has an erasure or records that are due, has been changed or has another owner, or until
    /// upkeep may be due.
    async fn wait_for_work(&self, table: &Table, last_read: Instant) {
        let settings = &table.definition.settings;
        let (due, idle_until) =
            (last_read + duration(settings.every_ms), Instant::now() + self.idle_interval(settings));
        loop {
            let now = Instant::now();
            sleep_until(if now < due { due.min(now + POLL_INTERVAL) } else { now + POLL_INTERVAL }).await;
            let (state, now) = (self.manifest.snapshot(), Instant::now());
            let Some(current) = state.any_table(table.definition.id) else { return };
            let has_work = now >= due && (has_new_records(&state, current) || needs_attention(&state, current))
                || has_pending_erasure(&state, current);
            if has_work || now >= idle_until || is_changed(table, current) || self.has_other_owner(current) {
                return;
            }
        }
    }

    /// How often an idle table is looked at, for snapshots and rows that have expired.
    pub(crate) fn idle_interval(&self, settings: &TableSettings) -> Duration {
        let soonest_ms = settings.snapshot_retention_ms.min(settings.retention_ms.map_or(i64::MAX, |ms| ms / 10));
        self.options.sizes.idle_interval.min(duration(soonest_ms.max(settings.every_ms)))
    }

    fn table(&self, id: TableId) -> Option<Table> {
        self.manifest.snapshot().any_table(id).cloned()
    }
}

pub(crate) fn has_new_records(state: &State, table: &Table) -> bool {
    let mut partitions = state.any_topic(table.definition.topic).into_iter().flat_map(|topic| topic.partitions());
    partitions.any(|(index, partition)| partition.stable_offset() > table.next_offset(index))
}

/// Whether the state alone shows that a table needs a turn, even if it has no new records.
pub(crate) fn needs_attention(state: &State, table: &Table) -> bool {
    table.is_deleted
        || table.problem.is_some()
        || has_pending_erasure(state, table)
        || crate::sync::replaced_topic(state, table).is_some()
}

/// Whether an operator has deleted, rebuilt or altered the table.
pub(crate) fn is_changed(before: &Table, current: &Table) -> bool {
    current.is_deleted
        || current.generation != before.generation
        || current.definition.settings != before.definition.settings
}

/// A span is cut to a year, so that adding it to an instant cannot overflow.
pub(crate) fn duration(ms: i64) -> Duration {
    Duration::from_millis(ms.clamp(0, 365 * 24 * 60 * 60 * 1000) as u64)
}
