//! Tests that `siltlog produce --resume` either stores exactly the missing records or refuses.

use std::ops::Range;

use bytes::Bytes;
use siltlog_manifest::chain::{envelope, keys};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{
    BatchInfo, BlockInfo, ForwardedSubmission, ProducerEpoch, ProducerSequence, Request, SegmentId, SegmentInfo,
    Session, SessionId, Submission, SubmissionBatch, TopicRef,
};
use siltlog_reader::Reader;
use siltlog_rig::{Fault, Faults, Process, Siltlog, Store, Tool, skipped_without, wait_until};
use siltlog_segment::{Batch, BatchSequence};
use siltlog_store::{Access, Host, Location, OpenOptions};
use siltlog_writer::{IncomingBatch, Writer, WriterOptions};

use super::gzip;
use crate::BINARY;

const KEYED: [&str; 6] = ["produce", "t", "a", "--key-field", "k", "--resume"];

/// Returns numbered JSON lines with `width` bytes of padding. Every third has a null key, so its partition is the run's
/// choice.
fn lines(numbers: Range<usize>, width: usize) -> String {
    let key = |n: usize| if n.is_multiple_of(3) { "null".into() } else { (n % 50).to_string() };
    numbers.map(|n| format!("{{\"n\":\"{n:07}\",\"k\":{},\"pad\":\"{:width$}\"}}\n", key(n), "")).collect()
}

/// Asserts that the topic `t` has exactly these lines, in any order.
#[track_caller]
fn assert_topic_has(siltlog: &Siltlog, expected: &str) {
    let stored = siltlog.run(&["consume", "t"]).success();
    let [stored, expected] = [&*stored, expected].map(|text| {
        let mut lines = Vec::from_iter(text.lines());
        lines.sort_unstable();
        lines
    });
    assert!(stored == expected, "it holds {} records for {}", stored.len(), expected.len());
}

/// Opens a directory store's manifest as another process would, with a clock that is `ahead_ms` fast, and runs `work`
/// on it.
fn with_manifest<T>(store: &Store, ahead_ms: i64, work: impl AsyncFnOnce(&Manifest) -> T) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let system = Host::system();
        let host = Host::simulated(system.random() as u64, move || system.now_ms() + ahead_ms);
        // The store is opened for reading, because it then leaves the host's clock as it is.
        let options = OpenOptions { access: Access::Read, instance_credentials: false };
        let opened = siltlog_store::Store::open(&Location::Directory(store.url().into()), options, host).await.unwrap();
        let manifest = Manifest::open(opened, ManifestOptions::new(Access::Write)).await.unwrap();
        let outcome = work(&manifest).await;
        manifest.finish_background_writes().await;
        outcome
    })
}

/// Makes the state expire every idempotent producer, by advancing the epoch two days in the future.
fn expire_producers(store: &Store) {
    with_manifest(store, 2 * 86_400_000, async |manifest| {
        for _ in 0..3 {
            manifest.submit(Request::AdvanceEpoch(())).await.unwrap();
        }
        assert_eq!(manifest.sync().await.unwrap().producer_count(), 0);
    });
}

/// Returns the batch that a run on the file `a` sends to each of three partitions. It gets them by producing the file
/// to another topic.
fn batches_of_a_run(siltlog: &Siltlog, store: &Store) -> Vec<Batch> {
    siltlog.create_topic("model", 3);
    siltlog.run(&["produce", "model", "a", "--key-field", "k"]).success();
    with_manifest(store, 0, async |manifest| {
        let (state, reader, mut batches) =
            (manifest.snapshot(), Reader::new(manifest.clone(), 16 << 20, None), Vec::new());
        for (_, partition) in state.topic_named("model").unwrap().partitions() {
            batches.push(reader.batches(&partition.extents().next().unwrap()).await.unwrap().remove(0).batch);
        }
        batches
    })
}

/// Appends a killed run's batch to the topic `t`, as if it had arrived late. Returns whether it was accepted.
fn append_late_batch(store: &Store, partition: u32, batch: &Batch) -> bool {
    with_manifest(store, 0, async |manifest| {
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Default::default(), 16 << 20));
        let incoming = IncomingBatch { topic: TopicRef::Name("t".into()), partition, batch: batch.bytes().clone() };
        let (mut stream, memory) = (writer.stream(), writer.budget().take(1).await);
        stream.append(vec![incoming], memory).await.outcomes(std::future::pending::<()>()).await[0].is_ok()
    })
}

