//! Writes a file that is at the destination again, under its own name, with other columns.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use super::Outlet;
use super::file::File;
use crate::ExportError;
use crate::destination::{StoredFile, StoredGroup};
use crate::table::{Counts, RowGroup};

impl Outlet {
    /// The new file takes the old one's place at once, and has the same records in the same order.
    pub async fn rewrite(self: &Arc<Self>, old: &StoredFile) -> Result<Counts, ExportError> {
        let encode = async |index| {
            let (group, outlet) = (old.group(index).await?, self.clone());
            self.destination.host().offload(move || outlet.encode_again(group)).await
        };
        let mut groups =
            futures_util::stream::iter(0..old.metadata().num_row_groups()).map(encode).buffered(self.shape.workers);
        let (mut file, mut counts) = (File::new(self, self.next_key(self.partitioning.period(0)))?, Counts::default());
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

    /// Blocks. Gives several row groups if this one was written with more memory than there is now.
    fn encode_again(&self, group: StoredGroup) -> Result<Vec<RowGroup>, ExportError> {
        let (mut rows, mut groups, mut size_bytes) = (self.encoder.begin_rows(), Vec::new(), 0);
        group.for_each(|partition, offset, record| {
            if size_bytes >= self.shape.group_bytes || rows.value_count() >= self.shape.group_values {
                groups.push(std::mem::replace(&mut rows, self.encoder.begin_rows()).finish()?);
                size_bytes = 0;
            }
            size_bytes += record.max_encoded_bytes();
            rows.push(partition, offset, record);
            Ok(())
        })?;
        groups.push(rows.finish()?);
        Ok(groups)
    }
}
