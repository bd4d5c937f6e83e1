//! A chain in memory for the tests of every feature, and the tests of sessions, topics, the log and the cluster.

mod access;
mod claims;
mod erasures;
mod format;
mod groups;
mod growth;
mod idempotency_keys;
mod levels;
mod schemas;
mod tables;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use rand::prelude::*;

use super::settings::SETTINGS;
use super::*;

const DAY_MS: i64 = 86_400_000;

/// A chain in memory, with one submitter.
#[derive(Default)]
struct Log {
    state: State,
    now_ms: i64,
    volume_commits: u64,
    numbers: u64,
}

fn topic(id: u128) -> TopicId {
    id.into()
}

fn submission(session: u128, epoch: u64, number: u64, request: Request) -> Submission {
    let session = Session { id: session.into(), epoch: Epoch(epoch) };
    Submission { session, number, request: Arc::new(request), inline_at: None, in_doubt: false }
}

fn create(id: u128, name: &str, partitions: u32) -> Request {
    Request::CreateTopic(CreateTopic { topic: topic(id), name: name.into(), partitions, config: BTreeMap::new() })
}

fn batch(record_count: u32, sequence: Option<(i64, i16, i32)>) -> BatchInfo {
    let producer_sequence = |(producer_id, producer_epoch, first_sequence)| ProducerSequence {
        producer_id,
        producer_epoch: ProducerEpoch::from_wire(producer_epoch),
        first_sequence,
        must_start_at_zero: false,
        transaction: None,
    };
    let (size_bytes, sequence) = (100, sequence.map(producer_sequence));
    BatchInfo {
        topic: topic(1),
        partition: 0,
        size_bytes,
        record_count,
        min_timestamp_ms: 1,
        max_timestamp_ms: 2,
        ..BatchInfo::with_sequence(sequence)
    }
}

fn append(segment: u128, batches: Vec<BatchInfo>) -> Request {
    let blocks = batches.chunks(4).map(|batches| BlockInfo { crc32c: 0, batches: batches.to_vec() }).collect();
    Request::AppendSegment(SegmentInfo { id: segment.into(), blocks, keyed_appends: Vec::new() })
}

impl Log {
    fn with_topic() -> Self {
        let mut log = Self { volume_commits: 1000, ..Self::default() };
        assert_eq!(log.run(create(1, "t", 1)).refusal(), None);
        log
    }

    fn draft(&self, submissions: &[Submission]) -> Commit {
        let CommitPlan { facts, closes_volume } =
            decide(&self.state, submissions, CommitContext::new(self.now_ms, self.volume_commits));
        let id = CommitId::from(u128::from(self.state.last_commit()) + 1);
        Commit {
            committer: None,
            id,
            parent: self.state.last_commit(),
            slot: self.state.next_slot(),
            time_ms: self.now_ms,
            closes_volume,
            facts,
        }
    }

    /// Commits the submissions. The commit is encoded and decoded first, so that what is applied is what a follower
    /// would read.
    fn commit(&mut self, submissions: &[Submission]) -> Vec<SubmissionOutcome> {
        let commit = Commit::decode(&self.draft(submissions).encode_to_vec()[..]).unwrap();
        self.state.apply(&commit, 0).unwrap();
        commit
            .known_facts()
            .filter_map(|fact| if let Fact::Decided(decided) = fact { Some(decided.clone()) } else { None })
            .collect()
    }

    /// Commits one request, in a session of its own.
    fn run(&mut self, request: Request) -> SubmissionOutcome {
        self.numbers += 1;
        self.commit(&[submission(u128::from(self.numbers) << 64, self.state.epoch().0, 0, request)]).remove(0)
    }

    /// Appends one batch, and returns its base offset.
    fn send(&mut self, batch: BatchInfo) -> Result<i64, Refusal> {
        let outcome = self.run(append(0, vec![batch])).batches[0];
        outcome.refusal().map_or(Ok(outcome.base_offset), Err)
    }

    fn end_offset(&self) -> i64 {
        self.state.topic(topic(1)).unwrap().partition(0).unwrap().end_offset().0
    }
}

