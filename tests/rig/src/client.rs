//! Real Kafka clients, driven through the programs in `tests/clients`. Settings are `name=value`, spelt as in Java.

use std::collections::BTreeMap;
use std::process::Command;

use crate::record::fields;
use crate::tools::{SHORT_LIVED_JVM, installed, isolated, java, python};
use crate::{Position, Process, ProcessOutput, Record, Tool};

/// A Kafka client with which a test can produce and consume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Java,
    /// confluent-kafka, which has a recent librdkafka.
    Confluent,
    KafkaPython,
    /// kcat, which uses the system's librdkafka. That is often years old.
    Kcat,
    /// sarama, which the rig supports only as a producer, and with no settings.
    Sarama,
}

/// A broker as Metadata shows it to a client.
#[derive(Debug, PartialEq, Eq)]
pub struct Broker {
    pub id: i32,
    pub address: String,
}

impl Client {
    pub const ALL: [Self; 4] = [Self::Java, Self::Confluent, Self::KafkaPython, Self::Kcat];

    /// Returns the tool that must be installed for this client.
    pub fn tool(self) -> Tool {
        match self {
            Self::Java => Tool::Java,
            Self::Confluent | Self::KafkaPython => Tool::Python,
            Self::Kcat => Tool::Kcat,
            Self::Sarama => Tool::Go,
        }
    }

    /// Starts a producer to which the test gives records bit by bit. kcat is not supported, because it reports no
    /// offsets.
    pub fn producer(self, address: &str, topic: &str, settings: &[&str]) -> Producer {
        Producer { process: Process::spawn(self.program("produce", address, topic).args(settings)), sent: Vec::new() }
    }

    /// Returns once all `records` are acknowledged. kcat sends only their keys and values.
    pub fn produce(self, address: &str, topic: &str, settings: &[&str], records: &[Record]) {
        if self == Self::Kcat {
            let text = |field: &Option<String>| field.clone().unwrap_or_default();
            let lines: String =
                records.iter().map(|record| format!("{}\t{}\n", text(&record.key), text(&record.value))).collect();
            let settings = settings.iter().flat_map(|setting| ["-X", setting]);
            Process::run(kcat(address, topic).args(["-P", "-Z", "-K", "\t"]).args(settings), lines).success();
        } else {
            let mut producer = self.producer(address, topic, settings);
            producer.send(records);
            producer.finish();
        }
    }

    /// Starts a consumer that reads every partition from its start, and waits for more. Only Java and confluent-kafka
    /// are supported.
    pub fn tail(self, address: &str, topic: &str, settings: &[&str]) -> Consumer {
        let process = Process::spawn(self.program("consume", address, topic).arg("follow=true").args(settings));
        Consumer { process, taken_bytes: 0 }
    }

    /// Reads every partition from its start to its end.
    pub fn consume(self, address: &str, topic: &str) -> Vec<(Position, Record)> {
        parse_records(self.try_consume(address, topic))
    }

    /// Like [`Self::consume`], with settings.
    pub fn consume_with(self, address: &str, topic: &str, settings: &[&str]) -> Vec<(Position, Record)> {
        parse_records(self.run_consumer(address, topic, None, settings))
    }

    /// Like [`Self::consume`], at the isolation level `read_committed` or `read_uncommitted`. Only Java and
    /// confluent-kafka are supported.
    pub fn consume_at(self, address: &str, topic: &str, level: &str) -> Vec<(Position, Record)> {
        self.consume_with(address, topic, &[&format!("isolation.level={level}")])
    }

    /// Reads every partition from `offset` to its end.
    pub fn consume_from(self, address: &str, topic: &str, offset: i64) -> Vec<(Position, Record)> {
        parse_records(self.run_consumer(address, topic, Some(offset), &[]))
    }

    /// Like [`Self::consume`], but returns the program's output so that the test can expect a failure.
    pub fn try_consume(self, address: &str, topic: &str) -> ProcessOutput {
        self.run_consumer(address, topic, None, &[])
    }

    fn run_consumer(self, address: &str, topic: &str, offset: Option<i64>, settings: &[&str]) -> ProcessOutput {
        if self == Self::Kcat {
            let from = offset.map_or("beginning".into(), |offset| offset.to_string());
            let flags = ["-C", "-e", "-q", "-Z", "-o", &from, "-X", "check.crcs=true"];
            let flags = flags.into_iter().chain(settings.iter().flat_map(|setting| ["-X", setting]));
            Process::run(kcat(address, topic).args(flags).args(["-f", r"%p\t%o\t%T\t%k\t%h\t%s\n"]), [])
        } else {
            Process::run(
                self.program("consume", address, topic)
                    .args(offset.map(|offset| format!("from={offset}")))
                    .args(settings),
                [],
            )
        }
    }

