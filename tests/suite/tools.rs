//! Kafka's own command-line tools work unchanged.
//!
//! The scenarios know only an address, so `tests/run tools -- --ignored` can check what they expect against Kafka.

use std::fs;

use siltlog_rig::{
    Client, Kafka, Process, ProcessOutput, Record, Siltlog, Store, Tool, heavy_test_lock, kafka_tool, skipped_without,
};

use crate::BINARY;
use crate::wire::Wire;

#[test]
fn the_topics_tool_creates_describes_alters_and_deletes() {
    on_siltlog(|tools| topics(tools, 3));
}

#[test]
fn the_topics_and_reassignment_tools_find_nothing_wrong_with_a_topics_replicas() {
    on_siltlog(replicas);
}

#[test]
fn the_configs_tool_shows_and_changes_settings() {
    on_siltlog(configs);
}

#[test]
fn the_console_producer_stores_keys_headers_and_nulls() {
    on_siltlog(console_producer);
}

#[test]
fn get_offsets_follows_time_and_delete_records() {
    on_siltlog(offsets);
}

#[test]
fn the_producer_perf_test_stores_all_that_it_reports() {
    on_siltlog(producer_perf_test);
}

#[test]
fn the_console_consumer_resumes_and_the_groups_tool_describes_resets_and_deletes() {
    on_siltlog(groups);
}

#[test]
fn the_consumer_perf_test_reads_all_that_it_is_asked_to() {
    on_siltlog(consumer_perf_test);
}

#[test]
#[ignore = "tests these scenarios, not Siltlog"]
fn kafka_itself_passes_the_same_scenarios() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let kafka = Kafka::start(&["log.retention.ms=-1"]);
    // A lone Kafka broker refuses more than one replica.
    let scenarios: [fn(&Tools); 7] =
        [|tools| topics(tools, 1), configs, console_producer, offsets, producer_perf_test, groups, consumer_perf_test];
    for scenario in scenarios {
        scenario(&Tools { address: kafka.address() });
    }
}

fn topics(tools: &Tools, replicas: u32) {
    let create = format!(
        "topics --create --topic orders --partitions 24 --replication-factor {replicas} \
         --config min.insync.replicas=2 --config retention.ms=1209600000 --config compression.type=producer"
    );
    assert_has(&tools.output(&create), &["Created topic orders."]);
    let again = tools.run(&create, "");
    assert!(!again.status.success() && again.stdout.contains("already exists"), "{again:?}");
    assert_eq!(tools.output("topics --list"), "orders\n");

    let description = tools.output("topics --describe --topic orders");
    let settings = ["min.insync.replicas=2", "retention.ms=1209600000", "compression.type=producer"];
    assert_has(&description, &["Topic: orders", "PartitionCount: 24"]);
    assert_has(&description, &settings);
    assert_eq!(description.matches("\tPartition: ").count(), 24, "{description}");
    assert!(!description.contains("Leader: none"), "{description}");

    tools.output("topics --alter --topic orders --partitions 30");
    assert_has(&tools.output("topics --describe --topic orders"), &["PartitionCount: 30", "Partition: 29"]);
    let narrowed = tools.run("topics --alter --topic orders --partitions 2", "");
    assert!(!narrowed.status.success() && narrowed.stderr.contains("InvalidPartitionsException"), "{narrowed:?}");

    tools.output("topics --delete --topic orders");
    assert_eq!(tools.output("topics --list").trim(), "");
}

