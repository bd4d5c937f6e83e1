//! The analysis pass, which comes before the pass that writes. It gathers statistics on the JSON fields and the types
//! that schemas declare, so that every file gets the same columns. It also counts each period's rows, so that a
//! period's file can be finished as soon as its last row has been read.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, Offset};
use siltlog_reader::Progress;
use siltlog_records::decode::{Declaration, JsonStyle, write_object};
use siltlog_records::json::{Document, Json, Kind, Parser};
use siltlog_segment::Record;

use crate::ExportError;
use crate::scan::{Accumulator, PartitionScope, ScanMode, TopicScanner};
use crate::stored::StoredFile;
use crate::table::{DeclaredTypes, FieldStats, Partitioning, Period, PinCheck, PinCounter};
use crate::table::{Row, RowDecoder, RowDecoding, RowValue, TypedRow};

/// What the analysis has learned about some records: what their fields hold, what their schemas declare, and how well
/// the pins fit.
pub struct Analysis {
    pub field_stats: FieldStats,
    pub declared: DeclaredTypes,
    pub pin_check: PinCheck,
    decoding: RowDecoding,
    /// The statistics leave out plain JSON, because those of an earlier analysis already have it.
    pub skips_plain_json: bool,
}

/// Analyzes one worker's share of the records. Its result is then merged into an [`Analysis`].
struct RowAnalyzer {
    decoder: RowDecoder,
    fields: FieldAnalyzer,
    declared: DeclaredTypes,
    /// The schemas of the last decoded value and key, whose types need not be merged again.
    last_row: Option<(Arc<Declaration>, bool)>,
    last_key: Option<Arc<Declaration>>,
    skips_plain_json: bool,
    text: Vec<u8>,
    parser: Parser,
}

struct FieldAnalyzer {
    field_stats: FieldStats,
    pin_counter: PinCounter,
}

/// Counts one worker's share of the rows by period, and analyzes their fields if that was asked for.
struct PeriodCounter {
    partitioning: Partitioning,
    rows: BTreeMap<Period, u64>,
    analyzer: Option<RowAnalyzer>,
}

/// Counts the rows of each period in `scope`, and adds their fields to `analysis` if there is one.
///
/// The counts are upper bounds: records may leave the log before they are written out, but none can be added.
pub async fn analyze_log(
    scanner: &TopicScanner<'_>,
    scope: &Arc<[PartitionScope]>,
    partitioning: Partitioning,
    mut analysis: Option<&mut Analysis>,
) -> Result<BTreeMap<Period, u64>, ExportError> {
    let mut rows = BTreeMap::new();
    let mut add_rows = |more: BTreeMap<Period, u64>| {
        more.into_iter().for_each(|(period, count)| *rows.entry(period).or_default() += count);
    };
    let mut pass = ("finding the columns", ScanMode::All);
    if analysis.is_none() {
        // No value has to be parsed, so an extent that lies within one period is counted from the index alone.
        pass = ("counting", ScanMode::Uncounted(partitioning));
        let single_period = |wanted: &PartitionScope, extent: &Extent| wanted.single_period(extent, partitioning);
        let add = |rows: &mut BTreeMap<Period, u64>, wanted: &PartitionScope, extent: &Extent| {
            single_period(wanted, extent).inspect(|period| *rows.entry(*period).or_default() += extent.totals.records);
        };
        let counted = scanner.fold_index(scope, |wanted, extent| single_period(wanted, extent).is_some(), add).await?;
        counted.into_iter().for_each(&mut add_rows);
    }
    let new_analyzer = analysis.as_deref().map(Analysis::analyzer_factory);
    let new_counter =
        move || PeriodCounter { partitioning, rows: BTreeMap::new(), analyzer: new_analyzer.as_ref().map(|new| new()) };
    let merge = async |counter: PeriodCounter| {
        add_rows(counter.rows);
        analysis.iter_mut().zip(counter.analyzer).for_each(|(analysis, analyzer)| analysis.add(analyzer));
        Ok(())
    };
    scanner.scan(pass, scope, &mut |_, _| Ok(()), new_counter, merge).await?;
    analysis.map_or(Ok(()), |analysis| analysis.decoding.check())?;
    Ok(rows)
}

