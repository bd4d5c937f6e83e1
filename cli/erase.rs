//! `siltlog topic erase`, and the part of `topic describe` that says where erased bytes remain.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use siltlog_admin::{AdminOperation, BytesStatus, ErasureImpact, ErasureReport, KeysToErase, Place, Preview};
use siltlog_manifest::Manifest;
use siltlog_metadata::access::Authorizer;
use siltlog_reader::Reader;
use siltlog_records::decode::SchemaCatalog;
use siltlog_setup::{Versioning, read_versioning};
use siltlog_store::Access;

use crate::schema_source::RegistryArg;
use crate::store::{MEMORY_BYTES, StoreArgs, admin, find_topic};
use crate::terminal::{self, BadUsage, confirm, count, note};
use crate::values::show_time;
use crate::{preview, text_file};

/// Remove all the records of some keys for good; other records keep their offsets
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("keys").required(true).multiple(true))]
#[command(
    after_help = "The records become unreadable at once. `siltlog topic describe` then says where their bytes remain.

Examples:
  siltlog topic erase orders --key customer-42
  siltlog topic erase orders --key '{\"id\":42}' --dry-run
  siltlog topic erase orders --key-file requests.txt --yes"
)]
pub struct Args {
    name: String,
    /// The keys to erase; may be repeated. A key that has a schema is also found by its JSON. Write --key=KEY for one
    /// that begins with a dash
    #[arg(long, value_name = "KEY", num_args = 1.., allow_negative_numbers = true, group = "keys")]
    key: Vec<String>,
    /// A file with one key on each line, or - for stdin. This keeps the keys out of the shell's history
    #[arg(long, value_name = "FILE", group = "keys")]
    key_file: Option<PathBuf>,
    /// Every key is written in hex, such as 'ff 00 41', and stands for those bytes
    #[arg(long)]
    hex: bool,
    /// Show what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also print the preview as JSON, on stdout
    #[arg(long)]
    json: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    registry: RegistryArg,
}

/// Where the keys were given, so that a message can name one without quoting it.
struct KeyOrigins {
    /// The keys of `--key` come first.
    flag_count: usize,
    /// The line of each of the file's keys, from 1.
    lines: Vec<usize>,
}

const MAX_FILE_BYTES: usize = 32 << 20;
/// A list in the preview is cut off after this many items. `--json` has them all.
const MAX_LISTED: usize = 10;

pub async fn run(store: &StoreArgs, args: &Args) -> Result<()> {
    let (keys, origins) = args.keys().map_err(|error| BadUsage(terminal::explain(&error)))?;
    let other_registry = args.registry.catalog()?;
    let manifest = store.manifest(if args.dry_run { Access::Read } else { Access::Write }).await?;
    let outcome = erase(&manifest, args, &keys, &origins, other_registry).await;
    manifest.finish_background_writes().await;
    outcome
}

async fn erase(
    manifest: &Manifest,
    args: &Args,
    keys: &KeysToErase,
    origins: &KeyOrigins,
    other_registry: Option<SchemaCatalog>,
) -> Result<()> {
    let (admin, reader) = (admin(manifest), Reader::new(manifest.clone(), MEMORY_BYTES, None));
    let (name, topic) = (&args.name, find_topic(&*manifest.sync().await?, &args.name)?.id);
    let has_other_registry = other_registry.is_some();
    let catalog = other_registry.unwrap_or_else(|| {
        let manifest = manifest.clone();
        SchemaCatalog::of_state(move || manifest.snapshot())
    });
    let (bar, on_progress) = terminal::progress_watcher();
    let plan = admin.plan_erasure(&reader, topic, keys, catalog, &*on_progress).await;
    bar.finish_and_clear();
    let operation = AdminOperation::EraseKeys(Box::new(plan?));
    let preview = admin.preview(&reader, &operation, &Authorizer::UNLIMITED).await?;
    let impact = preview.erasure.as_ref().expect("it is the preview of an erasure");
    show(name, &preview, impact, origins);
    if has_other_registry {
        note(
            "warning: a backup cannot ask this registry, so it keeps a key's records if the log no longer has any that \
             are stored in the same bytes; erase such a key with --hex too",
        );
    }
    if args.dry_run {
        note("nothing was changed, because of --dry-run");
    } else {
        confirm(&format!("Erase {} for good?", count(impact.keys, "key")), args.yes)?;
        admin.perform(&reader, &operation).await?;
        let erased = count(impact.keys, "key");
        note(format_args!(
            "erased {erased} from topic {name}; `siltlog topic describe {name}` says where bytes remain"
        ));
    }
    // This comes last, because a closed pipe ends a command with success.
    if args.json { terminal::print_json(&preview) } else { Ok(()) }
}

impl Args {
    fn keys(&self) -> Result<(KeysToErase, KeyOrigins)> {
        let text = self.key_file.as_deref().map(read_key_file).transpose()?.unwrap_or_default();
        let (lines, in_file): (Vec<_>, Vec<_>) = keys_in(&text).unzip();
        let origins = KeyOrigins { flag_count: self.key.len(), lines };
        let texts = self.key.iter().map(String::as_str).chain(in_file);
        Ok((KeysToErase::new(texts, self.hex, |index| origins.name(index))?, origins))
    }
}

