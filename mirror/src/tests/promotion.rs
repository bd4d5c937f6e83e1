//! What a mirrored topic refuses, and when it may be promoted.

use siltlog_metadata::transactions::TxnAction;
use siltlog_metadata::{CreateTopic, DeleteTopic, TopicIdPartition};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_writer::{AtomicAppend, TransactionError, TxnOperation};

use super::*;
use Producer::{Idempotent, Plain, Transactional};

fn batch() -> Bytes {
    let mut builder = BatchBuilder::default();
    builder.push(&Record { timestamp_ms: START_MS, key: Some(b"here"), ..Record::default() });
    builder.finish(Codec::None, None)
}

impl World {
    async fn check(&self) -> Result<Promotion, PromoteError> {
        Promotion::check(&self.manifest, "t", &*self.source, true).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirrored_topic_takes_no_record_marker_or_partition_from_anyone_else() {
    let world = World::with_topic(&[]).await;
    world.copy().await;
    let (topic, manifest) = (world.id().await, &world.manifest);
    assert_eq!(world.produce(batch()).await, Err(AppendError::Mirrored));

    let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES));
    let append = AtomicAppend::new(world.state().await.topic(topic).unwrap(), vec![(0, batch())], START_MS).unwrap();
    let appended =
        writer.append_atomic(append, None, writer.budget().take(0).await, std::future::pending::<()>()).await;
    assert_eq!(appended.err(), Some(AppendError::Mirrored));

    let transact = async |producer, action| {
        let submit = |request| manifest.submit(Request::Transaction(request));
        TxnOperation { id: "x", producer, action }.run(manifest, GRACE, |_| true, submit).await
    };
    let producer = transact(None, TxnAction::Init(1000)).await.unwrap();
    let add = TxnAction::add_partitions([TopicIdPartition { topic, partition: 0 }]);
    assert_eq!(transact(Some(producer), add).await, Err(TransactionError::Mirrored));

    let grow = Request::AlterTopic(AlterTopic::new(topic, Some(2), None));
    assert_eq!(world.submit(grow).await, Some(Refusal::Mirrored));
}

#[tokio::test(start_paused = true)]
async fn promotion_waits_for_the_last_record_and_transaction_and_brings_the_last_offsets() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    let stale = world.check().await.unwrap();
    world.write(Transactional(1), "b=1");
    assert!(matches!(world.check().await, Err(PromoteError::OpenTransaction { first_offset: Offset(1), .. })));
    world.end(1, true);
    assert!(matches!(world.check().await, Err(PromoteError::Behind { source_offset: Offset(3), .. })));
    world.copy().await;
    assert!(matches!(stale.commit(&world.manifest).await, Err(PromoteError::Changed)));
    world.source.lock().topic("t").partitions.push(Default::default());
    assert!(matches!(world.check().await, Err(PromoteError::LacksPartitions(2))));
    world.copy().await;
    world.source.lock().commit("late", "t", 0, Offset(1));
    world.check().await.unwrap().commit(&world.manifest).await.unwrap();
    world.assert_copied().await;
    assert_eq!(world.produce(batch()).await, Ok(Offset(3)));
    assert!(matches!(world.check().await, Err(PromoteError::Promoted)));
}

#[tokio::test(start_paused = true)]
async fn a_source_that_ends_at_the_same_offset_with_other_records_is_not_caught_up_with() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=old");
    world.copy().await;
    world.source.log("t", 0).truncate(1);
    world.write(Plain, "a=new");
    assert!(matches!(world.check().await, Err(PromoteError::Stopped(reason)) if reason.contains("truncated")));
    world.source.lock().create("t", 1, &[]);
    world.write(Plain, "a=newer");
    assert!(matches!(world.check().await, Err(PromoteError::Stopped(reason)) if reason.contains("deleted the topic")));
}

