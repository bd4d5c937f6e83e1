//! `siltlog verify`: checks the store, reports damage, and repairs or drops what is damaged.

mod commits;

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use siltlog_compactor::{
    Compactor, CompactorOptions, CopyRelation, Damage, LostRange, VerifyDepth, VerifyReport, copy_relation,
    repair_chain, verify_chain,
};
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_store::{Access, Host, Location, Store};

use crate::store::{MEMORY_BYTES, StoreArgs, StoreUrl};
use crate::terminal::{self, BadUsage, confirm, count, note, size, table};
use crate::values::show_time;

/// Check the chain, the offsets, and that every object which the log refers to exists
#[derive(clap::Args)]
#[command(after_help = "It exits 1 if anything is damaged, and says which offsets that affects and what can be done.

Examples:
  siltlog verify --deep
  siltlog verify --store replica --copy-of s3://my-bucket/events
  siltlog verify --repair
  siltlog verify --drop-damaged")]
pub struct Args {
    /// Also read every byte, and check every checksum
    #[arg(long)]
    deep: bool,
    /// Also check that this store is a copy of that one, as it is now or once was, and has no commits of its own
    #[arg(long, value_name = "URL", value_parser = StoreUrl, conflicts_with_all = ["repair", "drop_damaged"])]
    copy_of: Option<Location>,
    /// Repair damaged commits, checkpoints and indexes where that can be done, and move intact records out of damaged
    /// objects. Loses nothing. Implies --deep
    #[arg(long)]
    repair: bool,
    /// Give up the commits and records that are still unreadable after a repair, so that consumers skip their offsets.
    /// Implies --repair
    #[arg(long)]
    drop_damaged: bool,
    /// Do not ask before dropping
    #[arg(short, long, requires = "drop_damaged")]
    yes: bool,
    #[arg(long)]
    json: bool,
}

impl Args {
    fn repairs(&self) -> bool {
        self.repair || self.drop_damaged
    }
}

/// What `--json` prints. The field names are part of the product's interface.
#[derive(serde::Serialize)]
struct Report {
    ok: bool,
    commits_and_checkpoints: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    copy: Option<CopyAge>,
    #[serde(flatten)]
    findings: VerifyReport,
}

/// How up to date a copy is, compared with its original.
#[derive(serde::Serialize)]
struct CopyAge {
    is_up_to_date: bool,
    last_commit_ms: i64,
    original_last_commit_ms: i64,
}

pub async fn run(store_args: &StoreArgs, args: Args) -> Result<()> {
    let access = if args.repairs() { Access::Write } else { Access::Read };
    let store = store_args.open(access).await?;
    if args.repairs() {
        repair_chain(&store).await?.iter().for_each(note_repair);
    }
    let opened =
        Manifest::open(store.clone(), ManifestOptions { defers_probe: true, ..ManifestOptions::new(access) }).await;
    let outcome = verify(store_args, &store, &opened, &args).await;
    if let Ok(manifest) = &opened {
        manifest.finish_background_writes().await;
    }
    outcome
}

async fn verify(
    store_args: &StoreArgs,
    store: &Store,
    opened: &Result<Manifest, ManifestError>,
    args: &Args,
) -> Result<()> {
    let (repairs, is_deep) = (args.repairs(), args.deep || args.repairs());
    let copy = match (&args.copy_of, opened) {
        (Some(original), Ok(copy)) => Some(check_copy(store_args, copy, original).await?),
        _ => None,
    };
    let (progress, watcher) = terminal::progress_watcher();
    let options = CompactorOptions { watcher: Some(watcher), ..CompactorOptions::new(MEMORY_BYTES, Duration::ZERO) };
    let compactor = match opened {
        Ok(manifest) => Ok(Compactor::new(manifest.clone(), options)),
        Err(error @ (ManifestError::Corrupt { key, .. } | ManifestError::Missing { key, .. })) => {
            Err(Damage { key: key.clone(), problem: error.to_string(), lost: Vec::new(), is_repairable: false })
        }
        Err(error) => return Err(error.clone().into()),
    };
    let (mut chain_damage, commits_and_checkpoints) = verify_chain(store).await?;
    let mut findings = VerifyReport::default();
    match &compactor {
        Ok(compactor) => {
            findings = compactor.verify(if is_deep { VerifyDepth::Deep } else { VerifyDepth::Shallow }).await?;
            if repairs {
                let found = findings.damage.clone();
                findings = compactor.repair(findings).await?;
                let repaired = found.iter().filter(|damage| findings.damage.iter().all(|left| left.key != damage.key));
                progress.suspend(|| repaired.for_each(note_repair));
            }
        }
        Err(damage) if chain_damage.iter().any(|found| found.key == damage.key) => {}
        Err(damage) => chain_damage.insert(0, damage.clone()),
    }
    progress.finish_and_clear();
    let rebuild = if compactor.is_err() { commits::plan(store, &mut chain_damage).await? } else { None };
    findings.damage.splice(..0, chain_damage);
    let report = Report { ok: findings.damage.is_empty(), commits_and_checkpoints, copy, findings };
    // An error from printing is ignored, because the exit status must report damage even if nobody reads the output.
    let _ = if args.json { terminal::print_json(&report) } else { print(&report, is_deep) };
    if report.ok {
        return Ok(());
    }
    let found = format!("found {}", count(report.findings.damage.len(), "damaged or missing object"));
    // The remedies below write to the store, which would make a copy diverge from its original.
    ensure!(
        args.copy_of.is_none(),
        "{found} in the copy; delete them there, and copy again. If that does not fix it, copy to an empty place"
    );
    let Ok(compactor) = compactor else { return commits::resolve(store, rebuild, &found, args).await };
    resolve_lost_records(&compactor, &report.findings, &found, args).await
}

