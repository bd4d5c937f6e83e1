//! The benchmark. It runs workloads on Siltlog and on Kafka, and prints each target beside its result in Markdown.
//! `tests/benchmark` runs it.
//!
//! Each workload is a module with a `run` function. A rig is the server that a workload runs against (`options::Rig`),
//! and a driver is the client program that makes the load.
//!
//! Times and rates are medians over rounds in which the rigs alternate. Requests are counted at the proxy, and CPU time
//! and memory are read from `/proc`, so no figure rests on what a server reports about itself.

mod backfill;
mod backlog;
mod backup;
mod bill;
mod bulk;
mod cluster;
mod collection;
mod compactors;
mod compressible;
mod connection;
mod console;
mod decode;
mod defaults;
mod deployment;
mod estimate;
mod export;
mod failover;
mod find;
mod flights;
mod groups;
mod history;
mod http;
mod idle;
mod kafka_cleaner;
mod keys;
mod life;
mod mirror;
mod options;
mod orders;
mod overload;
mod raw;
mod rebalance;
mod records;
mod repack;
mod replay;
mod report;
mod requests;
mod rest;
mod rounds;
mod scale;
mod sequencer;
mod soak;
mod startup;
mod tables;
mod tail;
mod testbed;
mod trickle;
mod warm;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use options::{Options, Workload};
use report::{Page, Section};
use testbed::Testbed;

/// The `siltlog` binary's allocator, for the workloads that run its code in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<(), String> {
    rlimit::increase_nofile_limit(u64::MAX).map_err(|error| format!("cannot raise the limit on files: {error}"))?;
    let (workloads, hardware) = (options.workloads(), report::hardware());
    println!("{hardware}, shared by client and server. Times and rates are medians of {} rounds.", options.rounds);
    if !options.serve_flags.is_empty() || !options.client_settings.is_empty() {
        println!("Not the standard run: {}.", [&options.serve_flags[..], &options.client_settings].concat().join(" "));
    }
    let page = options.write.clone().map(|path| Page { path, hardware });
    page.iter().try_for_each(|page| workloads.iter().try_for_each(|workload| page.check(&workload.name())))?;

    let mut targets = Vec::new();
    for workload in workloads {
        let (start, name, section) = (Instant::now(), workload.name(), Section::default());
        measure(workload, options, &section);
        eprintln!("{name} took {} s", start.elapsed().as_secs());
        println!("\n### {name}: {}\n\n{}", workload.description(), section.text());
        page.iter().try_for_each(|page| page.write(&name, &section))?;
        targets.extend(section.into_targets().into_iter().map(|target| (name.clone(), target)));
    }
    if let Some(table) = report::summary(&targets) {
        let met = targets.iter().filter(|(_, target)| target.is_met).count();
        println!("\n### {met} of {} targets are met\n\n{table}", targets.len());
    }
    println!("\nKafka neither syncs nor replicates here, while Siltlog syncs, so the comparison favours Kafka.");
    println!("Figures through the S3 model are modelled: they are not measurements of AWS.");
    Ok(())
}

fn measure(workload: Workload, options: &Options, section: &Section) {
    match workload {
        // Each workload starts its own Kafka broker, so that the broker's peak memory is that workload's.
        Workload::Orders => orders::run(&Testbed::open(options), section),
        Workload::Cluster => cluster::run(options, section),
        Workload::Tail => tail::run(options, section),
        Workload::Failover => failover::run(options, section),
        Workload::Bulk => bulk::run(&Testbed::open(options), section),
        Workload::Http => http::run(options, section),
        Workload::Defaults => defaults::run(options, section),
        Workload::Warm => warm::run(options, section),
        Workload::Replay => replay::run(options, section),
        Workload::Find => find::run(options, section),
        Workload::Backfill => backfill::run(options, section),
        Workload::Mirror => mirror::run(options, section),
        Workload::Export => export::run(options, section),
        Workload::Decode => decode::run(options, section),
        Workload::Tables => unreachable!("it stands for the next four"),
        Workload::TableBackfill => tables::backfill::run(options, section),
        Workload::TableOrders => tables::orders::run(options, section),
        Workload::TableUpsert => tables::upsert::run(options, section),
        Workload::TableHourly => tables::hourly::run(options, section),
        Workload::Keys => keys::run(options, section),
        Workload::Compactors => compactors::run(options, section),
        Workload::Rebalance => rebalance::run(&Testbed::open(options), section),
        Workload::Groups => groups::run(options, section),
        Workload::Idle => idle::run(options, section),
        Workload::Rest => rest::run(options, section),
        Workload::Repack => repack::run(options, section),
        Workload::RepackReplay => repack::run_replay(options, section),
        Workload::Life => life::run(options, section),
        Workload::Trickle => trickle::run(options, section),
        Workload::Estimate => estimate::run(options, section),
        Workload::Sequencer => sequencer::run(options, section),
        Workload::Startup => startup::run(options, section),
        Workload::Collection => collection::run(options, section),
        Workload::Backup => backup::run(options, section),
        Workload::Backlog => backlog::run(options, section),
        Workload::Console => console::run(options, section),
        Workload::Scale => scale::run(options, section),
        Workload::Overload => overload::run(options, section),
        Workload::Compressible => compressible::run(options, section),
        Workload::Soak => soak::run(options, section),
    }
}
