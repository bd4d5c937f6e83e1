//! Processes on one faulty bucket, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use rand::prelude::*;
use siltlog_metadata::fact::StoredFact;
use siltlog_metadata::{
    BatchInfo, BlockInfo, Commit, ProducerSequence, REMEMBERED_COMMITS, Refusal, SegmentId, Slot, TopicId,
};
use siltlog_store::RequestKind::{Get, Head, Put};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, RequestKind};
use tokio::time::sleep;

use super::*;
use crate::chain::{envelope, keys};

const VOLUME_COMMITS: u64 = 5;
const LARGE: usize = MAX_INLINE_BYTES + 1;
/// Shorter than a request's deadline.
const PAUSE: Duration = Duration::from_secs(8);

struct Process {
    client: Client,
    manifest: Manifest,
}

fn topic() -> TopicId {
    1.into()
}

async fn open(client: &Client, access: Access) -> Result<Manifest, ManifestError> {
    Manifest::open(
        client.store.clone(),
        ManifestOptions { volume_commits: VOLUME_COMMITS, ..ManifestOptions::new(access) },
    )
    .await
}

async fn start(bucket: &Bucket, seed: u64) -> Process {
    let client = bucket.client(seed);
    let manifest = open(&client, Access::Create).await.unwrap();
    if manifest.snapshot().topic(topic()).is_none() {
        let create = Request::CreateTopic { topic: topic(), name: "t".into(), partitions: 1, config: BTreeMap::new() };
        manifest.submit(create).await.unwrap();
    }
    Process { client, manifest }
}

async fn two_processes() -> (Bucket, Process, Process) {
    let bucket = Bucket::default();
    let (a, b) = (start(&bucket, 1).await, start(&bucket, 2).await);
    (bucket, a, b)
}

impl Process {
    /// One record, whose bytes begin with `mark`.
    fn send_as(&self, mark: u16, size_bytes: usize, sequence: Option<i32>, lines: Vec<OrderingGroup>) -> Pending {
        let mut body = vec![0; size_bytes];
        body[..2].copy_from_slice(&mark.to_be_bytes());
        let sequence = sequence.map(|first| ProducerSequence {
            producer_id: 7,
            producer_epoch: 0,
            first,
            must_start_at_zero: false,
            transaction: None,
        });
        let size_bytes = size_bytes as u32;
        let batch = BatchInfo {
            topic: topic(),
            partition: 0,
            size_bytes,
            record_count: 1,
            min_timestamp_ms: 0,
            max_timestamp_ms: 0,
            sequence,
        };
        let blocks = vec![BlockInfo { crc32c: 0, batches: vec![batch] }];
        self.manifest.append(
            SegmentInfo {
                id: SegmentId::from_random(self.manifest.host().random()),
                blocks,
                idempotent_appends: Vec::new(),
            },
            vec![body.into()],
            lines,
        )
    }

    fn send(&self, mark: u16) -> Pending {
        self.send_as(mark, 2, None, Vec::new())
    }

    fn send_large(&self, mark: u16) -> Pending {
        self.send_as(mark, LARGE, None, Vec::new())
    }

    fn requests(&self, kind: RequestKind) -> u64 {
        self.client.store.meter().usage(kind).requests
    }

    /// Holds up every request, as if the process had been stopped just before it.
    fn pause(&self) {
        self.client.inject(|_, _| Some(Fault::Delay(PAUSE)));
    }

    /// Ends a pause, late enough that the write which it held up is answered before any read.
    async fn resume(&self) {
        sleep(PAUSE / 2).await;
        self.client.heal();
    }

    /// Commits something other than records until `volume` has begun and the one before has its checkpoint.
    async fn advance_to(&self, volume: u64) {
        while self.manifest.snapshot().next_slot().volume < volume {
            self.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
        }
        self.manifest.close().await;
    }

    async fn raise_floor(&self) {
        self.manifest.submit(Request::AdvanceEpoch).await.unwrap();
        self.manifest.submit(Request::RaiseFloor(self.manifest.snapshot().epoch())).await.unwrap();
    }

