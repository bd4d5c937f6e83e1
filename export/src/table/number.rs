//! Works out which column types can store a JSON number without rounding it.

use std::io::Write;

use siltlog_records::json::{Json, Kind};

/// A number as `digits` times ten to the `exponent`, with no zeros at the end of `digits`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Decimal {
    is_negative: bool,
    digits: u128,
    exponent: i32,
}

/// The most digits that a decimal column has.
pub(super) const MAX_PRECISION: u8 = 38;
/// A double represents every integer up to this one exactly.
pub(super) const MAX_EXACT_INTEGER: u64 = 1 << 53;
/// Any number with this many significant digits survives a round trip through a double.
const SAFE_DIGITS: i32 = 15;
/// No program needs more significant digits than this to write a double.
const DOUBLE_DIGITS: i32 = 17;

/// Returns the text of a number, or of a string that spells one. `"007"` and `"12e45"` do not count, since they are
/// more likely to be codes.
#[inline]
pub(super) fn text_of(value: Json<'_>) -> Option<&[u8]> {
    let text = match (value.kind(), value.text()) {
        (Kind::Number, text) => return Some(text),
        (Kind::String, [_, text @ .., _]) => text,
        _ => return None,
    };
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (whole, rest) = unsigned.split_at(unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let is_number = match (whole, rest) {
        ([], _) => non_finite(text).is_some(),
        ([b'0', _, ..], _) => false,
        (_, [b'.', fraction @ ..]) => !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit),
        (_, rest) => rest.is_empty(),
    };
    is_number.then_some(text)
}

pub(super) fn non_finite(text: &[u8]) -> Option<f64> {
    match text {
        b"NaN" => Some(f64::NAN),
        b"Infinity" => Some(f64::INFINITY),
        b"-Infinity" => Some(f64::NEG_INFINITY),
        _ => None,
    }
}

/// Writes a double as JSON. A whole one keeps its `.0`, so that the field statistics still count it as a double.
pub(super) fn write_double(value: f64, out: &mut Vec<u8>) {
    match value {
        f64::INFINITY => out.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => out.extend_from_slice(b"-Infinity"),
        _ => out.extend_from_slice(zmij::Buffer::new().format(value).as_bytes()),
    }
}

/// Returns the number times ten to the `scale`, if that is an integer.
pub(super) fn scaled(text: &[u8], scale: u8) -> Option<i128> {
    let Decimal { is_negative, digits, exponent } = Decimal::parse(text)?;
    let shift = u32::try_from(exponent + i32::from(scale)).ok()?;
    let size = i128::try_from(digits.checked_mul(10u128.checked_pow(shift)?)?).ok()?;
    if is_negative { (size != 0).then_some(-size) } else { Some(size) }
}

/// Returns the double that the number stands for, and whether writing that double out gives the same number again.
pub(super) fn double(text: &[u8]) -> Option<(f64, bool)> {
    let Some(decimal) = Decimal::parse(text) else { return non_finite(text).map(|value| (value, true)) };
    let value: f64 = str::from_utf8(text).ok()?.parse().ok()?;
    if value.is_subnormal() {
        return decimal.is_spelling_of(value).then_some((value, true));
    }
    decimal.may_be_double(text).then(|| (value, decimal.round_trips_through(value)))
}

