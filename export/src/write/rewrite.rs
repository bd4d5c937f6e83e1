//! Writes the rows of stored files into one new file, which may have other columns and fewer rows.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;

use super::file::StagedFile;
use super::row_groups::RowGroups;
use super::{TableWriter, WrittenFiles};
use crate::ExportError;
use crate::stored::{StoredFile, StoredRowGroup};
use crate::table::{EncodedRowGroup, Period, Row};

/// A file whose rows are rewritten, except for those at the `skipped` positions.
pub struct RewriteInput {
    pub file: StoredFile,
    pub skipped: Arc<RoaringBitmap>,
}

/// Takes a stored row, and passes on what is to be written in its place, if anything.
pub type RowEdit =
    dyn Fn(Row<'_>, &mut dyn FnMut(Row<'_>) -> Result<(), ExportError>) -> Result<(), ExportError> + Send + Sync;

/// What a rewrite does beside giving rows the writer's columns.
#[derive(Clone)]
pub struct RewriteOptions {
    pub period: Period,
    pub edit: Option<Arc<RowEdit>>,
    /// A large row group that already has the writer's columns is copied as it is, and its records are not decoded
    /// again.
    pub copies_row_groups: bool,
    /// How many row groups are read and encoded at once.
    pub workers: usize,
}

/// Row groups that are handled together. Each is given by its input and its index there.
enum RewriteJob {
    Copy(usize, usize),
    Encode(Vec<(usize, usize)>),
}

enum RewrittenRows {
    Copied(StoredRowGroup),
    Encoded(Vec<EncodedRowGroup>),
}

/// A stored row group counts as full if its records would be a full one at this ratio of compression. It is higher than
/// is usual, so that a full row group that compresses well is not encoded again by every rewrite.
const HIGH_COMPRESSION_RATIO: usize = 16;

impl TableWriter {
    /// Stages one file with the rows of `inputs`, in their order. It stages none if rows are left out and none remain.
    /// The counts of the result cover copied row groups only in their number of rows.
    pub async fn rewrite(
        self: &Arc<Self>,
        inputs: &[RewriteInput],
        options: &RewriteOptions,
    ) -> Result<WrittenFiles, ExportError> {
        let run = async |job: RewriteJob| match job {
            RewriteJob::Copy(input, index) => inputs[input].file.row_group(index).await.map(RewrittenRows::Copied),
            RewriteJob::Encode(parts) => {
                let mut groups = Vec::new();
                for (input, index) in parts {
                    groups.push((inputs[input].file.row_group(index).await?, inputs[input].skipped.clone()));
                }
                let (table, edit) = (self.clone(), options.edit.clone());
                let encoded = self.target.store().host().offload(move || table.reencode(groups, edit.as_deref()));
                encoded.await.map(RewrittenRows::Encoded)
            }
        };
        let mut jobs =
            futures_util::stream::iter(self.plan_rewrite(inputs, options)).map(run).buffered(options.workers);
        let (mut file, mut written) = (StagedFile::new(self, options.period)?, WrittenFiles::default());
        while let Some(rows) = jobs.try_next().await? {
            match rows {
                RewrittenRows::Copied(group) => {
                    written.counts.rows += group.row_count();
                    file.copy(&group).await?;
                }
                RewrittenRows::Encoded(groups) => {
                    for group in groups.into_iter().filter(|group| group.counts.rows > 0) {
                        file.add(group.columns).await?;
                        written.counts.merge(group.counts);
                    }
                }
            }
        }
        let stored_rows: u64 = inputs.iter().map(|input| input.file.row_count()).sum();
        let skipped_rows: u64 = inputs.iter().map(|input| input.skipped.len()).sum();
        assert!(options.edit.is_some() || written.counts.rows + skipped_rows == stored_rows, "a rewrite has lost rows");
        if written.counts.rows > 0 || stored_rows == 0 {
            let (key, size_bytes) = file.finish(()).await?;
            (written.files, written.size_bytes) = (vec![key], size_bytes);
        }
        Ok(written)
    }

    /// Stages a file that has the columns and the rows of `stored`, except for those at the `removed` positions, even
    /// if that leaves no row. Returns its key. Only the row groups that lose rows are encoded again.
    pub async fn copy_without(
        &self,
        stored: &StoredFile,
        removed: Arc<RoaringBitmap>,
        period: Period,
    ) -> Result<String, ExportError> {
        let (mut file, mut kept_rows) = (StagedFile::like(self, period, stored.metadata())?, 0);
        for index in 0..stored.metadata().num_row_groups() {
            let positions = stored.positions(index);
            if removed.contains_range(positions.clone()) {
                continue;
            }
            let mut group = stored.row_group(index).await?;
            if removed.range_cardinality(positions) > 0 {
                let removed = removed.clone();
                group = self.target.store().host().offload(move || group.without(&removed)).await?;
            }
            kept_rows += group.row_count();
            file.copy(&group).await?;
        }
        assert_eq!(kept_rows + removed.len(), stored.row_count(), "a copy has lost rows");
        Ok(file.finish(()).await?.0)
    }

    /// Joins small row groups, since engines are slow on many of them.
    fn plan_rewrite(&self, inputs: &[RewriteInput], options: &RewriteOptions) -> Vec<RewriteJob> {
        let full_bytes = (self.limits.row_group_bytes / HIGH_COMPRESSION_RATIO) as i64;
        let (mut jobs, mut job_bytes) = (Vec::new(), 0);
        for (at, RewriteInput { file, skipped }) in inputs.iter().enumerate() {
            let can_copy = options.copies_row_groups
                && options.edit.is_none()
                && skipped.is_empty()
                && self.encoder.has_columns_of(file.metadata());
            for (index, group) in file.metadata().row_groups().iter().enumerate() {
                let size_bytes = group.compressed_size();
                match jobs.last_mut() {
                    _ if can_copy && size_bytes >= full_bytes / 2 => jobs.push(RewriteJob::Copy(at, index)),
                    Some(RewriteJob::Encode(parts)) if job_bytes + size_bytes <= full_bytes => {
                        parts.push((at, index));
                        job_bytes += size_bytes;
                    }
                    _ => {
                        jobs.push(RewriteJob::Encode(vec![(at, index)]));
                        job_bytes = size_bytes;
                    }
                }
            }
        }
        jobs
    }

    /// Decodes row groups and encodes them with the new columns. One becomes several if it was written with more memory
    /// than this run has. This blocks.
    fn reencode(
        &self,
        stored: Vec<(StoredRowGroup, Arc<RoaringBitmap>)>,
        edit: Option<&RowEdit>,
    ) -> Result<Vec<EncodedRowGroup>, ExportError> {
        let mut groups = RowGroups::new(self, self.limits.row_group_bytes);
        for (group, skipped) in stored {
            let mut positions = group.first_position()..;
            group.for_each(|row| match edit {
                _ if positions.next().is_some_and(|position| skipped.contains(position)) => Ok(()),
                Some(edit) => edit(row, &mut |row| groups.push(row)),
                None => groups.push(row),
            })?;
        }
        groups.finish()
    }
}