#[test]
fn a_corrected_file_is_resumed_once_despite_other_producers() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 5);
    store.scratch_file("a", gzip(lines(0..3000, 1000).replace("      ", " a bc ")));
    store.scratch_file("b", lines(3000..3100, 0) + "{\"n\":\n" + &lines(3101..3200, 0));
    let command = ["produce", "t", "a", "b", "--key-field", "k", "--resume"];
    siltlog.run(&command[..6]).assert_fails(1, "repeat the command with --resume");
    // Another producer stores exactly the records that are missing. They must not be mistaken for the run's own.
    siltlog.run_with_input(&["produce", "t", "--key-field", "k"], lines(3100..3200, 0)).success();
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    siltlog.run(&command).assert_fails(1, "line 101 of b");
    store.scratch_file("b", lines(3000..3200, 0));

    for stored in ["stored 100 records in t", "stored 0 records in t"] {
        let outcome = siltlog.run(&command);
        assert!(outcome.status.success() && outcome.stderr.contains(stored), "{outcome:?}");
    }

    let first = lines(0..3000, 1000).replace("      ", " a bc ");
    assert_topic_has(&siltlog, &(first + &lines(3000..3200, 0) + &lines(3100..3200, 0)));
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn runs_that_are_killed_again_and_again_store_each_record_once() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 5);
    let all = lines(0..12_000, 1000);
    store.scratch_file("a", &all);
    let commit_count = || store.list("manifest/commits").len();
    for commits_before_kill in [0, 1, 2, 2, 3, 2] {
        let enough = commit_count() + commits_before_kill;
        let mut producer = Process::spawn(siltlog.command(&KEYED).args(["--memory", "64MiB"]));
        wait_until("it has made some commits", || commit_count() >= enough || !producer.is_running());
        producer.kill();
    }
    siltlog.run(&KEYED).success();
    assert_topic_has(&siltlog, &all);
}

#[test]
fn a_commit_whose_reply_was_lost_is_not_stored_again() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    let command = ["produce", "t", "--key-field", "k", "--resume"];
    let mut producer = Process::spawn(&mut siltlog.command(&command[..4]));
    producer.write_stdin(lines(0..10, 0));
    wait_until("they are stored", || siltlog.run(&["consume", "t"]).success().lines().count() == 10);
    store.proxy().inject(Faults { lose_put_replies: 1.0, ..Faults::default() });
    producer.write_stdin(lines(10..20, 0));
    wait_until("a reply is lost", || store.proxy().fault_count(Fault::ReplyLost) > 0);
    producer.kill();
    store.proxy().clear_faults();

    siltlog.run_with_input(&command, lines(0..30, 0)).success();

    assert_topic_has(&siltlog, &lines(0..30, 0));
}

#[test]
fn an_input_whose_stored_part_has_changed_is_refused() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    store.scratch_file("a", lines(0..100, 0) + "bad\n");
    siltlog.run(&KEYED[..5]).assert_fails(1, "stored: 100 records");
    let all = lines(0..200, 0);
    for (changed, cause) in [
        (all.replace("0000050", "edited"), "are not those that the earlier run stored"),
        (lines(0..50, 0) + &lines(51..200, 0), "are not those that the earlier run stored"),
        (lines(0..99, 0), "the input lacks 1 of the records"),
        (lines(1..200, 0), "began with another record"),
    ] {
        store.scratch_file("a", changed);
        siltlog.run(&KEYED).assert_fails(1, cause);
    }
    store.scratch_file("a", &all);
    siltlog.run(&["produce", "t", "a", "--key-field", "n", "--resume"]).assert_fails(1, "cannot resume");
    assert_topic_has(&siltlog, &lines(0..100, 0));

    store.scratch_file("mended copy", &all);
    siltlog.run(&["produce", "t", "mended copy", "--key-field", "k", "--resume"]).success();
    assert_topic_has(&siltlog, &all);
    siltlog.run(&KEYED[..5]).success();
    assert_topic_has(&siltlog, &all.repeat(2));
}

#[test]
fn a_later_run_of_only_the_first_lines_is_not_mistaken_for_the_run_to_resume() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    store.scratch_file("a", lines(0..3, 0) + "bad\n");
    siltlog.run(&KEYED[..5]).assert_fails(1, "stored: 3 records");
    siltlog.run_with_input(&["produce", "t", "--key-field", "k"], lines(0..1, 0)).success();
    siltlog
        .run_with_input(&["produce", "t", "--key-field", "k", "--resume"], lines(0..4, 0))
        .assert_fails(1, "several runs");
    store.scratch_file("a", lines(0..4, 0));
    siltlog.run(&KEYED).success();
    assert_topic_has(&siltlog, &(lines(0..4, 0) + &lines(0..1, 0)));
}

