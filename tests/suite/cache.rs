//! A node reads each record from the bucket only once, as counted at the proxy. It checks what it finds in its disk
//! cache, and removes records from there when the log does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rand::prelude::*;
use siltlog_rig::{
    Client, Node, Process, Request, RequestKind, RequestTotals, Siltlog, Store, Tool, skipped_without, wait_until,
};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{self, Wire};

#[test]
fn a_second_replay_reads_no_records_from_the_bucket() {
    let Some(log) = ColdLog::start() else { return };

    assert!(log.replay().bytes >= log.value_bytes());
    assert_eq!(log.replay(), RequestTotals::default());
}

#[test]
fn a_replay_after_a_restart_reads_no_records_from_the_bucket() {
    let Some(mut log) = ColdLog::start() else { return };
    assert!(log.replay().bytes >= log.value_bytes());

    assert!(log.node.terminate().success());
    log.store.proxy().clear();
    log.node.restart();

    assert_eq!(log.record_reads(), RequestTotals::default());
    assert_eq!(log.replay(), RequestTotals::default());
}

#[test]
fn a_corrupt_cache_costs_only_a_re_read() {
    // The first kind of damage spares the start of each file, so that the cache still finds its entries and must check
    // them.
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
        assert_eq!(log.replay(), RequestTotals::default());
    }
}

#[test]
fn a_cache_is_private_whatever_the_umask_even_if_an_older_release_created_it() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run_with_input(&["produce", "t"], "a record\n").success();
    let [new, old] = ["new/cache", "old"].map(|name| store.scratch().join(name));
    // This is the cache folder as the first release left it.
    let layout = "mkdir -p old/siltlog-blocks && echo purged > old/siltlog-blocks/foyer-storage-direct-fs-00000000";
    siltlog.run_script(&format!("umask 0 && {layout} && touch old/siltlog.lock")).success();

    for cache in [new, old] {
        let serve = "umask 0 && exec siltlog serve --kafka-listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --cache-dir $0";
        let mut command = siltlog.program("sh", &["-c", serve, cache.to_str().unwrap()]);
        let mut node = Process::spawn(command.env("SILTLOG_CACHE_SIZE", "32MiB"));
        Wire::connect(node.wait_for_line(0).rsplit_once(' ').unwrap().1).fetch("t", 0);
        assert!(node.terminate().success());

        assert!(cache_contains(&cache, b"a record") && !cache_contains(&cache, b"purged"));
        for path in paths_under(&cache) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
        }
    }
}

#[test]
fn a_purged_topic_leaves_the_cache_even_if_its_blocks_are_shared_and_the_rest_stays() {
    for is_sealed in [false, true] {
        let mut log = CachedLog::start(&["purged", "neighbour"]);
        if is_sealed {
            log.siltlog.run(&["compact"]).success();
            log.restart();
        }
        log.siltlog.create_topic("apart", 1);
        log.write(&["apart"]);
        ["purged", "neighbour", "apart"].into_iter().for_each(|topic| log.read(topic));
        wait_until("the records are cached", || log.is_cached("purged") && log.is_cached("apart"));

        assert!(log.node.terminate().success());
        log.siltlog.run(&["topic", "delete", "purged", "--purge", "--yes"]).success();
        log.node.restart();
        wait_until("the purged records are gone", || !log.is_cached("purged"));

        log.read("neighbour");
        assert!(log.node.terminate().success());
        assert!(!log.is_cached("purged") && log.is_cached("apart"));
    }
}

#[test]
fn expired_trimmed_compacted_and_purged_records_leave_the_cache_of_a_running_node() {
    let topics = ["expired", "trimmed", "compacted", "purged"];
    let log = CachedLog::start(&topics);
    let run = |line: &str| log.siltlog.run(&Vec::from_iter(line.split(' '))).success();
    run("compact");
    topics.into_iter().for_each(|topic| log.read(topic));
    wait_until("the records are cached", || topics.iter().all(|topic| log.is_cached(topic)));

    run("topic alter expired -c retention.ms=1 --yes");
    run("topic trim trimmed --before 1 --yes");
    run("topic alter compacted -c cleanup.policy=compact --yes");
    run("topic delete purged --purge --yes");
    run("compact --gc-grace 0s");

    wait_until("the records have left the cache", || !topics.iter().any(|topic| log.is_cached(topic)));
}

