//! Chooses the columns that a destination has after a run, and finds the earlier files that must be rewritten for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::analysis::{self, Analysis};
use crate::destination::Destination;
use crate::ledger::TableContents;
use crate::scan::{PartitionScope, TopicScanner};
use crate::table::{
    DeclaredTypes, Field, FieldStats, MIXED_KINDS, Period, PinCheck, Pins, RowDecoding, SchemaError, TableLayout,
};
use crate::{ExportError, ExportOptions};

/// What a run does when new records have fields that the destination's columns do not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DriftPolicy {
    /// Rewrites the earlier files, so that all of them have the columns that a fresh export would have.
    Rewrite,
    /// Keeps the columns as they are. What does not fit them goes to `_rest`.
    KeepColumns,
    /// Gives new fields columns, but only in new files.
    AddColumns,
}

/// Works out how one run changes the destination's columns.
pub(crate) struct SchemaEvolution<'a> {
    pub scanner: &'a TopicScanner<'a>,
    pub destination: &'a Destination,
    pub options: &'a ExportOptions,
    pub layout: &'a TableLayout,
    pub decoding: &'a RowDecoding,
    /// The destination's contents before the run. They are empty for a table of latest values, whose columns do not
    /// depend on the table that it replaces.
    pub before: &'a TableContents,
}

/// The columns that a run writes, and what else was learned in choosing them.
#[derive(Default)]
pub(crate) struct ColumnPlan {
    pub fields: Vec<Field>,
    /// How many rows the run has for each period, if they were counted.
    pub rows: BTreeMap<Period, u64>,
    /// The earlier files to rewrite, with their sizes.
    pub rewrites: Vec<(String, u64)>,
    pub warnings: Vec<String>,
}

/// What is known of the records that a destination has.
struct ExistingTable {
    /// The statistics of the exported records. An export that began in format 1 has none until a run that may rewrite
    /// its files has read them.
    field_stats: Option<FieldStats>,
    declared: DeclaredTypes,
    /// The destination's pins, overlaid with those that this run is given.
    pins: Pins,
    pin_check: PinCheck,
    /// The sorted keys of the files that must be rewritten even if the columns do not change.
    outdated: Vec<String>,
    warnings: Vec<String>,
}

