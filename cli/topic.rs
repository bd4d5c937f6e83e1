use std::io::stdout;

use anyhow::{Result, bail};
use siltlog_admin::{
    Admin, AdminError, Alteration, ConfigEdit, EditOp, Mode, NewTopic, Outlook, ResetPlan, TopicReport, check_config,
    check_partition_count, check_topic_name, check_trimmable,
};
use siltlog_manifest::Manifest;
use siltlog_manifest::state::{TopicConfig, TopicRef};
use siltlog_reader::{Place, Reader};
use siltlog_store::Access;

use crate::stakes;
use crate::store::{MEMORY_BYTES, StoreArgs, admin, choose_partitions, find_topic};
use crate::terminal::{self, confirm, count, note, note_table, size, table};
use crate::values::{self, key_value, show_time};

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
        /// The new total, which must be greater
        #[arg(short, long, value_name = "N", group = "change")]
        partitions: Option<u32>,
        /// A setting to change; may be repeated
        #[arg(short, long, value_name = "KEY=VALUE", value_parser = key_value, group = "change")]
        config: Vec<(String, String)>,
        /// A setting to put back to its default; may be repeated
        #[arg(long, value_name = "KEY", group = "change")]
        unset: Vec<String>,
        /// Do not ask before lowering retention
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
        before: Place,
        /// Only this partition
        #[arg(long, value_name = "N")]
        partition: Option<u32>,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Delete a topic; its name is free at once, and it can be restored for a day
    Delete {
        name: String,
        /// Make it impossible to restore. Also works on a topic that is already deleted
        #[arg(long)]
        purge: bool,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Bring back the topic that was last deleted under a name
    Restore {
        name: String,
        /// Another name for it
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<String>,
    },
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let access = match &command {
        // A request that is wrong in itself must not leave a new store behind.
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
        Topics { admin: admin(&manifest), reader: Reader::new(manifest.clone(), MEMORY_BYTES, None), manifest };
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
        Command::Describe { name, json } => topics.describe(&name, json),
        Command::Alter { name, partitions, config, unset, yes } => {
            topics.alter(&name, Alteration { partitions, edits: edits(config, unset), replaces: false }, yes).await
        }
        Command::Trim { name, before, partition, yes } => topics.trim(&name, before, partition, yes).await,
        Command::Delete { name, purge, yes } => topics.delete(&name, purge, yes).await,
        Command::Restore { name, new_name } => topics.restore(&name, new_name.as_ref().unwrap_or(&name)).await,
    };
    topics.manifest.close().await;
    outcome
}

fn edits(set: Vec<(String, String)>, unset: Vec<String>) -> Vec<ConfigEdit> {
    let unset = unset.into_iter().map(|name| ConfigEdit { name, op: EditOp::Unset });
    unset.chain(set.into_iter().map(|(name, value)| ConfigEdit { name, op: EditOp::Set(value) })).collect()
}

struct Topics {
    manifest: Manifest,
    admin: Admin,
    reader: Reader,
}

