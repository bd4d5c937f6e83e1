//! Applies a filter to records both as they are stored and as their schemas decode them.

use siltlog_segment::Record;

use crate::Filter;
use crate::decode::{Decoder, ReadablePair, SchemaCatalog};

/// Chooses the records that a search or a tail returns.
pub struct RecordSelector {
    filter: Filter,
    catalog: SchemaCatalog,
    decoder: Decoder,
    /// The decoded key and value are returned with each record.
    shows_decoded: bool,
}

/// A node decodes records for many clients at once, so it gives each less room than a command does.
const MAX_VALUES: usize = 100_000;

impl RecordSelector {
    pub fn new(filter: Filter, catalog: SchemaCatalog, shows_decoded: bool) -> Self {
        let mut decoder = Decoder::new(catalog.clone());
        decoder.set_max_values(MAX_VALUES);
        Self { filter, decoder, catalog, shows_decoded }
    }

    /// Whether every record is selected, and nothing is added to it.
    pub(crate) fn is_trivial(&self) -> bool {
        self.matches_all() && !self.shows_decoded
    }

    pub(crate) fn matches_all(&self) -> bool {
        self.filter.matches_all()
    }

    /// Returns `None` if the record is not selected, and otherwise what is to be shown with it.
    pub fn select(&mut self, record: &Record<'_>) -> Option<ReadablePair> {
        if self.filter.matches(record, [None, None]) {
            return Some(self.shown(record));
        }
        let decoded = self.decoder.readable_pair(record);
        let is_match = decoded.json() != [None, None] && self.filter.matches(record, decoded.json());
        is_match.then(|| if self.shows_decoded { decoded } else { ReadablePair::default() })
    }

    /// What is to be shown with a record that has been selected.
    pub(crate) fn shown(&mut self, record: &Record<'_>) -> ReadablePair {
        if self.shows_decoded { self.decoder.readable_pair(record) } else { ReadablePair::default() }
    }
}

impl Clone for RecordSelector {
    fn clone(&self) -> Self {
        Self::new(self.filter.clone(), self.catalog.clone(), self.shows_decoded)
    }
}
