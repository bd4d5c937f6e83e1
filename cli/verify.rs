use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Result, bail};
use siltlog_compactor::{Compactor, Damage, Depth, Lost, Options, Verdict, verify_chain};
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_store::Access;

use crate::compact::watch;
use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal::{self, confirm, count, note, size, table};

/// Check the chain, the offsets, and that every object which the log refers to exists
#[derive(clap::Args)]
#[command(after_help = "It exits 1 if anything is damaged, and says which offsets that affects and what can be done.

Examples:
  siltlog verify --deep
  siltlog verify --drop-damaged")]
pub struct Args {
    /// Also read every byte, and check every checksum
    #[arg(long)]
    deep: bool,
    /// Give up the records that cannot be read, so that consumers pass over their offsets. Implies --deep
    #[arg(long)]
    drop_damaged: bool,
    /// Do not ask before dropping
    #[arg(short, long, requires = "drop_damaged")]
    yes: bool,
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Report {
    ok: bool,
    commits_and_checkpoints: u64,
    #[serde(flatten)]
    verdict: Verdict,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let access = if args.drop_damaged { Access::Write } else { Access::Read };
    let store = store.open(access).await?;
    let opened =
        Manifest::open(store.clone(), ManifestOptions { probes_late: true, ..ManifestOptions::new(access) }).await;
    let (progress, watcher) = watch();
    let options = Options { watcher: Some(watcher), ..Options::new(MEMORY_BYTES, Duration::ZERO) };
    let compactor = match opened {
        Ok(manifest) => Ok(Compactor::new(manifest, options)),
        Err(ref error @ (ManifestError::Corrupt { ref key, .. } | ManifestError::Missing { ref key, .. })) => {
            Err(Damage { key: key.clone(), problem: error.to_string(), lost: Vec::new() })
        }
        Err(error) => return Err(error.into()),
    };
    let (mut chain_damage, commits_and_checkpoints) = verify_chain(&store).await?;
    let mut verdict = match &compactor {
        Ok(compactor) => {
            compactor.verify(if args.deep || args.drop_damaged { Depth::Deep } else { Depth::Shallow }).await?
        }
        Err(damage) => {
            chain_damage.retain(|found| found.key != damage.key);
            chain_damage.insert(0, damage.clone());
            Verdict::default()
        }
    };
    progress.finish_and_clear();
    let chain_faults = chain_damage.len();
    verdict.damage.splice(..0, chain_damage);
    let report = Report { ok: verdict.damage.is_empty(), commits_and_checkpoints, verdict };
    // With nobody reading, the exit status must still tell.
    let _ = if args.json { terminal::print_json(&report) } else { print(&report, args.deep || args.drop_damaged) };
    if report.ok {
        return Ok(());
    }

    let damaged = format!("found {}", count(report.verdict.damage.len(), "damaged or missing object"));
    let Ok(compactor) = compactor else {
        bail!("{damaged}, and the store does not open, so no offset can be read until that is mended as it says above");
    };
    let lost: Vec<&Lost> = report.verdict.damage.iter().flat_map(|damage| &damage.lost).collect();
    if lost.is_empty() {
        let help = if chain_faults > 0 {
            "; once a compactor has collected the old commits, they no longer matter"
        } else {
            ""
        };
        bail!("{damaged}, but every record can still be read{help}");
    }
    let offsets = count(lost.iter().map(|lost| lost.end_offset - lost.start_offset).sum::<i64>(), "offset");
    if !args.drop_damaged {
        bail!(
            "{damaged}; consumers stop at the {offsets} above, and all others can be read. Do one of these:\n  \
             - restore the objects from a backup or an earlier version; no restart is needed\n  \
             - read on past the damage: siltlog consume {} -p {} --from {}\n  \
             - give those offsets up, so that every consumer passes over them: siltlog verify --drop-damaged",
            lost[0].topic,
            lost[0].partition,
            lost[0].end_offset
        );
    }
    note("in a compacted topic, a key whose latest record is dropped goes back to an older value if it still has one");
    confirm(&format!("Drop {offsets} for good?"), args.yes)?;
    compactor.drop_lost(&report.verdict).await?;
    note(format_args!("dropped {offsets}; `siltlog compact --gc-grace 0s` rewrites what is left of their objects"));
    Ok(())
}

fn print(report: &Report, is_deep: bool) -> Result<()> {
    let (verdict, mut out) = (&report.verdict, stdout().lock());
    for damage in &verdict.damage {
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
        let read =
            if is_deep { format!("; all {} pass their checksums", size(verdict.checked_bytes)) } else { String::new() };
        let (records, objects) = (count(verdict.records, "record"), count(verdict.objects, "object"));
        writeln!(out, "ok: the chain is whole, and holds {records} in {objects}{read}")?;
    }
    Ok(())
}
