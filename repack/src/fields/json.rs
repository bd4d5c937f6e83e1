//! Cuts JSON so that its strings, numbers and booleans are items, each labelled with the last key before it.
//!
//! This is no parser. It does not check the syntax or follow the nesting, so it takes any depth, and text that is only
//! nearly JSON. Labels by a key's whole path were no better, since objects of one type often occur at several paths.

use super::{Cutter, Item, Label};

/// The first items of an array get a column each, since they may be coordinates. The others share one.
const POSITIONS: u64 = 3;

/// A key with this many digits is taken for data, such as an id or a date, of which there may be any number.
const DIGITS_OF_DATA: usize = 4;

/// Cuts the value from `start` on. Returns false, having cut nothing, unless an object or an array begins there.
pub fn cut(cutter: &mut Cutter<'_, '_>, start: usize) -> bool {
    let json = cutter.value;
    if !matches!(json[start..].trim_ascii_start().first(), Some(b'{' | b'[')) {
        return false;
    }
    let (mut at, mut key, mut position) = (start, Label::default(), 0);
    while let Some(&byte) = json.get(at) {
        let label = key.and(position);
        match byte {
            b'"' => {
                let (start, end) = (at + 1, end_of_string(json, at + 1));
                at = end + 1;
                if json.get(at..).is_some_and(|rest| rest.trim_ascii_start().first() == Some(&b':')) {
                    let name = &json[start..end];
                    (key, position) = (Label::of(name), 0);
                    if name.iter().filter(|byte| byte.is_ascii_digit()).count() >= DIGITS_OF_DATA {
                        cutter.text(start, end, Label::of(b"key"));
                        key = Label::of(b"value");
                    }
                    continue;
                }
                cutter.text(start, end, label);
            }
            b'-' | b'0'..=b'9' | b'a'..=b'z' => {
                let start = at;
                at += json[at..].iter().take_while(|&&byte| is_in_word(byte)).count();
                match (integer(&json[start..at]), &json[start..at]) {
                    (Some(number), _) => cutter.item(start, at, label, Item::Decimal(number)),
                    (None, b"null") => cutter.literal(at),
                    (None, _) => cutter.text(start, at, label),
                }
            }
            _ => {
                at += 1;
                continue;
            }
        }
        position = POSITIONS.min(position + 1);
    }
    true
}

/// Whether a byte can be part of a number, `true`, `false` or `null`.
fn is_in_word(byte: u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'-' | b'+' | b'.' | b'E')
}

/// Returns the position of the quote that ends a string, or the end of `json` if there is none.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + found] == b'"' {
            return at + found;
        }
        at += found + 2;
    }
    json.len()
}

/// Parses an integer, but only in the spelling in which it will be written back: not `007`, `-0` or `+7`.
#[inline]
pub fn integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = match text {
        [b'0'] => return Some(0),
        [b'1'..=b'9', ..] => (1, text),
        [b'-', b'1'..=b'9', ..] => (-1, &text[1..]),
        _ => return None,
    };
    digits.iter().try_fold(0i64, |number, &digit| {
        digit.is_ascii_digit().then_some(())?;
        number.checked_mul(10)?.checked_add(sign * i64::from(digit - b'0'))
    })
}