#[test]
fn a_submission_lands_once_and_only_in_order() {
    let mut log = Log::with_topic();
    let numbered = |number| submission(9, 0, number, append(0, vec![batch(1, None)]));
    assert_eq!(log.commit(&[numbered(1)]), []);
    assert_eq!(log.commit(&[numbered(0), numbered(0), numbered(2), numbered(1)]).len(), 2);
    assert_eq!(log.commit(&[numbered(0), numbered(1)]), []);
    assert_eq!(log.end_offset(), 2);
}

#[test]
fn a_refusal_is_a_fact_so_a_second_copy_cannot_succeed_later() {
    let mut log = Log::with_topic();
    let rival = [submission(9, 0, 0, create(2, "t", 1))];
    assert_eq!(log.commit(&rival)[0].refusal(), Some(Refusal::TopicExists));
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }));
    assert_eq!(log.commit(&rival), []);
    assert!(log.state.topic_named("t").is_none());
}

#[test]
fn sessions_below_the_floor_are_forgotten_and_refused() {
    let mut log = Log::with_topic();
    let old = [submission(9, 0, 0, append(0, vec![batch(1, None)]))];
    log.commit(&old);
    assert_eq!(log.run(Request::raise_floor(Epoch(1))).refusal(), Some(Refusal::Changed));
    log.run(Request::AdvanceEpoch(()));
    log.run(Request::raise_floor(Epoch(1)));
    assert_eq!(log.state.session_count(), 1);
    assert_eq!(log.commit(&old), []);
    assert_eq!(log.end_offset(), 1);
}

#[test]
fn a_repeat_of_any_of_the_last_five_batches_gets_its_first_offset() {
    let mut log = Log::with_topic();
    let nth = |n: i32| batch(2, Some((7, 0, n * 2)));
    for n in 0..6 {
        assert_eq!(log.send(nth(n)), Ok(i64::from(n) * 2));
    }
    for n in 1..6 {
        assert_eq!(log.send(nth(n)), Ok(i64::from(n) * 2));
    }
    assert_eq!(log.send(nth(0)), Err(Refusal::AlreadyStored));
    assert_eq!(log.send(nth(7)), Err(Refusal::OutOfOrderSequence));
    assert_eq!(log.end_offset(), 12, "repeats and refusals spend no offsets");
}

#[test]
fn an_unknown_producer_starts_anywhere_and_a_higher_epoch_at_zero() {
    let mut log = Log::with_topic();
    assert_eq!(log.send(batch(2, Some((7, 3, i32::MAX - 1)))), Ok(0));
    assert_eq!(log.send(batch(1, Some((7, 3, 0)))), Ok(2), "sequences wrap");
    assert_eq!(log.send(batch(1, Some((7, 4, 1)))), Err(Refusal::OutOfOrderSequence));
    assert_eq!(log.send(batch(1, Some((7, 4, 0)))), Ok(3));
    assert_eq!(log.send(batch(1, Some((7, 3, 1)))), Err(Refusal::StaleProducerEpoch));
}

#[test]
fn producers_expire_by_our_clock_and_not_by_one_wild_reading_of_it() {
    let mut log = Log { volume_commits: 3, ..Log::with_topic() };
    let is_known = |log: &Log| log.state.topic(topic(1)).unwrap().partition(0).unwrap().producers.contains_key(&7);
    let close_volume = |log: &mut Log, now_ms| {
        let volume = log.state.next_slot().volume;
        log.now_ms = now_ms;
        while log.state.next_slot().volume == volume {
            log.send(batch(1, None)).unwrap();
        }
    };
    log.now_ms = 1000 * DAY_MS;
    log.send(batch(1, Some((7, 0, 0)))).unwrap();
    close_volume(&mut log, 2000 * DAY_MS);
    assert!(is_known(&log), "it wrote in this very volume");
    close_volume(&mut log, 1001 * DAY_MS);
    assert!(is_known(&log), "its records date from 1970, but it wrote a day ago");
    close_volume(&mut log, 1001 * DAY_MS + 1);
    assert!(!is_known(&log));
    assert!(log.send(batch(1, Some((7, 0, 40)))).is_ok());
}

