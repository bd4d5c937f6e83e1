//! Notices that a topic's history is not the one that a destination has exported, as after a restore from a backup. The
//! store then gives out the same offsets again, and going by offsets alone would skip their new records for good.
//!
//! Nothing in a store says that it is a copy, so this compares records: the last ones below the exported offsets. While
//! the store still knows whether it has the last run's commit, that also shows records which were redone all but alike.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::sync::Arc;

use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;
use serde::{Deserialize, Serialize};
use siltlog_metadata::{Slot, State, Topic};
use siltlog_reader::ReadError;
use siltlog_records::json::Parser;
use siltlog_segment::Record;
use siphasher::sip::SipHasher13;

use crate::ExportError;
use crate::coverage::{ALL_TIMES, Area, Coverage};
use crate::destination::{Destination, run_of_file};
use crate::scan::{Pass, Piece, Source, Wanted};
use crate::table::{Canonical, Partitioning};

/// What a run saw of the store, for the next run to compare.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct History {
    last_commit: Option<Commit>,
    last_records: LastRecords,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Commit {
    volume: u64,
    index: u64,
    id: u128,
    time_ms: i64,
}

/// By partition and offset, the digests of each partition's last records. No record lies between or after them.
type LastRecords = BTreeMap<u32, BTreeMap<i64, u64>>;

#[derive(Default)]
struct Digests {
    found: LastRecords,
    parser: Parser,
    value: Canonical,
}

const LAST_RECORDS: usize = 16;

/// Fails if the log's records are not the ones that `before` was exported from. Returns the history of `after`.
pub(crate) async fn check(
    source: &Source<'_>,
    (destination, partitioning): (&Destination, Partitioning),
    (before, history): (&[Coverage], &History),
    after: &[Coverage],
) -> Result<History, ExportError> {
    let state = source.state.borrow().clone();
    let mut now = last_records(source, (0..).zip(before)).await?;
    let mut unsure = LastRecords::new();
    for (partition, records) in &now {
        // Records may have gone since, but none can have come.
        let then = history.last_records.get(partition).and_then(|then| Some((then, *then.keys().next()?)));
        match then.filter(|(_, first)| records.range(first..).next().is_some()) {
            Some((then, first)) => {
                if let Some((offset, _)) = records.range(first..).find(|(at, digest)| then.get(at) != Some(digest)) {
                    return Err(ExportError::OtherHistory { partition: *partition, offset: *offset });
                }
            }
            // Key compaction has removed all of them, or the ledger is of format 1.
            None => drop(unsure.insert(*partition, records.clone())),
        }
    }
    if !unsure.is_empty() {
        check_files(source, destination, partitioning, unsure).await?;
    }
    if let Some(lost) = history.last_commit.filter(|commit| commit.is_lost_from(&state)) {
        check_written_before(source, &now, lost.time_ms).await?;
    }
    let end_before = |partition: u32| before.get(partition as usize).map_or(0, Coverage::end_offset);
    now.extend(last_records(source, (0..).zip(after).filter(|(at, one)| one.end_offset() > end_before(*at))).await?);
    Ok(History { last_commit: Some(Commit::last_of(&state)), last_records: now })
}

/// For a store that has been restored: the exported records are its own only if they are as old as the export.
async fn check_written_before(source: &Source<'_>, records: &LastRecords, time_ms: i64) -> Result<(), ExportError> {
    let last = |(partition, records): (&u32, &BTreeMap<i64, u64>)| {
        let offset = *records.keys().last()?;
        Some(Wanted::new(*partition, [Area { offsets: offset..offset + 1, times_ms: ALL_TIMES }]))
    };
    let is_later = async |_: &State, topic: &Topic, wanted: &Wanted| {
        let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
        let leaf = source.reader.walk(partition, wanted.start_offset()).next_leaf().await?;
        Ok(leaf.is_some_and(|leaf| leaf.offsets.contains(&wanted.start_offset()) && leaf.written_ms > time_ms))
    };
    let scope = Vec::from_iter(records.iter().filter_map(last));
    match source.ask(&scope, is_later).await?.into_iter().zip(&scope).find(|(is_later, _)| *is_later) {
        Some((_, wanted)) => {
            Err(ExportError::OtherHistory { partition: wanted.partition, offset: wanted.start_offset() })
        }
        None => Ok(()),
    }
}

impl Commit {
    fn last_of(state: &State) -> Self {
        let Slot { volume, index } = state.last_slot();
        Self { volume, index, id: state.last_commit().into(), time_ms: state.last_commit_ms() }
    }

    fn is_lost_from(self, state: &State) -> bool {
        state.has_commit(Slot { volume: self.volume, index: self.index }, self.id.into()) == Some(false)
    }
}

