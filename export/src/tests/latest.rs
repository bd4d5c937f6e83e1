//! Tests `--latest-per-key`, the table of each key's latest value.

use super::*;

fn latest(until: OffsetSpec) -> ExportOptions {
    ExportOptions { until, latest_per_key: true, ..options() }
}

#[tokio::test(start_paused = true)]
async fn each_run_replaces_the_table_and_leaves_out_deleted_keys_and_records_with_none() {
    let world = World::new(1, &[]).await;
    let keyless = Row { key: None, ..row(PAST_MS, "", Some("x")) };
    world.write(0, &[row(PAST_MS + DAY_MS, "a", Some("1")), row(PAST_MS, "b", Some("1")), keyless]).await;
    assert_eq!(world.export(&latest(OffsetSpec::End)).await.unwrap().keyless_records, 1);
    assert_eq!(world.export(&latest(OffsetSpec::End)).await.unwrap(), ExportSummary::default());
    world.write(0, &[row(PAST_MS, "a", Some("2")), row(PAST_MS, "b", None)]).await;
    assert!(world.export(&latest(OffsetSpec::End)).await.unwrap().replaced);
    assert_eq!(world.key_values().await, "a=2");
    // The earlier value has the later time, but is no longer the key's.
    world.export(&ExportOptions { from: OffsetSpec::Time(PAST_MS + 1), ..latest(OffsetSpec::End) }).await.unwrap();
    assert_eq!(world.key_values().await, "");
    world.export(&latest(OffsetSpec::Offset(Offset(2)))).await.unwrap();
    assert_eq!(world.key_values().await, "a=1 b=1");
}

#[tokio::test(start_paused = true)]
async fn a_key_in_several_partitions_has_one_row_however_many_keys_there_are() {
    let world = World::new(3, &[]).await;
    let round = |time_ms, value| Vec::from_iter((0..200).map(|key| row(PAST_MS + time_ms, &format!("k{key}"), value)));
    world.write(0, &round(9, Some("superseded"))).await;
    let mut expected = world.write(1, &round(5, Some("latest"))).await;
    world.write(0, &round(1, Some("older"))).await;
    world.write(2, &round(7, None)[..50]).await;
    world.export(&latest(OffsetSpec::End)).await.unwrap();
    assert_eq!(world.rows().await, expected.split_off(50));
}

#[tokio::test(start_paused = true)]
async fn an_until_that_compaction_has_passed_is_refused_even_when_no_trace_of_the_later_record_is_left() {
    let world = World::new(1, &[COMPACT, ("delete.retention.ms", "0")]).await;
    world
        .write_each(0, &[row(PAST_MS, "a", Some("1")), row(PAST_MS, "b", Some("1")), row(PAST_MS + 9, "a", None)])
        .await;
    world.compact().await;
    world.write(0, &[row(PAST_MS + 20, "b", Some("2"))]).await;
    for (until, earliest) in
        [(OffsetSpec::Offset(Offset(2)), "offset 3"), (OffsetSpec::Time(PAST_MS + 9), "2022-01-08T00:00:00.010Z")]
    {
        let error = world.export(&latest(until)).await.unwrap_err().to_string();
        assert!(error.contains("key compaction has passed --until") && error.contains(earliest), "{error}");
    }
    for until in [OffsetSpec::Offset(Offset(3)), OffsetSpec::Time(PAST_MS + 10)] {
        world.export(&latest(until)).await.unwrap();
        assert_eq!(world.key_values().await, "b=1");
    }
}

#[tokio::test(start_paused = true)]
async fn history_within_the_minimum_compaction_lag_can_still_be_exported() {
    let world = World::new(1, &[COMPACT, ("min.compaction.lag.ms", "1000")]).await;
    let times_ms = [PAST_MS, PAST_MS + 1, START_MS - 10, START_MS];
    world.write_each(0, &Vec::from_iter((1..).zip(times_ms).map(|(n, ms)| row(ms, "a", Some(&n.to_string()))))).await;
    world.compact().await;
    for (until_ms, state) in [(START_MS - 10, "a=2"), (START_MS, "a=3")] {
        world.export(&latest(OffsetSpec::Time(until_ms))).await.unwrap();
        assert_eq!(world.key_values().await, state);
    }
}

