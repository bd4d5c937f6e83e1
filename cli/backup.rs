//! `siltlog backup`: adds a point to a backup, or has the store forget a backup.

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use serde_json::json;
use siltlog_backup::{Backup, BackupError, BackupOptions, BackupReport, BackupRun, CopyOptions, KeepPolicy, Point};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{FormatLevel, Request, State};
use siltlog_store::{Access, Host, Location, ProbeDepth, Store};

use crate::permissions;
use crate::store::{COMMAND_TIMEOUT, MEMORY_BYTES, StoreArgs, StoreUrl};
use crate::terminal::{self, count, escape_name, note, size};

/// Add a point to a backup, while everything keeps running
#[derive(clap::Args)]
#[command(
    after_help = "The point has everything that was acknowledged before the command began. Only what the backup \
lacks is copied, and the command may be killed at any moment. Of tables it copies the definitions, and not the files.

Examples:
  siltlog backup --to /mnt/backups/events
  siltlog backup --to s3://backups/events --keep-daily 30
  siltlog restore --from s3://backups/events --list"
)]
pub struct Args {
    /// A directory, or s3://bucket/prefix: new, empty, or an earlier backup of this store
    #[arg(long, value_name = "DIR|s3://…", value_parser = StoreUrl)]
    to: Location,
    /// Keep this many of the latest points
    #[arg(long, value_name = "N", default_value_t = KeepPolicy::DEFAULT.last, value_parser = clap::value_parser!(u32).range(1..=1000))]
    keep_last: u32,
    /// Also keep the last point of this many days (UTC) that have one
    #[arg(long, value_name = "N", default_value_t = KeepPolicy::DEFAULT.daily, value_parser = clap::value_parser!(u32).range(..=1000))]
    keep_daily: u32,
    /// Also keep the last point of this many weeks that have one
    #[arg(long, value_name = "N", default_value_t = KeepPolicy::DEFAULT.weekly, value_parser = clap::value_parser!(u32).range(..=1000))]
    keep_weekly: u32,
    /// Write nothing to the store, so that collection does not wait for the backup and the store does not list it
    #[arg(long)]
    read_only: bool,
    /// Only take the backup off the store's list, once it has been deleted. No file is touched
    #[arg(long, conflicts_with_all = ["keep_last", "keep_daily", "keep_weekly", "read_only"])]
    forget: bool,
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    if args.forget {
        return forget(store, &args).await;
    }
    let (source, is_writable) = open_source(store, args.read_only).await?;
    check_place(store, &source.snapshot(), &args.to)?;
    let backup = Backup::new(open_destination(store, &source, &args.to).await.context("cannot use --to")?);
    let (progress, copy) = copy_options();
    let keep = KeepPolicy { last: args.keep_last, daily: args.keep_daily, weekly: args.keep_weekly };
    let listed_as = is_writable.then(|| args.to.resolved().to_string());
    let run = BackupRun::new(source.clone(), backup, BackupOptions { listed_as, keep, copy });
    let outcome = tokio::select! {
        outcome = run.run() => Some(outcome),
        () = terminal::stop_signal()? => None,
    };
    progress.finish_and_clear();
    if outcome.is_none() {
        run.release_pin().await;
    }
    source.finish_background_writes().await;
    match outcome.context("the backup was interrupted; its points are whole, and the next run goes on from here")? {
        Ok(report) => {
            print(&args, &report)?;
            ensure!(
                report.unerased_points.is_empty(),
                "{}\nthe new point is whole; each run will say this until the --keep flags drop the damaged ones",
                report.unerased_points.join("\n")
            );
            Ok(())
        }
        Err(BackupError::Damaged { url, key, why }) if url == source.store().url() => bail!(
            "{key} is damaged: {why}; no point was added. See `siltlog verify --deep`, and `siltlog restore --damaged`"
        ),
        Err(BackupError::Damaged { url, key, why }) if key.starts_with("objects/") => {
            bail!("{key} in {url} is damaged: {why}; no point was added. Delete that copy, and run the command again")
        }
        Err(error) => Err(error.into()),
    }
}

/// The options of a copy, and the progress bar that it moves.
pub fn copy_options() -> (ProgressBar, CopyOptions) {
    let (progress, watcher) = terminal::progress_watcher();
    (progress, CopyOptions { watcher: Some(Arc::new(watcher)), ..CopyOptions::new(MEMORY_BYTES) })
}

pub fn point_json(point: &Point) -> serde_json::Value {
    let Point { number, time_ms, records, objects, size_bytes, .. } = point;
    json!({ "point": number, "time_ms": time_ms, "records": records, "objects": objects, "bytes": size_bytes })
}

