//! `siltlog topic`: creates, lists, describes, alters, trims, deletes and restores topics. `erase.rs` erases keys.

use std::io::stdout;

use anyhow::{Result, anyhow, bail};
use siltlog_admin::{
    Admin, AdminError, AdminOperation, ConfigEdit, EditOp, ExecutionMode, NewTopic, PlanError, Prices, TopicChange,
    TopicReport, check_config, check_partition_count, check_topic_name, check_trimmable, find_deleted,
};
use siltlog_manifest::Manifest;
use siltlog_metadata::{State, TopicConfig};
use siltlog_reader::{OffsetSpec, Reader};
use siltlog_store::Access;

use crate::cost::class_advice;
use crate::mirror::promote;
use crate::store::{MEMORY_BYTES, StoreArgs, admin, choose_partitions, find_topic};
use crate::terminal::{self, confirm, count, note, size, table};
use crate::values::{self, key_value, show_time};
use crate::{erase, preview};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a topic, and the store if there is none
    #[command(after_help = "Example:\n  siltlog topic create orders -p 24 -c retention.ms=1209600000")]
    Create {
        name: String,
        #[arg(short, long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        partitions: u32,
        /// A topic setting, by Kafka's name; may be repeated
        #[arg(short, long, value_name = "KEY=VALUE", value_parser = key_value)]
        config: Vec<(String, String)>,
        /// Succeed, and change nothing, if the topic exists
        #[arg(long)]
        if_not_exists: bool,
    },
    /// List the topics
    List {
        /// List the deleted topics that can be restored instead
        #[arg(long)]
        deleted: bool,
        #[arg(long)]
        json: bool,
    },
    /// Show a topic's settings and partitions
    Describe {
        name: String,
        #[arg(long)]
        json: bool,
    },
    /// Add partitions or change settings
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Alter {
        name: String,
        /// The new number of partitions, which must be greater than the present one
        #[arg(short, long, value_name = "N", group = "change")]
        partitions: Option<u32>,
        /// A setting to change; may be repeated
        #[arg(short, long, value_name = "KEY=VALUE", value_parser = key_value, group = "change")]
        config: Vec<(String, String)>,
        /// A setting to put back to its default; may be repeated
        #[arg(long, value_name = "KEY", group = "change")]
        unset: Vec<String>,
        /// Do not ask before making retention or key compaction stricter
        #[arg(short, long)]
        yes: bool,
    },
    /// Drop a topic's oldest records
    #[command(
        after_help = "Examples:\n  siltlog topic trim orders --before -30d\n  siltlog topic trim orders --before 1000 --partition 3"
    )]
    Trim {
        name: String,
        /// The first record to keep: an offset, a time, or end
        #[arg(long, value_name = "OFFSET|TIME", allow_hyphen_values = true, value_parser = values::place)]
        before: OffsetSpec,
        /// Only this partition
        #[arg(long, value_name = "N")]
        partition: Option<u32>,
        /// Do not ask for confirmation
        #[arg(short, long)]
        yes: bool,
    },
    Erase(erase::Args),
    /// Delete a topic; its name is free at once, and it can be restored for a day
    Delete {
        name: String,
        /// Make the topic impossible to restore. Also works on a topic that is already deleted
        #[arg(long)]
        purge: bool,
        /// Purge the deleted topic with this id, which `topic list --deleted` shows
        #[arg(long, requires = "purge", allow_hyphen_values = true)]
        id: Option<String>,
        /// Do not ask for confirmation
        #[arg(short, long)]
        yes: bool,
    },
    /// Bring back a deleted topic
    Restore {
        name: String,
        /// Which of the topics that were deleted under the name, as `topic list --deleted` shows. By default, the last
        #[arg(long, allow_hyphen_values = true)]
        id: Option<String>,
        /// Restore the topic under this name
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<String>,
    },
    /// End the mirroring of topics that have caught up, and open them to producers
    Promote(promote::Args),
}

