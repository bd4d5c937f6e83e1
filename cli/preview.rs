//! Shows an operator what an operation would take, and from which groups.

use siltlog_admin::{Admin, AdminError, AdminOperation, Preview, PreviewError, RemovedRecords, SOON_MS};
use siltlog_metadata::access::Authorizer;
use siltlog_reader::Reader;

use crate::terminal::{count, note, note_table, or_dash, plain};
use crate::values::{show_span, show_time};

/// Returns whether the operation is one to ask about. It is if the preview cannot be made, but damage is no reason to
/// refuse an operation, which may be how the damaged records are to go.
pub async fn show(admin: &Admin, reader: &Reader, operation: &AdminOperation) -> Result<bool, AdminError> {
    let preview = match admin.preview(reader, operation, &Authorizer::UNLIMITED).await {
        Ok(preview) => preview,
        Err(PreviewError::Refused(error)) => return Err(error),
        Err(PreviewError::Unreadable(error)) => {
            note(format_args!("warning: cannot tell which records would go: {error}"));
            return Ok(true);
        }
    };
    // Other settings leave retention as it is, and what it takes all the time is no news.
    if preview.needs_confirmation || !matches!(operation, AdminOperation::AlterTopic { .. }) {
        show_settings(&preview);
        show_records(&preview);
        show_groups(&preview);
    }
    Ok(preview.needs_confirmation)
}

fn show_settings(preview: &Preview) {
    let rows = preview.stricter_settings.iter().map(|one| {
        let before = if one.before == "-1" { "no limit" } else { &one.before };
        format!("{}\t{before}\t{}", one.name, one.after)
    });
    note_rows("SETTING\tBEFORE\tAFTER", rows.collect());
    if preview.stricter_settings.iter().any(|one| one.name == "cleanup.policy") {
        note("key compaction keeps only the latest record of each key, and no record that lacks a key");
    }
}

fn show_records(preview: &Preview) {
    let rows = preview.partitions.iter().map(|one| {
        let (records, newest) = (one.removed.records, or_dash(one.removed.newest_timestamp.map(show_time)));
        let offsets = format!("{}\t{}\t{}", one.start_offset, one.new_start_offset, one.end_offset);
        format!("{}\t{}\t{offsets}\t{records}\t{newest}", one.topic, one.partition)
    });
    note_rows("TOPIC\tPARTITION\tSTART\tNEW START\tEND\tRECORDS THAT GO\tUP TO", rows.collect());

    let RemovedRecords { records, uncounted_records, newest_timestamp, .. } = preview.removed;
    let (going, until) = (count(records, "record"), up_to(newest_timestamp));
    if uncounted_records > 0 {
        let uncounted = count(uncounted_records, "more record");
        note(format_args!("at least {going} will go; the topic is too large to count, and {uncounted} may go too"));
    } else if records > 0 {
        note(format_args!("{going} will go{until}"));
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
    let behind =
        preview.groups.iter().filter(|(_, one)| one.lost_records + one.held_records + one.compacted_records > 0);
    let rows = Vec::from_iter(behind.map(|(group, one)| {
        let records = format!("{}\t{}\t{}", one.lost_records, one.held_records, one.compacted_records);
        format!("{}\t{}\t{records}", plain(group), one.partitions)
    }));
    if !rows.is_empty() {
        note("these groups have not read all that goes:");
    }
    note_rows("GROUP\tPARTITIONS\tRECORDS LOST\tHELD\tCOMPACTED", rows);

    for (group, one) in preview.groups.iter().map(|(group, one)| (plain(group), one)) {
        if one.skipped_records > 0 {
            let (skipped, until) = (count(one.skipped_records, "unread record"), up_to(one.newest_skipped_timestamp));
            note(format_args!("group {group} will pass over {skipped}{until}"));
        }
        if one.uncounted_records > 0 {
            let uncounted = count(one.uncounted_records, "unread record");
            note(format_args!("group {group} may lose up to {uncounted} among those that were not counted"));
        }
        if one.soon_lost_records > 0 {
            let (more, span) = (count(one.soon_lost_records, "record"), show_span(SOON_MS as f64 / 1000.0));
            note(format_args!("warning: unless it reads on, group {group} will lose {more} within the next {span}"));
        }
    }
}

fn up_to(timestamp_ms: Option<i64>) -> String {
    timestamp_ms.map(|timestamp_ms| format!(", dated up to {}", show_time(timestamp_ms))).unwrap_or_default()
}

fn note_rows(header: &str, rows: Vec<String>) {
    if !rows.is_empty() {
        note_table([header.to_owned()].into_iter().chain(rows));
    }
}
