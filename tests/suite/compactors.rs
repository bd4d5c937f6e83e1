//! Compactors lose nothing when they are killed, run side by side or have no grace period, while clients are at work.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use base64::prelude::*;
use rand::prelude::*;
use siltlog_rig::{
    Client, Faults, MultipartStep, Process, Producer, Record, Siltlog, Store, Tool, assert_each_stored_once,
    assert_keys_kept_order, heavy_test_lock, skipped_without, wait_until,
};

use crate::BINARY;
use crate::compaction::{COMPACT_WITHOUT_GRACE, latest_of_each_key};
use crate::wire::{self, Wire};

/// The batches are compressed, so that repacking has to rebuild them.
const IDEMPOTENT: &[&str] = &["enable.idempotence=true", "compression.type=lz4"];
/// How many compactors each of two threads starts. Two in three are killed at a random moment.
const RUNS_PER_THREAD: usize = 21;

#[test]
fn killed_and_concurrent_compactors_on_a_directory_lose_nothing_and_fail_no_client() {
    if !skipped_without(&[Tool::Java, Tool::Python]) {
        let _heavy_guard = heavy_test_lock();
        compactors_lose_nothing(&Store::directory());
    }
}

#[test]
fn killed_and_concurrent_compactors_on_minio_lose_nothing_and_fail_no_client() {
    if !skipped_without(&[Tool::Java, Tool::Python, Tool::Minio]) {
        let _heavy_guard = heavy_test_lock();
        compactors_lose_nothing(&Store::minio());
    }
}

