//! Tests what a later run does with what an earlier one left.

use super::*;

const STAGING: &str = "_siltlog/staged";
const LEDGER: &str = "_siltlog/runs";

fn gap(partition: u32, offsets: std::ops::Range<i64>) -> Gap {
    Gap { partition, from_offset: Offset(offsets.start), until_offset: Offset(offsets.end) }
}

/// Kills an export as it sends its first PUT under `prefix` after `skipped` others, which never arrives.
async fn kill_at(world: &World, options: &ExportOptions, prefix: &'static str, mut skipped: usize) {
    let (exporter, dying) = (world.exporter(), Arc::new(tokio::sync::Notify::new()));
    let signal = dying.clone();
    exporter.target.inject(move |kind, key| {
        let is_due = kind == RequestKind::Put && key.starts_with(prefix);
        (is_due && skipped.checked_sub(1).inspect(|left| skipped = *left).is_none()).then(|| {
            signal.notify_one();
            Fault::Delay(Duration::from_secs(3600))
        })
    });
    let death = async {
        dying.notified().await;
        sleep(Duration::from_secs(1)).await;
    };
    tokio::select! {
        outcome = exporter.run(options) => panic!("it ended first: {outcome:?}"),
        () = death => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_with_nothing_new_writes_nothing() {
    let world = World::new(2, &[]).await;
    world.write(0, &daily(0..3)).await;
    for until in [OffsetSpec::End, OffsetSpec::Ago(Duration::from_secs(60))] {
        world.export(&ExportOptions { until, ..options() }).await.unwrap();
        world.advance_clock(1000);
        let exporter = world.exporter();
        assert_eq!(exporter.run(&ExportOptions { until, ..options() }).await.unwrap(), ExportSummary::default());
        assert_eq!(exporter.target.store.meter().usage(RequestKind::Put).requests, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_killed_before_its_commit_shows_nothing_and_is_cleaned_up() {
    let world = World::new(1, &[]).await;
    let written = world.write(0, &daily(0..4)).await;
    kill_at(&world, &options(), LEDGER, 0).await;
    assert_eq!((world.keys(STAGING).await.len(), world.rows().await), (4, vec![]));
    // Even a run that has nothing to add cleans up.
    world.export(&ExportOptions { until: OffsetSpec::Start, ..options() }).await.unwrap();
    assert_eq!(world.keys(STAGING).await.len(), 0);
    world.export(&options()).await.unwrap();
    assert_eq!(world.rows().await, written);
}

#[tokio::test(start_paused = true)]
async fn runs_that_are_always_killed_do_not_pile_up_their_files() {
    let world = World::new(1, &[]).await;
    world.write(0, &daily(0..4)).await;
    for _ in 0..3 {
        kill_at(&world, &options(), STAGING, 3).await;
        assert!((1..=3).contains(&world.keys(STAGING).await.len()));
        // Objects are dated by the real clock, so the test's clock must jump far to make them look abandoned.
        world.advance_clock(100 * 365 * DAY_MS);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_killed_after_its_commit_is_finished_even_when_its_records_have_left_the_log() {
    let world = World::new(1, &[]).await;
    let written = world.write(0, &daily(0..4)).await;
    kill_at(&world, &options(), "date=", 1).await;
    assert_eq!(world.rows().await.len(), 1);
    world.trim(0, 4).await;
    assert_eq!(
        world.export(&options()).await.unwrap(),
        ExportSummary { finished_files: 4, ..ExportSummary::default() }
    );
    assert_eq!(world.rows().await, written);
}

#[tokio::test(start_paused = true)]
async fn a_committed_file_that_has_gone_is_named() {
    let world = World::new(1, &[]).await;
    world.write(0, &daily(0..2)).await;
    kill_at(&world, &options(), "date=", 0).await;
    let gone = world.keys(STAGING).await.remove(0);
    world.client(&world.target).store.delete(std::slice::from_ref(&gone)).await.unwrap();
    assert!(world.export(&options()).await.unwrap_err().to_string().contains(&gone));
}

#[tokio::test(start_paused = true)]
async fn a_run_paused_at_its_commit_while_others_come_and_go_adds_nothing_twice() {
    let (world, log) = (World::new(1, &[]).await, std::cell::RefCell::new(Vec::new()));
    let write = async |days| {
        let written = world.write(0, &daily(days)).await;
        log.borrow_mut().extend(written);
    };
    write(0..2).await;
    let paused = world.exporter();
    let others = async {
        for day in 2..5 {
            world.export(&options()).await.unwrap();
            write(day..day + 1).await;
        }
    };
    assert_eq!(
        paused.run_paused(&options(), (&paused.target, RequestKind::Put, LEDGER), others).await.unwrap().records,
        1
    );
    assert_eq!(world.rows().await, log.take());
}

#[tokio::test(start_paused = true)]
async fn a_commit_whose_answer_is_lost_or_false_is_still_made_once() {
    for fault in [Fault::LoseReply, Fault::Conflict, Fault::LandLate(Duration::from_millis(12))] {
        let world = World::new(1, &[]).await;
        let (written, exporter) = (world.write(0, &daily(0..2)).await, world.exporter());
        exporter.target.inject_once(RequestKind::Put, LEDGER, fault);
        assert_eq!(exporter.run(&options()).await.unwrap().records, 2);
        assert_eq!(world.rows().await, written);
    }
}

#[tokio::test(start_paused = true)]
async fn records_that_retention_took_between_runs_are_named_and_stop_the_run_until_allowed() {
    let world = World::new(2, &[]).await;
    world.write(0, &daily(0..3)).await;
    world.trim(0, 1).await;
    world.export(&options()).await.unwrap();
    world.write(0, &daily(3..6)).await;
    world.write(1, &daily(6..8)).await;
    world.trim(0, 5).await;
    world.trim(1, 1).await;
    let (keys, gaps) = (world.keys("").await, [gap(0, 3..5), gap(1, 0..1)]);
    let error = world.export(&options()).await.unwrap_err();
    assert!(error.to_string().contains("partition 0 offsets 3 to 4, partition 1 offsets 0 to 0"), "{error}");
    assert_eq!(world.keys("").await, keys);
    assert_eq!(world.export(&ExportOptions { allow_gaps: true, ..options() }).await.unwrap().gaps, gaps);
    assert_eq!(world.export(&options()).await.unwrap(), ExportSummary::default());
    assert_eq!(world.key_values().await, "k1=v1 k2=v2 k5=v5 k7=v7");
}

#[tokio::test(start_paused = true)]
async fn with_a_moving_range_only_records_that_were_really_held_back_count_as_lost() {
    let world = World::new(1, &[]).await;
    let day = |day: i64| ExportOptions {
        from: OffsetSpec::Time(PAST_MS + day * DAY_MS),
        until: OffsetSpec::Time(PAST_MS + (day + 1) * DAY_MS),
        ..options()
    };
    world.write(0, &daily(0..4)).await;
    world.export(&day(0)).await.unwrap();
    world.trim(0, 1).await;
    world.export(&day(1)).await.unwrap();
    world.trim(0, 3).await;
    assert!(matches!(world.export(&day(2)).await, Err(ExportError::Gaps(gaps)) if gaps == [gap(0, 2..3)]));
}

#[tokio::test(start_paused = true)]
async fn retention_that_overtakes_a_run_is_a_gap_too() {
    for is_first in [true, false] {
        let world = World::new(1, &[]).await;
        if !is_first {
            world.export(&options()).await.unwrap();
        }
        world.write_each(0, &daily(0..20)).await;
        world.compact().await;
        let overtaking = async {
            world.trim(0, 19).await;
            world.compact().await;
        };
        let (exporter, options) = (world.exporter(), options());
        let outcome = exporter.run_paused(&options, (&exporter.log, RequestKind::Get, "segments"), overtaking).await;
        match outcome {
            Ok(summary) => {
                assert!(is_first && summary.gaps == [gap(0, 0..19)] && world.key_values().await == "k19=v19")
            }
            Err(error) => assert!(!is_first && matches!(error, ExportError::Gaps(gaps) if gaps == [gap(0, 0..19)])),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_from_that_depends_on_the_moment_keeps_its_first_meaning_whatever_runs_come_between() {
    for from in [OffsetSpec::End, OffsetSpec::Ago(Duration::from_secs(60))] {
        let (world, options) = (World::new(1, &[]).await, ExportOptions { from, ..options() });
        world.write(0, &[row(PAST_MS, "old", Some("1"))]).await;
        world.export(&options).await.unwrap();
        world.write(0, &[row(START_MS, "new", Some("2"))]).await;
        world.advance_clock(DAY_MS);
        world
            .export(&ExportOptions { from: OffsetSpec::Ago(Duration::from_secs(1)), ..options.clone() })
            .await
            .unwrap();
        world.export(&options).await.unwrap();
        assert_eq!(world.key_values().await, "new=2");
    }
}

#[tokio::test(start_paused = true)]
async fn damage_in_the_log_is_named_and_leaves_the_destination_as_it_was() {
    let world = World::new(1, &[]).await;
    world.write_each(0, &daily(0..30)).await;
    world.compact().await;
    let store = world.client(&world.log).store;
    let key = store.list("segments", "").await.unwrap().remove(0);
    let mut bytes = store.get(&key).await.unwrap().unwrap().to_vec();
    bytes[10] ^= 1;
    store.upload(&key, &[bytes.into()]).await.unwrap();
    assert!(world.export(&options()).await.unwrap_err().to_string().contains(&format!("{key} is damaged")));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(world.keys("").await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_unavailable_log_is_waited_for_but_not_forever() {
    for (outage_seconds, succeeds) in [(20, true), (200, false)] {
        let world = World::new(1, &[]).await;
        world.write(0, &daily(0..3)).await;
        world.compact().await;
        let (exporter, back_at) = (world.exporter(), tokio::time::Instant::now() + Duration::from_secs(outage_seconds));
        let is_out = move |key: &str| key.starts_with("segments") && tokio::time::Instant::now() < back_at;
        exporter.log.inject(move |_, key| is_out(key).then_some(Fault::Refuse));
        assert_eq!(exporter.run(&options()).await.is_ok_and(|summary| summary.records == 3), succeeds);
    }
}
