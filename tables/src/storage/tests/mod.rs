//! Stories about a table's files, on a bucket whose requests fail as a test says.

mod commits;
mod sweeps;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use parquet::arrow::ArrowWriter;
use siltlog_export::Partitioning;
use siltlog_store::faulty::{Bucket, Client};
use siltlog_store::{Access, OpenOptions, Store};

use super::*;
use crate::iceberg::{Operation, Schema};

const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
const OPTIONS: OpenOptions = OpenOptions { access: Access::Create, instance_credentials: false };

/// A process that commits to a table, and the last version that it knows.
struct Owner {
    table: TableStore,
    current: Option<TableVersion>,
    snapshot_retention_ms: i64,
}

impl Owner {
    async fn on(store: &Store, name: &str) -> Self {
        let table = TableStore::open(store, name, None, OPTIONS).await.unwrap().with_volume_size(4);
        let mut owner = Self { table, current: None, snapshot_retention_ms: DAY_MS };
        owner.refresh().await;
        owner
    }

    async fn join(bucket: &Bucket, seed: u64) -> (Self, Client) {
        let client = bucket.client(seed);
        (Self::on(&client.store, "t").await, client)
    }

    async fn refresh(&mut self) {
        if let Some(stored) = self.table.newest(0).await.unwrap() {
            self.current = Some(self.table.load(stored, self.current.take()).await.unwrap());
        }
    }

    fn current(&self) -> &TableVersion {
        self.current.as_ref().unwrap()
    }

    fn keys(&self) -> Vec<String> {
        self.current().files().map(|file| file.key.clone()).collect()
    }

    /// Begins an attempt, and uploads a file of three rows for each of `days`.
    async fn write(&self, days: &[i64]) -> (Attempt, TableChange) {
        let (store, mut last_column_id) = (self.table.store(), 0);
        let attempt = Attempt::new(self.current.as_ref(), store.host());
        let schema = Schema::default().evolve(&rows_of(0).schema(), &mut last_column_id);
        let mut added = Vec::new();
        for day in days {
            let (rows, period) = (rows_of(*day), Partitioning::Day.period(day * DAY_MS));
            let columns = Arc::new(schema.add_ids_to(&rows.schema()));
            let mut writer = ArrowWriter::try_new(Vec::new(), columns.clone(), None).unwrap();
            writer.write(&RecordBatch::try_new(columns, rows.columns().into()).unwrap()).unwrap();
            let (footer, key) = (writer.finish().unwrap(), self.table.data_key(&attempt, Partitioning::Day, period));
            store.upload(&key, &[writer.inner().clone().into()]).await.unwrap();
            added.push(DataFile::new(key, period, writer.inner().len() as u64, &footer, &schema, &attempt));
        }
        let change = TableChange {
            operation: Some(Operation::Append),
            table_uuid: 1,
            partitioning: Partitioning::Day,
            schema,
            last_column_id,
            added,
            removed: Vec::new(),
            deletes: Vec::new(),
            properties: BTreeMap::new(),
            summary: BTreeMap::new(),
            now: store.host().now(),
            snapshot_retention_ms: self.snapshot_retention_ms,
            forgets_snapshots: false,
        };
        (attempt, change)
    }

    async fn commit(&mut self, (attempt, change): (Attempt, TableChange)) -> Result<(), TableError> {
        self.current = Some(self.table.commit(self.current.as_ref(), &attempt, change).await?);
        Ok(())
    }

    async fn append(&mut self, days: &[i64]) {
        self.change(days, |_| {}).await;
    }

    async fn change(&mut self, days: &[i64], adjust: impl FnOnce(&mut TableChange)) {
        let (attempt, mut change) = self.write(days).await;
        adjust(&mut change);
        self.commit((attempt, change)).await.unwrap();
    }

    /// Replaces all the files with one.
    async fn rewrite(&mut self) {
        let removed = self.keys();
        self.change(&[0], |change| (change.operation, change.removed) = (Some(Operation::Replace), removed)).await;
    }

    async fn delete_rows(&mut self, key: &str, positions: &[u32]) {
        let (attempt, mut change) = self.write(&[]).await;
        let (file, positions) = (self.current().file(key).unwrap(), positions.iter().collect());
        change.deletes.push((key.into(), self.table.write_deletes(&attempt, file, &positions).await.unwrap()));
        self.commit((attempt, TableChange { operation: Some(Operation::Delete), ..change })).await.unwrap();
    }

    async fn sweep(&self) -> SweepSummary {
        self.table.sweep(self.current(), &[]).await.unwrap()
    }

    async fn list(&self, folder: &str) -> Vec<String> {
        self.table.store().list(&self.table.key(folder), "").await.unwrap()
    }

    async fn hint(&self) -> Option<bytes::Bytes> {
        self.table.store().get(&self.table.key(names::HINT_PATH)).await.unwrap()
    }

    /// Asserts that every snapshot of the newest version can be read, with all its files.
    async fn assert_whole(&self) {
        let stored = self.table.newest(0).await.unwrap().unwrap();
        for snapshot in &stored.metadata.snapshots {
            for file in self.table.files_of(&stored, snapshot).await.unwrap() {
                assert_eq!(self.table.store().size(&file.key).await.unwrap(), Some(file.size_bytes), "{}", file.key);
                if let Some(deletes) = &file.deletes {
                    self.table.read_deletes(deletes).await.unwrap();
                }
            }
        }
    }
}

fn rows_of(day: i64) -> RecordBatch {
    let times = TimestampMicrosecondArray::from(vec![day * DAY_MS * 1000; 3]).with_timezone("UTC");
    let numbers = Int64Array::from(vec![Some(day), None, Some(day + 5)]);
    RecordBatch::try_from_iter([("_kafka_timestamp", Arc::new(times) as ArrayRef), ("n", Arc::new(numbers))]).unwrap()
}

async fn pass(span_ms: i64) {
    tokio::time::advance(std::time::Duration::from_millis(span_ms as u64)).await;
}
