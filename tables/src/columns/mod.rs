//! Chooses a table's columns as its records come.
//!
//! The types are those that an export of all the records would have. But people have written queries against a table,
//! so a column is never renamed. Columns are dropped only if their names have turned out to be data, such as ids.

mod merge;

use std::collections::BTreeMap;

use arrow_schema::TimeUnit;
use serde::{Deserialize, Serialize};
use siltlog_export::analysis::Analysis;
use siltlog_export::latest::RowCompletion;
use siltlog_export::table::{
    CHANGE, DECODED_KEY, DeclaredTypes, FAR_TIMESTAMP, Field, FieldStats, MIXED_KINDS, RestCounts, RowChange,
    RowCounts, SCHEMA_ID, SCHEMA_NAME, TOMBSTONE, TableEncoder, TableLayout, arrow_schema, count_columns,
};
use siltlog_export::{ExportError, MAX_COLUMNS, Partitioning, Pins, ValueMode};

use self::merge::ColumnMerge;
use crate::iceberg::Schema;
use crate::storage::DataFile;

/// A table's columns, and what its records have shown of their fields.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TableColumns {
    fields: Vec<Field>,
    /// The ids of the columns that new files have. A few of those are not published.
    schema: Schema,
    pub last_column_id: i32,
    field_stats: FieldStats,
    pub declared: DeclaredTypes,
    pub pins: Pins,
    /// How many rows the statistics cover.
    row_count: u64,
    /// For each field that has become text, by its path, the value of `row_count` when it last did.
    widened_at: BTreeMap<String, u64>,
    /// The value of `row_count` when columns were last dropped.
    dropped_at: u64,
    has_far_timestamps: bool,
    /// How many values of each field, by its path, have been written only to `_rest`.
    rest_counts: BTreeMap<String, u64>,
    /// Where one value is that could not be decoded, and why.
    pub undecoded_example: Option<String>,
}

/// The earlier files that must be rewritten after a change of columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StaleFiles {
    None,
    /// A new column is for a field whose earlier values are in `_rest`.
    WithRest,
    /// A column has another type, or has gone.
    All,
}

pub(crate) const TIMESTAMP: &str = "_kafka_timestamp";
const PREFIX: &str = "_kafka_";
/// The names of Iceberg's metadata columns, and of the fields that a table may be partitioned by.
const ICEBERG_NAMES: [&str; 15] = [
    "_file",
    "_pos",
    "_deleted",
    "_spec_id",
    "_partition",
    "_row_id",
    "_last_updated_sequence_number",
    "_change_type",
    "_change_ordinal",
    "_commit_snapshot_id",
    "_content_offset",
    "_content_size_in_bytes",
    "_kafka_timestamp_day",
    "_kafka_timestamp_hour",
    "_kafka_timestamp_month",
];
/// A table keeps fewer than this many columns that an export would not have.
const MAX_RARE_COLUMNS: usize = 100;
/// A warning names at most this many fields.
const SHOWN_FIELDS: usize = 10;

impl TableColumns {
    /// The columns of a table without rows. Those that `earlier` has too keep their ids.
    pub fn first(pins: Pins, earlier: Self) -> Self {
        let mut columns = Self { schema: earlier.schema, last_column_id: earlier.last_column_id, ..Self::default() };
        columns.evolve(Analysis::new(Default::default(), Default::default()), 0, pins, None);
        columns
    }

    /// Takes in the analysis of `row_count` new rows, and gives the table the columns that it needs for them.
    pub fn evolve(&mut self, new: Analysis, row_count: u64, pins: Pins, changes: Option<&RowCompletion>) -> StaleFiles {
        let earlier_stats = self.field_stats.clone();
        self.field_stats.merge(new.field_stats);
        self.row_count += row_count;
        // A table of rows has its source's newest columns in their order, even those that none of its rows has.
        changes.iter().for_each(|changes| self.declared.row.merged_type.merge(changes.newest_columns()));
        self.declared.merge(&new.declared);
        // Rows cannot be brought back to bytes, so once some are decoded they always are.
        self.declared.parts().into_iter().for_each(|part| part.longs.has_schemas = !part.is_empty());
        if pins != self.pins {
            (self.pins, self.widened_at) = (pins, BTreeMap::new());
        }
        let mut chosen = self.field_stats.choose_fields(self.declared_fields(), &layout());
        chosen.extend(changes.map(|_| RowChange::field()));

        let has_dropped = self.drop_rare_columns(&chosen);
        // A field on the border between two types would otherwise have the table rewritten in every sync.
        let may_narrow = |path: &str| self.widened_at.get(path).is_none_or(|at| self.row_count >= 2 * at);
        let merged = ColumnMerge::run(&mut self.fields, &chosen, &reserved_names(), &may_narrow);
        self.widened_at.extend(merged.widened.into_iter().map(|path| (path, self.row_count)));
        self.schema = self.schema.evolve(&self.arrow_schema(), &mut self.last_column_id);
        let had_values = |(path, is_nested): &(Vec<&str>, bool)| earlier_stats.may_fill(path, *is_nested);
        let stale = match merged.is_retyped || has_dropped {
            true => StaleFiles::All,
            false if merged.added.iter().any(had_values) => StaleFiles::WithRest,
            false => return StaleFiles::None,
        };
        // The rewrite counts these again.
        self.rest_counts.clear();
        stale
    }

