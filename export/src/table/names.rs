use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use siltlog_records::json::Json;

/// The field names of one kind of object, numbered in the order in which they were added.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub(super) struct Names {
    /// Each name, and how JSON spells it.
    spellings: Vec<(String, String)>,
    numbers: HashMap<String, usize>,
}

impl Names {
    pub fn len(&self) -> usize {
        self.spellings.len()
    }

    pub fn name(&self, number: usize) -> &str {
        &self.spellings[number].0
    }

    pub fn add(&mut self, name: &str) -> usize {
        let quoted = serde_json::Value::from(name).to_string();
        self.numbers.insert(name.to_owned(), self.len());
        self.spellings.push((name.to_owned(), quoted[1..quoted.len() - 1].to_owned()));
        self.len() - 1
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    /// Producers mostly write their fields in one order, so `guess` is mostly right.
    #[inline(always)]
    pub fn find(&self, member: Json<'_>, guess: usize) -> Option<usize> {
        match self.spellings.get(guess) {
            Some((_, written)) if is_same(written.as_bytes(), member.written_name()) => Some(guess),
            _ => self.look_up(member),
        }
    }

    #[inline(never)]
    fn look_up(&self, member: Json<'_>) -> Option<usize> {
        self.number(&member.name()?)
    }
}

impl From<Vec<String>> for Names {
    fn from(list: Vec<String>) -> Self {
        let mut names = Self::default();
        for name in list {
            names.add(&name);
        }
        names
    }
}

impl From<Names> for Vec<String> {
    fn from(names: Names) -> Self {
        names.spellings.into_iter().map(|(name, _)| name).collect()
    }
}

/// `==`, without a call for the short names that most are.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map_or(0, |word| u32::from_ne_bytes(*word));
    match a.len() {
        length if length != b.len() => false,
        // Four words that overlap cover any of these lengths, with no branch to mispredict.
        length @ 4..=16 => {
            let places = [0, (length - 4) / 3, (length - 4) * 2 / 3, length - 4];
            places.iter().fold(0, |differences, at| differences | (word(a, *at) ^ word(b, *at))) == 0
        }
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_in_any_one_byte_are_told_apart() {
        for name in (0..20).map(|length| vec![b'a'; length]) {
            assert!(is_same(&name, &name) && !is_same(&name, &[&name[..], b"a"].concat()));
            for at in 0..name.len() {
                assert!(!is_same(&name, &[&name[..at], b"b", &name[at + 1..]].concat()));
            }
        }
    }
}