#[test]
fn a_deleted_topic_keeps_its_records_until_purged_and_takes_no_more() {
    let mut log = Log::with_topic();
    log.send(batch(5, None)).unwrap();
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }));
    log.run(create(2, "t", 1));
    assert_eq!(log.send(batch(1, None)), Err(Refusal::NoSuchTopic), "records name topics by id");
    let restore = |name: &str| Request::RestoreTopic(RestoreTopic { topic: topic(1), name: name.into() });
    assert_eq!(log.run(restore("t")).refusal(), Some(Refusal::TopicExists));
    assert_eq!(log.run(restore("old")).refusal(), None);
    assert_eq!((log.end_offset(), log.state.extent_count()), (5, 1));
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true }));
    assert_eq!(log.run(restore("old")).refusal(), Some(Refusal::NoSuchTopic));
    assert_eq!(log.state.extent_count(), 0);
}

#[test]
fn a_commit_is_applied_only_after_its_parent_and_never_with_a_gap() {
    let log = Log::with_topic();
    let commit = log.draft(&[submission(9, 0, 0, append(0, vec![batch(1, None)]))]);
    let orphan = Commit { parent: 99.into(), ..commit.clone() };
    let mut gapped = commit.clone();
    let Some(Fact::Appended(appended)) = &mut gapped.facts[0].fact else { panic!("not an append") };
    appended.blocks[0].extents[0].span.base_offset = 1;
    assert!(log.state.clone().apply(&orphan, 0).unwrap_err().0.contains("parent"));
    assert!(log.state.clone().apply(&gapped, 0).unwrap_err().0.contains("gap"));
    assert_eq!(log.state.clone().apply(&commit, 0), Ok(()));
}

#[test]
fn settings_are_sorted_and_their_defaults_valid() {
    assert!(SETTINGS.is_sorted_by_key(|setting| setting.name));
    for setting in SETTINGS {
        assert_eq!(setting.normalise(setting.default).as_deref(), Ok(setting.default));
    }
}

/// A partition as a plain list of batches, each with its segment, its position in that segment and its base offset.
#[derive(Default)]
struct ModelPartition {
    start: i64,
    end: i64,
    batches: Vec<(SegmentId, u64, i64, BatchInfo)>,
}

impl ModelPartition {
    fn append(&mut self, segment: SegmentId, position: u64, batch: &BatchInfo) -> Result<i64, Refusal> {
        if let Some(sent) = batch.sequence() {
            let claims = self
                .batches
                .iter()
                .rev()
                .filter_map(|(_, _, base, old)| Some((old.sequence()?, old.record_count, *base)));
            let own: Vec<_> = claims.filter(|(old, ..)| old.producer_id == sent.producer_id).collect();
            let is_same = |old: &ProducerSequence, count| {
                (old.producer_epoch, old.first_sequence, count)
                    == (sent.producer_epoch, sent.first_sequence, batch.record_count)
            };
            match own.first() {
                None => {}
                Some((last, ..)) if sent.producer_epoch < last.producer_epoch => {
                    return Err(Refusal::StaleProducerEpoch);
                }
                Some((last, ..)) if sent.producer_epoch > last.producer_epoch && sent.first_sequence == 0 => {}
                Some((last, count, _))
                    if sent.producer_epoch == last.producer_epoch
                        && sent.first_sequence == last.first_sequence + *count as i32 => {}
                Some(_) => {
                    let is_stored = |sequence| {
                        let mut ours = own.iter().filter(|(old, ..)| old.producer_epoch == sent.producer_epoch);
                        ours.any(|(old, count, _)| {
                            (old.first_sequence..old.first_sequence + *count as i32).contains(&sequence)
                        })
                    };
                    let is_old = (sent.first_sequence..sent.first_sequence + batch.record_count as i32).all(is_stored);
                    let repeated = own.iter().take(5).find(|(old, count, _)| is_same(old, *count));
                    let refusal = if is_old { Refusal::AlreadyStored } else { Refusal::OutOfOrderSequence };
                    return repeated.map(|seen| seen.2).ok_or(refusal);
                }
            }
        }
        self.batches.push((segment, position, self.end, *batch));
        self.end += i64::from(batch.record_count);
        Ok(self.end - i64::from(batch.record_count))
    }

