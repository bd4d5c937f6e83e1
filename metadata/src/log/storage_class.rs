//! The names of the S3 storage classes.

use crate::StorageClass;

impl StorageClass {
    /// The names that S3 uses, indexed by each class's number.
    pub const NAMES: [&str; 6] =
        ["STANDARD", "STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "GLACIER_IR", "REDUCED_REDUNDANCY"];

    pub fn named(name: &str) -> Option<Self> {
        Self::try_from(Self::NAMES.iter().position(|known| *known == name)? as i32).ok()
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}
