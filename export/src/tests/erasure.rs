//! Tests that a run removes the rows of erased records from a destination, and changes nothing else.

use bytes::Bytes;
use parquet::file::reader::{FileReader, SerializedFileReader};
use rand::prelude::*;
use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash};
use siltlog_records::decode::FoundSchema;
use siltlog_store::faulty::seeds;

use super::model::run_or_die;
use super::*;

/// Only the erased records have this in their keys, values and field names.
const SECRET: &str = "alice";

impl World {
    pub async fn erase(&self, key: &str) {
        let key_hashes = ErasedKeyHash::pack([ErasedKeyHash::of(self.topic, key.as_bytes())]);
        self.submit(Request::EraseKeys(EraseKeys { topic: self.topic, key_hashes, keys: 1, ..Default::default() }))
            .await;
    }

    async fn objects(&self) -> BTreeMap<String, Bytes> {
        let (store, mut objects) = (self.client(&self.target).store, BTreeMap::new());
        for key in self.keys("").await {
            objects.insert(key.clone(), store.get(&key).await.unwrap().unwrap());
        }
        objects
    }

    /// The objects that have `text` in their bytes, or in a page once it is decompressed.
    async fn objects_with(&self, text: &str) -> Vec<String> {
        let has = |bytes: &[u8]| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        let has_in_page = |file: SerializedFileReader<Bytes>| {
            (0..file.num_row_groups()).map(|index| file.get_row_group(index).unwrap()).any(|group| {
                let columns = (0..group.num_columns()).map(|index| group.get_column_page_reader(index).unwrap());
                columns.flatten().any(|page| has(page.unwrap().buffer()))
            })
        };
        let mut objects = self.objects().await;
        objects.retain(|_, bytes| has(bytes) || SerializedFileReader::new(bytes.clone()).is_ok_and(has_in_page));
        objects.into_keys().collect()
    }

    async fn ledger(&self) -> crate::ledger::Ledger {
        self.exporter().destination().newest_ledger().await.unwrap().unwrap()
    }