/// Looks ever further back from the end of each coverage, until it finds a record or reaches the partition's start.
async fn last_records(
    source: &Source<'_>,
    exported: impl Iterator<Item = (u32, &Coverage)>,
) -> Result<LastRecords, ExportError> {
    let mut ends = Vec::from_iter(exported.map(|(partition, one)| (partition, one.end_offset())));
    let (mut all, mut span) = (Digests::default(), LAST_RECORDS as i64);
    loop {
        let state = source.state.borrow().clone();
        let topic = source.topic_in(&state)?;
        let start = |partition: u32| topic.partition(partition).map_or(i64::MAX, |one| one.start_offset());
        ends.retain(|(partition, end)| *end > start(*partition) && !all.found.contains_key(partition));
        if ends.is_empty() {
            return Ok(all.found);
        }
        let step_back = |(partition, end): &mut (u32, i64)| {
            let from_offset = end.saturating_sub(span).max(start(*partition));
            Wanted::new(
                *partition,
                [Area { offsets: from_offset..std::mem::replace(end, from_offset), times_ms: ALL_TIMES }],
            )
        };
        let scope: Arc<[Wanted]> = ends.iter_mut().map(step_back).collect();
        let take = async |piece: Digests| {
            for (partition, records) in piece.found {
                records.into_iter().for_each(|(offset, digest)| all.keep(partition, offset, digest));
            }
            Ok(())
        };
        source
            .scan(("checking the history", Pass::Records), &scope, &mut |_, _| Ok(()), Digests::default, take)
            .await?;
        span = span.saturating_mul(4);
    }
}

/// Compares with the rows themselves, newest file first. Users may move files away, so a missing row proves nothing.
async fn check_files(
    source: &Source<'_>,
    destination: &Destination,
    partitioning: Partitioning,
    mut unsure: LastRecords,
) -> Result<(), ExportError> {
    let mut keys = destination.data_files(partitioning).await?;
    keys.sort_by_key(|key| run_of_file(key));
    while !unsure.is_empty()
        && let Some(key) = keys.pop()
    {
        let Some(file) = destination.open(&key).await? else { continue };
        let mut agreeing = BTreeSet::new();
        for (index, _) in file.metadata().row_groups().iter().enumerate().filter(|(_, one)| may_hold(one, &unsure)) {
            let (group, wanted) = (file.group(index).await?, unsure.clone());
            let compare = move || {
                let (mut digests, mut agreeing) = (Digests::default(), Vec::new());
                group.for_each(|partition, offset, record| {
                    match wanted.get(&partition).and_then(|records| records.get(&offset)) {
                        Some(digest) if *digest == digests.of(record) => agreeing.push((partition, offset)),
                        Some(_) => return Err(ExportError::OtherHistory { partition, offset }),
                        None => {}
                    }
                    Ok(())
                })?;
                Ok::<_, ExportError>(agreeing)
            };
            agreeing.extend(source.manifest.host().offload(compare).await?);
        }
        // An earlier record may be from before the two histories parted, so only the last one settles it.
        unsure.retain(|partition, records| {
            records.keys().last().is_some_and(|last| !agreeing.contains(&(*partition, *last)))
        });
    }
    Ok(())
}

fn may_hold(group: &RowGroupMetaData, wanted: &LastRecords) -> bool {
    let [_, offsets, ..] = group.columns() else { return true };
    let Some(Statistics::Int64(offsets)) = offsets.statistics() else { return true };
    let range = *offsets.min_opt().unwrap_or(&0)..=*offsets.max_opt().unwrap_or(&i64::MAX);
    wanted.values().flat_map(BTreeMap::keys).any(|offset| range.contains(offset))
}

impl Digests {
    /// A record that has been rebuilt from its row has the same one. Ledgers keep these, so this must never change.
    fn of(&mut self, record: &Record<'_>) -> u64 {
        self.value.text.clear();
        let json = record.value.and_then(|value| self.parser.parse(value)).map(|json| self.value.value(json));
        let value = json.map_or(record.value, |()| Some(&self.value.text));
        let mut hasher = SipHasher13::new();
        hasher.write(&record.timestamp_ms.to_le_bytes());
        let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
        for field in [record.key, value].into_iter().chain(headers) {
            hasher.write(&field.map_or(-1, |bytes| bytes.len() as i64).to_le_bytes());
            hasher.write(field.unwrap_or_default());
        }
        hasher.finish()
    }

    fn keep(&mut self, partition: u32, offset: i64, digest: u64) {
        let records = self.found.entry(partition).or_default();
        records.insert(offset, digest);
        if records.len() > LAST_RECORDS {
            records.pop_first();
        }
    }
}

impl Piece for Digests {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        let digest = self.of(record);
        self.keep(partition, offset, digest);
    }
}
