//! Reads a Parquet file: the records of one of our exports, or the rows of any other as JSON objects.

mod hidden_types;
mod int96;
mod json;
mod limits;
mod pages;

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use arrow_array::{RecordBatch, StructArray};
use indicatif::ProgressBar;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::ParquetMetaDataReader;
use siltlog_export::RowReader;

use self::json::JsonEncoder;
use self::limits::SizeEstimate;
use self::pages::PageSource;
use super::input::{InputEntry, Seekable};

/// A Parquet input that has been checked, and can be read any number of times.
pub struct ParquetFile {
    pages: PageSource,
    metadata: ArrowReaderMetadata,
    rows: RowDecoder,
    /// For each row group, how many rows are decoded at once.
    batch_rows: Vec<usize>,
    progress: ProgressBar,
    /// The file's metadata says that it is an export, but its columns are not those that the metadata describes.
    pub is_edited_export: bool,
}

/// How the file's rows become entries.
enum RowDecoder {
    Exported(Box<RowReader>),
    Json(JsonEncoder),
}

impl ParquetFile {
    /// Reads the footer, and refuses a codec or a type that cannot be read, and a decompression bomb.
    pub fn open(file: Seekable, memory_bytes: usize, progress: ProgressBar) -> Result<Self> {
        let pages = PageSource::new(file, memory_bytes);
        let footer = ParquetMetaDataReader::new().parse_and_finish(&pages);
        let footer = std::sync::Arc::new(footer.context("it begins as Parquet, and its footer cannot be read")?);
        let SizeEstimate { batch_rows, may_be_bomb } = limits::estimate(&pages, &footer, memory_bytes)?;
        // The writer's own Arrow schema is ignored, since it would only add more representations of the same values.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let reader = RowReader::of(&footer);
        let is_edited_export = matches!(reader, Some(Err(_)));
        let (metadata, rows) = match reader.and_then(Result::ok) {
            Some(reader) => (ArrowReaderMetadata::try_new(footer, options)?, RowDecoder::Exported(Box::new(reader))),
            None => {
                hidden_types::check(&footer)?;
                let metadata = int96::choose_units(&pages, ArrowReaderMetadata::try_new(footer, options)?)?;
                let encoder = JsonEncoder::of_rows(metadata.schema().fields(), metadata.parquet_schema())?;
                (metadata, RowDecoder::Json(encoder))
            }
        };
        let mut file = Self { pages, metadata, rows, batch_rows, progress: ProgressBar::hidden(), is_edited_export };
        if may_be_bomb {
            file.check_growth()?;
        }
        Ok(Self { progress, ..file })
    }

    /// Decodes the whole file, and fails as soon as it has grown too much.
    fn check_growth(&mut self) -> Result<()> {
        let (pages, mut decoded_bytes) = (self.pages.clone(), 0);
        let count = |entry: InputEntry<'_>| {
            decoded_bytes += match entry {
                InputEntry::Text(json) => json.len(),
                InputEntry::Exported { record, .. } => record.max_encoded_bytes(),
                InputEntry::Waiting => 0,
            } as u64;
            limits::check_growth(&pages, decoded_bytes).map(ControlFlow::Continue)
        };
        self.for_each(count).map(drop)
    }

    /// Whether it is an export whose values were decoded with schemas, and so do not come back as they were stored.
    pub fn has_decoded_values(&self) -> bool {
        matches!(&self.rows, RowDecoder::Exported(reader) if reader.has_decoded_values())
    }

    pub fn is_export(&self) -> bool {
        matches!(self.rows, RowDecoder::Exported(_))
    }

    pub fn for_each(
        &mut self,
        mut visit: impl FnMut(InputEntry<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        for (index, group) in self.metadata.metadata().row_groups().iter().enumerate() {
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.pages.clone(), self.metadata.clone());
            let mut row_count = 0;
            for batch in builder.with_row_groups(vec![index]).with_batch_size(self.batch_rows[index]).build()? {
                let batch = batch?;
                row_count += batch.num_rows() as i64;
                self.progress
                    .inc(group.compressed_size() as u64 * batch.num_rows() as u64 / group.num_rows().max(1) as u64);
                if self.rows.for_each(batch, &mut visit)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            ensure!(row_count == group.num_rows(), "a row group has {row_count} rows, not {}", group.num_rows());
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl RowDecoder {
    fn for_each(
        &mut self,
        batch: RecordBatch,
        visit: &mut impl FnMut(InputEntry<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut flow = ControlFlow::Continue(());
        match self {
            Self::Exported(reader) => reader.for_each(&batch, |partition, offset, record| {
                if flow.is_continue() {
                    flow = visit(InputEntry::Exported { partition, offset, record })?;
                }
                anyhow::Ok(())
            })?,
            Self::Json(encoder) => {
                let (row_count, rows, mut json) = (batch.num_rows(), StructArray::from(batch), Vec::new());
                for row in 0..row_count {
                    json.clear();
                    encoder.write(&rows, row, &mut json)?;
                    if visit(InputEntry::Text(&json))?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
            }
        }
        Ok(flow)
    }
}