impl Topics {
    async fn create(&self, new: NewTopic, if_not_exists: bool) -> Result<()> {
        match self.admin.create(&new, Mode::Commit).await {
            Ok((_, partitions, _)) => {
                note(format_args!("created topic {} with {}", new.name, count(partitions, "partition")))
            }
            Err(error @ AdminError::TopicExists(_)) if if_not_exists => note(error),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn list(&self, deleted: bool, json: bool) -> Result<()> {
        let state = self.manifest.snapshot();
        let mut reports: Vec<_> = if deleted {
            state.deleted_topics().map(TopicReport::new).collect()
        } else {
            state.topics().map(TopicReport::new).collect()
        };
        reports.sort_by(|a, b| (&a.name, a.deleted_at).cmp(&(&b.name, b.deleted_at)));
        if json {
            return terminal::print_json(&reports);
        }
        let header = format!("NAME\tPARTITIONS\tRECORDS\tSTORED{}", if deleted { "\tDELETED" } else { "" });
        let rows = reports.iter().map(|topic| {
            let deleted_at = topic.deleted_at.map(|at| format!("\t{}", show_time(at))).unwrap_or_default();
            format!(
                "{}\t{}\t{}\t{}{deleted_at}",
                topic.name,
                topic.partitions.len(),
                topic.record_count(),
                size(topic.stored_bytes)
            )
        });
        Ok(table(stdout(), [header].into_iter().chain(rows))?)
    }

    fn describe(&self, name: &str, json: bool) -> Result<()> {
        let topic = TopicReport::new(find_topic(&self.manifest.snapshot(), name)?);
        if json {
            return terminal::print_json(&topic);
        }
        let mut rows = vec![
            format!(
                "Name\t{name}\nId\t{}\nRecords\t{}\nStored\t{}",
                topic.id,
                topic.record_count(),
                size(topic.stored_bytes)
            ),
            "\nSETTING\tVALUE".into(),
        ];
        rows.extend(topic.config.iter().map(|(name, value)| format!("{name}\t{}", value.escape_debug())));
        rows.push("\nPARTITION\tSTART\tEND\tSTORED".into());
        let partitions = topic.partitions.iter();
        rows.extend(partitions.map(|one| {
            format!("{}\t{}\t{}\t{}", one.partition, one.start_offset, one.end_offset, size(one.stored_bytes))
        }));
        Ok(table(stdout(), rows)?)
    }

    async fn alter(&self, name: &str, change: Alteration, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic = find_topic(&state, name)?;
        let id = TopicRef::Id(topic.id);
        let after = self.admin.alter(&id, &change, Mode::Rehearse).await?;
        let lowered: Vec<_> = limits(&topic.config)
            .into_iter()
            .zip(limits(&after))
            .filter(|((_, old), (_, new))| new < old)
            .map(|((setting, old), (_, new))| format!("{setting}\t{}\t{new}", show_limit(old)))
            .collect();
        if !lowered.is_empty() {
            note_table(["SETTING\tBEFORE\tAFTER".to_owned()].into_iter().chain(lowered));
            let now_ms = self.manifest.host().now_ms();
            let outlook = Outlook::of_retention(&self.reader, &state, topic, &after, now_ms).await;
            let going =
                outlook.as_ref().map_or("those beyond the new limit".into(), |one| count(one.offsets, "offset"));
            note(format_args!("{}; the compactor's next pass will drop {going}", holds(&TopicReport::new(topic))));
            stakes::show(&outlook);
            if let Ok(outlook) = outlook {
                stakes::show_soon(&self.reader, &state, topic, &after, &outlook, now_ms).await;
            }
            confirm("Lower its retention?", yes)?;
        }
        self.admin.alter(&id, &change, Mode::Commit).await?;
        if after.compacts && !topic.config.compacts && topic.stored_bytes() > 0 {
            note("warning: compaction will remove all but the latest record of each key, and any record with no key");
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

    async fn trim(&self, name: &str, before: Place, partition: Option<u32>, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic = find_topic(&state, name)?;
        check_trimmable(topic)?;
        let chosen = choose_partitions(topic, partition)?;
        let partitions = || topic.partitions().filter(|(index, _)| chosen.contains(index));
        if let Some(last_end) = ResetPlan::overshoot(topic, &chosen, before) {
            bail!("the offset is past the end of the topic, which is {last_end}; to drop everything, use --before end");
        }
        let now_ms = self.manifest.host().now_ms();
        let (mut cuts, mut rows, mut total) =
            (Vec::new(), vec!["PARTITION\tSTART\tNEW START\tEND\tDROPPED".to_owned()], 0);
        let offsets = self.reader.offsets_of(&state, topic, chosen.clone(), before, now_ms).await?;
        for ((index, partition), offset) in partitions().zip(offsets) {
            let (start, end) = (partition.start_offset(), partition.end_offset());
            let cut = if before == Place::End { end } else { offset };
            rows.push(format!("{index}\t{start}\t{cut}\t{end}\t{}", cut - start));
            cuts.push((index, cut));
            total += cut - start;
        }
        if total == 0 {
            note(format_args!("topic {name} has no records before that"));
            return Ok(());
        }
        note_table(rows);
        stakes::show(&Outlook::of_trim(&self.reader, &state, topic, &cuts).await);
        let has_gaps = partitions().any(|(_, partition)| partition.plain_from() > partition.start_offset());
        let going = count(total, if has_gaps { "offset" } else { "record" });
        confirm(&format!("Drop {going} for good?"), yes)?;
        let cuts: Vec<_> = cuts.into_iter().map(|(index, cut)| (index, Some(cut))).collect();
        self.admin
            .trim(&self.reader, &TopicRef::Id(topic.id), &cuts)
            .await?
            .into_iter()
            .try_for_each(|start| start.map(drop))?;
        note(format_args!("dropped {going} from topic {name}"));
        Ok(())
    }

    async fn delete(&self, name: &str, purge: bool, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let topic =
            find_topic(&state, name).or_else(|error| state.last_deleted(name).filter(|_| purge).ok_or(error))?;
        note(holds(&TopicReport::new(topic)));
        let ends = Vec::from_iter(topic.partitions().map(|(index, partition)| (index, partition.end_offset())));
        stakes::show(&Outlook::of_trim(&self.reader, &state, topic, &ends).await);
        confirm(if purge { "Delete it for good?" } else { "Delete it?" }, yes)?;
        self.admin.delete(&TopicRef::Id(topic.id), purge).await?;
        let afterwards =
            if purge { "it cannot be restored" } else { "for a day, `siltlog topic restore` brings it back" };
        note(format_args!("deleted topic {name}; {afterwards}"));
        Ok(())
    }

    async fn restore(&self, name: &str, new_name: &str) -> Result<()> {
        match self.admin.restore(name, new_name).await {
            Ok(()) => note(format_args!("restored topic {new_name}")),
            Err(error @ AdminError::TopicExists(_)) => bail!("{error}; give the restored one another name with --as"),
            Err(error @ AdminError::NothingToRestore(_)) => bail!("{error}; see `siltlog topic list --deleted`"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn holds(topic: &TopicReport) -> String {
    let (records, partitions) = (count(topic.record_count(), "record"), count(topic.partitions.len(), "partition"));
    format!("topic {} holds {records} ({}) in {partitions}", topic.name, size(topic.stored_bytes))
}

/// The limits in force, with the greatest number for none.
fn limits(config: &TopicConfig) -> [(&'static str, u64); 2] {
    [("retention.ms", config.retention_ms.map(i64::cast_unsigned)), ("retention.bytes", config.retention_bytes)]
        .map(|(setting, limit)| (setting, limit.unwrap_or(u64::MAX)))
}

fn show_limit(limit: u64) -> String {
    if limit == u64::MAX { "no limit".into() } else { limit.to_string() }
}
