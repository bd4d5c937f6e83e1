//! Transactional copiers copy exactly once, while they abort at random and they and every kind of node are killed.

use std::collections::BTreeMap;

use serde_json::Value;
use siltlog_rig::{
    Client, Node, Position, Process, Record, Siltlog, Store, Tool, heavy_test_lock, kafka_tool, python,
    skipped_without, wait_for,
};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::export::assert_export_matches_topic;

const OUTPUT: &str = "copy";
const PARTITIONS: usize = 3;
/// How many records are added to a copier's input whenever the copier has run out.
const CHUNK_RECORDS: usize = 3000;
/// The number of records in a transaction. The last chunk of input alone makes so many transactions that some are sure
/// to abort.
const TRANSACTION_RECORDS: &str = "30";

#[test]
fn kafkas_copier_copies_exactly_once_through_aborts_kills_and_compaction() {
    if !skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        let _heavy_guard = heavy_test_lock();
        copies_exactly_once(
            &Store::minio(),
            [Program::Kafka { uses_group_metadata: true }, Program::Kafka { uses_group_metadata: false }],
        );
    }
}

#[test]
fn a_librdkafka_copier_copies_exactly_once_in_the_protocol_before_kip_890() {
    if !skipped_without(&[Tool::Java, Tool::Python]) {
        let _heavy_guard = heavy_test_lock();
        copies_exactly_once(&Store::directory(), [Program::Librdkafka; 2]);
    }
}

/// Two copiers write to the same partitions, so that each one's transactions lie among the other's.
fn copies_exactly_once(store: &Store, programs: [Program; 2]) {
    let siltlog = Siltlog::new(BINARY, store);
    let partitions = PARTITIONS.to_string();
    siltlog.run(&["topic", "create", OUTPUT, "-p", &partitions, "-c", "cleanup.policy=compact"]).success();
    let flags = ["--roles", "writer", "--flush-interval", "5ms", "--lanes", "2", "--group-initial-delay", "0s"];
    let mut writers = [(); 3].map(|()| siltlog.serve(&flags));
    let mut reader = siltlog.serve(&["--roles", "reader"]);
    let start_compactor = || siltlog.serve_compactor(&["--compact-interval", "1s", "--gc-grace", "2s"]);
    let mut compactor = start_compactor();
    let bootstrap = writers.each_ref().map(Node::address).join(",");
    let mut copiers = [0, 1].map(|at| Copier::start(programs[at], &siltlog, &bootstrap, ["left", "right"][at]));
    let tail = Client::Confluent.tail(reader.address(), OUTPUT, &["isolation.level=read_committed"]);

    for round in 0..3 {
        let sequencer = wait_for("there is a sequencer", || {
            let address = siltlog.sequencer()?;
            writers.iter().position(|writer| writer.address() == address)
        });
        // Each round kills the sequencer and one writer in rotation, so that the coordinators die too, wherever they
        // are.
        for victim in [sequencer, round] {
            copiers.iter_mut().for_each(Copier::advance);
            writers[victim].kill();
            reader.kill();
            compactor.kill();
            copiers.iter_mut().for_each(Copier::advance);
            writers[victim].restart();
            reader.restart();
            compactor = start_compactor();
        }
        if round == 2 {
            // With no compactor, records that are aborted from here on stay stored until the test itself compacts.
            compactor.kill();
        }
        copiers.iter_mut().for_each(Copier::kill_in_mid_copy);
        if round == 2 {
            copiers.iter_mut().for_each(Copier::add_input);
        }
        copiers.iter_mut().for_each(Copier::restart);
    }
    let inputs = copiers.map(Copier::finish);

    let count = inputs.iter().map(|(_, records)| records).sum();
    let copy = sorted(tail.finish(count));
    assert_is_copy(&copy, &inputs);
    let all = Client::Confluent.consume_at(reader.address(), OUTPUT, "read_uncommitted");
    assert!(all.len() > count, "no aborted record is stored");
    assert_everyone_reads(store, &bootstrap, &copy);

    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    drop((writers, reader));
    let newcomer = siltlog.serve(&["--roles", "reader"]);
    let all = Client::Confluent.consume_at(newcomer.address(), OUTPUT, "read_uncommitted");
    assert!(sorted(all) == copy, "compaction has left aborted records, or removed committed ones");
    assert_everyone_reads(store, newcomer.address(), &copy);
    siltlog.run(&["verify", "--deep"]).success();
}

fn sorted(mut records: Vec<(Position, Record)>) -> Vec<(Position, Record)> {
    records.sort_by_key(|(position, _)| position.partition);
    records
}

