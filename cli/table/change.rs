//! `siltlog table alter`, `rebuild` and `delete`. Each shows what would be lost, and asks before it loses anything.

use std::time::Duration;

use anyhow::{Context, Result};
use siltlog_admin::tables::{SettingsChange, TableOperation, TablePreview, find_table};
use siltlog_store::Access;
use siltlog_tables::SyncOptions;

use super::{OpenStore, sync};
use crate::parquet_flags::{ResourceArgs, SchemaArg};
use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal::{confirm, count, note, size};
use crate::values::{self, show_time};

/// Change how often a table commits, how long it keeps rows and snapshots, or the types of its fields
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("change").args(["every", "retention", "keep_snapshots", "schema"]).required(true).multiple(true))]
#[command(after_help = "The change takes effect at the table's next sync.

Examples:
  siltlog table alter orders --every 10s --keep-snapshots 7d
  siltlog table alter orders --retention forever")]
pub struct AlterArgs {
    name: String,
    /// How often a compactor commits new records to the table
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    every: Option<Duration>,
    /// Remove rows whose timestamps are older than this
    #[arg(long, value_name = "DURATION|forever", value_parser = retention)]
    retention: Option<Retention>,
    /// How long old snapshots stay, for time travel and for queries that are running
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    keep_snapshots: Option<Duration>,
    #[command(flatten)]
    schema: SchemaArg,
    /// Do not ask before shortening the retention
    #[arg(short, long)]
    yes: bool,
}

/// Replace a table's rows with the records that its topic still has
#[derive(clap::Args)]
#[command(
    after_help = "Queries see the old rows until the new ones replace them, all at once. Rows whose records have \
left the topic are lost.

Example:
  siltlog table rebuild orders"
)]
pub struct RebuildArgs {
    name: String,
    /// Leave the work to a compactor
    #[arg(long)]
    no_sync: bool,
    #[command(flatten)]
    pub(super) resources: ResourceArgs,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

/// Delete a table and its files; the topic stays as it is
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog table delete orders
  siltlog table delete orders --keep-files")]
pub struct DeleteArgs {
    name: String,
    /// Stop keeping the table, and leave its files. They can still be queried by their path, and `table create` adopts
    /// them
    #[arg(long)]
    keep_files: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

/// How long rows are kept. `None` is for ever.
#[derive(Clone, Copy)]
struct Retention(Option<Duration>);

fn retention(text: &str) -> Result<Retention, String> {
    Ok(Retention(if text == "forever" { None } else { Some(values::duration(text)?) }))
}

pub async fn alter(store: &StoreArgs, args: AlterArgs) -> Result<()> {
    let change = SettingsChange {
        schema: args.schema.pins()?.map(|pins| pins.to_string()),
        every: args.every,
        retention: args.retention.map(|Retention(span)| span),
        keep_snapshots: args.keep_snapshots,
    };
    let (open, name) = (OpenStore::new(store, Access::Write).await?, &args.name);
    let operation = TableOperation::Alter { table: find_table(&open.manifest.snapshot(), name)?.definition.id, change };
    let preview = open.admin.preview_table(&open.reader, &operation).await?;
    if preview.needs_confirmation {
        show(name, &preview);
        confirm("Shorten its retention?", args.yes)?;
    }
    open.close(open.admin.perform_on_table(&operation).await.map_err(Into::into)).await?;
    note(format_args!("altered table {name}; the change takes effect at its next sync"));
    Ok(())
}

pub async fn rebuild(store: &StoreArgs, args: RebuildArgs) -> Result<()> {
    let options = sync::sync_options_within(store, &args.resources)?;
    let open = OpenStore::for_sync(store, &options).await?;
    open.close(rebuild_in(&open, &args, options).await).await
}

async fn rebuild_in(open: &OpenStore, args: &RebuildArgs, options: SyncOptions) -> Result<()> {
    let name = &args.name;
    let table = find_table(&open.manifest.snapshot(), name)?.definition.id;
    let operation = TableOperation::Rebuild { table };
    show(name, &open.admin.preview_table(&open.reader, &operation).await?);
    confirm("Replace its rows with what the topic still has?", args.yes)?;
    open.admin.perform_on_table(&operation).await?;
    if args.no_sync {
        note(format_args!("a compactor will rebuild table {name}, and so does `siltlog table sync`"));
        return Ok(());
    }
    note("rebuilding; if you interrupt this, a compactor or `siltlog table sync` begins it again");
    let synced = sync::sync_one(&open.manifest, options, table).await;
    synced.with_context(|| format!("the rebuild of table {name} failed, and the next sync tries it again"))?;
    let rebuilt = open.admin.describe_table(&open.reader, name).await?.summary;
    note(format_args!("rebuilt table {name}, which has {} ({})", count(rebuilt.rows, "row"), size(rebuilt.bytes)));
    Ok(())
}

pub async fn delete(store: &StoreArgs, args: DeleteArgs) -> Result<()> {
    let options = sync::sync_options(store, MEMORY_BYTES as u64);
    let open = OpenStore::for_sync(store, &options).await?;
    open.close(delete_in(&open, &args, options).await).await
}

async fn delete_in(open: &OpenStore, args: &DeleteArgs, options: SyncOptions) -> Result<()> {
    let (state, name) = (open.manifest.snapshot(), &args.name);
    let table = sync::find_even_if_deleted(&state, name)?;
    let operation = TableOperation::Delete { table: table.definition.id, keep_files: args.keep_files };
    if args.keep_files {
        // The topic's retention stops waiting for the table, so even this step can cost records.
        if !table.is_deleted {
            show(name, &open.admin.preview_table(&open.reader, &operation).await?);
            confirm("Stop keeping it up to date, and leave its files?", args.yes)?;
        }
        open.admin.perform_on_table(&operation).await?;
        note(format_args!("deleted table {name}, and left its files"));
        return Ok(());
    }
    if !table.is_deleted {
        show(name, &open.admin.preview_table(&open.reader, &operation).await?);
        confirm("Delete it and its files for good?", args.yes)?;
        open.admin.perform_on_table(&operation).await?;
    }
    let removed = sync::sync_one(&open.manifest, options, table.definition.id).await.with_context(|| {
        format!(
            "table {name} is deleted, but its files are not. Every sync tries again, until you give up with `siltlog \
             table delete {name} --keep-files`"
        )
    })?;
    note(format_args!("deleted table {name} and {}", count(removed.deleted_files, "file")));
    Ok(())
}

fn show(name: &str, preview: &TablePreview) {
    if let Some(why) = &preview.unreadable {
        note(format_args!("warning: these figures may be out of date, because the table cannot be read: {why}"));
    }
    note(format_args!("table {name} holds {} ({})", count(preview.rows, "row"), size(preview.bytes)));
    if let Some(time_ms) = preview.expires_before {
        note(format_args!("rows dated before {} will go", show_time(time_ms)));
    }
    if preview.problem.is_some() {
        note("warning: it has a problem, so it may have rows that the topic lacks");
    }
    match preview.offsets_only_in_table {
        0 if preview.problem.is_some() || preview.unreadable.is_some() => {}
        0 => note("the topic still has every offset that the table has read"),
        offsets => note(format_args!(
            "warning: the topic no longer has {} that the table has read, so their rows cannot be made again",
            count(offsets, "offset")
        )),
    }
}
