//! Offsets, as a type that cannot be mixed up with a count, a timestamp or a producer id.

use std::num::ParseIntError;
use std::ops::{Add, AddAssign, Range, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::number::format_as_number;

/// A record's position in its partition. It prints, parses and serializes as the bare number.
///
/// The distance between two offsets is a plain `i64`, and adding such a distance to an offset gives an offset.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Offset(pub i64);

impl Offset {
    pub const ZERO: Self = Self(0);
    /// Kafka's value for "no offset".
    pub const NONE: Self = Self(-1);
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    /// Returns `None` for a negative offset, by which Kafka means that there is none.
    #[inline]
    pub fn non_negative(self) -> Option<Self> {
        (self.0 >= 0).then_some(self)
    }

    #[inline]
    pub fn saturating_add(self, count: i64) -> Self {
        Self(self.0.saturating_add(count))
    }

    #[inline]
    pub fn saturating_sub(self, count: i64) -> Self {
        Self(self.0.saturating_sub(count))
    }

    /// How many offsets lie from `earlier` up to this one. It is 0 if `earlier` is in fact later.
    #[inline]
    pub fn count_since(self, earlier: Self) -> u64 {
        if self > earlier { self.0.abs_diff(earlier.0) } else { 0 }
    }

    /// Each offset of a range. The standard library can iterate only over ranges of its own types.
    pub fn each(range: Range<Self>) -> impl DoubleEndedIterator<Item = Self> + Clone {
        (range.start.0..range.end.0).map(Self)
    }
}

impl Add<i64> for Offset {
    type Output = Self;

    #[inline]
    fn add(self, count: i64) -> Self {
        Self(self.0 + count)
    }
}

impl Sub<i64> for Offset {
    type Output = Self;

    #[inline]
    fn sub(self, count: i64) -> Self {
        Self(self.0 - count)
    }
}

impl Sub for Offset {
    type Output = i64;

    #[inline]
    fn sub(self, earlier: Self) -> i64 {
        self.0 - earlier.0
    }
}

impl AddAssign<i64> for Offset {
    #[inline]
    fn add_assign(&mut self, count: i64) {
        self.0 += count;
    }
}

impl SubAssign<i64> for Offset {
    #[inline]
    fn sub_assign(&mut self, count: i64) {
        self.0 -= count;
    }
}

impl FromStr for Offset {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

format_as_number!(Offset);
