//! Users, as they are stored. Tags are part of the format. No way of printing them shows a secret.

use std::fmt;
use std::ops::RangeInclusive;

use prost::{Enumeration, Message};
use serde::Serialize;

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct User {
    #[prost(string, tag = "1")]
    pub name: String,
    /// The revision at which the user was made, which tells them from an earlier one of the name.
    #[prost(uint64, tag = "2")]
    pub since: u64,
    /// May do anything, whatever the ACLs say.
    #[prost(bool, tag = "3")]
    pub is_admin: bool,
    /// At least one, and at most one for a mechanism. The one that was set last comes first.
    #[prost(message, repeated, tag = "4")]
    pub verifiers: Vec<Verifier>,
}

/// Numbered as in Kafka.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub enum Mechanism {
    Sha256 = 1,
    Sha512 = 2,
}

/// What RFC 5802 keeps of a password.
#[derive(Clone, PartialEq, Serialize, Message)]
#[prost(skip_debug)]
pub struct Verifier {
    #[prost(enumeration = "Mechanism", tag = "1")]
    pub mechanism: i32,
    #[prost(uint32, tag = "2")]
    pub iterations: u32,
    #[prost(bytes = "vec", tag = "3")]
    #[serde(skip)]
    pub salt: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    #[serde(skip)]
    pub stored_key: Vec<u8>,
    #[prost(bytes = "vec", tag = "5")]
    #[serde(skip)]
    pub server_key: Vec<u8>,
}

/// From which every node makes up the same salt for a user who does not exist.
#[derive(Clone, PartialEq, Serialize, Message)]
#[prost(skip_debug)]
pub struct Pepper {
    #[prost(bytes = "vec", tag = "1")]
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl User {
    pub fn verifier(&self, mechanism: Mechanism) -> Option<&Verifier> {
        self.verifiers.iter().find(|verifier| verifier.mechanism() == mechanism)
    }

    pub fn verifiers_by_mechanism(&self) -> impl Iterator<Item = &Verifier> {
        Mechanism::ALL.into_iter().filter_map(|mechanism| self.verifier(mechanism))
    }
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }
}

impl Verifier {
    /// Kafka's.
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

    pub(super) fn is_sound(&self) -> bool {
        Mechanism::try_from(self.mechanism).is_ok() && Self::ITERATIONS.contains(&self.iterations)
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.mechanism().name())
    }
}

impl fmt::Debug for Pepper {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Pepper")
    }
}
