//! `siltlog group list` and `describe`.

use std::io::stdout;

use anyhow::Result;
use siltlog_admin::{GroupReport, MemberReport};
use siltlog_manifest::Manifest;
use siltlog_reader::Reader;

use crate::store::no_such_group;
use crate::terminal::{self, count, note, or_dash, plain, table};
use crate::values::{show_span, show_time};

pub async fn list(manifest: &Manifest, reader: &Reader, json: bool) -> Result<()> {
    let reports = GroupReport::all(manifest, reader).await?;
    for group in &reports {
        caveats(group, &format!("group {}", plain(&group.group)));
    }
    if json {
        return terminal::print_json(&reports);
    }
    let rows = reports.iter().map(|group| {
        format!(
            "{}\t{:?}\t{}\t{}\t{}\t{}\t{}\t{}",
            plain(&group.group),
            group.state,
            group.members,
            group.lag,
            span(group.lag_seconds),
            span(group.margin_seconds),
            group.lost,
            span(group.hold_seconds)
        )
    });
    let header = "GROUP\tSTATE\tMEMBERS\tLAG\tLAG TIME\tMARGIN TIME\tLOST\tHOLD".to_owned();
    Ok(table(stdout(), [header].into_iter().chain(rows))?)
}

pub async fn describe(manifest: &Manifest, reader: &Reader, name: &str, json: bool) -> Result<()> {
    let group = GroupReport::named(manifest, reader, name).await?.ok_or_else(|| no_such_group(name))?;
    caveats(&group, "the group");
    if json {
        return terminal::print_json(&group);
    }
    let assignor = group.assignor.as_ref().map(|name| format!(", {}", plain(name))).unwrap_or_default();
    let mut rows = vec![
        format!("Group\t{}", plain(name)),
        format!("State\t{:?} ({}{assignor})", group.state, group.kind),
        format!("Members\t{} ({} idle)", group.members, group.idle_members),
        format!("Lag\t{} ({})", group.lag, age(&group)),
        format!("Commit rate\t{:.1}/s", group.commit_rate),
        format!("Margin\t{}", span(group.margin_seconds)),
        format!("Hold\t{}", span(group.hold_seconds)),
        format!("Lost\t{}", group.lost),
        "\nTOPIC\tPARTITION\tCOMMITTED\tSTART\tEND\tLAG\tLAG TIME\tMARGIN\tMARGIN TIME\tLOST\tRATE\tMEMBER".into(),
    ];
    rows.extend(group.partitions.iter().map(|one| {
        format!(
            "{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{:.1}/s\t{}",
            one.topic,
            one.partition,
            or_dash(one.committed),
            one.start_offset,
            one.end_offset,
            or_dash(one.lag),
            span(one.lag_seconds),
            or_dash(one.margin),
            span(one.margin_seconds),
            one.lost,
            one.commit_rate,
            or_dash(one.member.as_deref().map(plain))
        )
    }));
    if group.lost > 0 {
        rows.push("\nLOST FROM\tPARTITION\tFIRST\tLAST\tRECORDS\tWHEN".into());
        for (one, loss) in group.partitions.iter().flat_map(|one| one.losses.iter().map(move |loss| (one, loss))) {
            let (first, last, when) = (loss.from_offset, loss.until_offset - 1, show_time(loss.time_ms));
            rows.push(format!("{}\t{}\t{first}\t{last}\t{}\t{when}", one.topic, one.partition, loss.records));
        }
    }
    if group.members > 0 {
        rows.push("\nMEMBER\tINSTANCE\tHOST\tPARTITIONS\tLAG\tLAG TIME\tRATE\tLAST COMMIT\tASSIGNMENT".into());
        rows.extend(group.member_details.iter().map(|one| {
            format!(
                "{}\t{}\t{}\t{}\t{}\t{}\t{:.1}/s\t{}\t{}",
                plain(&one.id),
                or_dash(one.instance_id.as_deref().map(plain)),
                one.host,
                one.partitions,
                one.lag,
                span(one.lag_seconds),
                one.commit_rate,
                or_dash(one.committed_at.map(show_time)),
                assignment(one)
            )
        }));
    }
    Ok(table(stdout(), rows)?)
}

/// Says on stderr what the group's lag does not show. `subject` names the group.
fn caveats(group: &GroupReport, subject: &str) {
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
}

fn age(group: &GroupReport) -> String {
    match group.lag_gone {
        0 => span(group.lag_seconds),
        gone if gone == group.lag => "all gone".into(),
        gone => format!("{gone} gone, the rest up to {}", span(group.lag_seconds)),
    }
}

/// As in `orders:0,2 refunds:1`.
fn assignment(member: &MemberReport) -> String {
    let topics = member.assignment.iter().map(|(topic, partitions)| {
        format!("{topic}:{}", Vec::from_iter(partitions.iter().map(u32::to_string)).join(","))
    });
    or_dash(topics.reduce(|all, one| format!("{all} {one}")))
}

fn span(seconds: Option<f64>) -> String {
    or_dash(seconds.map(show_span))
}