impl Decimal {
    /// Returns `value` divided by ten to the `scale`.
    pub fn from_scaled(value: i128, scale: i32) -> Self {
        let (mut digits, mut exponent) = (value.unsigned_abs(), if value == 0 { 0 } else { -scale });
        while digits != 0 && digits.is_multiple_of(10) {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Self { is_negative: value < 0, digits, exponent }
    }

    /// Returns `None` if `text` is not a number, or has more digits than any column can hold.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |text| (true, text));
        let (mantissa, mut exponent) = match text.iter().position(|byte| matches!(byte, b'e' | b'E')) {
            Some(at) => (&text[..at], i32::from(str::from_utf8(&text[at + 1..]).ok()?.parse::<i16>().ok()?)),
            None => (text, 0),
        };
        let (mut digits, mut zeros, mut is_fraction) = (0u128, 0u32, false);
        for byte in mantissa {
            match byte {
                b'.' if !is_fraction => {
                    is_fraction = true;
                    continue;
                }
                b'0' => zeros += u32::from(digits != 0),
                b'1'..=b'9' => {
                    let power = 10u128.checked_pow(std::mem::take(&mut zeros) + 1)?;
                    digits = digits.checked_mul(power)?.checked_add((byte - b'0').into())?;
                }
                _ => return None,
            }
            exponent -= i32::from(is_fraction);
        }
        let exponent = if digits == 0 { 0 } else { exponent + zeros as i32 };
        mantissa.iter().any(u8::is_ascii_digit).then_some(Self { is_negative, digits, exponent })
    }

    /// Returns how many digits the number needs before the point, and how many after.
    pub fn places(self) -> [i32; 2] {
        [(self.digit_count() + self.exponent).max(0), (-self.exponent).max(0)]
    }

    /// Whether a double column may hold this number. An integer that could be an id is never rounded to a nearby one,
    /// and any other number may have at most the digits of a written double. `text` is any spelling of this number.
    pub fn may_be_double(self, text: &[u8]) -> bool {
        let value = || str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok());
        let whole_places = self.digit_count() + self.exponent;
        match self.digit_count() {
            count if count > DOUBLE_DIGITS => false,
            count if count > SAFE_DIGITS && self.exponent >= 0 && whole_places <= MAX_PRECISION.into() => {
                value().is_some_and(|value| self.round_trips_through(value))
            }
            _ => (-306..=308).contains(&whole_places) || value().is_some_and(f64::is_normal),
        }
    }

    fn round_trips_through(self, value: f64) -> bool {
        self.digit_count() <= SAFE_DIGITS || self.is_spelling_of(value)
    }

    /// Whether this is the shortest number that stands for `value`.
    fn is_spelling_of(self, value: f64) -> bool {
        Self::parse(zmij::Buffer::new().format_finite(value).as_bytes()) == Some(self)
    }

    /// Writes the number, with an exponent only if no decimal column could hold it.
    pub fn write(self, out: &mut Vec<u8>) {
        let (digits, [whole_places, scale]) = (self.digits, self.places());
        out.extend(self.is_negative.then_some(b'-'));
        let written = if whole_places + scale > MAX_PRECISION.into() {
            write!(out, "{digits}e{}", self.exponent)
        } else if scale == 0 {
            write!(out, "{}", digits * 10u128.pow(self.exponent as u32))
        } else {
            let unit = 10u128.pow(scale as u32);
            write!(out, "{}.{:02$}", digits / unit, digits % unit, scale as usize)
        };
        written.expect("a vector takes any write");
    }

    fn digit_count(self) -> i32 {
        self.digits.checked_ilog10().map_or(0, |log| log as i32 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_taken_only_where_it_is_not_rounded() {
        for (text, scale, value) in [("12.50", 2, 1250), ("-1e2", 0, -100), ("0.00", 1, 0), ("100", 0, 100)] {
            assert_eq!(scaled(text.as_bytes(), scale), Some(value), "{text}");
        }
        for other in ["0.125", "-0.0", "1e39", "1e99999", "", "-", ".", "1.2.3", "1e", "twelve"] {
            assert_eq!(scaled(other.as_bytes(), 2), None, "{other}");
        }
        for same in ["0.1", "1.10", "-0", "5e-324", "0.30000000000000004", "9007199254740992", "1.7976931348623157e308"]
        {
            assert_eq!(double(same.as_bytes()), Some((same.parse().unwrap(), true)), "{same}");
        }
        assert_eq!(double(b"0.10000000000000001"), Some((0.1, false)));
        for other in ["9007199254740993", "9007199254740993.0", "0.123456789012345678", "1e309", "1e-400", "4e-324"] {
            assert_eq!(double(other.as_bytes()), None, "{other}");
        }
    }
}
