//! Tries repacking on a few blocks of a segment, so that records which gain nothing are not copied in vain.

use std::collections::VecDeque;

use siltlog_metadata::schemas::Schemas;
use siltlog_reader::{PartitionExtent, ReadError};
use siltlog_segment::{BLOCK_BYTES, PlacedBatch};

use crate::Compactor;
use crate::block_encoder::{InputDecompressor, OpenBlock};
use crate::prefetch::leaves;

const SAMPLES: usize = 8;

impl Compactor {
    /// Whether a rewrite of these extents would not shrink them. With `wants_key_index`, it is false if they have keys.
    /// It is also false if they cannot be read, since the rewrite then reports why.
    pub(super) async fn gains_nothing(&self, inputs: &[PartitionExtent<'_>], wants_key_index: bool) -> bool {
        self.has_gain_in_samples(inputs, wants_key_index).await == Ok(false)
    }

    async fn has_gain_in_samples(
        &self,
        inputs: &[PartitionExtent<'_>],
        wants_key_index: bool,
    ) -> Result<bool, ReadError> {
        let extents = inputs.iter().map(|input| (&input.extent, input.partition.start_offset()));
        let leaves = leaves(&self.reader, extents).await?.concat();
        // The samples are spread evenly over the bytes, since a large leaf says more than a small one.
        let step_bytes = leaves.iter().map(|leaf| leaf.totals.stored_bytes).sum::<u64>() / SAMPLES as u64;
        let mut passed_bytes = step_bytes;
        for leaf in &leaves {
            if passed_bytes >= step_bytes {
                let (batches, state) = (self.reader.batches(leaf).await?, self.manifest.snapshot());
                if self.manifest.host().offload(move || has_gain(wants_key_index, batches, state.schemas())).await {
                    return Ok(true);
                }
                passed_bytes = 0;
            }
            passed_bytes += leaf.totals.stored_bytes;
        }
        Ok(false)
    }
}

/// Whether the first block's worth of these batches would be repacked, or has a key for an index that is wanted.
fn has_gain(wants_key_index: bool, batches: Vec<PlacedBatch>, schemas: &Schemas) -> bool {
    let mut block = OpenBlock::default();
    for input in InputDecompressor::default().next(&mut VecDeque::from(batches)) {
        let mut has_key = false;
        let read = input.placed.for_each_key(|_, record| has_key |= record.key.is_some());
        if read.is_err() || (wants_key_index && has_key && !input.placed.batch.is_marker()) {
            return true;
        }
        if block.accepts(&input, BLOCK_BYTES) {
            block.push(&input, None, BLOCK_BYTES);
        }
    }
    block.encode(schemas).is_repacked
}