#[test]
fn a_run_is_resumed_after_key_compaction_and_a_trim() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "cleanup.policy=compact,delete"]).success();
    let pairs = |numbers: Range<usize>| String::from_iter(numbers.map(|n| format!("{}:{n}\n", n % 10)));
    let resume = |until| siltlog.run_with_input(&["produce", "t", "-K", ":", "--resume"], pairs(0..until));
    resume(100).success();
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    assert!(resume(101).stderr.contains("no longer has 90 of those"));
    assert_topic_has(&siltlog, &String::from_iter((90..101).map(|n| format!("{n}\n"))));

    siltlog.run(&["topic", "trim", "t", "--before", "end", "--yes"]).success();
    resume(102).assert_fails(1, "has none of them left to compare");
    siltlog.run_with_input(&["produce", "t", "-K", ":", "--resume", "--yes"], pairs(0..102)).success();
    assert_topic_has(&siltlog, "101\n");
    let renamed = store.scratch_file("a", pairs(0..103));
    siltlog.run(&["produce", "t", &renamed, "-K", ":", "--resume"]).assert_fails(1, "an input of another name");
    let other = siltlog.run_with_input(&["produce", "t", "-K", ":", "--resume"], "k:other\n");
    other.assert_fails(1, "if the failed run was within the last day, leave out --resume");
}

#[test]
fn a_run_that_the_manifest_has_forgotten_is_found_in_the_topic_unless_that_has_lost_records() {
    for is_trimmed in [false, true] {
        let store = Store::directory();
        let siltlog = Siltlog::new(BINARY, &store);
        siltlog.create_topic("t", 3);
        store.scratch_file("a", lines(0..100, 0) + "bad\n");
        siltlog.run(&KEYED[..5]).assert_fails(1, "stored: 100 records");
        if is_trimmed {
            siltlog.run(&["topic", "trim", "t", "--partition", "1", "--before", "end", "--yes"]).success();
        }
        expire_producers(&store);
        // The first of these two runs writes to one partition only, which is then the only one that has the run's
        // producer state.
        for count in [101, 200] {
            store.scratch_file("a", lines(0..count, 0));
            if is_trimmed {
                siltlog.run(&KEYED).assert_fails(1, "partition 1 has since lost records");
            } else {
                siltlog.run(&KEYED).success();
                assert_topic_has(&siltlog, &lines(0..count, 0));
            }
        }
    }
}

#[test]
fn a_commit_that_was_stored_in_part_is_completed() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    store.scratch_file("a", lines(0..100, 0));
    assert!(append_late_batch(&store, 1, &batches_of_a_run(&siltlog, &store)[1]));
    siltlog.run(&KEYED).success();
    assert_topic_has(&siltlog, &lines(0..100, 0));
}

#[test]
fn a_batch_that_a_killed_run_left_in_the_inbox_is_not_stored_twice_when_it_arrives_late() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    store.scratch_file("a", lines(0..100, 0));
    let batches = batches_of_a_run(&siltlog, &store);
    let (key, inbox_object) = with_manifest(&store, 0, async |manifest| {
        let (state, host, batch) = (manifest.snapshot(), manifest.host(), &batches[0]);
        let BatchSequence { producer_id, producer_epoch, base_sequence: first } = batch.sequence().unwrap();
        let info = BatchInfo {
            topic: state.topic_named("t").unwrap().id,
            partition: 0,
            size_bytes: batch.bytes().len() as u32,
            record_count: batch.record_count() as u32,
            min_timestamp_ms: 0,
            max_timestamp_ms: batch.max_timestamp_ms(),
            ..BatchInfo::with_sequence(Some(ProducerSequence {
                producer_id,
                producer_epoch: ProducerEpoch::from_wire(producer_epoch),
                first_sequence: first,
                must_start_at_zero: false,
                transaction: None,
            }))
        };
        let blocks = vec![BlockInfo { crc32c: siltlog_segment::checksum(batch.bytes()), batches: vec![info] }];
        let request = Request::AppendSegment(SegmentInfo {
            id: SegmentId::from_random(host.random()),
            blocks,
            keyed_appends: Vec::new(),
        })
        .into();
        let session = Session { id: SessionId::from_random(host.random()), epoch: state.epoch() };
        let submission = Submission { session, number: 0, request, inline_at: None, in_doubt: false };
        let submission_batch = SubmissionBatch::pack(&[ForwardedSubmission { submission, records: Bytes::new() }]);
        (keys::inbox_object(state.epoch(), 1), envelope::encode(envelope::SUBMISSION_BATCH_MAGIC, 1, &submission_batch))
    });
    store.write(&key, inbox_object);
    store.scratch_file("a", lines(0..200, 0));

    siltlog.run(&KEYED).success();
    assert!(!append_late_batch(&store, 0, &batches[0]));

    assert_topic_has(&siltlog, &lines(0..200, 0));
}
