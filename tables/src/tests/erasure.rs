//! Tests that an erasure leaves nothing of its records in a table's folder, and changes no other row.

use bytes::Bytes;
use parquet::file::reader::{FileReader, SerializedFileReader};
use siltlog_metadata::DeleteTopic;
use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash};
use siltlog_metadata::tables::{DeleteTable, RebuildTable};
use siltlog_store::RequestKind;
use siltlog_store::faulty::Fault;
use tokio::time::{Instant, sleep};

use super::*;
use crate::iceberg::decode_manifest;

/// Only the erased records have this in their keys and values. It sorts first, so it is among their files' bounds.
const SECRET: &str = "alice";

fn person(day: i64, name: &str) -> Row {
    row(PAST_MS + day * DAY_MS, name, Some(&format!(r#"{{"name":"{name}","tags":["{name}"]}}"#)))
}

impl World {
    pub async fn erase(&self, key: &str) {
        let key_hashes = ErasedKeyHash::pack([ErasedKeyHash::of(self.topic, key.as_bytes())]);
        self.submit(Request::EraseKeys(EraseKeys { topic: self.topic, key_hashes, keys: 1, ..Default::default() }))
            .await;
    }

    /// The table's objects that have `wanted` in their bytes, or in a page or a manifest once that is decompressed.
    async fn objects_with(&self, wanted: impl AsRef<[u8]>) -> Vec<String> {
        let ((store, version), wanted, mut found) = (self.newest().await, wanted.as_ref(), Vec::new());
        let has = |bytes: &[u8]| bytes.windows(wanted.len()).any(|window| window == wanted);
        let has_in_page = |file: SerializedFileReader<Bytes>| {
            (0..file.num_row_groups()).map(|index| file.get_row_group(index).unwrap()).any(|group| {
                let columns = (0..group.num_columns()).map(|index| group.get_column_page_reader(index).unwrap());
                columns.flatten().any(|page| has(page.unwrap().buffer()))
            })
        };
        for key in store.store().list(store.key("").trim_end_matches('/'), "").await.unwrap() {
            let bytes = store.store().get(&key).await.unwrap().unwrap();
            let entries = match key.contains("manifests/manifest-") {
                true => decode_manifest(&bytes, store.url(), version.stored.metadata.partitioning()).unwrap(),
                false => Vec::new(),
            };
            let has_in_bounds = entries.iter().any(|entry| has(entry.metrics.as_bytes()));
            if has(&bytes) || has_in_bounds || SerializedFileReader::new(bytes).is_ok_and(has_in_page) {
                found.push(key);
            }
        }
        found
    }

    /// Syncs three days of records one after another. The erased key has one on the first, and all on the last.
    async fn add_people(&self) {
        let crowd = (0..20).map(|at| person(0, &format!("p{at}"))).chain([person(0, SECRET)]);
        for rows in [Vec::from_iter(crowd), vec![person(1, "bob")], vec![person(2, SECRET)]] {
            self.write(0, &rows).await;
            self.sync().await;
        }
    }

    async fn assert_erased(&self, through: u64, rows: usize) {
        let (progress, found) = (self.state().await.progress, self.objects_with(SECRET).await);
        assert_eq!((progress.erased_through, self.rows().await.len(), found), (through, rows, Vec::new()));
    }
}

#[tokio::test(start_paused = true)]
async fn erased_rows_go_with_every_earlier_snapshot_even_if_they_are_replaced_or_the_log_has_dropped_them() {
    for is_upsert in [false, true] {
        let world = World::new(1, |definition| definition.is_upsert = is_upsert).await;
        world.add_people().await;
        let (mut rows, files) = (world.rows().await, world.files().await);
        assert_eq!(files[0].deletes.is_some(), is_upsert);
        assert!(world.objects_with(SECRET).await.iter().any(|key| key.ends_with(".avro")));
        world.trim(0, 22).await;
        world.erase(SECRET).await;
        let summary = world.sync().await;
        assert_eq!((summary.erased_rows, summary.rewritten_files, summary.commits), (2, 1, 1));
        world.assert_erased(1, 21).await;
        rows.retain(|row| row.key.as_deref() != Some(SECRET));
        assert_eq!((world.rows().await, &world.files().await[1]), (rows, &files[1]));
        assert_eq!((world.report().await.snapshots, world.objects_with("siltlog.contents").await.len()), (1, 1));
        assert_eq!(world.sync().await.commits, 0);

        world.write(0, &[person(0, SECRET)]).await;
        world.sync().await;
        world.erase("bob").await;
        assert_eq!((world.sync().await.erased_rows, world.rows().await.len()), (1, 21));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_only_old_snapshots_have_leaves_no_bound_and_no_hash() {
    let world = World::new(1, |definition| (definition.is_upsert, definition.is_ordered_by_time) = (true, true)).await;
    // The second key has a schema, and never has a row.
    world.schemas.lock().push(r#""string""#);
    let typed = "\0\0\0\0\x01\x0atyped";
    world.write(0, &[person(0, SECRET), person(1, "bob")]).await;
    world.sync().await;
    world.write(0, &[SECRET, typed, "carol"].map(|key| row(PAST_MS + 5 * DAY_MS, key, None))).await;
    world.sync().await;
    world.trim(0, 5).await;
    let hash = |key: &str| ErasedKeyHash::of(world.topic, key.as_bytes()).prefix().to_le_bytes();
    for key in [SECRET, "typed"] {
        assert_eq!(world.objects_with(hash(key)).await.len(), 1);
        world.erase(key).await;
        assert_eq!((world.sync().await.erased_rows, world.objects_with(hash(key)).await), (0, Vec::new()));
    }
    world.assert_erased(2, 1).await;
    // Only the tombstone that was not erased still outranks an older record.
    world.write(0, &[SECRET, typed, "carol"].map(|key| row(PAST_MS, key, Some("{}")))).await;
    world.sync().await;
    assert_eq!(Vec::from_iter(world.rows().await.into_iter().filter_map(|row| row.key)), ["bob", SECRET, typed]);
}

#[tokio::test(start_paused = true)]
async fn an_erasure_is_reported_only_once_the_old_files_have_been_deleted() {
    let world = World::new(1, |_| {}).await;
    world.add_people().await;
    world.erase(SECRET).await;
    let (syncer, client) = world.syncer(SyncOptions::for_command(64 << 20)).await;
    client.inject(|kind, _| (kind == RequestKind::Delete).then_some(Fault::Refuse));
    syncer.sync(world.table).await.unwrap_err();
    assert_eq!((world.rows().await.len(), world.state().await.progress.erased_through), (21, 0));
    world.sync().await;
    world.assert_erased(1, 21).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_applies_an_erasure_long_before_the_next_sync_and_is_then_idle() {
    let world = World::new(1, |definition| definition.settings.every_ms = 3_600_000).await;
    world.add_people().await;
    let (node, client) = world.syncer(SyncOptions::for_node(64 << 20)).await;
    let story = async {
        sleep(Duration::from_secs(60)).await;
        let started = Instant::now();
        world.erase(SECRET).await;
        while world.state().await.progress.erased_through == 0 {
            assert!(started.elapsed() < Duration::from_secs(5));
            sleep(Duration::from_millis(100)).await;
        }
        sleep(Duration::from_secs(60)).await;
        let puts = || client.store.meter().usage(RequestKind::Put).requests;
        let before = puts();
        sleep(Duration::from_secs(2 * 3600)).await;
        assert_eq!(puts(), before);
    };
    tokio::select! { () = node.run_forever() => unreachable!(), () = story => {} }
    world.assert_erased(1, 21).await;
}

#[tokio::test(start_paused = true)]
async fn a_table_whose_topic_is_deleted_or_purged_applies_an_erasure() {
    for purge in [false, true] {
        let world = World::new(1, upsert).await;
        world.add_people().await;
        world.erase(SECRET).await;
        world.submit(Request::DeleteTopic(DeleteTopic { topic: world.topic, purge })).await;
        assert_eq!(world.manifest.snapshot().any_topic(world.topic).is_none(), purge);
        world.sync().await;
        world.assert_erased(1, 21).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_outside_the_store_that_is_adopted_applies_the_erasures_that_came_meanwhile() {
    let folder = tempfile::tempdir().unwrap();
    let location = Some(format!("file://{}", folder.path().canonicalize().unwrap().display()));
    let mut world = World::new(1, |definition| definition.location = location).await;
    world.add_people().await;
    let earlier = world.state().await.definition;
    world.submit(Request::DeleteTable(DeleteTable { table: world.table, keep_files: true })).await;
    world.erase(SECRET).await;
    world.table = 3.into();
    let definition = TableDefinition { id: world.table, predecessor: Some(earlier.id), ..earlier };
    world.submit(Request::CreateTable(CreateTable { definition })).await;
    world.sync().await;
    world.assert_erased(1, 21).await;
}

#[tokio::test(start_paused = true)]
async fn a_table_that_is_stuck_on_its_registry_applies_an_erasure_by_the_keys_that_it_decoded() {
    let world = World::new(1, upsert).await;
    world.schemas.lock().push(r#""string""#);
    let write =
        async |name: &str| world.write(0, &[row(PAST_MS, &format!("\0\0\0\0\x01\x0a{name}"), Some("{}"))]).await;
    write(SECRET).await;
    write("bobby").await;
    world.sync().await;
    world.trim(0, 2).await;
    write("carol").await;
    world.schemas.lock()[0] = r#""bytes""#;
    world.erase(SECRET).await;
    assert!(world.try_sync().await.unwrap_err().to_string().contains("schema 1 is not the one"));
    world.assert_erased(1, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_table_with_rows_that_a_restored_log_lacks_loses_those_of_an_erased_key_and_stays_stopped() {
    let (original, restored) = (World::new(1, |_| {}).await, World::new(1, |_| {}).await);
    original.add_people().await;
    restored.write(0, &[person(0, "p0")]).await;
    let (from, to) = (original.manifest.store(), restored.manifest.store());
    for key in from.list("tables", "").await.unwrap() {
        to.upload(&key, &[from.get(&key).await.unwrap().unwrap()]).await.unwrap();
    }
    restored.erase(SECRET).await;
    assert!(restored.try_sync().await.unwrap_err().to_string().contains("no longer has at the same offsets"));
    restored.assert_erased(1, 21).await;
    assert_eq!(restored.state().await.progress.offsets, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_table_with_a_damaged_file_reports_no_erasure_until_it_is_rebuilt() {
    let world = World::new(1, |_| {}).await;
    world.add_people().await;
    world.manifest.store().upload(&world.files().await[1].key, &[Bytes::from("damaged")]).await.unwrap();
    world.erase(SECRET).await;
    assert!(world.try_sync().await.unwrap_err().to_string().contains("table rebuild"));
    assert_eq!(world.state().await.progress.erased_through, 0);
    world.submit(Request::RebuildTable(RebuildTable { table: world.table })).await;
    world.sync().await;
    world.assert_erased(1, 21).await;
}