/// Topics with one record each, all in one block, and a node that has a cache and no compactor.
struct CachedLog {
    node: Node,
    siltlog: Siltlog,
    cache: PathBuf,
    _store: Store,
}

impl CachedLog {
    fn start(topics: &[&str]) -> Self {
        let store = Store::directory();
        let (siltlog, cache) = (Siltlog::new(BINARY, &store), store.scratch().join("cache"));
        topics.iter().for_each(|topic| siltlog.create_topic(topic, 1));
        let node = siltlog.serve(&[
            "--roles",
            "writer,reader",
            "--cache-dir",
            cache.to_str().unwrap(),
            "--cache-size",
            "32MiB",
        ]);
        let log = Self { node, siltlog, cache, _store: store };
        log.write(topics);
        log
    }

    fn write(&self, topics: &[&str]) {
        let now_ms = siltlog_store::Host::system().now_ms();
        let batch = |topic| wire::batch_of(&[(now_ms, &value(topic)[..])], Codec::None, None);
        let all = topics.iter().flat_map(|topic| wire::produce(topic, &[(0, batch(topic))]).topic_data);
        Wire::connect(self.node.address()).call(&wire::produce("", &[]).with_topic_data(all.collect()), wire::PRODUCE);
    }

    fn restart(&mut self) {
        assert!(self.node.terminate().success());
        self.node.restart();
    }

    fn read(&self, topic: &str) {
        let records = Wire::connect(self.node.address()).fetch(topic, 0).records.unwrap();
        assert!(contains(&records, &value(topic)));
    }

    fn is_cached(&self, topic: &str) -> bool {
        cache_contains(&self.cache, &value(topic))
    }
}

/// The value of a topic's record. It is incompressible, so it can be found in a sealed block too.
fn value(topic: &str) -> Vec<u8> {
    let mut value = vec![0; 4000];
    StdRng::seed_from_u64(siltlog_segment::checksum(topic.as_bytes()).into()).fill_bytes(&mut value);
    value
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    let starts = bytes.iter().enumerate().filter(|(_, byte)| **byte == needle[0]);
    starts.map(|(at, _)| &bytes[at..]).any(|rest| rest.starts_with(needle))
}

fn cache_contains(cache: &Path, value: &[u8]) -> bool {
    let mut files = paths_under(cache).into_iter().filter_map(|path| fs::read(path).ok());
    files.any(|bytes| contains(&bytes, value))
}

/// Lists `path` and everything below it.
fn paths_under(path: &Path) -> Vec<PathBuf> {
    let inner = path.read_dir().into_iter().flatten().flatten().flat_map(|entry| paths_under(&entry.path()));
    inner.chain([path.to_owned()]).collect()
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
        for (partition, lines) in [("0", &values[..6_000]), ("1", &values[6_000..12_000]), ("2", &values[12_000..])] {
            let file = store.scratch_file("input", lines.join("\n"));
            siltlog.run(&["produce", "history", &file, "-p", partition]).success();
        }
        assert!(!store.list("segments").is_empty(), "no flush was large enough for a segment of its own");
        Some(Self { node: siltlog.serve(&["--cache-size", "256MiB"]), store, values })
    }

    fn value_bytes(&self) -> u64 {
        self.values.iter().map(|value| value.len() as u64).sum()
    }

    /// Asserts that a consumer gets every record, and returns the reads of records that this cost.
    fn replay(&self) -> RequestTotals {
        self.store.proxy().clear();
        let mut read = Client::Confluent.consume(self.node.address(), "history");
        read.sort_by_key(|(position, _)| position.partition);
        let values = read.iter().map(|(_, record)| record.value.as_ref());
        assert!(values.eq(self.values.iter().map(Some)), "the replay differs from what was produced");
        self.record_reads()
    }

    fn record_reads(&self) -> RequestTotals {
        self.store.proxy().requests().iter().filter(|request| reads_records(request)).collect()
    }
}

/// Whether a request reads records. A commit starts with its facts, so only a read past its start is for records.
fn reads_records(request: &Request) -> bool {
    let past_the_start = request.range.as_ref().is_some_and(|range| !range.starts_with("0-"));
    request.kind == RequestKind::Get
        && (request.key.starts_with("segments/") || request.key.starts_with("manifest/commits/") && past_the_start)
}
