//! Groups of real consumers read everything while their members and coordinators join, leave and are killed.

use std::fs;

use serde_json::Value;
use siltlog_rig::{
    Client, ClientLibrary, GroupMembers, Node, Process, Siltlog, Store, Tool, Transcript, flights_json,
    heavy_test_lock, skipped_without, wait_until,
};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::groups::coordinator_of;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{LATEST, Wire, batch};

const TOPIC: &str = "flights";
const SHORT_GROUP_TIMEOUTS: [&str; 4] = ["--group-session-timeout", "10s", "--group-initial-delay", "500ms"];

#[test]
fn java_reads_the_flights_in_both_protocols_while_members_and_the_coordinator_die() {
    read_flights_through_kills(&[(ClientLibrary::Java, "eager"), (ClientLibrary::Java, "consumer")], false);
}

#[test]
fn librdkafka_and_the_python_clients_read_the_flights_while_members_and_the_coordinator_die() {
    let librdkafka = [(ClientLibrary::Confluent, "eager"), (ClientLibrary::Confluent, "consumer")];
    read_flights_through_kills(
        &[&librdkafka[..], &[(ClientLibrary::KafkaPython, "eager"), (ClientLibrary::Aiokafka, "eager")]].concat(),
        false,
    );
}

#[test]
#[ignore = "slow: tests/run --full"]
fn kafkajs_franz_go_and_sarama_read_the_flights_while_members_and_the_coordinator_die() {
    read_flights_through_kills(
        &[(ClientLibrary::Kafkajs, "eager"), (ClientLibrary::FranzGo, "cooperative"), (ClientLibrary::Sarama, "eager")],
        false,
    );
}

#[test]
fn consumers_that_bootstrap_at_a_reader_read_the_flights_while_members_and_the_coordinator_die() {
    let kinds = [
        (ClientLibrary::Java, "cooperative"),
        (ClientLibrary::Confluent, "cooperative"),
        (ClientLibrary::FranzGo, "consumer"),
    ];
    read_flights_through_kills(&kinds, true);
}

/// Runs a group of 12 and a group of 4 for each library and protocol. They read the flights while some members, and
/// then their coordinator, are killed.
fn read_flights_through_kills(kinds: &[(ClientLibrary, &str)], bootstraps_at_reader: bool) {
    if skipped_without(&Vec::from_iter(kinds.iter().map(|kind| kind.0.tool()).chain([Tool::Flights]))) {
        return;
    }
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 12);
    let flags =
        [&["--roles", if bootstraps_at_reader { "writer" } else { "writer,reader" }], &SHORT_GROUP_TIMEOUTS[..]]
            .concat();
    let (mut coordinator, successor) = (siltlog.serve(&flags), siltlog.serve(&flags));
    let reader = bootstraps_at_reader.then(|| siltlog.serve(&["--roles", "reader"]));
    let bootstrap = reader
        .as_ref()
        .map_or(format!("{},{}", coordinator.address(), successor.address()), |node| node.address().into());
    let pair = |(library, protocol): &(ClientLibrary, &str)| {
        [12, 4].map(|size| group_coordinated_by(&coordinator, &successor, &format!("{library:?}-{protocol}-{size}")))
    };
    let names: Vec<[String; 2]> = kinds.iter().map(pair).collect();
    let start = |counts: [usize; 2]| -> Vec<GroupMembers> {
        let start = |((library, protocol), [large, small]): (&(ClientLibrary, &str), &[String; 2])| {
            library.join(
                &bootstrap,
                TOPIC,
                &[(large, counts[0]), (small, counts[1])],
                &[&format!("protocol={protocol}")],
            )
        };
        kinds.iter().zip(&names).map(start).collect()
    };
    let wait_until_stable = |members: &mut Vec<GroupMembers>| {
        for (name, size) in names.iter().flat_map(|pair| pair.iter().zip([12, 4])) {
            wait_for_group(&siltlog, name, members, |group| is_stable(group, size));
        }
    };
    let lines = fs::read_to_string(flights_json()).unwrap();
    let lines: Vec<&str> = lines.split_inclusive('\n').collect();
    let mut thirds = lines.chunks(lines.len().div_ceil(3)).map(|third| {
        let producer = Process::spawn(&mut siltlog.command(&["produce", TOPIC, "--key-field", "tailnum"]));
        producer.write_stdin(third.concat());
        producer
    });
    let reads =
        |members: &[GroupMembers]| Vec::from_iter(members.iter().map(|member| member.transcript().count("read")));
    let wait_for_reads = |members: &[GroupMembers], before: &[usize]| {
        wait_until("each process reads more", || reads(members).iter().zip(before).all(|(now, before)| now > before));
    };

    let (mut members, victims) = (start([9, 3]), start([3, 1]));
    wait_until_stable(&mut members);
    let producer = thirds.next().unwrap();
    wait_for_reads(&victims, &vec![0; kinds.len()]);
    let mut transcripts = Vec::from_iter(victims.into_iter().map(GroupMembers::kill));
    members.extend(start([3, 1]));
    producer.finish().success();
    let newcomers = &members[kinds.len()..];
    let producer = thirds.next().unwrap();
    wait_for_reads(newcomers, &vec![0; kinds.len()]);
    producer.finish().success();
    wait_until_stable(&mut members);

    let (before, producer) = (reads(&members[..kinds.len()]), thirds.next().unwrap());
    wait_for_reads(&members[..1], &before);
    coordinator.kill();
    producer.finish().success();
    wait_until_stable(&mut members);
    for (pair, (_, protocol)) in names.iter().zip(kinds) {
        for name in pair {
            let group = wait_for_group(&siltlog, name, &mut members, has_read_all);
            assert_eq!(group["type"], if *protocol == "consumer" { "consumer" } else { "classic" });
        }
    }
    transcripts.extend(members.into_iter().map(GroupMembers::close));

    let (transcript, end_offsets) = (Transcript::join(transcripts), end_offsets(&siltlog, TOPIC));
    assert_eq!(end_offsets.iter().sum::<i64>(), 336_776);
    for name in names.iter().flatten() {
        transcript.assert_read_all_and_repeated_only_uncommitted(name, TOPIC, &end_offsets);
        wait_for_group(&siltlog, name, &mut [], |group| group["state"] == "Empty");
    }
}

