//! Writes a table's data files, from the log and from other data files.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use parquet::file::metadata::ParquetMetaData;
use roaring::RoaringBitmap;
use siltlog_export::stored::StoredFile;
use siltlog_export::table::{RowCounts, RowDecoding};
use siltlog_export::write::{FileTarget, RewriteInput, RewriteOptions, RowEdit, TableWriter};
use siltlog_export::{ExportError, Partitioning, Period};
use siltlog_store::Store;

use super::{Draft, Turn};
use crate::iceberg::Schema;
use crate::storage::{Attempt, DataFile};
use crate::upsert::DeletedRows;
use crate::{TableError, TableStore};

/// Writes the data files of one draft, with that draft's columns.
pub(crate) struct FileWriter {
    pub writer: Arc<TableWriter>,
    target: Arc<TableTarget>,
    workers: usize,
}

/// Data files of one period that become a single file.
pub(crate) struct RewriteJob {
    pub files: Vec<DataFile>,
    pub edit: Option<Arc<RowEdit>>,
}

/// Puts files straight under their keys, since no reader finds a file until a manifest names it.
struct TableTarget {
    store: TableStore,
    attempt: Attempt,
    partitioning: Partitioning,
    schema: Schema,
    written: Mutex<Vec<DataFile>>,
}

const PARALLEL_FOOTERS: usize = 16;

impl Turn<'_> {
    pub fn file_writer(&self, draft: &Draft, decoding: RowDecoding) -> Result<FileWriter, TableError> {
        let (columns, kind, limits) = (&draft.contents.columns, draft.identity.kind, self.lane.limits);
        let target = Arc::new(TableTarget {
            store: self.store.clone(),
            attempt: draft.attempt.clone(),
            partitioning: kind.partitioning,
            schema: columns.published_schema(kind.order.is_some()),
            written: Mutex::default(),
        });
        let writer = TableWriter::new(target.clone(), columns.encoder()?, decoding, kind.partitioning, limits);
        Ok(FileWriter { writer, target, workers: limits.workers })
    }
}

impl FileWriter {
    /// Runs the jobs, which leave out the rows that are deleted. Unless `copies_row_groups`, every record is decoded
    /// again.
    pub async fn rewrite(
        &self,
        jobs: &[RewriteJob],
        deleted: &DeletedRows,
        copies_row_groups: bool,
    ) -> Result<RowCounts, TableError> {
        let store = &self.target.store;
        let open = async |file: &DataFile| {
            let skipped: Arc<RoaringBitmap> = deleted.of(store, file).await?;
            Ok::<_, TableError>(RewriteInput {
                file: StoredFile::open_immutable(store.store(), &file.key).await?,
                skipped,
            })
        };
        // Either the jobs or one job's row groups run side by side, so the memory is the same.
        let workers = (self.workers / jobs.len().max(1)).max(1);
        let run = async |RewriteJob { files, edit }: &RewriteJob| {
            let inputs = futures_util::stream::iter(files).map(&open).buffered(PARALLEL_FOOTERS);
            let options = RewriteOptions { period: files[0].period, edit: edit.clone(), copies_row_groups, workers };
            Ok::<_, TableError>(self.writer.rewrite(&inputs.try_collect::<Vec<_>>().await?, &options).await?.counts)
        };
        let (mut runs, mut counts) =
            (futures_util::stream::iter(jobs).map(run).buffered(self.workers), RowCounts::default());
        while let Some(more) = runs.try_next().await? {
            counts.merge(more);
        }
        Ok(counts)
    }

    /// The files that have been written. Their uploads must all have succeeded.
    pub fn finish(self) -> Vec<DataFile> {
        let mut files = std::mem::take(&mut *self.target.written.lock());
        files.sort_by(|a, b| (a.period, &a.key).cmp(&(b.period, &b.key)));
        files
    }
}

impl FileTarget for TableTarget {
    fn store(&self) -> &Store {
        self.store.store()
    }

    fn next_key(&self, period: Period) -> String {
        self.store.data_key(&self.attempt, self.partitioning, period)
    }

    fn uploads_folder(&self) -> String {
        self.store.uploads_folder()
    }

    fn on_file(&self, key: &str, period: Period, size_bytes: u64, metadata: &ParquetMetaData) {
        self.written.lock().push(DataFile::new(key.into(), period, size_bytes, metadata, &self.schema, &self.attempt));
    }
}

/// Words an error of export's pipeline for the user of a table, who has other flags and other ways out.
pub(crate) fn for_table(error: TableError, name: &str) -> TableError {
    let rebuild = format!("run `siltlog table rebuild {name}`");
    let error = match error {
        TableError::Export(error) => error,
        TableError::Missing { .. } | TableError::Damaged { .. } => {
            return TableError::Refused(format!("{error}, or {rebuild}"));
        }
        error => return error,
    };
    TableError::Refused(match error {
        ExportError::HistoryDiverged { partition, offset } => format!(
            "it has rows that the topic no longer has at the same offsets, such as offset {offset} of partition \
             {partition}. A store that is restored from a backup gives out offsets twice. To follow the topic as it is \
             now, {rebuild}; to keep these rows, create another table"
        ),
        ExportError::OtherRegistry { id } => format!(
            "the registry's schema {id} is not the one that its rows were decoded with. Put that schema back, or {rebuild}"
        ),
        ExportError::Unreadable { key, cause } => {
            format!("cannot read {key}: {cause}. Put a whole copy there, or {rebuild}")
        }
        ExportError::Registry(why) => format!("cannot read schemas from the registry: {why}"),
        ExportError::Destination(error) => return TableError::Store(error),
        other => return TableError::Export(other),
    })
}
