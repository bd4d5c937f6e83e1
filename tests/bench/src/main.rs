//! Runs the bulk and orders workloads on Siltlog and on Kafka, and prints each target beside its result in Markdown.
//!
//! Figures are medians over rounds in which the rigs alternate. Requests are counted at the proxy, and CPU time and
//! memory are read from `/proc`, so nothing rests on what a server says of itself. `tests/benchmark` runs this.

mod bulk;
mod options;
mod orders;
mod report;
mod server;

use clap::Parser;

use options::{Options, Workload};
use server::Lab;

fn main() {
    let options = Options::parse();
    println!("{}", report::hardware());
    println!("Medians of {} alternating rounds.", options.rounds);
    if !options.serve_flags.is_empty() || !options.client_settings.is_empty() {
        println!("Not the standard run: {}.", [&options.serve_flags[..], &options.client_settings].concat().join(" "));
    }
    for workload in &options.workloads {
        // A broker for each workload, so that its peak memory is that workload's.
        let lab = Lab::open(&options);
        match workload {
            Workload::Bulk => bulk::run(&lab),
            Workload::Orders => orders::run(&lab),
        }
    }
    println!("\nKafka neither syncs nor replicates here, while Siltlog syncs, so the comparison favours Kafka.");
    println!("Figures through the S3 model are modelled: they are not measurements of AWS.");
}