    /// Collects as a compactor must: markers in order, then whatever nothing refers to.
    async fn collect(&self) {
        let store = &self.client.store;
        let checkpoints = store.list(keys::CHECKPOINTS, "").await.unwrap();
        let newest = checkpoints.last().and_then(|key| keys::parse_checkpoint(key)).unwrap_or(0);
        for volume in 0..newest {
            store.upload(&keys::retired(volume), &[]).await.unwrap();
        }
        let state = self.manifest.sync().await.unwrap();
        let kept: Vec<_> = state
            .topic(topic())
            .unwrap()
            .partition(0)
            .unwrap()
            .extents_from(0)
            .map(|extent| keys::block(&extent.block).0)
            .collect();
        let mut dead = store.list("", "").await.unwrap();
        dead.retain(|key| {
            let is_old = (keys::checkpoint(0)..keys::checkpoint(newest)).contains(key)
                || (keys::volume(0)..keys::volume(newest)).contains(key)
                || (keys::segment(0, 0.into())..keys::segment(state.floor(), 0.into())).contains(key);
            is_old && !kept.contains(key)
        });
        store.delete(&dead).await.unwrap();
    }
}

async fn offset(pending: Pending) -> Result<i64, Refusal> {
    let outcome = pending.await.unwrap().batches[0];
    outcome.refusal().map_or(Ok(outcome.base_offset), Err)
}

/// The marks of the records, as a process that has nothing but the bucket finds them.
async fn replay(bucket: &Bucket) -> Vec<u16> {
    let client = bucket.client(99);
    let state = open(&client, Access::Read).await.unwrap().snapshot();
    let mut marks = Vec::new();
    for extent in state.topic(topic()).unwrap().partition(0).unwrap().extents_from(0) {
        let (key, range) = keys::block(&extent.block);
        let bytes = client.store.get_range(&key, range).await.unwrap().unwrap_or_else(|| panic!("{key} is gone"));
        marks.push(u16::from_be_bytes([bytes[0], bytes[1]]));
    }
    marks
}

async fn refusal_to_open(bucket: &Bucket) -> String {
    open(&bucket.client(99), Access::Read).await.err().expect("it opened").to_string()
}

