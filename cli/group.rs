//! `siltlog group`: resets, holds, releases and deletes groups. `lag.rs` prints their reports.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, anyhow, bail};
use siltlog_admin::{
    Admin, AdminError, AdminOperation, GroupChange, GroupReset, PartitionReset, PlanError, ResetPlan, ResetTo,
    check_group_name, hold_ms, must_evict, topics_outside_hold,
};
use siltlog_manifest::Manifest;
use siltlog_metadata::Topic;
use siltlog_metadata::groups::{Group, Position};
use siltlog_reader::Reader;
use siltlog_store::Access;

use crate::store::{MEMORY_BYTES, StoreArgs, admin, choose_partitions, find_group, find_topic, no_such_group};
use crate::terminal::{confirm, count, escape_name, note, note_table, or_dash};
use crate::values::show_span;
use crate::{lag, preview, values};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the groups, those most at risk of losing unread records first
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show a group's lag, its margin before retention, and what it has lost; the partition most at risk first
    Describe {
        group: String,
        #[arg(long)]
        json: bool,
    },
    /// Move a group's offsets in a topic, and clear its losses there. Creates the group if there is none
    #[command(after_help = "Examples:
  siltlog group reset billing --topic orders --to -2h
  siltlog group reset billing --topic orders --to current   # only clears the losses; members may be active")]
    Reset {
        group: String,
        #[arg(long)]
        topic: String,
        /// The next record to read
        #[arg(long, value_name = "start|end|current|OFFSET|TIME", allow_hyphen_values = true, value_parser = parse_reset_to)]
        to: ResetTo,
        /// Only this partition
        #[arg(short, long, value_name = "N")]
        partition: Option<u32>,
        #[command(flatten)]
        flags: ConfirmArgs,
    },
    /// Make retention wait for the group's unread records
    #[command(after_help = "Example:\n  siltlog group hold billing --max 30d")]
    Hold {
        group: String,
        /// How much longer than its topic's retention a record is kept, at most
        #[arg(long, value_name = "DURATION", value_parser = parse_hold)]
        max: i64,
        /// Do not ask before a shorter hold lets records go
        #[arg(short, long)]
        yes: bool,
    },
    /// End a group's hold
    Release {
        group: String,
        /// Do not ask before letting records go
        #[arg(short, long)]
        yes: bool,
    },
    /// Delete a group, with its offsets and its hold
    Delete {
        group: String,
        #[command(flatten)]
        flags: ConfirmArgs,
    },
}

#[derive(Clone, Copy, clap::Args)]
pub struct ConfirmArgs {
    /// Evict the group's members, without waiting for them to leave or for their sessions to end
    #[arg(long)]
    force: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let only_reads = matches!(command, Command::List { .. } | Command::Describe { .. });
    let manifest = store.manifest(if only_reads { Access::Read } else { Access::Write }).await?;
    let groups =
        GroupCommands { admin: admin(&manifest), reader: Reader::new(manifest.clone(), MEMORY_BYTES, None), manifest };
    let outcome = match command {
        Command::List { json } => lag::list(&groups.manifest, &groups.reader, json).await,
        Command::Describe { group, json } => lag::describe(&groups.manifest, &groups.reader, &group, json).await,
        Command::Reset { group, topic, to, partition, flags } => {
            groups.reset(&group, &topic, to, partition, flags).await
        }
        Command::Hold { group, max, yes } => groups.hold(&group, max, yes).await,
        Command::Release { group, yes } => groups.release(&group, yes).await,
        Command::Delete { group, flags } => groups.delete(&group, flags).await,
    };
    groups.manifest.finish_background_writes().await;
    outcome
}

/// The open store that the subcommands work on.
struct GroupCommands {
    manifest: Manifest,
    admin: Admin,
    reader: Reader,
}

