//! Merges sealed segments in tiers. A segment that may be merged again has its extents in the state, never in a page,
//! so choosing costs no read.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::{Sealed, SegmentId, State};
use siltlog_reader::Held;

use crate::output::Purpose;
use crate::shape::{Pool, SizeTargets};
use crate::{CompactError, Compactor, PassMode, Progress};

type Candidate<'a> = (SegmentId, &'a Sealed);

impl Compactor {
    pub(crate) async fn merge(&self, zeal: PassMode) -> Result<(), CompactError> {
        loop {
            let state = self.manifest.snapshot();
            let shape = &self.options.shape;
            let jobs: Vec<_> = self.open_segments(&state).values().filter_map(|pool| choose(shape, pool)).collect();
            if jobs.is_empty() {
                return Ok(());
            }
            let total_bytes = jobs.iter().flatten().map(|(_, segment)| segment.batch_bytes).sum();
            self.tell(Progress::Began { job: "merging", total_bytes: Some(total_bytes) });
            for (segments, inputs) in jobs.iter().zip(inputs(&state, &jobs)) {
                self.seal_if_pressed(zeal).await?;
                let merges =
                    segments.iter().map(|(_, one)| one.merges + u32::from(one.size_bytes >= shape.crumb_bytes));
                let purpose = Purpose { merges: merges.max().unwrap_or(0), is_final: zeal == PassMode::Thorough };
                if self.rewrite(inputs, purpose).await? {
                    self.summary.lock().merged_segments += segments.len() as u64;
                }
            }
            if self.notes.lock().needs_round {
                return Ok(());
            }
        }
    }

    /// Each pool's, oldest first.
    fn open_segments<'a>(&self, state: &'a State) -> BTreeMap<Pool, Vec<Candidate<'a>>> {
        let (now_ms, mut seen, mut pools) = (self.now_ms(), BTreeSet::new(), BTreeMap::<Pool, Vec<_>>::new());
        for topic in state.all_topics() {
            for extent in topic.partitions().flat_map(|(_, partition)| partition.extents()) {
                if let Some(segment) = extent.sealed()
                    && self.options.shape.is_open(segment, &topic.config, now_ms)
                    && seen.insert(extent.block.segment)
                    && !self.is_damaged(extent)
                {
                    let pool = Pool::new(topic, segment.is_exclusive);
                    pools.entry(pool).or_default().push((extent.block.segment, segment));
                }
            }
        }
        pools.values_mut().for_each(|pool| pool.sort_by_key(|(_, segment)| (segment.born_ms, segment.made_ms)));
        pools
    }
}

/// The extents of each job's segments.
fn inputs<'a>(state: &'a State, jobs: &[Vec<Candidate<'_>>]) -> Vec<Vec<Held<'a>>> {
    let owners = jobs.iter().enumerate().flat_map(|(at, segments)| segments.iter().map(move |(id, _)| (*id, at)));
    let (owners, mut inputs) = (owners.collect::<BTreeMap<_, _>>(), vec![Vec::new(); jobs.len()]);
    for topic in state.all_topics() {
        for (index, partition) in topic.partitions() {
            for (extent, ordinal) in partition.extents().zip(0..) {
                if let Some(at) = owners.get(&extent.block.segment) {
                    inputs[*at].push(Held { topic, index, partition, ordinal, extent: extent.clone() });
                }
            }
        }
    }
    inputs
}

/// The oldest segments if they nearly fill one. Otherwise the most of the newest that would each grow enough.
fn choose<'a>(shape: &SizeTargets, segments: &[Candidate<'a>]) -> Option<Vec<Candidate<'a>>> {
    let (mut size_bytes, mut batch_bytes) = (0, 0);
    let overflows = |(_, segment): &Candidate<'_>| {
        (size_bytes, batch_bytes) = (size_bytes + segment.size_bytes, batch_bytes + segment.batch_bytes);
        !shape.holds(size_bytes, batch_bytes)
    };
    if let Some(count) = segments.iter().position(overflows) {
        return Some(segments.get(..count.max(2))?.to_vec());
    }
    let (mut size_bytes, mut needed_bytes, mut chosen) = (0, 0, None);
    for (from, (_, segment)) in segments.iter().enumerate().rev() {
        size_bytes += segment.size_bytes;
        needed_bytes = needed_bytes.max(segment.size_bytes * shape.growth(segment));
        if segments.len() - from >= shape.merge_count && size_bytes >= needed_bytes {
            chosen = Some(from);
        }
    }
    chosen.map(|from| segments[from..].to_vec())
}
