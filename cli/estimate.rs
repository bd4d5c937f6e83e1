//! `siltlog cost --estimate`: prints the monthly bill for a workload. It opens no store.

use std::io::stdout;
use std::time::Duration;

use anyhow::Result;
use siltlog_admin::{Estimate, Prices, UnitPrices, Workload};
use siltlog_metadata::StorageClass;

use crate::cost::{class_advice, storage_class};
use crate::terminal::{self, size, table};
use crate::values::{self, dollars, show_dollars};

#[derive(clap::Args)]
#[group(id = "load", multiple = true, requires = "estimate")]
#[command(next_help_heading = "With --estimate")]
pub struct Args {
    /// What producers send in a second, after their own compression, such as 4.5MB; or in another time, such as 1TB/day
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    rate: Option<u64>,
    /// How long records are kept. For topics that keep them forever, the age at which you want the bill
    #[arg(long, value_name = "DURATION", value_parser = retention)]
    retention: Option<Duration>,
    /// The --flush-interval of `siltlog serve`
    #[arg(long, default_value = "100ms", value_name = "DURATION", value_parser = values::flush_interval)]
    flush_interval: Duration,
    /// The size of one record as sent. It matters when records come less often than the flush interval, and for the
    /// index of keys in repacked segments
    #[arg(long, default_value = "1KB", value_name = "SIZE", value_parser = record_size)]
    record_size: u64,
    /// How many writers share the load
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    writers: u32,
    /// How many other nodes read every record from the bucket for live consumers
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(u32).range(..=10_000))]
    readers: u32,
    /// The size of records that are sealed and not repacked, over their size as sent: near 1 if producers compress,
    /// about 0.15 for plain JSON
    #[arg(long, default_value_t = 1.0, value_name = "RATIO", value_parser = stored_ratio)]
    stored_ratio: f64,
    /// The size of repacked records over their size as sent, as `siltlog cost` shows it under RATIO: about 0.3 for JSON
    /// in zstd batches, and 0.06 for plain JSON [default: the --stored-ratio]
    #[arg(long, value_name = "RATIO", value_parser = stored_ratio)]
    repacked_ratio: Option<f64>,
    /// Nothing is repacked: the topics have siltlog.repack=false, or their records have no keys and do not compress
    #[arg(long, conflicts_with = "repacked_ratio")]
    no_repack: bool,
    /// How often in a month all that is retained is read from the bucket
    #[arg(long, default_value_t = 0.0, value_name = "N", value_parser = replays)]
    replays: f64,
    /// The topics' siltlog.storage.class
    #[arg(long, default_value = "STANDARD", value_name = "CLASS", value_parser = storage_class)]
    storage_class: StorageClass,
    /// Dollars for a thousand PUTs or LISTs
    #[arg(long, default_value_t = UnitPrices::THOUSAND_WRITES, value_name = "DOLLARS", value_parser = dollars)]
    write_price: f64,
    /// Dollars for a thousand GETs or HEADs
    #[arg(long, default_value_t = UnitPrices::THOUSAND_READS, value_name = "DOLLARS", value_parser = dollars)]
    read_price: f64,
}

