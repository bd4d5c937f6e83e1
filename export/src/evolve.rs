//! Chooses the columns that a destination has after a run, and finds the earlier files that must be rewritten for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::census::{self, Findings};
use crate::destination::Destination;
use crate::ledger::Contents;
use crate::scan::{Source, Wanted};
use crate::table::{Field, Layout, Period, PinCheck, Pins, SchemaError, Survey};
use crate::{ExportError, Options};

/// What a later run does about fields that the destination's columns do not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drift {
    /// Gives all the files the columns that a fresh export would have.
    Rewrite,
    KeepColumns,
    /// New fields get columns, but only in new files.
    AddColumns,
}

pub(crate) struct Evolution<'a> {
    pub source: &'a Source<'a>,
    pub destination: &'a Destination,
    pub options: &'a Options,
    pub layout: &'a Layout,
    /// Empty for a table of latest values, which owes nothing to the one that it replaces.
    pub before: &'a Contents,
}

#[derive(Default)]
pub(crate) struct Chosen {
    pub fields: Vec<Field>,
    /// How many rows the run has for each period, if they were counted.
    pub rows: BTreeMap<Period, u64>,
    /// The earlier files to rewrite, with their sizes.
    pub rewrites: Vec<(String, u64)>,
    pub warnings: Vec<String>,
}

/// What is known of the records that a destination has.
struct Earlier {
    /// `None` for an export that began in format 1, until a run that may rewrite its files has read them.
    survey: Option<Survey>,
    /// With those that this run is given.
    pins: Pins,
    pin_check: PinCheck,
    /// The files that need rewriting whatever the columns are, in order.
    outdated: Vec<String>,
    warnings: Vec<String>,
}