/// A `retention.ms` below this gets a warning, because it was most likely meant as a number of seconds or days.
const SHORT_RETENTION_MS: i64 = 60_000;

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    if let Command::Promote(args) = command {
        return promote::run(store, args).await;
    }
    let access = match &command {
        Command::Erase(args) => return erase::run(store, args).await,
        // These checks come before the store is opened, so that an invalid request does not leave a new store behind.
        Command::Create { name, partitions, config, .. } => {
            check_topic_name(name)?;
            check_partition_count(*partitions)?;
            check_config(&edits(config.clone(), Vec::new()))?;
            Access::Create
        }
        Command::List { .. } | Command::Describe { .. } => Access::Read,
        _ => Access::Write,
    };
    let manifest = store.manifest(access).await?;
    let topics =
        TopicCommands { admin: admin(&manifest), reader: Reader::new(manifest.clone(), MEMORY_BYTES, None), manifest };
    let outcome = match command {
        Command::Create { name, partitions, config, if_not_exists } => {
            topics
                .create(
                    NewTopic { name, partitions: Some(partitions), config: edits(config, Vec::new()) },
                    if_not_exists,
                )
                .await
        }
        Command::List { deleted, json } => topics.list(deleted, json),
        Command::Describe { name, json } => topics.describe(store, &name, json).await,
        Command::Erase(_) => unreachable!("it has been run above"),
        Command::Alter { name, partitions, config, unset, yes } => {
            topics
                .alter(&name, TopicChange { partitions, edits: edits(config, unset), replaces_config: false }, yes)
                .await
        }
        Command::Trim { name, before, partition, yes } => topics.trim(&name, before, partition, yes).await,
        Command::Delete { name, purge, id, yes } => topics.delete(&name, id.as_deref(), purge, yes).await,
        Command::Restore { name, id, new_name } => {
            topics.restore(&name, id.as_deref(), new_name.as_ref().unwrap_or(&name)).await
        }
        Command::Promote(_) => unreachable!("it has been run above"),
    };
    topics.manifest.finish_background_writes().await;
    outcome
}

fn edits(set: Vec<(String, String)>, unset: Vec<String>) -> Vec<ConfigEdit> {
    let unset = unset.into_iter().map(|name| ConfigEdit { name, op: EditOp::Unset });
    unset.chain(set.into_iter().map(|(name, value)| ConfigEdit { name, op: EditOp::Set(value) })).collect()
}

/// The open store that the subcommands work on.
struct TopicCommands {
    manifest: Manifest,
    admin: Admin,
    reader: Reader,
}

