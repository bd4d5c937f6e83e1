//! Works out what a run must read, from what was requested and what the destination has. It does no I/O.

use std::ops::Range;

use siltlog_metadata::{Offset, Partition, Topic};
use siltlog_reader::OffsetSpec;

use crate::coverage::{ALL_TIMES, Area, Coverage};
use crate::ledger::{FromAnchor, TableContents};
use crate::scan::PartitionScope;
use crate::{ExportError, ExportOptions, Gap};

/// What one run exports.
pub(crate) struct ExportPlan {
    /// The requested range of each partition, whether or not it has been exported already.
    pub requested: Vec<Area>,
    /// The records that this run must read.
    pub scope: Vec<PartitionScope>,
    /// The offsets that were due for export but have left the log.
    pub gaps: Vec<Gap>,
    /// The destination's contents once the scope has been exported.
    pub contents: TableContents,
}

impl ExportPlan {
    /// Fails if the store is behind the destination, if key compaction has passed `--until` for a table of latest
    /// values, or if there are gaps that `options` does not allow.
    pub fn new(
        topic: &Topic,
        options: &ExportOptions,
        before: &TableContents,
        now_ms: i64,
    ) -> Result<Self, ExportError> {
        check_store_has_offsets(topic, &before.exported)?;
        let mut contents = before.clone();
        // A table of latest values is made afresh each time, so its range may move.
        let from = Some(options.from).filter(|_| !options.latest_per_key);
        let anchor = from.and_then(|from| anchor(topic, from, &mut contents.anchors, now_ms));
        let from_ms = match anchor {
            Some(FromAnchor::Ago { time_ms, .. }) => Some(time_ms),
            _ => options.from.time_ms(now_ms),
        };
        let times_ms = from_ms.unwrap_or(i64::MIN)..options.until.time_ms(now_ms).unwrap_or(i64::MAX);
        contents.exported.resize(contents.exported.len().max(topic.partition_count() as usize), Coverage::default());
        let (mut requested, mut scope, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
        for ((index, partition), exported) in topic.partitions().zip(&mut contents.exported) {
            let start_offset = partition.start_offset();
            if before.exported.is_empty() {
                // What was gone before the first run is no loss to the export.
                exported.add(&Area { offsets: Offset::ZERO..start_offset, times_ms: ALL_TIMES });
            }
            let is_chosen = options.partition.is_none_or(|chosen| chosen == index);
            let offsets = if is_chosen {
                offsets(index, partition, options, anchor.as_ref())
            } else {
                Offset::ZERO..Offset::ZERO
            };
            let area = Area { offsets, times_ms: times_ms.clone() };
            let mut missing = exported.missing(&area);
            for gap in Gap::all_in(index, &missing, Offset::ZERO..start_offset) {
                exported.add(&Area { offsets: gap.offsets(), times_ms: ALL_TIMES });
                gaps.push(gap);
            }
            exported.add(&area);
            let area = area.limit_offsets(start_offset..Offset::MAX);
            if options.latest_per_key {
                check_not_compacted_past(index, partition, &area)?;
                missing = vec![area.clone()];
            }
            let wanted =
                PartitionScope::new(index, missing.iter().map(|area| area.limit_offsets(start_offset..Offset::MAX)));
            scope.push(PartitionScope { markers_until: partition.markers_until(), ..wanted });
            requested.push(area);
        }
        if !gaps.is_empty() && !options.allow_gaps {
            return Err(ExportError::Gaps(gaps));
        }
        scope.retain(|wanted| !wanted.areas.is_empty());
        contents.sources = if options.latest_per_key { requested.clone() } else { Vec::new() };
        contents.order = options.order.unwrap_or(before.order);
        Ok(Self { requested, scope, gaps, contents })
    }
}

/// Fails if a partition ends before the offsets that have been exported from it.
pub(crate) fn check_store_has_offsets(topic: &Topic, exported: &[Coverage]) -> Result<(), ExportError> {
    for (index, exported) in (0..).zip(exported) {
        let end_offset = topic.partition(index).map_or(Offset::ZERO, Partition::end_offset);
        if exported.end_offset() > end_offset {
            return Err(ExportError::Refused(format!(
                "the destination has partition {index} up to offset {}, but in the store it ends at {end_offset}. If \
                 the store was put back to an earlier state, its offsets now name other records: choose another --to",
                exported.end_offset()
            )));
        }
    }
    Ok(())
}

/// Returns the anchor that a relative `from` has had since it was first given, and adds one if this is the first time.
fn anchor(topic: &Topic, from: OffsetSpec, anchors: &mut Vec<FromAnchor>, now_ms: i64) -> Option<FromAnchor> {
    let is_match = |anchor: &&FromAnchor| match anchor {
        FromAnchor::Ago { span, .. } => from == OffsetSpec::Ago(*span),
        FromAnchor::End { .. } => from == OffsetSpec::End,
    };
    if let Some(earlier) = anchors.iter().find(is_match) {
        return Some(earlier.clone());
    }
    let anchor = match from {
        OffsetSpec::Ago(span) => FromAnchor::Ago { span, time_ms: from.time_ms(now_ms)? },
        OffsetSpec::End => {
            FromAnchor::End { offsets: topic.partitions().map(|(_, partition)| partition.stable_offset()).collect() }
        }
        OffsetSpec::Start | OffsetSpec::Offset(_) | OffsetSpec::Time(_) => return None,
    };
    Some(anchors.push_mut(anchor).clone())
}

/// Returns the offsets that have left the log, from the first row of a table of latest values on. The table may be the
/// only copy of those keys, so any such gap is an error unless gaps are allowed.
pub(crate) fn check_table_records_remain(
    topic: &Topic,
    table: &TableContents,
    options: &ExportOptions,
) -> Result<Vec<Gap>, ExportError> {
    let gap = |(&partition, &from_offset): (&u32, &Offset)| {
        let area = table.sources.get(partition as usize)?;
        let until_offset = topic.partition(partition)?.start_offset().min(area.offsets.end);
        (from_offset < until_offset).then_some(Gap { partition, from_offset, until_offset })
    };
    let gaps: Vec<_> = table.first_rows.iter().filter_map(gap).collect();
    if gaps.is_empty() || options.allow_gaps { Ok(gaps) } else { Err(ExportError::TableRecordsRemoved(gaps)) }
}

/// Returns the requested offsets of a partition. They may begin before the partition's start, where retention has
/// removed records.
fn offsets(index: u32, partition: &Partition, options: &ExportOptions, anchor: Option<&FromAnchor>) -> Range<Offset> {
    let from_offset = match (options.from, anchor) {
        (OffsetSpec::Offset(offset), _) => offset.max(Offset::ZERO),
        (OffsetSpec::End, Some(FromAnchor::End { offsets })) => {
            offsets.get(index as usize).copied().unwrap_or(Offset::ZERO)
        }
        (OffsetSpec::End, _) => partition.stable_offset(),
        (OffsetSpec::Start | OffsetSpec::Time(_) | OffsetSpec::Ago(_), _) => Offset::ZERO,
    };
    from_offset..match options.until {
        OffsetSpec::Start => Offset::ZERO,
        OffsetSpec::Offset(offset) => offset.min(partition.stable_offset()),
        OffsetSpec::End | OffsetSpec::Time(_) | OffsetSpec::Ago(_) => partition.stable_offset(),
    }
}

/// Fails if key compaction has passed the end of `area`, since the latest values as of that point are then gone.
fn check_not_compacted_past(index: u32, partition: &Partition, area: &Area) -> Result<(), ExportError> {
    let Some(time_ms) = partition.compacted_ms().filter(|_| area.is_compacted_past(partition)) else { return Ok(()) };
    let earliest = match chrono::DateTime::from_timestamp_millis(time_ms.saturating_add(1)) {
        Some(time) if area.times_ms.end < i64::MAX => time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true),
        _ => format!("offset {}", partition.gaps_until()),
    };
    Err(ExportError::CompactedPastUntil { partition: index, earliest })
}
