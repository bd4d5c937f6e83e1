//! The harness for the tests of syncing. It runs the real writer and syncer on one bucket, in virtual time and under a
//! clock that the test moves.

mod columns;
mod debezium;
mod erasure;
mod node;
mod restored;
mod upkeep;
mod upserts;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use siltlog_export::limits::ExportLimits;
use siltlog_export::stored::StoredFile;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::schemas::SchemaType;
use siltlog_metadata::tables::{AlterTable, CreateTable, Table, TableDefinition, TablePartitioning, TableSettings};
use siltlog_metadata::{CreateTopic, Offset, Request, TableId, TopicId, TopicRef, Trim};
use siltlog_records::decode::{FoundSchema, SchemaCatalog, SchemaKey};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, START_MS};
use siltlog_store::{Access, Host};
use siltlog_writer::{IncomingBatch, Writer, WriterOptions};

use crate::identity::open_location;
use crate::storage::{DataFile, TableVersion};
use crate::*;

const DAY_MS: i64 = 86_400_000;
/// A midnight, some years before the clock starts.
const PAST_MS: i64 = 19_000 * DAY_MS;

/// Limits so small that a few dozen records fill the row buffers, row groups, upload parts and slices of keys.
const TINY_LIMITS: ExportLimits = ExportLimits {
    workers: 2,
    job_bytes: 400,
    jobs_ahead: 2,
    reader_bytes: 4000,
    row_buffer_bytes: 1500,
    row_group_bytes: 600,
    row_group_values: 400,
    open_periods: 1,
    upload_bytes: 8000,
    part_bytes: 6000,
    file_bytes: 1 << 20,
    file_column_chunks: 1 << 20,
    key_sort_bytes: 1200,
    latest_offsets_bytes: 1 << 20,
    unavailable_values_bytes: 1 << 20,
};

/// A log with one topic, and a table of it.
struct World {
    bucket: Bucket,
    clock_ms: Arc<AtomicI64>,
    seeds: AtomicU64,
    manifest: Manifest,
    writer: Writer,
    topic: TopicId,
    table: TableId,
    sizes: TableSizes,
    /// The Avro schemas of the table's registry, whose ids are 1 and up.
    schemas: Arc<Mutex<Vec<&'static str>>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    partition: u32,
    offset: i64,
    timestamp_ms: i64,
    key: Option<String>,
    value: Option<String>,
}

fn row(timestamp_ms: i64, key: &str, value: Option<&str>) -> Row {
    Row { partition: 0, offset: -1, timestamp_ms, key: Some(key.into()), value: value.map(Into::into) }
}

fn upsert(definition: &mut TableDefinition) {
    definition.is_upsert = true;
}

