//! Applies a filter to records both as they are stored and as their schemas decode them.

use siltlog_reader::KeyLookup;
use siltlog_segment::Record;

use crate::Filter;
use crate::decode::{Decoder, Part, ReadablePair, SchemaCatalog};
use crate::key_index::lookup_of;

/// Chooses the records that a search, a tail or `consume --key` returns.
pub struct RecordSelector {
    filter: Filter,
    key_lookup: Option<KeyLookup>,
    catalog: SchemaCatalog,
    decoder: Decoder,
    /// The decoded key and value are returned with each record.
    shows_decoded: bool,
}

/// A node decodes records for many clients at once, so it gives each less room than a command does.
const MAX_VALUES: usize = 100_000;

impl RecordSelector {
    pub fn new(filter: Filter, catalog: SchemaCatalog, shows_decoded: bool) -> Self {
        Self { key_lookup: lookup_of(&filter, &catalog), filter, decoder: decoder_of(&catalog), catalog, shows_decoded }
    }

    /// The look-up that finds the blocks in which a selected record can be, if the filter has a key.
    pub fn key_lookup(&self) -> Option<&KeyLookup> {
        self.key_lookup.as_ref()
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
        let mut decoded = ReadablePair { key: self.decoder.readable(Part::Key, record), value: None };
        if !self.filter.matches_key(record, decoded.json()[0]) {
            return None;
        }
        decoded.value = self.decoder.readable(Part::Value, record);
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
        let (filter, key_lookup, catalog) = (self.filter.clone(), self.key_lookup.clone(), self.catalog.clone());
        Self { filter, key_lookup, decoder: decoder_of(&catalog), catalog, shows_decoded: self.shows_decoded }
    }
}

/// The decoder with which records are selected, and with which their keys are indexed.
pub(crate) fn decoder_of(catalog: &SchemaCatalog) -> Decoder {
    let mut decoder = Decoder::new(catalog.clone());
    decoder.set_max_values(MAX_VALUES);
    decoder
}
