//! What a clock that was a year ahead has left behind, once it is right again.

use siltlog_metadata::{DeleteTopic, IdempotencyKey};
use siltlog_writer::{AtomicAppend, DatedIdempotencyKey};

use super::transactions::Producer;
use super::*;

const YEAR_MS: i64 = 365 * DAY_MS;
const MONTH: (&str, &str) = ("retention.ms", "2592000000");

fn dated(timestamp_ms: i64, key: &str) -> Row {
    Row { timestamp_ms, ..set(key, "v") }
}

#[tokio::test(start_paused = true)]
async fn future_records_and_markers_age_from_when_they_were_surely_written() {
    for (is_sealed_ahead, has_successor) in [(false, true), (true, true), (true, false)] {
        let (cluster, process) = Cluster::with_topic(TINY, &[MONTH]).await;
        cluster.advance_clock(YEAR_MS);
        let mut producer = Producer::start(&process, "p").await;
        producer.send(&process, 1, &[dated(cluster.now_ms(), "future")]).await;
        producer.end(&process, true).await;
        if is_sealed_ahead {
            process.compact().await;
        }
        cluster.advance_clock(-YEAR_MS);
        if has_successor {
            process.write(&[dated(cluster.now_ms(), "behind")]).await;
        }
        process.compact().await;

        cluster.advance_clock(29 * DAY_MS);
        process.compact().await;
        assert_eq!(process.read(1, 0).await.len(), 1 + usize::from(has_successor));
        cluster.advance_clock(2 * DAY_MS);
        process.compact().await;
        let partition = process.partition(1, 0).await;
        assert_eq!(partition.start_offset(), partition.end_offset());
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_its_producer_dated_in_the_future_is_kept_until_then() {
    let (cluster, process) =
        Cluster::with_topic(TINY, &[MONTH, ("message.timestamp.after.max.ms", "99999999999")]).await;
    process.write(&[dated(cluster.now_ms() + YEAR_MS, "planned")]).await;
    process.compact().await;
    cluster.advance_clock(100 * DAY_MS);
    process.compact().await;
    assert_eq!(cluster.replay().await, "planned=v");
}

#[tokio::test(start_paused = true)]
async fn future_keys_deleted_topics_and_tombstones_expire_after_their_usual_time() {
    let (cluster, process) = Cluster::with_topic(TINY, &[COMPACT]).await;
    let post = async |id: u128| {
        let (state, made_ms) = (process.manifest.snapshot(), cluster.now_ms());
        let batches = vec![(0, build(&[set("posted", "v")]).finish(Codec::None, None))];
        let append = AtomicAppend::new(state.topic(topic(1)).unwrap(), batches, made_ms).unwrap();
        let key = DatedIdempotencyKey {
            key: IdempotencyKey { id: id.into(), digest: 0, partitions: 1 },
            arrived_ms: made_ms,
        };
        let memory = process.writer.budget().take(0).await;
        process.writer.append_atomic(append, Some(key), memory, std::future::pending::<()>()).await.unwrap();
    };
    let left = || {
        let state = process.manifest.snapshot();
        ([1, 2].map(|id| state.idempotency_record(id.into()).is_some()), state.deleted_topics().count())
    };
    process.create(2, 1, &[]).await;
    cluster.advance_clock(YEAR_MS);
    post(1).await;
    process.write(&[tombstone("gone")]).await;
    process.run(Request::DeleteTopic(DeleteTopic { topic: topic(2), purge: false })).await;
    process.compact().await;
    cluster.advance_clock(-YEAR_MS);
    post(2).await;
    process.compact().await;
    assert_eq!(left(), ([true, true], 1));
    assert!(cluster.replay().await.contains("gone"));

    cluster.advance_clock(DAY_MS + 1);
    process.compact().await;
    assert_eq!(left(), ([false, false], 0));
    assert!(!cluster.replay().await.contains("gone"));
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_days_behind_shortens_no_wait() {
    let (cluster, process) = Cluster::with_topic(TINY, &[COMPACT]).await;
    process.create(2, 1, &[]).await;
    process.write(&[tombstone("gone"), set("a", "1")]).await;
    process.run(Request::DeleteTopic(DeleteTopic { topic: topic(2), purge: false })).await;
    process.compact_thoroughly().await;
    cluster.advance_clock(-3 * DAY_MS);
    process.write(&[Row { timestamp_ms: cluster.now_ms(), ..set("a", "2") }]).await;
    process.compact_thoroughly().await;
    cluster.advance_clock(3 * DAY_MS);
    assert_eq!(process.compact_thoroughly().await.purged_topics, 0);
    assert_eq!(cluster.replay().await, "gone a=2");
}
