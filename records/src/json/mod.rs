//! Parses JSON into positions in its own text, so that any part of it can be kept exactly as it was written.
//!
//! The scanner is our own because every record goes through it twice, and must yield both the text of each value and
//! its parts in one pass. It accepts what serde_json does, and also what common encoders write beyond that: Python's
//! `NaN`, `Infinity` and `-Infinity`, JavaScript's half surrogate pairs, and .NET's byte order mark.

mod escapes;

use std::borrow::Cow;
use std::ops::Range;

use self::escapes::unescape;

/// A reusable JSON parser. It checks the whole of a value before anything can be taken from it.
#[derive(Default)]
pub struct Parser {
    /// One token for each value, followed by the tokens of the values inside it.
    tokens: Vec<Token>,
    /// The bytes of all the strings, or-ed together. If no high bit is set, the text is ASCII and needs no check for
    /// UTF-8.
    string_bits: u64,
    has_half_pair: bool,
}

/// A parsed value, or a value within one.
#[derive(Clone, Copy)]
pub struct Json<'a> {
    source: &'a [u8],
    /// The value's own token, followed by the tokens of all the values inside it.
    tokens: &'a [Token],
}

/// A whole parsed value, and what was noticed while parsing it.
#[derive(Clone, Copy)]
pub struct Document<'a> {
    pub root: Json<'a>,
    /// A string or a name has half a surrogate pair, which UTF-8 cannot hold, and so reads as U+FFFD.
    pub has_half_pair: bool,
}

/// The type of a JSON value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// Where one value lies in the source.
struct Token {
    kind: Kind,
    /// Whether the value is a string with no escapes, or a number that is written as a plain integer of 64 bits.
    is_plain: bool,
    integer: i64,
    /// For a member of an object, the position of its name, without the quotes.
    name: Range<u32>,
    text: Range<u32>,
    /// How many tokens the value has, counting its own.
    token_count: u32,
}

/// A value with more tokens or more levels than these limits is not parsed.
const MAX_TOKENS: usize = 1_000_000;
const MAX_LEVELS: usize = 127;
const EACH_BYTE: u64 = u64::MAX / 0xff;

impl Parser {
    /// Returns `None` if `source` is not one JSON value, or is beyond the parser's limits.
    pub fn parse<'a>(&'a mut self, source: &'a [u8]) -> Option<Json<'a>> {
        self.parse_document(source).map(|document| document.root)
    }

    pub fn parse_document<'a>(&'a mut self, source: &'a [u8]) -> Option<Document<'a>> {
        self.tokens.clear();
        (self.string_bits, self.has_half_pair) = (0, false);
        let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
        let end = self.value(source, skip_space(source, 0), 0..0, 0)?;
        let is_text = self.string_bits & (EACH_BYTE * 0x80) == 0 || str::from_utf8(source).is_ok();
        let document = Document { root: Json { source, tokens: &self.tokens }, has_half_pair: self.has_half_pair };
        (is_text && skip_space(source, end) == source.len()).then_some(document)
    }

    /// Reads the value at `start`. Like the other scanning functions here, it returns the position at which what it has
    /// read ends.
    #[inline(always)]
    fn value(&mut self, source: &[u8], start: usize, name: Range<u32>, level: usize) -> Option<usize> {
        let word = |word: &[u8]| source[start..].starts_with(word).then_some((start + word.len(), false, 0));
        let (kind, (end, is_plain, integer)) = match source.get(start)? {
            b'"' => (Kind::String, self.string(source, start).map(|(end, is_plain)| (end, is_plain, 0))?),
            b'-' | b'0'..=b'9' => (Kind::Number, number(source, start).or_else(|| word(b"-Infinity"))?),
            b'{' | b'[' => return self.container(source, start, name, level),
            b'n' => (Kind::Null, word(b"null")?),
            b't' => (Kind::Boolean, word(b"true")?),
            b'f' => (Kind::Boolean, word(b"false")?),
            _ => (Kind::Number, word(b"NaN").or_else(|| word(b"Infinity"))?),
        };
        self.tokens.push(Token { kind, is_plain, integer, name, text: start as u32..end as u32, token_count: 1 });
        Some(end)
    }

