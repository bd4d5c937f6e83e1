//! Sets up a rig, lets a workload's driver loose on it, and measures the server from outside.

use std::cell::Cell;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use siltlog_rig::{Kafka, Process, Proxy, Siltlog, Store, Usage, python, wait_until};

use crate::options::{Options, Rig};
use crate::requests::Requests;
use crate::rounds::settle_disk;

pub const PARTITIONS: u32 = 24;

/// Kafka runs throughout, so that its JIT compiler stays warm. Siltlog starts afresh, on an empty store, each round.
pub struct Lab<'a> {
    pub options: &'a Options,
    kafka: Option<Kafka>,
    topics: Cell<u32>,
}

/// What happened between a driver's `measuring` and its last line.
pub struct Sample<Figures> {
    /// That line.
    pub figures: Figures,
    /// Peak memory is over the server's whole life.
    pub usage: Usage,
    /// Only the S3 model counts them.
    pub requests: Option<Requests>,
}

impl<'a> Lab<'a> {
    pub fn open(options: &'a Options) -> Self {
        let kafka = options.rigs.contains(&Rig::Kafka).then(|| start_kafka(&[]));
        Self { options, kafka, topics: Cell::new(0) }
    }

    /// Runs the command that `driver` makes of an address and a topic, and leaves none of its data behind.
    pub fn measure<F: DeserializeOwned>(
        &self,
        rig: Rig,
        round: u32,
        driver: impl Fn(&str, &str) -> Command,
    ) -> Sample<F> {
        self.measure_on(PARTITIONS, rig, round, driver)
    }

    pub fn measure_on<F: DeserializeOwned>(
        &self,
        partitions: u32,
        rig: Rig,
        round: u32,
        driver: impl Fn(&str, &str) -> Command,
    ) -> Sample<F> {
        let topic = format!("round{}", self.topics.replace(self.topics.get() + 1));
        let prepare = |address: &str| {
            administer(&["create", address, &topic, &format!("partitions={partitions}")]);
            let mut command = driver(address, &topic);
            command.args(&self.options.client_settings);
            command
        };
        let store = match rig {
            Rig::Kafka => {
                let kafka = self.kafka.as_ref().expect("Kafka is among the rigs");
                let sample = observe(prepare(kafka.address()), || kafka.usage(), None);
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
        observe(prepare(node.address()), || node.usage(), proxy)
    }
}

pub fn start_kafka(settings: &[&str]) -> Kafka {
    // By default a deleted topic's files stay for a minute, and would be written back during Siltlog's round.
    Kafka::start(&[&["log.segment.delete.delay.ms=100", "log.initial.task.delay.ms=100"], settings].concat())
}

pub fn remove_topic(kafka: &Kafka, topic: &str) {
    administer(&["delete", kafka.address(), topic]);
    wait_until("Kafka removes the topic's files", || kafka.partition_dirs(topic).is_empty());
}

fn administer(args: &[&str]) {
    Process::run(python("confluent.py").args(args), []).success();
}

/// Runs a driver, which prints `measuring` and then its figures.
pub fn observe<F: DeserializeOwned>(
    mut driver: Command,
    usage: impl Fn() -> Usage,
    proxy: Option<&Proxy>,
) -> Sample<F> {
    settle_disk();
    let mut driver = Process::spawn(&mut driver).with_patience(Duration::from_secs(3600));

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