    fn assert_matches(&self, real: &Partition) {
        assert_eq!((real.start_offset(), real.end_offset()), (Offset(self.start), Offset(self.end)));
        let mut covered_to = None;
        for extent in real.extents_from(Offset::ZERO) {
            assert!(
                extent.offsets.end > Offset(self.start) && covered_to.is_none_or(|end| end == extent.offsets.start)
            );
            covered_to = Some(extent.offsets.end);
            let held: Vec<_> =
                self.batches.iter().filter(|(_, _, base, _)| extent.offsets.contains(&Offset(*base))).collect();
            let mut position = extent.block.position + u64::from(extent.bytes.start);
            for (segment, at, _, batch) in &held {
                assert_eq!((*segment, *at), (extent.block.segment, position));
                position += u64::from(batch.size_bytes);
            }
            assert_eq!(position, extent.block.position + u64::from(extent.bytes.end));
            assert_eq!(held.iter().map(|held| held.3.min_timestamp_ms).min(), Some(extent.min_timestamp_ms));
            assert_eq!(held.iter().map(|held| held.3.max_timestamp_ms).max(), Some(extent.max_timestamp_ms));
        }
        assert_eq!(covered_to.map_or(self.start, |end| end.0), self.end);
        assert!(real.extents_from(Offset::ZERO).next().is_none_or(|first| first.offsets.start <= Offset(self.start)));
    }
}

/// Maps each topic's id to its name, whether it is deleted, and its partitions.
#[derive(Default)]
struct Model(BTreeMap<TopicId, (String, bool, Vec<ModelPartition>)>);

impl Model {
    fn live(&mut self, topic: TopicId) -> Option<&mut Vec<ModelPartition>> {
        self.0.get_mut(&topic).filter(|topic| !topic.1).map(|topic| &mut topic.2)
    }

    /// Whether the request is accepted, and what becomes of each batch.
    fn run(&mut self, request: &Request) -> Option<Vec<Result<i64, Refusal>>> {
        let is_free = |name: &str| !self.0.values().any(|topic| topic.0 == name && !topic.1);
        match request {
            Request::AppendSegment(segment) => {
                let mut position = 0;
                let outcomes = segment.blocks.iter().flat_map(|block| &block.batches).map(|batch| {
                    position += u64::from(batch.size_bytes);
                    let partitions = self.live(batch.topic).ok_or(Refusal::NoSuchTopic)?;
                    let partition = partitions.get_mut(batch.partition as usize).ok_or(Refusal::NoSuchPartition)?;
                    partition.append(segment.id, position - u64::from(batch.size_bytes), batch)
                });
                return Some(outcomes.collect());
            }
            Request::CreateTopic(CreateTopic { topic, name, .. }) if is_free(name) && !self.0.contains_key(topic) => {
                self.0.insert(*topic, (name.clone(), false, vec![ModelPartition::default()]));
            }
            Request::AlterTopic(AlterTopic { topic, partitions: Some(count), .. }) => {
                self.live(*topic)
                    .filter(|had| had.len() < *count as usize)?
                    .resize_with(*count as usize, Default::default);
            }
            Request::Trim(Trim { topic, cuts }) => {
                let partition = self
                    .live(*topic)?
                    .get_mut(cuts[0].partition as usize)
                    .filter(|partition| cuts[0].before <= partition.end)?;
                partition.start = partition.start.max(cuts[0].before);
            }
            Request::DeleteTopic(DeleteTopic { topic, purge: true }) => drop(self.0.remove(topic)?),
            Request::DeleteTopic(DeleteTopic { topic, purge: false }) => {
                self.0.get_mut(topic).filter(|topic| !topic.1)?.1 = true
            }
            Request::RestoreTopic(RestoreTopic { topic, name }) if is_free(name) => {
                let topic = self.0.get_mut(topic).filter(|topic| topic.1)?;
                (topic.0, topic.1) = (name.clone(), false);
            }
            _ => return None,
        }
        Some(Vec::new())
    }
}