#[test]
fn a_static_member_restarts_without_a_rebalance() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 4);
    let node = siltlog.serve(&["--group-initial-delay", "0s"]);
    let kinds = [ClientLibrary::Java, ClientLibrary::Confluent]
        .map(|library| ["eager", "consumer"].map(|protocol| (library, protocol)));
    std::thread::scope(|scope| {
        for (library, protocol) in kinds.into_iter().flatten() {
            let (siltlog, node) = (&siltlog, &node);
            scope.spawn(move || {
                let (name, protocol) = (format!("{library:?}-{protocol}"), format!("protocol={protocol}"));
                let start = |instance| library.join(node.address(), "t", &[(&name, 1)], &[&protocol, instance]);
                let mut members = vec![start("instance=stays"), start("instance=restarts")];
                let before = wait_for_group(siltlog, &name, &mut members, |group| is_stable(group, 2));
                members.pop().unwrap().close();
                members.push(start("instance=restarts"));
                wait_until("the restarted member has its partitions again", || {
                    members[1].transcript().count("assigned") > 0
                });
                let after = wait_for_group(siltlog, &name, &mut members, |group| is_stable(group, 2));
                assert_eq!(after["generation"], before["generation"], "{name}");
                assert_ne!(after["member_details"], before["member_details"]);
            });
        }
    });
}

#[test]
fn a_running_group_moves_to_the_new_protocol_and_back_and_its_regex_finds_a_new_topic() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let (node, numbers) =
        (siltlog.serve(&SHORT_GROUP_TIMEOUTS), String::from_iter((0..2000).map(|n| format!("{n}:{n}\n"))));
    let produce = |topic: &str| siltlog.run_with_input(&["produce", topic, "-K", ":"], numbers.clone()).success();
    let wait_until_stable = |members: &mut [GroupMembers], size, kind: &str| {
        produce("old");
        wait_for_group(&siltlog, "g", members, |group| {
            group["type"] == kind && is_stable(group, size) && has_read_all(group)
        })
    };
    siltlog.create_topic("old", 8);
    let mut members = vec![ClientLibrary::Java.join(node.address(), "old", &[("g", 2)], &["protocol=cooperative"])];
    wait_until_stable(&mut members, 2, "classic");

    let options = ["protocol=consumer", "regex=true", "assignor=range"];
    members.push(ClientLibrary::Java.join(node.address(), "old|new.*", &[("g", 1)], &options));
    members.push(ClientLibrary::Confluent.join(node.address(), "^(old|new.*)$", &[("g", 1)], &options));
    assert_eq!(wait_until_stable(&mut members, 4, "consumer")["assignor"], "range");
    ["newer", "renewed"].iter().for_each(|topic| siltlog.create_topic(topic, 2));
    produce("newer");
    let group =
        wait_for_group(&siltlog, "g", &mut members, |group| group["partitions"][9].is_object() && has_read_all(group));
    assert!(group["partitions"][10].is_null(), "a regex must match the whole name: {group}");

    let mut transcripts = Vec::from_iter(members.drain(1..).map(GroupMembers::close));
    assert_eq!(wait_until_stable(&mut members, 2, "classic")["assignor"], "cooperative-sticky");
    transcripts.extend(members.into_iter().map(GroupMembers::close));
    let transcript = Transcript::join(transcripts);
    for topic in ["old", "newer"] {
        transcript.assert_read_all_and_repeated_only_uncommitted("g", topic, &end_offsets(&siltlog, topic));
    }
}

