//! Rewrites a file at the destination with other columns, under its own name.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use super::TableWriter;
use super::file::StagedFile;
use super::row_groups::RowGroups;
use crate::ExportError;
use crate::destination::{StoredFile, StoredRowGroup};
use crate::table::{EncodedRowGroup, RowCounts};

impl TableWriter {
    /// Replaces `old` atomically with a file that has the same records in the same order, and this writer's columns.
    pub async fn rewrite(self: &Arc<Self>, old: &StoredFile) -> Result<RowCounts, ExportError> {
        let encode = async |index| {
            let (group, table) = (old.row_group(index).await?, self.clone());
            self.destination.host().offload(move || table.reencode(group)).await
        };
        let mut groups =
            futures_util::stream::iter(0..old.metadata().num_row_groups()).map(encode).buffered(self.limits.workers);
        let (mut file, mut counts) =
            (StagedFile::new(self, self.next_key(self.partitioning.period(0)))?, RowCounts::default());
        while let Some(encoded) = groups.try_next().await? {
            for group in encoded {
                file.add(group.columns).await?;
                counts.merge(group.counts);
            }
        }
        let row_count = old.metadata().file_metadata().num_rows();
        assert_eq!(counts.rows as i64, row_count, "about to replace {} by a file with other rows", old.key);
        let (staged, _) = file.finish(()).await?;
        self.destination.replace(&self.attempt, &staged, &old.key).await?;
        Ok(counts)
    }

    /// Decodes a row group and encodes it with the new columns. It becomes several if it was written with more memory
    /// than this run has. This blocks.
    fn reencode(&self, group: StoredRowGroup) -> Result<Vec<EncodedRowGroup>, ExportError> {
        let mut groups = RowGroups::new(self, self.limits.row_group_bytes);
        group.for_each(|row| groups.push(row))?;
        groups.finish()
    }
}
