//! Prints a backup's points, the outcome of a check, and what a restore has done.

use anyhow::{Result, ensure};
use chrono::{DateTime, SecondsFormat};
use serde_json::json;
use siltlog_backup::{CheckReport, Point, RestoreReport};
use siltlog_metadata::tables::{TABLES_FOLDER, Table};
use siltlog_store::Location;

use crate::backup::point_json;
use crate::terminal::{self, count, note, or_dash, size};

pub fn print_points(points: &[Point], as_json: bool) -> Result<()> {
    if as_json {
        return terminal::print_json(&Vec::from_iter(points.iter().map(point_json)));
    }
    let row =
        |point: &Point| format!("{}\t{}\t{}\t{}", point.number, time(point), point.records, size(point.size_bytes));
    let rows = ["POINT\tTIME\tRECORDS\tSIZE".into()].into_iter().chain(points.iter().map(row));
    Ok(terminal::table(std::io::stdout(), rows)?)
}

/// A point's time with its milliseconds, so that `--at` finds this very point when it is pasted there.
fn time(point: &Point) -> String {
    or_dash(
        DateTime::from_timestamp_millis(point.time_ms).map(|time| time.to_rfc3339_opts(SecondsFormat::Millis, true)),
    )
}

pub fn print_check(report: &CheckReport, as_json: bool) -> Result<()> {
    if as_json {
        let mut fields = json!(report);
        fields["ok"] = report.damage.is_empty().into();
        // An error from printing is ignored, because the exit status must report damage even if nobody reads this.
        let _ = terminal::print_json(&fields);
    } else {
        let (points, objects) = (count(report.points, "point"), count(report.objects, "object"));
        note(format_args!("checked {points}, with {objects} ({})", size(report.checked_bytes)));
        for damage in &report.damage {
            let points = Vec::from_iter(damage.points.iter().map(u64::to_string)).join(", ");
            note(format_args!("{} is damaged: {}; the points that need it are {points}", damage.key, damage.problem));
        }
    }
    ensure!(
        report.damage.is_empty(),
        "found {} in the backup; delete each and run `siltlog backup`, which copies again what the store still has",
        count(report.damage.len(), "damaged or missing object")
    );
    Ok(())
}

pub fn print_restore(store: &Location, point: &Point, report: &RestoreReport, as_json: bool) -> Result<()> {
    let incomplete = Vec::from_iter(report.tables.iter().filter(|(_, lacks_rows)| *lacks_rows).map(|(table, _)| table));
    let (copied, number) = (count(report.copied_objects, "object"), point.number);
    if as_json {
        let mut fields = point_json(point);
        fields["cluster_id"] = json!(report.cluster.map(|id| id.to_string()));
        fields["copied_objects"] = report.copied_objects.into();
        fields["copied_bytes"] = report.copied_bytes.into();
        fields["incomplete_tables"] = incomplete.iter().map(|table| table.definition.name.as_str()).collect();
        terminal::print_json(&fields)?;
    } else if let Some(cluster) = report.cluster {
        let records = count(point.records, "record");
        note(format_args!(
            "restored point {number} of {}, with {records}, to {store} as cluster {cluster}",
            time(point)
        ));
        let inside = report.tables.iter().filter(|(table, _)| table.definition.location.is_none()).count();
        if inside > 0 {
            note(format_args!("a compactor or `siltlog table sync` builds {} again", count(inside, "table")));
        }
        note(
            "repeat any `siltlog topic erase` that came after the backup's last run; no later one reaches that backup",
        );
    } else {
        note(format_args!("copied {copied} ({}) of point {number}", size(report.copied_bytes)));
        note(format_args!("{store} is no store until `siltlog restore` has run without --prepare"));
    }
    if report.cluster.is_some() {
        report.tables.iter().for_each(|(table, lacks_rows)| warn_of_table(store, table, *lacks_rows));
    }
    Ok(())
}

/// Says what the operator must do about a table, if it cannot simply be built again.
fn warn_of_table(store: &Location, table: &Table, lacks_rows: bool) {
    let (name, rows) = (&table.definition.name, count(table.progress.rows, "row"));
    match &table.definition.location {
        Some(location) => note(format_args!(
            "warning: the table {name:?} at {location} still belongs to the old store, and its topic keeps every \
             record until you run `siltlog table delete {name} --keep-files`. Once the old store is out of use, \
             `siltlog table create` with the same --to adopts the files"
        )),
        None if lacks_rows => note(format_args!(
            "warning: the table {name:?} had {rows}, and the log may no longer have all their records; to keep them, \
             copy {TABLES_FOLDER}/{name} from the old store into {store} before any compactor runs there"
        )),
        None => {}
    }
}
