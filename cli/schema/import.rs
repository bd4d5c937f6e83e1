//! `siltlog schema import`: reads all of another registry, and then stores what is missing here.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use siltlog_admin::schemas::{ForeignVersion, ImportReport, asks_for_nothing};
use siltlog_metadata::schemas::{CompatibilityLevel, MAX_REGISTRY_BYTES, MAX_SCHEMA_VERSIONS, SchemaReference};
use siltlog_metadata::{SchemaGuid, SchemaId, SchemaVersion};
use siltlog_store::Access;

use crate::registry_client::{RegistryClient, path_segment};
use crate::store::{StoreArgs, admin};
use crate::terminal::{BadUsage, count, escape_name, note, print_json, progress};

/// Copy another registry's schemas, keeping their ids. Run it again to catch up
#[derive(clap::Args)]
#[command(after_help = "It keeps versions, GUIDs, text, soft-deleted versions and compatibility levels too, but not \
modes. It changes nothing if an id or a version means another schema here.

Example:
  siltlog schema import --from http://localhost:8081")]
pub struct Args {
    /// The other registry. A login goes in the URL, as in https://USER:PASSWORD@HOST; use the variable to keep it out
    /// of the list of processes
    #[arg(long, env = "SILTLOG_IMPORT_FROM", hide_env_values = true, value_name = "URL")]
    from: String,
    /// Go ahead although the other registry has rules, metadata, contexts or settings that are not supported here, and
    /// leave those out
    #[arg(long)]
    skip_unsupported: bool,
    /// Say what would be imported, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long)]
    json: bool,
}

/// What has been read of the other registry.
#[derive(Default)]
struct Contents {
    versions: Vec<ForeignVersion>,
    /// Each level is that of a subject, or else of the registry.
    levels: Vec<(Option<String>, CompatibilityLevel)>,
    /// Names what cannot be imported.
    unsupported: Vec<String>,
}

/// A version that is yet to be read: its subject, its number, and whether it is soft-deleted.
type Listed = (String, i32, bool);

const REQUESTS_IN_FLIGHT: usize = 16;
const MAX_LISTED: usize = 10;

pub(super) async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let client = RegistryClient::new(&args.from).map_err(|error| BadUsage(error.to_string()))?;
    let Contents { versions, levels, unsupported } = read_registry(&client).await?;
    if !unsupported.is_empty() && !args.skip_unsupported {
        bail!(
            "nothing was imported, because {} has what is not supported here:{}\n--skip-unsupported leaves it out",
            client.url(),
            list(&unsupported)
        );
    }
    let manifest = store.manifest(if args.dry_run { Access::Read } else { Access::Create }).await?;
    let admin = admin(&manifest);
    let plan = admin.plan_import(versions, levels).await?;
    if !unsupported.is_empty() {
        note(format_args!("warning: this is not supported here, and is left out:{}", list(&unsupported)));
    }
    if !plan.warnings.is_empty() {
        note(format_args!(
            "warning: clients can use these schemas, but Siltlog cannot parse them:{}",
            list(&plan.warnings)
        ));
    }
    let report @ ImportReport { subjects, versions, changed_versions, changed_levels } = plan.report;
    let outcome = if args.dry_run { Ok(()) } else { admin.import_schemas(plan).await };
    manifest.finish_background_writes().await;
    outcome.context("the import was cut short, and running it again completes it")?;
    if args.json {
        return print_json(&report);
    }
    note(format_args!(
        "{} {} and {}; {} has {} in {}",
        if args.dry_run { "would import" } else { "imported" },
        count(changed_versions, "version"),
        count(changed_levels, "compatibility level"),
        client.url(),
        count(versions, "version"),
        count(subjects, "subject")
    ));
    Ok(())
}

fn list(items: &[String]) -> String {
    let more = (items.len() > MAX_LISTED).then(|| format!("\n  and {} more", items.len() - MAX_LISTED));
    let escape = |item: &String| item.replace(char::is_control, " ");
    items.iter().take(MAX_LISTED).map(|item| format!("\n  {}", escape(item))).chain(more).collect()
}

