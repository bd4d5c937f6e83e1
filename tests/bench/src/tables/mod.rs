//! The four workloads on Iceberg tables. `--workload tables` runs them all.

pub mod backfill;
pub mod hourly;
pub mod orders;
pub mod upsert;

use serde::Deserialize;

use crate::deployment::Deployment;

/// The figures of `siltlog table describe`.
#[derive(Deserialize)]
struct Description {
    location: String,
    rows: u64,
    data_files: u64,
    delete_files: u64,
    bytes: u64,
    lag: u64,
}

/// Describes a table, which must have caught up and have `rows` rows. No figure is reported for one that is wrong.
fn describe_synced(deployment: &Deployment<'_>, table: &str, rows: u64) -> Description {
    let printed = deployment.siltlog.run(&["table", "describe", table, "--json"]).success();
    let description: Description = serde_json::from_str(&printed).expect("a description in JSON");
    assert_eq!((description.rows, description.lag), (rows, 0), "the table's rows and lag");
    description
}

/// The flights as lines with their line ends, over and over.
fn repeated_flights(flights: &[u8]) -> impl Iterator<Item = &[u8]> {
    flights.split_inclusive(|byte| *byte == b'\n').cycle()
}