#[tokio::test(start_paused = true)]
async fn an_idempotent_producers_resend_after_promotion_is_a_repeat() {
    let world = World::with_topic(&[]).await;
    world.source.log("t", 0).append(Idempotent(8), vec![ModelRecord { timestamp_ms: 1, ..record("old=0") }]);
    let sent = Vec::from_iter((1..8).map(|number| world.write(Idempotent(7), &format!("k={number}"))));
    world.source.log("t", 0).append(Idempotent(9), vec![ModelRecord { timestamp_ms: 1, ..record("last=8") }]);
    // With so little memory each batch is a run, so of the two old producers only the last is near the end.
    world.run(MirrorOptions { memory_bytes: 8, ..MirrorOptions::default() }).await;
    assert_eq!(Vec::from_iter(world.partition().await.producers().map(|it| it.recent[0].producer_id)), [7, 9]);
    world.check().await.unwrap().commit(&world.manifest).await.unwrap();
    assert_eq!(world.produce(sent[2].clone()).await, Ok(Offset(3)));
    assert_eq!(world.produce(world.write(Idempotent(7), "k=9")).await, Ok(Offset(9)));
    assert_eq!(world.partition().await.end_offset(), Offset(10));
}

#[tokio::test(start_paused = true)]
async fn retention_takes_nothing_that_the_source_still_has_until_the_promotion_which_warns_of_it() {
    let world = World::with_topic(&[("retention.ms", "60000")]).await;
    world.source.log("t", 0).append(Plain, vec![ModelRecord { timestamp_ms: 1, ..record("old=0") }]);
    world.copy().await;
    world.compact(GRACE).await;
    assert_eq!(world.read().await, "0:old=0");
    let promotion = world.check().await.unwrap();
    assert!(promotion.warnings[0].contains("past its retention"));
    promotion.commit(&world.manifest).await.unwrap();
    world.compact(GRACE).await;
    assert_eq!(world.read().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_forced_promotion_ends_aborted_transactions_and_shuts_out_a_running_mirror() {
    let world = World::with_topic(&[]).await;
    world.write(Transactional(1), "a=committed");
    world.write(Transactional(2), "b=aborted");
    world.write(Transactional(3), "c=open");
    world.end(1, true);
    world.end(2, false);
    let mirror = world.mirror(following()).await;
    beside(&mirror, async {
        settle().await;
        let promotion = Promotion::force(&*world.state().await, "t", START_MS).unwrap();
        promotion.commit(&world.manifest).await.unwrap();
        world.end(3, true);
        settle().await;
        assert_eq!(world.produce(batch()).await, Ok(promotion.end_offsets[0]));
    })
    .await;
    assert_eq!(mirror.report().topics["t"].status, TopicStatus::Promoted);
    world.compact(Duration::ZERO).await;
    assert_eq!(world.read().await, "0:a=committed 3:here");
}

#[tokio::test(start_paused = true)]
async fn a_promoted_topic_that_is_deleted_or_created_afresh_is_not_copied_again() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    world.check().await.unwrap().commit(&world.manifest).await.unwrap();
    assert_eq!(world.submit(Request::DeleteTopic(DeleteTopic { topic: world.id().await, purge: false })).await, None);
    world.copy().await;
    assert!(world.state().await.topic_named("t").is_none());

    let create = CreateTopic { topic: 1.into(), name: "t".into(), partitions: 1, config: BTreeMap::new() };
    assert_eq!(world.submit(Request::CreateTopic(create)).await, None);
    world.copy().await;
    assert_eq!((world.partition().await.end_offset(), world.state().await.mirror(1.into())), (Offset::ZERO, None));
}

#[tokio::test(start_paused = true)]
async fn a_new_topic_of_the_source_under_a_promoted_name_is_reported() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    world.check().await.unwrap().commit(&world.manifest).await.unwrap();
    world.source.lock().create("t", 1, &[]);
    assert!(world.stop_reason().await.contains("is not a mirror"));
}