/// Sets a flag when dropped, so that the other threads stop even if the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn compactors_lose_nothing(store: &Store) {
    let siltlog = Siltlog::new(BINARY, store);
    siltlog.create_topic("history", 4);
    siltlog.run(&["topic", "create", "table", "-p", "2", "-c", "cleanup.policy=compact"]).success();
    let writer = siltlog.serve(&["--compact-interval", "300ms", "--gc-grace", "0s", "--flush-interval", "20ms"]);
    let reader = siltlog.serve(&["--roles", "reader", "--memory", "16MiB"]);
    let mut history = Client::Java.producer(writer.address(), "history", IDEMPOTENT);
    let mut table = Client::Confluent.producer(writer.address(), "table", IDEMPOTENT);
    let has_ended = AtomicBool::new(false);

    let (replays, rounds) = std::thread::scope(|scope| {
        let _stop_on_drop = StopOnDrop(&has_ended);
        let killers = [1, 2].map(|seed| {
            let siltlog = &siltlog;
            scope.spawn(move || siltlog.kill_at_random(COMPACT_WITHOUT_GRACE, RUNS_PER_THREAD, seed))
        });
        let replayer = scope.spawn(|| {
            let replay = || Client::Confluent.consume(reader.address(), "history");
            std::iter::from_fn(|| (!has_ended.load(SeqCst)).then(replay)).collect::<Vec<_>>()
        });
        let mut rounds = 0;
        while !killers.iter().all(|killer| killer.is_finished()) {
            history.send(&Record::series(&format!("round{rounds}"), 200));
            table.send(&Record::series(&format!("set{}", rounds % 7), 50));
            // This producer has no sequence numbers, and must still learn the outcome of each batch.
            siltlog.run_with_input(&["produce", "plain"], format!("{rounds}\n")).success();
            history.flush();
            table.flush();
            rounds += 1;
        }
        has_ended.store(true, SeqCst);
        (replayer.join().unwrap(), rounds)
    });

    let [history, table] = [history, table].map(Producer::finish);
    assert_keys_kept_order(&history);
    for replay in replays {
        let ends: Vec<_> =
            (0..4).map(|index| replay.iter().filter(|(read, _)| read.partition == index).count() as i64).collect();
        let expected: Vec<_> =
            history.iter().filter(|(at, _)| at.offset < ends[at.partition as usize]).cloned().collect();
        assert_each_stored_once(&expected, &replay);
    }
    siltlog.run(&["verify", "--deep"]).success();
    drop(writer);
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    siltlog.run(&["verify", "--deep"]).success();
    let inspect = |key: &String| siltlog.run(&["inspect", key]).success();
    assert!(store.list("segments/").iter().map(inspect).any(|contents| contents.contains(r#""is_repacked": true"#)));
    let newcomer = siltlog.serve(&[]);
    assert_each_stored_once(&history, &Client::Confluent.consume(newcomer.address(), "history"));
    let mut left = Client::Confluent.consume(newcomer.address(), "table");
    left.sort_by_key(|(position, _)| *position);
    assert_eq!(left, latest_of_each_key(&table));
    assert_eq!(
        siltlog.run(&["consume", "plain"]).success(),
        String::from_iter((0..rounds).map(|round| format!("{round}\n")))
    );
}

#[test]
fn a_writer_paused_while_its_next_slot_is_used_and_collected_acknowledges_the_true_offset() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut node = siltlog.serve(&["--roles", "writer"]);
    let mut wire = Wire::connect(node.address());
    let mut expected = String::new();
    for round in 0..10 {
        assert_eq!(wire.produce("t", wire::batch("before")).base_offset, round * 3);
        // In every other round the node is paused somewhere in the middle of the commit, or just after it.
        let (request, is_racing) = (wire::produce("t", &[(0, wire::batch("paused"))]), round % 2 == 1);
        if is_racing {
            wire.send(&request, wire::PRODUCE);
        }
        node.pause_during(|| {
            if !is_racing {
                wire.send(&request, wire::PRODUCE);
            }
            siltlog.run_with_input(&["produce", "t"], "meanwhile\n").success();
            siltlog.run(COMPACT_WITHOUT_GRACE).success();
        });
        let response = wire.receive_produce();
        let was_first = is_racing && response.base_offset == round * 3 + 1;
        assert_eq!((response.error_code, response.base_offset), (0, round * 3 + 2 - i64::from(was_first)));
        expected += if was_first { "before\npaused\nmeanwhile\n" } else { "before\nmeanwhile\npaused\n" };
    }
    node.kill();
    assert_eq!(siltlog.run(&["consume", "t"]).success(), expected);
}

/// Produces about 30 MB, which even compressed takes a multipart upload of several parts. Returns the lines.
fn produce_bulk(siltlog: &Siltlog) -> String {
    let mut bytes = vec![0; 24 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let lines: String = bytes.chunks(3000).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
    siltlog.run_with_input(&["produce", "bulk"], lines.as_str()).success();
    lines
}

fn figure(json: &str, name: &str) -> u64 {
    serde_json::from_str::<serde_json::Value>(json).unwrap()[name].as_u64().unwrap()
}

#[test]
fn commands_that_run_at_once_end_only_when_everything_is_sealed() {
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let lines = produce_bulk(&siltlog);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                siltlog.run(&["compact", "--memory", "32MiB"]).success();
                assert_eq!(figure(&siltlog.run(&["inspect"]).success(), "unsealed_extents"), 0);
            });
        }
    });
    assert!(siltlog.run(&["consume", "bulk"]).success() == lines);
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn nodes_leave_a_busy_compactors_job_alone_and_take_it_over_when_it_is_killed() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let (siltlog, slow_proxy) = (Siltlog::new(BINARY, &store), store.another_proxy());
    let lines = produce_bulk(&siltlog);
    let unsealed_extents = || figure(&siltlog.run(&["inspect"]).success(), "unsealed_extents");
    let before = unsealed_extents();
    let flags = ["--compact-interval", "200ms", "--memory", "64MiB"];
    slow_proxy.model_slow_s3(1, 3);
    let mut victim = siltlog.through_proxy(&slow_proxy).serve_compactor(&flags);
    wait_until("it has begun to seal", || {
        slow_proxy.requests().iter().any(|request| request.key.starts_with("segments/"))
    });

    let _survivors = victim.pause_during(|| {
        let survivors = [(); 2].map(|()| siltlog.serve_compactor(&flags));
        wait_until("the others have sealed something", || unsealed_extents() < before);
        assert!(unsealed_extents() > 0);
        survivors
    });
    victim.kill();

    wait_until("everything is sealed", || unsealed_extents() == 0);
    assert!(siltlog.run(&["consume", "bulk"]).success() == lines);
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn the_parts_of_a_killed_compactors_upload_are_collected_and_uploads_survive_faults() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.proxy());
    let lines = produce_bulk(&siltlog);
    proxy.model_s3(1);
    let mut compactor = Process::spawn(&mut siltlog.command(&["compact", "--memory", "128MiB"]));
    wait_until("a part is stored", || {
        proxy.requests().iter().any(|request| request.multipart == Some(MultipartStep::Part))
    });
    compactor.kill();
    assert_eq!(store.unfinished_uploads(), 1);

    proxy.inject(Faults { refuse_puts: 0.2, lose_put_replies: 0.2, ..Faults::default() });
    siltlog.run(&["compact", "--memory", "128MiB"]).success();
    proxy.clear_faults();
    // An upload whose first response was lost may be unfinished too, though it has no parts.
    let before = store.unfinished_uploads();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!((store.unfinished_uploads(), store.list("uploads").len()), (before - 1, 0));
    assert!(siltlog.run(&["consume", "bulk"]).success() == lines);
}

#[test]
fn a_storage_class_reaches_the_store_and_one_that_it_refuses_stops_nothing() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "bulk", "-c", "siltlog.storage.class=GLACIER"]).assert_fails(1, "GLACIER_IR");
    siltlog.run(&["topic", "create", "bulk", "-c", "siltlog.storage.class=GLACIER_IR"]).success();
    let lines = produce_bulk(&siltlog);

    siltlog.run(COMPACT_WITHOUT_GRACE).assert_fails(1, "the store has no storage class GLACIER_IR");
    assert_eq!(store.list("segments").len(), 1);

    // This is the only class besides STANDARD that MinIO has.
    siltlog.run(&["topic", "alter", "bulk", "-c", "siltlog.storage.class=REDUCED_REDUNDANCY"]).success();
    store.proxy().clear();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    let classed =
        store.proxy().requests().into_iter().filter_map(|request| Some((request.key, request.storage_class?)));
    let [(key, class)] = &classed.collect::<Vec<_>>()[..] else { panic!("expected one request with a class") };
    assert!(key.ends_with(&store.list("segments")[0]) && class == "REDUCED_REDUNDANCY");
    assert!(siltlog.run(&["consume", "bulk"]).success() == lines);
}
