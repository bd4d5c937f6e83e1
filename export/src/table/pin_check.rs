//! Finds a pin that fits almost none of its field's values. Such a pin has mistaken what the field holds, and the few
//! values that it does take are likely to be misread.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use siltlog_records::json::{Json, Kind};

use super::cell::{convert, is_placeholder};
use super::names::FieldNames;
use super::pins::Pins;
use super::schema::{ColumnType, Field};
use crate::ExportError;

/// How well a set of pins has fitted the values so far. The ledger stores it.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct PinCheck {
    pub pins: Pins,
    /// The counts for each pinned field, by its path.
    fits: BTreeMap<String, FitCounts>,
}

/// How many values of one field fit its pinned type. Null, `[]`, `{}` and placeholders count as neither fit nor misfit.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct FitCounts {
    #[serde(rename = "held")]
    fit_count: u64,
    #[serde(rename = "others")]
    misfit_count: u64,
    /// The start of one value that did not fit, for the error message.
    #[serde(skip)]
    example: Option<String>,
}

/// Counts the fits and misfits of the pinned fields, for the objects at one path.
pub struct PinCounter {
    names: FieldNames,
    fields: Vec<PinnedField>,
}

/// One pinned field's type, and how its values have fitted it.
struct PinnedField {
    kind: ColumnType,
    /// The counter for the objects that the field holds, inside any lists.
    inner: Option<PinCounter>,
    fits: FitCounts,
}

/// Fewer misfits than this are too few to refuse a pin for.
const MIN_MISFITS: u64 = 3;
/// A pin is refused once it has this many misfits for each value that fits.
const MISFITS_PER_FIT: u64 = 4;
const EXAMPLE_CHARACTERS: usize = 60;

impl PinCheck {
    pub fn new(pins: Pins) -> Self {
        Self { pins, fits: BTreeMap::new() }
    }

    pub fn add(&mut self, counter: PinCounter) {
        self.add_under("", counter);
    }

    fn add_under(&mut self, prefix: &str, counter: PinCounter) {
        for (index, PinnedField { inner, fits, .. }) in counter.fields.into_iter().enumerate() {
            let path = format!("{prefix}{}", counter.names.name(index));
            inner.into_iter().for_each(|inner| self.add_under(&format!("{path}."), inner));
            let sum = self.fits.entry(path).or_default();
            (sum.fit_count, sum.misfit_count) = (sum.fit_count + fits.fit_count, sum.misfit_count + fits.misfit_count);
            sum.example = sum.example.take().or(fits.example);
        }
    }

    /// Returns the paths of the pinned fields that have had no value, which may be misspelt.
    pub fn unused(&self) -> impl Iterator<Item = &String> {
        self.fits.iter().filter(|(_, fits)| fits.fit_count + fits.misfit_count == 0).map(|(path, _)| path)
    }

    /// Fails if any pin fits almost none of its values. It also clears the examples, which the ledger does not store.
    pub fn check(&mut self) -> Result<(), ExportError> {
        for (path, FitCounts { fit_count, misfit_count, example }) in &mut self.fits {
            let example =
                example.take().map_or(String::new(), |example| format!("; one that it does not fit is {example}"));
            if *misfit_count >= MIN_MISFITS.max(*fit_count * MISFITS_PER_FIT) {
                return Err(ExportError::Refused(format!(
                    "the type that --schema gives to {path:?} fits only {fit_count} of its {} values{example}. Nothing was \
                     changed; give it another type, or \"auto\"",
                    *fit_count + *misfit_count
                )));
            }
        }
        Ok(())
    }
}

impl PinCounter {
    pub fn new(pins: &[Field]) -> Self {
        let mut names = FieldNames::default();
        let fields = pins.iter().map(|pin| {
            names.add(&pin.name);
            PinnedField {
                kind: pin.kind.clone(),
                inner: pin.kind.inner_fields().map(Self::new),
                fits: FitCounts::default(),
            }
        });
        Self { fields: fields.collect(), names }
    }

    pub fn has_pins(&self) -> bool {
        !self.fields.is_empty()
    }

    pub fn add(&mut self, object: Json<'_>) {
        if !self.has_pins() {
            return;
        }
        let mut guess = 0;
        for member in object.children() {
            if let Some(index) = self.names.find(member, guess) {
                let PinnedField { kind, inner, fits } = &mut self.fields[index];
                count(kind, member, inner, fits);
                guess = index + 1;
            }
        }
    }
}

fn count(kind: &ColumnType, value: Json<'_>, inner: &mut Option<PinCounter>, fits: &mut FitCounts) {
    match (kind, value.kind()) {
        _ if value.is_null_or_empty() => {}
        (ColumnType::List(element), Kind::Array) => value.children().for_each(|part| count(element, part, inner, fits)),
        (ColumnType::Struct(_), Kind::Object) => {
            fits.fit_count += 1;
            inner.iter_mut().for_each(|inner| inner.add(value));
        }
        _ if convert(kind, value).is_some() => fits.fit_count += 1,
        _ if is_placeholder(value) => {}
        _ => {
            fits.misfit_count += 1;
            fits.example.get_or_insert_with(|| {
                let text = String::from_utf8_lossy(value.text());
                text.chars().filter(|character| !character.is_control()).take(EXAMPLE_CHARACTERS).collect()
            });
        }
    }
}
