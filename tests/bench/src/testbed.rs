//! Sets up a rig, runs a workload's driver against it, and measures the server from outside.

use std::cell::Cell;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use siltlog_rig::{Kafka, Process, Proxy, Siltlog, Store, Usage, python, wait_until};

use crate::options::{Options, Rig};
use crate::requests::Requests;
use crate::rounds::sync_disk;

pub const PARTITIONS: u32 = 24;

/// Runs drivers against each rig. Kafka runs throughout, so that its JIT compiler stays warm. Siltlog starts afresh, on
/// an empty store, in each round.
pub struct Testbed<'a> {
    pub options: &'a Options,
    kafka: Option<Kafka>,
    topic_count: Cell<u32>,
}

/// What happened between a driver's line `measuring` and its last line.
pub struct Sample<Figures> {
    /// The figures in the driver's last line.
    pub figures: Figures,
    /// The server's CPU time in that period, and its peak memory over its whole life.
    pub usage: Usage,
    /// The requests to the bucket, which are counted only on the S3 model.
    pub requests: Option<Requests>,
}

impl<'a> Testbed<'a> {
    pub fn open(options: &'a Options) -> Self {
        let kafka = options.rigs.contains(&Rig::Kafka).then(|| start_kafka(&[]));
        Self { options, kafka, topic_count: Cell::new(0) }
    }

    /// Runs the command that `driver` builds from an address and a topic, and then removes the data that it wrote.
    pub fn measure<F: DeserializeOwned>(
        &self,
        rig: Rig,
        round: u32,
        driver: impl Fn(&str, &str) -> Command,
    ) -> Sample<F> {
        self.measure_on(PARTITIONS, rig, round, driver)
    }

    /// Like [`Self::measure`], with a topic of this many partitions.
    pub fn measure_on<F: DeserializeOwned>(
        &self,
        partitions: u32,
        rig: Rig,
        round: u32,
        driver: impl Fn(&str, &str) -> Command,
    ) -> Sample<F> {
        let topic = format!("round{}", self.topic_count.replace(self.topic_count.get() + 1));
        let prepare = |address: &str| {
            run_admin_client(&["create", address, &topic, &format!("partitions={partitions}")]);
            let mut command = driver(address, &topic);
            command.args(&self.options.client_settings);
            command
        };
        let store = match rig {
            Rig::Kafka => {
                let kafka = self.kafka.as_ref().expect("Kafka is among the rigs");
                let sample = measure_driver(prepare(kafka.address()), || kafka.usage(), None);
                remove_topic(kafka, &topic);
                return sample;
            }
            Rig::Directory => Store::directory(),
            Rig::Minio => Store::minio(),
            Rig::S3Model => Store::proxied(),
        };
        let proxy = (rig == Rig::S3Model).then(|| store.proxy());
        if let Some(proxy) = proxy {
            proxy.model_s3(round.into());
        }
        let flags: Vec<_> = self.options.serve_flags.iter().map(String::as_str).collect();
        let node = Siltlog::new(&self.options.binary, &store).serve(&flags);
        measure_driver(prepare(node.address()), || node.usage(), proxy)
    }
}

pub fn start_kafka(settings: &[&str]) -> Kafka {
    // By default a deleted topic's files stay for a minute, and would be written back during Siltlog's round.
    Kafka::start(&[&["log.segment.delete.delay.ms=100", "log.initial.task.delay.ms=100"], settings].concat())
}

pub fn remove_topic(kafka: &Kafka, topic: &str) {
    run_admin_client(&["delete", kafka.address(), topic]);
    wait_until("Kafka removes the topic's files", || kafka.partition_dirs(topic).is_empty());
}

fn run_admin_client(args: &[&str]) {
    Process::run(python("confluent.py").args(args), []).success();
}

/// Runs a driver, which prints `measuring` and then its figures, and measures the server between those two lines.
pub fn measure_driver<F: DeserializeOwned>(
    mut driver: Command,
    usage: impl Fn() -> Usage,
    proxy: Option<&Proxy>,
) -> Sample<F> {
    sync_disk();
    let mut driver = Process::spawn(&mut driver).with_timeout(Duration::from_secs(3600));

    assert_eq!(driver.wait_for_line(0), "measuring");
    let cpu_before = usage().cpu_seconds;
    proxy.inspect(|proxy| proxy.clear());

    let line = driver.wait_for_line(1);
    let (after, requests) = (usage(), proxy.map(Requests::counted_by));
    driver.finish().success();

    let usage = Usage { cpu_seconds: after.cpu_seconds - cpu_before, ..after };
    eprintln!("{line}, {:.2} CPU-s", usage.cpu_seconds);
    Sample { figures: serde_json::from_str(&line).expect("the driver's figures"), usage, requests }
}