/// The key and value of an input's record, which lies in partition `number % PARTITIONS`.
fn input_record(input: &str, number: usize) -> (String, String) {
    (format!("{input}-{number}"), format!(r#"{{"n":{number}}}"#))
}

/// Asserts that each partition of the copy has the records of the same partition of each input, once and in order.
fn assert_is_copy(copy: &[(Position, Record)], inputs: &[(&str, usize)]) {
    let mut counts = BTreeMap::new();
    for (position, record) in copy {
        let (key, value) = record.key.clone().zip(record.value.clone()).unwrap();
        let (input, partition) = (key.split_once('-').unwrap().0.to_owned(), position.partition as usize);
        let count = counts.entry((input.clone(), partition)).or_insert(0);
        assert_eq!((key, value), input_record(&input, *count * PARTITIONS + partition), "at {position:?}");
        *count += 1;
    }
    let expected_counts = |&(input, records): &(&str, usize)| {
        Vec::from_iter((0..PARTITIONS).map(|partition| ((input.to_owned(), partition), records / PARTITIONS)))
    };
    assert_eq!(counts, inputs.iter().flat_map(expected_counts).collect());
}

fn assert_everyone_reads(store: &Store, address: &str, copy: &[(Position, Record)]) {
    for client in [Client::Java, Client::Confluent] {
        assert!(sorted(client.consume_at(address, OUTPUT, "read_committed")) == copy, "{client:?} read something else");
    }

    let siltlog = Siltlog::new(BINARY, store);
    let parse = |line: &str| {
        let json: Value = serde_json::from_str(line).unwrap();
        let number = |field: &str| json[field].as_i64().unwrap();
        let [key, value] = ["key", "value"].map(|field| json[field].as_str().map(str::to_owned));
        let position = Position { partition: number("partition") as i32, offset: number("offset") };
        (position, Record { timestamp_ms: number("timestamp"), key, headers: String::new(), value })
    };
    let consumed = siltlog.run(&["consume", OUTPUT, "--format", "json"]).success();
    assert!(sorted(consumed.lines().map(parse).collect()) == copy, "`consume` read something else");

    let export = tempfile::tempdir().unwrap();
    siltlog.run(&["export", OUTPUT, "--to", export.path().to_str().unwrap()]).success();
    assert_eq!(assert_export_matches_topic(store, OUTPUT, export.path(), &[]), [copy.len(); 2]);
}

#[derive(Clone, Copy)]
enum Program {
    /// Kafka's `TransactionalMessageCopier`, which commits offsets as a member of its group or by the group's name
    /// alone.
    Kafka {
        uses_group_metadata: bool,
    },
    Librdkafka,
}

/// A copier process and its input topic. The copier's group and transactional id are named after that topic.
struct Copier<'a> {
    process: Process,
    command: std::process::Command,
    siltlog: &'a Siltlog,
    input: &'static str,
    input_records: usize,
}

impl<'a> Copier<'a> {
    fn start(program: Program, siltlog: &'a Siltlog, bootstrap: &str, input: &'static str) -> Self {
        let mut command;
        match program {
            Program::Kafka { uses_group_metadata } => {
                command = kafka_tool("transactional-message-copier");
                command.args(["--broker-list", bootstrap, "--input-topic", input, "--output-topic", OUTPUT]);
                command.args(["--group-mode", "--input-partition", "0", "--consumer-group", input]);
                command.args(["--transactional-id", input, "--transaction-size", TRANSACTION_RECORDS]);
                command.arg("--enable-random-aborts").args(uses_group_metadata.then_some("--use-group-metadata"));
            }
            Program::Librdkafka => {
                command = python("copier.py");
                command.args([bootstrap, input, OUTPUT, TRANSACTION_RECORDS]);
            }
        }
        siltlog.create_topic(input, PARTITIONS as u32);
        produce_chunk(siltlog, input, 0);
        Self { process: Process::spawn(&mut command), command, siltlog, input, input_records: CHUNK_RECORDS }
    }

    /// Waits until the copier has committed transactions that it began after this call. A copier exits when it runs out
    /// of input, and is then started again with more. Any other exit fails the test.
    fn advance(&mut self) {
        let enough = 3 * TRANSACTION_RECORDS.parse::<u64>().unwrap();
        let mut goal = self.progress("totalProcessed") + enough;
        wait_for(&format!("the copier of {} commits more", self.input), || {
            if !self.process.is_running() {
                self.add_input();
                std::mem::replace(&mut self.process, Process::spawn(&mut self.command)).finish().success();
                goal = enough;
            }
            (self.progress("totalProcessed") >= goal).then_some(())
        });
    }

    fn kill_in_mid_copy(&mut self) {
        loop {
            self.advance();
            if self.progress("remaining") > 10 * TRANSACTION_RECORDS.parse::<u64>().unwrap() {
                self.process.kill();
                return;
            }
        }
    }

    fn restart(&mut self) {
        self.process = Process::spawn(&mut self.command);
    }

    fn add_input(&mut self) {
        produce_chunk(self.siltlog, self.input, self.input_records);
        self.input_records += CHUNK_RECORDS;
    }

    /// Waits until the copier has copied everything, and returns its input topic and the number of records there.
    fn finish(self) -> (&'static str, usize) {
        self.process.finish().success();
        (self.input, self.input_records)
    }

    /// Reads a field from the copier's latest progress report, or returns 0 if it has printed none.
    fn progress(&self, field: &str) -> u64 {
        let report = self.process.stdout().lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
        report.map_or(0, |report| report[field].as_u64().unwrap())
    }
}

fn produce_chunk(siltlog: &Siltlog, input: &str, first: usize) {
    let line = |number: usize| {
        let (key, value) = input_record(input, number);
        serde_json::json!({"partition": number % PARTITIONS, "key": key, "value": value}).to_string() + "\n"
    };
    let lines: String = (first..first + CHUNK_RECORDS).map(line).collect();
    siltlog.run_with_input(&["produce", input, "--format", "json"], lines).success();
}