#[tokio::test(start_paused = true)]
async fn two_writers_never_hand_out_the_same_offset() {
    let (bucket, a, b) = two_processes().await;
    let mut expected = BTreeMap::new();
    for mark in (0..40).step_by(2) {
        let (first, second) = tokio::join!(offset(a.send(mark)), offset(b.send(mark + 1)));
        expected.extend([(first.unwrap(), mark), (second.unwrap(), mark + 1)]);
    }
    assert_eq!(replay(&bucket).await, expected.into_values().collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn whatever_becomes_of_a_commits_first_attempt_it_lands_once() {
    let late = [1, 15, 25, 5000].map(|ms| Fault::LandLate(Duration::from_millis(ms)));
    for fault in [Fault::LoseReply, Fault::Conflict, Fault::Refuse, Fault::Delay(Duration::from_secs(3600))]
        .into_iter()
        .chain(late)
    {
        let (bucket, a, _) = two_processes().await;
        a.client.inject_once(Put, keys::COMMITS, fault);
        assert_eq!(offset(a.send(1)).await, Ok(0), "{fault:?}");
        assert_eq!(offset(a.send(2)).await, Ok(1), "{fault:?}");
        sleep(PAUSE).await;
        assert_eq!(replay(&bucket).await, [1, 2], "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_is_not_taken_for_a_win_when_a_rival_has_the_slot() {
    let (bucket, a, b) = two_processes().await;
    assert_eq!(offset(b.send(1)).await, Ok(0));
    a.client.inject_once(Put, keys::COMMITS, Fault::LoseReply);
    assert_eq!(offset(a.send(2)).await, Ok(1));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_small_segment_costs_one_put_and_a_large_one_two() {
    let (_, a, _) = two_processes().await;
    let before = a.requests(Put);
    offset(a.send_as(1, MAX_INLINE_BYTES, None, Vec::new())).await.unwrap();
    assert_eq!(a.requests(Put) - before, 1);
    offset(a.send_large(2)).await.unwrap();
    assert_eq!(a.requests(Put) - before, 3);
}

#[tokio::test(start_paused = true)]
async fn a_paused_writer_that_wins_a_collected_slot_acknowledges_nothing_that_is_lost() {
    let (bucket, a, b) = two_processes().await;
    a.pause();
    let zombie = a.send(1);
    b.advance_to(3).await;
    b.collect().await;
    a.resume().await;
    assert_eq!(offset(zombie).await, Ok(0));
    assert_eq!(replay(&bucket).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_false_win_that_closes_a_volume_has_no_successor() {
    let (bucket, a, b) = two_processes().await;
    for _ in 0..2 {
        a.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
    }
    assert_eq!(a.manifest.snapshot().next_slot().index, VOLUME_COMMITS - 1);
    a.pause();
    let closing = a.send(1);
    b.advance_to(1).await;
    // The earliest that a volume could be retired: the next one is still empty.
    b.client.store.upload(&keys::retired(0), &[]).await.unwrap();
    b.client.store.delete(&[keys::commit(Slot { volume: 0, index: VOLUME_COMMITS - 1 })]).await.unwrap();
    a.resume().await;
    let next = a.send(2);
    assert_eq!((offset(closing).await, offset(next).await), (Ok(0), Ok(1)));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_follower_trusts_neither_an_empty_slot_nor_a_commit_in_a_retired_volume() {
    for has_zombie in [false, true] {
        let (bucket, a, b) = two_processes().await;
        let follower = start(&bucket, 3).await;
        follower.client.inject(|_, _| Some(Fault::Refuse));
        a.pause();
        let _zombie = has_zombie.then(|| a.send(1));
        b.advance_to(3).await;
        assert_eq!(offset(b.send(2)).await, Ok(0));
        b.collect().await;
        a.client.inject(|_, _| Some(Fault::Refuse));
        sleep(PAUSE * 2).await;
        let mut seen = follower.manifest.subscribe();
        follower.client.heal();
        seen.changed().await.unwrap();
        assert_eq!(seen.borrow().next_slot().volume, 3, "it showed a state that never was");
        assert_eq!(follower.manifest.sync().await.unwrap(), b.manifest.snapshot());
    }
}

#[tokio::test(start_paused = true)]
async fn a_process_that_the_floor_overtakes_uploads_again_and_its_clients_never_know() {
    let (bucket, a, b) = two_processes().await;
    a.client.inject_once(Put, keys::COMMITS, Fault::Delay(PAUSE));
    let sent = [a.send_large(1), a.send(2)];
    sleep(Duration::from_millis(100)).await;
    b.raise_floor().await;
    b.collect().await;
    assert_eq!(b.client.store.list(keys::SEGMENTS, "").await.unwrap(), [""; 0]);
    for (pending, expected) in sent.into_iter().zip(0..) {
        assert_eq!(offset(pending).await, Ok(expected));
    }
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_new_session_does_not_overtake_the_old_one() {
    let (bucket, a, b) = two_processes().await;
    a.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE));
    let old = a.send_large(1);
    b.manifest.submit(Request::AdvanceEpoch).await.unwrap();
    assert_eq!(a.manifest.sync().await.unwrap().epoch(), 1);
    let new = a.send(2);
    let (old, new) = (old.await.unwrap(), new.await.unwrap());
    assert_eq!((old.epoch, new.epoch), (0, 1));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn after_missing_retired_commits_only_what_cannot_repeat_is_sent_again() {
    for raises_floor in [false, true] {
        let (bucket, a, b) = two_processes().await;
        // The commit lands, and the process hears nothing more for a long time.
        let mut first = Some(Fault::LoseReply);
        a.client.inject(move |kind, _| first.take_if(|_| kind == Put).or(Some(Fault::Refuse)));
        let (idempotent, plain) = (a.send_as(1, 2, Some(0), Vec::new()), a.send(2));
        sleep(Duration::from_millis(100)).await;
        let never_left = a.send(3);
        if raises_floor {
            b.raise_floor().await;
        }
        b.advance_to(3 + REMEMBERED_COMMITS as u64 / VOLUME_COMMITS).await;
        b.collect().await;
        a.client.inject(|_, key| key.starts_with(&keys::volume(0)).then_some(Fault::Refuse));
        a.manifest.sync().await.unwrap();
        a.client.heal();
        assert_eq!(offset(idempotent).await, Ok(0));
        assert_eq!(offset(plain).await, Err(Refusal::OutcomeUnknown));
        assert_eq!(offset(never_left).await, Ok(2));
        assert_eq!(replay(&bucket).await, [1, 2, 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_was_retired_only_lately_has_a_known_outcome_whether_it_landed_or_not() {
    for fault in [Fault::LoseReply, Fault::Refuse] {
        let (bucket, a, b) = two_processes().await;
        let mut first = Some(fault);
        a.client.inject(move |kind, _| first.take_if(|_| kind == Put).or(Some(Fault::Refuse)));
        let plain = a.send(1);
        sleep(Duration::from_millis(100)).await;
        b.raise_floor().await;
        b.advance_to(3).await;
        b.collect().await;
        a.client.inject(|_, key| key.starts_with(&keys::volume(0)).then_some(Fault::Refuse));
        a.manifest.sync().await.unwrap();
        a.client.heal();
        assert_eq!(offset(plain).await, Ok(0), "{fault:?}");
        assert_eq!(replay(&bucket).await, [1]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_fails_for_good_fails_all_behind_it_and_the_process_carries_on() {
    let (bucket, a, _) = two_processes().await;
    a.client.inject(|_, key| key.starts_with(keys::SEGMENTS).then_some(Fault::Refuse));
    let line = OrderingGroup::default();
    let (before, failing, behind) = (a.send(1), a.send_large(2), a.send_as(3, 2, None, vec![line.clone()]));
    assert_eq!(offset(before).await, Ok(0));
    for pending in [failing, behind] {
        assert!(matches!(pending.await, Err(SubmitError::NotStored(cause)) if cause.contains("PUT segments/")));
    }
    a.client.heal();
    assert!(matches!(a.send_as(4, 2, None, vec![line]).await, Err(SubmitError::NotStored(_))));
    assert_eq!(offset(a.send_large(5)).await, Ok(1));
    assert_eq!(replay(&bucket).await, [1, 5]);
}

#[tokio::test(start_paused = true)]
async fn uploads_overlap_and_still_land_in_order() {
    let (bucket, a, _) = two_processes().await;
    a.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE));
    let sent = [a.send_large(1), a.send_large(2), a.send(3)];
    sleep(PAUSE / 2).await;
    assert_eq!(a.client.store.list(keys::SEGMENTS, "").await.unwrap().len(), 1);
    futures_util::future::join_all(sent).await;
    assert_eq!(replay(&bucket).await, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_hangs_counts_as_a_wait() {
    let process = start(&Bucket::default(), 1).await;
    process.pause();
    let pending = process.send_large(1);
    process.resume().await;
    assert_eq!(process.manifest.waited(), Some(PAUSE / 2));
    assert_eq!((offset(pending).await, process.manifest.waited()), (Ok(0), None));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_at_any_moment_cancels_nothing() {
    let (bucket, a, _) = two_processes().await;
    for mark in 0..40 {
        let _ = tokio::time::timeout(Duration::from_millis(mark.into()), a.send(mark)).await;
        let _ = tokio::time::timeout(Duration::from_millis(mark.into()), a.manifest.sync()).await;
    }
    assert_eq!(offset(a.send(40)).await, Ok(40));
    assert_eq!(replay(&bucket).await, Vec::from_iter(0..=40));
}

#[tokio::test(start_paused = true)]
async fn an_idle_process_writes_nothing_reads_little_and_still_notices_others() {
    let (_, a, b) = two_processes().await;
    let before = [a.requests(Put), a.requests(Get) + a.requests(Head)];
    sleep(Duration::from_secs(100)).await;
    assert_eq!(a.requests(Put), before[0]);
    assert!(a.requests(Get) + a.requests(Head) - before[1] <= 200);

    a.client.inject(|_, _| Some(Fault::Refuse));
    offset(b.send(1)).await.unwrap();
    sleep(Duration::from_secs(100)).await;
    a.client.heal();
    sleep(Duration::from_secs(2)).await;
    assert_eq!(a.manifest.snapshot(), b.manifest.snapshot());
}

#[tokio::test(start_paused = true)]
async fn syncs_share_a_read_but_never_one_that_began_before_them() {
    let (_, a, b) = two_processes().await;
    let before = a.requests(Get);
    futures_util::future::try_join_all((0..100).map(|_| a.manifest.sync())).await.unwrap();
    assert_eq!(a.requests(Get) - before, 1);

    a.client.inject_once(Head, keys::RETIRED, Fault::Delay(PAUSE));
    let late = async {
        sleep(Duration::from_millis(100)).await;
        offset(b.send(1)).await.unwrap();
        a.manifest.arrival()
    };
    let arrival = tokio::join!(a.manifest.sync(), late).1;
    assert_eq!(a.manifest.sync_since(arrival).await.unwrap(), b.manifest.snapshot());
    let before = a.requests(Get);
    a.manifest.sync_since(arrival).await.unwrap();
    assert_eq!(a.requests(Get), before);

    a.client.inject_once(Head, keys::RETIRED, Fault::Delay(PAUSE));
    let late = async {
        sleep(Duration::from_millis(100)).await;
        offset(b.send(2)).await.unwrap();
        a.manifest.sync().await.unwrap()
    };
    assert_eq!(tokio::join!(a.manifest.sync(), late).1, b.manifest.snapshot());
}

#[tokio::test(start_paused = true)]
async fn start_up_reads_the_newest_checkpoint_and_a_missing_one_is_made_up() {
    let (bucket, a, _) = two_processes().await;
    a.advance_to(6).await;
    offset(a.send(1)).await.unwrap();
    let fresh = bucket.client(3);
    assert_eq!(open(&fresh, Access::Read).await.unwrap().snapshot(), a.manifest.snapshot());
    assert_eq!([Get, Put].map(|kind| fresh.store.meter().usage(kind).requests), [3, 0]);

    a.client.store.delete(&[keys::checkpoint(4), keys::checkpoint(5)]).await.unwrap();
    start(&bucket, 4).await.manifest.close().await;
    assert!(a.client.store.exists(&keys::checkpoint(5)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_hole_below_a_listed_commit_is_never_taken_for_the_head() {
    for index in 0..VOLUME_COMMITS {
        let (bucket, a, _) = two_processes().await;
        a.advance_to(1).await;
        offset(a.send(1)).await.unwrap();
        let hole = keys::commit(Slot { volume: 0, index });
        a.client.store.delete(&[hole.clone(), keys::checkpoint(0)]).await.unwrap();
        assert!(refusal_to_open(&bucket).await.starts_with(&format!("{hole} is missing")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_process_does_not_commit_into_a_hole_or_an_emptied_store() {
    for index in [1, 2] {
        let (_, a, b) = two_processes().await;
        a.client.inject(|_, _| Some(Fault::Refuse));
        for mark in [1, 2] {
            offset(b.send(mark)).await.unwrap();
        }
        let lost = keys::commit(Slot { volume: 0, index });
        let doomed = if index == 1 { b.client.store.list("", "").await.unwrap() } else { vec![lost.clone()] };
        b.client.store.delete(&doomed).await.unwrap();
        sleep(PAUSE).await;
        a.client.heal();
        assert!(a.send(3).await.unwrap_err().to_string().contains(&format!("{lost} is missing")));
        assert!(!b.client.store.exists(&keys::commit(Slot { volume: 0, index: 2 })).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn any_damage_to_a_commit_is_named_and_any_to_a_checkpoint_is_passed_over() {
    let (bucket, a, _) = two_processes().await;
    a.advance_to(1).await;
    a.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
    let store = &a.client.store;
    for key in [keys::checkpoint(0), keys::commit(Slot { volume: 1, index: 0 })] {
        let whole = store.get(&key).await.unwrap().unwrap();
        let flipped = (0..whole.len())
            .map(|at| whole.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect());
        let cut = (0..whole.len()).map(|len| whole.slice(..len));
        for damaged in flipped.chain(cut).chain([Bytes::from(vec![0; whole.len()])]) {
            store.upload(&key, &[damaged]).await.unwrap();
            if key == keys::checkpoint(0) {
                let opened = Manifest::open(bucket.client(9).store, ManifestOptions::new(Access::Read)).await;
                assert_eq!(opened.unwrap().snapshot(), a.manifest.snapshot());
            } else {
                assert!(refusal_to_open(&bucket).await.starts_with(&format!("{key} is corrupt")));
            }
        }
        store.upload(&key, &[whole]).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_level_or_kind_stops_a_process_and_says_upgrade() {
    use siltlog_metadata::access::{Acl, Acls};
    use siltlog_metadata::fact::Fact;
    let (bucket, a, b) = two_processes().await;
    let (slot, parent) = (a.manifest.snapshot().next_slot(), a.manifest.snapshot().last_commit());
    let commit = Commit { slot, parent, facts: vec![StoredFact { fact: None }], ..Commit::default() };
    let object = envelope::seal(envelope::COMMIT_MAGIC, 1, &commit);
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(a.send(1).await.unwrap_err().to_string().contains("upgrade"));
    assert!(matches!(a.manifest.failed().await, ManifestError::Upgrade { .. }));

    let object = envelope::seal(envelope::COMMIT_MAGIC, 100, &commit);
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(refusal_to_open(&bucket).await.contains("format level 100); upgrade"));

    let acl = Acl { user: "u".into(), name: "n".into(), host: "*".into(), kind: 100, ..Acl::default() };
    let facts = vec![StoredFact { fact: Some(Fact::AclsAdded(Acls { acls: vec![acl] })) }];
    let object = envelope::seal(envelope::COMMIT_MAGIC, 1, &Commit { facts, ..commit });
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(refusal_to_open(&bucket).await.contains("does not know); upgrade"));
}

#[tokio::test(start_paused = true)]
async fn racing_creators_agree_on_one_cluster_and_a_reader_creates_none() {
    let bucket = Bucket::default();
    assert!(refusal_to_open(&bucket).await.contains("no Siltlog store"));
    let (a, b) = tokio::join!(start(&bucket, 1), start(&bucket, 2));
    assert_eq!(a.manifest.cluster(), b.manifest.cluster());
}

/// Three writers under random faults and pauses, beside a collector with no grace at all.
async fn random_run(seed: u64) {
    let bucket = Bucket::default();
    let collector = start(&bucket, seed << 8).await;
    let mut runs = Vec::new();
    for writer in 1..=3 {
        let process = start(&bucket, seed << 8 | u64::from(writer)).await;
        let [mut luck, mut rng] = [0, 4].map(|stream| StdRng::seed_from_u64(seed << 8 | u64::from(writer + stream)));
        process.client.inject(move |kind, _| {
            let delay = Duration::from_millis(luck.random_range(0..3000));
            let faults =
                [Fault::Refuse, Fault::LoseReply, Fault::Delay(delay), Fault::LandLate(delay), Fault::Conflict];
            faults[..if kind == Put { 5 } else { 3 }].choose(&mut luck).copied().filter(|_| luck.random_bool(0.25))
        });
        runs.push(async move {
            let mut sent = Vec::new();
            for mark in writer * 100..writer * 100 + 15 {
                sent.push((mark, if rng.random_bool(0.1) { process.send_large(mark) } else { process.send(mark) }));
                sleep(Duration::from_millis(rng.random_range(0..600))).await;
            }
            let mut outcomes = Vec::new();
            for (mark, pending) in sent {
                outcomes.push((mark, offset(pending).await));
            }
            outcomes
        });
    }
    let collecting = async {
        for _ in 0..12 {
            sleep(Duration::from_millis(700)).await;
            collector.raise_floor().await;
            collector.collect().await;
        }
    };
    let (outcomes, ()) = tokio::join!(futures_util::future::join_all(runs), collecting);

    let log = replay(&bucket).await;
    for (mark, outcome) in outcomes.concat() {
        match outcome {
            Ok(offset) => assert_eq!(log[offset as usize], mark, "seed {seed}"),
            Err(refusal) => assert_eq!(refusal, Refusal::OutcomeUnknown, "seed {seed}"),
        }
    }
    for writer in 1..=3 {
        assert!(log.iter().filter(|mark| *mark / 100 == writer).is_sorted_by(|a, b| a < b), "seed {seed}: {log:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn under_random_faults_every_acknowledged_record_is_at_its_offset_once_and_in_order() {
    for seed in 0..100 {
        tokio::time::timeout(Duration::from_secs(3600), random_run(seed))
            .await
            .unwrap_or_else(|_| panic!("seed {seed} is stuck"));
    }
}