    /// Returns the brokers that this client is shown. kafka-python is not supported.
    pub fn brokers(self, address: &str, topic: &str) -> Vec<Broker> {
        let broker = |id: &str, address: &str| Broker { id: id.parse().expect("an id"), address: address.to_owned() };
        if self == Self::Kcat {
            let listing = Process::run(kcat(address, topic).arg("-L"), []).success();
            let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["broker", id, "at", address, ..] => Some(broker(id, address)),
                _ => None,
            };
            listing.lines().filter_map(parse).collect()
        } else {
            let listing = Process::run(&mut self.program("brokers", address, topic), []).success();
            listing.lines().map(fields).map(|[id, address]| broker(id, address)).collect()
        }
    }

    /// The major and minor version of the librdkafka that kcat uses.
    pub fn kcat_librdkafka_version() -> (u32, u32) {
        let about = Process::run(isolated(installed("bin/kcat")).arg("-V"), []).success();
        let version = about.split_once("librdkafka ").expect("kcat names its library").1;
        let mut numbers = version.split('.').map(|number| number.parse().expect("a version"));
        numbers.next().zip(numbers.next()).expect("a version")
    }

    fn program(self, command: &str, address: &str, topic: &str) -> Command {
        let mut program = match self {
            Self::Java => java(SHORT_LIVED_JVM, "Client"),
            Self::Confluent => python("confluent.py"),
            Self::KafkaPython => python("kafka_python.py"),
            Self::Sarama => isolated(installed("bin/go-producer")),
            Self::Kcat => panic!("kcat cannot {command} in this way"),
        };
        program.args([command, address, topic]);
        program
    }
}

pub(crate) fn parse_records(consumer: ProcessOutput) -> Vec<(Position, Record)> {
    consumer.success().lines().map(parse_record).collect()
}

fn parse_record(line: &str) -> (Position, Record) {
    let [partition, offset, record] = fields(line);
    (Position::parse(partition, offset), Record::parse(record))
}

/// A running consumer that keeps waiting for new records.
pub struct Consumer {
    process: Process,
    taken_bytes: usize,
}

impl Consumer {
    /// Returns the records that it has read since the last call.
    #[track_caller]
    pub fn take_new_records(&mut self) -> Vec<(Position, Record)> {
        assert!(self.process.is_running(), "the consumer has exited");
        let output = self.process.stdout();
        let lines = &output[self.taken_bytes..output.rfind('\n').map_or(0, |at| at + 1)];
        self.taken_bytes += lines.len();
        lines.lines().map(parse_record).collect()
    }

    /// What the client library has logged so far.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    /// Waits as [`Self::wait_for_records`] does, and then stops the consumer.
    #[track_caller]
    pub fn finish(mut self, count: usize) -> Vec<(Position, Record)> {
        self.wait_for_records(count)
    }

    /// Waits until it has read at least `count` records, and returns them all in the order read.
    #[track_caller]
    pub fn wait_for_records(&mut self, count: usize) -> Vec<(Position, Record)> {
        let has_all = |lines: &String| lines.ends_with('\n') && lines.lines().count() >= count;
        let lines = self
            .process
            .wait_for(&format!("{count} records are read"), |process| Some(process.stdout()).filter(has_all));
        lines.lines().map(parse_record).collect()
    }
}

impl Drop for Consumer {
    /// If the test is failing, prints how far each partition was read. That shows whether the consumer stopped or
    /// skipped records.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let (output, mut partitions) = (self.process.stdout(), BTreeMap::new());
        for mut fields in output.lines().map(|line| line.split('\t')) {
            if let Some((partition, offset)) = fields.next().zip(fields.next()) {
                let (count, last_offset) = partitions.entry(partition).or_insert((0, offset));
                (*count, *last_offset) = (*count + 1, offset);
            }
        }
        for (partition, (count, last_offset)) in partitions {
            eprintln!("a consumer read {count} records of partition {partition}, the last at offset {last_offset}");
        }
    }
}

/// Returns a kcat command for this broker and topic.
pub fn kcat(address: &str, topic: &str) -> Command {
    let mut kcat = isolated(installed("bin/kcat"));
    // Without `HOME`, kcat does not read the user's configuration file.
    kcat.env_remove("HOME").args(["-m", "60", "-b", address, "-t", topic]);
    kcat
}

/// A running producer.
pub struct Producer {
    process: Process,
    sent: Vec<Record>,
}

impl Producer {
    /// Hands records to the client, and returns at once.
    pub fn send(&mut self, records: &[Record]) {
        self.process.write_stdin(records.iter().map(Record::line).collect::<String>());
        self.sent.extend_from_slice(records);
    }

    /// How many records have been acknowledged so far.
    pub fn acknowledged(&self) -> usize {
        self.process.stdout().lines().count()
    }

    #[track_caller]
    pub fn wait_for_acknowledged(&mut self, count: usize) {
        let what = format!("{count} records are acknowledged");
        self.process.wait_for(&what, |process| (process.stdout().lines().count() >= count).then_some(()));
    }

    /// Waits until all that was sent is acknowledged.
    #[track_caller]
    pub fn flush(&mut self) {
        self.wait_for_acknowledged(self.sent.len());
    }

    /// Asserts that every record was acknowledged, and returns each with its position, in the order sent.
    pub fn finish(self) -> Vec<(Position, Record)> {
        let mut positions = vec![None; self.sent.len()];
        for [index, partition, offset] in self.process.finish().success().lines().map(fields) {
            positions[index.parse::<usize>().expect("an index")] = Some(Position::parse(partition, offset));
        }
        positions.into_iter().map(|position| position.expect("every record is acknowledged")).zip(self.sent).collect()
    }
}
