//! Tests the tail route, which streams records as server-sent events.

use siltlog_rig::Event;

use super::{RECORDS, TestEnv, number_in, numbered};

const TAIL: &str = "/v1/topics/t/tail";

fn numbers(events: impl IntoIterator<Item = Event>) -> Vec<u64> {
    let records = events.into_iter().filter_map(|event| event.data);
    let mut numbers = Vec::from_iter(records.map(|data| number_in(&serde_json::from_str(&data).unwrap())));
    numbers.sort_unstable();
    numbers
}

#[test]
fn a_tail_resumes_after_any_event_at_another_node_with_nothing_missed_or_repeated() {
    let env = TestEnv::new(3);
    let reader = env.siltlog.serve(&["--roles", "reader"]);
    env.http.post(RECORDS, numbered(0..5, 3)).ok();
    let live = env.http.events(&format!("{TAIL}?limit=20"));
    env.http.post(RECORDS, numbered(5..15, 3)).ok();
    env.run("topic alter t -p 5");
    env.http.post(RECORDS, numbered(15..25, 5)).ok();
    let events = Vec::from_iter(live);
    assert_eq!(numbers(events.clone()), Vec::from_iter(5..25));
    for (index, event) in events.iter().enumerate() {
        let resumed =
            reader.http().with_header("last-event-id", event.id.as_ref().unwrap()).events(&format!("{TAIL}?wait=0s"));
        assert_eq!(numbers(resumed), numbers(events[index + 1..].to_vec()), "after event {index}");
    }
}

#[test]
fn a_tail_of_many_partitions_resumes_from_the_last_id_that_it_gave() {
    let env = TestEnv::new(2000);
    env.http.post(RECORDS, numbered(0..3000, 2000)).ok();
    let first = Vec::from_iter(env.http.events(&format!("{TAIL}?from=start&limit=1234")));
    let resumed = env.http.with_header("last-event-id", first.last().unwrap().id.as_ref().unwrap());
    let rest = resumed.events(&format!("{TAIL}?wait=0s"));
    assert_eq!(numbers(first.into_iter().chain(rest)), Vec::from_iter(0..3000));
}

#[test]
fn a_tail_filters_and_never_skips_records_silently() {
    let env = TestEnv::new(2);
    let mut live = env.http.events(TAIL);
    let resumed = env.http.with_header("last-event-id", &live.next().unwrap().id.unwrap());
    env.http.post(RECORDS, numbered(0..20, 2)).ok();
    assert_eq!(numbers(env.http.events(&format!("{TAIL}?from=start&partition=1&text=3&wait=0s"))), [3, 13]);
    assert_eq!(numbers(live.by_ref().filter(|event| event.data.is_some()).take(20)), Vec::from_iter(0..20));

    env.run("topic trim t --before 4 --yes");
    assert_eq!(resumed.get(TAIL).assert_problem(416, "")["start_offset"], 4);
    env.run("topic delete t --yes");
    let last = live.last().unwrap();
    assert!(last.name.as_deref() == Some("problem") && last.data.unwrap().contains("no_such_topic"));
    env.siltlog.create_topic("t", 2);
    resumed.get(TAIL).assert_problem(409, "earlier topic");
    env.http.with_header("last-event-id", "17").get(TAIL).assert_problem(422, "Last-Event-ID");
}
