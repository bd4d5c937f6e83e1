//! Idempotency keys.

use super::*;
use crate::idempotency_keys::IDEMPOTENCY_RETENTION_MS;

const MINUTE_MS: i64 = 60_000;

/// A segment with one batch of two records for each of these idempotency keys.
fn keyed_append(ids: &[u128], arrived_ms: i64) -> Request {
    let Request::AppendSegment(segment) = append(0, vec![batch(2, None); ids.len()]) else { unreachable!() };
    let keyed = |(index, id): (u32, &u128)| KeyedAppend {
        key: IdempotencyKey { id: (*id).into(), digest: 7, partitions: 1 },
        arrived_ms,
        batch_indexes: vec![index],
    };
    Request::AppendSegment(SegmentInfo { keyed_appends: (0..).zip(ids).map(keyed).collect(), ..segment })
}

fn refusals(decided: &SubmissionOutcome) -> Vec<Option<Refusal>> {
    decided.batches.iter().map(BatchOutcome::refusal).collect()
}

#[test]
fn a_key_is_accepted_once_in_a_segment_in_a_commit_and_after_a_checkpoint() {
    let mut log = Log::with_topic();
    let (accepted, repeat) = (None, Some(Refusal::AlreadyStored));
    let decided =
        log.commit(&[submission(8, 0, 0, keyed_append(&[1, 1, 2], 0)), submission(9, 0, 0, keyed_append(&[2, 3], 0))]);
    assert_eq!(
        (refusals(&decided[0]), refusals(&decided[1])),
        (vec![accepted, repeat, accepted], vec![repeat, accepted])
    );
    assert_eq!(log.state.idempotency_record(2.into()).unwrap().starts, [FirstOffset { partition: 0, offset: 2 }]);

    let stored = Checkpoint::from(&log.state).encode_to_vec();
    let loaded = State::try_from(Checkpoint::decode(&stored[..]).unwrap()).unwrap();
    assert_eq!(loaded.idempotency, log.state.idempotency);
    log.state = loaded;
    assert_eq!(refusals(&log.run(keyed_append(&[3, 4, 1], 0))), [repeat, accepted, repeat]);
    assert_eq!(log.end_offset(), 8);
}

#[test]
fn a_key_whose_records_were_refused_can_be_used_again() {
    let mut log = Log::with_topic();
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }));
    assert_eq!(refusals(&log.run(keyed_append(&[1, 1], 0))), [Some(Refusal::NoSuchTopic); 2]);
    log.run(Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "t".into() }));
    assert_eq!(refusals(&log.run(keyed_append(&[1], 0))), [None]);
}

#[test]
fn a_record_outlives_every_request_made_before_it() {
    let mut log = Log::with_topic();
    log.run(keyed_append(&[1], 0));
    log.now_ms = IDEMPOTENCY_RETENTION_MS;
    log.send(batch(1, None)).unwrap();
    assert_eq!(refusals(&log.run(keyed_append(&[1], log.now_ms))), [Some(Refusal::AlreadyStored)]);

    log.now_ms += 2 * MINUTE_MS;
    assert_eq!(log.draft(&[]).facts, [], "an idle cluster writes nothing to forget it");
    log.send(batch(1, None)).unwrap();
    assert_eq!(log.state.idempotency, Default::default());
    assert_eq!(
        refusals(&log.run(keyed_append(&[1], 0))),
        [Some(Refusal::IdempotencyKeyTooOld)],
        "a paused writer's copy"
    );
    assert_eq!(refusals(&log.run(keyed_append(&[1], log.now_ms))), [None]);
}
