//! Users and their password verifiers. No way of printing them shows a secret.

use std::fmt;
use std::ops::RangeInclusive;

use super::{Mechanism, Pepper, User, Verifier};

impl User {
    pub fn verifier(&self, mechanism: Mechanism) -> Option<&Verifier> {
        self.verifiers.iter().find(|verifier| verifier.mechanism() == mechanism)
    }

    /// The user's verifiers, in the order of [`Mechanism::ALL`].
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
    /// The numbers of iterations that Kafka accepts.
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

    pub(super) fn is_valid(&self) -> bool {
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