/// This scenario is not run against Kafka, because the topics of a lone broker really do have too few replicas.
fn replicas(tools: &Tools) {
    tools.output("topics --create --topic chosen --replication-factor 3 --config min.insync.replicas=2");
    tools.output("topics --create --topic strict --config min.insync.replicas=3");

    // The tool lists the partitions that any of these is true of.
    let conditions = ["under-replicated", "under-min-isr", "at-min-isr", "unavailable"];
    let flags = conditions.map(|condition| format!("--{condition}-partitions")).join(" ");
    assert_eq!(tools.output(&format!("topics --describe {flags}")), "");

    let plan = tempfile::NamedTempFile::new().unwrap();
    let leader = Wire::connect(tools.address).replicas("chosen")[0][0].0;
    let json = format!(r#"{{"version":1,"partitions":[{{"topic":"chosen","partition":0,"replicas":[{leader}]}}]}}"#);
    fs::write(&plan, json).unwrap();
    let reassign = |step: &str| {
        let mut command = tools.command(&format!("reassign-partitions {step} --reassignment-json-file"));
        Process::run(command.arg(plan.path()), []).success()
    };
    assert_has(&reassign("--execute"), &["Successfully started partition reassignment for chosen-0"]);
    assert_has(&reassign("--verify"), &["Reassignment of partition chosen-0 is completed"]);
}

fn configs(tools: &Tools) {
    tools.output("topics --create --topic settings --config retention.ms=1209600000");
    let topic = "configs --entity-type topics --entity-name settings";

    let change = "--alter --add-config max.message.bytes=2000000,cleanup.policy=[compact,delete]";
    let output = tools.output(&format!("{topic} {change} --delete-config retention.ms"));
    assert_has(&output, &["Completed updating config for topic settings."]);
    let changed = tools.output(&format!("{topic} --describe"));
    assert_has(&changed, &["  max.message.bytes=2000000 ", "  cleanup.policy=compact,delete "]);
    assert!(!changed.contains("retention.ms"), "{changed}");

    let all = tools.output(&format!("{topic} --describe --all"));
    assert_has(&all, &["  max.message.bytes=2000000 ", "  message.timestamp.type=CreateTime ", "  retention.ms=-1 "]);

    for nonsense in ["retention.ms=soon", "no.such.setting=1"] {
        let refusal = tools.run(&format!("{topic} --alter --add-config {nonsense}"), "");
        refusal.assert_fails(1, "InvalidConfigurationException");
    }

    let broker = tools.output("configs --entity-type brokers --describe --all");
    assert_has(&broker, &["All configs for broker", "  num.partitions=1 "]);
}

fn console_producer(tools: &Tools) {
    let reader = "--reader-property parse.key=true --reader-property parse.headers=true";
    let command = format!("console-producer --topic typed {reader} --reader-property null.marker=~");

    tools.run(&command, "h:1,h:2\tk1\tfirst\nh:~\t~\tsecond\n~\tk3\t~\n").success();

    let read = Client::Java.consume(tools.address, "typed");
    let read: Vec<_> = read.iter().map(|(_, r)| (r.headers.as_str(), r.key.as_deref(), r.value.as_deref())).collect();
    assert_eq!(
        read,
        [("h=1,h=2", Some("k1"), Some("first")), ("h=NULL", None, Some("second")), ("", Some("k3"), None)]
    );
}

fn offsets(tools: &Tools) {
    tools.output("topics --create --topic timed");
    let mut records = Record::series("tick", 100);
    records[70].timestamp_ms += 60_000;
    Client::Java.produce(tools.address, "timed", &[], &records);
    let offset_at = |time: &str| tools.output(&format!("get-offsets --topic timed --time {time}"));

    assert_eq!(offset_at("earliest"), "timed:0:0\n");
    assert_eq!(offset_at("latest"), "timed:0:100\n");
    assert_eq!(offset_at("max-timestamp"), "timed:0:70\n");
    assert_eq!(offset_at(&records[25].timestamp_ms.to_string()), "timed:0:25\n");
    // The result is the lowest offset with a timestamp at or after that time, not the record that has exactly that
    // time.
    assert_eq!(offset_at(&records[90].timestamp_ms.to_string()), "timed:0:70\n");

    let plan = tempfile::NamedTempFile::new().unwrap();
    let delete_before = |offset: u32| {
        let json = format!(r#"{{"version":1,"partitions":[{{"topic":"timed","partition":0,"offset":{offset}}}]}}"#);
        fs::write(&plan, json).unwrap();
        Process::run(tools.command("delete-records --offset-json-file").arg(plan.path()), []).success()
    };
    assert_has(&delete_before(40), &["partition: timed-0\tlow_watermark: 40"]);
    assert_has(&delete_before(101), &["OffsetOutOfRangeException"]);

    assert_eq!(offset_at("earliest"), "timed:0:40\n");
    assert_eq!(offset_at(&records[25].timestamp_ms.to_string()), "timed:0:40\n");
    let left: Vec<_> = Client::Java.consume(tools.address, "timed").into_iter().map(|(_, record)| record).collect();
    assert_eq!(left, records[40..]);
}

fn producer_perf_test(tools: &Tools) {
    tools.output("topics --create --topic load --partitions 6");

    let report = tools.output("producer-perf-test --topic load --num-records 20000 --record-size 1000 --throughput -1");

    assert!(report.lines().last().is_some_and(|line| line.starts_with("20000 records sent")), "{report}");
    let ends = tools.output("get-offsets --topic load");
    let ends: Vec<u64> = ends.lines().map(|line| line.rsplit(':').next().unwrap().parse().unwrap()).collect();
    assert_eq!((ends.len(), ends.iter().sum::<u64>()), (6, 20_000));
}

fn groups(tools: &Tools) {
    tools.output("topics --create --topic shared");
    // The records are dated one second apart, from 2026-01-01T00:00:00Z.
    let mut records = Record::series("tick", 100);
    records.iter_mut().zip(0..).for_each(|(record, index)| record.timestamp_ms += 999 * index);
    Client::Java.produce(tools.address, "shared", &[], &records);
    let consumer =
        "console-consumer --topic shared --group g --from-beginning --formatter-property print.partition=true";
    let words = |line: &str| Vec::from_iter(tools.output(line).split_whitespace()).join(" ");

    assert!(tools.output(&format!("{consumer} --max-messages 30")).starts_with("Partition:0\ttick-0 "));
    assert_has(&words("consumer-groups --describe --group g"), &["g shared 0 30 100 70 - - -"]);
    let mut live =
        Process::spawn(&mut tools.command(&format!("{consumer} --command-property group.protocol=consumer")));
    assert!(live.wait_for_line(0).starts_with("Partition:0\ttick-30 "));
    assert_has(&words("consumer-groups --describe --group g --state"), &["uniform Stable 1"]);
    assert_has(
        &words("consumer-groups --describe --group g --members --verbose"),
        &["/127.0.0.1 console-consumer 1", "shared:0"],
    );
    assert_has(&words("consumer-groups --list --state stable --type consumer"), &["g Consumer Stable"]);
    assert_has(&words("consumer-groups --delete --group g"), &["GroupNotEmptyException"]);
    live.wait_for_line(69);
    live.terminate();

    let reset =
        "consumer-groups --reset-offsets --group g --topic shared --to-datetime 2026-01-01T00:00:42.000Z --execute";
    assert_has(&words(reset), &["g shared 0 42"]);
    assert!(tools.output(&format!("{consumer} --max-messages 1")).starts_with("Partition:0\ttick-42 "));
    assert_has(&words("consumer-groups --delete-offsets --group g --topic shared"), &["shared 0 Successful"]);
    assert_has(&words("consumer-groups --delete --group g"), &["was successful"]);
    assert!(!tools.output("consumer-groups --list").lines().any(|line| line == "g"));
}

fn consumer_perf_test(tools: &Tools) {
    tools.output("topics --create --topic pile --partitions 6");
    Client::Java.produce(tools.address, "pile", &[], &Record::series("pile", 20_000));

    let report = tools.output("consumer-perf-test --topic pile --num-records 20000 --timeout 120000");

    assert_eq!(report.lines().last().and_then(|line| line.split(", ").nth(4)), Some("20000"), "{report}");
}

fn on_siltlog(scenario: impl FnOnce(&Tools)) {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let node = Siltlog::new(BINARY, &store).serve(&[]);
    scenario(&Tools { address: node.address() });
}

/// Runs command lines as they would be typed, less `kafka-`, `.sh` and the address.
struct Tools<'a> {
    address: &'a str,
}

impl Tools<'_> {
    fn command(&self, line: &str) -> std::process::Command {
        let mut words = line.split_whitespace();
        let mut command = kafka_tool(words.next().unwrap());
        command.args(["--bootstrap-server", self.address]).args(words);
        command
    }

    fn run(&self, line: &str, input: &str) -> ProcessOutput {
        Process::run(&mut self.command(line), input)
    }

    #[track_caller]
    fn output(&self, line: &str) -> String {
        self.run(line, "").success()
    }
}

#[track_caller]
fn assert_has(output: &str, texts: &[&str]) {
    for text in texts {
        assert!(output.contains(text), "expected {text:?} in:\n{output}");
    }
}
