//! Decides which node keeps each table.
//!
//! The state names a table's owner. Any other node stands by, and becomes the owner in one of two ways: it commits to a
//! table that has been overdue for a while, or it takes a table from a node that has more than its share. This only
//! saves work, so it may rest on timers.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::tables::{AssignTable, Table};
use siltlog_metadata::{Request, State, TableId};
use tokio::time::{Instant, sleep};

use crate::TableSyncer;
use crate::schedule::{POLL_INTERVAL, duration, has_new_records, is_changed, needs_attention};

/// What a node has seen of a table's owner.
pub(crate) struct OwnerWatch {
    /// The table's owner and version when this node last looked.
    seen: (Option<u64>, u64),
    /// Whether either has changed since this node started. Until then, the owner may be this node's own earlier run.
    pub is_alive: bool,
    /// When the owner may be expected to commit new records.
    next_sync: Instant,
    /// When this node looks at the table although the state shows no work, in case the owner has gone.
    next_idle_turn: Instant,
}

/// A node that stands by takes a turn after this many idle intervals without a commit, in case the owner has gone.
const STANDBY_IDLE_INTERVALS: u32 = 6;
/// An owner that has given no sign of life gets only this fraction of the usual time before a takeover.
const UNSEEN_OWNER_DIVISOR: u32 = 10;

impl OwnerWatch {
    pub fn new(table: &Table, now_ms: i64) -> Self {
        let (now, every) = (Instant::now(), duration(table.definition.settings.every_ms));
        let next_sync = now + every.saturating_sub(duration(now_ms.saturating_sub(table.progress.committed_ms)));
        Self { seen: (table.owner, table.progress.version), is_alive: false, next_sync, next_idle_turn: now }
    }
}

impl TableSyncer {
    pub(crate) fn has_other_owner(&self, table: &Table) -> bool {
        table.owner.is_some_and(|owner| owner != self.id)
    }

    /// Becomes the owner, unless the table has had another since `table` was read.
    pub(crate) async fn take_over(&self, table: &Table) {
        let assign = AssignTable { table: table.definition.id, owner: self.id, previous_owner: table.owner };
        if let Err(error) = self.submit(Request::AssignTable(assign)).await {
            tracing::debug!("cannot become the owner of table {:?}: {error}", table.definition.name);
        }
    }

    /// Waits until the owner of `before` seems to have gone, or this node has become the owner.
    pub(crate) async fn stand_by(&self, before: &Table, watch: &mut OwnerWatch) {
        // The jitter keeps several nodes from taking over at once.
        let takeover =
            self.options.sizes.takeover.mul_f64(1.0 + f64::from(self.manifest.host().random() as u8) / 512.0);
        let (mut before, mut due_since) = (before.clone(), None);
        loop {
            let (state, now) = (self.manifest.snapshot(), Instant::now());
            let Some(table) = state.any_table(before.definition.id).filter(|table| self.has_other_owner(table)) else {
                return;
            };
            let (settings, seen) = (&table.definition.settings, (table.owner, table.progress.version));
            let has_moved = std::mem::replace(&mut watch.seen, seen) != seen;
            watch.is_alive |= has_moved;
            let (patience, idle_interval) = match watch.is_alive {
                true => (takeover, takeover + STANDBY_IDLE_INTERVALS * self.idle_interval(settings)),
                false => (takeover / UNSEEN_OWNER_DIVISOR, self.idle_interval(settings)),
            };
            if has_moved {
                (watch.next_sync, watch.next_idle_turn) = (now + duration(settings.every_ms), now + idle_interval);
                before = table.clone();
            }
            let has_records = has_new_records(&state, table);
            let is_due = (has_records && now >= watch.next_sync)
                // A backfill that a restart has interrupted goes on at once.
                || (!watch.is_alive && is_overdue(&state, table, self.manifest.host().now_ms()))
                || needs_attention(&state, table)
                || is_changed(&before, table);
            due_since = (is_due && !has_moved).then(|| due_since.unwrap_or(now));
            let is_idle_turn = !is_due && !has_records && now >= watch.next_idle_turn;
            if is_idle_turn || due_since.is_some_and(|since| now >= since + patience) {
                watch.next_idle_turn = now + idle_interval;
                return;
            }
            drop(state);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Takes tables, one at a time, from the nodes that have at least two more than this one.
    pub(crate) async fn balance_forever(&self) {
        // A node takes each table only once, or one that cannot keep a table would take it back again and again.
        let mut taken = BTreeSet::new();
        loop {
            sleep(POLL_INTERVAL).await;
            let table = self.table_to_take(&self.manifest.snapshot(), &taken).cloned();
            if let Some(table) = table {
                taken.insert(table.definition.id);
                self.take_over(&table).await;
            }
        }
    }

    /// Only a table with new records is taken, so that an idle node writes nothing.
    fn table_to_take<'a>(&self, state: &'a State, taken: &BTreeSet<TableId>) -> Option<&'a Table> {
        let mut counts = BTreeMap::<Option<u64>, usize>::from([(Some(self.id), 0)]);
        state.all_tables().for_each(|table| *counts.entry(table.owner).or_default() += 1);
        let surplus = state.all_tables().filter(|table| {
            self.has_other_owner(table)
                && counts[&table.owner] >= counts[&Some(self.id)] + 2
                && !taken.contains(&table.definition.id)
        });
        let busy = surplus.filter(|table| has_new_records(state, table) && !needs_attention(state, table));
        busy.max_by_key(|table| counts[&table.owner])
    }
}

/// Whether some record has waited for longer than the time between the table's commits.
fn is_overdue(state: &State, table: &Table, now_ms: i64) -> bool {
    let mut partitions = state.any_topic(table.definition.topic).into_iter().flat_map(|topic| topic.partitions());
    partitions.any(|(index, partition)| {
        let first_unread = partition.extents_in(table.next_offset(index)..partition.stable_offset()).next();
        partition.stable_offset() > table.next_offset(index)
            && first_unread
                .is_some_and(|extent| now_ms.saturating_sub(extent.written_ms) > table.definition.settings.every_ms)
    })
}
