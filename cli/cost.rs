use std::io::stdout;
use std::sync::Arc;

use anyhow::Result;
use siltlog_admin::{Cost, CostReport, Prices, with_steady_index};
use siltlog_manifest::state::{State, StorageClass};
use siltlog_reader::Reader;
use siltlog_store::Access;

use crate::estimate;
use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal::{self, plain, size, table};
use crate::values::{dollars, key_value, show_dollars, show_span};

/// Show what each topic has taken in, what it stores, and what keeping that costs a month; or estimate a load's bill
#[derive(clap::Args)]
#[command(after_help = "The prices are S3's in us-east-1 unless flags say otherwise. Only --estimate counts requests.

Examples:
  siltlog cost --storage-price 0.015 --class-price GLACIER_IR=0.005
  siltlog cost --estimate --rate 4.5MB --retention 14d --flush-interval 250ms")]
pub struct Args {
    /// Dollars for a GiB of STANDARD storage for a month [default: 0.023]
    #[arg(long, value_name = "DOLLARS", value_parser = dollars)]
    storage_price: Option<f64>,
    /// The same for another storage class; may be repeated
    #[arg(long, value_name = "CLASS=DOLLARS", value_parser = class_price)]
    class_price: Vec<(StorageClass, f64)>,
    #[arg(long)]
    json: bool,
    /// Work out the monthly bill for --rate and --retention, requests included, beside Kafka's. Needs no store
    #[arg(long, requires_all = ["rate", "retention"], conflicts_with = "class_price")]
    estimate: bool,
    #[command(flatten)]
    load: estimate::Args,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut prices = Prices::default();
    let standard = args.storage_price.map(|dollars| (StorageClass::Standard, dollars));
    standard.into_iter().chain(args.class_price).for_each(|(class, dollars)| prices.set(class, dollars));
    if args.estimate {
        return estimate::run(&args.load, prices.of(StorageClass::Standard), args.json);
    }
    let manifest = store.manifest(Access::Read).await?;
    let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
    let (store, reader) = (manifest.store(), &reader);
    let report = |state: Arc<State>| async move { CostReport::new(store, reader, &state, prices).await };
    let report = with_steady_index(&manifest, report).await?;
    if args.json {
        return terminal::print_json(&report);
    }
    let cells =
        |cost: Cost| format!("{}\t{}\t{}", size(cost.stored_bytes), cost.objects, show_dollars(cost.dollars_per_month));
    let mut rows = vec!["TOPIC\tPRODUCED\tRETAINED\tSTORED\tOBJECTS\t$/MONTH".to_owned()];
    let (mut produced_bytes, mut retained_bytes) = (0, 0);
    for topic in &report.topics {
        let name = if topic.deleted { format!("{} (deleted)", topic.name) } else { topic.name.clone() };
        rows.push(format!(
            "{name}\t{}\t{}\t{}",
            size(topic.produced_bytes),
            size(topic.retained_bytes),
            cells(topic.cost)
        ));
        (produced_bytes, retained_bytes) =
            (produced_bytes + topic.produced_bytes, retained_bytes + topic.retained_bytes);
    }
    rows.push(format!("(index and dead bytes)\t\t\t{}", cells(report.overhead)));
    rows.push(format!("(total)\t{}\t{}\t{}", size(produced_bytes), size(retained_bytes), cells(report.total)));
    if !report.holds.is_empty() {
        rows.push("\nHELD FOR GROUP\tAT MOST\tHELD\t$/MONTH".into());
        rows.extend(report.holds.iter().map(|hold| {
            let (group, most) = (plain(&hold.group), show_span(hold.hold_seconds));
            format!("{group}\t{most}\t{}\t{}", size(hold.held_bytes), show_dollars(hold.dollars_per_month))
        }));
    }
    Ok(table(stdout(), rows)?)
}

fn class_price(text: &str) -> Result<(StorageClass, f64), String> {
    let (name, price) = key_value(text)?;
    let class =
        StorageClass::named(&name).ok_or_else(|| format!("the classes are {}", StorageClass::NAMES.join(", ")))?;
    Ok((class, dollars(&price)?))
}
