//! Recognises erased records among those that the log no longer had when they were erased.
//!
//! An erasure has the stored bytes of only those keys that its search met. It knows any other key that has a schema by
//! the text that was given, so such a key must be decoded to be recognised.

use std::sync::Arc;

use siltlog_metadata::erasures::TopicErasures;
use siltlog_metadata::{Offset, State};
use siltlog_segment::{BatchError, PlacedBatch, Record};

use crate::decode::{Decoder, Part, SchemaCatalog};
use crate::selector::decoder_of;

/// Compares one partition's records with its topic's erasures. Its methods block.
pub struct ErasedRecords {
    erasures: TopicErasures,
    partition: u32,
    decoder: Decoder,
}

impl ErasedRecords {
    /// Keys are decoded with the schemas of `state`.
    pub fn new(state: Arc<State>, erasures: TopicErasures, partition: u32) -> Self {
        Self { erasures, partition, decoder: decoder_of(&SchemaCatalog::of_state(move || state.clone())) }
    }

    /// The offsets of the batch's erased records, in order.
    pub fn offsets_in(&mut self, placed: &PlacedBatch) -> Result<Vec<Offset>, BatchError> {
        let mut offsets = Vec::new();
        if !placed.batch.is_marker() {
            placed.for_each(|offset, record| offsets.extend(self.is_erased(offset, record).then_some(offset)))?;
        }
        Ok(offsets)
    }

    fn is_erased(&mut self, offset: Offset, record: &Record<'_>) -> bool {
        let Some(key) = record.key else { return false };
        let covers = |key: &[u8]| self.erasures.covers(self.partition, offset, key);
        covers(key)
            || self.decoder.readable(Part::Key, record).and_then(Result::ok).is_some_and(|decoded| {
                let json = decoded.json.as_bytes();
                covers(json) || bare_string(json).is_some_and(|text| covers(text.as_bytes()))
            })
    }
}

/// The text of a JSON string, which is how people give such a key.
pub fn bare_string(json: &[u8]) -> Option<String> {
    json.starts_with(b"\"").then(|| serde_json::from_slice(json).ok()).flatten()
}