impl World {
    async fn new(partitions: u32, define: impl FnOnce(&mut TableDefinition)) -> Self {
        let (bucket, clock_ms) = (Bucket::default(), Arc::new(AtomicI64::new(START_MS)));
        let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Create) };
        let manifest = Manifest::open(client(&bucket, &clock_ms, 0).store, options).await.unwrap();
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, 64 << 20));
        let sizes = TableSizes { limits: Some(TINY_LIMITS), ..SyncOptions::for_command(0).sizes };
        let (topic, table, seeds, schemas) = (1.into(), 2.into(), 1.into(), Arc::default());
        let world = Self { bucket, clock_ms, seeds, manifest, writer, topic, table, sizes, schemas };
        let config = Default::default();
        world.submit(Request::CreateTopic(CreateTopic { topic, name: "t".into(), partitions, config })).await;
        let mut definition = TableDefinition {
            id: table,
            name: "t".into(),
            topic,
            store_url: store_url(world.manifest.store()),
            registry: Some("http://127.0.0.1/registry".into()),
            settings: TableSettings { every_ms: 10_000, snapshot_retention_ms: DAY_MS, ..TableSettings::default() },
            ..TableDefinition::default()
        };
        define(&mut definition);
        world.submit(Request::CreateTable(CreateTable { definition })).await;
        world
    }

    async fn submit(&self, request: Request) {
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    async fn state(&self) -> Table {
        self.manifest.sync().await.unwrap().any_table(self.table).unwrap().clone()
    }

    async fn alter(&self, change: impl FnOnce(&mut TableSettings)) {
        let based_on = self.state().await.definition.settings;
        let mut settings = based_on.clone();
        change(&mut settings);
        self.submit(Request::AlterTable(AlterTable { table: self.table, settings, based_on })).await;
    }

    async fn trim(&self, partition: u32, offset: i64) {
        self.submit(Request::Trim(Trim { topic: self.topic, cuts: vec![(partition, Offset(offset)).into()] })).await;
    }

    fn advance_clock(&self, by_ms: i64) {
        self.clock_ms.fetch_add(by_ms, SeqCst);
    }

    /// Writes the rows as one batch, and returns them with their partitions and offsets.
    async fn write(&self, partition: u32, rows: &[Row]) -> Vec<Row> {
        let records = rows.iter().map(|row| {
            let [key, value] = [&row.key, &row.value].map(|text| text.as_deref().map(str::as_bytes));
            Record { timestamp_ms: row.timestamp_ms, key, value, headers: Vec::new() }
        });
        let base_offset = self.write_records(partition, &Vec::from_iter(records)).await;
        (base_offset.0..).zip(rows).map(|(offset, row)| Row { partition, offset, ..row.clone() }).collect()
    }

    async fn write_records(&self, partition: u32, records: &[Record<'_>]) -> Offset {
        let mut builder = BatchBuilder::default();
        records.iter().for_each(|record| builder.push(record));
        let incoming =
            IncomingBatch { topic: TopicRef::Id(self.topic), partition, batch: builder.finish(Codec::None, None) };
        let receipt = self.writer.stream().append(vec![incoming], self.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap().base_offset
    }

    /// Writes JSON values, each under a key of its own, and syncs.
    async fn add(&self, values: &[&str]) -> SyncSummary {
        let key = || self.seeds.fetch_add(1, SeqCst).to_string();
        self.write(0, &Vec::from_iter(values.iter().map(|value| row(PAST_MS, &key(), Some(value))))).await;
        self.sync().await
    }

    /// Starts a process that syncs, with a client of its own.
    async fn syncer(&self, options: SyncOptions) -> (TableSyncer, Client) {
        let client = client(&self.bucket, &self.clock_ms, self.seeds.fetch_add(1, SeqCst));
        let manifest_options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Write) };
        let manifest = Manifest::open(client.store.clone(), manifest_options).await.unwrap();
        let schemas = self.schemas.clone();
        let open_registry: Arc<OpenRegistry> = Arc::new(move |_| {
            let texts = schemas.lock().clone();
            Ok(SchemaCatalog::new(move |key| {
                let found = (1..).zip(&texts).find(|(id, text)| SchemaKey::Id(*id) == key && !text.is_empty());
                let (kind, dependencies) = (SchemaType::Avro, Vec::new());
                Ok(found.map(|(id, text)| FoundSchema { id: Some(id), kind, text: text.to_string(), dependencies }))
            }))
        });
        let options = SyncOptions { sizes: self.sizes, open_registry: Some(open_registry), ..options };
        (TableSyncer::new(manifest, options), client)
    }

    async fn try_sync(&self) -> Result<SyncSummary, TableError> {
        self.syncer(SyncOptions::for_command(64 << 20)).await.0.sync(self.table).await
    }

    async fn sync(&self) -> SyncSummary {
        self.try_sync().await.unwrap()
    }

    async fn newest(&self) -> (TableStore, TableVersion) {
        let definition = self.state().await.definition;
        let store = open_location(self.manifest.store(), &definition, Access::Read, false).await.unwrap();
        let version = store.load(store.newest(0).await.unwrap().unwrap(), None).await.unwrap();
        (store, version)
    }

    async fn files(&self) -> Vec<DataFile> {
        self.newest().await.1.files().cloned().collect()
    }

    /// The table's rows as records, sorted. It checks that the table's own counts agree with them.
    async fn rows(&self) -> Vec<Row> {
        let ((store, version), mut rows) = (self.newest().await, Vec::new());
        for file in version.files() {
            let mut deleted = Default::default();
            if let Some(deletes) = &file.deletes {
                deleted = store.read_deletes(deletes).await.unwrap();
            }
            let (stored, mut positions) = (StoredFile::open_immutable(store.store(), &file.key).await.unwrap(), 0..);
            for index in 0..stored.metadata().num_row_groups() {
                let read = stored.row_group(index).await.unwrap().for_each(|row| {
                    let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                    let (partition, offset, record) = (row.partition, row.offset.0, row.record);
                    let (timestamp_ms, key, value) = (record.timestamp_ms, text(record.key), text(record.value));
                    if !deleted.contains(positions.next().unwrap()) {
                        rows.push(Row { partition, offset, timestamp_ms, key, value });
                    }
                    Ok(())
                });
                read.unwrap();
            }
        }
        assert_eq!(self.report().await.progress.rows, rows.len() as u64);
        rows.sort();
        rows
    }

    /// The rows' values as JSON, in the order of their offsets.
    async fn values(&self) -> Value {
        self.rows().await.iter().map(|row| row.value.as_ref()?.parse::<Value>().ok()).collect()
    }

    async fn report(&self) -> TableReport {
        report(self.manifest.store(), &self.state().await, false).await.unwrap()
    }

    /// The names and types of the columns for the values' fields.
    async fn columns(&self) -> String {
        let mut columns = self.report().await.columns;
        columns.retain(|(name, _)| {
            !name.starts_with("_kafka_") && !["_rest", "_value", "_tombstone"].contains(&&name[..])
        });
        Vec::from_iter(columns.iter().map(|(name, kind)| format!("{name} {kind}"))).join(", ")
    }

    async fn column_id(&self, name: &str) -> i32 {
        self.newest().await.1.stored.metadata.schema().id_of(name).unwrap()
    }
}

fn client(bucket: &Bucket, clock_ms: &Arc<AtomicI64>, seed: u64) -> Client {
    let clock_ms = clock_ms.clone();
    bucket.client_on(Host::simulated(seed, move || clock_ms.load(SeqCst)))
}
