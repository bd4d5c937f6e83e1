//! Shows a mirror's progress while it runs, and its summary when it ends.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use siltlog_mirror::{Mirror, MirrorReport, TopicStatus};
use tokio::time::Instant;

use crate::terminal::{self, count, escape_name, note, size};
use crate::values::show_span;

/// What `--json` prints.
#[derive(serde::Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    report: &'a MirrorReport,
    lag: u64,
    seconds: f64,
}

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
/// How often a line of status is printed where there is no terminal to draw on.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);

/// Draws a bar of the offsets that this run has had to copy, until the future is dropped.
pub(super) async fn show_progress(mirror: &Mirror, follows: bool) -> Infallible {
    let bar = terminal::progress(Some(0), if follows { "{spinner} {wide_msg}" } else { "{msg} {wide_bar} {eta} left" });
    let (mut noted_at, mut noted) = (Instant::now(), String::new());
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        if bar.is_hidden() && noted_at.elapsed() < NOTE_INTERVAL {
            continue;
        }
        let report = mirror.report();
        let line = status(&report);
        if bar.is_hidden() {
            if line != noted {
                note(&line);
            }
            (noted_at, noted) = (Instant::now(), line);
        } else {
            bar.set_length(report.copied_records + report.lag());
            bar.set_position(report.copied_records);
            bar.set_message(line);
        }
    }
}

fn status(report: &MirrorReport) -> String {
    let mut line = format!("{}, lag {}", copied(report), report.lag());
    if let stopped @ 1.. = report.stopped().count() {
        line += &format!(", {} stopped", count(stopped, "topic"));
    }
    report.retrying.as_ref().map_or(line.clone(), |failure| format!("{line}, retrying: {failure}"))
}

fn copied(report: &MirrorReport) -> String {
    let (records, topics) = (count(report.copied_records, "record"), count(report.topics.len(), "topic"));
    format!("copied {records} ({}) of {topics}", size(report.copied_bytes))
}

pub(super) fn show_summary(report: &MirrorReport, elapsed: Duration, json: bool) -> Result<()> {
    if json {
        return terminal::print_json(&Summary { report, lag: report.lag(), seconds: elapsed.as_secs_f64() });
    }
    let rows = report.topics.iter().map(|(name, topic)| {
        let status = match topic.status {
            TopicStatus::Mirroring => "mirrored",
            TopicStatus::Promoted => "promoted",
            TopicStatus::Stopped { .. } => "stopped",
        };
        format!("{}\t{}\t{}\t{status}", escape_name(name), topic.partitions.len(), topic.lag())
    });
    if !report.topics.is_empty() {
        terminal::note_table(["TOPIC\tPARTITIONS\tLAG\tSTATUS".into()].into_iter().chain(rows));
    }
    let groups = match report.groups {
        0 => String::new(),
        groups => format!(" and the offsets of {}", count(groups, "group")),
    };
    note(format_args!("{}{groups} in {}", copied(report), show_span(elapsed.as_secs_f64())));
    Ok(())
}

/// Fails if something that was asked for is not being copied.
pub(super) fn check(report: &MirrorReport) -> Result<()> {
    if !report.has_problem() {
        return Ok(());
    }
    let topics = report.stopped().map(|(name, reason)| format!("{}: {reason}", escape_name(name)));
    let groups = report.groups_problem.iter().map(|problem| format!("the groups' offsets: {problem}"));
    bail!("some of the source is not being copied\n  {}", Vec::from_iter(topics.chain(groups)).join("\n  "))
}
