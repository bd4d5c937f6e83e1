//! Copies extents into new segments, leaving behind only what has been trimmed. Sealing, merging and scrubbing differ
//! only in which extents they choose.

use std::collections::BTreeMap;

use siltlog_metadata::{Extent, Topic, TopicId};
use siltlog_reader::{Held, ReadError};
use siltlog_segment::{Placed, Thinned};

use crate::feed::{Feed, leaves};
use crate::output::Purpose;
use crate::shape::Pool;
use crate::swap::Swap;
use crate::{CompactError, Compactor, Progress};

/// A job whose input is already on its way.
pub(crate) struct Rewrite<'a> {
    /// In the order of the output, each with its number of leaves.
    inputs: Vec<(Pool, Held<'a>, usize)>,
    feed: Feed,
}

impl Compactor {
    /// Both halves at once.
    pub(crate) async fn rewrite(&self, inputs: Vec<Held<'_>>, purpose: Purpose) -> Result<bool, CompactError> {
        self.finish_rewrite(self.begin_rewrite(inputs, self.window_bytes()).await, purpose).await
    }

    pub(crate) async fn begin_rewrite<'a>(
        &self,
        inputs: Vec<Held<'a>>,
        window_bytes: usize,
    ) -> Result<Rewrite<'a>, ReadError> {
        let mut topic_bytes = BTreeMap::<TopicId, u64>::new();
        for input in &inputs {
            *topic_bytes.entry(input.topic.id).or_default() += input.extent.totals.stored_bytes;
        }
        let pool = |topic: &Topic| Pool::new(topic, topic_bytes[&topic.id] >= self.options.shape.exclusive_bytes);
        let mut inputs: Vec<_> = inputs.into_iter().map(|input| (pool(input.topic), input, 0)).collect();
        inputs.sort_unstable_by_key(|(pool, input, _)| (*pool, input.topic.id, input.index, input.ordinal));
        let extents = inputs.iter().map(|(_, input, _)| (&input.extent, input.partition.start_offset()));
        let leaves = leaves(&self.reader, extents).await?;
        inputs.iter_mut().zip(&leaves).for_each(|((_, _, count), leaves)| *count = leaves.len());
        Ok(Rewrite { inputs, feed: Feed::new(&self.reader, leaves.into_iter().flatten().collect(), window_bytes) })
    }

    /// Returns whether the job was done. It is not if an input cannot be read: then none of its output is used.
    pub(crate) async fn finish_rewrite(
        &self,
        begun: Result<Rewrite<'_>, ReadError>,
        purpose: Purpose,
    ) -> Result<bool, CompactError> {
        let (outcome, others) = match begun {
            Ok(mut rewrite) => (self.copy(&mut rewrite, purpose).await, rewrite.feed.errors().collect()),
            Err(error) => (Err(error.into()), Vec::new()),
        };
        let Err(CompactError::Read(error)) = outcome else { return outcome.map(|()| true) };
        for error in others.into_iter().chain([error]) {
            self.blame(error)?;
        }
        // The next plan leaves out what has turned out to be damaged.
        self.notes.lock().needs_round = true;
        Ok(false)
    }

    async fn copy(&self, rewrite: &mut Rewrite<'_>, purpose: Purpose) -> Result<(), CompactError> {
        let mut swap = Swap::new(self);
        for inputs in rewrite.inputs.chunk_by(|a, b| a.0 == b.0) {
            let mut output = swap.output(inputs[0].0, purpose);
            let mut next_ordinal = 0;
            for (_, input, leaf_count) in inputs {
                output.begin((input.topic.id, input.index), &input.extent, input.ordinal == next_ordinal).await?;
                next_ordinal = input.ordinal + 1;
                let start_offset = input.partition.start_offset();
                for _ in 0..*leaf_count {
                    let (leaf, mut batches) = rewrite.feed.next().await?.expect("the leaves were counted");
                    if leaf.offsets.start < start_offset {
                        batches = self.cut_before(start_offset, &leaf, batches).await?;
                    }
                    for placed in &batches {
                        output.push(placed, &leaf, start_offset).await?;
                    }
                    self.tell(Progress::Advanced { bytes: leaf.totals.batch_bytes });
                }
            }
            swap.add_output(output).await?;
        }
        swap.commit().await.map(drop)
    }

    async fn cut_before(&self, offset: i64, leaf: &Extent, mut batches: Vec<Placed>) -> Result<Vec<Placed>, ReadError> {
        batches.retain(|placed| placed.records_end_offset() > offset);
        if let Some(first) = batches.first().filter(|first| first.base_offset < offset).cloned() {
            let thinned = self.manifest.host().offload(move || first.thin(None, |at, _| at >= offset)).await;
            if let Thinned::Changed(first) = thinned.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                batches[0] = first;
            }
        }
        Ok(batches)
    }
}