    /// Drops the columns that are not among `chosen`, if they are many or if they leave no room for those that are.
    /// That is done at most once each time the rows double, since it takes a rewrite.
    fn drop_rare_columns(&mut self, chosen: &[Field]) -> bool {
        let kept = merge::only_chosen(&self.fields, chosen);
        let rare_count = count_columns(&self.fields) - count_columns(&kept);
        let is_due = rare_count >= MAX_RARE_COLUMNS || rare_count + count_columns(chosen) > MAX_COLUMNS;
        if rare_count == 0 || !is_due || self.row_count < 2 * self.dropped_at {
            return false;
        }
        (self.fields, self.dropped_at) = (kept, self.row_count);
        true
    }

    /// Takes in an analysis of all the stored rows, which was made because a missing schema has turned up.
    pub fn add_stored(&mut self, stored: Analysis) {
        for part in self.declared.parts() {
            part.missing.clear();
            part.longs.reset();
        }
        self.declared.merge(&stored.declared);
        self.field_stats.merge(stored.field_stats);
        self.undecoded_example = None;
    }

    /// Forgets what only erased rows, whose statistics are `erased`, have shown. The columns stay, since queries name
    /// them.
    pub fn forget(&mut self, erased: &FieldStats) {
        for path in self.field_stats.forget(erased) {
            self.rest_counts.remove(&path);
        }
        self.undecoded_example = None;
    }

    /// Takes in what became of the values of some rows that have been written.
    pub fn add_counts(&mut self, counts: RowCounts) {
        self.has_far_timestamps |= counts.far_timestamps > 0;
        self.undecoded_example = counts.undecoded_example.or(self.undecoded_example.take());
        let mut rest_counts = RestCounts(std::mem::take(&mut self.rest_counts));
        rest_counts.merge(counts.rest_counts);
        self.rest_counts = rest_counts.0;
    }

    pub fn encoder(&self) -> Result<TableEncoder, ExportError> {
        let schema = self.schema.add_ids_to(&self.arrow_schema());
        Ok(TableEncoder::with_schema(ValueMode::Auto, self.fields.clone(), schema, false)?)
    }

    /// The columns that queries see. Every file has the others too, so that one reader serves exports and tables.
    pub fn published_schema(&self, is_upsert: bool) -> Schema {
        let hidden = [is_upsert.then_some(TOMBSTONE), (!self.has_far_timestamps).then_some(FAR_TIMESTAMP)];
        self.schema.without(&Vec::from_iter(hidden.into_iter().flatten()))
    }

    /// How many of a file's rows have a value in one of the columns that every table has.
    pub fn value_count(&self, file: &DataFile, column: &str) -> Option<u64> {
        file.value_count(self.schema.id_of(column)?)
    }

    /// The least and the greatest timestamp in a file, in milliseconds.
    pub fn times_ms(&self, file: &DataFile) -> Option<[i64; 2]> {
        let micros = file.long_bounds(self.schema.id_of(TIMESTAMP)?)?;
        Some([micros.start(), micros.end()].map(|micros| micros.div_euclid(1000)))
    }

    pub fn warnings(&self) -> Vec<String> {
        let renamed = self.fields.iter().filter(|field| field.name != field.column).take(SHOWN_FIELDS);
        let mut warnings = Vec::from_iter(
            renamed.map(|Field { name, column, .. }| format!("the field {name:?} is in the column {column:?}")),
        );
        let mixed = self.field_stats.newly_mixed(&self.fields, &[&self.declared_fields()]);
        let text = self.declared.text_paths().into_iter().chain(mixed.into_iter().map(|path| (path, MIXED_KINDS)));
        warnings.extend(
            text.filter(|(path, _)| !self.pins.has_path(path))
                .take(SHOWN_FIELDS)
                .map(|(path, why)| format!("{path:?} {why}, so its column is text; --schema can give it another type")),
        );
        let mut rest = Vec::from_iter(&self.rest_counts);
        rest.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let mut shown =
            Vec::from_iter(rest.iter().take(SHOWN_FIELDS).map(|(path, count)| format!("{count} of {path:?}")));
        shown.extend((rest.len() > SHOWN_FIELDS).then(|| "others".into()));
        if !shown.is_empty() {
            warnings.push(format!("some values fit no column, and are only in _rest: {}", shown.join(", ")));
        }
        warnings
    }

    /// The fields whose types do not depend on inference.
    fn declared_fields(&self) -> Vec<Field> {
        self.declared.add_to(self.pins.fields().to_vec())
    }

    fn arrow_schema(&self) -> arrow_schema::Schema {
        arrow_schema(ValueMode::Auto, &self.fields, &layout().prefix, TimeUnit::Microsecond)
    }
}

/// A table's folders are not columns, whatever its partitioning is.
fn layout() -> TableLayout {
    TableLayout { partitioning: Partitioning::None, prefix: PREFIX.parse().expect("it is a valid prefix") }
}

/// The names that no field's column may have. The decoders' columns are among them even before the table needs those.
fn reserved_names() -> Vec<String> {
    let others = [SCHEMA_ID, SCHEMA_NAME, DECODED_KEY, CHANGE].into_iter().chain(ICEBERG_NAMES);
    layout().reserved_names().into_iter().chain(others.map(String::from)).collect()
}
