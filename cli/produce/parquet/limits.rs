//! Works out from a Parquet file's footer and dictionaries how large its rows are once decoded.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::Length;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::PageSource;
use crate::terminal::size;

/// What the footer says of a file's size once it is decoded.
pub struct SizeEstimate {
    /// For each row group, how many rows may be decoded at once.
    pub batch_rows: Vec<usize>,
    /// The upper bound on the decoded size is over the limit, so only decoding the file can tell whether it is a bomb.
    pub may_be_bomb: bool,
}

/// Bounds on the decoded size of some columns. A long dictionary entry takes its whole length in each row that has it.
#[derive(Default)]
struct DecodedSize {
    min_bytes: u64,
    max_bytes: u64,
}

/// A file that grows more than this is taken for a bomb. Sorted and sparse columns shrink far more than text does, so
/// this is far above the limit for gzip.
const MAX_RATIO: u64 = 10_000;
/// Up to this decoded size, any ratio is accepted.
const UNCHECKED_BYTES: u64 = 256 << 20;
/// What a value takes beside its bytes: an offset, its levels, and its punctuation in JSON.
const VALUE_OVERHEAD_BYTES: u64 = 8;
/// A column chunk this small is not worth a read to learn its dictionary's longest entry.
const SMALL_CHUNK_BYTES: u64 = 1024;
const MAX_BATCH_ROWS: u64 = 1024;

/// Fails if `decoded_bytes` is so much larger than the file that it looks like a decompression bomb.
pub fn check_growth(pages: &PageSource, decoded_bytes: u64) -> Result<()> {
    ensure!(
        decoded_bytes <= UNCHECKED_BYTES.max(pages.len().saturating_mul(MAX_RATIO)),
        "it grows over {MAX_RATIO} times when decoded, which is taken for a decompression bomb; if it is none, have \
         DuckDB pipe in its rows as JSON"
    );
    Ok(())
}

/// Chooses batch sizes that fit in memory. Fails if the file is certainly a bomb, or if its rows are too large.
pub fn estimate(pages: &PageSource, footer: &ParquetMetaData, memory_bytes: usize) -> Result<SizeEstimate> {
    let (mut batch_rows, mut min_bytes, mut max_bytes, memory_bytes) = (Vec::new(), 0u64, 0u64, memory_bytes as u64);
    for group in footer.row_groups() {
        let (row_count, mut decoded) = (group.num_rows().max(1) as u64, DecodedSize::default());
        for column in group.columns() {
            decoded.add(pages, column, row_count).with_context(|| format!("its column {}", column.column_path()))?;
        }
        min_bytes = min_bytes.saturating_add(decoded.min_bytes);
        max_bytes = max_bytes.saturating_add(decoded.max_bytes);
        check_growth(pages, min_bytes)?;
        let row_bytes = decoded.min_bytes / row_count;
        ensure!(row_bytes <= memory_bytes / 4, "its rows take {} each, over a quarter of --memory", size(row_bytes));
        batch_rows.push((memory_bytes / 32 / (decoded.max_bytes / row_count).max(1)).clamp(1, MAX_BATCH_ROWS) as usize);
    }
    Ok(SizeEstimate { batch_rows, may_be_bomb: check_growth(pages, max_bytes).is_err() })
}

impl DecodedSize {
    fn add(&mut self, pages: &PageSource, column: &ColumnChunkMetaData, row_count: u64) -> Result<()> {
        match column.compression() {
            Compression::BROTLI(_) => bail!("it is compressed with Brotli, which produce does not read"),
            Compression::LZO => bail!("it is compressed with LZO, which produce does not read"),
            _ => {}
        }
        let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
        // The library panics on a negative position or size.
        ensure!(start >= 0 && column.compressed_size() >= 0, "the footer gives it a place before the file's start");
        let (value_count, plain_bytes) = (column.num_values().max(0) as u64, column.uncompressed_size().max(0) as u64);
        let null_count = column.statistics().and_then(|statistics| statistics.null_count_opt());
        let has_dictionary = column
            .encodings()
            .any(|encoding| matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY));
        let (shortest, longest) = match column.column_type() {
            Type::FIXED_LEN_BYTE_ARRAY => (0, column.column_descr().type_length().max(0) as u64),
            Type::BYTE_ARRAY if has_dictionary && plain_bytes <= SMALL_CHUNK_BYTES => (0, plain_bytes),
            Type::BYTE_ARRAY if has_dictionary => entry_lengths(pages, column, row_count)?,
            _ => (0, 0),
        };
        let base_bytes = value_count.saturating_mul(VALUE_OVERHEAD_BYTES).saturating_add(plain_bytes);
        let with_entries = |count: u64, length: u64| base_bytes.saturating_add(count.saturating_mul(length));
        let present_count = null_count.map_or(0, |null_count| value_count.saturating_sub(null_count));
        self.min_bytes = self.min_bytes.saturating_add(with_entries(present_count, shortest));
        let name_bytes: usize = column.column_path().parts().iter().map(String::len).sum();
        self.max_bytes = self.max_bytes.saturating_add(with_entries(value_count, longest + name_bytes as u64));
        Ok(())
    }
}

/// The lengths of the shortest and the longest entry in a column's dictionary.
fn entry_lengths(pages: &PageSource, column: &ColumnChunkMetaData, row_count: u64) -> Result<(u64, u64)> {
    let mut reader = SerializedPageReader::new(Arc::new(pages.clone()), column, row_count as usize, None)?;
    let Some(Page::DictionaryPage { buf, .. }) = reader.get_next_page()? else { return Ok((0, 0)) };
    let (mut rest, mut shortest, mut longest) = (&buf[..], u64::MAX, 0);
    while let Some((length, after)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes(*length);
        (shortest, longest) = (shortest.min(length.into()), longest.max(length.into()));
        rest = after.get(length as usize..).unwrap_or_default();
    }
    Ok((shortest.min(longest), longest))
}
