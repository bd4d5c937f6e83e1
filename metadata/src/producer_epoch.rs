//! Producer epochs, as a type that cannot be mixed up with a sequence number or with any other kind of epoch.

use std::fmt;

use serde::Serialize;

/// The epoch of a producer id. A later epoch fences the earlier ones. It prints and serializes as the bare number.
///
/// Kafka gives it 16 bits. It has 32 here because that is Protobuf's smallest integer.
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

impl fmt::Display for ProducerEpoch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, out)
    }
}

impl fmt::Debug for ProducerEpoch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, out)
    }
}
