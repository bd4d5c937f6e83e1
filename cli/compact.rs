//! `siltlog compact`: runs the compactor once, and says what it did.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use siltlog_admin::Compression;
use siltlog_compactor::{Compactor, CompactorOptions, MIN_MEMORY_BYTES, PassSummary};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_store::Access;

use crate::store::StoreArgs;
use crate::table::{SyncOutcome, sync_all, sync_options};
use crate::terminal::{self, count, note, size};
use crate::values::{self, show_time};

/// Do all the compactor's work that is due, then exit
#[derive(clap::Args)]
#[command(
    after_help = "It brings tables up to date, seals new records into large compressed segments, applies retention \
and key compaction, repacks history, and deletes what is dead. It is safe beside servers and other compactors, shares the \
work with them, and may be stopped at any moment. It waits for a job that another compactor has taken, and takes the job \
over once that compactor has been silent for 30 seconds.

Examples:
  siltlog compact
  siltlog compact --gc-grace 0s"
)]
pub struct Args {
    /// How long dead objects stay before a later run deletes them. With 0s, no byte of an expired, superseded, erased
    /// or purged record is left, however much has to be rewritten for that
    #[arg(long, env = "SILTLOG_GC_GRACE", default_value = "10m", value_name = "DURATION", value_parser = values::grace)]
    gc_grace: Duration,
    /// Memory for records and keys. With more keys than fit, compaction makes several passes
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, MIN_MEMORY_BYTES as u64))]
    memory: u64,
    /// Print the summary as JSON, on stdout
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Whether the allocator must be told to give freed memory back at once.
    pub fn is_memory_tight(&self) -> bool {
        self.memory < TIGHT_MEMORY_BYTES
    }
}

/// What `--json` prints.
#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    pass: &'a PassSummary,
    unrepacked_bytes: u64,
    tables: &'a [SyncOutcome],
}

/// Below this, what the allocator keeps of a job's freed windows could take the process well past `--memory`.
const TIGHT_MEMORY_BYTES: u64 = 384 << 20;
const INTERIM_INTERVAL: Duration = Duration::from_secs(5 * 60);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Write) };
    let manifest = Manifest::open(store.open(Access::Write).await?, options).await?;
    // Tables come first, since retention and key compaction wait for them.
    let interim_bytes = (args.memory / 4).max(MIN_MEMORY_BYTES as u64);
    let tables = tokio::select! {
        tables = sync_all(&manifest, || Ok(sync_options(store, args.memory - interim_bytes))) => tables?,
        never = compact_meanwhile(&manifest, CompactorOptions::new(interim_bytes as usize, args.gc_grace)) => match never {},
    };
    let (progress, watcher) = terminal::progress_watcher();
    let options =
        CompactorOptions { watcher: Some(watcher), ..CompactorOptions::new(args.memory as usize, args.gc_grace) };
    let outcome = Compactor::new(manifest.clone(), options).run_once().await;
    progress.finish_and_clear();
    manifest.finish_background_writes().await;
    tracing::info!("requests to the store: {}", manifest.store().meter());
    let mut summary = outcome?;
    summary.problems.extend(tables.iter().filter_map(SyncOutcome::problem));
    let state = manifest.snapshot();
    let unrepacked_bytes = state.topics().map(|topic| Compression::of(&state, topic).unrepacked_bytes).sum();
    if args.json {
        terminal::print_json(&Report { pass: &summary, unrepacked_bytes, tables: &tables })?;
    } else {
        tables
            .iter()
            .filter_map(SyncOutcome::describe)
            .chain(describe(&summary, unrepacked_bytes, !tables.is_empty()))
            .for_each(note);
    }
    if !summary.problems.is_empty() {
        bail!("everything else was done, but\n  {}", summary.problems.join("\n  "));
    }
    Ok(())
}

/// Makes a pass from time to time. Filling a table with years of records can take hours, and producers would have to
/// wait if nothing were sealed for that long.
async fn compact_meanwhile(manifest: &Manifest, options: CompactorOptions) -> Infallible {
    let compactor = Compactor::new(manifest.clone(), options);
    loop {
        tokio::time::sleep(INTERIM_INTERVAL).await;
        // The last pass meets the same error, and reports it.
        if let Err(error) = compactor.run_once().await {
            tracing::info!("a pass during the sync of tables failed: {error}");
        }
    }
}

/// One line for each kind of work that the compactor did.
fn describe(summary: &PassSummary, unrepacked_bytes: u64, has_tables: bool) -> Vec<String> {
    let objects = |objects: u64, size_bytes: u64| format!("{} ({})", count(objects, "object"), size(size_bytes));
    let deleted = match summary.deleted_objects {
        0 => format!("staging files ({})", size(summary.deleted_bytes)),
        count => objects(count, summary.deleted_bytes),
    };
    let rest = match unrepacked_bytes {
        0 => String::new(),
        _ => format!("; {} is not repacked yet", size(unrepacked_bytes)),
    };
    let repacked =
        format!("repacked {} into {}{rest}", size(summary.repacked_bytes), count(summary.repacked_segments, "segment"));
    let lines = [
        (summary.purged_topics, format!("purged {}", count(summary.purged_topics, "deleted topic"))),
        (summary.expired_records, format!("expired {}", count(summary.expired_records, "record"))),
        (summary.sealed_bytes, format!("sealed {} of new records", size(summary.sealed_bytes))),
        (summary.compacted_records, format!("removed {} by key", count(summary.compacted_records, "record"))),
        (summary.erased_records, format!("erased {}", count(summary.erased_records, "record"))),
        (summary.merged_segments, format!("merged {}", count(summary.merged_segments, "segment"))),
        (summary.rewritten_segments, format!("rewrote {}", count(summary.rewritten_segments, "segment"))),
        (summary.repacked_segments, repacked),
        (summary.paged_extents, format!("paged {}", count(summary.paged_extents, "extent"))),
        (summary.written_objects, format!("wrote {}", objects(summary.written_objects, summary.written_bytes))),
        (summary.deleted_bytes, format!("deleted {deleted}")),
        (summary.finished_erasures, format!("finished {}", count(summary.finished_erasures, "erasure"))),
    ];
    let mut lines: Vec<String> = lines.into_iter().filter(|(amount, _)| *amount > 0).map(|(_, line)| line).collect();
    if lines.is_empty() {
        lines.push(if has_tables { "nothing else was due" } else { "nothing was due" }.into());
    }
    if summary.unfinished_erasures > 0 {
        lines.push(format!("the bucket may still hold records of {}", count(summary.unfinished_erasures, "erasure")));
    }
    let waiting = |at_ms| format!("dead objects are deleted by a run after {} (see --gc-grace)", show_time(at_ms));
    match summary.waits_for_backup {
        true => lines.push("dead objects are deleted by a run after the running backup has ended".into()),
        false => lines.extend(summary.collect_at.map(waiting)),
    }
    lines
}
