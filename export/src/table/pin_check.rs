//! Finds a pin that fits almost none of its field's values. Such a pin has mistaken what the field holds, and the few
//! values that it does take are likely to be misread.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use siltlog_records::json::{Json, Kind};

use super::cell::{convert, is_placeholder};
use super::names::Names;
use super::pins::Pins;
use super::schema::{Field, Type};
use crate::ExportError;

/// How well some pins have fitted so far.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PinCheck {
    pub pins: Pins,
    /// By the field's path.
    fits: BTreeMap<String, Fits>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct Fits {
    held: u64,
    /// Null, `[]`, `{}` and placeholders count for neither.
    others: u64,
    #[serde(skip)]
    example: Option<String>,
}

/// Counts for the pinned fields of one kind of object.
pub(crate) struct PinCounter {
    names: Names,
    members: Vec<Member>,
}

struct Member {
    kind: Type,
    /// For the objects that the field holds, inside any lists.
    inner: Option<PinCounter>,
    fits: Fits,
}

/// Fewer values than this are too few to judge a pin by.
const LEAST_MISFITS: u64 = 3;
const MISFITS_FOR_EACH_HELD: u64 = 4;
const EXAMPLE_CHARACTERS: usize = 60;

impl PinCheck {
    pub fn new(pins: Pins) -> Self {
        Self { pins, fits: BTreeMap::new() }
    }

    pub fn add(&mut self, counter: PinCounter) {
        self.add_below("", counter);
    }

    fn add_below(&mut self, prefix: &str, counter: PinCounter) {
        for (number, Member { inner, fits, .. }) in counter.members.into_iter().enumerate() {
            let path = format!("{prefix}{}", counter.names.name(number));
            inner.into_iter().for_each(|inner| self.add_below(&format!("{path}."), inner));
            let sum = self.fits.entry(path).or_default();
            (sum.held, sum.others) = (sum.held + fits.held, sum.others + fits.others);
            sum.example = sum.example.take().or(fits.example);
        }
    }

    /// The pinned fields that have had no value, which may be misspelt.
    pub fn unused(&self) -> impl Iterator<Item = &String> {
        self.fits.iter().filter(|(_, fits)| fits.held + fits.others == 0).map(|(path, _)| path)
    }

    pub fn judge(&mut self) -> Result<(), ExportError> {
        for (path, Fits { held, others, example }) in &mut self.fits {
            let example =
                example.take().map_or(String::new(), |example| format!("; one that it does not fit is {example}"));
            if *others >= LEAST_MISFITS.max(*held * MISFITS_FOR_EACH_HELD) {
                return Err(ExportError::Refused(format!(
                    "the type that --schema gives to {path:?} fits only {held} of its {} values{example}. Nothing was \
                     changed; give it another type, or \"auto\"",
                    *held + *others
                )));
            }
        }
        Ok(())
    }
}

impl PinCounter {
    pub fn new(pins: &[Field]) -> Self {
        let mut names = Names::default();
        let members = pins.iter().map(|pin| {
            names.add(&pin.name);
            Member { kind: pin.kind.clone(), inner: pin.kind.inner_fields().map(Self::new), fits: Fits::default() }
        });
        Self { members: members.collect(), names }
    }

    pub fn add(&mut self, object: Json<'_>) {
        if self.members.is_empty() {
            return;
        }
        let mut guess = 0;
        for member in object.parts() {
            if let Some(number) = self.names.find(member, guess) {
                let Member { kind, inner, fits } = &mut self.members[number];
                count(kind, member, inner, fits);
                guess = number + 1;
            }
        }
    }
}

fn count(kind: &Type, value: Json<'_>, inner: &mut Option<PinCounter>, fits: &mut Fits) {
    match (kind, value.kind()) {
        _ if value.is_blank() => {}
        (Type::List(element), Kind::Array) => value.parts().for_each(|part| count(element, part, inner, fits)),
        (Type::Struct(_), Kind::Object) => {
            fits.held += 1;
            inner.iter_mut().for_each(|inner| inner.add(value));
        }
        _ if convert(kind, value).is_some() => fits.held += 1,
        _ if is_placeholder(value) => {}
        _ => {
            fits.others += 1;
            fits.example.get_or_insert_with(|| {
                let text = String::from_utf8_lossy(value.text());
                text.chars().filter(|character| !character.is_control()).take(EXAMPLE_CHARACTERS).collect()
            });
        }
    }
}
