//! `siltlog group list` and `siltlog group describe`: print groups' lag, margin and losses.

use std::io::stdout;

use anyhow::Result;
use siltlog_admin::{GroupReport, MemberReport};
use siltlog_manifest::Manifest;
use siltlog_reader::Reader;

use crate::store::no_such_group;
use crate::terminal::{self, count, escape_name, note, or_dash, table};
use crate::values::{show_span, show_time};

pub async fn list(manifest: &Manifest, reader: &Reader, json: bool) -> Result<()> {
    let reports = GroupReport::all(manifest, reader).await?;
    for group in &reports {
        note_caveats(group, &format!("group {}", escape_name(&group.group)));
    }
    if json {
        return terminal::print_json(&reports);
    }
    let rows = reports.iter().map(|group| {
        format!(
            "{}\t{:?}\t{}\t{}\t{}\t{}\t{}\t{}",
            escape_name(&group.group),
            group.state,
            group.members,
            group.lag,
            span_or_dash(group.lag_seconds),
            span_or_dash(group.margin_seconds),
            group.lost,
            span_or_dash(group.hold_seconds)
        )
    });
    let header = "GROUP\tSTATE\tMEMBERS\tLAG\tLAG TIME\tMARGIN TIME\tLOST\tHOLD".to_owned();
    Ok(table(stdout(), [header].into_iter().chain(rows))?)
}

pub async fn describe(manifest: &Manifest, reader: &Reader, name: &str, json: bool) -> Result<()> {
    let group = GroupReport::named(manifest, reader, name).await?.ok_or_else(|| no_such_group(name))?;
    note_caveats(&group, "the group");
    if json {
        return terminal::print_json(&group);
    }
    let assignor = group.assignor.as_ref().map(|name| format!(", {}", escape_name(name))).unwrap_or_default();
    let mut rows = vec![
        format!("Group\t{}", escape_name(name)),
        format!("State\t{:?} ({}{assignor})", group.state, group.kind),
        format!("Members\t{} ({} idle)", group.members, group.idle_members),
        format!("Lag\t{} ({})", group.lag, lag_age(&group)),
        format!("Commit rate\t{:.1}/s", group.commit_rate),
        format!("Margin\t{}", span_or_dash(group.margin_seconds)),
        format!("Hold\t{}", span_or_dash(group.hold_seconds)),
        format!("Lost\t{}", group.lost),
        "\nTOPIC\tPARTITION\tCOMMITTED\tSTART\tEND\tLAG\tLAG TIME\tMARGIN\tMARGIN TIME\tLOST\tRATE\tMEMBER".into(),
    ];
    rows.extend(group.partitions.iter().map(|partition| {
        format!(
            "{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{:.1}/s\t{}",
            partition.topic,
            partition.partition,
            or_dash(partition.committed),
            partition.start_offset,
            partition.end_offset,
            or_dash(partition.lag),
            span_or_dash(partition.lag_seconds),
            or_dash(partition.margin),
            span_or_dash(partition.margin_seconds),
            partition.lost,
            partition.commit_rate,
            or_dash(partition.member.as_deref().map(escape_name))
        )
    }));
    if group.lost > 0 {
        rows.push("\nLOST FROM\tPARTITION\tFIRST\tLAST\tRECORDS\tWHEN".into());
        for (partition, loss) in
            group.partitions.iter().flat_map(|partition| partition.losses.iter().map(move |loss| (partition, loss)))
        {
            let (first, last, when) = (loss.from_offset, loss.until_offset - 1, show_time(loss.time_ms));
            rows.push(format!(
                "{}\t{}\t{first}\t{last}\t{}\t{when}",
                partition.topic, partition.partition, loss.records
            ));
        }
    }
    if group.members > 0 {
        rows.push("\nMEMBER\tINSTANCE\tHOST\tPARTITIONS\tLAG\tLAG TIME\tRATE\tLAST COMMIT\tASSIGNMENT".into());
        rows.extend(group.member_details.iter().map(|member| {
            format!(
                "{}\t{}\t{}\t{}\t{}\t{}\t{:.1}/s\t{}\t{}",
                escape_name(&member.id),
                or_dash(member.instance_id.as_deref().map(escape_name)),
                member.host,
                member.partitions,
                member.lag,
                span_or_dash(member.lag_seconds),
                member.commit_rate,
                or_dash(member.committed_at.map(show_time)),
                assignment(member)
            )
        }));
    }
    Ok(table(stdout(), rows)?)
}

/// Says on stderr what the group's lag does not show. `subject` names the group.
fn note_caveats(group: &GroupReport, subject: &str) {
    if group.partitions_past_end > 0 {
        let partitions = count(group.partitions_past_end, "partition");
        note(format_args!(
            "warning: the offset of {subject} is past the end of {partitions}, where it may skip records unnoticed"
        ));
    }
    if group.uncounted > 0 {
        let records = count(group.uncounted, "record");
        note(format_args!("note: the lag of {subject} leaves out {records} in partitions where it has no commit"));
    }
    for table in &group.held_by_tables {
        note(format_args!(
            "warning: unread records of {subject} are past their retention, and stay only until table {table} has read \
             them"
        ));
    }
}

/// The age of the group's oldest unread record, and how much of its lag has been removed.
fn lag_age(group: &GroupReport) -> String {
    match group.lag_gone {
        0 => span_or_dash(group.lag_seconds),
        removed if removed == group.lag => "all gone".into(),
        removed => format!("{removed} gone, the rest up to {}", span_or_dash(group.lag_seconds)),
    }
}

/// Formats a member's partitions, as in `orders:0,2 refunds:1`.
fn assignment(member: &MemberReport) -> String {
    let topics = member.assignment.iter().map(|(topic, partitions)| {
        format!("{topic}:{}", Vec::from_iter(partitions.iter().map(u32::to_string)).join(","))
    });
    or_dash(topics.reduce(|all, topic| format!("{all} {topic}")))
}

fn span_or_dash(seconds: Option<f64>) -> String {
    or_dash(seconds.map(show_span))
}