/// Opens the store, and says whether it can take a pin. One that cannot is backed up all the same.
async fn open_source(store: &StoreArgs, is_read_only: bool) -> Result<(Manifest, bool)> {
    if is_read_only {
        return Ok((store.manifest(Access::Read).await?, false));
    }
    let writable = async {
        let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Write) };
        let manifest = Manifest::open(store.open(Access::Write).await?, options).await?;
        // A commit that the store refuses would be tried until it times out.
        if manifest.snapshot().format_level() >= FormatLevel::SECOND {
            manifest.store().probe(ProbeDepth::Brief).await?;
        }
        anyhow::Ok(manifest)
    };
    match writable.await {
        Ok(manifest) => Ok((manifest, true)),
        Err(error) => {
            let manifest = store.manifest(Access::Read).await?;
            note(format_args!("warning: going on as with --read-only, because {}", terminal::explain(&error)));
            Ok((manifest, false))
        }
    }
}

/// Refuses a destination that something else may delete.
fn check_place(store: &StoreArgs, state: &State, to: &Location) -> Result<()> {
    let real = to.resolved();
    ensure!(
        !store.store.resolved().contains(&real),
        "{to} lies inside the store, and would be lost with it; choose another --to"
    );
    for definition in state.all_tables().map(|table| &table.definition) {
        let Some(Ok(table)) = definition.location.as_deref().map(str::parse::<Location>) else { continue };
        let overlaps = table.contains(&real) || real.contains(&table);
        ensure!(!overlaps, "{to} overlaps the table {:?} at {table}; choose another --to", definition.name);
    }
    Ok(())
}

/// Opens the destination. A new directory is private, because it will hold records and password verifiers.
async fn open_destination(store: &StoreArgs, source: &Manifest, to: &Location) -> Result<Store> {
    match to {
        // The umask is the store's, and a store that a group shares needs it to stay so.
        Location::Directory(path) if source.store().is_directory() && !path.exists() => {
            permissions::create_durably(path.parent().unwrap_or(path))?;
            std::fs::DirBuilder::new().mode(0o700).recursive(true).create(path)?;
            std::fs::File::open(path.join(".."))?.sync_all()?;
        }
        Location::Directory(path) if !source.store().is_directory() => permissions::restrict(path, Access::Create)?,
        _ => {}
    }
    store.open_at(to, Host::system(), Access::Create).await
}

fn print(args: &Args, report: &BackupReport) -> Result<()> {
    report.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let &BackupReport { point, copied_objects, copied_bytes, kept_points, dropped_points, deleted_bytes, .. } = report;
    if args.json {
        let mut fields = point_json(&point);
        let counts = [
            ("copied_objects", copied_objects),
            ("copied_bytes", copied_bytes),
            ("kept_points", kept_points),
            ("dropped_points", dropped_points),
            ("rewritten_points", report.rewritten_points),
            ("deleted_bytes", deleted_bytes),
        ];
        counts.into_iter().for_each(|(name, value)| fields[name] = value.into());
        return terminal::print_json(&fields);
    }
    let (records, copied) = (count(point.records, "record"), count(copied_objects, "object"));
    note(format_args!("backed up {records} ({}) to {} as point {}", size(point.size_bytes), args.to, point.number));
    note(format_args!("copied {copied} ({}); the backup has {}", size(copied_bytes), count(kept_points, "point")));
    if report.rewritten_points > 0 {
        note(format_args!("removed erased records from {}", count(report.rewritten_points, "point")));
    }
    if dropped_points > 0 {
        note(format_args!("dropped {}, which freed {}", count(dropped_points, "older point"), size(deleted_bytes)));
    }
    Ok(())
}

async fn forget(store: &StoreArgs, args: &Args) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let state = manifest.sync().await?;
    // A directory that is gone, or lies on another machine, may not resolve to the path under which it is listed.
    let urls = [args.to.to_string(), args.to.resolved().to_string()];
    let url = urls.into_iter().find(|url| state.backup_destination(url).is_some()).ok_or_else(|| {
        let listed = Vec::from_iter(state.backup_destinations().map(|backup| escape_name(&backup.url)));
        let listed = if listed.is_empty() { "none".into() } else { listed.join(", ") };
        anyhow!("the store lists no backup at {}; it lists {listed}", args.to)
    })?;
    let outcome = manifest.submit_within(COMMAND_TIMEOUT, Request::ForgetBackup(url.clone())).await;
    manifest.finish_background_writes().await;
    ensure!(outcome?.refusal().is_none(), "the outcome is unknown; run the command again");
    if args.json {
        return terminal::print_json(&json!({ "forgotten": url }));
    }
    note(format_args!("the store no longer lists the backup at {url}"));
    Ok(())
}
