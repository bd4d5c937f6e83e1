//! Matches records against many keys at once, each of them as a [`Filter`](crate::Filter) with that key would.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use siltlog_reader::KeyLookup;
use siltlog_segment::Record;

use crate::decode::{Decoder, Part, SchemaCatalog};
use crate::filter::json_spellings;
use crate::key_index::lookup_of_keys;
use crate::selector::decoder_of;

/// Some keys, each known by its index in the list that they came in.
pub struct KeySet {
    /// The indexes of the keys that match each stored key, and each JSON form of a decoded key.
    stored: HashMap<Vec<u8>, Vec<usize>>,
    json: HashMap<String, Vec<usize>>,
    catalog: SchemaCatalog,
}

/// Matches one thread's records against a [`KeySet`].
pub struct KeyMatcher<'a> {
    keys: &'a KeySet,
    decoder: Decoder,
}

impl KeySet {
    pub fn new(keys: &[Vec<u8>], catalog: SchemaCatalog) -> Self {
        let mut set = Self { stored: HashMap::new(), json: HashMap::new(), catalog };
        for (index, key) in keys.iter().enumerate() {
            set.stored.entry(key.clone()).or_default().push(index);
            for spelling in str::from_utf8(key).map_or(Vec::new(), json_spellings) {
                // A copy knows a row's decoded key only in this spelling. For other text, such as "New York", that
                // would be another key.
                if spelling.starts_with(['{', '[']) && serde_json::from_slice::<IgnoredAny>(key).is_ok() {
                    set.stored.entry(spelling.clone().into_bytes()).or_default().push(index);
                }
                set.json.entry(spelling).or_default().push(index);
            }
        }
        set
    }

    /// The keys as they were given, and without white space for those that are a JSON object or array.
    pub fn texts(&self) -> impl Iterator<Item = &[u8]> {
        self.stored.keys().map(Vec::as_slice)
    }

    /// The look-up that finds every block in which one of the keys can be. It is `None` if there are no keys.
    pub fn lookup(&self) -> Option<KeyLookup> {
        lookup_of_keys(self.texts(), self.json.keys().map(String::as_str), &self.catalog)
    }

    pub fn matcher(&self) -> KeyMatcher<'_> {
        KeyMatcher { keys: self, decoder: decoder_of(&self.catalog) }
    }
}

impl<'a> KeyMatcher<'a> {
    /// The indexes of the keys that match the record. One may come more than once.
    pub fn matches(&mut self, record: &Record<'_>) -> impl Iterator<Item = usize> + use<'a> {
        let as_stored = record.key.and_then(|key| self.keys.stored.get(key));
        let decoded = self.decoder.readable(Part::Key, record).and_then(Result::ok);
        let as_json = decoded.and_then(|decoded| self.keys.json.get(&decoded.json));
        as_stored.into_iter().chain(as_json).flatten().copied()
    }
}
