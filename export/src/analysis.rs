//! The analysis pass, which comes before the pass that writes. It gathers statistics on the JSON fields, so that every
//! file gets the same columns. It also counts each period's rows, so that a period's file can be finished as soon as
//! its last row has been read.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, Offset};
use siltlog_reader::Progress;
use siltlog_records::json::{Kind, Parser};
use siltlog_segment::Record;

use crate::ExportError;
use crate::destination::Destination;
use crate::scan::{Accumulator, PartitionScope, ScanMode, TopicScanner};
use crate::table::{FieldStats, Partitioning, Period, PinCheck, PinCounter};

/// What the analysis has learned about some records: what their fields hold, and how well the pins fit.
pub(crate) struct Analysis {
    pub field_stats: FieldStats,
    pub pin_check: PinCheck,
}

/// Analyzes one worker's share of the records. Its result is then merged into an [`Analysis`].
struct FieldAnalyzer {
    parser: Parser,
    field_stats: FieldStats,
    pin_counter: PinCounter,
}

/// Counts one worker's share of the rows by period, and analyzes their fields if that was asked for.
struct PeriodCounter {
    partitioning: Partitioning,
    rows: BTreeMap<Period, u64>,
    analyzer: Option<FieldAnalyzer>,
}

/// Counts the rows of each period in `scope`, and adds their fields to `analysis` if there is one.
///
/// The counts are upper bounds: records may leave the log before they are written out, but none can be added.
pub(crate) async fn analyze_log(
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
    Ok(rows)
}

/// Adds the records in the destination's files `keys` to `analysis`.
///
/// Returns the files of format 1 that have values outside their columns. Format 2's rules may put those values into the
/// columns, so these files must be rewritten even if the columns stay the same.
pub(crate) async fn analyze_files(
    scanner: &TopicScanner<'_>,
    destination: &Destination,
    keys: &[String],
    analysis: &mut Analysis,
) -> Result<Vec<String>, ExportError> {
    (scanner.on_progress)(Progress::Began { job: "reading the earlier files", total_bytes: None });
    let (host, new_analyzer, mut outdated) = (scanner.manifest.host(), analysis.analyzer_factory(), Vec::new());
    let analyze = async |key: &String| {
        let (mut analyzer, mut is_outdated) = (new_analyzer(), false);
        if let Some(file) = destination.open(key).await? {
            for index in 0..file.metadata().num_row_groups() {
                let group = file.row_group(index).await?;
                let read = move || {
                    let reader = group.for_each(|partition, offset, record| {
                        analyzer.add(partition, offset, record);
                        Ok(())
                    });
                    reader
                        .map(|reader| (analyzer, is_outdated || (reader.is_format_1() && reader.has_unplaced_values())))
                };
                (analyzer, is_outdated) = host.offload(read).await?;
            }
        }
        Ok::<_, ExportError>((analyzer, is_outdated.then(|| key.clone())))
    };
    let mut files = futures_util::stream::iter(keys).map(analyze).buffered(scanner.limits.workers);
    while let Some((analyzer, key)) = files.try_next().await? {
        analysis.add(analyzer);
        outdated.extend(key);
    }
    Ok(outdated)
}

impl Analysis {
    /// Returns a function that makes an empty analyzer for the same pins.
    fn analyzer_factory(&self) -> impl Fn() -> FieldAnalyzer + Clone + Send + use<> {
        let pins = self.pin_check.pins.fields().to_vec();
        move || FieldAnalyzer {
            parser: Parser::default(),
            field_stats: FieldStats::default(),
            pin_counter: PinCounter::new(&pins),
        }
    }

    fn add(&mut self, analyzer: FieldAnalyzer) {
        self.field_stats.merge(analyzer.field_stats);
        self.pin_check.add(analyzer.pin_counter);
    }
}

impl Accumulator for FieldAnalyzer {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let value = record.value.and_then(|value| self.parser.parse(value));
        if let Some(object) = value.filter(|value| value.kind() == Kind::Object) {
            self.field_stats.add(partition, offset, object);
            self.pin_counter.add(object);
        }
    }
}

impl Accumulator for PeriodCounter {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        *self.rows.entry(self.partitioning.period(record.timestamp_ms)).or_default() += 1;
        self.analyzer.iter_mut().for_each(|analyzer| analyzer.add(partition, offset, record));
    }
}
