//! The metrics of Iceberg tables.

use prometheus::Registry;
use siltlog_admin::tables::TableSummary;
use siltlog_metadata::State;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::tables::Table;

use super::registry::gauges;

/// A gauge's name, its help, and its value for a table.
type TableGauge = (&'static str, &'static str, fn(&Table) -> f64);

/// These need only the state, so a table's problem still shows while the store is unreachable.
const FROM_STATE: [TableGauge; 9] = [
    ("table_problem", "1 if a table cannot go on, and 0 otherwise.", |table| table.problem.is_some().into()),
    ("table_rows", "The number of a table's rows.", |table| table.progress.rows as f64),
    ("table_bytes", "The size of the files of a table's current snapshot.", |table| table.progress.bytes as f64),
    ("table_data_files", "The data files of a table's current snapshot.", |table| table.progress.data_files as f64),
    ("table_delete_files", "The delete files of a table's current snapshot.", |table| {
        table.progress.delete_files as f64
    }),
    ("table_raw_records", "Records whose values could not be given columns.", |table| {
        table.progress.raw_records as f64
    }),
    ("table_missed_offsets", "Offsets that left the topic before the table had read them.", |table| {
        table.progress.missed_offsets as f64
    }),
    ("table_last_commit_timestamp_seconds", "The time of a table's newest commit, or 0 before the first.", |table| {
        table.progress.committed_ms as f64 / 1000.0
    }),
    ("table_interval_seconds", "How long a table lets new records gather before it commits them.", |table| {
        table.definition.settings.every_ms as f64 / 1000.0
    }),
];

/// Adds the series of the tables that the user may describe. `summaries` has the tables' lag, if that could be worked
/// out.
pub(super) fn add_tables(
    registry: &Registry,
    authorizer: &Authorizer,
    state: &State,
    summaries: Option<&[TableSummary]>,
) {
    let is_visible = |table: &&Table| !table.is_deleted && authorizer.check_table(Describe, state, table).is_ok();
    let visible = Vec::from_iter(state.tables().filter(is_visible));
    for (name, help, value_of) in FROM_STATE {
        let gauge = gauges(registry, name, help, &["table"]);
        visible.iter().for_each(|table| gauge.with_label_values(&[&table.definition.name]).set(value_of(table)));
    }

    let help = "Committed records of its topic that a table does not have yet.";
    let records = gauges(registry, "table_lag_records", help, &["table"]);
    let help = "How long ago the oldest record that a table lacks was written, or 0 if it has all.";
    let seconds = gauges(registry, "table_lag_seconds", help, &["table"]);
    // The summaries may be older than the state, so a table is found by its id and not by its name.
    for summary in summaries.unwrap_or_default() {
        if state.any_table(summary.id).filter(is_visible).is_some() {
            records.with_label_values(&[&summary.name]).set(summary.lag as f64);
            seconds.with_label_values(&[&summary.name]).set(summary.lag_seconds);
        }
    }

    let set = |name, help, value| gauges(registry, name, help, &[]).with_label_values::<&str>(&[]).set(value);
    let help = "1 if the tables' lag could be worked out, and 0 if its series are missing.";
    set("tables_reported", help, summaries.is_some().into());
    let help = "Tables whose series are missing, because the user may not describe their topics.";
    set("tables_hidden", help, (state.tables().count() - visible.len()) as f64);
}
