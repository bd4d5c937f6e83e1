//! A table's settings, size and lag, as `siltlog table` and the HTTP API show them. The field names are part of the
//! product's interface.

use std::sync::Arc;

use serde::Serialize;
use siltlog_manifest::Manifest;
use siltlog_metadata::tables::{Table, TableProgress};
use siltlog_metadata::{Offset, State, TableId, TopicId};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

use super::location::table_url;
use super::{TableAdminError, TableOrder, TablePeriod, find_table, lag};
use crate::{Admin, retry_if_collected};

/// What the log's state knows of a table.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct TableSummary {
    pub name: String,
    #[schema(value_type = String)]
    pub id: TableId,
    /// The topic's present name, or its last one.
    pub topic: String,
    #[schema(value_type = String)]
    pub topic_id: TopicId,
    /// Whether the topic is deleted or purged. The table can still be queried.
    pub topic_deleted: bool,
    pub location: String,
    /// Whether the table keeps only the latest row of each key.
    pub upsert: bool,
    /// It is null unless the table upserts.
    pub order_by: Option<TableOrder>,
    pub partition_by: TablePeriod,
    /// How long a compactor lets new records gather before it commits them.
    pub every_ms: i64,
    /// How long rows are kept, by their timestamps. It is null if they are kept for ever.
    pub retention_ms: Option<i64>,
    /// How long a snapshot's files outlive it, for time travel and for queries that are running.
    pub keep_snapshots_ms: i64,
    /// The registry that schemas are read from. It is null for the built-in one.
    pub registry: Option<String>,
    /// The number of the table's newest metadata file. It is 0 before the first commit.
    pub version: u64,
    /// When that file was written, in milliseconds since 1970.
    pub committed_at: Option<i64>,
    pub rows: u64,
    pub data_files: u64,
    pub delete_files: u64,
    /// The size of the current snapshot's files.
    pub bytes: u64,
    /// The number of committed records in the topic that the table does not have yet.
    pub lag: u64,
    /// How long ago the oldest of those records was written. It is 0 if there are none.
    pub lag_seconds: f64,
    /// The number of records whose values are in `_value`, because they could not be given columns.
    pub raw_records: u64,
    /// The number of offsets that were removed from the topic before the table had read them.
    pub missed_offsets: u64,
    /// Why the table cannot go on. It is null if nothing is wrong.
    pub problem: Option<String>,
}

/// A table's summary, with what its own metadata adds.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct TableDescription {
    #[serde(flatten)]
    pub summary: TableSummary,
    /// The URL of the newest metadata file. It is null before the first commit, and if the table cannot be read.
    pub metadata_location: Option<String>,
    pub snapshots: usize,
    pub columns: Vec<ColumnReport>,
    /// The types that the table was told to give to fields. It is null if there are none.
    #[schema(value_type = Option<Object>)]
    pub schema: Option<serde_json::Value>,
    /// The number of records with no key that an upsert table has kept as rows.
    pub keyless_records: u64,
    pub warnings: Vec<String>,
    pub partitions: Vec<TablePartitionReport>,
}

/// One column of a table.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct ColumnReport {
    pub name: String,
    /// The column's type, as Iceberg names it.
    #[serde(rename = "type")]
    pub kind: String,
}

/// How far a table has read one partition of its topic.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct TablePartitionReport {
    pub partition: u32,
    #[schema(value_type = i64)]
    pub start_offset: Offset,
    /// The first offset that the table has not read.
    #[schema(value_type = i64)]
    pub next_offset: Offset,
    #[schema(value_type = i64)]
    pub end_offset: Offset,
    pub lag: u64,
    pub lag_seconds: f64,
}

impl Admin {
    /// Summarizes every table at the head, in the order of their names.
    pub async fn list_tables(&self, reader: &Reader) -> Result<Vec<TableSummary>, TableAdminError> {
        self.manifest.sync().await?;
        Ok(TableSummary::all(&self.manifest, reader).await?)
    }

