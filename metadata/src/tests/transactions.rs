//! Transactions: fencing, late requests, staged offsets and expiry.

use super::*;
use crate::groups::*;
use crate::transactions::*;

const COMMIT: TxnAction = TxnAction::End(EndTxn { commits: true, bumps_epoch: true });
const ABORT: TxnAction = TxnAction::End(EndTxn { commits: false, bumps_epoch: true });

fn topic_partition() -> TopicIdPartition {
    TopicIdPartition { topic: topic(1), partition: 0 }
}

fn stage(offset: i64) -> TxnAction {
    let (member, offsets) = (
        MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() },
        vec![OffsetAndMetadata::new(topic_partition(), Offset(offset))],
    );
    TxnAction::CommitOffsets(TxnOffsetCommit { group: "g".into(), member, offsets, retention_ms: None, joins: true })
}

fn transactional_batch(producer: ProducerIdAndEpoch, first_sequence: i32, verification: TxnVerification) -> BatchInfo {
    let plain = batch(1, Some((producer.producer_id, producer.epoch().to_wire(), first_sequence)));
    let sequence = ProducerSequence { transaction: Some(verification), ..plain.sequence().unwrap() };
    let BatchInfo { joins, seen, .. } = BatchInfo::with_sequence(Some(sequence));
    BatchInfo { joins, seen, ..plain }
}

impl Log {
    fn request(&self, id: &str, producer: Option<ProducerIdAndEpoch>, action: TxnAction) -> TransactionRequest {
        let (seen, spare_producer_id) = (self.state.next_slot(), self.numbers as i64);
        TransactionRequest { id: id.into(), producer, seen, spare_producer_id, action: Some(action) }
    }

    /// Runs a request, and checks that the resulting state survives a checkpoint.
    fn ask(
        &mut self,
        id: &str,
        producer: ProducerIdAndEpoch,
        action: TxnAction,
    ) -> Result<ProducerIdAndEpoch, Refusal> {
        let decided = self.run(self.request(id, Some(producer), action).into());
        let stored = Checkpoint::decode(&Checkpoint::from(&self.state).encode_to_vec()[..]).unwrap();
        assert_eq!(State::try_from(stored).unwrap(), self.state);
        decided.producer.ok_or_else(|| decided.refusal().unwrap())
    }

    fn init(&mut self, id: &str) -> ProducerIdAndEpoch {
        self.run(self.request(id, None, TxnAction::Init(1000)).into()).producer.unwrap()
    }

    fn join(&mut self, producer: ProducerIdAndEpoch, first: i32) -> Result<i64, Refusal> {
        self.send(transactional_batch(producer, first, TxnVerification::Joins))
    }

    fn offset(&self) -> (Option<i64>, bool) {
        let position = self.state.group("g").and_then(|group| group.position(topic_partition()));
        (position.map(|position| position.committed.offset), self.state.is_unstable("g", topic_partition()))
    }
}

#[test]
fn when_its_epochs_run_out_a_producer_gets_a_new_id_and_a_retry_is_told_it() {
    let mut log = Log::with_topic();
    log.init("p");
    let mut last = ProducerIdAndEpoch { producer_id: 77, epoch: 32_766 };
    let status = TransactionStatus { producer: last, timeout_ms: 1000, ..Default::default() };
    let mut commit = log.draft(&[]);
    let changed = Fact::TransactionStatusChanged(TransactionStatusChanged { id: "p".into(), status });
    commit.facts.push(StoredFact { fact: Some(changed) });
    log.state.apply(&commit, 0).unwrap();

    assert_eq!(log.join(last, 0), Ok(0));
    let next = log.ask("p", last, COMMIT).unwrap();
    assert!(next.producer_id != 77 && next.epoch == 0);
    let marker = log.state.topic(topic(1)).unwrap().partition(0).unwrap().extents().last().unwrap().block.marker();
    assert_eq!(marker.map(|marker| (marker.producer_id, marker.producer_epoch)), Some((77, 32_767)));
    assert_eq!((log.ask("p", last, COMMIT), log.ask("p", last, ABORT)), (Ok(next), Err(Refusal::NotInTransaction)));
    assert_eq!((log.join(last, 1), log.join(next, 0)), (Err(Refusal::StaleProducerEpoch), Ok(2)));
    last.epoch -= 1;
    assert_eq!(log.ask("p", last, TxnAction::Init(1000)), Err(Refusal::ProducerFenced));
}

#[test]
fn a_request_that_another_has_overtaken_is_refused_and_so_is_a_timeout_for_an_earlier_transaction() {
    let mut log = Log::with_topic();
    let producer = log.init("p");
    let old_commit = TxnAction::End(EndTxn { commits: true, bumps_epoch: false });
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();
    let late = [log.request("p", Some(producer), old_commit.clone()), log.request("p", None, TxnAction::Init(5))];
    let (_, began_in) = log.state.transaction("p").unwrap().began.unwrap();
    log.ask("p", producer, old_commit).unwrap();
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();

    assert_eq!(late.map(|request| log.run(request.into()).refusal()), [Some(Refusal::Changed); 2]);
    assert_eq!(log.ask("p", producer, TxnAction::Abort(began_in)), Err(Refusal::NotInTransaction));
    assert_eq!(log.state.transaction("p").unwrap().status.state(), TransactionState::Ongoing);
}

