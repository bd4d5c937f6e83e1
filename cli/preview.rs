//! Shows an operator which records an operation would remove, and which groups and tables would miss them.

use siltlog_admin::{Admin, AdminError, AdminOperation, Preview, PreviewError, RemovedRecords, SOON_MS};
use siltlog_metadata::access::Authorizer;
use siltlog_reader::Reader;

use crate::terminal::{count, escape_name, note, note_table, or_dash};
use crate::values::{show_span, show_time};

/// Prints the operation's preview, and returns whether the operation needs confirmation. If the records cannot be read,
/// it asks for confirmation and does not refuse, because the operation may be the way to get rid of damaged records.
pub async fn show(admin: &Admin, reader: &Reader, operation: &AdminOperation) -> Result<bool, AdminError> {
    let preview = match admin.preview(reader, operation, &Authorizer::UNLIMITED).await {
        Ok(preview) => preview,
        Err(PreviewError::Refused(error)) => return Err(error),
        Err(PreviewError::Unreadable(error)) => {
            note(format_args!("warning: cannot tell which records would go: {error}"));
            return Ok(true);
        }
    };
    // A change of settings that needs no confirmation leaves retention as it is, so what retention removes anyway is
    // not shown.
    if preview.needs_confirmation || !matches!(operation, AdminOperation::AlterTopic { .. }) {
        show_settings(&preview);
        show_records(&preview);
        show_groups(&preview);
        show_tables(&preview, matches!(operation, AdminOperation::DeleteTopic { .. }));
    }
    Ok(preview.needs_confirmation)
}

fn show_settings(preview: &Preview) {
    let rows = preview.stricter_settings.iter().map(|setting| {
        let before = if setting.before == "-1" { "no limit" } else { &setting.before };
        format!("{}\t{before}\t{}", setting.name, setting.after)
    });
    note_rows("SETTING\tBEFORE\tAFTER", rows.collect());
    if preview.stricter_settings.iter().any(|setting| setting.name == "cleanup.policy") {
        note("key compaction keeps only the latest record of each key, and no record that lacks a key");
    }
}

pub fn show_records(preview: &Preview) {
    let rows = preview.partitions.iter().map(|partition| {
        let (records, newest) = (partition.removed.records, or_dash(partition.removed.newest_timestamp.map(show_time)));
        let offsets = format!("{}\t{}\t{}", partition.start_offset, partition.new_start_offset, partition.end_offset);
        format!("{}\t{}\t{offsets}\t{records}\t{newest}", partition.topic, partition.partition)
    });
    note_rows("TOPIC\tPARTITION\tSTART\tNEW START\tEND\tRECORDS THAT GO\tUP TO", rows.collect());

    let RemovedRecords { records, uncounted_records, newest_timestamp, .. } = preview.removed;
    let (removed, until) = (count(records, "record"), up_to(newest_timestamp));
    if uncounted_records > 0 {
        let uncounted = count(uncounted_records, "more record");
        note(format_args!("at least {removed} will go; the topic is too large to count, and {uncounted} may go too"));
    } else if records > 0 {
        note(format_args!("{removed} will go{until}"));
    } else if !preview.stricter_settings.is_empty() {
        note("no record goes yet");
    }
    let reasons = [
        (preview.removed.superseded_records, "record", "that a later one with the same key replaces"),
        (preview.removed.keyless_records, "record", "with no key"),
        (preview.removed.expired_tombstones, "tombstone", "older than delete.retention.ms"),
    ];
    for (records, noun, reason) in reasons.into_iter().filter(|(records, ..)| *records > 0) {
        note(format_args!("key compaction removes {} {reason}", count(records, noun)));
    }
    if preview.removed.unblocked_records > 0 {
        let unblocked = count(preview.removed.unblocked_records, "old record");
        note(format_args!(
            "that includes {unblocked} that retention takes once the younger ones before them have gone"
        ));
    }
}

fn show_groups(preview: &Preview) {
    let behind = preview
        .groups
        .iter()
        .filter(|(_, impact)| impact.lost_records + impact.held_records + impact.compacted_records > 0);
    let rows = Vec::from_iter(behind.map(|(group, impact)| {
        let records = format!("{}\t{}\t{}", impact.lost_records, impact.held_records, impact.compacted_records);
        format!("{}\t{}\t{records}", escape_name(group), impact.partitions)
    }));
    if !rows.is_empty() {
        note("these groups have not read all that goes:");
    }
    note_rows("GROUP\tPARTITIONS\tRECORDS LOST\tHELD\tCOMPACTED", rows);

    for (group, impact) in preview.groups.iter().map(|(group, impact)| (escape_name(group), impact)) {
        if impact.skipped_records > 0 {
            let (skipped, until) =
                (count(impact.skipped_records, "unread record"), up_to(impact.newest_skipped_timestamp));
            note(format_args!("group {group} will pass over {skipped}{until}"));
        }
        if impact.uncounted_records > 0 {
            let uncounted = count(impact.uncounted_records, "unread record");
            note(format_args!("group {group} may lose up to {uncounted} among those that were not counted"));
        }
        if impact.soon_lost_records > 0 {
            let (more, span) = (count(impact.soon_lost_records, "record"), show_span(SOON_MS as f64 / 1000.0));
            note(format_args!("warning: unless it reads on, group {group} will lose {more} within the next {span}"));
        }
    }
}

fn show_tables(preview: &Preview, deletes_topic: bool) {
    for (table, impact) in &preview.tables {
        if deletes_topic {
            note(format_args!("table {table} keeps its rows, and will not follow a new topic of this name"));
        }
        if impact.missed_records > 0 {
            let missed = count(impact.missed_records, "record");
            note(format_args!(
                "warning: table {table} will miss {missed} that it has not read; to prevent that, first run `siltlog \
                 table sync {table}`"
            ));
        }
        if impact.pending_records > 0 {
            let pending = count(impact.pending_records, "record");
            note(format_args!("table {table} has yet to read {pending}, which it can do until the topic is purged"));
        }
        if impact.held_records > 0 {
            let held = count(impact.held_records, "record");
            note(format_args!("of those that go, {held} will stay until table {table} has caught up"));
        }
    }
}

fn up_to(timestamp_ms: Option<i64>) -> String {
    timestamp_ms.map(|timestamp_ms| format!(", dated up to {}", show_time(timestamp_ms))).unwrap_or_default()
}

/// Prints a table on stderr, unless it has no rows.
fn note_rows(header: &str, rows: Vec<String>) {
    if !rows.is_empty() {
        note_table([header.to_owned()].into_iter().chain(rows));
    }
}
