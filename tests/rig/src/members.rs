//! Consumer groups of real clients, through the member programs in `tests/clients`.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use crate::client::parse_records;
use crate::record::fields;
use crate::tools::{SHORT_LIVED_JVM, installed, isolated, java, python, tests_directory};
use crate::{Client, Position, Process, Record, Tool};

/// A client library whose consumers can join a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientLibrary {
    Java,
    /// confluent-kafka, which uses librdkafka.
    Confluent,
    KafkaPython,
    Aiokafka,
    Kafkajs,
    FranzGo,
    Sarama,
    /// Segment's kafka-go.
    KafkaGo,
}

/// One process that runs some members of one or more groups.
pub struct GroupMembers(Process);

/// The lines that members have printed, which say what they have read and committed.
#[derive(Default)]
pub struct Transcript(String);

impl ClientLibrary {
    pub fn tool(self) -> Tool {
        match self {
            Self::Java => Tool::Java,
            Self::Confluent | Self::KafkaPython | Self::Aiokafka => Tool::Python,
            Self::Kafkajs => Tool::Node,
            Self::FranzGo | Self::Sarama | Self::KafkaGo => Tool::Go,
        }
    }

    /// Reads the committed records at `offsets` of a topic with one partition. The last of the offsets must be that of
    /// the topic's last record. kafka-go also returns aborted records and markers.
    pub fn read_committed(self, bootstrap: &str, topic: &str, offsets: RangeInclusive<i64>) -> Vec<(Position, Record)> {
        let [first, last] = [offsets.start(), offsets.end()].map(i64::to_string);
        let consume = |client: Client| {
            client.consume_with(bootstrap, topic, &[&format!("from={first}"), "isolation.level=read_committed"])
        };
        let (mut program, first_argument) = match self {
            Self::Java => return consume(Client::Java),
            Self::Confluent => return consume(Client::Confluent),
            Self::KafkaPython => return consume(Client::KafkaPython),
            Self::Aiokafka => (python("aiokafka_consumer.py"), None),
            Self::Kafkajs => (isolated("node"), Some(tests_directory().join("clients/node/consumer.js"))),
            Self::FranzGo => (isolated(installed("bin/go-consumer")), Some("franz-go".into())),
            Self::Sarama => (isolated(installed("bin/go-consumer")), Some("sarama".into())),
            Self::KafkaGo => (isolated(installed("bin/go-consumer")), Some("kafka-go".into())),
        };
        program.env("NODE_PATH", installed("node/node_modules")).args(first_argument);
        parse_records(Process::run(program.args([bootstrap, topic, &first, &last]), []))
    }

    /// Starts a process with the given number of members for each group.
    pub fn join(self, bootstrap: &str, topic: &str, groups: &[(&str, usize)], options: &[&str]) -> GroupMembers {
        let (mut program, first_argument) = match self {
            Self::Java => (java(SHORT_LIVED_JVM, "Members"), None),
            Self::Confluent => (python("members.py"), Some("confluent".into())),
            Self::KafkaPython => (python("members.py"), Some("kafka-python".into())),
            Self::Aiokafka => (python("members.py"), Some("aiokafka".into())),
            Self::Kafkajs => (isolated("node"), Some(tests_directory().join("clients/node/members.js"))),
            Self::FranzGo => (isolated(installed("bin/go-members")), Some("franz-go".into())),
            Self::Sarama => (isolated(installed("bin/go-members")), Some("sarama".into())),
            Self::KafkaGo => (isolated(installed("bin/go-members")), Some("kafka-go".into())),
        };
        let groups = Vec::from_iter(groups.iter().map(|(group, count)| format!("{group}:{count}"))).join(",");
        program.env("NODE_PATH", installed("node/node_modules")).args(first_argument).args([bootstrap, topic, &groups]);
        GroupMembers(Process::spawn(program.args(options)))
    }
}

impl GroupMembers {
    pub fn transcript(&self) -> Transcript {
        let mut lines = self.0.stdout();
        lines.truncate(lines.rfind('\n').map_or(0, |at| at + 1));
        Transcript(lines)
    }

    /// Fails if the process has exited.
    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert!(self.0.is_running(), "the members have exited");
    }

    /// Sends SIGKILL, and returns what the members had printed.
    pub fn kill(mut self) -> Transcript {
        self.0.kill();
        self.transcript()
    }

    /// Closes the consumers, and returns what they printed. All but static members leave their groups when they close.
    pub fn close(self) -> Transcript {
        Transcript(self.0.finish().success())
    }
}

impl Transcript {
    pub fn join(transcripts: impl IntoIterator<Item = Self>) -> Self {
        Self(transcripts.into_iter().map(|transcript| transcript.0).collect())
    }

    /// How many lines begin with `verb`.
    pub fn count(&self, verb: &str) -> usize {
        self.0.lines().filter(|line| line.starts_with(verb)).count()
    }

    /// Asserts that `group` has read every offset of `topic`, whose partitions end at `ends`, and that whatever it read
    /// more than once, it committed at most once.
    #[track_caller]
    pub fn assert_read_all_and_repeated_only_uncommitted(&self, group: &str, topic: &str, ends: &[i64]) {
        let [read, committed] = ["read", "committed"].map(|verb| self.ranges(verb, group, topic));
        for (partition, end) in ends.iter().enumerate() {
            let mut next = 0;
            for range in read.get(&partition).into_iter().flatten() {
                assert!(range.start <= next, "{group} skipped {next}..{} of partition {partition}", range.start);
                next = next.max(range.end);
            }
            assert_eq!(next, *end, "{group} did not read partition {partition} to its end");
            for pair in committed.get(&partition).into_iter().flat_map(|ranges| ranges.windows(2)) {
                assert!(pair[0].end <= pair[1].start, "{group} committed both of {pair:?} in partition {partition}");
            }
        }
        assert!(!committed.is_empty(), "{group} committed nothing");
    }

    /// The offsets in one partition's lines that begin with `verb`, each as often as it was printed.
    pub fn offsets(&self, verb: &str, group: &str, topic: &str, partition: usize) -> Vec<i64> {
        self.ranges(verb, group, topic).remove(&partition).into_iter().flatten().flatten().collect()
    }

    /// Returns each partition's offset ranges from the lines that begin with `verb`, sorted by their starts.
    fn ranges(&self, verb: &str, group: &str, topic: &str) -> BTreeMap<usize, Vec<Range<i64>>> {
        let (mut ranges, prefix) = (BTreeMap::<usize, Vec<Range<i64>>>::new(), format!("{verb}\t{group}\t{topic}\t"));
        for line in self.0.lines().filter_map(|line| line.strip_prefix(&prefix)) {
            let [partition, first, end] = fields(line).map(|field| field.parse::<i64>().expect("a number"));
            ranges.entry(partition as usize).or_default().push(first..end);
        }
        ranges.values_mut().for_each(|ranges| ranges.sort_by_key(|range| range.start));
        ranges
    }
}
