//! `siltlog transaction`: lists and aborts transactions.

use std::io::stdout;

use anyhow::{Context, Result};
use siltlog_admin::{AdminError, AdminOperation, TransactionReport};
use siltlog_metadata::{Partition, State};
use siltlog_reader::{OffsetSpec, Reader};
use siltlog_records::follow::{BlockedPartition, blocked_partitions};
use siltlog_store::Access;

use crate::preview;
use crate::store::{MEMORY_BYTES, StoreArgs, admin};
use crate::terminal::{confirm, count, escape_name, note, or_dash, print_json, table};
use crate::values::show_span;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the transactional ids, those with the oldest open transaction first
    List {
        #[arg(long)]
        json: bool,
    },
    /// Abort an open transaction without waiting for its timeout, so that readers can go on
    Abort {
        transactional_id: String,
        /// Do not ask for confirmation
        #[arg(short, long)]
        yes: bool,
    },
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    match command {
        Command::List { json } => list(store, json).await,
        Command::Abort { transactional_id, yes } => abort(store, &transactional_id, yes).await,
    }
}

async fn list(store: &StoreArgs, json: bool) -> Result<()> {
    let manifest = store.manifest(Access::Read).await?;
    let reports = TransactionReport::all(&manifest.snapshot(), manifest.host().now_ms());
    if json {
        return print_json(&reports);
    }
    let rows = reports.iter().map(|report| {
        format!(
            "{}\t{:?}\t{}\t{}\t{}\t{}\t{}\t{}",
            escape_name(&report.transactional_id),
            report.state,
            report.producer_id,
            report.producer_epoch,
            or_dash(report.open_seconds.map(show_span)),
            show_span(report.timeout_seconds),
            report.partitions.len(),
            report.records
        )
    });
    let header = "TRANSACTIONAL ID\tSTATE\tPRODUCER\tEPOCH\tOPEN FOR\tTIMEOUT\tPARTITIONS\tRECORDS".to_owned();
    Ok(table(stdout(), [header].into_iter().chain(rows))?)
}

async fn abort(store: &StoreArgs, id: &str, yes: bool) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let state = manifest.snapshot();
    let transaction = state
        .transaction(id)
        .with_context(|| format!("there is no transactional id {id:?}; see `siltlog transaction list`"))?;
    anyhow::ensure!(transaction.is_open(), AdminError::NoOpenTransaction(id.to_owned()));
    let (admin, reader) = (admin(&manifest), Reader::new(manifest.clone(), MEMORY_BYTES, None));
    let operation = AdminOperation::AbortTransaction(Box::new(transaction.clone()));
    preview::show(&admin, &reader, &operation).await?;
    confirm("Abort the transaction?", yes)?;
    let outcome = admin.perform(&reader, &operation).await;
    manifest.finish_background_writes().await;
    outcome?;
    note(format_args!("aborted the transaction of {id:?}"));
    Ok(())
}

/// Warns if an open transaction makes a command that reads committed records stop before `until` in any of
/// `partitions`.
pub fn warn_if_open<'a>(
    state: &State,
    partitions: impl Iterator<Item = (u32, &'a Partition)>,
    until: Option<OffsetSpec>,
) {
    let blocked = blocked_partitions(partitions, until);
    let Some((BlockedPartition { partition, stable_offset, producer_id }, others)) = blocked.split_first() else {
        return;
    };
    let id = state.transaction_of(*producer_id).map_or("", |transaction| &transaction.id);
    let others = (!others.is_empty()).then(|| format!(", and early in {} too", count(others.len(), "more partition")));
    note(format_args!(
        "warning: stopping at offset {stable_offset} of partition {partition}, where the transaction of {id:?} is still \
         open{}; see `siltlog transaction list`",
        others.unwrap_or_default()
    ));
}
