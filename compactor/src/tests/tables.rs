//! Retention and key compaction wait for tables, and nothing touches the tables' files.

use siltlog_metadata::tables::{
    CreateTable, DeleteTable, RebuildTable, ReportTable, TableDefinition, TableProgress, TableSettings,
};

use super::*;

impl Process {
    /// Creates a table of topic 1.
    pub(super) async fn create_table(&self, number: u128) {
        let definition = TableDefinition {
            id: number.into(),
            name: format!("table{number}"),
            topic: topic(1),
            store_url: "memory://".into(),
            settings: TableSettings { every_ms: 60_000, ..TableSettings::default() },
            ..TableDefinition::default()
        };
        self.run(Request::CreateTable(CreateTable { definition })).await;
    }

    async fn read_into_table(&self, number: u128, next_offset: i64) {
        let generation = self.manifest.sync().await.unwrap().any_table(number.into()).unwrap().generation;
        let progress = Some(TableProgress { offsets: vec![next_offset], ..TableProgress::default() });
        let report = ReportTable { table: number.into(), generation, progress, ..ReportTable::default() };
        self.run(Request::ReportTable(report)).await;
    }

    /// Compacts all that can be, and asserts that no further pass of any kind writes anything.
    async fn compact_until_idle(&self) {
        self.compact_thoroughly().await;
        let puts = self.requests(RequestKind::Put);
        self.compact_thoroughly().await;
        self.compact().await;
        self.compactor(GRACE).pass(BACKGROUND).await.unwrap();
        assert_eq!(self.requests(RequestKind::Put), puts, "a waiting compactor writes");
    }
}

#[tokio::test(start_paused = true)]
async fn retention_waits_for_the_slowest_table_however_long_that_takes() {
    for limit in [("retention.ms", "1000"), ("retention.bytes", "0")] {
        let (cluster, a) = Cluster::with_topic(TINY, &[limit]).await;
        a.create_table(1).await;
        a.create_table(2).await;
        a.write(&[set("a", "1"), set("b", "2")]).await;
        a.write(&[set("c", "3"), set("d", "4")]).await;
        a.read_into_table(1, 3).await;
        cluster.advance_clock(1000 * DAY_MS);
        a.compact_until_idle().await;
        assert_eq!(cluster.replay().await, "a=1 b=2 c=3 d=4");
        a.read_into_table(2, 1).await;
        a.compact_until_idle().await;
        assert_eq!(cluster.replay().await, "b=2 c=3 d=4");
        a.run(Request::DeleteTable(DeleteTable { table: 2.into(), keep_files: false })).await;
        a.compact_until_idle().await;
        assert_eq!(cluster.replay().await, "d=4");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_a_table_has_not_read_neither_goes_nor_supersedes() {
    let (cluster, a) = Cluster::with_topic(TINY, &[COMPACT, ("delete.retention.ms", "0")]).await;
    a.create_table(1).await;
    a.write(&[set("k", "1"), set("k", "2"), set("k", "3"), tombstone("k")]).await;
    for (next_offset, left) in [(0, "k=1 k=2 k=3 k"), (2, "k=2 k=3 k"), (3, "k=3 k"), (4, "")] {
        a.read_into_table(1, next_offset).await;
        a.compact_until_idle().await;
        assert_eq!(cluster.replay().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_tombstone_waits_for_a_table_that_is_being_rebuilt() {
    let (cluster, a) = Cluster::with_topic(TINY, &[COMPACT]).await;
    a.create_table(1).await;
    a.write(&[set("other", "1"), set("k", "1"), tombstone("k")]).await;
    a.read_into_table(1, 3).await;
    a.compact().await;
    a.run(Request::RebuildTable(RebuildTable { table: 1.into() })).await;
    cluster.advance_clock(2 * DAY_MS);
    for (next_offset, left) in [(1, "other=1 k"), (3, "other=1")] {
        a.read_into_table(1, next_offset).await;
        a.compact_until_idle().await;
        assert_eq!(cluster.replay().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_that_is_created_after_the_compactor_has_planned_misses_nothing() {
    for config in [COMPACT, ("retention.bytes", "0")] {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        a.write(&[set("k", "1"), set("k", "2")]).await;
        a.compact().await;
        a.configure(1, config.0, config.1).await;
        let slow = cluster.start().await;
        slow.freeze_at(keys::COMMITS);
        during(slow.compact(), a.create_table(1)).await;
        assert_eq!(cluster.replay().await, "k=1 k=2");
    }
}

#[tokio::test(start_paused = true)]
async fn damaged_records_can_be_given_up_although_a_table_waits_for_them() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.create_table(1).await;
    a.write(&[set("lost", "1")]).await;
    a.compact_thoroughly().await;
    a.client.store.delete(&a.list(keys::SEGMENTS).await).await.unwrap();
    let compactor = cluster.start().await.compactor(GRACE);
    let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
    assert_eq!(compactor.drop_lost(&report).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_files_of_tables_are_never_listed_collected_or_called_damage() {
    let (cluster, a) = Cluster::with_topic(TINY, &[]).await;
    let dead_segment = format!("tables/{}", keys::segment(Epoch::ZERO, 1.into()));
    let files = [dead_segment, "tables/t/metadata/v1.metadata.json".into()];
    for key in &files {
        a.client.store.upload(key, &["anything".into()]).await.unwrap();
    }
    a.write(&[set("k", "1")]).await;
    a.client.inject(|_, key| {
        assert!(!key.is_empty() && !key.starts_with("tables"), "a request for {key:?} reaches the tables");
        None
    });
    assert!(a.compact_thoroughly().await.deleted_objects > 0);
    assert!(verify_chain(&a.client.store).await.unwrap().0.is_empty());
    assert!(a.compactor(GRACE).verify(VerifyDepth::Deep).await.unwrap().damage.is_empty());
    assert_eq!(cluster.start().await.list("tables").await, files);
}
