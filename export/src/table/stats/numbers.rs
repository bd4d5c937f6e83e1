//! Counts a field's numbers, to find the type that holds the most of them.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::table::number::{Decimal, MAX_EXACT_INTEGER, MAX_PRECISION, non_finite};
use crate::table::schema::ColumnType;

/// Counts how many of a field's numbers each numeric type would hold exactly.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct NumberStats {
    pub count: u64,
    /// How many of the numbers an int64 would hold. `doubles` and `decimals` count the same for those types.
    integers: u64,
    doubles: u64,
    decimals: u64,
    /// The most digits that any of those decimals needs before the point, and after.
    places: [i32; 2],
}

impl NumberStats {
    /// `integer` is the number's value, if it is written as a plain integer of 64 bits.
    #[inline]
    pub fn add(&mut self, text: &[u8], integer: Option<i64>) {
        let (is_double, places) = match integer {
            Some(value) => (value.unsigned_abs() <= MAX_EXACT_INTEGER, Some([text.len() as i32, 0])),
            None => match Decimal::parse(text) {
                Some(decimal) => {
                    // A number this large that is written with no point or exponent is an id or a count.
                    let is_id = text != b"-0" && !text.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E'));
                    (!is_id && decimal.may_be_double(text), Some(decimal.places()))
                }
                None => (non_finite(text).is_some(), None),
            },
        };
        let places = places.filter(|[whole, scale]| whole + scale <= MAX_PRECISION.into());
        let [integers, doubles, decimals] = [integer.is_some(), is_double, places.is_some()].map(u64::from);
        self.merge(Self { count: 1, integers, doubles, decimals, places: places.unwrap_or_default() });
    }

    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.integers += other.integers;
        self.doubles += other.doubles;
        self.decimals += other.decimals;
        self.places = [self.places[0].max(other.places[0]), self.places[1].max(other.places[1])];
    }

    /// Whether neither int64 nor double holds all the numbers.
    pub fn needs_decimal(&self) -> bool {
        self.integers.max(self.doubles) < self.count
    }

    /// Returns the first of int64, double and decimal that holds the most numbers, and how many it holds.
    pub fn best(&self) -> (ColumnType, u64) {
        let [whole_places, scale] = self.places;
        let decimals = if whole_places + scale <= MAX_PRECISION.into() { self.decimals } else { 0 };
        let decimal = ColumnType::Decimal { precision: MAX_PRECISION, scale: scale as u8 };
        let all = [(ColumnType::Int64, self.integers), (ColumnType::Double, self.doubles), (decimal, decimals)];
        all.into_iter().min_by_key(|(_, held)| Reverse(*held)).expect("there are three types")
    }
}
