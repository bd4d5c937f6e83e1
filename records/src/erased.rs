//! Recognises erased records among those that the log no longer had when they were erased.
//!
//! An erasure has the stored bytes of only those keys that its search met. It knows any other key that has a schema by
//! the text that was given, so such a key must be decoded to be recognised.

use std::sync::Arc;

use siltlog_metadata::erasures::TopicErasures;
use siltlog_metadata::{Offset, State};
use siltlog_segment::{BatchError, PlacedBatch, Record};

use crate::decode::{Decoder, Part, SchemaCatalog, may_be_long};
use crate::selector::decoder_of;

/// Compares one partition's records with its topic's erasures. Its methods block.
pub struct ErasedRecords {
    erasures: TopicErasures,
    partition: u32,
    decoders: Vec<Decoder>,
    has_met_undecoded: bool,
}

impl ErasedRecords {
    /// Keys are decoded with the schemas of the first of `states` that has theirs.
    pub fn new(states: &[Arc<State>], erasures: TopicErasures, partition: u32) -> Self {
        let decoder = |state: Arc<State>| decoder_of(&SchemaCatalog::of_state(move || state.clone()));
        Self { erasures, partition, decoders: states.iter().cloned().map(decoder).collect(), has_met_undecoded: false }
    }

    /// Whether some key so far has named a schema and could not be decoded, so that it may be an erased one.
    pub fn has_met_undecoded(&self) -> bool {
        self.has_met_undecoded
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
        if covers(key) {
            return true;
        }
        for decoder in &mut self.decoders {
            match decoder.readable(Part::Key, record) {
                None => return false,
                Some(Err(_)) => {}
                Some(Ok(decoded)) => {
                    let json = decoded.json.as_bytes();
                    return covers(json) || bare_string(json).is_some_and(|text| covers(text.as_bytes()));
                }
            }
        }
        self.has_met_undecoded |= !may_be_long(key);
        false
    }
}

/// The text of a JSON string, which is how people give such a key.
pub fn bare_string(json: &[u8]) -> Option<String> {
    json.starts_with(b"\"").then(|| serde_json::from_slice(json).ok()).flatten()
}
