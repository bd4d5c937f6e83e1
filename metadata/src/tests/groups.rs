//! Groups: fencing, holds, losses and expiry.

use super::*;
use crate::groups::*;

const MINUTE_MS: i64 = 60_000;

fn topic_partition() -> TopicIdPartition {
    TopicIdPartition { topic: topic(1), partition: 0 }
}

impl Log {
    /// A log with 1,000 records, in which writer 1 is the coordinator.
    fn with_records() -> Self {
        let mut log = Self::with_topic();
        log.run(Request::Join(node(1)));
        log.send(batch(1000, None)).unwrap();
        log
    }

    fn offset_commit(&self, coordinator: u128, offset: i64) -> OffsetCommit {
        let (member, offsets) = (
            MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() },
            vec![OffsetAndMetadata::new(topic_partition(), Offset(offset))],
        );
        OffsetCommit {
            coordinator: coordinator.into(),
            seen: self.state.next_slot(),
            member,
            retention_ms: None,
            now_ms: self.now_ms,
            offsets,
        }
    }

    /// Runs an operation on the group, and checks that the resulting state survives a checkpoint.
    fn operate(&mut self, operation: GroupOperation) -> Option<Refusal> {
        let refusal = self.run(operation.of("g")).refusal();
        let stored = Checkpoint::decode(&Checkpoint::from(&self.state).encode_to_vec()[..]).unwrap();
        assert_eq!(State::try_from(stored).unwrap(), self.state);
        refusal
    }

    fn move_to(&mut self, offset: i64) {
        assert_eq!(self.operate(GroupOperation::Commit(self.offset_commit(1, offset))), None);
    }

    /// Runs retention with this cut, and returns the start offset afterwards.
    fn expire(&mut self, cut: Cut) -> i64 {
        let config = self.state.topic(topic(1)).unwrap().config.clone();
        self.run(Request::Expire(Expire {
            expiries: vec![Expiry { topic: topic(1), config: config.overrides().clone(), cuts: vec![cut] }],
        }));
        self.state.topic(topic(1)).unwrap().partition(0).unwrap().start_offset().0
    }

    fn position(&self) -> &Position {
        self.state.group("g").unwrap().position(topic_partition()).unwrap()
    }

    fn losses(&self) -> Vec<(i64, i64)> {
        self.position().losses.iter().map(|loss| (loss.from_offset, loss.until_offset)).collect()
    }
}

fn add_member(coordinator: u128, replaces: u64, stamp: u64) -> GroupOperation {
    let members = vec![GroupMember { id: "m".into(), topics: vec!["t".into()], ..GroupMember::default() }];
    let change = MembershipChange {
        metadata: GroupMetadata { stamp, ..GroupMetadata::default() },
        members,
        removed: Vec::new(),
    };
    GroupOperation::UpdateMembership(MembershipUpdate { coordinator: coordinator.into(), replaces, change })
}

#[test]
fn only_the_coordinator_changes_the_membership_and_only_the_one_that_it_saw() {
    let mut log = Log::with_records();
    assert_eq!(log.operate(add_member(2, 0, 7)), Some(Refusal::NotCoordinator));
    assert_eq!(log.operate(add_member(1, 0, 7)), None);
    assert_eq!(log.operate(add_member(1, 0, 8)), Some(Refusal::Changed));
    let reset = |evicts| {
        GroupOperation::Reset(OffsetReset {
            offsets: vec![OffsetAndMetadata::new(topic_partition(), Offset(5))],
            evicts,
        })
    };
    assert_eq!(
        [log.operate(reset(false)), log.operate(GroupOperation::Delete(false))],
        [Some(Refusal::GroupActive); 2]
    );
    assert_eq!([log.operate(reset(true)), log.operate(add_member(1, 7, 8))], [None, Some(Refusal::Changed)]);
    assert_eq!(log.operate(GroupOperation::Delete(false)), None);
    assert_eq!(log.state.groups, Default::default());
}

#[test]
fn a_late_commit_is_refused_even_if_its_coordinator_has_the_role_again() {
    let mut log = Log::with_records();
    let late = log.offset_commit(1, 10);
    let pass = |log: &mut Log, from: u128, to: u128| {
        log.run(Request::Leave(Leave { writer: from.into(), successor: None }));
        log.run(Request::Join(node(to)));
    };
    pass(&mut log, 1, 2);
    assert_eq!(log.operate(GroupOperation::Commit(late.clone())), Some(Refusal::NotCoordinator));
    assert_eq!(log.operate(GroupOperation::Commit(log.offset_commit(2, 20))), None);
    pass(&mut log, 2, 1);
    assert_eq!(log.operate(GroupOperation::Commit(late.clone())), Some(Refusal::NotCoordinator));
    log.move_to(30);
    assert_eq!(
        (log.operate(GroupOperation::Commit(late)), log.position().committed.offset),
        (Some(Refusal::NotCoordinator), 30)
    );
}