impl GroupCommands {
    async fn reset(
        &self,
        name: &str,
        topic: &str,
        to: ResetTo,
        partition: Option<u32>,
        flags: ConfirmArgs,
    ) -> Result<()> {
        check_group_name(name)?;
        let state = self.manifest.sync().await?;
        let topic = find_topic(&state, topic)?;
        choose_partitions(topic, partition)?;
        let reset = GroupReset { group: name, topic, partition, to, force: flags.force, may_create: true };
        let (plan, operation) = match reset.plan(&self.reader, &state, self.manifest.host().now_ms()).await {
            Err(PlanError::Refused(AdminError::NoSuchGroup(_))) => return Err(no_such_group(name)),
            Err(PlanError::Refused(error)) => return Err(with_help(error)),
            Err(error @ PlanError::PastEnd { .. }) => bail!("{error}; to skip everything, use --to end"),
            planned => planned?,
        };
        let lost = reset.lost_records(&state);
        if reset.to == ResetTo::Current {
            return self.clear_losses(&reset, &operation, lost, flags.yes).await;
        }

        let group = state.group(name);
        group.into_iter().for_each(note_evictions);
        show_plan(&plan);
        let question = match group {
            Some(_) => {
                let (skipped, repeated) = (count(plan.skipped, "offset"), plan.repeated);
                note(format_args!("the group will skip {skipped}, and read {repeated} again"));
                "Reset its offsets?"
            }
            None => {
                note(format_args!("there is no group {name:?} yet"));
                "Make it, with these offsets?"
            }
        };
        self.show_preview(&operation).await?;
        if lost > 0 {
            note(format_args!("its {} there will no longer be shown", count(lost, "lost record")));
        }
        self.confirm_reset(question, &reset, lost, flags.yes).await?;
        self.perform(&operation).await?;
        let partitions = count(plan.partitions.len(), "partition");
        note(format_args!("reset group {} in {partitions} of topic {}", escape_name(name), topic.name));
        Ok(())
    }

    /// Carries out `reset --to current`, for a group that has lost `lost` records.
    async fn clear_losses(
        &self,
        reset: &GroupReset<'_>,
        operation: &AdminOperation,
        lost: u64,
        yes: bool,
    ) -> Result<()> {
        note(format_args!("group {} has lost {} there", escape_name(reset.group), count(lost, "record")));
        if lost > 0 {
            self.confirm_reset("Stop showing that?", reset, lost, yes).await?;
            self.perform(operation).await?;
            note("cleared its losses; its offsets have not moved");
        }
        Ok(())
    }

    /// Asks `question`, and fails if the group has by then lost more than `shown_lost` records. The operator may take
    /// long to answer, and a reset would clear a loss that they have never seen.
    async fn confirm_reset(&self, question: &str, reset: &GroupReset<'_>, shown_lost: u64, yes: bool) -> Result<()> {
        confirm(question, yes)?;
        if !yes && reset.lost_records(&*self.manifest.sync().await?) > shown_lost {
            bail!("the group has lost more records meanwhile, so nothing was changed; run this again to see them");
        }
        Ok(())
    }

    async fn hold(&self, name: &str, hold_ms: i64, yes: bool) -> Result<()> {
        let state = self.manifest.sync().await?;
        let help = "to hold records for one that has not started, make it with `siltlog group reset`";
        let group = state.group(name).ok_or_else(|| anyhow!("there is no group {name:?}; {help}"))?;
        self.change_hold(name, GroupChange::Hold { hold_ms }, yes).await?;
        let (topics, span) = (topic_names(state.topics_of(group)), show_span(hold_ms as f64 / 1000.0));
        let before = group.hold_ms.map(|old| format!(", instead of {}", show_span(old as f64 / 1000.0)));
        note(format_args!(
            "retention now waits up to {span} for group {}{}",
            escape_name(name),
            before.unwrap_or_default()
        ));
        match topics.is_empty() {
            true => note("warning: it has no offset, and a hold covers only the topics in which it has one"),
            false => note(format_args!("that covers {topics}")),
        }
        let left_out = topic_names(topics_outside_hold(&state, group));
        if !left_out.is_empty() {
            note(format_args!("warning: it does not cover {left_out}, until the group commits an offset there"));
        }
        Ok(())
    }

    async fn release(&self, name: &str, yes: bool) -> Result<()> {
        let was_held = find_group(&*self.manifest.sync().await?, name)?.hold_ms.is_some();
        self.change_hold(name, GroupChange::Release, yes).await?;
        match was_held {
            true => note(format_args!("released group {}; retention no longer waits for it", escape_name(name))),
            false => note(format_args!("group {} has no hold", escape_name(name))),
        }
        Ok(())
    }

