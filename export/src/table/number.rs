//! What JSON numbers can be stored as without rounding.

/// A number as `digits` times ten to the `exponent`, with no zeros at the end of `digits`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Decimal {
    is_negative: bool,
    digits: u128,
    exponent: i32,
}

pub(super) const MAX_PRECISION: u8 = 38;
/// Up to here a double has every integer.
pub(super) const MAX_EXACT_INTEGER: u64 = 1 << 53;
/// A double gives back any number with this many significant digits.
const SAFE_DIGITS: i32 = 15;
/// No program needs more than this many to write a double.
const DOUBLE_DIGITS: i32 = 17;

/// The number times ten to the `scale`, if that is an integer.
pub(super) fn scaled(text: &[u8], scale: u8) -> Option<i128> {
    let Decimal { is_negative, digits, exponent } = Decimal::parse(text)?;
    let shift = u32::try_from(exponent + i32::from(scale)).ok()?;
    let size = i128::try_from(digits.checked_mul(10u128.checked_pow(shift)?)?).ok()?;
    if is_negative { (size != 0).then_some(-size) } else { Some(size) }
}

/// The double that the number stands for, and whether writing that out gives the same number again.
pub(super) fn double(text: &[u8]) -> Option<(f64, bool)> {
    let decimal = Decimal::parse(text).filter(|decimal| decimal.may_be_double(text))?;
    let value: f64 = str::from_utf8(text).ok()?.parse().ok()?;
    let is_same = || Decimal::parse(zmij::Buffer::new().format_finite(value).as_bytes()) == Some(decimal);
    Some((value, decimal.digit_count() <= SAFE_DIGITS || is_same()))
}

impl Decimal {
    /// `None` if it is no number, or has more digits than any column.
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

    /// How many digits it needs before the point, and after.
    pub fn places(self) -> [i32; 2] {
        [(self.digit_count() + self.exponent).max(0), (-self.exponent).max(0)]
    }

    /// An integer is never taken for a nearby one, and a fraction only if it is no longer than a double is written.
    pub fn may_be_double(self, text: &[u8]) -> bool {
        if !text.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E')) {
            return self.digits == 0 || scaled(text, 0).is_some_and(|value| value.abs() <= MAX_EXACT_INTEGER.into());
        }
        let is_in_range = match self.digit_count() + self.exponent {
            -306..=308 => true,
            _ => str::from_utf8(text).is_ok_and(|text| text.parse().is_ok_and(f64::is_normal)),
        };
        self.digit_count() <= DOUBLE_DIGITS && is_in_range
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
        for same in ["0.1", "1.10", "-0", "0.30000000000000004", "9007199254740992", "1.7976931348623157e308"] {
            assert_eq!(double(same.as_bytes()), Some((same.parse().unwrap(), true)), "{same}");
        }
        assert_eq!(double(b"0.10000000000000001"), Some((0.1, false)));
        for other in ["9007199254740993", "0.123456789012345678", "1e309", "1e-400", "5e-324"] {
            assert_eq!(double(other.as_bytes()), None, "{other}");
        }
    }
}