impl SchemaEvolution<'_> {
    /// Analyzes the records of `scope` and chooses the columns. It stores in `after` what the next run needs to know.
    pub async fn choose(
        &self,
        scope: &Arc<[PartitionScope]>,
        after: &mut TableContents,
    ) -> Result<ColumnPlan, ExportError> {
        let Self { options, before, layout, .. } = *self;
        // A destination with no files has no columns to keep, so its first run chooses freely.
        let drift = before.fields.as_ref().map_or(DriftPolicy::Rewrite, |_| options.drift);
        let kept = if drift == DriftPolicy::Rewrite { Vec::new() } else { self.with_pins(before.fields().to_vec())? };
        let ExistingTable { field_stats, mut declared, pins, pin_check, outdated, mut warnings } =
            self.existing_table(drift).await?;
        let mut new = Analysis::new(pin_check, self.decoding.clone());
        let rows = analysis::analyze_log(self.scanner, scope, layout.partitioning, Some(&mut new)).await?;
        new.pin_check.check()?;

        let are_stats_complete = field_stats.is_some();
        let mut all_stats = field_stats.unwrap_or_default();
        all_stats.merge(new.field_stats.clone());
        // A table of rows has its source's newest columns in their order, even those that none of its rows has.
        self.decoding
            .completion
            .iter()
            .for_each(|completion| declared.row.merged_type.merge(completion.newest_columns()));
        declared.merge(&new.declared);
        // Files cannot be brought back from decoded rows to bytes, so once some are decoded they always are.
        declared.parts().into_iter().for_each(|part| part.longs.has_schemas = !part.is_empty());
        let declared_fields = declared.add_to(pins.fields().to_vec());
        let fields = match drift {
            DriftPolicy::KeepColumns => kept,
            DriftPolicy::AddColumns => new.field_stats.choose_fields(declared.add_to(kept), layout),
            DriftPolicy::Rewrite => {
                let fields = all_stats.choose_fields(declared_fields.clone(), layout);
                // Queries find columns by name, so a change of order alone is not worth a rewrite.
                before.fields.clone().filter(|earlier| changes(earlier, &fields).is_empty()).unwrap_or(fields)
            }
        };
        warnings.extend(self.unused_pin_warnings(&new.pin_check));
        let (mut text_paths, known_paths) = (declared.text_paths(), before.declared.text_paths());
        text_paths.retain(|found @ (path, _)| !known_paths.contains(found) && !pins.has_path(path));
        let mixed_paths = all_stats.newly_mixed(&fields, &[before.fields(), &declared_fields]);
        text_paths.extend(mixed_paths.into_iter().map(|path| (path, MIXED_KINDS)));
        warnings.extend(
            text_paths
                .iter()
                .map(|(path, why)| format!("{path:?} {why}, so its column is text; --schema can give it another type")),
        );

        after.declared = declared;
        // A table of latest values is made afresh by each run, so it has nothing to rewrite.
        if options.latest_per_key {
            return Ok(ColumnPlan { fields, rows, rewrites: Vec::new(), warnings });
        }
        let mut rewrites = Vec::new();
        after.listing_digest = None;
        if drift == DriftPolicy::Rewrite {
            let listing_digest = self.destination.listing_digest(layout.partitioning).await?;
            after.listing_digest = Some(listing_digest);
            rewrites = self.files_to_rewrite(&fields, &outdated, listing_digest).await?;
        }
        (after.field_stats, after.pins) = (are_stats_complete.then_some(all_stats), pins);
        if !options.pins.fields().is_empty() {
            after.pin_check = new.pin_check;
        }
        Ok(ColumnPlan { fields, rows, rewrites, warnings })
    }

    /// Warns of the pins that no record has a value for, unless an earlier run has checked the same pins.
    fn unused_pin_warnings(&self, pin_check: &PinCheck) -> Vec<String> {
        if pin_check.pins == self.before.pin_check.pins {
            return Vec::new();
        }
        pin_check.unused().map(|path| format!("--schema pins {path:?}, which no record has a value for")).collect()
    }

    /// Returns the earlier files that must be rewritten to have `fields`, with their sizes. It reads no footer if the
    /// columns and the listing are as the last run left them, and no file is `outdated`.
    async fn files_to_rewrite(
        &self,
        fields: &[Field],
        outdated: &[String],
        listing_digest: u64,
    ) -> Result<Vec<(String, u64)>, ExportError> {
        if self.before.listing_digest == Some(listing_digest) && fields == self.before.fields() && outdated.is_empty() {
            return Ok(Vec::new());
        }
        let keys = self.destination.data_files(self.layout.partitioning).await?;
        self.destination.stale_files(&keys, fields, outdated, u64::MAX).await
    }

    /// Gathers what is known of the exported records from the ledger, and reads the files for what the ledger lacks.
    async fn existing_table(&self, drift: DriftPolicy) -> Result<ExistingTable, ExportError> {
        let (before, given) = (self.before, &self.options.pins);
        let is_checked = before.pin_check.pins == *given;
        let mut table = ExistingTable {
            field_stats: before.field_stats.clone().or(before.fields.is_none().then(FieldStats::default)),
            declared: before.declared.clone(),
            pins: given.over(&before.pins).map_err(|error| self.schema_conflict(error))?,
            pin_check: if is_checked { before.pin_check.clone() } else { PinCheck::new(given.clone()) },
            outdated: Vec::new(),
            warnings: Vec::new(),
        };
        self.decoding.check_registry(&before.declared)?;
        let has_new_schema = self.decoding.finds_missing_schema(&before.declared)?;
        if before.fields.is_none() || drift != DriftPolicy::Rewrite {
            return Ok(table);
        }
        let is_known = table.field_stats.is_some() && (is_checked || given.fields().is_empty());
        if is_known && !has_new_schema {
            return Ok(table);
        }
        let keys = self.destination.data_files(self.layout.partitioning).await?;
        let mut stored = Analysis::new(PinCheck::new(given.clone()), self.decoding.clone());
        stored.skips_plain_json = table.field_stats.is_some();
        let open = async |key: &str| self.destination.open(key).await;
        table.outdated = analysis::analyze_files(self.scanner, &keys, open, &mut stored).await?;
        table.pin_check = stored.pin_check;
        // A schema counts as missing until no file has a raw record of it. The run that finishes this rewrite may have
        // been given another registry.
        for part in table.declared.parts() {
            part.missing.retain(|_| !table.outdated.is_empty());
            part.longs.reset();
        }
        table.declared.merge(&stored.declared);
        // Statistics in the ledger are preferred: they include files that were moved away, and know how numbers were
        // written.
        if let Some(field_stats) = &mut table.field_stats {
            field_stats.merge(stored.field_stats);
            return Ok(table);
        }
        let mut fields = before.fields().to_vec();
        // Kafka Connect's JSON was split into these two, which no longer have a value once it is decoded.
        fields.retain(|Field { name, .. }| {
            !["schema", "payload"].contains(&&name[..])
                || stored.field_stats.has_field(name)
                || stored.declared.row.is_empty()
        });
        let recovered = stored.field_stats.recover(&fields).map_err(|error| self.schema_conflict(error))?;
        let pins = table.pins.over(&recovered).map_err(|error| self.schema_conflict(error))?;
        if pins != table.pins {
            table.warnings.push(format!("going by its columns, the destination has these pins: {pins}"));
        }
        (table.field_stats, table.pins) = (Some(stored.field_stats), pins);
        Ok(table)
    }

    /// Adds the pinned fields to `existing`, for a run that rewrites nothing and so cannot change a column's type.
    fn with_pins(&self, existing: Vec<Field>) -> Result<Vec<Field>, ExportError> {
        let fields = self.options.pins.add_to(existing.clone()).map_err(|error| self.schema_conflict(error))?;
        if self.options.drift == DriftPolicy::KeepColumns && fields != existing {
            let why = "--schema names fields that the destination has no columns for, which --keep-columns cannot add";
            return Err(ExportError::Refused(why.into()));
        }
        Ok(fields)
    }

    fn schema_conflict(&self, error: SchemaError) -> ExportError {
        let advice = match self.options.drift {
            DriftPolicy::Rewrite => "",
            _ => ", and only a run with neither --keep-columns nor --add-columns rewrites the earlier files",
        };
        ExportError::Refused(format!("--schema does not fit the destination: {error}{advice}; nothing was changed"))
    }
}

