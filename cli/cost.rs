//! `siltlog cost`: shows what the store costs to keep, and warns of storage classes that cost more than STANDARD.

use std::io::stdout;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use siltlog_admin::{ClassComparison, Compression, Cost, CostReport, Prices, retry_if_collected};
use siltlog_metadata::{State, StorageClass};
use siltlog_reader::Reader;
use siltlog_store::Access;

use crate::estimate;
use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal::{self, escape_name, note, size, table};
use crate::values::{dollars, duration, key_value, show_dollars, show_span};

/// Show what each topic has taken in, what it stores, and what keeping that costs a month; or estimate a load's bill
#[derive(clap::Args)]
#[command(after_help = "PRODUCED and RETAINED count batches as producers sent them, after the producers' own \
compression. RATIO is STORED over RETAINED, and REPACKED is the share of RETAINED that has been repacked.

The prices are S3's in us-east-1 unless flags say otherwise. Only --estimate counts requests. \
A storage class is billed for its minimum time even where retention is shorter, and $/REPLAY is what it charges for reading \
everything once.

Examples:
  siltlog cost --storage-price 0.015 --class-price GLACIER_IR=0.005
  siltlog cost --estimate --rate 4.5MB --retention 14d --flush-interval 250ms
  siltlog cost --estimate --rate 4.5MB --retention 1y --repacked-ratio 0.3
  siltlog cost --estimate --rate 4.5MB --retention 1y --storage-class GLACIER_IR --replays 0.5")]
pub struct Args {
    /// Dollars for a GiB of STANDARD storage for a month [default: 0.023]
    #[arg(long, value_name = "DOLLARS", value_parser = dollars)]
    storage_price: Option<f64>,
    /// Dollars for a GiB of another storage class for a month; may be repeated
    #[arg(long, value_name = "CLASS=DOLLARS", value_parser = class_price)]
    class_price: Vec<(StorageClass, f64)>,
    /// Dollars for reading a GiB from a class [default: 0.01 for STANDARD_IA and ONEZONE_IA, 0.03 for GLACIER_IR]
    #[arg(long, value_name = "CLASS=DOLLARS", value_parser = |text: &str| other_class(text, |price| Ok(dollars(price)?)))]
    retrieval_price: Vec<(StorageClass, f64)>,
    /// The least time for which a class bills an object [default: 30d for STANDARD_IA and ONEZONE_IA, 90d for
    /// GLACIER_IR]
    #[arg(long, value_name = "CLASS=DURATION", value_parser = |text: &str| other_class(text, duration))]
    minimum_time: Vec<(StorageClass, Duration)>,
    #[arg(long)]
    json: bool,
    /// Work out the monthly bill for --rate and --retention, requests included, beside Kafka's. Needs no store
    #[arg(long, requires_all = ["rate", "retention"])]
    estimate: bool,
    #[command(flatten)]
    load: estimate::Args,
}

const DAY_SECONDS: f64 = 86_400.0;

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut prices = Prices::default();
    let standard = args.storage_price.map(|dollars| (StorageClass::Standard, dollars));
    for (class, dollars) in standard.into_iter().chain(args.class_price) {
        prices.of_mut(class).dollars_per_gib_month = dollars;
    }
    for (class, dollars) in args.retrieval_price {
        prices.of_mut(class).retrieval_dollars_per_gib = dollars;
    }
    for (class, minimum) in args.minimum_time {
        prices.of_mut(class).minimum_days = minimum.as_secs_f64() / DAY_SECONDS;
    }
    if args.estimate {
        return estimate::run(&args.load, prices, args.json);
    }
    let manifest = store.manifest(Access::Read).await?;
    let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
    let (store, reader) = (manifest.store(), &reader);
    let report = |state: Arc<State>| async move { CostReport::new(store, reader, &state, prices).await };
    let report = retry_if_collected(&manifest, report).await?;
    advise_on_classes(&report);
    if args.json {
        return terminal::print_json(&report);
    }
    let has_retrieval = report.total.retrieval_dollars > 0.0;
    let cells = |cost: Cost| {
        let replay = if has_retrieval { format!("\t{}", show_dollars(cost.retrieval_dollars)) } else { String::new() };
        format!("{}\t{}\t{}{replay}", size(cost.stored_bytes), cost.objects, show_dollars(cost.dollars_per_month))
    };
    let replay = if has_retrieval { "\t$/REPLAY" } else { "" };
    let mut rows = vec![format!("TOPIC\tPRODUCED\tRETAINED\tSTORED\tOBJECTS\t$/MONTH{replay}\tRATIO\tREPACKED")];
    let (mut produced_bytes, mut retained_bytes) = (0, 0);
    for topic in &report.topics {
        let name = if topic.deleted { format!("{} (deleted)", topic.name) } else { topic.name.clone() };
        rows.push(format!(
            "{name}\t{}\t{}\t{}\t{}",
            size(topic.produced_bytes),
            size(topic.retained_bytes),
            cells(topic.cost),
            compression_cells(topic.compression, topic.retained_bytes)
        ));
        (produced_bytes, retained_bytes) =
            (produced_bytes + topic.produced_bytes, retained_bytes + topic.retained_bytes);
    }
    if report.tables.objects > 0 {
        rows.push(format!("(tables)\t\t\t{}", cells(report.tables)));
    }
    rows.push(format!("(index and dead bytes)\t\t\t{}", cells(report.overhead)));
    rows.push(format!("(total)\t{}\t{}\t{}", size(produced_bytes), size(retained_bytes), cells(report.total)));
    if !report.holds.is_empty() {
        rows.push("\nHELD FOR GROUP\tAT MOST\tHELD\t$/MONTH".into());
        rows.extend(report.holds.iter().map(|hold| {
            let (group, limit) = (escape_name(&hold.group), show_span(hold.hold_seconds));
            format!("{group}\t{limit}\t{}\t{}", size(hold.held_bytes), show_dollars(hold.dollars_per_month))
        }));
    }
    table(stdout(), rows)?;
    note_repack_saving(&report);
    Ok(())
}

