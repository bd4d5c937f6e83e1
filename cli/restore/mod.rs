//! `siltlog restore`: makes a new store from a backup, lists or checks its points, or puts damaged objects back.

mod damaged;
mod report;

use anyhow::{Context, Result, anyhow, bail, ensure};
use siltlog_backup::{Backup, BackupError, Catalog, Point, RestoreMode};
use siltlog_reader::OffsetSpec;
use siltlog_store::{Access, Host, Location, OpenError};

use crate::backup::copy_options;
use crate::store::{StoreArgs, StoreUrl};
use crate::values;

/// Make a new store at --store from a backup, or list or check the backup's points
#[derive(clap::Args)]
#[command(
    after_help = "--store must be new or empty. If the command is killed, run it again, and it goes on. A TIME is \
RFC 3339, a date (UTC), or a span back from now.

Examples:
  siltlog restore --from s3://backups/events --list
  siltlog restore --from s3://backups/events --check
  siltlog restore --from s3://backups/events --at -2d --store ./rehearsal
  siltlog restore --from s3://backups/events --damaged"
)]
#[command(group = clap::ArgGroup::new("action"))]
pub struct Args {
    /// The backup: a directory, or s3://bucket/prefix
    #[arg(long, value_name = "DIR|s3://…", value_parser = StoreUrl)]
    from: Location,
    /// Take the last point that is not after this time [default: the latest point]
    #[arg(long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    at: Option<OffsetSpec>,
    /// Take the point with this number, as --list shows it
    #[arg(long, value_name = "N", conflicts_with = "at")]
    point: Option<u64>,
    /// Only list the points
    #[arg(long, group = "action", conflicts_with_all = ["at", "point"])]
    list: bool,
    /// Only read and check every byte of every point, or of the chosen one
    #[arg(long, group = "action")]
    check: bool,
    /// Copy the objects and leave the restore unfinished, so that a later one has little left to copy
    #[arg(long, group = "action")]
    prepare: bool,
    /// Put back into an existing --store the objects that `verify --deep` finds damaged, and change nothing else
    #[arg(long, group = "action", conflicts_with_all = ["at", "point"])]
    damaged: bool,
    #[arg(long)]
    json: bool,
}

fn time(text: &str) -> Result<OffsetSpec, &'static str> {
    match values::place(text) {
        Ok(time @ (OffsetSpec::Time(_) | OffsetSpec::Ago(_))) => Ok(time),
        _ => Err("give a time (2026-01-31T08:00:00Z), a date, or a span back from now (-2h); a number goes in --point"),
    }
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let backup = match store.open_at(&args.from, Host::system(), Access::Read).await {
        Err(error) if matches!(error.downcast_ref(), Some(OpenError::NoStore(_))) => {
            bail!("there is no backup at {}", args.from)
        }
        opened => Backup::new(opened.context("cannot use --from")?),
    };
    let catalog = backup.catalog_with_points().await?;
    if args.list {
        return report::print_points(&catalog.points, args.json);
    }
    if args.damaged {
        return damaged::put_back(store, &backup, args.json).await;
    }
    let chosen = choose_point(&backup, &catalog, &args)?;
    let (progress, options) = copy_options();
    if args.check {
        let checked = backup.check(&chosen.map_or(catalog.points, |point| vec![point]), &options).await?;
        progress.finish_and_clear();
        return report::print_check(&checked, args.json);
    }
    ensure!(
        !args.from.resolved().contains(&store.store.resolved()),
        "{} lies inside the backup; restore to another --store",
        store.store
    );
    let point = chosen.or(catalog.points.last().copied()).expect("the catalog has a point");
    store.restrict_permissions(Access::Create)?;
    let to = store.open_at(&store.store, Host::system(), Access::Create).await?;
    let mode = if args.prepare { RestoreMode::Prepare } else { RestoreMode::Finish };
    let restored = backup.restore(&point, (&to, mode), &options).await.map_err(|error| match error {
        BackupError::Damaged { .. } => anyhow!("{error}; `siltlog restore --check` shows which points are whole"),
        error => error.into(),
    })?;
    progress.finish_and_clear();
    report::print_restore(&store.store, &point, &restored, args.json)
}

/// The point that the flags name, if they name one.
fn choose_point(backup: &Backup, catalog: &Catalog, args: &Args) -> Result<Option<Point>> {
    const HELP: &str = "see `siltlog restore --list`";
    let time_ms = match (args.at, args.point) {
        (Some(OffsetSpec::Time(time_ms)), _) => time_ms,
        (Some(OffsetSpec::Ago(span)), _) => {
            backup.store().host().now_ms().saturating_sub(span.as_millis().try_into().unwrap_or(i64::MAX))
        }
        (_, Some(number)) => {
            let point = catalog.points.iter().find(|point| point.number == number).copied();
            return point.map(Some).with_context(|| format!("the backup has no point {number}; {HELP}"));
        }
        _ => return Ok(None),
    };
    let missing = || format!("the backup has no point from {} or before; {HELP}", values::show_time(time_ms));
    catalog.point_at(time_ms).map(Some).with_context(missing)
}
