//! Producer epochs, as a type that cannot be mixed up with a sequence number or with any other kind of epoch.

use serde::Serialize;

use crate::number::format_as_number;

/// The epoch of a producer id. A later epoch fences the earlier ones. It prints and serializes as the bare number.
///
/// An epoch has 16 bits in Kafka's protocol. It is stored in 32, because Protobuf has no smaller integer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(transparent)]
pub struct ProducerEpoch(pub i32);

impl ProducerEpoch {
    pub const ZERO: Self = Self(0);
    /// The greatest epoch that a producer gets. The one after it is left for the marker that fences it.
    pub const LAST: Self = Self(i16::MAX as i32 - 1);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The epoch as it stands in Kafka's messages and record batches.
    pub fn to_wire(self) -> i16 {
        self.0 as i16
    }

    pub fn from_wire(epoch: i16) -> Self {
        Self(epoch.into())
    }
}

format_as_number!(ProducerEpoch);
