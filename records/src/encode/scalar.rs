//! Reads numbers, strings and bytes from JSON, without losing a digit.

use std::borrow::Cow;
use std::fmt::LowerExp;
use std::str::FromStr;

use num_bigint::{BigInt, Sign};

use super::{EncodeError, Result, expected, shortened};
use crate::json::{Json, Kind};

/// A number that is `unscaled` divided by ten to the `scale`.
pub(super) struct Decimal {
    pub unscaled: BigInt,
    pub scale: i32,
}

/// Arithmetic on a longer number, or with a greater scale, would be slow. The decoder reads any number of this length.
const MAX_DIGITS: usize = 4000;

impl Decimal {
    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = [whole, fraction].concat();
        let is_digit =
            |(at, byte): (usize, u8)| byte.is_ascii_digit() || (at == 0 && byte == b'-' && !whole.is_empty());
        if digits.len() > MAX_DIGITS || !digits.bytes().enumerate().all(is_digit) {
            return None;
        }
        Some(Self {
            unscaled: digits.parse().ok()?,
            scale: (fraction.len() as i32).checked_sub(exponent.parse().ok()?)?,
        })
    }

    /// Reads a number, or a string that spells one.
    pub fn read(json: Json<'_>) -> Result<Self> {
        Self::parse(&number_text(json)).ok_or_else(|| expected("a decimal number", json))
    }

    /// The number multiplied by ten to the `scale`, if that is a whole number.
    pub fn unscaled_at(&self, scale: i32) -> Option<BigInt> {
        let shift = i64::from(scale) - i64::from(self.scale);
        let power =
            (shift.unsigned_abs() <= MAX_DIGITS as u64).then(|| BigInt::from(10).pow(shift.unsigned_abs() as u32))?;
        if shift >= 0 {
            return Some(&self.unscaled * power);
        }
        ((&self.unscaled % &power).sign() == Sign::NoSign).then(|| &self.unscaled / power)
    }
}

/// The text of a number, or of a string that may spell one.
pub(super) fn number_text(json: Json<'_>) -> Cow<'_, str> {
    string(json).unwrap_or_else(|_| String::from_utf8_lossy(json.text()))
}

/// Reads a whole number of the type that is called `name`. `1.0` and `1e3` are whole numbers too.
pub(super) fn integer<T: TryFrom<i128>>(text: &str, name: &str) -> Result<T> {
    let number = text.parse().ok().or_else(|| i128::try_from(Decimal::parse(text)?.unscaled_at(0)?).ok());
    let misfit =
        || EncodeError::new(format_args!("{} is not a whole number that fits {name}", shortened(text.as_bytes())));
    number.and_then(|number| T::try_from(number).ok()).ok_or_else(misfit)
}

/// Reads a float, if that keeps every digit that was written. So `0.1` fits a `float`, and `16777217` does not.
pub(super) fn float<T: FromStr + LowerExp + Copy>(text: &str, name: &str) -> Result<T> {
    let misfit = |why| EncodeError::new(format_args!("{} {why} {name}", shortened(text.as_bytes())));
    let number: T = text.parse().map_err(|_| misfit("is not a"))?;
    if is_non_finite(text) {
        return Ok(number);
    }
    let written = significant_digits(text);
    let keeps_digits = significant_digits(&format!("{number:e}")) == written
        || (written.len() < MAX_DIGITS
            && significant_digits(&format!("{number:.*e}", written.len().saturating_sub(1))) == written);
    let is_numeral = text.bytes().any(|byte| byte.is_ascii_digit());
    if keeps_digits && is_numeral { Ok(number) } else { Err(misfit("would be rounded as a")) }
}

pub(super) fn is_non_finite(text: &str) -> bool {
    matches!(text, "NaN" | "Infinity" | "-Infinity")
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    mantissa.replace(['-', '+', '.'], "").trim_matches('0').to_owned()
}

pub(super) fn boolean(json: Json<'_>) -> Result<bool> {
    if json.kind() == Kind::Boolean { Ok(json.text() == b"true") } else { Err(expected("true or false", json)) }
}

pub(super) fn string(json: Json<'_>) -> Result<Cow<'_, str>> {
    if json.kind() != Kind::String {
        return Err(expected("a string", json));
    }
    let text = match json.text() {
        [_, plain @ .., _] if !plain.contains(&b'\\') => str::from_utf8(plain).ok().map(Cow::Borrowed),
        escaped => serde_json::from_slice(escaped).ok().map(Cow::Owned),
    };
    text.ok_or_else(|| EncodeError::new("the string has half of a surrogate pair"))
}

/// Reads base64 in either alphabet, with or without padding.
pub(super) fn bytes(json: Json<'_>) -> Result<Vec<u8>> {
    let decode = |text: Cow<'_, str>| {
        let text = text.trim_end_matches('=');
        let alphabets = [base64_simd::STANDARD_NO_PAD, base64_simd::URL_SAFE_NO_PAD];
        alphabets.iter().find_map(|alphabet| alphabet.decode_to_vec(text).ok())
    };
    string(json).ok().and_then(decode).ok_or_else(|| expected("bytes in base64", json))
}
