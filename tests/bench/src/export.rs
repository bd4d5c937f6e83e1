//! Export: the flights are exported to typed zstd Parquet, beside DuckDB converting the file that they came from.

use std::fs;
use std::path::Path;

use siltlog_rig::{Process, Store, flights_json, python};

use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, sync_disk};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Converter {
    Siltlog,
    DuckDb,
    /// DuckDB writes a folder for each date, as an export does.
    DuckDbByDate,
}

struct Sample {
    seconds: f64,
    files: usize,
    size_bytes: u64,
}

const PARTITIONS: u32 = 24;
const MEMORY_MIB: [u32; 3] = [64, 256, 1024];

pub fn run(options: &Options, section: &Section) {
    let flights = fs::read(flights_json()).expect("read the flights");
    let deployment = Deployment::new(options, Store::directory());
    for (topic, copies) in [("once", 1), ("tenfold", 10)] {
        deployment.siltlog.create_topic(topic, PARTITIONS);
        (0..copies).for_each(|_| deployment.produce_flights(topic, &flights));
    }
    deployment.compact_all();
    report_rates(options, &deployment, flights.len() as f64 / MIB, section);
    report_memory(options, &deployment, 10.0 * flights.len() as f64 / MIB, section);
}

fn report_rates(options: &Options, deployment: &Deployment<'_>, input_mib: f64, section: &Section) {
    let convert = |converter: Converter, round: u32| {
        let target = deployment.store.scratch().join(format!("{converter:?}-{round}"));
        let by_date = (converter == Converter::DuckDbByDate).then_some("by-date");
        sync_disk();
        let seconds = match converter {
            Converter::Siltlog => deployment.measure(&["export", "once", "--to", &target.to_string_lossy()]).seconds,
            _ => {
                let printed = Process::run(python("convert.py").arg(flights_json()).arg(&target).args(by_date), []);
                printed.success().trim().parse().expect("a number of seconds")
            }
        };
        eprintln!("{seconds:.2} s");
        let sizes = parquet_sizes(&target);
        Sample { seconds, files: sizes.len(), size_bytes: sizes.iter().sum() }
    };
    let converters = [Converter::Siltlog, Converter::DuckDb, Converter::DuckDbByDate];
    for converter in converters {
        eprint!("warming {converter:?} up: ");
        convert(converter, options.rounds);
    }
    let results = alternate(options.rounds, &converters, convert);
    let seconds = |index: usize| median(results[index].1.iter().map(|sample| sample.seconds));
    let row = |(index, label): (usize, &str)| {
        let Sample { files, size_bytes, .. } = results[index].1[0];
        let rate = seconds(index).map(|seconds| input_mib / seconds);
        let siltlog_over_this = ratio(seconds(index), seconds(0)).filter(|_| index > 0);
        [
            label.to_owned(),
            cell(seconds(index), 2),
            cell(rate, 0),
            section.target(&format!("Rate over that of {label}"), Bound::AtLeast(1.0), siltlog_over_this, 2),
            files.to_string(),
            cell(Some(size_bytes as f64 / MIB), 1),
        ]
    };
    let labels = ["Siltlog", "DuckDB, into one file", "DuckDB, into a folder for each date"];
    let headings = ["Converter", "Seconds", "MiB/s", "Siltlog's rate over this", "Files", "MiB written"];
    section.table(headings, labels.into_iter().enumerate().map(row));
}

/// Measures the memory of an export of ten copies of the flights. Each copy goes through the year again, so no date is
/// complete before the last copy.
fn report_memory(options: &Options, deployment: &Deployment<'_>, input_mib: f64, section: &Section) {
    let pins = deployment.store.scratch_file("pins.json", r#"{"distance":"double"}"#);
    let results = alternate(options.rounds, &MEMORY_MIB, |memory_mib, round| {
        let (target, memory) = (format!("tenfold-{memory_mib}-{round}"), format!("{memory_mib}MiB"));
        sync_disk();
        let run = deployment.measure(&["export", "tenfold", "--to", &target, "--memory", &memory]);
        sync_disk();
        let rewrite =
            deployment.measure(&["export", "tenfold", "--to", &target, "--memory", &memory, "--schema", &pins]);
        eprintln!("{:.1} s, and {:.1} s to rewrite", run.seconds, rewrite.seconds);
        [run, rewrite]
    });
    let mut rows = Vec::new();
    for (memory_mib, runs) in results {
        let peak_mib = runs.iter().flatten().map(|run| run.usage.peak_rss_bytes).max().map(|bytes| bytes as f64 / MIB);
        let [rate, rewrite] =
            [0, 1].map(|index| cell(median(runs.iter().map(|run| input_mib / run[index].seconds)), 0));
        let (what, max) = (format!("Peak RSS within --memory {memory_mib}MiB"), 1.25 * f64::from(memory_mib));
        rows.push([count(memory_mib), rate, rewrite, section.target(&what, Bound::AtMost(max), peak_mib, 0)]);
    }
    section.table(
        [
            "Ten times the flights: `--memory`, MiB",
            "MiB/s",
            "Rewritten for a new pin, MiB/s",
            "Peak RSS of all rounds, MiB",
        ],
        rows,
    );
}

/// The sizes of the files that an export has written under `path`.
pub fn parquet_sizes(path: &Path) -> Vec<u64> {
    match fs::read_dir(path) {
        Ok(_) if path.ends_with("_siltlog") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| parquet_sizes(&entry.expect("read a folder").path())).collect(),
        Err(_) => vec![fs::metadata(path).expect("a file was written").len()],
    }
}