fn random_request(rng: &mut StdRng) -> Request {
    let (id, name) = (rng.random_range(1..4), ["a", "b", "c"].choose(rng).unwrap().to_string());
    match rng.random_range(0..30) {
        0..=3 => create(id, &name, 1),
        4 | 5 => Request::AlterTopic(AlterTopic::new(topic(id), Some(rng.random_range(1..4)), None)),
        6 | 7 => Request::Trim(Trim {
            topic: topic(id),
            cuts: vec![(rng.random_range(0..2), Offset(rng.random_range(0..60))).into()],
        }),
        8 => Request::DeleteTopic(DeleteTopic { topic: topic(id), purge: rng.random_bool(0.3) }),
        9 | 10 => Request::RestoreTopic(RestoreTopic { topic: topic(id), name }),
        _ => {
            let mut batches = Vec::new();
            for _ in 0..rng.random_range(1..10) {
                let sequence = (rng.random_range(0..4), i16::from(rng.random_bool(0.03)), rng.random_range(0..9));
                batches.push(BatchInfo {
                    topic: topic(rng.random_range(1..4)),
                    partition: rng.random_range(0..2),
                    size_bytes: rng.random_range(61..500),
                    min_timestamp_ms: rng.random_range(-1..50),
                    max_timestamp_ms: rng.random_range(50..99),
                    ..batch(rng.random_range(1..3), rng.random_bool(0.7).then_some(sequence))
                });
            }
            batches.sort_by_key(|batch| (batch.topic, batch.partition));
            append(rng.random(), batches)
        }
    }
}

