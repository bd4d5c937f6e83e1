use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Serialize, Serializer};

use crate::FormatLevel;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $show:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
        #[prost(skip_debug)]
        pub struct $name {
            #[prost(fixed64, tag = "1")]
            high: u64,
            #[prost(fixed64, tag = "2")]
            low: u64,
        }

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

fn as_kafka_does(bits: u128) -> String {
    URL_SAFE_NO_PAD.encode(bits.to_be_bytes())
}

id!(ClusterId, as_kafka_does);
id!(
    /// Never reused, unlike a topic's name.
    TopicId,
    as_kafka_does
);
id!(
    /// Tells a committer its own commit from a rival's, and links a commit to its parent.
    CommitId,
    hex
);
id!(SessionId, hex);
id!(
    /// One life of a server: a restart draws another.
    NodeId,
    hex
);
id!(
    /// Names a segment's bytes, whether they are an object or ride in a commit.
    SegmentId,
    hex
);

id!(
    /// Stands for an idempotency key in one topic.
    IdempotencyKeyId,
    hex
);

impl NodeId {
    /// Set in the first byte of an id if the rest of that byte is a format level. No random id has it.
    const HAS_LEVEL: u8 = 0x80;

    /// A new id for a server that reads the format up to `level`.
    ///
    /// The id carries the level because a binary of level 1 drops every field that it does not know when it lists a
    /// writer or writes a checkpoint, but passes ids on unchanged.
    pub fn announcing(level: FormatLevel, random: u128) -> Self {
        let mut bytes = random.to_be_bytes();
        bytes[0] = Self::HAS_LEVEL | level.0 as u8;
        u128::from_be_bytes(bytes).into()
    }

    /// The highest level that the server reads. One that announces none reads only the first.
    pub fn format_level(self) -> FormatLevel {
        let announced = self.high.to_be_bytes()[0].checked_sub(Self::HAS_LEVEL);
        announced.map_or(FormatLevel::FIRST, |level| FormatLevel(level.into()))
    }
}

/// A place in the chain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, prost::Message)]
pub struct Slot {
    #[prost(uint64, tag = "1")]
    pub volume: u64,
    #[prost(uint64, tag = "2")]
    pub index: u64,
}

impl Slot {
    pub fn next(self, closes_volume: bool) -> Self {
        if closes_volume { Self { volume: self.volume + 1, index: 0 } } else { Self { index: self.index + 1, ..self } }
    }
}
