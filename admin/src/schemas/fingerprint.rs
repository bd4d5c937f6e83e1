//! Derives the hashes by which a schema is recognised.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aws_lc_rs::digest;
use siltlog_metadata::SchemaFingerprint;
use siltlog_metadata::schemas::{MAX_SCHEMA_VERSIONS, Schema, SchemaReference, SchemaType, Schemas};
use siltlog_registry::ParsedSchema;

use super::parse::parse_stored;

/// Remembers the [`normalized_hash`] of stored schemas, so that a look-up which finds nothing does not parse all of a
/// subject's versions each time. Clones share what they remember.
#[derive(Clone, Default)]
pub(crate) struct NormalizedHashes(Arc<Mutex<HashesByFingerprint>>);

/// A schema that cannot be parsed has no hash.
type HashesByFingerprint = BTreeMap<SchemaFingerprint, Option<SchemaFingerprint>>;

impl NormalizedHashes {
    pub(super) fn of(&self, schemas: &Schemas, stored: &Schema) -> Option<SchemaFingerprint> {
        if let Some(known) = self.lock().get(&stored.fingerprint) {
            return *known;
        }
        let hash = parse_stored(schemas, stored).ok().map(|parsed| normalized_hash(&parsed));
        let mut hashes = self.lock();
        // Only schemas that have been deleted permanently can bring it to this size.
        if hashes.len() > MAX_SCHEMA_VERSIONS {
            hashes.clear();
        }
        hashes.insert(stored.fingerprint, hash);
        hash
    }

    fn lock(&self) -> MutexGuard<'_, HashesByFingerprint> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A hash of the normalized text alone. It is never stored.
pub(super) fn normalized_hash(parsed: &ParsedSchema) -> SchemaFingerprint {
    first_half(digest::digest(&digest::SHA256, parsed.normalized_text().as_bytes()))
}

/// The first half of a SHA-256 hash. Each part is preceded by its length, so that no two schemas give the same input.
///
/// `referenced` gives the fingerprint of the schema that a reference leads to. That is a part too, because a version's
/// number can come to mean another schema after a permanent delete.
pub(super) fn fingerprint(
    kind: SchemaType,
    canonical_text: &str,
    references: &[SchemaReference],
    referenced: impl Fn(&SchemaReference) -> Option<SchemaFingerprint>,
) -> SchemaFingerprint {
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut add = |part: &[u8]| {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    };
    add(kind.name().as_bytes());
    add(canonical_text.as_bytes());
    for reference in references {
        add(reference.name.as_bytes());
        add(reference.subject.as_bytes());
        add(&reference.version.to_be_bytes());
        add(&referenced(reference).map_or(0, u128::from).to_be_bytes());
    }
    first_half(hash.finish())
}

fn first_half(hash: digest::Digest) -> SchemaFingerprint {
    u128::from_be_bytes(*hash.as_ref().first_chunk().expect("the hash has 32 bytes")).into()
}
