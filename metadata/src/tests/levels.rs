//! The format level.

use super::*;

fn writer(level: Option<FormatLevel>, random: u128) -> NodeInfo {
    NodeInfo {
        id: level.map_or_else(|| NodeId::from_random(random), |level| NodeId::announcing(level, random)),
        ..node(0)
    }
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
    let (mut log, raise) = (Log::with_topic(), Request::RaiseFormatLevel(FormatLevel::NEWEST.0));
    let (old, new) = (writer(None, 1), writer(Some(FormatLevel::NEWEST), 2));
    log.run(Request::Join(old.clone()));
    log.run(Request::Join(new));
    assert_eq!(log.run(raise.clone()).refusal(), Some(Refusal::WriterBehind));
    assert_eq!(log.state.format_level(), FormatLevel::FIRST);

    log.run(Request::Leave(Leave { writer: old.id, successor: None }));
    let unknown = Request::RaiseFormatLevel(FormatLevel::NEWEST.0 + 1);
    assert_eq!(log.run(unknown).refusal(), Some(Refusal::WriterBehind));
    assert_eq!(log.run(raise.clone()).refusal(), None);
    assert_eq!(log.state.format_level(), FormatLevel::NEWEST);
    assert_eq!(log.state.effects(&raise), Ok(Vec::new()));
}

#[test]
fn a_request_of_a_higher_level_is_refused() {
    let mut log = Log::with_topic();
    assert_eq!(log.run(Request::ClampTimes(())).refusal(), Some(Refusal::NeedsUpgrade));
    log.run(Request::RaiseFormatLevel(FormatLevel::SECOND.0));
    assert_eq!(log.run(Request::ClampTimes(())).refusal(), None);
}

#[test]
fn a_topic_cannot_validate_schemas_while_an_older_writer_could_ignore_that() {
    let mut log = Log::with_topic();
    let topic = log.state.all_topics().next().unwrap().id;
    let config = |value: &str| [(crate::settings::VALUE_SCHEMA_VALIDATION.to_owned(), value.to_owned())].into();
    let other = crate::TopicId::from_random(u128::MAX);
    let create = crate::CreateTopic { topic: other, name: "other".into(), partitions: 1, config: config("true") };
    let alter = |value| Request::AlterTopic(crate::AlterTopic::new(topic, None, Some([[].into(), config(value)])));
    assert!(log.state.effects(&alter("false")).is_ok());
    let requests = [Request::CreateTopic(create), alter("true")];
    assert_eq!(requests.clone().map(|request| log.run(request).refusal()), [Some(Refusal::NeedsUpgrade); 2]);
    log.run(Request::RaiseFormatLevel(FormatLevel::SECOND.0));
    assert_eq!(requests.map(|request| log.run(request).refusal()), [None; 2]);
}