    /// Writes three days of records. The erased key has some on the first day, and all of those on the last.
    async fn write_people(&self) {
        let person = |day: i64, name: &str, number: i64| {
            let value = format!(r#"{{"name":"{name}","n":{number},"x":NaN,"tags":[{{"of":["{name}",null]}},{{}}]}}"#);
            row(PAST_MS + day * DAY_MS, name, Some(&value))
        };
        for partition in 0..2 {
            let names = (0..30).map(|at| if at % 7 == 3 { SECRET.into() } else { format!("p{at}") });
            self.write(partition, &Vec::from_iter(names.zip(0..).map(|(name, at)| person(0, &name, at)))).await;
        }
        self.write(0, &[person(1, "bob", 1), row(PAST_MS + DAY_MS, "carol", None), person(2, SECRET, 2)]).await;
    }
}

fn without(mut rows: Vec<Row>, key: &str) -> Vec<Row> {
    rows.retain(|row| row.key.as_deref() != Some(key));
    rows
}

#[tokio::test(start_paused = true)]
async fn erased_rows_go_in_every_mode_even_if_the_log_dropped_them_long_ago() {
    let modes = [
        options(),
        typed("{}"),
        ExportOptions { drift: DriftPolicy::KeepColumns, ..typed("{}") },
        ExportOptions { drift: DriftPolicy::AddColumns, ..typed("{}") },
        ExportOptions { prefix: Some("k_".parse().unwrap()), partitioning: Some(Partitioning::Hour), ..typed("{}") },
    ];
    for (options, is_trimmed) in modes.iter().flat_map(|options| [(options, false), (options, true)]) {
        let world = World::new(2, &[]).await;
        world.write_people().await;
        world.export(options).await.unwrap();
        let (rows, objects) = (world.rebuilt().await, world.objects().await);
        assert_eq!(world.objects_with(SECRET).await.len(), 2);
        if is_trimmed {
            world.trim(0, 33).await;
        }
        world.erase(SECRET).await;
        let dry = world.export(&ExportOptions { dry_run: true, ..options.clone() }).await.unwrap();
        assert_eq!((dry.erased_rows, dry.erased_files, &world.objects().await), (9, 2, &objects));

        let summary = world.export(options).await.unwrap();
        assert_eq!((summary.erased_rows, summary.erased_files, summary.rewritten_files), (9, 2, 0));
        assert_eq!((world.rebuilt().await, world.objects_with(SECRET).await), (without(rows, SECRET), Vec::new()));
        let after = world.objects().await;
        assert_eq!(objects.iter().filter(|(key, bytes)| !key.starts_with('_') && after[*key] == **bytes).count(), 1);
        assert_eq!(world.export(options).await.unwrap().erased_rows, 0);
        assert_eq!(world.objects().await, after);

        // A later record of the key is not erased, even by the search that another key's erasure makes.
        world.write(1, &[row(PAST_MS, SECRET, Some("{}"))]).await;
        world.export(options).await.unwrap();
        world.erase("bob").await;
        assert_eq!(world.export(options).await.unwrap().erased_rows, 1);
        assert_eq!(world.rebuilt().await.iter().filter(|row| row.key.as_deref() == Some(SECRET)).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_ledger_keeps_no_digest_of_an_erased_record_and_no_name_that_only_those_had() {
    let world = World::new(1, &[]).await;
    let records =
        [("a", r#"{"n":1.5,"by":{"alice":1}}"#), ("b", r#"{"by":{"alice":2}}"#), ("c", r#"{"n":2,"by":{"c":1}}"#)];
    world.write(0, &records.map(|(key, value)| row(PAST_MS, key, Some(value)))).await;
    for (key, keeps_name, offsets) in [("x", true, "012"), ("a", true, "12"), ("b", false, "2")] {
        world.export(&typed("{}")).await.unwrap();
        world.erase(key).await;
        world.export(&typed("{}")).await.unwrap();
        assert_eq!(!world.objects_with(SECRET).await.is_empty(), keeps_name);
        let history =
            serde_json::from_str::<serde_json::Value>(&world.ledger().await.to_json()).unwrap()["history"].take();
        assert_eq!(String::from_iter(history["last_records"]["0"].as_object().unwrap().keys().cloned()), offsets);
    }
    assert_eq!(world.ledger().await.contents.fields()[0].kind, table::ColumnType::Double);
}

#[tokio::test(start_paused = true)]
async fn a_table_of_latest_values_loses_the_row_even_if_it_cannot_be_made_afresh() {
    for is_trimmed in [false, true] {
        let (world, options) = (World::new(2, &[]).await, ExportOptions { latest_per_key: true, ..typed("{}") });
        world.write_people().await;
        world.export(&options).await.unwrap();
        let rows = world.rebuilt().await;
        world.erase("nobody").await;
        assert_eq!(world.export(&options).await.unwrap().files, 0);
        if is_trimmed {
            world.trim(0, 31).await;
        }
        world.erase(SECRET).await;
        match world.export(&options).await {
            Err(ExportError::TableRecordsRemoved(_)) => assert!(is_trimmed),
            outcome => assert_eq!((outcome.unwrap().erased_rows, is_trimmed), (1, false)),
        }
        assert_eq!((world.rebuilt().await, world.objects_with(SECRET).await), (without(rows, SECRET), Vec::new()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_only_the_files_have_is_found_by_its_json_with_or_without_the_registry() {
    let string = |_| {
        let (kind, text) = (siltlog_metadata::schemas::SchemaType::Avro, r#""string""#.into());
        Ok(Some(FoundSchema { id: Some(1), kind, text, dependencies: Vec::new() }))
    };
    let with_registry = |values| ExportOptions { values, registry: Some(SchemaCatalog::new(string)), ..options() };
    let cases = [
        (ValueMode::Auto, true, 1),
        (ValueMode::Auto, false, 1),
        (ValueMode::Raw, true, 1),
        (ValueMode::Raw, false, 0),
    ];
    for (values, has_registry, erased_rows) in cases {
        let world = World::new(1, &[]).await;
        world
            .write(0, &["alice", "bobby"].map(|name| row(PAST_MS, &format!("\0\0\0\0\x01\x0a{name}"), Some("{}"))))
            .await;
        world.export(&with_registry(values)).await.unwrap();
        world.trim(0, 2).await;
        world.erase(SECRET).await;
        let options = if has_registry { with_registry(values) } else { ExportOptions { values, ..options() } };
        let summary = world.export(&options).await.unwrap();
        assert_eq!((summary.erased_rows, world.objects_with(SECRET).await.is_empty()), (erased_rows, erased_rows == 1));
        assert_eq!(summary.warnings.concat().contains("compared them only as bytes"), erased_rows == 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_erasure_that_lands_during_a_run_is_applied_by_that_run() {
    let (world, options) = (World::new(2, &[]).await, typed("{}"));
    world.write_people().await;
    let exporter = world.exporter();
    let pause = (&exporter.target, RequestKind::Put, "_siltlog/runs");
    let summary = exporter.run_paused(&options, pause, world.erase(SECRET)).await.unwrap();
    assert_eq!((summary.records, summary.erased_rows, world.objects_with(SECRET).await), (63, 9, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_paused_in_one_erasure_puts_back_no_row_of_the_next() {
    let (world, options) = (World::new(2, &[]).await, typed("{}"));
    world.write_people().await;
    world.export(&options).await.unwrap();
    let rows = without(without(world.rebuilt().await, SECRET), "p0");
    world.erase("p0").await;
    let meanwhile = async {
        world.erase(SECRET).await;
        world.export(&options).await.unwrap();
    };
    let exporter = world.exporter();
    exporter.run_paused(&options, (&exporter.target, RequestKind::Put, "date="), meanwhile).await.unwrap();
    assert_eq!((world.rebuilt().await, world.objects_with(SECRET).await), (rows, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn killed_and_overlapping_runs_leave_nothing_of_the_records_and_lose_no_other() {
    for seed in seeds(0..12) {
        let (world, options, mut rng) = (World::new(2, &[]).await, options(), StdRng::seed_from_u64(seed));
        world.write_people().await;
        run_or_die(&world, &options, rng.random(), 1500).await;
        for key in ["p1", SECRET] {
            world.erase(key).await;
            let runs = [rng.random(), rng.random()].map(|seed| run_or_die(&world, &options, seed, 1500));
            futures_util::future::join_all(runs).await;
        }
        sleep(Duration::from_secs(1)).await;
        world.export(&options).await.unwrap();
        assert_eq!((world.rows().await.len(), world.objects_with(SECRET).await), (52, Vec::new()), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_was_away_during_an_erasure_loses_its_rows_when_it_is_back() {
    let world = World::new(2, &[]).await;
    world.write_people().await;
    world.export(&options()).await.unwrap();
    let (store, key) = (world.client(&world.target).store, world.objects_with(SECRET).await.remove(0));
    let file = store.get(&key).await.unwrap().unwrap();
    store.delete(std::slice::from_ref(&key)).await.unwrap();
    world.erase(SECRET).await;
    assert_eq!(world.export(&options()).await.unwrap().erased_rows, 1);
    store.upload(&key, &[file]).await.unwrap();
    assert_eq!(world.export(&options()).await.unwrap().erased_rows, 8);
}

#[tokio::test(start_paused = true)]
async fn an_erasure_whose_number_a_restored_store_gives_out_again_is_applied() {
    let (original, mut restored) = (World::new(1, &[]).await, World::new(1, &[]).await);
    for world in [&original, &restored] {
        world.write(0, &daily(0..30)).await;
    }
    original.export(&options()).await.unwrap();
    original.erase("k0").await;
    original.export(&options()).await.unwrap();
    restored.advance_clock(1000);
    restored.erase("k1").await;
    restored.target = original.target;
    assert_eq!((restored.export(&options()).await.unwrap().erased_rows, restored.rows().await.len()), (1, 28));
}