    /// Describes a table. If its files cannot be read, that is reported as its problem and is no error, because this is
    /// where an operator looks to find out what is wrong.
    pub async fn describe_table(&self, reader: &Reader, name: &str) -> Result<TableDescription, TableAdminError> {
        self.manifest.sync().await?;
        let summarize = |state: Arc<State>| async move {
            let table = match find_table(&state, name) {
                Ok(table) => table,
                Err(error) => return Ok(Err(error)),
            };
            let (summary, partitions) = TableSummary::new(&self.manifest, reader, &state, table).await?;
            Ok(Ok((table.clone(), summary, partitions)))
        };
        let (table, summary, partitions) = retry_if_collected(&self.manifest, summarize).await??;
        let mut description = TableDescription {
            summary,
            metadata_location: None,
            snapshots: 0,
            columns: Vec::new(),
            schema: serde_json::from_str(&table.definition.settings.pins).ok(),
            keyless_records: 0,
            warnings: Vec::new(),
            partitions,
        };
        match siltlog_tables::report(self.manifest.store(), &table, self.instance_credentials).await {
            Ok(report) => {
                // The state is behind the table if an owner has died between its commit and its report.
                description.summary.set_progress(&report.progress);
                description.summary.location = report.location;
                description.metadata_location = report.metadata_location;
                description.snapshots = report.snapshots;
                description.columns =
                    Vec::from_iter(report.columns.into_iter().map(|(name, kind)| ColumnReport { name, kind }));
                description.keyless_records = report.keyless_records;
                description.warnings = report.warnings;
            }
            Err(error) => match &description.summary.problem {
                None => description.summary.problem = Some(error.to_string()),
                Some(problem) if *problem == error.to_string() => {}
                Some(_) => description.warnings.push(error.to_string()),
            },
        }
        Ok(description)
    }
}

impl TableSummary {
    /// Summarizes every table of the current state, in the order of their names. It reads none of the tables' files.
    pub async fn all(manifest: &Manifest, reader: &Reader) -> Result<Vec<Self>, ReadError> {
        Self::matching(manifest, reader, |_, _| true).await
    }

    /// Like [`Self::all`], for only the tables that are wanted.
    pub async fn matching(
        manifest: &Manifest,
        reader: &Reader,
        is_wanted: impl Fn(&State, &Table) -> bool + Copy,
    ) -> Result<Vec<Self>, ReadError> {
        let summarize = |state: Arc<State>| async move {
            let mut summaries = Vec::new();
            for table in Vec::from_iter(state.tables().filter(|table| is_wanted(&state, table))) {
                summaries.push(Self::new(manifest, reader, &state, table).await?.0);
            }
            summaries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(summaries)
        };
        retry_if_collected(manifest, summarize).await
    }

    async fn new(
        manifest: &Manifest,
        reader: &Reader,
        state: &State,
        table: &Table,
    ) -> Result<(Self, Vec<TablePartitionReport>), ReadError> {
        let (definition, settings) = (&table.definition, &table.definition.settings);
        let partitions = lag::of_partitions(reader, state, table, manifest.host().now_ms()).await?;
        let order = if definition.is_ordered_by_time { TableOrder::Time } else { TableOrder::Offset };
        let mut summary = Self {
            name: definition.name.clone(),
            id: definition.id,
            topic: state.any_topic(definition.topic).map_or(&*table.topic_name, |topic| &*topic.name).to_owned(),
            topic_id: definition.topic,
            topic_deleted: state.topic(definition.topic).is_none(),
            location: table_url(&siltlog_tables::store_url(manifest.store()), definition),
            upsert: definition.is_upsert,
            order_by: definition.is_upsert.then_some(order),
            partition_by: definition.partitioning().into(),
            every_ms: settings.every_ms,
            retention_ms: settings.retention_ms,
            keep_snapshots_ms: settings.snapshot_retention_ms,
            registry: definition.registry.clone(),
            version: 0,
            committed_at: None,
            rows: 0,
            data_files: 0,
            delete_files: 0,
            bytes: 0,
            lag: partitions.iter().map(|partition| partition.lag).sum(),
            lag_seconds: partitions.iter().map(|partition| partition.lag_seconds).fold(0.0, f64::max),
            raw_records: 0,
            missed_offsets: 0,
            problem: table.problem.clone(),
        };
        summary.set_progress(&table.progress);
        Ok((summary, partitions))
    }

    fn set_progress(&mut self, progress: &TableProgress) {
        self.version = progress.version;
        self.committed_at = (progress.version > 0).then_some(progress.committed_ms);
        self.rows = progress.rows;
        self.data_files = progress.data_files;
        self.delete_files = progress.delete_files;
        self.bytes = progress.bytes;
        self.raw_records = progress.raw_records;
        self.missed_offsets = progress.missed_offsets;
    }
}