/// Explains what can be done about the damage in a store that opens, or with `--drop-damaged` gives up the lost
/// offsets. `found` is the phrase that says how much damage there is.
async fn resolve_lost_records(compactor: &Compactor, findings: &VerifyReport, found: &str, args: &Args) -> Result<()> {
    let can_repair = !args.repairs() && findings.damage.iter().any(|damage| damage.is_repairable);
    let lost: Vec<&LostRange> = findings.damage.iter().flat_map(|damage| &damage.lost).collect();
    let offsets = count(lost.iter().map(|lost| lost.end_offset - lost.start_offset).sum::<i64>(), "offset");
    let repair = if can_repair {
        "\n  - repair damaged checkpoints, indexes and dead bytes, which loses nothing: siltlog verify --repair"
    } else {
        ""
    };
    let Some(LostRange { topic, partition, end_offset, .. }) = lost.first() else {
        bail!("{found}, but every record can still be read{}{repair}", if can_repair { ":" } else { "" });
    };
    if !args.drop_damaged {
        bail!(
            "{found}; consumers stop at the {offsets} above, and all others can be read. You can:{repair}\n  \
             - restore the objects from a backup (`siltlog restore --damaged`) or an earlier version; no restart \
               is needed\n  \
             - read on past the damage: siltlog consume {topic} -p {partition} --from {end_offset}\n  \
             - give those offsets up, so that every consumer passes over them: siltlog verify --drop-damaged"
        );
    }
    note("in a compacted topic, a key whose latest record is dropped goes back to an older value if it still has one");
    if findings.has_lost_aborts() {
        note(
            "warning: transactions were aborted within those offsets, and what is left of their records may then be read as committed",
        );
    }
    confirm(&format!("Drop whatever cannot be found of {offsets}, for good?"), args.yes)?;
    let dropped = count(compactor.drop_lost(findings).await?, "record");
    note(format_args!("dropped {dropped}; `siltlog compact --gc-grace 0s` rewrites what is left of their objects"));
    let left = findings.damage.iter().filter(|damage| damage.lost.is_empty()).count();
    ensure!(
        left == 0,
        "that leaves {}, which dropping does not fix; see above",
        count(left, "damaged or missing object")
    );
    Ok(())
}

fn note_repair(damage: &Damage) {
    // A problem in the chain ends with advice, which has now been followed.
    let problem = damage.problem.split_once("; ").map_or(&*damage.problem, |(problem, _)| problem);
    note(format_args!("repaired, with nothing lost: {problem}"));
}

/// Fails unless `copy` is the store at `url` as it is now or once was.
async fn check_copy(store_args: &StoreArgs, copy: &Manifest, url: &Location) -> Result<CopyAge> {
    const CANNOT: &str = "cannot open the store that --copy-of names";
    let original = store_args.open_at(url, Host::system(), Access::Read).await.context(CANNOT)?;
    ensure!(
        original.url() != copy.store().url(),
        BadUsage(format!("--copy-of names {url}, the store itself; name the copy with --store"))
    );
    let original = Manifest::open(original, ManifestOptions::new(Access::Read)).await.context(CANNOT)?;
    let ours = copy.snapshot();
    let why = match copy_relation(&ours, &original).await? {
        CopyRelation::Copy => {
            let theirs = original.snapshot();
            let age = CopyAge {
                is_up_to_date: ours.last_commit() == theirs.last_commit(),
                last_commit_ms: ours.last_commit_ms(),
                original_last_commit_ms: theirs.last_commit_ms(),
            };
            if age.is_up_to_date {
                note(format_args!("it is up to date with {url}"));
            } else {
                let [ours, theirs] = [age.last_commit_ms, age.original_last_commit_ms].map(show_time);
                note(format_args!("it is behind {url}: it lacks what was stored there after {ours}, up to {theirs}"));
            }
            return Ok(age);
        }
        CopyRelation::OtherCluster => "it is another log",
        CopyRelation::Diverged => "it has commits of its own, since it was written to or the original was restored",
        CopyRelation::TooOld => "the commits that would show it to be one have been collected",
    };
    bail!("{} is no up-to-date copy of {url}: {why}; copy again, to an empty place", copy.store().url())
}

fn print(report: &Report, is_deep: bool) -> Result<()> {
    let (findings, mut out) = (&report.findings, stdout().lock());
    for damage in &findings.damage {
        writeln!(out, "{}", damage.problem)?;
        let rows = damage.lost.iter().map(|lost| {
            format!(
                "  {}\tpartition {}\toffsets {} to {}",
                lost.topic,
                lost.partition,
                lost.start_offset,
                lost.end_offset - 1
            )
        });
        table(&mut out, rows)?;
    }
    if report.ok {
        let read = if is_deep {
            format!("; all {} pass their checksums", size(findings.checked_bytes))
        } else {
            String::new()
        };
        let (records, objects) = (count(findings.records, "record"), count(findings.objects, "object"));
        writeln!(out, "ok: the chain is whole, and holds {records} in {objects}{read}")?;
    }
    Ok(())
}