/// Describes in words each column that differs between `earlier` and `later`. The order of the columns is ignored.
pub(crate) fn changes(earlier: &[Field], later: &[Field]) -> Vec<String> {
    let [earlier, mut later] = [earlier, later].map(|fields| {
        let mut columns = BTreeMap::new();
        flatten(fields, &mut Vec::new(), &mut columns);
        columns
    });
    let mut changes = Vec::new();
    for (key @ (path, _), old) in &earlier {
        match later.remove(key) {
            Some(new) if new.column != old.column => {
                changes.push(format!("{:?} moves to {:?}", path.join("."), new.column))
            }
            Some(new) if new.kind.is_alike(&old.kind) => {}
            Some(new) if new.kind.to_string() == old.kind.to_string() => {
                changes.push(format!("{:?} goes from nanoseconds to microseconds", path.join(".")));
            }
            Some(new) => changes.push(format!("{:?} goes from {} to {}", path.join("."), old.kind, new.kind)),
            None => changes.push(format!("{:?} loses its column", path.join("."))),
        }
    }
    changes.extend(later.keys().map(|(path, _)| format!("{:?} is new", path.join("."))));
    changes
}

/// Adds `fields` and all the fields nested in them to `columns`, by path.
fn flatten<'a>(fields: &'a [Field], path: &mut Vec<&'a str>, columns: &mut BTreeMap<(Vec<&'a str>, bool), &'a Field>) {
    for field in fields {
        path.push(&field.name);
        columns.insert((path.clone(), field.is_from_decoder), field);
        flatten(field.kind.inner_fields().unwrap_or_default(), path, columns);
        path.pop();
    }
}
