//! `siltlog table list` and `describe`: print what is known of tables, and how to query them.

use std::io::{Write, stdout};

use anyhow::Result;
use siltlog_admin::tables::{TableAccess, TableDescription, TableOrder, TablePeriod, TableSummary, query_examples};
use siltlog_store::Access;

use super::OpenStore;
use crate::store::StoreArgs;
use crate::terminal::{self, escape_name, note, or_dash, size, table};
use crate::values::{show_span, show_time};

/// Show a table's settings, size, lag and columns, and the lines that query it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog table describe orders
  siltlog table describe orders --catalog http://localhost:8080/iceberg")]
pub struct DescribeArgs {
    name: String,
    /// Show the lines that query the table through a node's catalog at this URL, and not by its path
    #[arg(long, value_name = "URL", conflicts_with = "json")]
    catalog: Option<String>,
    #[arg(long)]
    json: bool,
}

pub async fn list(store: &StoreArgs, json: bool) -> Result<()> {
    let open = OpenStore::new(store, Access::Read).await?;
    let tables = open.admin.list_tables(&open.reader).await?;
    for deleted in open.manifest.snapshot().all_tables().filter(|table| table.is_deleted) {
        let cause = deleted.problem.as_ref().map(|problem| format!(": {}", escape_name(problem))).unwrap_or_default();
        note(format_args!("the files of the deleted table {} are still to be removed{cause}", deleted.definition.name));
    }
    if json {
        return terminal::print_json(&tables);
    }
    let rows = tables.iter().map(|table| {
        let TableSummary { name, topic, rows, lag, .. } = table;
        let kind = if table.upsert { "upsert" } else { "append" };
        let (bytes, behind) = (size(table.bytes), show_span(table.lag_seconds));
        format!("{name}\t{topic}\t{kind}\t{rows}\t{bytes}\t{lag}\t{behind}\t{}", status(table))
    });
    let header = "NAME\tTOPIC\tKIND\tROWS\tSTORED\tLAG\tBEHIND\tSTATUS".to_owned();
    Ok(table(stdout(), [header].into_iter().chain(rows))?)
}

fn status(table: &TableSummary) -> &'static str {
    match table {
        TableSummary { problem: Some(_), .. } => "problem",
        TableSummary { topic_deleted: true, .. } => "topic deleted",
        TableSummary { version: 0, .. } => "new",
        _ => "ok",
    }
}

pub async fn describe(store: &StoreArgs, args: DescribeArgs) -> Result<()> {
    let open = OpenStore::new(store, Access::Read).await?;
    let description = open.admin.describe_table(&open.reader, &args.name).await?;
    if args.json {
        return terminal::print_json(&description);
    }
    let mut rows = overview(&description);
    if !description.columns.is_empty() {
        rows.push("\nCOLUMN\tTYPE".into());
        let columns = description.columns.iter();
        rows.extend(columns.map(|column| format!("{}\t{}", escape_name(&column.name), escape_name(&column.kind))));
    }
    if !description.partitions.is_empty() {
        rows.push("\nPARTITION\tSTART\tNEXT\tEND\tLAG".into());
        rows.extend(description.partitions.iter().map(|partition| {
            let offsets = format!("{}\t{}\t{}", partition.start_offset, partition.next_offset, partition.end_offset);
            format!("{}\t{offsets}\t{}", partition.partition, partition.lag)
        }));
    }
    table(stdout(), rows)?;
    if description.metadata_location.is_some() {
        let needs_login = open.manifest.snapshot().access().users().next().is_some();
        let access = match &args.catalog {
            Some(url) => TableAccess::Catalog { url, needs_login },
            None => TableAccess::Path { location: &description.summary.location },
        };
        queries(&args.name, access).iter().try_for_each(|line| writeln!(stdout(), "{line}"))?;
    }
    Ok(())
}

/// The rows that give a table's settings and figures. Those that tell of trouble come last, and only if there is any.
fn overview(description: &TableDescription) -> Vec<String> {
    let table = &description.summary;
    let span = |span_ms: i64| show_span(span_ms as f64 / 1000.0);
    let kind = match table.order_by {
        None => "append",
        Some(TableOrder::Offset) => "upsert, ordered by offset",
        Some(TableOrder::Time) => "upsert, ordered by time",
    };
    let period = match table.partition_by {
        TablePeriod::Day => "day",
        TablePeriod::Hour => "hour",
        TablePeriod::Month => "month",
        TablePeriod::None => "none",
    };
    let age = if table.lag > 0 { format!(", {} behind", show_span(table.lag_seconds)) } else { String::new() };
    let mut rows = vec![
        format!("Name\t{}", table.name),
        format!("Topic\t{}{}", table.topic, if table.topic_deleted { " (deleted)" } else { "" }),
        format!("Kind\t{kind}"),
        format!("Partitioned by\t{period}"),
        format!("Location\t{}", escape_name(&table.location)),
        format!("Metadata\t{}", or_dash(description.metadata_location.as_deref().map(escape_name))),
        format!("Commits every\t{}", span(table.every_ms)),
        format!("Keeps rows\t{}", table.retention_ms.map_or("forever".into(), span)),
        format!("Keeps snapshots\t{} ({} now)", span(table.keep_snapshots_ms), description.snapshots),
    ];
    rows.extend(table.registry.as_deref().map(|url| format!("Registry\t{}", escape_name(url))));
    rows.extend([
        format!("Last commit\t{}", or_dash(table.committed_at.map(show_time))),
        format!("Rows\t{}", table.rows),
        format!("Stored\t{}", size(table.bytes)),
        format!("Files\t{} of data, {} of deletes", table.data_files, table.delete_files),
        format!("Lag\t{}{age}", table.lag),
    ]);
    let counts = [
        ("Raw records", table.raw_records, "their values have no columns, and are in _value"),
        ("Missed offsets", table.missed_offsets, "they left the topic before the table had read them"),
    ];
    let counts = counts.into_iter().filter(|(_, count, _)| *count > 0);
    rows.extend(counts.map(|(label, count, meaning)| format!("{label}\t{count} ({meaning})")));
    rows.extend(description.warnings.iter().map(|warning| format!("Warning\t{}", escape_name(warning))));
    rows.extend(table.problem.as_deref().map(|problem| format!("Problem\t{}", escape_name(problem))));
    rows
}

/// The lines that query a table, under a heading for each engine. They are not indented, so that Python takes them.
pub(super) fn queries(name: &str, access: TableAccess<'_>) -> Vec<String> {
    query_examples(name, access).iter().map(|example| format!("\nIn {}:\n{}", example.engine, example.code)).collect()
}