    fn container(&mut self, source: &[u8], start: usize, name: Range<u32>, level: usize) -> Option<usize> {
        let (kind, closing) = if source[start] == b'[' { (Kind::Array, b']') } else { (Kind::Object, b'}') };
        let (own, mut at) = (self.tokens.len(), skip_space(source, start + 1));
        self.tokens.push(Token { kind, is_plain: false, integer: 0, name, text: 0..0, token_count: 1 });
        let mut has_more = *source.get(at).filter(|_| level < MAX_LEVELS)? != closing;
        while has_more {
            let mut name = 0..0;
            if kind == Kind::Object {
                source.get(at).filter(|byte| **byte == b'"')?;
                let (end, _) = self.string(source, at)?;
                name = at as u32 + 1..end as u32 - 1;
                at = skip_space(source, end);
                source.get(at).filter(|byte| **byte == b':')?;
                at = skip_space(source, at + 1);
            }
            at = skip_space(source, self.value(source, at, name, level + 1)?);
            match *source.get(at).filter(|_| self.tokens.len() <= MAX_TOKENS)? {
                b',' => at = skip_space(source, at + 1),
                byte if byte == closing => has_more = false,
                _ => return None,
            }
        }
        let token_count = (self.tokens.len() - own) as u32;
        (self.tokens[own].text, self.tokens[own].token_count) = (start as u32..at as u32 + 1, token_count);
        Some(at + 1)
    }

    /// Reads a string. Returns its end, and whether it has no escapes.
    #[inline(always)]
    fn string(&mut self, source: &[u8], start: usize) -> Option<(usize, bool)> {
        let (mut at, mut is_plain) = (start + 1, true);
        loop {
            // Scan eight bytes at a time, up to the first quote, backslash or control character.
            while let Some(word) = source.get(at..).and_then(<[u8]>::first_chunk).copied().map(u64::from_le_bytes) {
                let below = |word: u64, limit: u64| word.wrapping_sub(EACH_BYTE * limit) & !word & (EACH_BYTE * 0x80);
                let stops =
                    below(word ^ (EACH_BYTE * 0x22), 1) | below(word ^ (EACH_BYTE * 0x5c), 1) | below(word, 0x20);
                self.string_bits |= word;
                if stops != 0 {
                    at += stops.trailing_zeros() as usize / 8;
                    break;
                }
                at += 8;
            }
            match *source.get(at)? {
                b'"' => break,
                b'\\' => (at, is_plain) = (at + 2, false),
                ..0x20 => return None,
                byte => (at, self.string_bits) = (at + 1, self.string_bits | u64::from(byte)),
            }
        }
        if !is_plain {
            self.has_half_pair |= unescape(&source[start..=at])?.has_half_pair;
        }
        Some((at + 1, is_plain))
    }
}

#[inline(always)]
fn skip_space(source: &[u8], mut at: usize) -> usize {
    while source.get(at).is_some_and(|byte| *byte <= b' ' && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')) {
        at += 1;
    }
    at
}

