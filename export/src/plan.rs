//! What a run is to read, from what was asked for and what the destination has. No I/O.

use std::ops::Range;

use siltlog_metadata::{Partition, Topic};
use siltlog_reader::Place;

use crate::coverage::{ALL_TIMES, Area, Coverage};
use crate::ledger::{Anchor, Contents};
use crate::scan::Wanted;
use crate::{ExportError, Gap, Options};

pub(crate) struct Plan {
    /// By partition, whether exported already or not.
    pub asked: Vec<Area>,
    pub scope: Vec<Wanted>,
    pub gaps: Vec<Gap>,
    /// The destination's, once the scope has been exported.
    pub contents: Contents,
}

impl Plan {
    pub fn new(topic: &Topic, options: &Options, before: &Contents, now_ms: i64) -> Result<Self, ExportError> {
        let mut contents = before.clone();
        // A table of latest values is made afresh each time, so its range may move.
        let from = Some(options.from).filter(|_| !options.latest_per_key);
        let anchor = from.and_then(|from| anchor(topic, from, &mut contents.anchors, now_ms));
        let from_ms = match anchor {
            Some(Anchor::Ago { time_ms, .. }) => Some(time_ms),
            _ => options.from.time_ms(now_ms),
        };
        let times_ms = from_ms.unwrap_or(i64::MIN)..options.until.time_ms(now_ms).unwrap_or(i64::MAX);
        contents.exported.resize(contents.exported.len().max(topic.partition_count() as usize), Coverage::default());
        let (mut asked, mut scope, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
        for ((index, partition), exported) in topic.partitions().zip(&mut contents.exported) {
            let start_offset = partition.start_offset();
            if exported.end_offset() > partition.end_offset() {
                return Err(ExportError::Refused(format!(
                    "the destination has partition {index} up to offset {}, but in the store it ends at {}. If the store \
                     was put back to an earlier state, its offsets now name other records: choose another --to",
                    exported.end_offset(),
                    partition.end_offset()
                )));
            }
            if before.exported.is_empty() {
                // What was gone before the first run is no loss to the export.
                exported.add(&Area { offsets: 0..start_offset, times_ms: ALL_TIMES });
            }
            let is_chosen = options.partition.is_none_or(|chosen| chosen == index);
            let offsets = if is_chosen { offsets(index, partition, options, anchor.as_ref()) } else { 0..0 };
            let area = Area { offsets, times_ms: times_ms.clone() };
            let mut wanted = exported.lacking(&area);
            for gap in Gap::all_in(index, &wanted, 0..start_offset) {
                exported.add(&Area { offsets: gap.offsets(), times_ms: ALL_TIMES });
                gaps.push(gap);
            }
            exported.add(&area);
            let area = area.within(start_offset..i64::MAX);
            if options.latest_per_key {
                check_history(index, partition, &area)?;
                wanted = vec![area.clone()];
            }
            let wanted = Wanted::new(index, wanted.iter().map(|area| area.within(start_offset..i64::MAX)));
            scope.push(Wanted { markers_until: partition.markers_until(), ..wanted });
            asked.push(area);
        }
        if !gaps.is_empty() && !options.allow_gaps {
            return Err(ExportError::Gaps(gaps));
        }
        scope.retain(|wanted| !wanted.areas.is_empty());
        contents.sources = if options.latest_per_key { asked.clone() } else { Vec::new() };
        contents.order = options.order.unwrap_or(before.order);
        Ok(Self { asked, scope, gaps, contents })
    }
}

/// The one that `from` has had since it was first given, which may be now.
fn anchor(topic: &Topic, from: Place, anchors: &mut Vec<Anchor>, now_ms: i64) -> Option<Anchor> {
    let is_its = |anchor: &&Anchor| match anchor {
        Anchor::Ago { span, .. } => from == Place::Ago(*span),
        Anchor::End { .. } => from == Place::End,
    };
    if let Some(earlier) = anchors.iter().find(is_its) {
        return Some(earlier.clone());
    }
    let anchor = match from {
        Place::Ago(span) => Anchor::Ago { span, time_ms: from.time_ms(now_ms)? },
        Place::End => Anchor::End { offsets: topic.partitions().map(|(_, one)| one.stable_offset()).collect() },
        Place::Start | Place::Offset(_) | Place::Time(_) => return None,
    };
    Some(anchors.push_mut(anchor).clone())
}

/// The offsets that have left the log from the first row of a table of latest values on. The table may be the only
/// copy of those keys, so any is an error unless gaps are allowed.
pub(crate) fn check_outlived(topic: &Topic, table: &Contents, options: &Options) -> Result<Vec<Gap>, ExportError> {
    let gap = |(&partition, &from_offset): (&u32, &i64)| {
        let source = table.sources.get(partition as usize)?;
        let until_offset = topic.partition(partition)?.start_offset().min(source.offsets.end);
        (from_offset < until_offset).then_some(Gap { partition, from_offset, until_offset })
    };
    let gaps: Vec<_> = table.first_rows.iter().filter_map(gap).collect();
    if gaps.is_empty() || options.allow_gaps { Ok(gaps) } else { Err(ExportError::Outlived(gaps)) }
}

/// They may begin before the partition does: those are the ones that retention has taken.
fn offsets(index: u32, partition: &Partition, options: &Options, anchor: Option<&Anchor>) -> Range<i64> {
    let from_offset = match (options.from, anchor) {
        (Place::Offset(offset), _) => offset.max(0),
        (Place::End, Some(Anchor::End { offsets })) => offsets.get(index as usize).copied().unwrap_or(0),
        (Place::End, _) => partition.stable_offset(),
        (Place::Start | Place::Time(_) | Place::Ago(_), _) => 0,
    };
    from_offset..match options.until {
        Place::Start => 0,
        Place::Offset(offset) => offset.min(partition.stable_offset()),
        Place::End | Place::Time(_) | Place::Ago(_) => partition.stable_offset(),
    }
}

/// Whether a record beyond the end of `area` may have superseded one in it.
pub(crate) fn is_compacted_past(partition: &Partition, area: &Area) -> bool {
    let is_past =
        |time_ms: i64| partition.gaps_until() > area.offsets.end || time_ms.min(i64::MAX - 1) >= area.times_ms.end;
    !area.is_empty() && partition.compacted_ms().is_some_and(is_past)
}

fn check_history(index: u32, partition: &Partition, area: &Area) -> Result<(), ExportError> {
    let Some(time_ms) = partition.compacted_ms().filter(|_| is_compacted_past(partition, area)) else { return Ok(()) };
    let earliest = match chrono::DateTime::from_timestamp_millis(time_ms.saturating_add(1)) {
        Some(time) if area.times_ms.end < i64::MAX => time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true),
        _ => format!("offset {}", partition.gaps_until()),
    };
    Err(ExportError::Compacted { partition: index, earliest })
}
