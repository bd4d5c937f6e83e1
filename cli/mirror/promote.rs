//! `siltlog topic promote`, and what `topic describe` shows of a mirrored topic.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use siltlog_admin::{MirrorStatus, TopicMirrorReport};
use siltlog_manifest::Manifest;
use siltlog_mirror::{PromoteError, Promotion, mirrored_topic};
use siltlog_store::Access;

use super::{bootstrap_servers, connect};
use crate::store::{StoreArgs, find_topic};
use crate::terminal::{self, confirm, count, escape_name, note, note_table};
use crate::values::show_time;

#[derive(clap::Args)]
#[command(after_help = "\
Stop the topic's producers and consumers at the source first, and let the mirror catch up.

Examples:
  siltlog topic promote orders payments
  siltlog topic promote orders --client-config client.properties --dry-run
  siltlog topic promote orders --force")]
pub struct Args {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// The source's bootstrap servers [default: those that the mirror last used]
    #[arg(long, value_name = "HOST:PORT,…", value_parser = bootstrap_servers)]
    from: Option<String>,
    /// A Java client's properties file, for TLS and SASL
    #[arg(long, value_name = "FILE")]
    client_config: Option<PathBuf>,
    /// Do not copy the offsets of consumer groups one last time
    #[arg(long)]
    no_groups: bool,
    /// Promote the copy as it is, without asking the source. This is for a source that is gone
    #[arg(long, conflicts_with_all = ["from", "client_config", "no_groups"])]
    force: bool,
    /// Check and show, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Print what was promoted as JSON, on stdout
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let manifest = store.manifest(if args.dry_run { Access::Read } else { Access::Write }).await?;
    let outcome = promote(&manifest, &args).await;
    manifest.finish_background_writes().await;
    outcome
}

async fn promote(manifest: &Manifest, args: &Args) -> Result<()> {
    let mut promotions = check_all(manifest, args).await?;
    show(&promotions);
    if !args.dry_run && !promotions.is_empty() {
        confirm("End the mirroring for good, and take producers here?", args.yes)?;
        // The source may have moved on while the question was open.
        if !args.yes {
            let shown = BTreeSet::from_iter(promotions.iter().map(Promotion::topic_id));
            promotions = check_all(manifest, args).await?;
            if !promotions.iter().all(|promotion| shown.contains(&promotion.topic_id())) {
                bail!("nothing was changed; a topic has been replaced since it was shown");
            }
        }
        for promotion in &promotions {
            let name = &promotion.topic;
            promotion.commit(manifest).await.with_context(|| format!("cannot promote topic {name}"))?;
            note(format_args!("promoted topic {name}"));
        }
        note("restart the clients with this cluster's address; they cannot move over while they run");
    }
    if args.json { terminal::print_json(&promotions) } else { Ok(()) }
}

/// Checks every topic before any is promoted. One that has been promoted already is left out, so that the command can
/// be run again after a failure.
async fn check_all(manifest: &Manifest, args: &Args) -> Result<Vec<Promotion>> {
    let (state, mut promotions) = (manifest.sync().await?, Vec::new());
    for name in BTreeSet::from_iter(&args.names) {
        find_topic(&state, name)?;
        let checked = match mirrored_topic(&state, name) {
            Err(PromoteError::Promoted) => {
                note(format_args!("topic {name} has been promoted already"));
                continue;
            }
            Err(error) => Err(error),
            Ok(_) if args.force => Promotion::force(&state, name, manifest.host().now_ms()),
            Ok((_, mirror)) => {
                let address = args.from.as_ref().unwrap_or(&mirror.source.address);
                let source = connect(address, args.client_config.as_deref())?;
                Promotion::check(manifest, name, &*source, !args.no_groups).await
            }
        };
        promotions.push(checked.with_context(|| format!("nothing was changed; cannot promote topic {name}"))?);
    }
    Ok(promotions)
}

fn show(promotions: &[Promotion]) {
    if promotions.is_empty() {
        return;
    }
    let rows = promotions.iter().map(|promotion| {
        let Promotion { topic, source_address, end_offsets, groups, .. } = promotion;
        let status = if promotion.is_forced { "not checked" } else { "caught up" };
        format!("{topic}\t{source_address}\t{}\t{status}\t{}", end_offsets.len(), groups.len())
    });
    note_table(["TOPIC\tSOURCE\tPARTITIONS\tRECORDS\tGROUPS COPIED".to_owned()].into_iter().chain(rows));
    for Promotion { topic, kept_groups, warnings, .. } in promotions {
        for group in kept_groups.iter().map(|group| escape_name(group)) {
            note(format_args!(
                "warning: topic {topic}: group {group} has members here or has committed here, so it does not get all \
                 of its offsets from the source; `siltlog group reset` moves it"
            ));
        }
        warnings.iter().for_each(|warning| note(format_args!("warning: topic {topic}: {warning}")));
    }
}

/// The lines that `topic describe` adds for a topic that is or was mirrored. Each begins with a line break.
pub fn describe(mirror: &TopicMirrorReport) -> String {
    let TopicMirrorReport { source_topic, source_address, source_cluster_id, .. } = mirror;
    let cluster = escape_name(source_cluster_id);
    let mut rows = vec![format!("Mirror of\t{source_topic} at {source_address} (cluster {cluster})")];
    rows.push(match (mirror.promoted_at, &mirror.problem) {
        (Some(at), _) => format!("Status\tpromoted at {}", show_time(at)),
        (None, Some(problem)) => format!("Status\tstopped: {}", problem.replace(char::is_control, " ")),
        (None, None) => "Status\tmirroring; it takes no producers until it is promoted".to_owned(),
    });
    if mirror.status != MirrorStatus::Promoted {
        rows.push(match mirror.copied_at {
            Some(at) => {
                format!("Lag\t{} at {}, when the mirror last wrote", count(mirror.lag, "offset"), show_time(at))
            }
            None => "Lag\tnothing has been copied yet".to_owned(),
        });
    }
    if !mirror.local_settings.is_empty() {
        rows.push(format!("Set here\t{}", mirror.local_settings.join(", ")));
    }
    rows.extend(mirror.warnings.iter().map(|warning| format!("Warning\t{warning}")));
    rows.iter().flat_map(|row| ["\n", row]).collect()
}
