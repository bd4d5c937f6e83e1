//! `siltlog transaction`.

use std::io::stdout;

use anyhow::{Context, Result};
use siltlog_admin::{AdminError, AdminOperation, TransactionReport};
use siltlog_metadata::{Partition, State};
use siltlog_reader::{Place, Reader};
use siltlog_store::Access;

use crate::preview;
use crate::store::{MEMORY_BYTES, StoreArgs, admin};
use crate::terminal::{confirm, count, note, or_dash, plain, print_json, table};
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
        /// Do not ask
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
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let mut reports = Vec::from_iter(state.transactions().map(|one| TransactionReport::new(&state, one, now_ms)));
    reports.sort_by(|a, b| b.open_seconds.unwrap_or(-1.0).total_cmp(&a.open_seconds.unwrap_or(-1.0)));
    if json {
        return print_json(&reports);
    }
    let rows = reports.iter().map(|one| {
        format!(
            "{}\t{:?}\t{}\t{}\t{}\t{}\t{}\t{}",
            plain(&one.transactional_id),
            one.state,
            one.producer_id,
            one.producer_epoch,
            or_dash(one.open_seconds.map(show_span)),
            show_span(one.timeout_seconds),
            one.partitions.len(),
            one.records
        )
    });
    let header = "TRANSACTIONAL ID\tSTATE\tPRODUCER\tEPOCH\tOPEN FOR\tTIMEOUT\tPARTITIONS\tRECORDS".to_owned();
    Ok(table(stdout(), [header].into_iter().chain(rows))?)
}

async fn abort(store: &StoreArgs, id: &str, yes: bool) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let state = manifest.snapshot();
    let transactor = state
        .transaction(id)
        .with_context(|| format!("there is no transactional id {id:?}; see `siltlog transaction list`"))?;
    anyhow::ensure!(transactor.is_open(), AdminError::NoOpenTransaction(id.to_owned()));
    let (admin, reader) = (admin(&manifest), Reader::new(manifest.clone(), MEMORY_BYTES, None));
    let operation = AdminOperation::AbortTransaction(Box::new(transactor.clone()));
    preview::show(&admin, &reader, &operation).await?;
    confirm("Abort the transaction?", yes)?;
    let outcome = admin.perform(&reader, &operation).await;
    manifest.close().await;
    outcome?;
    note(format_args!("aborted the transaction of {id:?}"));
    Ok(())
}

/// For a command that reads committed records to the end, and so stops short of what these partitions hold.
pub fn warn_if_open<'a>(state: &State, partitions: impl Iterator<Item = (u32, &'a Partition)>, until: Option<Place>) {
    let reaches = |partition: &Partition| match until {
        Some(Place::Start) => false,
        Some(Place::Offset(until)) => until > partition.stable_offset(),
        _ => true,
    };
    let partitions = partitions.filter(|(_, partition)| reaches(partition));
    let held: Vec<_> =
        partitions.filter_map(|(index, one)| Some((index, one, one.open_transactions().first()?))).collect();
    let Some((index, partition, open)) = held.first() else { return };
    let id = state.transaction_of(open.producer_id).map_or("", |transactor| &transactor.id);
    let others = (held.len() > 1).then(|| format!(", and early in {} too", count(held.len() - 1, "more partition")));
    note(format_args!(
        "warning: stopping at offset {} of partition {index}, where the transaction of {id:?} is still open{}; see `siltlog \
         transaction list`",
        partition.stable_offset(),
        others.unwrap_or_default()
    ));
}
