//! Which records an erasure covers, and how it goes through its stages.

use super::*;
use crate::erasures::{AdvanceErasures, EraseKeys, ErasedKeyHash, Erasure, ErasureStage, PartitionRange};

fn erase(key: &[u8], found_at: i64, searched_until: i64) -> Request {
    Request::EraseKeys(EraseKeys {
        topic: topic(1),
        key_hashes: ErasedKeyHash::pack([ErasedKeyHash::of(topic(1), key)]),
        keys: 1,
        records: 1,
        searched_offsets: vec![searched_until],
        ranges: vec![PartitionRange { partition: 0, from_offset: found_at, until_offset: found_at + 1 }],
        has_other_registry: false,
    })
}

fn advance(through: u64, stage: ErasureStage) -> Request {
    Request::AdvanceErasures(AdvanceErasures { topic: topic(1), through, stage: stage.into(), restarts: 0 })
}

impl Log {
    fn erasure(&self, number: u64) -> Erasure {
        self.state.erasures(topic(1)).unwrap().get(number).unwrap().clone()
    }

    /// The offsets at which readers would hide a record of `key`.
    fn hidden_offsets(&self, key: &[u8]) -> Vec<i64> {
        assert_eq!(State::try_from(Checkpoint::from(&self.state)).as_ref(), Ok(&self.state));
        let filter = self.state.topic(topic(1)).unwrap().partition(0).unwrap().erasure_filter();
        (0..self.end_offset()).filter(|at| filter.is_some_and(|filter| filter.is_erased(Offset(*at), key))).collect()
    }
}

#[test]
fn an_erasure_hides_what_was_found_or_came_after_the_search_but_no_later_record() {
    let mut log = Log::with_topic();
    log.send(batch(10, None)).unwrap();
    assert_eq!(log.run(erase(b"ada", 3, 8)).refusal(), Some(Refusal::NeedsUpgrade));
    log.run(Request::RaiseFormatLevel(2));
    assert_eq!(log.run(erase(b"ada", 10, 8)).refusal(), Some(Refusal::Invalid));
    assert_eq!(log.run(erase(b"ada", 3, 8)).refusal(), None);
    log.send(batch(10, None)).unwrap();
    assert_eq!(log.run(erase(b"bob", 15, 20)).refusal(), None);

    assert_eq!(log.hidden_offsets(b"ada"), [3, 8, 9]);
    assert_eq!(log.hidden_offsets(b"eve"), [0; 0]);
}

#[test]
fn readers_filter_until_an_erasure_is_collected_and_its_hashes_outlive_the_topic() {
    let mut log = Log::with_topic();
    log.run(Request::RaiseFormatLevel(2));
    log.send(batch(10, None)).unwrap();
    log.run(erase(b"ada", 3, 10));

    assert_eq!(log.run(advance(1, ErasureStage::Collected)).refusal(), Some(Refusal::Invalid));
    assert_eq!(log.run(advance(1, ErasureStage::Rewritten)).refusal(), Some(Refusal::Invalid), "it has no fence");
    log.run(log.erasure(1).fence_request());
    assert_eq!(log.run(advance(1, ErasureStage::Rewritten)).refusal(), None);
    assert_eq!(log.hidden_offsets(b"ada"), [3]);
    log.run(Request::AdvanceEpoch(()));
    assert_eq!(log.run(advance(1, ErasureStage::Collected)).refusal(), Some(Refusal::Invalid), "the floor is too low");
    let raise = submission(77, 1, 0, Request::raise_floor(Epoch(1)));
    log.commit(&[raise]);
    assert_eq!(log.commit(&[submission(77, 1, 1, advance(1, ErasureStage::Collected))])[0].refusal(), None);
    assert_eq!(log.hidden_offsets(b"ada"), [0; 0]);

    log.commit(&[submission(77, 1, 2, Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true }))]);
    let state = State::try_from(Checkpoint::from(&log.state)).unwrap();
    let covers = |offset| state.erasures(topic(1)).unwrap().covers(0, Offset(offset), b"ada");
    assert_eq!([covers(0), covers(9), covers(10)], [true, true, false]);
}

#[test]
fn after_a_lost_commit_later_erasures_still_hide_and_unfinished_ones_begin_again() {
    let mut log = Log::with_topic();
    log.run(Request::RaiseFormatLevel(2));
    log.send(batch(10, None)).unwrap();
    log.run(erase(b"ada", 3, 10));
    log.run(log.erasure(1).fence_request());
    log.run(advance(1, ErasureStage::Rewritten));
    let (mut salvage, before) = (Salvage::new(log.state.clone()), log.erasure(1));
    log.run(erase(b"bob", 4, 10));
    let later = log.draft(&[submission(77, 0, 0, erase(b"eve", 5, 10))]);
    salvage.skip(std::iter::once(&later));
    salvage.apply(&later, 0, FormatLevel::SECOND);
    let salvaged = salvage.finish(0, 1.into());
    log.state = salvaged.state;

    assert_eq!([log.hidden_offsets(b"ada"), log.hidden_offsets(b"eve")], [[3, 5], [3, 5]]);
    assert!(salvaged.notes.iter().any(|note| note.starts_with("erasure 2 of")), "{:?}", salvaged.notes);
    assert_eq!((log.erasure(1).stage(), log.erasure(1).fence), (ErasureStage::Hidden, None));
    assert_eq!(log.state.effects(&before.fence_request()), Err(Refusal::Changed));
}