impl TopicCommands {
    async fn create(&self, new: NewTopic, if_not_exists: bool) -> Result<()> {
        match self.admin.create_topic(&new, ExecutionMode::Commit).await {
            Ok((_, partitions, config)) => {
                note(format_args!("created topic {} with {}", new.name, count(partitions, "partition")));
                warn_of_settings(&config, &new.config);
            }
            Err(error @ AdminError::TopicExists(_)) if if_not_exists => note(error),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn list(&self, deleted: bool, json: bool) -> Result<()> {
        let state = self.manifest.snapshot();
        let mut reports: Vec<_> = if deleted {
            state.deleted_topics().map(|topic| TopicReport::new(&state, topic)).collect()
        } else {
            state.topics().map(|topic| TopicReport::new(&state, topic)).collect()
        };
        reports.sort_by(|a, b| (&a.name, a.deleted_at).cmp(&(&b.name, b.deleted_at)));
        if json {
            return terminal::print_json(&reports);
        }
        let has_mirrors = !deleted && state.topics().any(|topic| state.is_mirrored(topic.id));
        let more = [(deleted, "\tDELETED\tID"), (has_mirrors, "\tMIRROR")].into_iter().find(|(is_shown, _)| *is_shown);
        let header = format!("NAME\tPARTITIONS\tRECORDS\tSTORED{}", more.map_or("", |(_, columns)| columns));
        let rows = reports.iter().map(|topic| {
            let deleted_at =
                topic.deleted_at.map(|at| format!("\t{}\t{}", show_time(at), topic.id)).unwrap_or_default();
            let status = topic.mirror.as_ref().map_or("-", |mirror| mirror.status.name());
            let mirror = if has_mirrors { format!("\t{status}") } else { String::new() };
            format!(
                "{}\t{}\t{}\t{}{deleted_at}{mirror}",
                topic.name,
                topic.partitions.len(),
                topic.record_count(),
                size(topic.stored_bytes)
            )
        });
        Ok(table(stdout(), [header].into_iter().chain(rows))?)
    }

    async fn describe(&self, store: &StoreArgs, name: &str, json: bool) -> Result<()> {
        let state = self.manifest.snapshot();
        let mut topic = TopicReport::new(&state, find_topic(&state, name)?);
        if let Some(erasures) = &mut topic.erasures {
            erase::add_versioning(erasures, store, &self.manifest).await;
        }
        if json {
            return terminal::print_json(&topic);
        }
        let tables =
            if topic.tables.is_empty() { String::new() } else { format!("\nTables\t{}", topic.tables.join(", ")) };
        let mirror = topic.mirror.as_ref().map(promote::describe).unwrap_or_default();
        let mut rows = vec![
            format!(
                "Name\t{name}\nId\t{}\nRecords\t{}\nStored\t{}{tables}{mirror}",
                topic.id,
                topic.record_count(),
                size(topic.stored_bytes)
            ),
            "\nSETTING\tVALUE".into(),
        ];
        rows.extend(topic.config.iter().map(|(name, value)| {
            let remark = topic.not_in_force.get(name.as_str()).map(|policy| format!(" ({})", not_in_force(policy)));
            format!("{name}\t{}{}", value.escape_debug(), remark.unwrap_or_default())
        }));
        rows.push("\nPARTITION\tSTART\tEND\tSTORED".into());
        let partitions = topic.partitions.iter();
        rows.extend(partitions.map(|partition| {
            format!(
                "{}\t{}\t{}\t{}",
                partition.partition,
                partition.start_offset,
                partition.end_offset,
                size(partition.stored_bytes)
            )
        }));
        rows.extend(topic.erasures.iter().flat_map(erase::report_rows));
        Ok(table(stdout(), rows)?)
    }

    async fn alter(&self, name: &str, change: TopicChange, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic = find_topic(&state, name)?;
        let operation = AdminOperation::AlterTopic { topic: topic.id, change: change.clone() };
        if preview::show(&self.admin, &self.reader, &operation).await? {
            note(size_summary(&TopicReport::new(&state, topic)));
            confirm("Change its settings?", yes)?;
        }
        self.admin.perform(&self.reader, &operation).await?;
        if let Some(altered) = self.manifest.snapshot().topic(topic.id) {
            warn_of_settings(&altered.config, &change.edits);
        }
        if let Some(partitions) = change.partitions {
            note(format_args!(
                "warning: going from {} to {partitions} partitions, keys will move: a key's new records may go to another \
                 partition than its old ones, so their order is not kept across this change",
                topic.partition_count()
            ));
        }
        note(format_args!("altered topic {name}"));
        Ok(())
    }

    async fn trim(&self, name: &str, before: OffsetSpec, partition: Option<u32>, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic = find_topic(&state, name)?;
        check_trimmable(topic)?;
        let chosen = choose_partitions(topic, partition)?;
        let now_ms = self.manifest.host().now_ms();
        let operation = match AdminOperation::trim_before(&self.reader, &state, topic, chosen, before, now_ms).await {
            Err(error @ PlanError::PastEnd { .. }) => bail!("{error}; to drop everything, use --before end"),
            planned => planned?,
        };
        if !preview::show(&self.admin, &self.reader, &operation).await? {
            note(format_args!("topic {name} has no records before that"));
            return Ok(());
        }
        confirm("Drop them for good?", yes)?;
        self.admin.perform(&self.reader, &operation).await?;
        note(format_args!("trimmed topic {name}"));
        Ok(())
    }

    async fn delete(&self, name: &str, id: Option<&str>, purge: bool, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic = match find_topic(&state, name) {
            _ if id.is_some() => find_deleted(&state, name, id).map_err(with_help)?,
            Err(_) if purge && state.last_deleted(name).is_some() => {
                note_others_deleted(&state, name, "purges");
                find_deleted(&state, name, None)?
            }
            found => found?,
        };
        let operation = AdminOperation::DeleteTopic { topic: topic.id, purge };
        note(size_summary(&TopicReport::new(&state, topic)));
        preview::show(&self.admin, &self.reader, &operation).await?;
        confirm(if purge { "Delete it for good?" } else { "Delete it?" }, yes)?;
        self.admin.perform(&self.reader, &operation).await?;
        let afterwards =
            if purge { "it cannot be restored" } else { "for a day, `siltlog topic restore` brings it back" };
        note(format_args!("deleted topic {name}; {afterwards}"));
        Ok(())
    }

    async fn restore(&self, name: &str, id: Option<&str>, new_name: &str) -> Result<()> {
        if id.is_none() {
            note_others_deleted(&*self.manifest.sync().await?, name, "restores");
        }
        self.admin.restore_topic(name, id, new_name).await.map_err(with_help)?;
        note(format_args!("restored topic {new_name}"));
        Ok(())
    }
}

/// Says which topic the command takes, if several were deleted under `name`.
fn note_others_deleted(state: &State, name: &str, verb: &str) {
    let deleted = state.deleted_topics().filter(|topic| *topic.name == *name).count();
    if deleted > 1 {
        note(format_args!(
            "{deleted} topics were deleted under this name, and this {verb} the last; --id chooses another from `siltlog \
             topic list --deleted`"
        ));
    }
}

/// Adds what the operator can do about the error.
fn with_help(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::TopicExists(_) => anyhow!("{error}; give the restored one another name with --as"),
        AdminError::NoSuchDeletedTopic { .. } => anyhow!("{error}; see `siltlog topic list --deleted`"),
        error => error.into(),
    }
}

/// Warns of each edit that has no effect under `config`, looks like a number in the wrong unit, or raises the bill.
fn warn_of_settings(config: &TopicConfig, edits: &[ConfigEdit]) {
    for ConfigEdit { name, .. } in edits.iter().filter(|edit| edit.op != EditOp::Unset) {
        let short_ms = config.retention_ms.filter(|ms| name == "retention.ms" && *ms < SHORT_RETENTION_MS);
        if let Some(policy) = config.missing_policy(name) {
            note(format_args!("warning: {name} is {}", not_in_force(policy)));
        } else if let Some(short_ms) = short_ms {
            note(format_args!("warning: {name} is only {short_ms}ms, so new records will be removed almost at once"));
        }
    }
    let changes_price =
        edits.iter().any(|edit| ["siltlog.storage.class", "retention.ms"].contains(&edit.name.as_str()));
    let class =
        Prices::default().compare_by_age(config).filter(|class| changes_price && class.costs_more_than_standard);
    if let Some((level, advice)) = class.and_then(|class| class_advice(&class, 0.0)) {
        note(format_args!("{level}: on S3, {advice}"));
    }
}

fn not_in_force(policy: &str) -> String {
    format!("not in force, because cleanup.policy lacks {policy}")
}

fn size_summary(topic: &TopicReport) -> String {
    let (records, partitions) = (count(topic.record_count(), "record"), count(topic.partitions.len(), "partition"));
    format!("topic {} holds {records} ({}) in {partitions}", topic.name, size(topic.stored_bytes))
}
