//! Tests that an export notices a store that was restored from a backup, and so gives out the same offsets again.

use siltlog_metadata::CreateTopic;

use super::*;

/// Exports `exported` from one store, and then runs again on another store whose log is `restored_log`. Returns how
/// many records the second run added.
async fn run_after(
    exported: &[Row],
    restored_log: &[Row],
    config: &[(&str, &str)],
    options: &ExportOptions,
) -> Result<u64, ExportError> {
    let (original, mut restored) = (World::new(1, config).await, World::new(1, config).await);
    original.write_each(0, exported).await;
    original.export(options).await.unwrap();
    restored.write_each(0, restored_log).await;
    restored.compact().await;
    restored.target = original.target;
    let keys = restored.keys("").await;
    let outcome = restored.export(options).await;
    assert!(outcome.is_ok() || restored.keys("").await == keys);
    outcome.map(|summary| summary.records)
}

#[tokio::test(start_paused = true)]
async fn other_records_at_exported_offsets_are_noticed_however_far_the_topic_has_come() {
    let exported = daily(0..8);
    for options in [options(), typed("{}"), ExportOptions { latest_per_key: true, ..options() }] {
        for restored_log in [[daily(0..5), daily(20..23)], [daily(0..5), daily(20..24)], [daily(0..5), daily(20..90)]] {
            let outcome = run_after(&exported, &restored_log.concat(), &[], &options).await;
            assert!(
                matches!(outcome, Err(ExportError::HistoryDiverged { partition: 0, offset: Offset(5) })),
                "{outcome:?}"
            );
        }
    }
    let same_end = [daily(0..5), daily(20..21), daily(6..9)].concat();
    assert!(run_after(&exported, &same_end, &[], &options()).await.is_err());
    assert_eq!(run_after(&exported, &daily(0..12), &[], &options()).await.unwrap(), 4);
    let behind = run_after(&exported, &daily(0..5), &[], &options()).await;
    assert!(behind.unwrap_err().to_string().contains("put back to an earlier state"));
}

#[tokio::test(start_paused = true)]
async fn the_files_are_compared_when_key_compaction_has_removed_the_last_records() {
    let hot = |count| vec![row(PAST_MS, "hot", Some(r#"{ "n": 1.50 }"#)); count];
    let exported = [daily(0..3), hot(40)].concat();
    let same = [daily(0..3), hot(41)].concat();
    assert_eq!(run_after(&exported, &same, &[COMPACT], &typed("{}")).await.unwrap(), 1);
    let other = [daily(0..3), daily(9..10), hot(40)].concat();
    let outcome = run_after(&exported, &other, &[COMPACT], &typed("{}")).await;
    assert!(matches!(outcome, Err(ExportError::HistoryDiverged { partition: 0, offset: Offset(3) })), "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_noticed_when_the_last_records_are_redone_alike_and_is_harmless_if_they_were_in_the_backup() {
    for (is_redone, expected) in [(true, None), (false, Some(1))] {
        let (original, mut restored) = (World::new(1, &[]).await, World::new(1, &[]).await);
        for world in [&original, &restored] {
            world.write(0, &daily(0..if is_redone { 5 } else { 40 })).await;
        }
        original
            .submit(Request::CreateTopic(CreateTopic {
                topic: 2.into(),
                name: "u".into(),
                partitions: 1,
                config: Default::default(),
            }))
            .await;
        if is_redone {
            original.write(0, &daily(5..40)).await;
        }
        original.export(&options()).await.unwrap();
        restored.advance_clock(1000);
        restored.write(0, &if is_redone { [daily(0..1), daily(6..41)].concat() } else { daily(40..41) }).await;
        restored.target = original.target;
        assert_eq!(restored.export(&options()).await.ok().map(|summary| summary.records), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_export_goes_on_from_a_store_with_another_id_only_if_that_has_the_exported_records() {
    for (last, expected) in [(daily(2..3), Some(1)), (daily(9..10), None)] {
        let (original, mut moved) = (World::new(1, &[]).await, World::with_seed(77, 1, &[]).await);
        assert_ne!(original.manifest.cluster_id(), moved.manifest.cluster_id());
        original.write(0, &daily(0..3)).await;
        original.export(&options()).await.unwrap();
        moved.write(0, &[daily(0..2), last].concat()).await;
        // The compactor joins the exported records with a later one.
        moved.advance_clock(1000);
        moved.write(0, &daily(3..4)).await;
        moved.compact().await;
        moved.target = original.target;
        assert_eq!(moved.export(&options()).await.ok().map(|summary| summary.records), expected);
    }
}