pub fn run(args: &Args, prices: Prices, json: bool) -> Result<()> {
    let (rate, retention) = args.rate.zip(args.retention).expect("--estimate requires them");
    let workload = Workload {
        bytes_per_second: rate as f64,
        record_bytes: args.record_size as f64,
        retention,
        flush_interval: args.flush_interval,
        writers: args.writers,
        readers: args.readers,
        stored_ratio: args.stored_ratio,
        // The compactor keeps the sealed form of records that repacking would not shrink.
        repacked_ratio: (!args.no_repack).then(|| args.repacked_ratio.unwrap_or(1.0).min(args.stored_ratio)),
        replays: args.replays,
        storage_class: prices.compare(args.storage_class, Some(retention.as_secs_f64() / 86_400.0)),
    };
    let gib_month = prices.of(StorageClass::Standard).dollars_per_gib_month;
    let prices = UnitPrices { gib_month, thousand_writes: args.write_price, thousand_reads: args.read_price };
    let estimate = Estimate::new(workload, prices);
    let advice = workload.storage_class.and_then(|class| class_advice(&class, args.replays));
    advice.into_iter().for_each(|(level, advice)| terminal::note(format_args!("{level}: {advice}")));
    if json {
        return terminal::print_json(&estimate);
    }
    let Estimate { stored_bytes, writes_per_second, reads_per_second, kafka, .. } = &estimate;
    let mut rows = vec![
        "SILTLOG\tSTORED\tWRITES/S\tREADS/S\t$/MONTH".to_owned(),
        format!("storage\t{}\t\t\t{}", size(*stored_bytes), show_dollars(estimate.storage_dollars_per_month)),
    ];
    if estimate.retrieval_dollars_per_month > 0.0 {
        rows.push(format!("retrieval\t\t\t\t{}", show_dollars(estimate.retrieval_dollars_per_month)));
    }
    rows.extend(estimate.requests.iter().filter(|cost| cost.writes_per_second + cost.reads_per_second > 0.0).map(
        |cost| {
            let dollars = show_dollars(cost.dollars_per_month);
            format!("{}\t\t{:.2}\t{:.2}\t{dollars}", cost.purpose, cost.writes_per_second, cost.reads_per_second)
        },
    ));
    rows.extend([
        format!(
            "(total)\t\t{writes_per_second:.2}\t{reads_per_second:.2}\t{}",
            show_dollars(estimate.dollars_per_month)
        ),
        "\nKAFKA, THREE REPLICAS\tSTORED\t$/MONTH".to_owned(),
        format!("disks\t{}\t{}", size(kafka.stored_bytes), show_dollars(kafka.storage_dollars_per_month)),
        format!("replication between zones\t\t{}", show_dollars(kafka.replication_dollars_per_month)),
        format!("(total)\t\t{}", show_dollars(kafka.dollars_per_month)),
    ]);
    let [kept, interval] = [retention, args.flush_interval].map(|span| values::show_span(span.as_secs_f64()));
    let writers = terminal::count(args.writers, "writer");
    terminal::note(format_args!(
        "{} a second, kept for {kept}, through {writers} with flushes {interval} apart",
        size(rate)
    ));
    table(stdout(), rows)?;
    terminal::note("Neither sum has machines or clients' traffic, and Kafka's has the records as they are sent.");
    match (args.no_repack, args.repacked_ratio) {
        (true, _) => {}
        _ if estimate.repacked_share == 0.0 => terminal::note("These records expire too soon to be worth repacking."),
        (false, None) => {
            terminal::note("This assumes that repacking saves nothing. If it does, give --repacked-ratio.")
        }
        (false, Some(ratio)) if ratio > args.stored_ratio => terminal::note(
            "--repacked-ratio is above --stored-ratio. Repacking never makes records larger, so this assumes that it saves nothing.",
        ),
        (false, Some(_)) => {}
    }
    if estimate.repacking_compactors > 1 {
        terminal::note(format_args!(
            "Repacking keeps up with this rate only with {} compactors or more.",
            estimate.repacking_compactors
        ));
    }
    if let Some((interval, dollars)) = estimate.cheaper_flush_interval(workload) {
        let (interval, dollars) = (values::show_span(interval.as_secs_f64()), show_dollars(dollars));
        terminal::note(format_args!("With --flush-interval {interval}, and slower acknowledgements: {dollars}."));
    }
    Ok(())
}

/// Parses a rate, and returns it in bytes a second.
fn rate(text: &str) -> Result<u64, String> {
    const HELP: &str = "give a size, or a size for each s, min, h or day, such as 4.5MB, 300KiB/s or 1TB/day";
    let (size, seconds) = match text.split_once('/').unwrap_or((text, "s")) {
        (size, "s" | "sec") => (size, 1),
        (size, "m" | "min") => (size, 60),
        (size, "h" | "hour") => (size, 3600),
        (size, "d" | "day") => (size, 86_400),
        _ => return Err(HELP.into()),
    };
    if size.ends_with('b') {
        return Err("give bytes, not bits, such as 4.5MB or 300KiB/s".into());
    }
    size.parse::<bytesize::ByteSize>().map_err(|_| HELP)?;
    let rate = values::size_of_at_least(size, 1)?.div_ceil(seconds);
    Some(rate).filter(|rate| *rate <= 10 << 30).ok_or("it must be at most 10GiB a second".into())
}

fn record_size(text: &str) -> Result<u64, String> {
    Some(values::size_of_at_least(text, 1)?).filter(|size| *size <= 100 << 20).ok_or("it must be at most 100MiB".into())
}

fn retention(text: &str) -> Result<Duration, String> {
    if text == "forever" {
        return Err("the bill would grow forever; give the age at which you want it, such as 1y".into());
    }
    // With this limit, the size of three replicas at the greatest rate still fits in 64 bits.
    Some(values::duration(text)?)
        .filter(|retention| retention.as_secs() <= 15 * 366 * 86_400)
        .ok_or("it must be at most 15y".into())
}

fn stored_ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| *ratio > 0.0 && *ratio <= 1.0).ok_or("give a number above 0 and up to 1")
}

fn replays(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|count| (0.0..=1e6).contains(count)).ok_or("give a number from 0 to a million")
}
