//! Looks up the members of a JSON object by name. This runs for every member of every record, so it is built for speed.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use siltlog_records::json::Json;

/// The field names of the objects at one path, indexed in the order in which they were added.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub(super) struct FieldNames {
    /// Each name, and how JSON spells it.
    spellings: Vec<(String, String)>,
    indexes: HashMap<String, usize>,
}

impl FieldNames {
    pub fn len(&self) -> usize {
        self.spellings.len()
    }

    pub fn name(&self, index: usize) -> &str {
        &self.spellings[index].0
    }

    pub fn add(&mut self, name: &str) -> usize {
        let quoted = serde_json::Value::from(name).to_string();
        self.indexes.insert(name.to_owned(), self.len());
        self.spellings.push((name.to_owned(), quoted[1..quoted.len() - 1].to_owned()));
        self.len() - 1
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.indexes.get(name).copied()
    }

    /// Returns the index of the member's name. It tries `guess` first, which is mostly right because producers mostly
    /// write their fields in one order.
    #[inline(always)]
    pub fn find(&self, member: Json<'_>, guess: usize) -> Option<usize> {
        match self.spellings.get(guess) {
            Some((_, written)) if is_same(written.as_bytes(), member.written_name()) => Some(guess),
            _ => self.look_up(member),
        }
    }

    #[inline(never)]
    fn look_up(&self, member: Json<'_>) -> Option<usize> {
        self.index_of(&member.name()?)
    }
}

impl From<Vec<String>> for FieldNames {
    fn from(list: Vec<String>) -> Self {
        let mut names = Self::default();
        for name in list {
            names.add(&name);
        }
        names
    }
}

impl From<FieldNames> for Vec<String> {
    fn from(names: FieldNames) -> Self {
        names.spellings.into_iter().map(|(name, _)| name).collect()
    }
}

/// Compares like `==`, but without a function call for short names, which are the most common.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map_or(0, |word| u32::from_ne_bytes(*word));
    match a.len() {
        length if length != b.len() => false,
        // Four words that overlap cover any of these lengths, with no branch to mispredict.
        length @ 4..=16 => {
            let starts = [0, (length - 4) / 3, (length - 4) * 2 / 3, length - 4];
            starts.iter().fold(0, |differences, at| differences | (word(a, *at) ^ word(b, *at))) == 0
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
