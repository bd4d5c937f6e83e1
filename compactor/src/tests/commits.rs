//! Commits and checkpoints that cannot be read.

use siltlog_metadata::{AlterTopic, CreateTopic, DeleteTopic, RestoreTopic, Slot};

use super::transactions::{Producer, committed};
use super::*;

impl Process {
    fn last_key(&self) -> String {
        keys::commit(self.manifest.snapshot().last_slot())
    }

    async fn wipe(&self, key: &str) {
        self.client.store.upload(key, &[vec![0; 100].into()]).await.unwrap();
    }
}

impl Cluster {
    /// Gives the unreadable commits up, and returns the offsets that are reported as lost.
    async fn rebuild(&self) -> Vec<(String, u32, i64, i64)> {
        let store = self.client().store;
        let rebuild = ChainRebuild::plan(&store).await.unwrap().unwrap().store(&store).await.unwrap();
        self.assert_undamaged().await;
        rebuild
            .lost
            .into_iter()
            .map(|lost| (lost.topic, lost.partition, lost.start_offset.0, lost.end_offset.0))
            .collect()
    }
}

/// The history has each kind of change, and each of its commits is lost in turn.
#[tokio::test(start_paused = true)]
async fn whichever_commit_is_lost_the_records_of_all_others_keep_their_offsets() {
    for index in 0.. {
        let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
        let mut written = Vec::new();
        let mut write = async |number, partition, value: &str| {
            let offset = process.send(&[(number, partition, &[set("k", value)])], Codec::None).await.unwrap()[0];
            written.push((process.last_key(), number, partition, offset, value.to_owned()));
        };
        write(1, 0, "a").await;
        process.run(Request::AlterTopic(AlterTopic::new(topic(1), Some(2), None))).await;
        write(1, 1, "b").await;
        write(1, 0, "c").await;
        process.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
        let config = BTreeMap::new();
        process
            .run(Request::CreateTopic(CreateTopic { topic: topic(2), name: "t1".into(), partitions: 1, config }))
            .await;
        write(2, 0, "d").await;
        process.run(Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "back".into() })).await;
        for (number, partition) in [(1, 0), (1, 1), (2, 0)] {
            write(number, partition, "e").await;
        }
        process.configure(2, "retention.ms", "-1").await;
        if index == process.manifest.snapshot().next_slot().index {
            return;
        }
        let key = keys::commit(Slot { volume: 0, index });
        process.wipe(&key).await;
        drop(process);

        let lost = cluster.rebuild().await;

        let process = cluster.start().await;
        process.compact_thoroughly().await;
        for (_, number, partition, offset, value) in written.iter().filter(|entry| entry.0 != key) {
            let rows = process.read(*number, *partition).await;
            assert!(
                rows.iter().any(|row| (row.offset, row.value.as_ref()) == (*offset, Some(value))),
                "{key}: {value}"
            );
        }
        let gone = written
            .iter()
            .filter(|entry| entry.0 == key && entry.4 != "e")
            .map(|entry| (entry.2, entry.3, entry.3 + 1));
        assert!(lost.into_iter().map(|lost| (lost.1, lost.2, lost.3)).eq(gone), "{key}");
        cluster.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn records_of_a_lost_commit_that_were_sealed_since_are_kept() {
    let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
    process.write(&[set("a", "1")]).await;
    let key = process.last_key();
    process.write(&[set("b", "2")]).await;
    process.compactor(GRACE).seal(PassMode::Due, MEMORY_BYTES).await.unwrap();
    process.wipe(&key).await;
    drop(process);
    assert_eq!(cluster.rebuild().await, []);
    assert_eq!(cluster.replay().await, "a=1 b=2");
}

#[tokio::test(start_paused = true)]
async fn a_transaction_whose_end_is_lost_does_not_commit_with_the_next() {
    for loses_end in [true, false] {
        let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
        let mut producer = Producer::start(&process, "p").await;
        producer.send(&process, 1, &[set("first", "1")]).await;
        process.write(&[set("plain", "2")]).await;
        let plain = process.last_key();
        producer.end(&process, !loses_end).await;
        let end = process.last_key();
        producer.send(&process, 1, &[set("second", "3")]).await;
        producer.end(&process, true).await;
        process.wipe(if loses_end { &end } else { &plain }).await;
        drop(process);

        cluster.rebuild().await;

        let rows = committed(&cluster.start().await, 1, 0, 1 << 20).await;
        assert_eq!(as_text(&rows), if loses_end { "plain=2 second=3" } else { "first=1 second=3" });
    }
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_may_have_ended_in_the_last_commit_is_aborted_and_its_producer_fenced() {
    let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
    let mut producer = Producer::start(&process, "p").await;
    producer.send(&process, 1, &[set("aborted", "1")]).await;
    let epoch = process.manifest.snapshot().transaction("p").unwrap().status.producer.epoch;
    producer.end(&process, false).await;
    process.wipe(&process.last_key()).await;

    cluster.rebuild().await;

    // The process that knew the lost commit goes on from the rebuilt state.
    process.write(&[set("plain", "2")]).await;
    assert_eq!(process.manifest.snapshot().transaction("p").unwrap().status.producer.epoch, epoch + 1);
    assert_eq!(as_text(&committed(&cluster.start().await, 1, 0, 1 << 20).await), "plain=2");
}

#[tokio::test(start_paused = true)]
async fn a_process_that_runs_through_a_rebuild_loses_nothing_that_it_acknowledges() {
    let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
    process.write(&[set("lost", "1")]).await;
    process.wipe(&process.last_key()).await;
    process.write(&[set("kept", "2")]).await;
    let store = cluster.client().store;
    let planned = ChainRebuild::plan(&store).await.unwrap().unwrap();
    process.write(&[set("late", "3")]).await;
    planned.store(&store).await.unwrap();
    process.write(&[set("after", "4")]).await;
    assert_eq!(cluster.replay().await, "kept=2 late=3 after=4");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_rebuilt_where_collected_history_has_lost_its_checkpoints() {
    let (_cluster, process) = Cluster::with_topic(TINY, &[]).await;
    process.write(&[set("a", "1")]).await;
    process.compact_thoroughly().await;
    for key in [process.list(keys::CHECKPOINTS).await, process.list(keys::SPARES).await].concat() {
        process.wipe(&key).await;
    }
    assert!(ChainRebuild::plan(&process.client.store).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_damaged_commit_behind_a_checkpoint_is_retired_with_nothing_lost() {
    let (cluster, process) = Cluster::with_topic(TINY, &[]).await;
    let key = process.last_key();
    process.write(&[set("a", "1")]).await;
    process.run(Request::AdvanceEpoch(())).await;
    process.manifest.finish_background_writes().await;
    process.wipe(&key).await;
    assert_eq!(repair_chain(&process.client.store).await.unwrap()[0].key, key);
    cluster.assert_undamaged().await;
    assert_eq!(cluster.replay().await, "a=1");
}
