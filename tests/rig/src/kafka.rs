//! Apache Kafka: a real broker to compare with, and its command-line tools.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::port::unused_address;
use crate::tools::{SHORT_LIVED_JVM, java};
use crate::{Process, Usage};

/// The heap and collector that Kafka's start scripts choose.
const BROKER_JVM: &[&str] = &[
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.log.org.apache.kafka.storage.internals.log.LogCleaner$CleanerThread=info",
];

/// One KRaft broker that is its own controller. Needs [`Tool::Java`](crate::Tool::Java).
pub struct Kafka {
    process: Process,
    home: TempDir,
    address: String,
}

/// A listener besides a broker's plain one. The first is named `EXTRA0`, the second `EXTRA1`, and so on.
pub struct KafkaListener<'a> {
    /// A value of `security.protocol`.
    pub protocol: &'a str,
    pub address: String,
    /// The address that its clients are told to use, if that is another.
    pub advertised: Option<&'a str>,
}

impl Kafka {
    /// Starts a broker with Kafka's defaults, except for what a single broker needs and the `name=value` lines of
    /// `settings`.
    pub fn start(settings: &[&str]) -> Self {
        Self::start_with_listeners(&[], settings)
    }

    pub fn start_with_listeners(listeners: &[KafkaListener], settings: &[&str]) -> Self {
        let home = TempDir::new().expect("create Kafka's directory");
        let (address, controller) = (unused_address(), unused_address());
        let (mut bound, mut advertised, mut protocols) = (String::new(), String::new(), String::new());
        for (index, listener) in listeners.iter().enumerate() {
            bound += &format!(",EXTRA{index}://{}", listener.address);
            advertised += &format!(",EXTRA{index}://{}", listener.advertised.unwrap_or(&listener.address));
            protocols += &format!(",EXTRA{index}:{}", listener.protocol);
        }
        let properties = format!(
            "process.roles=broker,controller\n\
             node.id=1\n\
             log.dirs=data\n\
             listeners=PLAINTEXT://{address},CONTROLLER://{controller}{bound}\n\
             advertised.listeners=PLAINTEXT://{address}{advertised}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT{protocols}\n\
             controller.listener.names=CONTROLLER\n\
             controller.quorum.voters=1@{controller}\n\
             offsets.topic.replication.factor=1\n\
             transaction.state.log.replication.factor=1\n\
             transaction.state.log.min.isr=1\n\
             {}\n",
            settings.join("\n")
        );
        fs::write(home.path().join("server.properties"), properties).expect("write Kafka's settings");

        let format = ["format", "--config", "server.properties", "--cluster-id", "c2lsdGxvZy10ZXN0LXJpZw"];
        Process::run(kafka_tool("storage").args(format).current_dir(&home), []).success();
        Self { process: Self::spawn(&home), home, address }
    }

    /// Sends SIGKILL, and starts the broker again on the same data once `meanwhile` has run.
    pub fn kill_and_restart(&mut self, meanwhile: impl FnOnce()) {
        self.process.kill();
        meanwhile();
        self.process = Self::spawn(&self.home);
    }

    fn spawn(home: &TempDir) -> Process {
        let mut process = Process::spawn(java(BROKER_JVM, "kafka.Kafka").arg("server.properties").current_dir(home));
        process.wait_for("Kafka starts", |process| process.stderr().contains("Kafka Server started").then_some(()));
        process
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns the broker's warnings so far, and its log cleaner's reports.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    pub fn usage(&self) -> Usage {
        self.process.usage()
    }

    /// The directories that hold `topic`'s partitions, those awaiting deletion included.
    pub fn partition_dirs(&self, topic: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.home.path().join("data")).expect("list Kafka's data").flatten();
        let prefix = format!("{topic}-");
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)).map(|e| e.path()).collect()
    }
}

/// Returns the command that the script `kafka-NAME.sh` runs. The tools of Kafka's system tests, which have no script,
/// are named in the same way.
pub fn kafka_tool(name: &str) -> Command {
    let class = match name {
        "acls" => "org.apache.kafka.tools.AclCommand",
        "broker-api-versions" => "org.apache.kafka.tools.BrokerApiVersionsCommand",
        "cluster" => "org.apache.kafka.tools.ClusterTool",
        "configs" => "org.apache.kafka.tools.ConfigCommand",
        "console-consumer" => "org.apache.kafka.tools.consumer.ConsoleConsumer",
        "console-producer" => "org.apache.kafka.tools.ConsoleProducer",
        "consumer-groups" => "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
        "consumer-perf-test" => "org.apache.kafka.tools.ConsumerPerformance",
        "delete-records" => "org.apache.kafka.tools.DeleteRecordsCommand",
        "get-offsets" => "org.apache.kafka.tools.GetOffsetShell",
        "log-dirs" => "org.apache.kafka.tools.LogDirsCommand",
        "producer-perf-test" => "org.apache.kafka.tools.ProducerPerformance",
        "reassign-partitions" => "org.apache.kafka.tools.reassign.ReassignPartitionsCommand",
        "storage" => "kafka.tools.StorageTool",
        "topics" => "org.apache.kafka.tools.TopicCommand",
        "transactions" => "org.apache.kafka.tools.TransactionsCommand",
        "transactional-message-copier" => "org.apache.kafka.tools.TransactionalMessageCopier",
        _ => panic!("the rig knows no Kafka tool called {name}"),
    };
    java(SHORT_LIVED_JVM, class)
}
