//! Notes where a partition's next matching records are, in the order of the search.

use std::collections::VecDeque;
use std::ops::Range;

use siltlog_reader::{Direction, Sink};
use siltlog_segment::{Record, RecordSummary};

use crate::Filter;

#[derive(Clone, Copy)]
pub(super) struct Hit {
    pub offset: i64,
    pub timestamp_ms: i64,
    /// After decompression.
    pub size_bytes: usize,
}

pub(super) struct Hits {
    filter: Filter,
    direction: Direction,
    limit: usize,
    found: VecDeque<Hit>,
    /// Going backward, the last hits so far of the batch in hand, which can only be read forward.
    in_batch: VecDeque<Hit>,
    /// Whether earlier hits of that batch were dropped for the limit.
    has_dropped: bool,
}

impl Hits {
    pub fn new(filter: Filter, direction: Direction, limit: usize) -> Self {
        Self { filter, direction, limit, found: VecDeque::new(), in_batch: VecDeque::new(), has_dropped: false }
    }

    /// Returns the hits, and `unread` together with the offsets of any hits that were dropped.
    pub fn finish(self, unread: Range<i64>) -> (VecDeque<Hit>, Range<i64>) {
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

impl Sink for Hits {
    fn take(&mut self, _partition: u32, offset: i64, record: &Record<'_>) {
        if self.filter.takes(record) {
            self.push(Hit { offset, timestamp_ms: record.timestamp_ms, size_bytes: record.max_encoded_bytes() });
        }
    }

    fn take_summary(&mut self, offset: i64, summary: &RecordSummary) -> bool {
        if self.filter.takes_all() {
            self.push(Hit { offset, timestamp_ms: summary.timestamp_ms, size_bytes: summary.size_bytes });
        }
        self.filter.takes_all()
    }

    fn is_full(&self) -> bool {
        self.found.len() >= self.limit
    }

    fn end_batch(&mut self) {
        self.found.extend(self.in_batch.drain(..).rev());
    }
}