fn read_key_file(file: &Path) -> Result<String> {
    let (path, text) = (file.display(), text_file::read(file, MAX_FILE_BYTES)?);
    let text = text.with_context(|| format!("{path} has more than {} MiB of keys", MAX_FILE_BYTES >> 20))?;
    // UTF-16 with no byte order mark passes for UTF-8, and its keys would match nothing.
    ensure!(!text.contains('\0'), "{path} has NUL bytes; save it as UTF-8, and write binary keys in hex with --hex");
    ensure!(keys_in(&text).next().is_some(), "{path} has no keys; it must have one on each line");
    Ok(text)
}

/// Each line that is not blank, with its number. Files that were joined have a byte order mark where each began.
fn keys_in(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
    (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty())
}

impl KeyOrigins {
    fn name(&self, index: usize) -> String {
        match index.checked_sub(self.flag_count) {
            Some(at) => format!("line {}", self.lines[at]),
            None => format!("--key number {}", index + 1),
        }
    }
}

fn show(name: &str, preview: &Preview, impact: &ErasureImpact, origins: &KeyOrigins) {
    preview::show_records(preview);
    if !impact.unmatched_keys.is_empty() {
        let unmatched = &impact.unmatched_keys;
        let mut listed = Vec::from_iter(unmatched.iter().take(MAX_LISTED).map(|at| origins.name(*at as usize - 1)));
        listed.extend((unmatched.len() > MAX_LISTED).then(|| "and more, which --json lists".into()));
        note(format_args!(
            "{} of {} matched no record in the log: {}\nsuch a key is erased too, since a table, an export or a backup \
             may have it\nif the keys have a schema that is not in the built-in registry, they match only with \
             --registry, or as bytes with --hex",
            unmatched.len(),
            count(impact.keys, "key"),
            listed.join(", ")
        ));
    }
    for table in &impact.tables {
        note(format_args!("table {table} will lose the rows of these keys, and its earlier snapshots"));
    }
    for id in &impact.deleted_topics {
        note(format_args!(
            "warning: nothing is erased from a deleted topic of this name; to erase the keys there and in its \
             backups, first run `siltlog topic restore {name} --id {id} --as NAME`"
        ));
    }
    for table in &impact.earlier_tables {
        note(format_args!("warning: nothing is erased from table {table}, which is of an earlier topic of this name"));
    }
    if impact.has_mirror_source {
        note(format_args!(
            "warning: nothing is erased from the cluster that topic {name} is mirrored from, nor from what a mirror \
             copies after this; remove the keys there too"
        ));
    }
    for range in impact.unsearched.iter().take(MAX_LISTED) {
        let (partition, from, last) = (range.partition, range.from_offset, range.until_offset - 1);
        note(format_args!("warning: cannot search offsets {from} to {last} of partition {partition}: {}", range.cause));
    }
    if !impact.unsearched.is_empty() {
        note(format_args!(
            "warning: the erasure cannot finish while there is damage, which has kept {} from being searched; repair \
             it, and then erase these keys again",
            count(impact.unsearched.len(), "range")
        ));
    }
}

/// Completes `report` with what the bucket says of its versioning, if these credentials may ask.
pub async fn add_versioning(report: &mut ErasureReport, store: &StoreArgs, manifest: &Manifest) {
    match read_versioning(&store.store, manifest.store(), store.instance_credentials).await {
        Some(Versioning::Off) => report.set_unversioned(),
        Some(Versioning::Enabled { expiry_days } | Versioning::Suspended { expiry_days }) => {
            report.set_versioned(expiry_days);
        }
        None => {}
    }
}

/// The rows of `topic describe` for a topic's erasures.
pub fn report_rows(report: &ErasureReport) -> Vec<String> {
    let summary = format!(
        "\n{} of {} and {}, the last at {}\nPLACE\tERASED BYTES\tREMOVED BY",
        count(report.count, "erasure"),
        count(report.keys, "key"),
        count(report.records, "record"),
        show_time(report.last_erased_at)
    );
    let places = report.places.iter().map(|report| {
        let place = match report.place {
            Place::Segments => "segments",
            Place::ReplacedObjects => "replaced objects",
            Place::Caches => "caches",
            Place::Table => "table",
            Place::Backup => "backup",
            Place::Exports => "exports",
            Place::OldVersions => "old versions",
        };
        let status = match report.status {
            BytesStatus::Remain => "remain",
            BytesStatus::Gone => "gone",
            BytesStatus::Unknown => "unknown",
        };
        let name = report.name.as_ref().map(|name| format!(" {}", terminal::escape_name(name))).unwrap_or_default();
        format!("{place}{name}\t{status}\t{}", terminal::or_dash(report.removed_by.as_ref()))
    });
    [summary].into_iter().chain(places).collect()
}
