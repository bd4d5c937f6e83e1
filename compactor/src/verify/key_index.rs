//! Compares a segment's key index with its records. An index that lacks a key would hide records from look-ups.

use siltlog_metadata::{Block, Extent};
use siltlog_reader::{KeyIndexCheck, ReadError};
use siltlog_records::key_index::key_hash;
use siltlog_segment::PlacedBatch;

use crate::Compactor;

/// Takes one segment's blocks in order, and remembers the first fault of its key index.
pub(crate) struct KeyIndexVerifier<'a> {
    compactor: &'a Compactor,
    /// It is `Ok(None)` if the segment has no index.
    index: Result<Option<KeyIndexCheck>, ReadError>,
}

impl<'a> KeyIndexVerifier<'a> {
    /// Opens the index of the object that `extent` points into.
    pub async fn open(compactor: &'a Compactor, extent: &Extent) -> Self {
        Self { compactor, index: KeyIndexCheck::open(&compactor.reader, extent).await }
    }

    /// Checks that the index has the stored key of each record in `batches`, which come from `block`.
    pub async fn check(&mut self, block: &Block, batches: Vec<PlacedBatch>) {
        let (Ok(Some(index)), false) = (&mut self.index, batches.is_empty()) else { return };
        let filter = match index.filter_of(block).await {
            Ok(filter) => filter,
            Err(error) => return self.index = Err(error),
        };
        let has_every_key = move || {
            let mut has_every_key = true;
            for placed in batches.iter().filter(|placed| !placed.batch.is_marker()) {
                // A batch that cannot be parsed is not the index's fault.
                _ = placed.for_each_key(|_, record| {
                    has_every_key &= record.key.is_none_or(|key| filter.may_hold(key_hash(key)));
                });
            }
            has_every_key
        };
        if !self.compactor.manifest.host().offload(has_every_key).await {
            self.index = Err(ReadError::damaged(block, "its key index lacks a key"));
        }
    }

    pub fn finish(self) -> Result<(), ReadError> {
        self.index.map(drop)
    }
}
