//! A node reads each record from the bucket once, as counted at the proxy, and never trusts its cache over it.

use std::fs;

use siltlog_rig::{Client, Kind, Node, Request, Siltlog, Store, Tally, Tool, skipped_without};

use crate::BINARY;

#[test]
fn a_second_replay_reads_no_records_from_the_bucket() {
    let Some(log) = ColdLog::start() else { return };

    assert!(log.replay().bytes >= log.value_bytes());
    assert_eq!(log.replay(), Tally::default());
}

#[test]
fn a_replay_after_a_restart_reads_no_records_from_the_bucket() {
    let Some(mut log) = ColdLog::start() else { return };
    assert!(log.replay().bytes >= log.value_bytes());

    assert!(log.node.terminate().success());
    log.store.proxy().clear();
    log.node.restart();

    assert_eq!(log.record_reads(), Tally::default());
    assert_eq!(log.replay(), Tally::default());
}

#[test]
fn a_corrupt_cache_costs_only_a_re_read() {
    // The first page of each file is spared at first, so that the cache still finds its entries and must check them.
    let damages: [fn(&mut Vec<u8>); 3] = [
        |file| file.iter_mut().skip(8192).step_by(1021).filter(|byte| **byte != 0).for_each(|byte| *byte ^= 0x55),
        |file| file.iter_mut().step_by(13).take(100_000).for_each(|byte| *byte ^= 0x55),
        |file| file.truncate(file.len().min(5000)),
    ];
    let Some(mut log) = ColdLog::start() else { return };
    log.replay();

    for damage in damages {
        assert!(log.node.terminate().success());
        for path in log.node.cache_files() {
            let intact = fs::read(&path).unwrap();
            let mut damaged = intact.clone();
            damage(&mut damaged);
            if damaged != intact {
                fs::write(&path, damaged).unwrap();
            }
        }
        log.node.restart();

        assert!(log.replay().requests > 0, "the damage missed the cached records");
        assert_eq!(log.replay(), Tally::default());
    }
}

/// A topic with records both in segments and inside commits, and a node that has seen none of them.
struct ColdLog {
    node: Node,
    store: Store,
    values: Vec<String>,
}

impl ColdLog {
    fn start() -> Option<Self> {
        if skipped_without(&[Tool::Minio, Tool::Python]) {
            return None;
        }
        let store = Store::proxied();
        let siltlog = Siltlog::new(BINARY, &store);
        let values: Vec<_> = (0..12_100).map(|index| format!("{index:05} {}", "silt ".repeat(200))).collect();
        siltlog.create_topic("history", 3);
        for (partition, part) in [("0", &values[..6_000]), ("1", &values[6_000..12_000]), ("2", &values[12_000..])] {
            let file = store.scratch_file("input", part.join("\n"));
            siltlog.run(&["produce", "history", &file, "-p", partition]).success();
        }
        assert!(!store.list("segments").is_empty(), "no flush was large enough for a segment of its own");
        Some(Self { node: siltlog.serve(&["--cache-size", "256MiB"]), store, values })
    }

    fn value_bytes(&self) -> u64 {
        self.values.iter().map(|value| value.len() as u64).sum()
    }

    /// Checks that a consumer gets every record, and gives what that cost.
    fn replay(&self) -> Tally {
        self.store.proxy().clear();
        let mut read = Client::Confluent.consume(self.node.address(), "history");
        read.sort_by_key(|(position, _)| position.partition);
        let values = read.iter().map(|(_, record)| record.value.as_ref());
        assert!(values.eq(self.values.iter().map(Some)), "the replay differs from what was produced");
        self.record_reads()
    }

    fn record_reads(&self) -> Tally {
        self.store.proxy().requests().iter().filter(|request| reads_records(request)).collect()
    }
}

/// A commit's facts lie at its start, and any records after them.
fn reads_records(request: &Request) -> bool {
    let past_the_start = request.range.as_ref().is_some_and(|range| !range.starts_with("0-"));
    request.kind == Kind::Get
        && (request.key.starts_with("segments/") || request.key.starts_with("manifest/commits/") && past_the_start)
}