    async fn change_hold(&self, name: &str, change: GroupChange, yes: bool) -> Result<()> {
        let operation = group_operation(name, change);
        // A script that ends a hold means to let the records go, so only a person is asked.
        if self.show_preview(&operation).await? && stdin().is_terminal() {
            confirm("Let retention take them?", yes)?;
        }
        self.perform(&operation).await
    }

    async fn delete(&self, name: &str, flags: ConfirmArgs) -> Result<()> {
        let state = self.manifest.sync().await?;
        let group = find_group(&state, name)?;
        let evicts = must_evict(&state, group, flags.force).map_err(with_help)?;
        note_evictions(group);
        let rows = state.all_topics().filter_map(|topic| {
            let offsets = group.positions_in(topic.id).filter_map(Position::offset).count();
            let remark = if topic.deleted_at_ms.is_some() { " (deleted)" } else { "" };
            (offsets > 0).then(|| format!("{}{remark}\t{offsets}", topic.name))
        });
        note_table(["TOPIC\tOFFSETS".to_owned()].into_iter().chain(rows));
        if group.hold_ms.is_some() {
            note("its hold ends with it");
        }
        let operation = group_operation(name, GroupChange::Delete { evicts });
        self.show_preview(&operation).await?;
        confirm("Delete the group and its offsets for good?", flags.yes)?;
        self.perform(&operation).await?;
        note(format_args!("deleted group {}", escape_name(name)));
        Ok(())
    }

    /// Prints the operation's preview, and returns whether the operation needs confirmation.
    async fn show_preview(&self, operation: &AdminOperation) -> Result<bool> {
        preview::show(&self.admin, &self.reader, operation).await.map_err(with_help)
    }

    async fn perform(&self, operation: &AdminOperation) -> Result<()> {
        self.admin.perform(&self.reader, operation).await.map_err(with_help)
    }
}

fn group_operation(name: &str, change: GroupChange) -> AdminOperation {
    AdminOperation::ChangeGroup { group: name.to_owned(), change }
}

fn topic_names<'a>(topics: impl Iterator<Item = &'a Topic>) -> String {
    Vec::from_iter(topics.map(|topic| &*topic.name)).join(", ")
}

/// Prints each partition's offsets before and after a reset.
fn show_plan(plan: &ResetPlan) {
    let rows = plan.partitions.iter().map(|reset| {
        let PartitionReset { partition, start_offset, end_offset, lost, .. } = reset;
        let (committed, new) = (or_dash(reset.committed), or_dash(reset.offset));
        format!("{partition}\t{start_offset}\t{committed}\t{new}\t{end_offset}\t{lost}")
    });
    note_table(["PARTITION\tSTART\tCOMMITTED\tNEW\tEND\tLOST".to_owned()].into_iter().chain(rows));
    let removed_count = plan.partitions.iter().filter(|reset| reset.is_no_longer_kept).count();
    if removed_count > 0 {
        let partitions = count(removed_count, "partition");
        note(format_args!("warning: in {partitions} that place is no longer kept, so the group goes to the start"));
    }
}

/// Says how many members a reset or a deletion evicts, once it is known that the change is allowed.
fn note_evictions(group: &Group) {
    if !group.membership.is_empty() {
        note(format_args!("this puts {} out of the group", count(group.membership.len(), "member")));
    }
}

/// Adds what the operator can do about the error.
fn with_help(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::GroupActive(_) => anyhow!(
            "{error}; stop them first. One that was killed counts until a server sees its session end; --force does not wait"
        ),
        error => error.into(),
    }
}

fn parse_reset_to(text: &str) -> Result<ResetTo, &'static str> {
    if text == "current" { Ok(ResetTo::Current) } else { values::place(text).map(ResetTo::Place) }
}

fn parse_hold(text: &str) -> Result<i64, String> {
    hold_ms(values::duration(text)?)
        .map_err(|requirement| format!("{requirement}; to end a hold, use `siltlog group release`"))
}