/// Reads a number. Returns its end, whether it is a plain integer of 64 bits, and if so its value.
#[inline(always)]
fn number(source: &[u8], start: usize) -> Option<(usize, bool, i64)> {
    let is_negative = source[start] == b'-';
    let first = start + usize::from(is_negative);
    let (mut at, mut magnitude) = (first, 0u64);
    // Read the first eight digits at once. Numbers vary in length, so the end of a loop over them is hard to predict.
    if let Some(word) = source.get(at..).and_then(<[u8]>::first_chunk).copied().map(u64::from_le_bytes) {
        let digits = word ^ (EACH_BYTE * 0x30);
        let others = (digits.wrapping_add(EACH_BYTE * 0x76) | digits) & (EACH_BYTE * 0x80);
        let count = others.trailing_zeros() / 8;
        (at, magnitude) = (at + count as usize, value_of_digits(digits.checked_shl(64 - 8 * count)?));
    }
    while let Some(digit @ 0..=9) = source.get(at).map(|byte| byte.wrapping_sub(b'0')) {
        (at, magnitude) = (at + 1, magnitude.wrapping_mul(10).wrapping_add(digit.into()));
    }
    if at == first || (at > first + 1 && source[first] == b'0') {
        return None;
    }
    if !matches!(source.get(at), Some(b'.' | b'e' | b'E')) {
        let integer = if is_negative {
            0i64.checked_sub_unsigned(magnitude).filter(|_| magnitude != 0)
        } else {
            magnitude.try_into().ok()
        };
        return Some((at, at - first <= 19 && integer.is_some(), integer.unwrap_or(0)));
    }
    let digits = |at: usize| {
        let count = source.get(at..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(at + count)
    };
    if source[at] == b'.' {
        at = digits(at + 1)?;
    }
    if matches!(source.get(at), Some(b'e' | b'E')) {
        at = digits(at + 1 + usize::from(matches!(source.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some((at, false, 0))
}

/// The number that eight digits spell, one in each byte with the first in the lowest. Neighbours are joined into pairs,
/// fours, and then all eight.
#[inline(always)]
fn value_of_digits(digits: u64) -> u64 {
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours & 0xffff) * 10_000 + (fours >> 32)
}

impl<'a> Json<'a> {
    /// How many values this one holds at any depth, counting itself.
    pub fn value_count(self) -> usize {
        self.tokens.len()
    }

    #[inline]
    pub fn kind(self) -> Kind {
        self.tokens[0].kind
    }

    /// The value's text, exactly as it was written.
    #[inline]
    pub fn text(self) -> &'a [u8] {
        self.slice(&self.tokens[0].text)
    }

    /// The value's name in its object, exactly as it was written but without the quotes.
    #[inline]
    pub fn written_name(self) -> &'a [u8] {
        self.slice(&self.tokens[0].name)
    }

    /// The value's name in its object, with escapes decoded.
    pub fn name(self) -> Option<Cow<'a, str>> {
        let (name, written) = (&self.tokens[0].name, self.written_name());
        match written.contains(&b'\\') {
            true => unescape(self.slice(&(name.start - 1..name.end + 1))).map(|name| name.text.into()),
            false => str::from_utf8(written).ok().map(Cow::Borrowed),
        }
    }

    /// The value's decoded UTF-8, if it is a string.
    #[inline]
    pub fn string(self) -> Option<Cow<'a, [u8]>> {
        match (self.kind(), self.text()) {
            (Kind::String, [_, inner @ .., _]) if self.tokens[0].is_plain => Some(inner.into()),
            (Kind::String, quoted) => unescape(quoted).map(|string| string.text.into_bytes().into()),
            _ => None,
        }
    }

    /// The value as an integer, if it is a number that fits, has no point or exponent, and is not `-0`.
    #[inline]
    pub fn integer(self) -> Option<i64> {
        let token = &self.tokens[0];
        (token.kind == Kind::Number && token.is_plain).then_some(token.integer)
    }

    /// Whether the value is `NaN`, `Infinity` or `-Infinity`.
    pub fn is_non_finite(self) -> bool {
        matches!(self.text(), b"NaN" | b"Infinity" | b"-Infinity")
    }

    /// Whether the value is null, `[]` or `{}`.
    pub fn is_null_or_empty(self) -> bool {
        matches!(self.kind(), Kind::Null | Kind::Array | Kind::Object) && self.tokens.len() == 1
    }

    /// An array's elements or an object's members.
    #[inline]
    pub fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = &self.tokens[1..];
        std::iter::from_fn(move || {
            let tokens = rest.split_off(..rest.first()?.token_count as usize)?;
            Some(Self { tokens, ..self })
        })
    }

    #[inline]
    fn slice(self, range: &Range<u32>) -> &'a [u8] {
        &self.source[range.start as usize..range.end as usize]
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use serde_json::Value;

    use super::*;

    fn value_of(json: Json<'_>) -> Value {
        match json.kind() {
            Kind::Object => json.children().map(|member| (member.name().unwrap(), value_of(member))).collect(),
            Kind::Array => json.children().map(value_of).collect(),
            Kind::String => String::from_utf8(json.string().unwrap().into()).unwrap().into(),
            _ => json.integer().map_or_else(|| serde_json::from_slice(json.text()).unwrap(), Value::from),
        }
    }

    #[test]
    fn it_reads_what_serde_json_reads_and_nothing_else() {
        let whole = r#" {"a":[0,-0,12,99999999,123456789,7654321,-9223372036854775808,18446744073709551617,1.5e-3,2E+2],"é\n":"\u00e9\ud83d\ude00 and so \\",
            "long enough for words":{"t":true,"f":false,"n":null,"":[],"o":{ }},"z":"é"} "#;
        let (mut rng, mut parser, mut accepted) = (StdRng::seed_from_u64(1), Parser::default(), 0);
        for _ in 0..100_000 {
            let mut text = whole.as_bytes().to_vec();
            for _ in 0..rng.random_range(0..3) {
                let at = rng.random_range(0..=text.len());
                let byte = *b"{}[]\",:\\ \t\x0b\x00\x1f\x7f\xc3\xff-+.e019ud/".choose(&mut rng).unwrap();
                match rng.random_range(0..8) {
                    0 => text.truncate(at),
                    1 => drop(text.drain(..at)),
                    2..5 => text.insert(at, byte),
                    _ => text.get_mut(at).into_iter().for_each(|old| *old = byte),
                }
            }
            match (parser.parse_document(&text), serde_json::from_slice::<Value>(&text)) {
                // To us, a number that no double holds is still a number.
                (_, Err(error)) if error.to_string().contains("number out of range") => {}
                (Some(Document { has_half_pair: true, .. }), Err(_)) => {}
                (ours, theirs) => {
                    accepted += usize::from(ours.is_some());
                    assert_eq!(ours.map(|ours| value_of(ours.root)), theirs.ok(), "{}", String::from_utf8_lossy(&text));
                }
            }
        }
        assert!((30_000..70_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn it_reads_what_python_javascript_and_dotnet_write() {
        let mut parser = Parser::default();
        let numbers = parser.parse("\u{feff}[NaN, Infinity,-Infinity]".as_bytes()).unwrap();
        assert_eq!(
            numbers.children().filter(|number| number.kind() == Kind::Number && number.is_non_finite()).count(),
            3
        );
        let cut = parser.parse_document(br#""ab\ud83d""#).unwrap();
        assert!(cut.has_half_pair && *cut.root.string().unwrap() == *"ab\u{fffd}".as_bytes());
        for other in ["nan", "-NaN", "Inf", "+Infinity", "NaN1"] {
            assert!(parser.parse(other.as_bytes()).is_none(), "{other}");
        }
    }

    #[test]
    fn a_value_that_is_too_deep_or_has_too_many_parts_is_left_whole() {
        let is_read = |text: String| Parser::default().parse(text.as_bytes()).is_some();
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        assert!(is_read(nested(MAX_LEVELS)) && !is_read(nested(MAX_LEVELS + 1)) && !is_read(nested(1 << 20)));
        assert!(is_read(format!("[{}1]", "1,".repeat(MAX_TOKENS - 2))));
        assert!(!is_read(format!("[{}1]", "1,".repeat(MAX_TOKENS - 1))));
    }
}
