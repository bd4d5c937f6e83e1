//! Chooses the columns that a destination has after a run, and finds the earlier files that must be rewritten for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::census::{self, Findings};
use crate::destination::Destination;
use crate::ledger::Contents;
use crate::scan::{Source, Wanted};
use crate::table::{Field, Layout, Period, PinCheck, Pins, SchemaError};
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
}

impl Evolution<'_> {
    /// Surveys the records of `scope`, and keeps in `after` what the next run needs to know.
    pub async fn choose(&self, scope: &Arc<[Wanted]>, after: &mut Contents) -> Result<Chosen, ExportError> {
        let Self { options, before, layout, .. } = *self;
        let (given, drift) = (&options.pins, before.fields.as_ref().map_or(Drift::Rewrite, |_| options.drift));
        let kept = before.fields.clone().filter(|_| drift != Drift::Rewrite).map(|fields| self.with_pins(fields));
        let kept = kept.transpose()?;
        let Earlier { mut findings, pins, outdated } = self.earlier(drift).await?;
        let survey_before = std::mem::take(&mut findings.survey);
        let rows = census::of_log(self.source, scope, layout.partitioning, Some(&mut findings)).await?;
        let Findings { mut survey, mut pin_check } = findings;
        pin_check.judge()?;
        let added = kept.clone().filter(|_| drift == Drift::AddColumns).map(|kept| survey.fields(kept, layout));
        survey.merge(survey_before);

        let pins = pins.map(|earlier| given.over(&earlier)).transpose().map_err(|error| self.misfit(error))?;
        let fields = added.or(kept).unwrap_or_else(|| {
            let fields = survey.fields(pins.as_ref().unwrap_or(given).fields().to_vec(), layout);
            before.fields.clone().filter(|earlier| is_same_in_any_order(earlier, &fields)).unwrap_or(fields)
        });
        let is_mixed = before.has_mixed_columns || before.fields.as_ref().is_some_and(|earlier| *earlier != fields);
        let mut rewrites = Vec::new();
        if drift == Drift::Rewrite && (is_mixed || outdated.is_some()) {
            let keys = self.destination.data_files(layout.partitioning).await?;
            let outdated = outdated.unwrap_or_default();
            rewrites = self.destination.stale_files(&keys, &fields, |key| outdated.binary_search(key).is_ok()).await?;
        }
        if !options.latest_per_key {
            after.has_mixed_columns = is_mixed && drift != Drift::Rewrite;
            after.survey = pins.is_some().then_some(survey);
            after.pins = pins.unwrap_or_default();
            after.pin_check = if given.fields().is_empty() { before.pin_check.clone() } else { pin_check };
        }
        Ok(Chosen { fields, rows, rewrites })
    }

    /// From the ledger, and from the files where that does not say.
    async fn earlier(&self, drift: Drift) -> Result<Earlier, ExportError> {
        let (before, given) = (self.before, &self.options.pins);
        let is_checked = before.pin_check.pins == *given;
        let pin_check = if is_checked { before.pin_check.clone() } else { PinCheck::new(given.clone()) };
        let mut findings = Findings { pin_check, ..Findings::default() };
        let mut pins = (before.fields.is_none() || before.survey.is_some()).then(|| before.pins.clone());
        let mut outdated = None;
        let must_read = pins.is_none() || !(is_checked || given.fields().is_empty());
        if let Some(fields) = before.fields.as_ref().filter(|_| must_read && drift == Drift::Rewrite) {
            let keys = self.destination.data_files(self.layout.partitioning).await?;
            outdated = Some(census::of_files(self.source, self.destination, &keys, &mut findings).await?);
            if pins.is_none() {
                pins = Some(findings.survey.recover(fields).map_err(|error| self.misfit(error))?);
            }
        }
        // The ledger's survey also has the files that were moved away, and knows how their numbers were written.
        findings.survey = before.survey.clone().unwrap_or(findings.survey);
        Ok(Earlier { findings, pins, outdated })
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

/// What is known of the records that a destination has.
struct Earlier {
    findings: Findings,
    /// `None` if the ledger is from format 1 and the files were not read. The survey is then unknown too.
    pins: Option<Pins>,
    /// If the files were read, those that need rewriting whatever the columns are, in order.
    outdated: Option<Vec<String>>,
}

/// Queries go by name, so another order alone is not worth a rewrite.
fn is_same_in_any_order(earlier: &[Field], later: &[Field]) -> bool {
    changes(earlier, later).is_empty()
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
