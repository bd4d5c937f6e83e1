//! A JSON value as places in its own text, so that any part can be kept exactly as it was written.

use std::borrow::Cow;
use std::ops::Range;

use jiter::{Jiter, Peek};

use super::schema::MAX_DEPTH;

/// Checks a value whole before anything is taken from it.
#[derive(Default)]
pub(crate) struct Parser {
    /// Each value, and then those inside it.
    tokens: Vec<Token>,
}

#[derive(Clone, Copy)]
pub(crate) struct Json<'a> {
    source: &'a str,
    /// Its own token, and those of all that it holds.
    tokens: &'a [Token],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

struct Token {
    kind: Kind,
    /// In an object, the name between its quotes.
    name: Range<u32>,
    text: Range<u32>,
    /// With itself.
    token_count: u32,
}

/// A value with more parts than this is not taken apart.
const MAX_TOKENS: usize = 1_000_000;

impl Parser {
    pub fn parse<'a>(&'a mut self, bytes: &'a [u8]) -> Option<Json<'a>> {
        let mut jiter = Jiter::new(bytes);
        let first = jiter.peek().ok()?;
        self.tokens.clear();
        self.value(&mut jiter, bytes.as_ptr().addr(), first, 0..0, 0)?;
        jiter.finish().ok()?;
        Some(Json { source: str::from_utf8(bytes).ok()?, tokens: &self.tokens })
    }

    #[inline(always)]
    fn value(&mut self, jiter: &mut Jiter<'_>, base: usize, first: Peek, name: Range<u32>, depth: usize) -> Option<()> {
        let start = jiter.current_index() as u32;
        let kind = match first {
            Peek::Array | Peek::Object => return self.container(jiter, base, first, name, depth),
            Peek::Null => jiter.known_null().ok().map(|()| Kind::Null),
            Peek::True | Peek::False => jiter.known_bool(first).ok().map(|_| Kind::Boolean),
            Peek::String => jiter.known_bytes().ok().map(|_| Kind::String),
            _ => jiter.known_number_bytes(first).ok().map(|_| Kind::Number),
        }?;
        self.push(Token { kind, name, text: start..jiter.current_index() as u32, token_count: 1 })
    }

    fn container(
        &mut self,
        jiter: &mut Jiter<'_>,
        base: usize,
        first: Peek,
        name: Range<u32>,
        depth: usize,
    ) -> Option<()> {
        let (at, start) = (self.tokens.len(), jiter.current_index() as u32);
        let kind = if first == Peek::Array { Kind::Array } else { Kind::Object };
        self.push(Token { kind, name, text: start..start, token_count: 1 })?;
        if depth > MAX_DEPTH {
            jiter.known_skip(first).ok()?;
        } else if kind == Kind::Array {
            let mut next = jiter.known_array().ok()?;
            while let Some(first) = next {
                self.value(jiter, base, first, 0..0, depth + 1)?;
                next = jiter.array_step().ok()?;
            }
        } else {
            let place = |name: &[u8]| {
                let start = (name.as_ptr().addr() - base) as u32;
                start..start + name.len() as u32
            };
            let mut next = jiter.next_object_bytes().ok()?.map(place);
            while let Some(name) = next {
                let first = jiter.peek().ok()?;
                self.value(jiter, base, first, name, depth + 1)?;
                next = jiter.next_key_bytes().ok()?.map(place);
            }
        }
        self.tokens[at].text.end = jiter.current_index() as u32;
        self.tokens[at].token_count = (self.tokens.len() - at) as u32;
        Some(())
    }

    #[inline(always)]
    fn push(&mut self, token: Token) -> Option<()> {
        (self.tokens.len() < MAX_TOKENS).then(|| self.tokens.push(token))
    }
}

impl<'a> Json<'a> {
    pub fn kind(self) -> Kind {
        self.tokens[0].kind
    }

    /// As it was written.
    pub fn text(self) -> &'a [u8] {
        self.slice(&self.tokens[0].text)
    }

    /// Its name in its object as that was written, without the quotes.
    pub fn written_name(self) -> &'a [u8] {
        self.slice(&self.tokens[0].name)
    }

    pub fn name(self) -> Option<Cow<'a, str>> {
        let name = &self.tokens[0].name;
        self.unquote(name.start - 1..name.end + 1)
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        (self.kind() == Kind::String).then(|| self.unquote(self.tokens[0].text.clone()))?
    }

    /// Null, `[]` or `{}`.
    pub fn is_blank(self) -> bool {
        matches!(self.text(), b"null" | b"[]" | b"{}")
    }

    /// An array's elements or an object's members.
    pub fn parts(self) -> impl Iterator<Item = Self> {
        let mut rest = &self.tokens[1..];
        std::iter::from_fn(move || {
            let tokens = rest.split_off(..rest.first()?.token_count as usize)?;
            Some(Self { tokens, ..self })
        })
    }

    fn slice(self, range: &Range<u32>) -> &'a [u8] {
        &self.source.as_bytes()[range.start as usize..range.end as usize]
    }

    fn unquote(self, quoted: Range<u32>) -> Option<Cow<'a, str>> {
        let inner = &self.source[quoted.start as usize + 1..quoted.end as usize - 1];
        if !inner.as_bytes().contains(&b'\\') {
            return Some(inner.into());
        }
        Some(Jiter::new(self.slice(&quoted)).next_str().ok()?.to_owned().into())
    }
}
