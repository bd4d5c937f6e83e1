//! The counts and bounds of a file's columns, by which engines skip files.
//!
//! Invariant: a bound that is given holds for every value in the file. Where that is in doubt the bound is left out,
//! which only costs a read.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::Statistics;
use serde_json::Value;

use super::avro::{AvroReader, AvroWriter, list, map_by_column, optional};
use super::{Malformed, Schema};

/// A file's metrics, encoded as they are in a manifest. A table keeps those of all its files in memory, where decoded
/// maps would take several times the space.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Metrics(Arc<[u8]>);

#[derive(Default)]
struct ColumnMetrics {
    /// The number of values, with nulls.
    values: u64,
    nulls: Option<u64>,
    bounds: Option<[Vec<u8>; 2]>,
}

/// A value in the form in which it is ordered.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Bound<'a> {
    Number(i128),
    Bytes(&'a [u8]),
}

/// Only this many columns have metrics, beside Siltlog's own, so that a wide table's manifests stay small.
const MAX_COLUMNS: usize = 100;
const OWN_PREFIX: &str = "_kafka_";
const OWN_COLUMNS: [&str; 7] =
    ["_rest", "_value", "_tombstone", "_far_timestamp", "_schema_id", "_schema_name", "_change"];
/// Bounds are cut to this many characters or bytes.
const BOUND_LENGTH: usize = 16;

impl Metrics {
    /// Takes the metrics of the columns of `schema` from a Parquet file's footer.
    pub fn of_data_file(footer: &ParquetMetaData, schema: &Schema) -> Self {
        let leaves = footer.file_metadata().schema_descr().columns().iter();
        let leaves = leaves.map(|leaf| leaf.self_type().get_basic_info()).enumerate();
        let leaves = BTreeMap::from_iter(leaves.filter(|(_, info)| info.has_id()).map(|(at, info)| (info.id(), at)));
        let mut columns = BTreeMap::new();
        for (rank, column) in schema.scalar_columns().into_iter().enumerate() {
            let is_own = column.root.starts_with(OWN_PREFIX) || OWN_COLUMNS.contains(&column.root);
            if let Some(&leaf) = leaves.get(&column.id).filter(|_| is_own || rank < MAX_COLUMNS) {
                let chunks = Vec::from_iter(footer.row_groups().iter().map(|group| group.column(leaf)));
                columns.insert(column.id, ColumnMetrics::of(&chunks, column.kind));
            }
        }
        let starts = footer.row_groups().iter().filter_map(|group| Some(group.columns().first()?.byte_range().0));
        Self::encode(&columns, starts.collect())
    }

    /// The metrics of a position delete file. Engines that do not know `referenced_data_file` learn from the equal
    /// bounds of the path that it applies to one data file.
    pub fn of_delete_file(data_url: &str, rows: u64) -> Self {
        let path = ColumnMetrics { values: rows, nulls: Some(0), bounds: Some([data_url.into(), data_url.into()]) };
        Self::encode(&[(super::deletes::PATH_ID, path)].into(), Vec::new())
    }

    /// The fields of a manifest that the encoded bytes fill.
    pub(super) fn avro_fields() -> [Value; 8] {
        [
            optional(108, "column_sizes", map_by_column(117, "long")),
            optional(109, "value_counts", map_by_column(119, "long")),
            optional(110, "null_value_counts", map_by_column(121, "long")),
            optional(137, "nan_value_counts", map_by_column(138, "long")),
            optional(125, "lower_bounds", map_by_column(126, "bytes")),
            optional(128, "upper_bounds", map_by_column(129, "bytes")),
            optional(131, "key_metadata", "bytes"),
            optional(132, "split_offsets", list(133, "long")),
        ]
    }

    fn encode(columns: &BTreeMap<i32, ColumnMetrics>, split_offsets: Vec<u64>) -> Self {
        let mut out = AvroWriter::default();
        out.null();
        for count_of in [|column: &ColumnMetrics| Some(column.values), |column: &ColumnMetrics| column.nulls] {
            let counts = columns.iter().filter_map(|(id, column)| Some((*id, count_of(column)?)));
            out.some().array(counts, |out, (id, count)| {
                out.long(id);
                out.count(count);
            });
        }
        out.null();
        for side in 0..2 {
            let bounds = columns.iter().filter_map(|(id, column)| Some((*id, &column.bounds.as_ref()?[side])));
            out.some().array(bounds, |out, (id, bound)| {
                out.long(id);
                out.bytes(bound);
            });
        }
        out.null();
        match split_offsets.is_empty() {
            true => out.null(),
            false => out.some().array(split_offsets, AvroWriter::count),
        }
        Self(out.0.into())
    }

