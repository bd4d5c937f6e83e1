use siltlog_store::Host;

use super::*;
use crate::NodeId;
use crate::chain::{Link, envelope};

fn writer(level: Option<FormatLevel>, seed: u64) -> Member {
    let host = Host::simulated(seed, || 0);
    Member { id: level.map_or_else(|| NodeId::random(&host), |level| NodeId::announcing(level, &host)), ..member(0) }
}

#[test]
fn a_new_store_starts_at_the_newest_level() {
    let mut log = Log::default();
    log.run(Request::CreateCluster(1.into()));
    assert_eq!(log.state.format_level(), FormatLevel::NEWEST);
    assert_eq!(State::try_from(Checkpoint::from(&log.state)).unwrap(), log.state);
}

#[test]
fn the_level_is_raised_only_when_no_listed_writer_is_behind() {
    let (mut log, raise) = (Log::with_topic(), Request::RaiseFormatLevel(FormatLevel::NEWEST));
    let (old, new) = (writer(None, 1), writer(Some(FormatLevel::NEWEST), 2));
    log.run(Request::Join(old.clone()));
    log.run(Request::Join(new));
    assert_eq!(log.run(raise.clone()).refusal(), Some(Refusal::WriterBehind));
    assert_eq!(log.state.format_level(), FormatLevel::FIRST);

    log.run(Request::Leave { writer: old.id, successor: None });
    let unknown = Request::RaiseFormatLevel(FormatLevel(FormatLevel::NEWEST.0 + 1));
    assert_eq!(log.run(unknown).refusal(), Some(Refusal::WriterBehind));
    assert_eq!(log.run(raise.clone()).refusal(), None);
    assert_eq!(log.state.format_level(), FormatLevel::NEWEST);
    assert_eq!(log.state.effects(&raise), Ok(Vec::new()));
}

#[test]
fn a_commit_is_stamped_with_the_level_that_it_leads_to() {
    let log = Log::with_topic();
    let stamp = |request| {
        let commit = log.draft(&[submission(9, 0, 0, request)]);
        envelope::version(&Link::seal(commit, log.state.format_level()).envelope)
    };
    assert_eq!(stamp(Request::AdvanceEpoch), 1);
    assert_eq!(stamp(Request::RaiseFormatLevel(FormatLevel::SECOND)), 2);
}

#[test]
fn a_request_of_a_higher_level_is_refused() {
    let mut log = Log::with_topic();
    assert_eq!(log.run(Request::ClampTimes).refusal(), Some(Refusal::NeedsUpgrade));
    log.run(Request::RaiseFormatLevel(FormatLevel::SECOND));
    assert_eq!(log.run(Request::ClampTimes).refusal(), None);
}
