//! Export: the flights to typed zstd Parquet, beside DuckDB converting the file that they came from.

use std::fs;
use std::path::Path;

use siltlog_rig::{Process, Store, flights_json, python};

use crate::options::Options;
use crate::report::{Bound, MIB, Targets, cell, median, print_table};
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

pub fn run(options: &Options) {
    let flights = fs::read(flights_json()).expect("read the flights");
    let subject = Subject::new(options, Store::directory());
    for (topic, copies) in [("once", 1), ("tenfold", 10)] {
        subject.siltlog.create_topic(topic, PARTITIONS);
        (0..copies).for_each(|_| subject.produce_flights(topic, &flights));
    }
    subject.compact_all();
    let mut targets = Targets::default();
    rates(options, &subject, flights.len() as f64 / MIB, &mut targets);
    memory(options, &subject, 10.0 * flights.len() as f64 / MIB, &mut targets);
    targets.print();
}

fn rates(options: &Options, subject: &Subject<'_>, input_mib: f64, targets: &mut Targets) {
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
        [
            label.to_owned(),
            cell(seconds(at), 2),
            cell(rate, 0),
            files.to_string(),
            cell(Some(size_bytes as f64 / MIB), 1),
        ]
    };
    println!("\n### Export\n\nThe flights, {input_mib:.1} MiB as JSON Lines, sealed in {PARTITIONS} partitions.");
    println!("Siltlog's time is the command's whole life, with fsync; DuckDB's is its COPY alone, without.");
    let labels = ["Siltlog", "DuckDB, to one file", "DuckDB, by date"];
    print_table(["Converter", "Seconds", "MiB/s", "Files", "MiB written"], labels.into_iter().enumerate().map(row));
    for at in [1, 2] {
        let ratio = seconds(at).zip(seconds(0)).map(|(theirs, ours)| theirs / ours);
        targets.check(&format!("Rate over that of {}", labels[at]), Bound::AtLeast(1.0), ratio, 2);
    }
}

/// Each copy of the flights goes through the year again, so no date ends before the last copy.
fn memory(options: &Options, subject: &Subject<'_>, input_mib: f64, targets: &mut Targets) {
    let results = alternate(options.rounds, &MEMORY_MIB, |memory_mib, round| {
        let (target, memory) = (format!("tenfold-{memory_mib}-{round}"), format!("{memory_mib}MiB"));
        settle_disk();
        let run = subject.measure(&["export", "tenfold", "--to", &target, "--memory", &memory]);
        eprintln!("{:.1} s", run.seconds);
        run
    });
    let mut rows = Vec::new();
    for (memory_mib, runs) in results {
        let peak_mib = runs.iter().map(|run| run.usage.peak_rss_bytes).max().map(|bytes| bytes as f64 / MIB);
        let rate = median(runs.iter().map(|run| input_mib / run.seconds));
        rows.push([memory_mib.to_string(), cell(rate, 0), cell(peak_mib, 0)]);
        let share = peak_mib.map(|peak_mib| peak_mib / f64::from(memory_mib));
        targets.check(&format!("Peak RSS over --memory {memory_mib}MiB"), Bound::AtMost(1.25), share, 2);
    }
    println!("\nTen times the flights. The peak is the highest of all rounds.");
    print_table(["--memory, MiB", "MiB/s", "Peak RSS, MiB"], rows);
}

fn parquet_sizes(path: &Path) -> Vec<u64> {
    match fs::read_dir(path) {
        Ok(_) if path.ends_with("_siltlog") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| parquet_sizes(&entry.expect("read a folder").path())).collect(),
        Err(_) => vec![fs::metadata(path).expect("a file was written").len()],
    }
}