    pub(super) fn read(input: &mut AvroReader) -> Result<Self, Malformed> {
        let all = input.0;
        ColumnMetrics::find(input, 0)?;
        Ok(Self(all[..all.len() - input.0.len()].into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns how many of a column's values are not null, if that is known.
    pub fn value_count(&self, id: i32) -> Option<u64> {
        let column = self.column(id);
        column.values.checked_sub(column.nulls?)
    }

    /// Returns the bounds of a column of integers, dates or timestamps.
    pub fn long_bounds(&self, id: i32) -> Option<RangeInclusive<i64>> {
        let [lower, upper] = self.bounds(id)?.map(|bytes| match bytes.len() {
            4 => bytes.try_into().ok().map(i32::from_le_bytes).map(i64::from),
            _ => bytes.try_into().ok().map(i64::from_le_bytes),
        });
        Some(lower?..=upper?)
    }

    /// Returns a column's lower and upper bound, in Iceberg's binary form.
    pub fn bounds(&self, id: i32) -> Option<[Vec<u8>; 2]> {
        self.column(id).bounds
    }

    fn column(&self, id: i32) -> ColumnMetrics {
        ColumnMetrics::find(&mut AvroReader(&self.0), id).expect("the bytes were checked when they were read")
    }
}

impl ColumnMetrics {
    fn of(chunks: &[&ColumnChunkMetaData], kind: &str) -> Self {
        let nulls = |chunk: &ColumnChunkMetaData| chunk.statistics()?.null_count_opt();
        let with_values = chunks.iter().filter(|chunk| nulls(chunk) != Some(chunk.num_values() as u64));
        let ranges: Option<Vec<_>> = with_values.map(|chunk| Bound::range_of(chunk.statistics()?, kind)).collect();
        let bounds = ranges.and_then(|ranges| {
            let (lowers, uppers): (Vec<_>, Vec<_>) = ranges.into_iter().unzip();
            Some([lowers.iter().min()?.encode(kind, false)?, uppers.iter().max()?.encode(kind, true)?])
        });
        Self {
            values: chunks.iter().map(|chunk| chunk.num_values() as u64).sum(),
            nulls: chunks.iter().map(|chunk| nulls(chunk)).sum(),
            bounds,
        }
    }

    /// Reads a file's encoded metrics to their end, and returns those of one column.
    fn find(input: &mut AvroReader, id: i32) -> Result<Self, Malformed> {
        fn in_map<'a, T>(
            input: &mut AvroReader<'a>,
            id: i32,
            read: fn(&mut AvroReader<'a>) -> Result<T, Malformed>,
        ) -> Result<Option<T>, Malformed> {
            let mut found = None;
            if input.is_some()? {
                input.array(|input| {
                    let (key, value) = (input.number::<i32>()?, read(input)?);
                    if key == id {
                        found = Some(value);
                    }
                    Ok(())
                })?;
            }
            Ok(found)
        }
        let mut count = || in_map::<u64>(input, id, AvroReader::number);
        let [_sizes, values, nulls, _nans] = [count()?, count()?, count()?, count()?];
        let (lower, upper) = (in_map(input, id, AvroReader::bytes)?, in_map(input, id, AvroReader::bytes)?);
        if input.is_some()? {
            return Err("a file is encrypted");
        }
        if input.is_some()? {
            input.array(|input| input.long().map(drop))?;
        }
        let bounds = lower.zip(upper).map(|(lower, upper)| [lower.into(), upper.into()]);
        Ok(Self { values: values.unwrap_or(0), nulls, bounds })
    }
}

impl<'a> Bound<'a> {
    /// Returns the least and the greatest value of a column chunk.
    fn range_of(statistics: &'a Statistics, kind: &str) -> Option<(Self, Self)> {
        fn numbers<'a, T: Copy + Into<i128>>(min: Option<&T>, max: Option<&T>) -> Option<(Bound<'a>, Bound<'a>)> {
            Some((Bound::Number((*min?).into()), Bound::Number((*max?).into())))
        }
        let of_bytes = |bytes: &'a [u8]| match kind.starts_with("decimal") {
            true => from_twos_complement(bytes).map(Self::Number),
            false => Some(Self::Bytes(bytes)),
        };
        match statistics {
            Statistics::Boolean(range) => numbers(range.min_opt(), range.max_opt()),
            Statistics::Int32(range) => numbers(range.min_opt(), range.max_opt()),
            Statistics::Int64(range) => numbers(range.min_opt(), range.max_opt()),
            Statistics::ByteArray(_) | Statistics::FixedLenByteArray(_) => {
                Some((of_bytes(statistics.min_bytes_opt()?)?, of_bytes(statistics.max_bytes_opt()?)?))
            }
            // A footer does not say whether there are NaNs. Its range leaves them out, though engines order them above
            // every number.
            Statistics::Float(_) | Statistics::Double(_) | Statistics::Int96(_) => None,
        }
    }

    /// Returns the bound in Iceberg's binary form for a value of type `kind`.
    fn encode(&self, kind: &str, is_upper: bool) -> Option<Vec<u8>> {
        match (self, kind) {
            (Self::Number(number), "boolean") => Some(vec![*number as u8]),
            (Self::Number(number), "int" | "date") => Some((*number as i32).to_le_bytes().into()),
            (Self::Number(number), "long" | "timestamp" | "timestamptz") => Some((*number as i64).to_le_bytes().into()),
            (Self::Number(number), _) => {
                let sign_bits = if *number < 0 { number.leading_ones() } else { number.leading_zeros() };
                Some(number.to_be_bytes()[(sign_bits as usize - 1) / 8..].into())
            }
            (Self::Bytes(bytes), "string") => {
                let next = |last: char| (last..=char::MAX).nth(1);
                shorten(str::from_utf8(bytes).ok()?.chars().collect(), is_upper, next)
                    .map(|characters| String::from_iter(characters).into())
            }
            (Self::Bytes(bytes), _) => shorten(bytes.to_vec(), is_upper, |last| last.checked_add(1)),
        }
    }
}

/// Cuts a bound short. A prefix sorts before the whole, so an upper bound's last unit is raised, if any can be.
fn shorten<T>(mut units: Vec<T>, is_upper: bool, next: impl Fn(T) -> Option<T>) -> Option<Vec<T>> {
    let is_cut = units.len() > BOUND_LENGTH;
    units.truncate(BOUND_LENGTH);
    if is_cut && is_upper {
        let raised = std::iter::from_fn(|| units.pop()).find_map(next)?;
        units.push(raised);
    }
    Some(units)
}

fn from_twos_complement(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first().filter(|_| bytes.len() <= 16)?;
    Some(rest.iter().fold(i128::from(*first as i8), |number, byte| number << 8 | i128::from(*byte)))
}
