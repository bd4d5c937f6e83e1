use std::collections::HashMap;

use super::json::Json;

/// The field names of one kind of object, numbered in the order in which they were added.
#[derive(Default, Clone)]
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
    #[inline]
    pub fn find(&self, member: Json<'_>, guess: usize) -> Option<usize> {
        match self.spellings.get(guess) {
            Some((_, written)) if written.as_bytes() == member.written_name() => Some(guess),
            _ => self.number(&member.name()?),
        }
    }
}
