//! `siltlog upgrade`: raises the store's format level.

use anyhow::Result;
use siltlog_admin::{ExecutionMode, UpgradeReport};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::FormatLevel;
use siltlog_store::Access;

use crate::store::{StoreArgs, admin};
use crate::terminal::{self, note};

/// Raise the store to this version's format level, once every node and command runs this version
#[derive(clap::Args)]
#[command(
    after_help = "It refuses while an older writer is listed. Readers, compactors and commands are not listed, so \
replace them first: an older one stops at the raised store, and says \"upgrade\". The level cannot be lowered again.

Examples:
  siltlog upgrade --dry-run
  siltlog upgrade"
)]
pub struct Args {
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let (access, mode) =
        if args.dry_run { (Access::Read, ExecutionMode::DryRun) } else { (Access::Write, ExecutionMode::Commit) };
    let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(access) };
    let manifest = Manifest::open(store.open(access).await?, options).await?;
    let outcome = admin(&manifest).upgrade(mode).await;
    manifest.finish_background_writes().await;
    let upgrade @ UpgradeReport { from_level, to_level } = outcome?;
    if args.json {
        return terminal::print_json(&upgrade);
    }
    note(match (from_level == to_level, args.dry_run) {
        (true, _) => format!("the store is already at format level {to_level}, the newest that this version reads"),
        (false, true) => format!(
            "the store would go from format level {from_level} to {to_level}, after which older versions cannot open it"
        ),
        (false, false) => format!("raised the store from format level {from_level} to {to_level}"),
    });
    if from_level == FormatLevel::FIRST {
        note(
            "From level 2 on, the compactor rewrites history once to repack it, except in topics with siltlog.repack=false.",
        );
    }
    Ok(())
}