#[tokio::test(start_paused = true)]
async fn compaction_that_passes_a_running_export_restarts_it_or_refuses_its_until() {
    for until in [OffsetSpec::End, OffsetSpec::Offset(Offset(2))] {
        let world = World::new(1, &[COMPACT]).await;
        world.write_each(0, &[row(PAST_MS, "a", Some("1")), row(PAST_MS, "b", Some("1"))]).await;
        world.compact().await;
        let overtaking = async {
            world.write(0, &[row(PAST_MS, "a", Some("2"))]).await;
            world.compact().await;
        };
        let exporter = world.exporter();
        match exporter.run_paused(&latest(until), (&exporter.log, RequestKind::Get, "segments"), overtaking).await {
            Ok(_) => assert_eq!((until, world.key_values().await), (OffsetSpec::End, "a=2 b=1".into())),
            Err(error) => assert!(until != OffsetSpec::End && matches!(error, ExportError::CompactedPastUntil { .. })),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_whose_records_have_left_the_log_is_replaced_only_when_that_is_allowed() {
    for until in [OffsetSpec::End, OffsetSpec::Time(PAST_MS + 1)] {
        let world = World::new(1, &[]).await;
        world.write(0, &["a", "a", "b"].map(|key| row(PAST_MS, key, Some("1")))).await;
        world.export(&latest(until)).await.unwrap();
        // No row came from this record.
        world.trim(0, 1).await;
        world.export(&latest(until)).await.unwrap();
        world.trim(0, 2).await;
        let error = world.export(&latest(until)).await.unwrap_err().to_string();
        assert!(error.contains("has rows from: partition 0 offsets 1 to 1"), "{error}");
        assert_eq!(world.key_values().await, "a=1 b=1");
        assert_eq!(world.export(&ExportOptions { allow_gaps: true, ..latest(until) }).await.unwrap().gaps.len(), 1);
        assert_eq!(world.export(&latest(until)).await.unwrap(), ExportSummary::default());
        assert_eq!(world.key_values().await, "b=1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_before_from_still_deletes_its_key_in_another_partition() {
    let world = World::new(2, &[]).await;
    world.write(0, &["z", "a", "b"].map(|key| row(PAST_MS, key, Some("1")))).await;
    world.write(1, &[row(PAST_MS + 1, "a", None)]).await;
    world.export(&ExportOptions { from: OffsetSpec::Offset(Offset(1)), ..latest(OffsetSpec::End) }).await.unwrap();
    assert_eq!(world.key_values().await, "b=1");
}

#[tokio::test(start_paused = true)]
async fn a_table_is_not_replaced_by_one_of_other_partitions_and_takes_no_copies_with_it() {
    let world = World::new(2, &[]).await;
    world.write(0, &daily(0..1)).await;
    world.export(&latest(OffsetSpec::End)).await.unwrap();
    let error = world.export(&ExportOptions { partition: Some(1), ..latest(OffsetSpec::End) }).await.unwrap_err();
    assert!(error.to_string().contains("latest values in all partitions"), "{error}");

    let (ours, target) = (world.keys("date=2022-01-08").await.remove(0), world.client(&world.target).store);
    let copies = [ours.replace("/", "/keep/"), ours.replace(".parquet", "-backup.parquet")];
    for copy in &copies {
        target.upload(copy, &[]).await.unwrap();
    }
    world.write(0, &[row(PAST_MS + DAY_MS, "k0", Some("later"))]).await;
    world.export(&latest(OffsetSpec::End)).await.unwrap();
    assert_eq!(world.keys("date=2022-01-08").await, copies);
}

#[tokio::test(start_paused = true)]
async fn after_a_backfill_the_two_orders_disagree_and_say_so() {
    let world = World::new(1, &[]).await;
    let round =
        |keys, time_ms, value| Vec::from_iter((0..keys).map(|key| row(PAST_MS + time_ms, &format!("k{key}"), value)));
    world.write(0, &round(100, 9, Some("tied"))).await;
    let live = world.write(0, &round(100, 9, Some("live"))).await;
    let backfilled = world.write(0, &round(60, 1, Some("archive"))).await;
    assert_eq!(world.export(&latest(OffsetSpec::End)).await.unwrap().keys_out_of_order, 60);
    assert_eq!(world.rows().await, [&live[60..], &backfilled].concat());
    let by_time = ExportOptions { order: Some(LatestOrder::Time), ..latest(OffsetSpec::End) };
    assert_eq!(world.export(&by_time).await.unwrap().keys_out_of_order, 60);
    assert_eq!(world.rows().await, live);
    world.write(0, &round(1, 2, Some("archive"))).await;
    assert!(world.export(&latest(OffsetSpec::End)).await.unwrap().replaced);
    assert_eq!(world.rows().await, live);
}

#[tokio::test(start_paused = true)]
async fn a_table_has_only_the_pins_that_its_run_is_given() {
    let world = World::new(1, &[]).await;
    world.write_json(&[r#"{"a":1}"#]).await;
    for (pins, kind) in [(r#"{"a":"string"}"#, "Utf8"), ("{}", "Int64")] {
        world.export(&ExportOptions { latest_per_key: true, ..typed(pins) }).await.unwrap();
        assert_eq!(world.files().await.pop_last().unwrap().1[0]["a"].data_type().to_string(), kind);
    }
}
