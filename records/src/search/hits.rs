//! Collects the positions of a partition's next matching records, in the order of the search.

use std::collections::VecDeque;
use std::ops::Range;

use siltlog_metadata::Offset;
use siltlog_reader::{Direction, RecordSink};
use siltlog_segment::{Record, RecordSummary};

use crate::RecordSelector;

/// A matching record, without its contents.
#[derive(Clone, Copy)]
pub(super) struct Hit {
    pub offset: Offset,
    pub timestamp_ms: i64,
    /// The record's size after decompression, with what is shown beside it.
    pub size_bytes: usize,
}

/// A sink that keeps up to `limit` hits from one step through a partition.
pub(super) struct Hits {
    selector: RecordSelector,
    direction: Direction,
    limit: usize,
    found: VecDeque<Hit>,
    /// In a backward search, the latest hits so far of the current batch. They are reversed at its end, because a batch
    /// can only be read forward.
    in_batch: VecDeque<Hit>,
    /// Whether earlier hits of that batch were dropped for the limit.
    has_dropped: bool,
}

impl Hits {
    pub fn new(selector: RecordSelector, direction: Direction, limit: usize) -> Self {
        Self { selector, direction, limit, found: VecDeque::new(), in_batch: VecDeque::new(), has_dropped: false }
    }

    /// Returns the hits, and `unread` extended over any hits that were dropped, so that the next step finds those
    /// again.
    pub fn finish(self, unread: Range<Offset>) -> (VecDeque<Hit>, Range<Offset>) {
        let end = self.found.back().filter(|_| self.has_dropped).map_or(unread.end, |last| last.offset);
        (self.found, unread.start..end)
    }

    fn push(&mut self, hit: Hit) {
        if self.direction == Direction::Forward {
            return self.found.push_back(hit);
        }
        if self.found.len() + self.in_batch.len() == self.limit {
            self.in_batch.pop_front();
            self.has_dropped = true;
        }
        self.in_batch.push_back(hit);
    }
}

impl RecordSink for Hits {
    fn take(&mut self, _partition: u32, offset: Offset, record: &Record<'_>) {
        if let Some(shown) = self.selector.select(record) {
            let size_bytes = record.max_encoded_bytes() + shown.size_bytes();
            self.push(Hit { offset, timestamp_ms: record.timestamp_ms, size_bytes });
        }
    }

    fn take_summary(&mut self, offset: Offset, summary: &RecordSummary) -> bool {
        if self.selector.is_trivial() {
            self.push(Hit { offset, timestamp_ms: summary.timestamp_ms, size_bytes: summary.size_bytes });
        }
        self.selector.is_trivial()
    }

    fn is_full(&self) -> bool {
        self.found.len() >= self.limit
    }

    fn end_batch(&mut self) {
        self.found.extend(self.in_batch.drain(..).rev());
    }
}