#[test]
fn a_hold_stops_a_compactor_that_knew_nothing_of_it_or_of_a_longer_one_or_of_a_rewind() {
    let mut log = Log::with_records();
    log.move_to(100);
    log.operate(GroupOperation::Hold(5000));
    assert_eq!(log.expire((0, Offset(90)).into()), 90);
    log.move_to(95);
    assert_eq!(log.expire((0, Offset(500)).into()), 95);
    let overdue = |by_ms| Cut { overdue: vec![Overdue { by_ms, before: 200 }], ..(0, Offset(500)).into() };
    assert_eq!((log.expire(overdue(4999)), log.position().lost_records), (95, 0));
    assert_eq!((log.expire(overdue(5000)), log.losses()), (200, vec![(95, 200)]));
    log.operate(GroupOperation::Release(()));
    assert_eq!((log.expire((0, Offset(500)).into()), log.losses()), (500, vec![(95, 500)]));
}

#[test]
fn losses_are_counted_once_and_all_of_them_though_only_the_last_are_listed() {
    let mut log = Log::with_records();
    log.expire((0, Offset(10)).into());
    log.move_to(4);
    log.move_to(2);
    assert_eq!(log.losses(), [(4, 10)]);
    for round in 3..150 {
        log.move_to(round * 5);
        log.expire((0, Offset(round * 5 + 2)).into());
    }
    assert_eq!((log.position().lost_records, log.losses().len(), log.losses()[99]), (6 + 147 * 2, 100, (745, 747)));
    log.operate(GroupOperation::Reset(OffsetReset {
        offsets: vec![OffsetAndMetadata::new(topic_partition(), Offset(0))],
        evicts: false,
    }));
    assert_eq!((log.position().committed.offset, log.position().lost_records), (747, 0));
}

#[test]
fn the_rate_is_of_the_last_minute_or_two_and_ends_when_the_group_is_idle() {
    let mut log = Log::with_records();
    for second in 0..300 {
        log.now_ms = second * 1000;
        log.move_to(if second < 150 { second * 1000 } else { 150_000 + second * 10 });
    }
    assert_eq!([0, 10].map(|minutes| log.position().rate(log.now_ms + minutes * MINUTE_MS)), [10.0, 0.0]);
}

#[test]
fn an_offset_expires_only_if_asked_and_unused_and_a_group_with_nothing_is_forgotten() {
    let mut log = Log::with_records();
    let brief =
        |log: &Log| GroupOperation::Commit(OffsetCommit { retention_ms: Some(DAY_MS), ..log.offset_commit(1, 5) });
    let expire = |log: &mut Log, after_ms| {
        log.operate(GroupOperation::Expire(log.now_ms + after_ms));
        log.state.group("g").map(|group| group.positions().count())
    };
    log.move_to(5);
    assert_eq!(expire(&mut log, 1000 * DAY_MS), Some(1));
    log.operate(brief(&log));
    log.now_ms = DAY_MS / 3;
    assert_eq!(log.state.effects(&brief(&log).of("g")), Ok(Vec::new()));
    log.now_ms = DAY_MS / 2;
    log.operate(brief(&log));
    assert_eq!(expire(&mut log, DAY_MS - 1), Some(1));
    log.operate(GroupOperation::Hold(1));
    assert_eq!(expire(&mut log, DAY_MS), Some(1));
    log.operate(GroupOperation::Release(()));
    assert_eq!([expire(&mut log, DAY_MS), expire(&mut log, DAY_MS)], [Some(0), None]);
}

#[test]
fn an_offset_with_a_loss_does_not_expire() {
    let mut log = Log::with_records();
    log.operate(GroupOperation::Commit(OffsetCommit { retention_ms: Some(1), ..log.offset_commit(1, 5) }));
    log.expire((0, Offset(10)).into());
    log.operate(GroupOperation::Expire(DAY_MS));
    assert_eq!(log.losses(), [(5, 10)]);
}

#[test]
fn a_purged_topic_takes_its_offsets_along() {
    let mut log = Log::with_records();
    log.move_to(5);
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true }));
    assert_eq!((log.operate(GroupOperation::Release(())), log.state.groups_of(topic(1)).count()), (None, 0));
    assert_eq!(log.state.group("g").unwrap().positions().count(), 0);
}
