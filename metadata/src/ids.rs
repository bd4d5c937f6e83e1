//! Converts and prints the identifiers that every feature uses.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Serialize, Serializer};

pub use crate::proto::ids::*;

/// Gives an id its conversions, and prints it everywhere with the function `$show`.
macro_rules! id {
    ($name:ident, $show:ident) => {
        impl $name {
            pub fn from_random(random: u128) -> Self {
                // Without its top bit, the base64 form cannot begin with '-' and be taken for a flag.
                Self::from(random >> 1)
            }
        }

        impl From<u128> for $name {
            fn from(bits: u128) -> Self {
                Self { high: (bits >> 64) as u64, low: bits as u64 }
            }
        }

        impl From<$name> for u128 {
            fn from(id: $name) -> u128 {
                u128::from(id.high) << 64 | u128::from(id.low)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(&$show(u128::from(*self)))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, out)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

fn hex(bits: u128) -> String {
    format!("{bits:032x}")
}

/// Formats an id as Kafka formats its UUIDs.
fn kafka_base64(bits: u128) -> String {
    URL_SAFE_NO_PAD.encode(bits.to_be_bytes())
}

fn hyphenated(bits: u128) -> String {
    uuid::Uuid::from_u128(bits).to_string()
}

id!(ClusterId, kafka_base64);
id!(TopicId, kafka_base64);
id!(TableId, hyphenated);
id!(CommitId, hex);
id!(SessionId, hex);
id!(NodeId, hex);
id!(SegmentId, hex);
id!(IdempotencyKeyId, hex);
id!(SchemaGuid, hyphenated);
id!(SchemaFingerprint, hex);

impl Slot {
    /// The slot of the commit that follows the one in this slot.
    pub fn next(self, closes_volume: bool) -> Self {
        if closes_volume { Self { volume: self.volume + 1, index: 0 } } else { Self { index: self.index + 1, ..self } }
    }
}
