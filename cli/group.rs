//! `siltlog group`.

use std::io::stderr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use siltlog_admin::{Admin, AdminError, TopicDefaults, check_group_name};
use siltlog_manifest::Manifest;
use siltlog_manifest::state::groups::request::Forgiveness;
use siltlog_manifest::state::groups::{Group, Part};
use siltlog_manifest::state::{State, Topic};
use siltlog_reader::{Place, Reader};
use siltlog_store::Access;

use crate::consume::offset_of;
use crate::store::{MEMORY_BYTES, PATIENCE, StoreArgs, choose_partitions, find_group, find_topic};
use crate::terminal::{confirm, count, note, or_dash, plain, table};
use crate::{lag, values};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the groups, the most endangered first
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show a group's lag, its margin before retention, and what it has lost; the most endangered partition first
    Describe {
        group: String,
        #[arg(long)]
        json: bool,
    },
    /// Move a group's offsets in a topic, and clear its losses there. Makes the group if there is none
    #[command(after_help = "Examples:
  siltlog group reset billing --topic orders --to -2h
  siltlog group reset billing --topic orders --to current   # only clears the losses; members may be active")]
    Reset {
        group: String,
        #[arg(long)]
        topic: String,
        /// The next record to read
        #[arg(long, value_name = "start|end|current|OFFSET|TIME", allow_hyphen_values = true, value_parser = destination)]
        to: Destination,
        /// Only this partition
        #[arg(short, long, value_name = "N")]
        partition: Option<u32>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Make retention wait for the group's unread records
    #[command(after_help = "Example:\n  siltlog group hold billing --max 30d")]
    Hold {
        group: String,
        /// How much longer than its topic's retention a record is kept, at most
        #[arg(long, value_name = "DURATION", value_parser = hold)]
        max: i64,
    },
    /// End a group's hold
    Release { group: String },
    /// Delete a group, with its offsets and its hold
    Delete {
        group: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Clone, Copy, clap::Args)]
pub struct Consent {
    /// Put the group's members out of it, as when they have died and no server is running to notice
    #[arg(long)]
    force: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

/// `None` is where the group is.
#[derive(Clone, Copy)]
pub struct Destination(Option<Place>);

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let only_reads = matches!(command, Command::List { .. } | Command::Describe { .. });
    let manifest = store.manifest(if only_reads { Access::Read } else { Access::Write }).await?;
    let groups = Groups {
        admin: Admin::new(manifest.clone(), TopicDefaults::default(), PATIENCE),
        reader: Reader::new(manifest.clone(), MEMORY_BYTES, None),
        manifest,
    };
    let outcome = match command {
        Command::List { json } => lag::list(&groups.manifest, &groups.reader, json).await,
        Command::Describe { group, json } => lag::describe(&groups.manifest, &groups.reader, &group, json).await,
        Command::Reset { group, topic, to, partition, consent } => {
            groups.reset(&group, &topic, to, partition, consent).await
        }
        Command::Hold { group, max } => groups.hold(&group, max).await,
        Command::Release { group } => groups.release(&group).await,
        Command::Delete { group, consent } => groups.delete(&group, consent).await,
    };
    groups.manifest.close().await;
    outcome
}

struct Groups {
    manifest: Manifest,
    admin: Admin,
    reader: Reader,
}

impl Groups {
    async fn reset(&self, name: &str, topic: &str, to: Destination, only: Option<u32>, consent: Consent) -> Result<()> {
        check_group_name(name)?;
        let state = self.manifest.sync().await?;
        let (group, topic) = (state.group(name), find_topic(&state, topic)?);
        let chosen = choose_partitions(topic, only)?;
        let Destination(Some(to)) = to else {
            return self.forgive(find_group(&state, name)?, topic, only, consent.yes).await;
        };
        let evicts = group.map_or(Ok(false), |group| evicts(&state, group, consent.force))?;
        let partitions = || topic.partitions().filter(|(index, _)| chosen.contains(index));
        let last_end = partitions().map(|(_, partition)| partition.end_offset()).max().unwrap_or(0);
        if matches!(to, Place::Offset(offset) if offset > last_end) {
            bail!("the offset is past the end of the topic, which is {last_end}; to skip everything, use --to end");
        }
        let (now_ms, mut offsets) = (self.manifest.host().now_ms(), Vec::new());
        let (mut rows, mut skipped, mut repeated) =
            (vec!["PARTITION\tSTART\tCOMMITTED\tNEW\tEND\tLOST".to_owned()], 0, 0);
        for (index, partition) in partitions() {
            let (part, start, end) =
                (Part { topic: topic.id, partition: index }, partition.start_offset(), partition.end_offset());
            let new = offset_of(&self.reader, &state, topic, index, to, now_ms).await?.clamp(start, end);
            let position = group.and_then(|group| group.position(part));
            let (old, lost) = (position.map(|one| one.committed.offset), position.map_or(0, |one| one.lost_records));
            let from = old.map_or(new, |old| old.clamp(start, end));
            (skipped, repeated) = (skipped + (new - from).max(0), repeated + (from - new).max(0));
            rows.push(format!("{index}\t{start}\t{}\t{new}\t{end}\t{lost}", or_dash(old)));
            offsets.push((part, new));
        }
        table(stderr(), rows)?;
        let question = match group {
            Some(_) => {
                note(format_args!("the group will skip {}, and read {repeated} again", count(skipped, "offset")));
                "Reset its offsets?"
            }
            None => {
                note(format_args!("there is no group {name:?} yet"));
                "Make it, with these offsets?"
            }
        };
        confirm(question, consent.yes)?;
        self.admin.reset_group(name, &offsets, evicts).await.map_err(with_help)?;
        note(format_args!(
            "reset group {} in {} of topic {}",
            plain(name),
            count(offsets.len(), "partition"),
            topic.name
        ));
        Ok(())
    }

