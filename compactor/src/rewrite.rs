//! Copies extents into new segments, leaving out the records before their partition's start. Sealing, merging,
//! reclaiming and repacking differ only in which extents they choose, and erasing also leaves out erased records.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{Extent, Offset, Sealed, Topic, TopicConfig, TopicId, Totals};
use siltlog_reader::{PartitionExtent, ReadError};
use siltlog_segment::{FilterOutcome, PlacedBatch};

use crate::erase::Eraser;
use crate::prefetch::{LeafReader, leaves};
use crate::segment_writer::SegmentOptions;
use crate::sizing::SegmentAffinity;
use crate::swap::Swap;
use crate::{CompactError, Compactor, PartitionId, Progress};

/// A rewrite whose input is already being read. It holds no snapshot, which would keep a whole backlog in memory.
pub(crate) struct Rewrite {
    /// The extents in the order of the output.
    inputs: Vec<Input>,
    leaf_reader: LeafReader,
    eraser: Eraser,
}

/// An extent to copy, and what the copy needs to know of its topic and partition.
struct Input {
    affinity: SegmentAffinity,
    config: Arc<TopicConfig>,
    partition_id: PartitionId,
    start_offset: Offset,
    ordinal: u64,
    extent: Extent,
    leaf_count: usize,
}

impl Rewrite {
    /// Has the copy leave out the records that `eraser` removes.
    pub fn erasing(self, eraser: Eraser) -> Self {
        Self { eraser, ..self }
    }
}

impl Compactor {
    /// Runs [`Self::begin_rewrite`] and [`Self::finish_rewrite`] in one go.
    pub(crate) async fn rewrite(
        &self,
        inputs: Vec<PartitionExtent<'_>>,
        segment_options: SegmentOptions,
    ) -> Result<bool, CompactError> {
        self.finish_rewrite(self.begin_rewrite(inputs, self.window_bytes()).await, segment_options).await
    }

    /// Sorts the inputs by output segment and partition, and starts to read them.
    pub(crate) async fn begin_rewrite(
        &self,
        inputs: Vec<PartitionExtent<'_>>,
        window_bytes: usize,
    ) -> Result<Rewrite, ReadError> {
        let mut topic_bytes = BTreeMap::<TopicId, u64>::new();
        for input in &inputs {
            *topic_bytes.entry(input.topic.id).or_default() += input.extent.totals.stored_bytes;
        }
        let affinity = |topic: &Topic| {
            SegmentAffinity::new(topic, topic_bytes[&topic.id] >= self.options.size_targets.exclusive_bytes)
        };
        let detach = |PartitionExtent { topic, partition_index, partition, ordinal, extent }| Input {
            affinity: affinity(topic),
            config: topic.config.clone(),
            partition_id: (topic.id, partition_index),
            start_offset: partition.start_offset(),
            ordinal,
            extent,
            leaf_count: 0,
        };
        let mut inputs: Vec<Input> = inputs.into_iter().map(detach).collect();
        inputs.sort_unstable_by_key(|input| (input.affinity, input.partition_id, input.ordinal));
        let leaves = leaves(&self.reader, inputs.iter().map(|input| (&input.extent, input.start_offset))).await?;
        inputs.iter_mut().zip(&leaves).for_each(|(input, leaves)| input.leaf_count = leaves.len());
        Ok(Rewrite {
            inputs,
            leaf_reader: LeafReader::new(&self.reader, leaves.into_iter().flatten().collect(), window_bytes),
            eraser: Eraser::default(),
        })
    }

    /// Copies the inputs and swaps the copies in. Returns false if an input could not be read, and then none of the
    /// output is used.
    pub(crate) async fn finish_rewrite(
        &self,
        begun: Result<Rewrite, ReadError>,
        segment_options: SegmentOptions,
    ) -> Result<bool, CompactError> {
        let (outcome, other_errors) = match begun {
            Ok(mut rewrite) => (self.copy(&mut rewrite, segment_options).await, rewrite.leaf_reader.errors().collect()),
            Err(error) => (Err(error.into()), Vec::new()),
        };
        let Err(CompactError::Read(error)) = outcome else { return outcome.map(|()| true) };
        for error in other_errors.into_iter().chain([error]) {
            self.note_unreadable(error)?;
        }
        // The next plan leaves out what has turned out to be damaged.
        self.hints.lock().needs_another_round = true;
        Ok(false)
    }

    /// Writes one segment for each affinity among the inputs, and commits them in one swap.
    async fn copy(&self, rewrite: &mut Rewrite, segment_options: SegmentOptions) -> Result<(), CompactError> {
        let mut swap = Swap::new(self);
        rewrite.inputs.iter().try_for_each(|input| swap.will_copy(input.partition_id.0))?;
        for inputs in rewrite.inputs.chunk_by(|a, b| a.affinity == b.affinity) {
            let mut output =
                swap.output(inputs[0].affinity, segment_options, self.wants_repacking(inputs, segment_options));
            let mut next_ordinal = 0;
            for input in inputs {
                output.begin(input.partition_id, &input.extent, input.ordinal == next_ordinal).await?;
                next_ordinal = input.ordinal + 1;
                let start_offset = input.start_offset;
                for _ in 0..input.leaf_count {
                    let (mut leaf, mut batches) = rewrite.leaf_reader.next().await?.expect("the leaves were counted");
                    if leaf.offsets.start < start_offset {
                        batches = self.drop_records_before(start_offset, &leaf, batches).await?;
                    }
                    batches =
                        rewrite.eraser.filter(self.manifest.host(), input.partition_id, &mut leaf, batches).await?;
                    output.push(batches, &leaf, start_offset).await?;
                    self.report_progress(Progress::Advanced { bytes: leaf.totals.batch_bytes });
                }
            }
            swap.add_output(output).await?;
        }
        rewrite.eraser.finish(&self.reader, &mut swap).await?;
        let left_out = swap.commit().await?;
        self.summary.lock().erased_records += rewrite.eraser.removed_records(&left_out);
        Ok(())
    }

    /// Whether the segment that is made of `inputs` should be repacked: because some of them are already, or because it
    /// will be finished, so that the repack job would only have to copy it again. Sealing leaves that to the job all
    /// the same, since its speed limits how fast producers can write.
    fn wants_repacking(&self, inputs: &[Input], options: SegmentOptions) -> bool {
        let extents = || inputs.iter().map(|input| &input.extent);
        let Some(born_ms) = extents().filter_map(|extent| Some(extent.sealed()?.born_ms)).min() else { return false };
        let Totals { batch_bytes, repacked_bytes, stored_bytes: size_bytes, .. } = extents().sum();
        let expected = Sealed { size_bytes, batch_bytes, born_ms, merges: options.merges, ..Sealed::default() };
        repacked_bytes > 0 || !self.options.size_targets.is_mergeable(&expected, &inputs[0].config, self.now_ms())
    }

    /// Removes the records before `offset` from a leaf's batches.
    async fn drop_records_before(
        &self,
        offset: Offset,
        leaf: &Extent,
        mut batches: Vec<PlacedBatch>,
    ) -> Result<Vec<PlacedBatch>, ReadError> {
        batches.retain(|placed| placed.records_end_offset() > offset);
        if let Some(first) = batches.first().filter(|first| first.base_offset < offset).cloned() {
            let thinned = self.manifest.host().offload(move || first.filter_records(None, |at, _| at >= offset)).await;
            if let FilterOutcome::Changed(first) = thinned.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                batches[0] = first;
            }
        }
        Ok(batches)
    }
}
