//! Export: the flights to typed zstd Parquet, beside DuckDB converting the file that they came from.

use std::fs;
use std::path::Path;

use siltlog_rig::{Process, Store, flights_json, python};

use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, settle_disk};
use crate::subject::Subject;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Converter {
    Siltlog,
    DuckDb,
    /// Into the folders that an export has.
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
    let subject = Subject::new(options, Store::directory());
    for (topic, copies) in [("once", 1), ("tenfold", 10)] {
        subject.siltlog.create_topic(topic, PARTITIONS);
        (0..copies).for_each(|_| subject.produce_flights(topic, &flights));
    }
    subject.compact_all();
    rates(options, &subject, flights.len() as f64 / MIB, section);
    memory(options, &subject, 10.0 * flights.len() as f64 / MIB, section);
}

fn rates(options: &Options, subject: &Subject<'_>, input_mib: f64, section: &Section) {
    let convert = |converter: Converter, round: u32| {
        let target = subject.store.scratch().join(format!("{converter:?}-{round}"));
        let by_date = (converter == Converter::DuckDbByDate).then_some("by-date");
        settle_disk();
        let seconds = match converter {
            Converter::Siltlog => subject.measure(&["export", "once", "--to", &target.to_string_lossy()]).seconds,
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
    let seconds = |at: usize| median(results[at].1.iter().map(|sample| sample.seconds));
    let row = |(at, label): (usize, &str)| {
        let Sample { files, size_bytes, .. } = results[at].1[0];
        let rate = seconds(at).map(|seconds| input_mib / seconds);
        let ours_over = ratio(seconds(at), seconds(0)).filter(|_| at > 0);
        [
            label.to_owned(),
            cell(seconds(at), 2),
            cell(rate, 0),
            section.target(&format!("Rate over that of {label}"), Bound::AtLeast(1.0), ours_over, 2),
            files.to_string(),
            cell(Some(size_bytes as f64 / MIB), 1),
        ]
    };
    let labels = ["Siltlog", "DuckDB, into one file", "DuckDB, into a folder for each date"];
    let headings = ["Converter", "Seconds", "MiB/s", "Siltlog's rate over this", "Files", "MiB written"];
    section.table(headings, labels.into_iter().enumerate().map(row));
}

/// Each copy of the flights goes through the year again, so no date ends before the last copy.
fn memory(options: &Options, subject: &Subject<'_>, input_mib: f64, section: &Section) {
    let pins = subject.store.scratch_file("pins.json", r#"{"distance":"double"}"#);
    let results = alternate(options.rounds, &MEMORY_MIB, |memory_mib, round| {
        let (target, memory) = (format!("tenfold-{memory_mib}-{round}"), format!("{memory_mib}MiB"));
        settle_disk();
        let run = subject.measure(&["export", "tenfold", "--to", &target, "--memory", &memory]);
        settle_disk();
        let rewrite = subject.measure(&["export", "tenfold", "--to", &target, "--memory", &memory, "--schema", &pins]);
        eprintln!("{:.1} s, and {:.1} s to rewrite", run.seconds, rewrite.seconds);
        [run, rewrite]
    });
    let mut rows = Vec::new();
    for (memory_mib, runs) in results {
        let peak_mib = runs.iter().flatten().map(|run| run.usage.peak_rss_bytes).max().map(|bytes| bytes as f64 / MIB);
        let [rate, rewrite] = [0, 1].map(|at| cell(median(runs.iter().map(|run| input_mib / run[at].seconds)), 0));
        let (what, most) = (format!("Peak RSS within --memory {memory_mib}MiB"), 1.25 * f64::from(memory_mib));
        rows.push([count(memory_mib), rate, rewrite, section.target(&what, Bound::AtMost(most), peak_mib, 0)]);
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

fn parquet_sizes(path: &Path) -> Vec<u64> {
    match fs::read_dir(path) {
        Ok(_) if path.ends_with("_siltlog") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| parquet_sizes(&entry.expect("read a folder").path())).collect(),
        Err(_) => vec![fs::metadata(path).expect("a file was written").len()],
    }
}