#[test]
fn random_histories_match_a_plain_model_and_survive_a_checkpoint() {
    for seed in 0..150 {
        println!("seed {seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        let (mut log, mut model) = (Log { volume_commits: 7, ..Log::default() }, Model::default());
        let mut sent: Vec<Submission> = Vec::new();
        for _ in 0..40 {
            let mut submissions = Vec::new();
            let mut expected = Vec::new();
            for _ in 0..rng.random_range(1..5) {
                let fresh = Submission {
                    inline_at: rng.random_bool(0.5).then_some(5),
                    ..submission(1, 0, sent.len() as u64, random_request(&mut rng))
                };
                expected.push(model.run(&fresh.request));
                sent.push(fresh.clone());
                submissions.extend([fresh, sent.choose(&mut rng).unwrap().clone()]);
            }
            assert_eq!(log.draft(&submissions), log.draft(&submissions), "decide is pure");
            let outcome = |batch: &BatchOutcome| batch.refusal().map_or(Ok(batch.base_offset), Err);
            let decided = log.commit(&submissions);
            let outcomes: Vec<_> = decided
                .iter()
                .map(|decided| decided.refusal().is_none().then(|| decided.batches.iter().map(outcome).collect()))
                .collect();
            assert_eq!(outcomes, expected);

            let mut stored = Vec::new();
            log.state.encode_checkpoint(&mut stored);
            assert_eq!(Checkpoint::decode(&stored[..]).unwrap().encode_to_vec(), stored);
            assert_eq!(State::decode_checkpoint(&stored).unwrap(), log.state);
        }
        assert_eq!(log.state.all_topics().count(), model.0.len());
        for (id, (name, is_deleted, partitions)) in &model.0 {
            let real = log.state.any_topic(*id).unwrap();
            assert_eq!(
                (&*real.name, real.deleted_at_ms.is_some(), real.partitions.len()),
                (&**name, *is_deleted, partitions.len())
            );
            partitions.iter().zip(real.partitions()).for_each(|(model, (_, real))| model.assert_matches(real));
        }
    }
}

#[test]
fn a_swap_is_taken_only_if_it_names_the_present_extents_and_covers_their_records() {
    let mut log = Log::with_topic();
    for segment in 1..=3 {
        log.run(append(segment, vec![batch(10, None)]));
    }
    let held = log.state.topic(topic(1)).unwrap().clone();
    let old: Vec<Extent> = held.partition(0).unwrap().extents().take(2).collect();
    let block = Arc::new(Block { location: BlockLocation::Sealed(Arc::default()), ..Block::clone(&old[0].block) });
    let whole = Extent::parent_of(&old, 0, block, 0..100);
    let swap = |old: &[Extent], new: Vec<Extent>, gaps_until: Option<i64>| {
        let removal = gaps_until.map(|gaps_until| Removal::new(&held.config, Offset(gaps_until), None, None));
        let replacements = vec![Replacement { topic: topic(1), partition: 0, old: old.into(), new, removal }];
        Request::Swap(Swap::new(Epoch::ZERO, replacements))
    };
    let short = Extent { offsets: Offset(0)..Offset(19), ..whole.clone() };
    let invalid = [
        swap(&old, vec![short.clone()], None),
        swap(&old, vec![short], Some(19)),
        swap(&old, vec![Extent { offsets: Offset(0)..Offset(21), ..whole.clone() }], Some(30)),
        swap(&old, vec![Extent { totals: Totals { records: 19, ..whole.totals }, ..whole.clone() }], None),
        swap(&old, vec![whole.clone(), whole.clone()], Some(20)),
        swap(&old, Vec::new(), Some(31)),
        swap(&[old[0].clone(), Extent { bytes: 0..1, ..old[1].clone() }], vec![whole.clone()], None),
    ];
    for request in invalid {
        assert_eq!(log.run(request.clone()).refusal(), Some(Refusal::Changed), "{request:?}");
    }
    assert_eq!(log.run(swap(&old, vec![whole.clone()], None)).refusal(), None);
    assert_eq!((log.state.extent_count(), log.state.fresh_count()), (2, 1));
    assert_eq!(log.run(swap(&old, vec![whole], None)).refusal(), Some(Refusal::Changed));
    assert_eq!(State::try_from(Checkpoint::from(&log.state)), Ok(log.state));
}

fn node(id: u128) -> NodeInfo {
    NodeInfo { id: id.into(), peer_address: format!("node-{id}:1"), is_writer: true, ..NodeInfo::default() }
}

#[test]
fn every_kind_of_request_reaches_the_sequencer_as_it_left() {
    let mut log = Log::with_topic();
    log.send(batch(3, None)).unwrap();
    let extents: Vec<_> = log.state.topic(topic(1)).unwrap().partition(0).unwrap().extents().collect();
    let settings = |value: &str| BTreeMap::from([("retention.ms".to_owned(), value.to_owned())]);
    let config = Arc::new(TopicConfig::new(settings("5")));
    let cleaning = Some([Cleaning::default(), Cleaning { until_offset: 3, ..Cleaning::default() }]);
    let removal = Removal::new(&config, Offset(3), Some(0), cleaning);
    let replace =
        |removal| Replacement { topic: topic(1), partition: 0, old: extents.clone(), new: Vec::new(), removal };
    let requests = [
        Request::CreateCluster(9.into()),
        append(4, vec![batch(1, None), batch(2, Some((0, 0, 0))), batch(2, Some((-5, i16::MAX, 7)))]),
        Request::CreateTopic(CreateTopic { topic: topic(2), name: "u".into(), partitions: 3, config: settings("1") }),
        Request::AlterTopic(AlterTopic::new(topic(1), Some(4), None)),
        Request::AlterTopic(AlterTopic::new(topic(1), None, Some([BTreeMap::new(), settings("2")]))),
        Request::Trim(Trim { topic: topic(1), cuts: vec![(0, Offset(0)).into(), (7, Offset(9)).into()] }),
        Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true }),
        Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "v".into() }),
        Request::PurgeTopic(PurgeTopic { topic: topic(1), deleted_at_ms: 8 }),
        Request::Expire(Expire {
            expiries: vec![Expiry {
                topic: topic(1),
                config: config.overrides().clone(),
                cuts: vec![(0, Offset(2)).into()],
            }],
        }),
        Request::Swap(Swap::new(Epoch(2), vec![replace(None), replace(Some(removal))])),
        Request::AdvanceEpoch(()),
        Request::raise_floor(Epoch::ZERO),
        Request::Join(node(1)),
        Request::Leave(Leave { writer: 1.into(), successor: Some(2.into()) }),
        crate::groups::GroupOperation::Release(()).of("g"),
        crate::groups::GroupOperation::Delete(false).of(""),
    ];
    let forward = |(request, number)| {
        let records = if number == 6 { vec![7; 300].into() } else { bytes::Bytes::new() };
        ForwardedSubmission {
            submission: Submission { in_doubt: number % 2 == 0, ..submission(3, 2, number, request) },
            records,
        }
    };
    let mut forwarded: Vec<_> = requests.into_iter().zip(5..).map(forward).collect();
    let send = |forwarded: &[_]| {
        SubmissionBatch::decode(&SubmissionBatch::pack(forwarded).encode_to_vec()[..]).unwrap().unpack()
    };
    assert_eq!(send(&forwarded).unwrap(), forwarded);

    forwarded[1].records.truncate(299);
    assert_eq!(send(&forwarded), Err(Contradiction("its records are not its segment's")));
}

