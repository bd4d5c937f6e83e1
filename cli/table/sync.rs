//! `siltlog table sync`: brings tables up to date, and says what that took. The other commands that write a table's
//! files do so through this module.

use anyhow::{Result, bail};
use serde::Serialize;
use siltlog_admin::tables::TableAdminError;
use siltlog_manifest::Manifest;
use siltlog_metadata::tables::Table;
use siltlog_metadata::{State, TableId};
use siltlog_tables::{SyncOptions, SyncSummary, TableSyncer};

use super::OpenStore;
use crate::parquet_flags::ResourceArgs;
use crate::schema_source::open_registry;
use crate::store::StoreArgs;
use crate::terminal::{self, count, explain, note, size};

/// Bring tables up to date and do their upkeep, then exit
#[derive(clap::Args)]
#[command(
    after_help = "A node with the compactor role does the same by itself. It is safe beside such nodes, and may \
be stopped at any moment. If one table fails, it goes on with the others and exits with 1.

Examples:
  siltlog table sync
  siltlog table sync orders --memory 256MiB --json"
)]
pub struct Args {
    /// Only this table
    name: Option<String>,
    #[command(flatten)]
    pub(super) resources: ResourceArgs,
    /// Print a list with each table's summary as JSON, on stdout
    #[arg(long)]
    json: bool,
}

/// What the sync of one table did. The field names are part of the product's interface.
#[derive(Serialize)]
pub struct SyncOutcome {
    name: String,
    /// The table had been deleted, so the sync only removed its files.
    deleted: bool,
    #[serde(flatten)]
    summary: Option<SyncSummary>,
    /// Why the table cannot go on. The sync may have committed some records first.
    problem: Option<String>,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let options = || sync_options_within(store, &args.resources);
    let open = OpenStore::for_sync(store, &options()?).await?;
    let state = open.manifest.snapshot();
    let outcomes = match &args.name {
        Some(name) => vec![SyncOutcome::of(&open.manifest, options()?, find_even_if_deleted(&state, name)?).await],
        None => sync_all(&open.manifest, options).await?,
    };
    open.close(Ok(())).await?;
    let printed = if args.json {
        terminal::print_json(&outcomes)
    } else {
        outcomes.iter().filter_map(SyncOutcome::describe).for_each(note);
        if outcomes.is_empty() {
            note("there are no tables; `siltlog table create` makes one");
        }
        Ok(())
    };
    // A problem is reported before any error from printing, because a closed pipe would end the command with success.
    match &Vec::from_iter(outcomes.iter().filter_map(SyncOutcome::problem))[..] {
        [] => printed,
        [problem] => bail!("{problem}"),
        problems => bail!("{} failed:\n  {}", count(problems.len(), "table"), problems.join("\n  ")),
    }
}

/// The options of a sync that has the whole process and `memory_bytes` to itself.
pub fn sync_options(store: &StoreArgs, memory_bytes: u64) -> SyncOptions {
    let mut options = SyncOptions::for_command(memory_bytes.max(siltlog_export::MIN_MEMORY_BYTES as u64) as usize);
    options.instance_credentials = store.instance_credentials;
    options.open_registry = Some(open_registry());
    options
}

pub(super) fn sync_options_within(store: &StoreArgs, resources: &ResourceArgs) -> Result<SyncOptions> {
    let mut options = sync_options(store, resources.memory);
    options.temp_dir = resources.temp_dir()?;
    Ok(options)
}

/// Syncs every table in turn, and removes the files of deleted ones. One table's failure does not stop the others.
pub async fn sync_all(manifest: &Manifest, options: impl Fn() -> Result<SyncOptions>) -> Result<Vec<SyncOutcome>> {
    let mut outcomes = Vec::new();
    for table in manifest.snapshot().all_tables() {
        outcomes.push(SyncOutcome::of(manifest, options()?, table).await);
    }
    Ok(outcomes)
}

/// Syncs one table under a progress bar, and prints its warnings.
pub(super) async fn sync_one(manifest: &Manifest, mut options: SyncOptions, table: TableId) -> Result<SyncSummary> {
    let name = manifest.snapshot().any_table(table).map(|table| table.definition.name.clone()).unwrap_or_default();
    let (progress, watcher) = terminal::progress_watcher();
    options.watcher = Some(watcher);
    let syncer = TableSyncer::new(manifest.clone(), options);
    let outcome = tokio::select! {
        outcome = syncer.sync(table) => outcome,
        error = manifest.failed() => Err(error.into()),
    };
    progress.finish_and_clear();
    let summary = outcome?;
    summary.warnings.iter().for_each(|warning| note(format_args!("warning: table {name}: {warning}")));
    Ok(summary)
}

/// Finds a live table, or a deleted one whose files are still to be removed.
pub(super) fn find_even_if_deleted<'a>(state: &'a State, name: &str) -> Result<&'a Table, TableAdminError> {
    let table = state.table_named_like(name).filter(|table| table.definition.name == name);
    table.ok_or_else(|| TableAdminError::NoSuchTable(name.to_owned()))
}

impl SyncOutcome {
    async fn of(manifest: &Manifest, options: SyncOptions, table: &Table) -> Self {
        let outcome = sync_one(manifest, options, table.definition.id).await;
        // A sync can do all that there is to do and still leave a problem, as when the topic's name has been reused.
        let reported = || manifest.snapshot().any_table(table.definition.id)?.problem.clone();
        let problem = outcome.as_ref().err().map(explain).or_else(reported);
        Self { name: table.definition.name.clone(), deleted: table.is_deleted, summary: outcome.ok(), problem }
    }

    /// Why the sync failed, with the table's name.
    pub fn problem(&self) -> Option<String> {
        self.problem.as_ref().map(|problem| format!("table {}: {problem}", self.name))
    }

    /// One line that says what the sync did, unless it failed.
    pub fn describe(&self) -> Option<String> {
        let (name, summary) = (&self.name, self.summary.as_ref().filter(|_| self.problem.is_none())?);
        if self.deleted {
            return Some(format!("removed {} of the deleted table {name}", count(summary.deleted_files, "file")));
        }
        let parts = [
            (summary.records, format!("read {}", count(summary.records, "record"))),
            (summary.erased_rows, format!("erased {}", count(summary.erased_rows, "row"))),
            (summary.expired_rows, format!("expired {}", count(summary.expired_rows, "row"))),
            (summary.rewritten_files, format!("rewrote {}", count(summary.rewritten_files, "file"))),
            (
                summary.written_files,
                format!("wrote {} ({})", count(summary.written_files, "file"), size(summary.written_bytes)),
            ),
            (summary.deleted_files, format!("deleted {}", count(summary.deleted_files, "old file"))),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter(|(amount, _)| *amount > 0).map(|(_, part)| part));
        Some(if parts.is_empty() {
            format!("table {name} is up to date")
        } else {
            format!("table {name}: {}", parts.join(", "))
        })
    }
}