async fn read_registry(client: &RegistryClient) -> Result<Contents> {
    let not_a_registry = || format!("{} has no /subjects; Siltlog's own registry ends in /registry", client.url());
    let subjects: BTreeSet<String> = client.get("/subjects?deleted=true").await?.with_context(not_a_registry)?;
    let (mut contents, mut listed) = (Contents::default(), Vec::new());
    contents.add_settings(None, client.get("/config").await?)?;
    // Each context gives its own ids, so those of two contexts would collide here.
    let (in_contexts, subjects): (Vec<_>, Vec<_>) = subjects.into_iter().partition(|subject| subject.starts_with(":."));
    contents
        .unsupported
        .extend(in_contexts.iter().map(|subject| format!("subject {subject:?}, which is in a context")));

    let bar = progress(Some(subjects.len() as u64), "subjects {wide_bar} {pos}/{len}");
    let mut read = stream::iter(&subjects).map(|subject| read_subject(client, subject)).buffered(REQUESTS_IN_FLIGHT);
    for subject in &subjects {
        let (versions, settings) = read.try_next().await?.unwrap_or_default();
        listed.extend(versions);
        contents.add_settings(Some(subject), settings)?;
        if listed.len() > MAX_SCHEMA_VERSIONS {
            bail!("{} has more than the {MAX_SCHEMA_VERSIONS} versions that a store holds", client.url());
        }
        bar.inc(1);
    }
    drop(bar);

    let (bar, mut size_bytes) = (progress(Some(listed.len() as u64), "versions {wide_bar} {pos}/{len}"), 0);
    let mut read = stream::iter(listed).map(|listed| read_version(client, listed)).buffered(REQUESTS_IN_FLIGHT);
    while let Some((version, unsupported)) = read.try_next().await? {
        // Subjects share schemas, so the versions may take more bytes here than they will in the store.
        size_bytes += version.text.len();
        if size_bytes > 8 * MAX_REGISTRY_BYTES {
            bail!("{} has more than the {} MiB of schemas that a store holds", client.url(), MAX_REGISTRY_BYTES >> 20);
        }
        contents.versions.push(version);
        contents.unsupported.extend(unsupported);
        bar.inc(1);
    }
    Ok(contents)
}

/// Reads a subject's list of versions, and its own settings if it has any.
async fn read_subject(client: &RegistryClient, subject: &str) -> Result<(Vec<Listed>, Option<Value>)> {
    let segment = path_segment(subject)?;
    // The whole list is read first, so that a version which is registered in between is not taken for a deleted one.
    let all: Option<BTreeSet<i32>> = client.get(&format!("/subjects/{segment}/versions?deleted=true")).await?;
    let all = all.with_context(|| has_gone(client, &format!("subject {subject:?}")))?;
    let live: BTreeSet<i32> = client.get(&format!("/subjects/{segment}/versions")).await?.unwrap_or_default();
    let versions = all.iter().map(|version| (subject.to_owned(), *version, !live.contains(version))).collect();
    Ok((versions, client.get(&format!("/config/{segment}")).await?))
}

/// Reads a version, and names what it has that cannot be imported.
async fn read_version(
    client: &RegistryClient,
    (subject, version, is_deleted): Listed,
) -> Result<(ForeignVersion, Option<String>)> {
    let name = format!("version {version} of {subject:?}");
    let body = client.version(&subject, version).await?.with_context(|| has_gone(client, &name))?;
    let unsupported = !(asks_for_nothing(&body.metadata) && asks_for_nothing(&body.rule_set));
    let guid =
        body.guid.as_deref().map(|guid| SchemaGuid::parse(guid).with_context(|| format!("{name} has a bad GUID")));
    let references = body.references().iter().map(|to| SchemaReference {
        name: to.name.clone(),
        subject: to.subject.clone(),
        version: to.version,
    });
    let foreign = ForeignVersion {
        subject,
        version: SchemaVersion(version),
        is_deleted,
        id: SchemaId(body.id.with_context(|| format!("{name} has no id"))?),
        guid: guid.transpose()?,
        kind: body.kind().with_context(|| format!("cannot import {name}"))?,
        references: references.collect(),
        text: body.schema,
    };
    Ok((foreign, unsupported.then(|| format!("the metadata or the rules of {name}"))))
}

fn has_gone(client: &RegistryClient, what: &str) -> String {
    format!("{} lists {what} but does not give it; if it has just been deleted, try again", client.url())
}

impl Contents {
    /// Takes in the body of `/config`, or of a subject's `/config/SUBJECT`.
    fn add_settings(&mut self, subject: Option<&String>, body: Option<Value>) -> Result<()> {
        let owner = subject.map_or("the registry".into(), |subject| format!("subject {subject:?}"));
        for (name, value) in body.iter().filter_map(Value::as_object).flatten() {
            match value.as_str().filter(|_| ["compatibilityLevel", "compatibility"].contains(&name.as_str())) {
                Some(level) => {
                    let unknown = || format!("{owner} has the unknown level {}", escape_name(level));
                    self.levels.push((subject.cloned(), CompatibilityLevel::from_name(level).with_context(unknown)?));
                }
                None if asks_for_nothing(value) => {}
                None => self.unsupported.push(format!("the setting {name:?} of {owner}")),
            }
        }
        Ok(())
    }
}
