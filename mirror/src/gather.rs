//! Fetches from the source until there is enough for a segment, or the source has no more.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::Mirror;
use crate::cursor::Cursor;
use crate::source::{Fetched, SourceRecords};

/// How many fetches are in flight at once. Each lane has its own partitions, and checks their batches on one thread.
const LANES: usize = 4;
const MAX_FETCH_BYTES: usize = 16 << 20;
/// A partition's share of a fetch is at least this, so that most batches fit and a segment has long runs.
const MIN_PARTITION_BYTES: usize = 1 << 20;
/// A larger round would overfill a segment.
const MAX_ROUND_BYTES: usize = 192 << 20;
/// A round ends after this long even if it is not full, so that a slow source's records are not held back.
const MAX_ROUND_TIME: Duration = Duration::from_secs(5);

/// What the lanes of one round share.
struct Round {
    gathered_bytes: AtomicUsize,
    limit_bytes: usize,
    fetch_bytes: usize,
    deadline: Instant,
}

impl Round {
    fn is_over(&self) -> bool {
        self.gathered_bytes.load(Relaxed) >= self.limit_bytes || Instant::now() >= self.deadline
    }
}

impl Mirror {
    /// Adds to the cursors' runs. Also returns whether it was cut short while the source had more.
    pub(crate) async fn gather(&self, cursors: Vec<Cursor>) -> (Vec<Cursor>, bool) {
        // One round is written while the next is gathered, and the last fetches may add half as much again to each.
        // The rest of the budget is for uploads.
        let limit_bytes = (self.options.memory_bytes / 4).min(MAX_ROUND_BYTES);
        let round = Round {
            gathered_bytes: AtomicUsize::new(0),
            limit_bytes,
            fetch_bytes: (limit_bytes / LANES / 2).clamp(1, MAX_FETCH_BYTES),
            deadline: Instant::now() + MAX_ROUND_TIME.max(self.options.flush_interval),
        };
        let mut cursors = cursors;
        cursors.sort_by_key(|cursor| (!cursor.is_behind(), cursor.served_at));
        // A mirror that has caught up needs only one request to each broker.
        let lane_count = cursors.iter().filter(|cursor| cursor.is_behind()).count().clamp(1, LANES);
        let mut lanes = Vec::from_iter((0..lane_count).map(|_| Vec::new()));
        for (index, cursor) in cursors.into_iter().enumerate() {
            lanes[index % lane_count].push(cursor);
        }
        let mut running = Vec::new();
        for lane in lanes {
            running.push(self.run_lane(lane, &round));
        }
        let cursors = Vec::from_iter(join_all(running).await.into_iter().flatten());
        let has_more = round.is_over() && cursors.iter().any(|cursor| cursor.is_behind() && cursor.retry_at.is_none());
        (cursors, has_more)
    }

    async fn run_lane(&self, mut active: Vec<Cursor>, round: &Round) -> Vec<Cursor> {
        self.locate(&mut active, false).await;
        let mut finished = Vec::from_iter(active.extract_if(.., |cursor| cursor.needs_offsets()));
        while !active.is_empty() {
            active = self.fetch_once(active, round).await;
            let is_over = round.is_over();
            finished.extend(active.extract_if(.., |cursor| {
                is_over
                    || cursor.retry_at.is_some()
                    || !cursor.is_behind()
                    || (!self.options.follows && cursor.is_done())
            }));
            active.sort_by_key(|cursor| cursor.served_at);
        }
        finished
    }

    /// Asks for the offsets of those cursors that need them, or of all if their fetches were out of range.
    async fn locate(&self, cursors: &mut [Cursor], is_out_of_range: bool) {
        let asking = Vec::from_iter(cursors.iter_mut().filter(|cursor| is_out_of_range || cursor.needs_offsets()));
        let partitions = Vec::from_iter(asking.iter().map(|cursor| cursor.source.clone()));
        if partitions.is_empty() {
            return;
        }
        let answers = self.source.offsets(&partitions).await;
        for (cursor, answer) in asking.into_iter().zip(answers) {
            match answer {
                Ok(offsets) => cursor.locate(offsets, is_out_of_range, &self.options),
                Err(error) => cursor.fail(error, &self.options),
            }
        }
    }

    /// Makes one fetch. Each cursor has then moved, caught up or been told to wait, or else another has moved.
    async fn fetch_once(&self, cursors: Vec<Cursor>, round: &Round) -> Vec<Cursor> {
        let behind = cursors.iter().filter(|cursor| cursor.is_behind()).count().max(1);
        let share_bytes = (round.fetch_bytes / behind).max(MIN_PARTITION_BYTES).min(round.fetch_bytes);
        let fetch = |cursor: &Cursor| cursor.fetch(share_bytes).expect("only cursors that are located are fetched");
        let fetches = Vec::from_iter(cursors.iter().map(fetch));
        let answers = self.source.fetch(&fetches, round.fetch_bytes).await;
        assert_eq!(answers.len(), cursors.len(), "a source answers for each partition");
        let (mut answered, mut out_of_range, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (mut cursor, answer) in cursors.into_iter().zip(answers) {
            cursor.retry_at = None;
            match answer {
                Ok(Fetched::Records(records)) => answered.push((cursor, records)),
                Ok(Fetched::OutOfRange) => out_of_range.push(cursor),
                Ok(Fetched::Diverged { end_offset }) => others.push_mut(cursor).diverge(end_offset, &self.options),
                Err(error) => others.push_mut(cursor).fail(error, &self.options),
            }
        }
        others.extend(self.absorb(answered, round).await);
        self.locate(&mut out_of_range, true).await;
        for cursor in out_of_range.iter_mut().filter(|cursor| cursor.retry_at.is_none()) {
            cursor.retry("the partition's start has moved".into(), &self.options);
        }
        others.extend(out_of_range);
        others
    }

    /// Checks the batches and adds them to the runs, on another thread if there are any.
    async fn absorb(&self, answered: Vec<(Cursor, SourceRecords)>, round: &Round) -> Vec<Cursor> {
        let (options, now_ms, now) = (self.options.clone(), self.manifest.host().now_ms(), Instant::now());
        let is_idle = answered.iter().all(|(_, records)| records.batches.is_empty());
        let absorb = move || {
            let (mut cursors, mut size_bytes) = (Vec::new(), 0);
            for (mut cursor, records) in answered {
                if let Some(added_bytes) = cursor.absorb(records, now_ms, &options) {
                    (size_bytes, cursor.served_at) = (size_bytes + added_bytes, Some(now));
                }
                cursors.push(cursor);
            }
            (cursors, size_bytes)
        };
        let (mut cursors, size_bytes) = if is_idle { absorb() } else { self.manifest.host().offload(absorb).await };
        round.gathered_bytes.fetch_add(size_bytes, Relaxed);
        // A partition that is only waiting for its turn at a source that works is not failing.
        cursors.iter_mut().filter(|_| size_bytes > 0).for_each(|cursor| cursor.failure = None);
        // An empty answer proves no gap, since a broker that throttles its client gives one too.
        for cursor in cursors.iter_mut().filter(|it| size_bytes == 0 && it.is_behind() && it.retry_at.is_none()) {
            cursor.retry("the source has more records, and gives none".into(), &self.options);
        }
        cursors
    }
}
