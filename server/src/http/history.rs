//! The last quarter of an hour of a node's counters, for the console's charts.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_admin::{Tariff, month_of};
use siltlog_manifest::Slot;
use siltlog_reader::CacheCounts;
use siltlog_store::RequestKind;

use crate::Node;

pub(super) struct History(Mutex<Kept>);

struct Kept {
    samples: VecDeque<Sample>,
    /// The first of this month.
    opening: Sample,
}

/// Each is a sum since some time.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub time_ms: i64,
    next_slot: Slot,
    /// Through every writer and command.
    pub produced_bytes: u64,
    pub produced_offsets: u64,
    pub fetched_bytes: u64,
    pub cache: CacheCounts,
    pub request_dollars: f64,
}

const SPACING: Duration = Duration::from_secs(5);
const SAMPLES: usize = 181;

impl History {
    pub fn new(node: &Node) -> Self {
        let first = Sample::take(node, None);
        Self(Mutex::new(Kept { samples: [first].into(), opening: Sample { request_dollars: 0.0, ..first } }))
    }

    pub async fn keep(&self, node: &Node) {
        loop {
            tokio::time::sleep(SPACING).await;
            let last = self.0.lock().samples.back().copied();
            let sample = Sample::take(node, last);
            let mut kept = self.0.lock();
            if kept.samples.len() == SAMPLES {
                kept.samples.pop_front();
            }
            kept.samples.push_back(sample);
            if !month_of(kept.opening.time_ms).contains(&sample.time_ms) {
                kept.opening = sample;
            }
        }
    }

    /// The month's first sample, and the recent ones, oldest first.
    pub fn samples(&self) -> (Sample, Vec<Sample>) {
        let kept = self.0.lock();
        (kept.opening, kept.samples.iter().copied().collect())
    }
}

impl Sample {
    pub fn take(node: &Node, last: Option<Self>) -> Self {
        let state = node.manifest.snapshot();
        let (produced_bytes, produced_offsets) = match last.filter(|last| last.next_slot == state.next_slot()) {
            Some(last) => (last.produced_bytes, last.produced_offsets),
            None => state.all_topics().flat_map(|topic| topic.partitions()).fold((0, 0), |sum, (_, partition)| {
                (sum.0 + partition.produced_bytes(), sum.1 + partition.end_offset() as u64)
            }),
        };
        let count = |kind| node.manifest.store().meter().usage(kind).requests as f64;
        let writes = count(RequestKind::Put) + count(RequestKind::List);
        let reads = count(RequestKind::Get) + count(RequestKind::Head);
        Self {
            time_ms: node.manifest.host().now_ms(),
            next_slot: state.next_slot(),
            produced_bytes,
            produced_offsets,
            fetched_bytes: node.meters.fetched_bytes(),
            cache: node.reader.cache_counts(),
            request_dollars: (writes * Tariff::THOUSAND_WRITES + reads * Tariff::THOUSAND_READS) / 1000.0,
        }
    }
}
