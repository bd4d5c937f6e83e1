//! Runs the workloads on Siltlog and on Kafka, and prints each target beside its result in Markdown.
//!
//! Times and rates are medians over rounds in which the rigs alternate. Requests are counted at the proxy, and CPU time
//! and memory are read from `/proc`, so nothing rests on what a server says of itself. `tests/benchmark` runs this.

mod bulk;
mod cleaner;
mod cluster;
mod export;
mod failover;
mod groups;
mod history;
mod idle;
mod keys;
mod life;
mod options;
mod orders;
mod rebalance;
mod records;
mod replay;
mod report;
mod requests;
mod rest;
mod rounds;
mod sequencer;
mod server;
mod startup;
mod subject;
mod trickle;
mod wire;

use std::time::Instant;

use clap::Parser;

use options::{Options, Workload};
use server::Lab;

/// As in the binary, for the workloads that run its code in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let options = Options::parse();
    println!("{}", report::hardware());
    println!("Times and rates are medians of {} alternating rounds.", options.rounds);
    if !options.serve_flags.is_empty() || !options.client_settings.is_empty() {
        println!("Not the standard run: {}.", [&options.serve_flags[..], &options.client_settings].concat().join(" "));
    }
    for workload in &options.workloads {
        let start = Instant::now();
        match workload {
            // A broker for each workload, so that its peak memory is that workload's.
            Workload::Bulk => bulk::run(&Lab::open(&options)),
            Workload::Orders => orders::run(&Lab::open(&options)),
            Workload::Cluster => cluster::run(&options),
            Workload::Failover => failover::run(&options),
            Workload::Idle => idle::run(&options),
            Workload::Rebalance => rebalance::run(&Lab::open(&options)),
            Workload::Groups => groups::run(&options),
            Workload::Sequencer => sequencer::run(&options),
            Workload::Rest => rest::run(&options),
            Workload::Life => life::run(&options),
            Workload::Keys => keys::run(&options),
            Workload::Replay => replay::run(&options),
            Workload::Startup => startup::run(&options),
            Workload::Trickle => trickle::run(&options),
            Workload::Export => export::run(&options),
        }
        eprintln!("{workload:?} took {} s", start.elapsed().as_secs());
    }
    println!("\nKafka neither syncs nor replicates here, while Siltlog syncs, so the comparison favours Kafka.");
    println!("Figures through the S3 model are modelled: they are not measurements of AWS.");
}