#[test]
fn the_role_passes_only_from_the_sequencer_and_only_to_a_listed_writer() {
    let mut log = Log::with_topic();
    let membership = |log: &Log| {
        let ids = Vec::from_iter(log.state.writers().map(|writer| u128::from(writer.id)));
        (ids, log.state.sequencer().map(|sequencer| u128::from(sequencer.id)))
    };
    let claim = |log: &mut Log, id, evicts| {
        let claim = Some(SequencerClaim { claimant: &node(id), evicts });
        let facts = decide(&log.state, &[], CommitContext { claim, ..CommitContext::new(0, 1000) }).facts;
        log.state.apply(&Commit { facts, ..log.draft(&[]) }, 0).unwrap();
    };
    let leave = |writer: u128, successor: u128| {
        Request::Leave(Leave { writer: writer.into(), successor: Some(successor.into()) })
    };
    (1..=4).for_each(|id| claim(&mut log, id, false));
    claim(&mut log, 5, true);
    assert_eq!(membership(&log), (vec![1, 2, 3, 5], Some(5)));
    assert_eq!(State::try_from(Checkpoint::from(&log.state)).unwrap(), log.state);
    log.run(leave(1, 2));
    assert_eq!(membership(&log), (vec![2, 3, 5], Some(5)));
    log.run(leave(5, 3));
    assert_eq!(membership(&log), (vec![2, 3], Some(3)));
    log.run(leave(3, 1));
    assert_eq!(membership(&log), (vec![2], None));
}

#[test]
fn submissions_that_share_a_commit_have_the_outcomes_that_they_would_have_one_by_one() {
    for seed in 0..200 {
        let (mut rng, mut numbers) = (StdRng::seed_from_u64(seed), [0; 3]);
        let mut next = |segment| {
            let request = match rng.random_range(0..12) {
                0 => Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }),
                1 | 2 => Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "t".into() }),
                3 => Request::Trim(Trim { topic: topic(1), cuts: vec![(0, Offset(rng.random_range(0..8))).into()] }),
                _ => {
                    let sequence = rng.random_bool(0.7).then(|| (rng.random_range(0..3), 0, rng.random_range(0..4)));
                    append(segment, vec![batch(1, sequence)])
                }
            };
            // Some submissions come twice, and some come too early.
            let session = rng.random_range(0..3);
            let number = (numbers[session] + [1u64, 1, 1, 1, 0, 2].choose(&mut rng).unwrap()).saturating_sub(1);
            numbers[session] += u64::from(number == numbers[session]);
            submission(session as u128, 0, number, request)
        };
        let submissions: Vec<_> = (0..30).map(&mut next).collect();
        let (mut together, mut apart) = (Log::with_topic(), Log::with_topic());
        let expected: Vec<_> = submissions.chunks(1).flat_map(|single| apart.commit(single)).collect();
        assert_eq!(together.commit(&submissions), expected, "seed {seed}");
    }
}