impl Evolution<'_> {
    /// Surveys the records of `scope`, and keeps in `after` what the next run needs to know.
    pub async fn choose(&self, scope: &Arc<[Wanted]>, after: &mut Contents) -> Result<Chosen, ExportError> {
        let Self { options, before, layout, .. } = *self;
        // The first files have no earlier columns to keep.
        let drift = before.fields.as_ref().map_or(Drift::Rewrite, |_| options.drift);
        let kept = if drift == Drift::Rewrite { Vec::new() } else { self.with_pins(before.fields().to_vec())? };
        let Earlier { survey, pins, pin_check, outdated, mut warnings } = self.earlier(drift).await?;
        let mut new = Findings { survey: Survey::default(), pin_check };
        let rows = census::of_log(self.source, scope, layout.partitioning, Some(&mut new)).await?;
        new.pin_check.judge()?;
        if new.pin_check.pins != before.pin_check.pins {
            warnings.extend(
                new.pin_check.unused().map(|path| format!("--schema pins {path:?}, which no record has a value for")),
            );
        }

        let is_surveyed = survey.is_some();
        let mut whole = survey.unwrap_or_default();
        whole.merge(new.survey.clone());
        let fields = match drift {
            Drift::KeepColumns => kept,
            Drift::AddColumns => new.survey.fields(kept, layout),
            Drift::Rewrite => {
                let fields = whole.fields(pins.fields().to_vec(), layout);
                // Queries go by name, so another order alone is not worth a rewrite.
                before.fields.clone().filter(|earlier| changes(earlier, &fields).is_empty()).unwrap_or(fields)
            }
        };
        warnings.extend(whole.newly_mixed(&fields, &[before.fields(), pins.fields()]).iter().map(|path| {
            format!("{path:?} has values of several kinds, so its column is text; --schema can give it another type")
        }));
        let mut rewrites = Vec::new();
        if !options.latest_per_key {
            after.listing_digest = None;
            if drift == Drift::Rewrite {
                after.listing_digest = Some(self.destination.listing_digest(layout.partitioning).await?);
                if after.listing_digest != before.listing_digest || fields != before.fields() || !outdated.is_empty() {
                    let keys = self.destination.data_files(layout.partitioning).await?;
                    rewrites = self.destination.stale_files(&keys, &fields, &outdated).await?;
                }
            }
            (after.survey, after.pins) = (is_surveyed.then_some(whole), pins);
            if !options.pins.fields().is_empty() {
                after.pin_check = new.pin_check;
            }
        }
        Ok(Chosen { fields, rows, rewrites, warnings })
    }

    /// From the ledger, and from the files where that does not say.
    async fn earlier(&self, drift: Drift) -> Result<Earlier, ExportError> {
        let (before, given) = (self.before, &self.options.pins);
        let is_checked = before.pin_check.pins == *given;
        let mut earlier = Earlier {
            survey: before.survey.clone().or(before.fields.is_none().then(Survey::default)),
            pins: given.over(&before.pins).map_err(|error| self.misfit(error))?,
            pin_check: if is_checked { before.pin_check.clone() } else { PinCheck::new(given.clone()) },
            outdated: Vec::new(),
            warnings: Vec::new(),
        };
        let is_known = earlier.survey.is_some() && (is_checked || given.fields().is_empty());
        if is_known || before.fields.is_none() || drift != Drift::Rewrite {
            return Ok(earlier);
        }
        let keys = self.destination.data_files(self.layout.partitioning).await?;
        let mut stored = Findings { survey: Survey::default(), pin_check: PinCheck::new(given.clone()) };
        earlier.outdated = census::of_files(self.source, self.destination, &keys, &mut stored).await?;
        earlier.pin_check = stored.pin_check;
        // A survey in the ledger is better: it has the files that were moved away, and knows how numbers were written.
        if earlier.survey.is_none() {
            let recovered = stored.survey.recover(before.fields()).map_err(|error| self.misfit(error))?;
            let pins = earlier.pins.over(&recovered).map_err(|error| self.misfit(error))?;
            if pins != earlier.pins {
                earlier.warnings.push(format!("going by its columns, the destination has these pins: {pins}"));
            }
            (earlier.survey, earlier.pins) = (Some(stored.survey), pins);
        }
        Ok(earlier)
    }

    /// For a run that rewrites nothing, and so cannot change a column's type.
    fn with_pins(&self, existing: Vec<Field>) -> Result<Vec<Field>, ExportError> {
        let fields = self.options.pins.add_to(existing.clone()).map_err(|error| self.misfit(error))?;
        if self.options.drift == Drift::KeepColumns && fields != existing {
            let why = "--schema names fields that the destination has no columns for, which --keep-columns cannot add";
            return Err(ExportError::Refused(why.into()));
        }
        Ok(fields)
    }

    fn misfit(&self, error: SchemaError) -> ExportError {
        let advice = match self.options.drift {
            Drift::Rewrite => "",
            _ => ", and only a run with neither --keep-columns nor --add-columns rewrites the earlier files",
        };
        ExportError::Refused(format!("--schema does not fit the destination: {error}{advice}; nothing was changed"))
    }
}

/// How each column differs, in words.
pub(crate) fn changes(earlier: &[Field], later: &[Field]) -> Vec<String> {
    let [earlier, mut later] = [earlier, later].map(|fields| {
        let mut columns = BTreeMap::new();
        flatten(fields, &mut Vec::new(), &mut columns);
        columns
    });
    let mut changes = Vec::new();
    for (path, was) in earlier {
        match later.remove(&path) {
            Some(now) if now.column != was.column => {
                changes.push(format!("{:?} moves to {:?}", path.join("."), now.column))
            }
            Some(now) if now.kind.is_alike(&was.kind) => {}
            Some(now) if now.kind.to_string() == was.kind.to_string() => {
                changes.push(format!("{:?} goes from nanoseconds to microseconds", path.join(".")));
            }
            Some(now) => changes.push(format!("{:?} goes from {} to {}", path.join("."), was.kind, now.kind)),
            None => changes.push(format!("{:?} loses its column", path.join("."))),
        }
    }
    changes.extend(later.keys().map(|path| format!("{:?} is new", path.join("."))));
    changes
}

fn flatten<'a>(fields: &'a [Field], path: &mut Vec<&'a str>, columns: &mut BTreeMap<Vec<&'a str>, &'a Field>) {
    for field in fields {
        path.push(&field.name);
        columns.insert(path.clone(), field);
        flatten(field.kind.inner_fields().unwrap_or_default(), path, columns);
        path.pop();
    }
}
