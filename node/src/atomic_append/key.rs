//! Turns a client's idempotency key into the form that the chain stores.

use sha2::{Digest, Sha256};
use siltlog_metadata::{IdempotencyKey, IdempotencyKeyId, Topic, TopicId};

/// A request's idempotency key, and a digest of its body that tells a repeat from a key which is used again.
pub struct RequestKey {
    key: Vec<u8>,
    digest: u64,
}

impl RequestKey {
    pub fn new(key: Vec<u8>, body: &[u8]) -> Self {
        Self { key, digest: hash(&[body]) as u64 }
    }

    /// The id under which the chain remembers this key. Each topic has its own keys.
    pub fn id_in(&self, topic: TopicId) -> IdempotencyKeyId {
        hash(&[&u128::from(topic).to_be_bytes(), &self.key]).into()
    }

    pub(super) fn for_topic(&self, topic: &Topic) -> IdempotencyKey {
        IdempotencyKey { id: self.id_in(topic.id), digest: self.digest, partitions: topic.partition_count() }
    }

    pub(super) fn has_same_body_as(&self, stored: &IdempotencyKey) -> bool {
        self.digest == stored.digest
    }

    /// Chooses the partition of the records that have no key. The answer to a repeat is worked out from the request
    /// alone, so that choice cannot be random.
    pub(super) fn partition_hash(&self) -> u32 {
        hash(&[&self.key]) as u32
    }
}

/// The first half of a SHA-256. Idempotency records in the store depend on it, so it must never change.
fn hash(pieces: &[&[u8]]) -> u128 {
    let digest = pieces.iter().fold(Sha256::new(), Digest::chain_update).finalize();
    digest[..16].iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))
}