/// The cells under RATIO and REPACKED.
fn compression_cells(compression: Compression, retained_bytes: u64) -> String {
    let Compression { stored_ratio, repacked_bytes, unrepacked_bytes } = compression;
    match stored_ratio {
        None => "-\t-".into(),
        Some(ratio) if repacked_bytes + unrepacked_bytes == 0 => format!("{ratio:.3}\toff"),
        // The share is rounded down, so that 100% means that nothing is left.
        Some(ratio) => format!("{ratio:.3}\t{}%", u128::from(repacked_bytes) * 100 / u128::from(retained_bytes)),
    }
}

fn note_repack_saving(report: &CostReport) {
    let saving_bytes: u64 = report.topics.iter().filter_map(|topic| topic.repack_saving_bytes).sum();
    if saving_bytes > 0 {
        let saving = size(saving_bytes);
        note(format_args!("Repacking the rest would save about {saving}, if it shrinks like what is repacked."));
        note("Records that expire soon, or that lie in a cheaper storage class, are repacked only where that pays.");
    }
}

fn advise_on_classes(report: &CostReport) {
    for topic in report.topics.iter().filter(|topic| !topic.deleted) {
        let (name, Some(class)) = (&topic.name, &topic.storage_class) else { continue };
        if let Some((level, advice)) = class_advice(class, 0.0) {
            note(format_args!("{level}: for {name}, {advice}"));
        }
        if topic.compacts && class.minimum_days > 0.0 {
            let minimum = show_span(class.minimum_days * DAY_SECONDS);
            note(format_args!(
                "warning: {} bills {minimum} for each segment of {name} that key compaction rewrites, which is not counted here",
                class.name
            ));
        }
    }
}

/// Advice on a storage class, as a level (`warning` or `note`) and a sentence. It says that the class costs more than
/// STANDARD with this many `replays` a month, or from how many replays it would.
pub fn class_advice(class: &ClassComparison, replays: f64) -> Option<(&'static str, String)> {
    let ClassComparison { name, minimum_days, .. } = *class;
    if class.costs_more_than_standard {
        let [class_price, standard] =
            [class.dollars_per_gib_month, class.standard_dollars_per_gib_month].map(show_dollars);
        let cause = class.kept_days.filter(|days| *days < minimum_days).map(|kept_days| {
            let [minimum, kept] = [minimum_days, kept_days].map(|days| show_span(days * DAY_SECONDS));
            format!(", since it bills {minimum} for records that are kept for {kept}")
        });
        let cause = cause.unwrap_or_default();
        return Some((
            "warning",
            format!("{name} costs more than STANDARD: ${class_price} a GiB a month against ${standard}{cause}"),
        ));
    }
    let limit = class.break_even_replays?;
    let level = if replays > limit { "warning" } else { "note" };
    Some((level, format!("{name} costs more than STANDARD if everything is read more than {limit:.2} times a month")))
}

pub fn storage_class(name: &str) -> Result<StorageClass, String> {
    StorageClass::named(name).ok_or_else(|| format!("the classes are {}", StorageClass::NAMES.join(", ")))
}

fn class_price(text: &str) -> Result<(StorageClass, f64), String> {
    let (name, price) = key_value(text)?;
    Ok((storage_class(&name)?, dollars(&price)?))
}

/// Reads `CLASS=VALUE`, for a charge that STANDARD does not have.
fn other_class<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<(StorageClass, T), String> {
    let (name, value) = key_value(text)?;
    match storage_class(&name)? {
        StorageClass::Standard => Err("it is for the classes other than STANDARD".into()),
        class => Ok((class, parse(&value)?)),
    }
}
