//! Works out from a Parquet file's footer and dictionaries how large its rows are once decoded.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::Length;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::Pages;
use crate::terminal::size;

/// What the footer says of a file's size once it is decoded.
pub struct Estimate {
    /// For each row group, how many rows may be decoded at once.
    pub batch_rows: Vec<usize>,
    /// Only decoding it can tell.
    pub may_be_bomb: bool,
}

/// The decoded size of some columns. A dictionary's long entry takes its whole length in each row that has it.
#[derive(Default)]
struct DecodedSize {
    least_bytes: u64,
    most_bytes: u64,
}

/// Sorted and sparse columns shrink far more than text does, so this is far above the limit for gzip.
const MAX_RATIO: u64 = 10_000;
/// Up to this size, any ratio passes.
const FREE_BYTES: u64 = 256 << 20;
/// What a value takes beside its bytes: an offset, its levels, and its punctuation in JSON.
const VALUE_BYTES: u64 = 8;
/// A column chunk this small is not worth a read to learn its dictionary's longest entry.
const SMALL_CHUNK_BYTES: u64 = 1024;
const MAX_BATCH_ROWS: u64 = 1024;

pub fn check_growth(pages: &Pages, decoded_bytes: u64) -> Result<()> {
    ensure!(
        decoded_bytes <= FREE_BYTES.max(pages.len().saturating_mul(MAX_RATIO)),
        "it grows over {MAX_RATIO} times when decoded, which is taken for a decompression bomb; if it is none, have \
         DuckDB pipe in its rows as JSON"
    );
    Ok(())
}

pub fn estimate(pages: &Pages, footer: &ParquetMetaData, memory_bytes: usize) -> Result<Estimate> {
    let (mut batch_rows, mut least_bytes, mut most_bytes, memory_bytes) = (Vec::new(), 0u64, 0u64, memory_bytes as u64);
    for group in footer.row_groups() {
        let (row_count, mut decoded) = (group.num_rows().max(1) as u64, DecodedSize::default());
        for column in group.columns() {
            decoded.add(pages, column, row_count).with_context(|| format!("its column {}", column.column_path()))?;
        }
        least_bytes = least_bytes.saturating_add(decoded.least_bytes);
        most_bytes = most_bytes.saturating_add(decoded.most_bytes);
        check_growth(pages, least_bytes)?;
        let row_bytes = decoded.least_bytes / row_count;
        ensure!(row_bytes <= memory_bytes / 4, "its rows take {} each, over a quarter of --memory", size(row_bytes));
        batch_rows
            .push((memory_bytes / 32 / (decoded.most_bytes / row_count).max(1)).clamp(1, MAX_BATCH_ROWS) as usize);
    }
    Ok(Estimate { batch_rows, may_be_bomb: check_growth(pages, most_bytes).is_err() })
}

impl DecodedSize {
    fn add(&mut self, pages: &Pages, column: &ColumnChunkMetaData, row_count: u64) -> Result<()> {
        match column.compression() {
            Compression::BROTLI(_) => bail!("it is compressed with Brotli, which produce does not read"),
            Compression::LZO => bail!("it is compressed with LZO, which produce does not read"),
            _ => {}
        }
        let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
        // The library panics on these.
        ensure!(start >= 0 && column.compressed_size() >= 0, "the footer gives it a place before the file's start");
        let (value_count, plain_bytes) = (column.num_values().max(0) as u64, column.uncompressed_size().max(0) as u64);
        let null_count = column.statistics().and_then(|statistics| statistics.null_count_opt());
        let has_dictionary =
            column.encodings().any(|one| matches!(one, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY));
        let (shortest, longest) = match column.column_type() {
            Type::FIXED_LEN_BYTE_ARRAY => (0, column.column_descr().type_length().max(0) as u64),
            Type::BYTE_ARRAY if has_dictionary && plain_bytes <= SMALL_CHUNK_BYTES => (0, plain_bytes),
            Type::BYTE_ARRAY if has_dictionary => entry_lengths(pages, column, row_count)?,
            _ => (0, 0),
        };
        let base_bytes = value_count.saturating_mul(VALUE_BYTES).saturating_add(plain_bytes);
        let with_entries = |count: u64, length: u64| base_bytes.saturating_add(count.saturating_mul(length));
        let present_count = null_count.map_or(0, |null_count| value_count.saturating_sub(null_count));
        self.least_bytes = self.least_bytes.saturating_add(with_entries(present_count, shortest));
        let name_bytes: usize = column.column_path().parts().iter().map(String::len).sum();
        self.most_bytes = self.most_bytes.saturating_add(with_entries(value_count, longest + name_bytes as u64));
        Ok(())
    }
}

/// The lengths of the shortest and the longest entry in a column's dictionary.
fn entry_lengths(pages: &Pages, column: &ColumnChunkMetaData, row_count: u64) -> Result<(u64, u64)> {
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
