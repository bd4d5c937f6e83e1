//! The registry's numbers, and the names by which its clients know its types, levels and modes.

use serde::Serialize;

use super::{CompatibilityLevel, RegistryMode, SchemaType};
use crate::SchemaGuid;
use crate::number::format_as_number;

/// The number by which records name their schema. Ids begin at 1, but an import may bring 0.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SchemaId(pub i32);

/// The number of a version within its subject. Versions begin at 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SchemaVersion(pub i32);

format_as_number!(SchemaId);
format_as_number!(SchemaVersion);

impl SchemaId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(i32::MAX);
}

impl SchemaVersion {
    pub const MIN: Self = Self(1);
    pub const MAX: Self = Self(i32::MAX);
}

impl From<[u8; 16]> for SchemaGuid {
    fn from(bytes: [u8; 16]) -> Self {
        u128::from_be_bytes(bytes).into()
    }
}

impl SchemaGuid {
    /// The bytes that a record's header holds.
    pub fn to_bytes(self) -> [u8; 16] {
        u128::from(self).to_be_bytes()
    }

    /// Parses the text of a UUID.
    pub fn parse(text: &str) -> Option<Self> {
        uuid::Uuid::try_parse(text).ok().map(|uuid| uuid.as_u128().into())
    }
}

/// Gives an enum its list of values, a name for each, and a parser of those names that ignores case.
macro_rules! named {
    ($type:ident { $($value:ident => $name:literal,)* }) => {
        impl $type {
            pub const ALL: &[Self] = &[$(Self::$value),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.name().eq_ignore_ascii_case(name))
            }
        }
    };
}

named!(SchemaType {
    Avro => "AVRO",
    Json => "JSON",
    Protobuf => "PROTOBUF",
});

named!(CompatibilityLevel {
    Backward => "BACKWARD",
    BackwardTransitive => "BACKWARD_TRANSITIVE",
    Forward => "FORWARD",
    ForwardTransitive => "FORWARD_TRANSITIVE",
    Full => "FULL",
    FullTransitive => "FULL_TRANSITIVE",
    None => "NONE",
});

named!(RegistryMode {
    ReadWrite => "READWRITE",
    ReadOnly => "READONLY",
    Import => "IMPORT",
});