#[test]
fn a_batch_of_the_older_protocol_lands_only_in_a_transaction_that_its_node_had_seen() {
    let mut log = Log::with_topic();
    let producer = log.init("p");
    let added = |seen| transactional_batch(producer, 0, TxnVerification::Added { seen });
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();
    let late = added(log.state.next_slot());
    log.ask("p", producer, TxnAction::End(EndTxn { commits: false, bumps_epoch: false })).unwrap();
    assert_eq!(log.send(late), Err(Refusal::NotInTransaction));
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();
    assert_eq!(log.send(late), Err(Refusal::Changed));
    assert_eq!(log.send(added(log.state.next_slot())), Ok(1));
}

#[test]
fn a_batch_does_not_pass_for_a_repeat_of_one_that_was_aborted() {
    let mut log = Log::with_topic();
    let producer = log.init("p");
    let send = |log: &mut Log, first| {
        log.send(transactional_batch(producer, first, TxnVerification::Added { seen: log.state.next_slot() }))
    };
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();
    assert_eq!([0, 0].map(|first| send(&mut log, first)), [Ok(0), Ok(0)]);
    log.ask("p", producer, TxnAction::End(EndTxn { commits: false, bumps_epoch: false })).unwrap();
    log.ask("p", producer, TxnAction::add_partitions([topic_partition()])).unwrap();
    let refused = Err(Refusal::OutOfOrderSequence);
    assert_eq!([0, 1, 0, 1].map(|first| send(&mut log, first)), [refused, Ok(2), refused, Ok(2)]);
}

#[test]
fn a_trim_inside_an_aborted_transaction_leaves_the_count_of_committed_records() {
    let mut log = Log::with_topic();
    let producer = log.init("p");
    (0..10).for_each(|first| assert!(log.join(producer, first).is_ok()));
    log.ask("p", producer, ABORT).unwrap();
    log.send(batch(5, None)).unwrap();
    log.run(Request::Trim(Trim { topic: topic(1), cuts: vec![(0, Offset(8)).into()] }));
    assert_eq!(log.state.topic(topic(1)).unwrap().partition(0).unwrap().record_count(), 5);
}

#[test]
fn the_offset_that_was_written_later_wins_whichever_transaction_commits_first() {
    let mut log = Log::with_topic();
    let [a, b] = ["a", "b"].map(|id| log.init(id));
    log.ask("a", a, stage(1)).unwrap();
    log.ask("b", b, stage(2)).unwrap();
    let b = log.ask("b", b, COMMIT).unwrap();
    let a = log.ask("a", a, COMMIT).unwrap();
    assert_eq!(log.offset(), (Some(2), false));

    log.ask("a", a, stage(3)).unwrap();
    log.ask("b", b, stage(4)).unwrap();
    let a = log.ask("a", a, COMMIT).unwrap();
    assert_eq!(log.offset(), (Some(3), true));
    log.ask("b", b, ABORT).unwrap();
    assert_eq!(log.offset(), (Some(3), false));

    log.ask("a", a, stage(5)).unwrap();
    log.run(
        GroupOperation::Reset(OffsetReset {
            offsets: vec![OffsetAndMetadata::new(topic_partition(), Offset(0))],
            evicts: false,
        })
        .of("g"),
    );
    log.ask("a", a, COMMIT).unwrap();
    assert_eq!(log.offset(), (Some(0), false));
}

#[test]
fn a_transaction_ends_in_a_deleted_topic_and_without_a_purged_one() {
    for purge in [false, true] {
        let mut log = Log::with_topic();
        let producer = log.init("p");
        log.join(producer, 0).unwrap();
        log.ask("p", producer, stage(1)).unwrap();
        log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge }));
        log.ask("p", producer, COMMIT).unwrap();
        let stable_offset = log.state.any_topic(topic(1)).map(|topic| topic.partition(0).unwrap().stable_offset().0);
        assert_eq!(
            (stable_offset, log.offset()),
            if purge { (None, (None, false)) } else { (Some(2), (Some(1), false)) }
        );
    }
}

#[test]
fn neither_retention_nor_expiry_touches_an_open_transaction() {
    let mut log = Log::with_topic();
    let [idle, busy] = ["idle", "busy"].map(|id| log.init(id));
    log.send(batch(2, None)).unwrap();
    log.join(busy, 0).unwrap();
    assert_eq!(log.send(batch(1, Some((busy.producer_id, 0, 1)))), Err(Refusal::NotInTransaction));
    let config = log.state.topic(topic(1)).unwrap().config.clone();
    (log.now_ms, log.volume_commits) = (9 * DAY_MS, 1);
    log.run(Request::Expire(Expire {
        expiries: vec![Expiry {
            topic: topic(1),
            config: config.overrides().clone(),
            cuts: vec![(0, Offset(3)).into()],
        }],
    }));
    log.run(Request::ExpireTransactionalIds(DAY_MS));

    assert_eq!(log.state.topic(topic(1)).unwrap().partition(0).unwrap().start_offset().0, 2);
    assert_eq!(log.join(busy, 0), Ok(2), "a repeat is still known");
    assert_eq!(
        (log.ask("busy", busy, COMMIT).is_ok(), log.ask("idle", idle, ABORT)),
        (true, Err(Refusal::UnknownProducer))
    );
}
