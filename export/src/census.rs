//! The pass before the one that writes. It surveys the fields, so that every file has the same columns, and counts each
//! period's rows, so that its file can be ended as soon as the last has come.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::Extent;
use siltlog_reader::Progress;
use siltlog_records::json::{Kind, Parser};
use siltlog_segment::Record;

use crate::ExportError;
use crate::destination::Destination;
use crate::scan::{Pass, Piece, Source, Wanted};
use crate::table::{Partitioning, Period, PinCheck, PinCounter, Survey};

/// What is known of the fields of some records.
pub(crate) struct Findings {
    pub survey: Survey,
    pub pin_check: PinCheck,
}

/// The findings for a piece of the records.
struct Inspector {
    parser: Parser,
    survey: Survey,
    pin_counter: PinCounter,
}

struct Count {
    partitioning: Partitioning,
    rows: BTreeMap<Period, u64>,
    inspector: Option<Inspector>,
}

/// Counts the rows of each period, and adds to `findings`. Records may leave the log before they are written, but no more
/// can come.
pub(crate) async fn of_log(
    source: &Source<'_>,
    scope: &Arc<[Wanted]>,
    partitioning: Partitioning,
    mut findings: Option<&mut Findings>,
) -> Result<BTreeMap<Period, u64>, ExportError> {
    let mut rows = BTreeMap::new();
    let mut add_rows = |more: BTreeMap<Period, u64>| {
        more.into_iter().for_each(|(period, count)| *rows.entry(period).or_default() += count);
    };
    let mut job = ("finding the columns", Pass::Records);
    if findings.is_none() {
        job = ("counting", Pass::Uncounted(partitioning));
        let sole_period = |wanted: &Wanted, extent: &Extent| wanted.sole_period(extent, partitioning);
        let add = |rows: &mut BTreeMap<Period, u64>, wanted: &Wanted, extent: &Extent| {
            sole_period(wanted, extent).inspect(|period| *rows.entry(*period).or_default() += extent.totals.records);
        };
        let counted = source.fold_index(scope, |wanted, extent| sole_period(wanted, extent).is_some(), add).await?;
        counted.into_iter().for_each(&mut add_rows);
    }
    let inspector = findings.as_deref().map(Findings::inspector);
    let blank = move || Count { partitioning, rows: BTreeMap::new(), inspector: inspector.as_ref().map(|new| new()) };
    let take = async |count: Count| {
        add_rows(count.rows);
        findings.iter_mut().zip(count.inspector).for_each(|(findings, inspector)| findings.add(inspector));
        Ok(())
    };
    source.scan(job, scope, &mut |_, _| Ok(()), blank, take).await?;
    Ok(rows)
}

/// Adds the records of the destination's files to `findings`. Returns the files of format 1 that have values outside
/// their columns, since today's rules may put those inside even if the columns stay the same.
pub(crate) async fn of_files(
    source: &Source<'_>,
    destination: &Destination,
    keys: &[String],
    findings: &mut Findings,
) -> Result<Vec<String>, ExportError> {
    (source.tell)(Progress::Began { job: "reading the earlier files", total_bytes: None });
    let (host, new_inspector, mut outdated) = (source.manifest.host(), findings.inspector(), Vec::new());
    let inspect = async |key: &String| {
        let (mut inspector, mut is_outdated) = (new_inspector(), false);
        if let Some(file) = destination.open(key).await? {
            for index in 0..file.metadata().num_row_groups() {
                let group = file.group(index).await?;
                let read = move || {
                    let reader = group.for_each(|partition, offset, record| {
                        inspector.add(partition, offset, record);
                        Ok(())
                    });
                    reader
                        .map(|reader| (inspector, is_outdated || (reader.is_format_1() && reader.has_met_leftovers())))
                };
                (inspector, is_outdated) = host.offload(read).await?;
            }
        }
        Ok::<_, ExportError>((inspector, is_outdated.then(|| key.clone())))
    };
    let mut files = futures_util::stream::iter(keys).map(inspect).buffered(source.shape.workers);
    while let Some((inspector, key)) = files.try_next().await? {
        findings.add(inspector);
        outdated.extend(key);
    }
    Ok(outdated)
}

impl Findings {
    fn inspector(&self) -> impl Fn() -> Inspector + Clone + Send + use<> {
        let pins = self.pin_check.pins.fields().to_vec();
        move || Inspector { parser: Parser::default(), survey: Survey::default(), pin_counter: PinCounter::new(&pins) }
    }

    fn add(&mut self, inspector: Inspector) {
        self.survey.merge(inspector.survey);
        self.pin_check.add(inspector.pin_counter);
    }
}

impl Piece for Inspector {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        let value = record.value.and_then(|value| self.parser.parse(value));
        if let Some(object) = value.filter(|value| value.kind() == Kind::Object) {
            self.survey.add(partition, offset, object);
            self.pin_counter.add(object);
        }
    }
}

impl Piece for Count {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        *self.rows.entry(self.partitioning.period(record.timestamp_ms)).or_default() += 1;
        self.inspector.iter_mut().for_each(|inspector| inspector.add(partition, offset, record));
    }
}
