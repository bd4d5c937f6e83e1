//! Remembers which schemas some records have named, and the types that those declare. Like the field statistics, this
//! adds up from run to run.
//!
//! The ledger stores these types, so their serialized names must never change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use siltlog_records::decode::{Declaration, DecodeError, SchemaKey, ValueType, may_be_long};

/// What is known of the schemas of either the keys or the values.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct SchemasMet {
    /// The merged type of everything that was decoded.
    pub merged_type: ValueType,
    /// The fingerprint of each schema that was used, by its id. It reveals a run that is given another registry.
    pub fingerprints: BTreeMap<i32, u64>,
    /// Schemas that could not be had. If one turns up, the files are decoded again.
    pub missing: BTreeSet<SchemaKey>,
    pub longs: LongCounts,
}

/// Tells Kafka's plain eight-byte longs from values behind a schema's id. A long of 16,777,216 or more begins as such a
/// value does, and now and then its last three bytes decode too, but most do not.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LongCounts {
    /// How many that have eight bytes were decoded, and how many were not.
    decoded: u64,
    undecoded: u64,
    /// They are known to have schemas: one of another size was decoded, or a file has one that was.
    pub has_schemas: bool,
}

/// Only the lowest ids are kept. Real ones are small, and binary values that only look framed can name any number.
const MAX_SCHEMAS: usize = 1000;

impl SchemasMet {
    /// The type that gets columns. It is null if nothing was decoded, or only by chance.
    pub fn declared_type(&self) -> &ValueType {
        if self.longs.are_plain() { &ValueType::Null } else { &self.merged_type }
    }

    pub fn is_empty(&self) -> bool {
        *self.declared_type() == ValueType::Null
    }

    pub fn add(&mut self, declaration: &Declaration, declared: &ValueType) {
        self.merged_type.merge(declared);
        self.fingerprints.extend(declaration.id.zip(declaration.fingerprint));
        self.truncate();
    }

    pub fn add_failure(&mut self, error: &DecodeError) {
        if let DecodeError::UnknownSchema(key) | DecodeError::InvalidSchema(key, _) = error {
            self.missing.insert(*key);
            self.truncate();
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.merged_type.merge(&other.merged_type);
        self.fingerprints.extend(&other.fingerprints);
        self.missing.extend(&other.missing);
        self.longs.merge(other.longs);
        self.truncate();
    }

    fn truncate(&mut self) {
        while self.fingerprints.len() > MAX_SCHEMAS {
            self.fingerprints.pop_last();
        }
        while self.missing.len() > MAX_SCHEMAS {
            self.missing.pop_last();
        }
    }
}

impl LongCounts {
    #[inline]
    pub fn add(&mut self, bytes: Option<&[u8]>, is_decoded: bool) {
        match (bytes.is_some_and(may_be_long), is_decoded) {
            (true, true) => self.decoded += 1,
            (true, false) => self.undecoded += 1,
            (false, _) => self.has_schemas |= is_decoded,
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.decoded += other.decoded;
        self.undecoded += other.undecoded;
        self.has_schemas |= other.has_schemas;
    }

    pub fn are_plain(&self) -> bool {
        !self.has_schemas && self.undecoded > self.decoded
    }

    /// Whether some plain longs were decoded by chance.
    pub fn has_mistakes(&self) -> bool {
        self.are_plain() && self.decoded > 0
    }

    /// Forgets the counts, before the same records are counted again.
    pub fn reset(&mut self) {
        *self = Self { has_schemas: self.has_schemas, ..Self::default() };
    }
}
