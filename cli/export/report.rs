//! Words what an export tells its user: rewrites that are about to begin, the outcome, and warnings.

use siltlog_export::{
    ExportOptions, ExportSummary, GapList, LatestOrder, MAX_COLUMNS, RewriteCause, RewriteNotice, ValueMode,
};
use siltlog_store::Location;

use crate::terminal::{count, size};

const SHOWN_FIELDS: usize = 10;
/// The S3 requests that rewriting a small file takes: its footer is read four times, and it is then staged, checked,
/// copied and deleted.
const REQUESTS_PER_FILE: u64 = 13;

/// Says why earlier files are rewritten, and what that will cost.
pub fn rewrite_notice(rewrite: &RewriteNotice, to: &Location, is_dry_run: bool) -> String {
    let cause = match &rewrite.cause {
        RewriteCause::Columns(changes) if changes.is_empty() => {
            "they lack columns, or values that their columns can hold".into()
        }
        RewriteCause::Columns(changes) => list(changes.iter().cloned()),
        RewriteCause::Unfinished => "an earlier run was interrupted".into(),
        RewriteCause::Erasure { rows } => format!("they have {} of erased records", count(*rows, "row")),
    };
    let (verb, advice) = match (is_dry_run, &rewrite.cause) {
        (true, RewriteCause::Columns(_)) => ("a run would rewrite", "With --keep-columns it would rewrite none"),
        (true, RewriteCause::Unfinished) => ("a run would rewrite", "Any run finishes this first"),
        (true, RewriteCause::Erasure { .. }) => ("a run would rewrite", "Any run removes those first"),
        (false, _) => {
            ("rewriting", "It is safe to interrupt; once files are being rewritten, the next run finishes them")
        }
    };
    let requests = match to {
        Location::S3 { .. } => format!(", in about {} requests", rewrite.files * REQUESTS_PER_FILE),
        Location::Directory(_) => String::new(),
    };
    format!(
        "{verb} {} ({} to read, and about as much to write{requests}): {cause}. {advice}",
        count(rewrite.files, "earlier file"),
        size(rewrite.bytes)
    )
}

pub fn outcome(summary: &ExportSummary, to: &Location) -> Vec<String> {
    let mut lines = Vec::new();
    if summary.finished_files > 0 {
        lines.push(format!("put {} of an interrupted run in place", count(summary.finished_files, "file")));
    }
    if summary.erased_rows > 0 {
        let (rows, files) = (count(summary.erased_rows, "row"), count(summary.erased_files, "earlier file"));
        lines.push(format!("removed {rows} of erased records from {files}"));
    }
    if summary.rewritten_files > 0 {
        lines.push(format!("rewrote {}", count(summary.rewritten_files, "earlier file")));
    }
    let (records, files) = (count(summary.records, "record"), count(summary.files, "file"));
    lines.push(match (summary.files, summary.replaced) {
        (0, false) => format!("nothing new to export to {to}"),
        (_, false) => format!("exported {records} to {to} in {files} ({})", size(summary.bytes)),
        (_, true) => format!("replaced the table at {to} with {records} in {files} ({})", size(summary.bytes)),
    });
    lines
}

pub fn warnings(summary: &ExportSummary, options: &ExportOptions) -> Vec<String> {
    let mut warnings = summary.warnings.clone();
    if !summary.gaps.is_empty() {
        warnings
            .push(format!("retention or a trim removed records that this export may lack: {}", GapList(&summary.gaps)));
    }
    if !summary.rest.is_empty() {
        let advice = if summary.columns >= MAX_COLUMNS as u64 {
            format!("; a table has at most {MAX_COLUMNS} columns")
        } else if summary.kept_columns {
            "; a run without --keep-columns gives all the files columns that fit".into()
        } else {
            String::new()
        };
        let fields = list(summary.rest.iter().map(|rest| format!("{:?} ({})", rest.field, rest.values)));
        warnings.push(format!("values that fit no column are in _rest: {fields}{advice}"));
    }
    if let Some(example) = &summary.undecoded_example {
        let values = count(summary.undecoded_records, "value");
        warnings.push(format!(
            "{values} could not be decoded, so no columns have them; see _value. For example, {example}"
        ));
    }
    let unsplit_count = summary.records_without_columns - summary.undecoded_records;
    if summary.columns > 0 && unsplit_count > 0 {
        let place = if options.values == ValueMode::Json { "_value and _rest" } else { "_value" };
        let values = count(unsplit_count, "value");
        let advice =
            if summary.kept_columns { ". Any that have schemas may be decoded without --keep-columns" } else { "" };
        warnings.push(format!(
            "{values} could not be taken apart as JSON objects, so no columns have them; see {place}{advice}"
        ));
    } else if options.values == ValueMode::Json && summary.records_without_columns.min(summary.raw_records) > 0 {
        warnings.push(format!("{} could not be taken apart as JSON; see _value", count(summary.raw_records, "value")));
    }
    if summary.keyless_records > 0 {
        warnings.push(format!("left out {} with no key", count(summary.keyless_records, "record")));
    }
    if summary.keys_out_of_order > 0 {
        let outcome = match summary.order {
            LatestOrder::Offset => "The highest offset won; after a backfill, pass --order-by time",
            LatestOrder::Time => "The latest timestamp won",
        };
        let keys = count(summary.keys_out_of_order, "key");
        warnings.push(format!("for {keys}, offsets and timestamps disagree about the latest record. {outcome}"));
    }
    warnings
}

/// Joins the first [`SHOWN_FIELDS`] items with commas, and says how many more there are.
fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(SHOWN_FIELDS).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    Vec::from_iter(items.take(SHOWN_FIELDS).chain(more)).join(", ")
}
