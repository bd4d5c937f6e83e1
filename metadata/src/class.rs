use serde::Serialize;

/// The S3 storage classes that can be read at once. The numbers are part of the format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, prost::Enumeration)]
pub enum StorageClass {
    Standard = 0,
    StandardIa = 1,
    OnezoneIa = 2,
    IntelligentTiering = 3,
    GlacierIr = 4,
    ReducedRedundancy = 5,
}

impl StorageClass {
    /// By number.
    pub const NAMES: [&str; 6] =
        ["STANDARD", "STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "GLACIER_IR", "REDUCED_REDUNDANCY"];

    pub fn named(name: &str) -> Option<Self> {
        Self::try_from(Self::NAMES.iter().position(|known| *known == name)? as i32).ok()
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}