    async fn forgive(&self, group: &Group, topic: &Topic, partition: Option<u32>, yes: bool) -> Result<()> {
        let chosen = group
            .positions_in(topic.id)
            .filter(|one| partition.is_none_or(|only| only == one.committed.part.partition));
        let lost: u64 = chosen.map(|position| position.lost_records).sum();
        note(format_args!("group {} has lost {} there", plain(&group.name), count(lost, "record")));
        if lost > 0 {
            confirm("Stop showing that?", yes)?;
            self.admin.forgive_group(&group.name, Forgiveness { topic: topic.id, partition }).await?;
            note("cleared its losses; its offsets have not moved");
        }
        Ok(())
    }

    async fn hold(&self, name: &str, hold_ms: i64) -> Result<()> {
        let state = self.manifest.sync().await?;
        let help = "to hold records for one that has not started, make it with `siltlog group reset`";
        let group = state.group(name).ok_or_else(|| anyhow!("there is no group {name:?}; {help}"))?;
        self.admin.hold_group(name, Some(hold_ms)).await?;
        let span = humantime::format_duration(Duration::from_millis(hold_ms as u64));
        note(format_args!("retention now waits up to {span} for what group {} has not read", plain(name)));
        if group.positions().next().is_none() {
            note("warning: it has committed no offset, and a hold covers only the topics in which it has");
        }
        Ok(())
    }

    async fn release(&self, name: &str) -> Result<()> {
        let was_held = find_group(&*self.manifest.sync().await?, name)?.hold_ms.is_some();
        self.admin.hold_group(name, None).await?;
        match was_held {
            true => note(format_args!("released group {}; retention no longer waits for it", plain(name))),
            false => note(format_args!("group {} has no hold", plain(name))),
        }
        Ok(())
    }

    async fn delete(&self, name: &str, consent: Consent) -> Result<()> {
        let state = self.manifest.sync().await?;
        let group = find_group(&state, name)?;
        let evicts = evicts(&state, group, consent.force)?;
        let topics = state.topics().filter(|topic| group.positions_in(topic.id).next().is_some());
        let rows = topics.map(|topic| format!("{}\t{}", topic.name, group.positions_in(topic.id).count()));
        table(stderr(), ["TOPIC\tOFFSETS".to_owned()].into_iter().chain(rows))?;
        if group.hold_ms.is_some() {
            note("its hold ends with it, so retention may drop what it has not read");
        }
        confirm("Delete the group and its offsets for good?", consent.yes)?;
        self.admin.delete_group(name, evicts).await.map_err(with_help)?;
        note(format_args!("deleted group {}", plain(name)));
        Ok(())
    }
}

/// Whether the group's members are to be put out. Once every writer has stopped, none of them can be active.
fn evicts(state: &State, group: &Group, force: bool) -> Result<bool> {
    if group.roster.is_empty() {
        return Ok(force);
    }
    if !force && state.writers().next().is_some() {
        return Err(with_help(AdminError::GroupActive(group.name.to_string())));
    }
    note(format_args!("this puts {} out of the group", count(group.roster.len(), "member")));
    Ok(true)
}

fn with_help(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::GroupActive(_) => anyhow!(
            "{error}; stop them first. One that was killed counts until a server sees its session end; --force does not wait"
        ),
        error => error.into(),
    }
}

fn destination(text: &str) -> Result<Destination, &'static str> {
    Ok(Destination(if text == "current" { None } else { Some(values::place(text)?) }))
}

fn hold(text: &str) -> Result<i64, String> {
    let hold_ms = i64::try_from(values::duration(text)?.as_millis()).ok().filter(|hold_ms| *hold_ms > 0);
    hold_ms.ok_or("it must be from 1ms to 292 million years; to end a hold, use `siltlog group release`".into())
}
