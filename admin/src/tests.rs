//! Tests of the topic operations, with several processes on one simulated bucket.

use std::time::Duration;

use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{Offset, TopicRef};
use siltlog_store::faulty::Bucket;
use siltlog_store::{Access, RequestKind};

use crate::*;

async fn start(bucket: &Bucket, seed: u64) -> (Admin, Manifest) {
    let manifest = Manifest::open(bucket.client(seed).store, ManifestOptions::new(Access::Create)).await.unwrap();
    (Admin::new(manifest.clone(), TopicDefaults::default(), Duration::from_secs(60)), manifest)
}

fn change(name: &str, op: EditOp) -> TopicChange {
    TopicChange { edits: vec![ConfigEdit { name: name.into(), op }], ..TopicChange::default() }
}

fn orders() -> TopicRef {
    TopicRef::Name("orders".into())
}

#[tokio::test(start_paused = true)]
async fn refusals_no_ops_and_dry_runs_come_from_the_head_and_write_nothing() {
    let bucket = Bucket::default();
    let ((a, _), (b, manifest)) = (start(&bucket, 1).await, start(&bucket, 2).await);
    a.ensure_topic("orders").await.unwrap();
    let puts = || manifest.store().meter().usage(RequestKind::Put).requests;
    let before = puts();
    let new = |name: &str| NewTopic { name: name.into(), partitions: None, config: Vec::new() };
    assert_eq!(
        b.create_topic(&new("orders"), ExecutionMode::Commit).await.unwrap_err(),
        AdminError::TopicExists(orders())
    );
    b.create_topic(&new("other"), ExecutionMode::DryRun).await.unwrap();
    b.alter_topic(&orders(), &change("retention.ms", EditOp::Unset), ExecutionMode::Commit).await.unwrap();
    let reader = siltlog_reader::Reader::new(manifest.clone(), 1 << 20, None);
    let trimmed = b.trim_topic(&reader, &orders(), &[(0, None), (0, Some(Offset(1))), (1, None)]).await.unwrap();
    assert_eq!(trimmed, [Ok(Offset::ZERO), Err(AdminError::OffsetOutOfRange), Err(AdminError::NoSuchPartition)]);
    assert_eq!(puts(), before);
}

#[tokio::test(start_paused = true)]
async fn changes_made_at_once_by_two_processes_both_hold() {
    let bucket = Bucket::default();
    let ((a, manifest), (b, _)) = (start(&bucket, 1).await, start(&bucket, 2).await);
    a.ensure_topic("orders").await.unwrap();
    b.ensure_topic("orders").await.unwrap();
    let (topic, retention, policy) = (
        orders(),
        change("retention.ms", EditOp::Set(" 5".into())),
        change("cleanup.policy", EditOp::Append("compact".into())),
    );
    tokio::try_join!(
        a.alter_topic(&topic, &retention, ExecutionMode::Commit),
        b.alter_topic(&topic, &policy, ExecutionMode::Commit)
    )
    .unwrap();
    let state = manifest.sync().await.unwrap();
    let config = TopicReport::new(&state, state.find(&topic).unwrap()).config;
    assert_eq!([&config["retention.ms"], &config["cleanup.policy"]], ["5", "delete,compact"]);
}

#[tokio::test(start_paused = true)]
async fn bad_names_and_settings_are_refused_by_name() {
    let (admin, _) = start(&Bucket::default(), 1).await;
    for name in ["", "..", "a/b", "é", &"x".repeat(250)] {
        assert!(matches!(admin.ensure_topic(name).await, Err(AdminError::InvalidName { .. })), "{name}");
    }
    admin.ensure_topic("orders").await.unwrap();
    let bad = [
        ("retention", "1"),
        ("retention.ms", "7d"),
        ("retention.ms", "-2"),
        ("cleanup.policy", "compact,shred"),
        ("min.cleanable.dirty.ratio", "NaN"),
    ];
    for (name, value) in bad {
        let error = admin
            .alter_topic(&orders(), &change(name, EditOp::Set(value.into())), ExecutionMode::Commit)
            .await
            .unwrap_err();
        assert!(matches!(&error, AdminError::InvalidConfig(message) if message.contains(name)), "{error}");
    }
}
