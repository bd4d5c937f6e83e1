//! Writes batches that have their offsets already, as a mirror's do, straight into sealed segments.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use siltlog_metadata::{Abort, Epoch, Extent, Marker, Topic, TopicId};
use siltlog_segment::PlacedBatch;
use siltlog_store::StoreError;

use crate::Compactor;
use crate::segment_writer::{SegmentOptions, SegmentWriter};
use crate::sizing::SegmentAffinity;

/// A batch from outside, with what the index must know about it.
#[derive(Debug, Clone)]
pub struct ImportedBatch {
    pub placed: PlacedBatch,
    pub min_timestamp_ms: i64,
    /// What the batch aborts, if it is a marker.
    pub abort: Option<Abort>,
}

/// Batches of one partition, in order.
pub struct ImportedRun<'a> {
    pub topic: &'a Topic,
    pub partition: u32,
    pub batches: &'a [ImportedBatch],
}

/// Segments that have been uploaded, and that nothing refers to yet.
#[derive(Default)]
pub struct ImportedSegments {
    pub keys: Vec<String>,
    /// The extents of each partition that had any batch.
    pub extents: BTreeMap<(TopicId, u32), Vec<Extent>>,
}

/// Each segment that is being written holds a few blocks and a part of its upload.
const PARALLEL_SEGMENTS: usize = 4;

impl Compactor {
    /// Uploads the runs, of which there may be one for each partition. Topics share segments as they do when they are
    /// sealed. Nothing is committed.
    pub async fn import(&self, epoch: Epoch, runs: &[ImportedRun<'_>]) -> Result<ImportedSegments, StoreError> {
        let mut topic_bytes = BTreeMap::<TopicId, u64>::new();
        for run in runs {
            let sizes = run.batches.iter().map(|batch| batch.placed.batch.bytes().len() as u64);
            *topic_bytes.entry(run.topic.id).or_default() += sizes.sum::<u64>();
        }
        // The space that a directory keeps in reserve is for the jobs that free space.
        self.manifest.store().check_room(topic_bytes.values().sum())?;
        let mut by_affinity = BTreeMap::<SegmentAffinity, Vec<&ImportedRun<'_>>>::new();
        for run in runs.iter().filter(|run| !run.batches.is_empty()) {
            let is_exclusive = topic_bytes[&run.topic.id] >= self.options.size_targets.exclusive_bytes;
            by_affinity.entry(SegmentAffinity::new(run.topic, is_exclusive)).or_default().push(run);
        }
        let (by_affinity, mut imported) = (Vec::from_iter(by_affinity), ImportedSegments::default());
        for segments in by_affinity.chunks(PARALLEL_SEGMENTS) {
            let mut writes = Vec::new();
            for (affinity, runs) in segments {
                writes.push(self.import_segment(epoch, *affinity, runs));
            }
            for segment in try_join_all(writes).await? {
                imported.keys.extend(segment.keys);
                imported.extents.extend(segment.extents);
            }
        }
        Ok(imported)
    }

    async fn import_segment(
        &self,
        epoch: Epoch,
        affinity: SegmentAffinity,
        runs: &[&ImportedRun<'_>],
    ) -> Result<ImportedSegments, StoreError> {
        let mut output =
            SegmentWriter::new(self, epoch, affinity, SegmentOptions { merges: 0, is_final: false }, false);
        // Compressing would take most of a mirror's CPU, and merging or repacking does it again anyway.
        output.compresses = !affinity.repacks;
        // The writer takes offsets, times and aborts from the extent that a batch was read from, so one stands in.
        let (block, now_ms) = (Marker::default().block(), self.now_ms());
        for run in runs {
            for (index, ImportedBatch { placed, min_timestamp_ms, abort }) in run.batches.iter().enumerate() {
                let stand_in = Extent::marker(placed.base_offset, block.clone(), now_ms, *abort);
                let stand_in = Extent { min_timestamp_ms: *min_timestamp_ms, ..stand_in };
                if index == 0 {
                    output.begin((run.topic.id, run.partition), &stand_in, false).await?;
                }
                output.push(vec![placed.clone()], &stand_in, placed.base_offset).await?;
            }
        }
        let (key, edits) = output.finish().await?;
        let extents = edits.into_iter().map(|edit| (edit.partition_id, edit.new)).collect();
        Ok(ImportedSegments { keys: Vec::from_iter(key), extents })
    }
}