/// Adds the records in the files `keys` to `analysis`.
///
/// Returns the files that must be rewritten even if the columns stay the same: those with records that can now be
/// decoded, and those of format 1 with values outside their columns, which format 2's rules may put into them.
pub async fn analyze_files(
    scanner: &TopicScanner<'_>,
    keys: &[String],
    open: impl AsyncFn(&str) -> Result<Option<StoredFile>, ExportError>,
    analysis: &mut Analysis,
) -> Result<Vec<String>, ExportError> {
    (scanner.on_progress)(Progress::Began { job: "reading the earlier files", total_bytes: None });
    let (host, new_analyzer, mut analyzed) = (scanner.manifest.host(), analysis.analyzer_factory(), Vec::new());
    let analyze = async |key: &String| {
        let (mut analyzer, mut is_outdated) = (new_analyzer(), false);
        if let Some(file) = open(key).await? {
            for index in 0..file.metadata().num_row_groups() {
                let group = file.row_group(index).await?;
                let read = move || {
                    let reader = group.for_each(|row| {
                        analyzer.add(row);
                        Ok(())
                    });
                    reader
                        .map(|reader| (analyzer, is_outdated || (reader.is_format_1() && reader.has_unplaced_values())))
                };
                (analyzer, is_outdated) = host.offload(read).await?;
            }
        }
        Ok::<_, ExportError>((analyzer, key.clone(), is_outdated))
    };
    let mut files = futures_util::stream::iter(keys).map(analyze).buffered(scanner.limits.workers);
    while let Some((analyzer, key, is_outdated)) = files.try_next().await? {
        analyzed.push((key, is_outdated, analyzer.last_row.is_some(), analyzer.last_key.is_some()));
        analysis.add(analyzer);
    }
    analysis.decoding.check()?;
    // Only all the files together show whether what was decoded in one of them was decoded by chance.
    let (has_rows, has_keys) = (!analysis.declared.row.is_empty(), !analysis.declared.key.is_empty());
    analyzed
        .retain(|(_, is_outdated, new_rows, new_keys)| *is_outdated || *new_rows && has_rows || *new_keys && has_keys);
    Ok(analyzed.into_iter().map(|(key, ..)| key).collect())
}

impl Analysis {
    pub fn new(pin_check: PinCheck, decoding: RowDecoding) -> Self {
        let (field_stats, declared) = Default::default();
        Self { field_stats, declared, pin_check, decoding, skips_plain_json: false }
    }

    /// Returns a function that makes an empty analyzer for the same pins.
    fn analyzer_factory(&self) -> impl Fn() -> RowAnalyzer + Clone + Send + use<> {
        let (pins, decoding) = (self.pin_check.pins.fields().to_vec(), self.decoding.clone());
        let skips_plain_json = self.skips_plain_json;
        move || RowAnalyzer {
            decoder: decoding.decoder(),
            fields: FieldAnalyzer { field_stats: FieldStats::default(), pin_counter: PinCounter::new(&pins) },
            declared: DeclaredTypes::default(),
            last_row: None,
            last_key: None,
            skips_plain_json,
            text: Vec::new(),
            parser: Parser::default(),
        }
    }

    fn add(&mut self, analyzer: RowAnalyzer) {
        self.field_stats.merge(analyzer.fields.field_stats);
        self.declared.merge(&analyzer.declared);
        self.pin_check.add(analyzer.fields.pin_counter);
    }
}

impl RowAnalyzer {
    fn add(&mut self, row: Row<'_>) {
        let ((value, key), DeclaredTypes { row: rows, key: keys }) = (self.decoder.decode(row), &mut self.declared);
        keys.longs.has_schemas |= row.stored.key.is_some();
        keys.longs.add(row.record.key, matches!(key, Ok(Some(_))));
        match key {
            _ if row.stored.key.is_some() => {}
            Ok(Some(key)) => {
                if self.last_key.as_ref().is_none_or(|last| !Arc::ptr_eq(last, key.declaration)) {
                    keys.add(key.declaration, &key.declaration.value_type);
                    self.last_key = Some(key.declaration.clone());
                }
                if key.declaration.has_unbounded_decimals {
                    keys.merged_type.widen_for(&key.value);
                }
            }
            Ok(None) => {}
            Err(error) => keys.add_failure(&error),
        }
        rows.longs.has_schemas |= row.stored.schema.is_some();
        rows.longs.add(row.record.value, matches!(value, RowValue::Typed(TypedRow { schema: Some(_), .. })));
        match value {
            RowValue::Json(Document { root, .. }) if root.kind() == Kind::Object => {
                self.fields.add(row, root, !self.skips_plain_json);
            }
            RowValue::Typed(TypedRow { members, schema, .. }) => {
                if let Some(schema) = schema {
                    let is_last = |(last, is_after): &(_, _)| {
                        Arc::ptr_eq(last, schema.declaration) && *is_after == schema.is_after
                    };
                    if !self.last_row.as_ref().is_some_and(is_last) {
                        rows.add(schema.declaration, &schema.row_type());
                        self.last_row = Some((schema.declaration.clone(), schema.is_after));
                    }
                    if schema.declaration.has_unbounded_decimals {
                        rows.merged_type.widen_for_members(&members);
                    }
                }
                let is_open = schema.is_none_or(|schema| schema.declaration.is_open);
                if is_open || self.fields.pin_counter.has_pins() {
                    self.text.clear();
                    write_object(&members, JsonStyle::Table, &mut self.text);
                    self.parser.parse(&self.text).into_iter().for_each(|object| self.fields.add(row, object, is_open));
                }
            }
            RowValue::Raw(Some(error)) => rows.add_failure(&error),
            RowValue::Tombstone | RowValue::Json(_) | RowValue::Raw(None) => {}
        }
    }
}

impl FieldAnalyzer {
    #[inline]
    fn add(&mut self, row: Row<'_>, object: Json<'_>, infers_types: bool) {
        if infers_types {
            self.field_stats.add(row.partition, row.offset, object);
        }
        self.pin_counter.add(object);
    }
}

impl Accumulator for PeriodCounter {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        *self.rows.entry(self.partitioning.period(record.timestamp_ms)).or_default() += 1;
        self.analyzer.iter_mut().for_each(|analyzer| analyzer.add(Row::of_log(partition, offset, record)));
    }
}