#[test]
fn every_library_reads_on_past_an_end_that_compaction_has_emptied() {
    use ClientLibrary::*;
    let libraries = [Java, Confluent, KafkaPython, Aiokafka, Kafkajs, FranzGo, Sarama];
    if skipped_without(&libraries.map(ClientLibrary::tool)) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "cleanup.policy=compact"]).success();
    let node = siltlog.serve(&[&SHORT_GROUP_TIMEOUTS[..], &["--roles", "writer,reader"]].concat());
    let mut wire = Wire::connect(node.address());
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Kip890);
    producer.transact(&mut wire, "t", &["a=1"], true);
    producer.transact(&mut wire, "t", &["b=2"], false);
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!(wire.list_offset("t", LATEST).offset, 4);

    let members = libraries.map(|library| library.join(node.address(), "t", &[(&format!("{library:?}"), 1)], &[]));
    let have_read = |runs| {
        wait_until("every library has committed", || {
            members.iter().all(|member| member.transcript().count("committed") >= runs)
        })
    };
    have_read(1);
    producer.transact(&mut wire, "t", &["c=3"], true);
    have_read(2);
    assert_eq!(members.map(|member| member.close().count("read")), [2; 7]);
}

#[test]
fn librdkafka_lists_each_group_once_from_nodes_with_one_lane() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let (first, second) = (siltlog.serve(&["--lanes", "1"]), siltlog.serve(&["--lanes", "1"]));
    let mut names = [group_coordinated_by(&first, &second, "a"), group_coordinated_by(&second, &first, "b")];
    names.sort();
    for name in &names {
        siltlog.run(&["group", "reset", name, "--topic", "t", "--to", "end", "--yes"]).success();
    }
    let listed = Process::run(siltlog_rig::python("confluent.py").args(["groups", first.address(), "t"]), []).success();
    assert_eq!(Vec::from_iter(listed.lines()), names);
}

/// librdkafka can deadlock if it drops a broker while an OffsetForLeaderEpoch request waits there. That is a rare race,
/// so this test looks for the request.
#[test]
fn librdkafka_does_not_validate_its_position_after_dropping_a_leader() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut node = siltlog.serve(&["--lanes", "1"]);
    let mut consumer =
        Client::Confluent.tail(node.address(), "t", &["debug=broker,protocol", "reconnect.backoff.max.ms=200"]);
    assert_eq!(Wire::connect(node.address()).produce("t", batch("before")).error_code, 0);
    consumer.wait_for_records(1);

    node.kill();
    wait_until("librdkafka has dropped the node", || consumer.log().contains("Starting re-bootstrap"));
    node.restart();
    assert_eq!(Wire::connect(node.address()).produce("t", batch("after")).error_code, 0);

    let read = consumer.wait_for_records(2);
    assert_eq!(Vec::from_iter(read.iter().map(|(position, _)| position.offset)), [0, 1]);
    let log = consumer.log();
    assert!(log.contains("Sent FetchRequest"), "the log does not show requests");
    assert_eq!(log.lines().find(|line| line.contains("Sent OffsetForLeaderEpochRequest")), None);
}

/// Finds a group name that begins with `prefix`, and whose coordinator is `node` as both nodes see it.
fn group_coordinated_by(node: &Node, other: &Node, prefix: &str) -> String {
    let is_there =
        |name: &String| [node, other].iter().all(|topic_request| coordinator_of(topic_request, name) == node.address());
    let is_elsewhere = |name: &String| coordinator_of(node, name) == other.address();
    let mut names = (0..).map(|number| format!("{prefix}-{number}"));
    // Until the nodes know each other, each takes itself for the coordinator of every group.
    names.by_ref().find(is_elsewhere).and_then(|_| names.find(is_there)).unwrap()
}

#[track_caller]
fn wait_for_group(
    siltlog: &Siltlog,
    name: &str,
    members: &mut [GroupMembers],
    condition: impl Fn(&Value) -> bool,
) -> Value {
    let mut last = Value::Null;
    let poll = || {
        members.iter_mut().for_each(GroupMembers::assert_alive);
        last = serde_json::from_str(&siltlog.run(&["group", "describe", name, "--json"]).stdout).unwrap_or_default();
        condition(&last) || {
            // Each poll starts a process that reads the whole chain, so polls are spaced out.
            std::thread::sleep(std::time::Duration::from_millis(300));
            false
        }
    };
    wait_until(&format!("group {name} reaches the expected state"), poll);
    last
}

fn is_stable(group: &Value, size: u64) -> bool {
    group["state"] == "Stable" && group["members"] == size && group["idle_members"] == 0
}

fn has_read_all(group: &Value) -> bool {
    group["partitions"]
        .as_array()
        .is_some_and(|all| !all.is_empty() && all.iter().all(|partition| partition["lag"] == 0))
}

fn end_offsets(siltlog: &Siltlog, topic: &str) -> Vec<i64> {
    let topic: Value = serde_json::from_str(&siltlog.run(&["topic", "describe", topic, "--json"]).success()).unwrap();
    topic["partitions"].as_array().unwrap().iter().map(|partition| partition["end_offset"].as_i64().unwrap()).collect()
}
