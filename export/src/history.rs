//! Detects that a topic's history is not the one that a destination has exported, as after a restore from a backup. The
//! store then gives out the same offsets again, and a run that went by offsets alone would skip their new records
//! forever.
//!
//! Nothing in a store says that it is a copy, so this compares the last records below the exported offsets. While the
//! store can still tell whether it has the commit that the last run saw, that also reveals a restore whose last records
//! were produced again identically.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::sync::Arc;

use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;
use serde::{Deserialize, Serialize};
use siltlog_metadata::{Offset, Slot, State, Topic};
use siltlog_reader::ReadError;
use siltlog_records::json::Parser;
use siltlog_segment::Record;
use siphasher::sip::SipHasher13;

use crate::ExportError;
use crate::coverage::{ALL_TIMES, Area, Coverage};
use crate::destination::{Destination, run_of_file};
use crate::ledger::Ledger;
use crate::scan::{Accumulator, PartitionScope, ScanMode, TopicScanner};
use crate::table::{CanonicalWriter, Partitioning, Row};

/// What a run saw of the store. The ledger keeps it for the next run to compare.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogHistory {
    last_commit: Option<CommitRef>,
    last_records: LastRecords,
}

/// Identifies the last commit in the state that a run read.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct CommitRef {
    volume: u64,
    index: u64,
    id: u128,
    time_ms: i64,
    #[serde(default)]
    cluster: Option<u128>,
}

/// The digests of each partition's last exported records, by partition and offset. No other record lies between them,
/// or between them and the end of the exported offsets.
pub type LastRecords = BTreeMap<u32, BTreeMap<Offset, u64>>;

/// Computes the digests of records, and keeps the last [`DIGESTS_PER_PARTITION`] of each partition.
#[derive(Default)]
struct RecordDigests {
    found: LastRecords,
    parser: Parser,
    value: CanonicalWriter,
}

const DIGESTS_PER_PARTITION: usize = 16;

/// Fails if the log's records are not the ones that were exported up to the ledger `last`. Otherwise returns the
/// history to store with `after`, which is the coverage once this run has ended.
pub(crate) async fn check(
    scanner: &TopicScanner<'_>,
    destination: &Destination,
    last: &Ledger,
    after: &[Coverage],
) -> Result<LogHistory, ExportError> {
    let [before, after] =
        [&last.contents.exported[..], after].map(|all| Vec::from_iter(all.iter().map(Coverage::end_offset)));
    let (current, unverified) = last.history.verify(scanner, &before).await?;
    if !unverified.is_empty() {
        check_files(scanner, destination, last.origin.layout.partitioning, unverified).await?;
    }
    current.advance(scanner, &before, &after).await
}

impl LogHistory {
    /// Fails if the log's last records below `ends` are not those that this history has. Returns the history as the log
    /// has it now, and the records that nothing could be compared with.
    pub async fn verify(
        &self,
        scanner: &TopicScanner<'_>,
        ends: &[Offset],
    ) -> Result<(Self, LastRecords), ExportError> {
        let state = scanner.state.borrow().clone();
        let current = last_records(scanner, (0..).zip(ends.iter().copied())).await?;
        let mut unverified = LastRecords::new();
        for (partition, records) in &current {
            // Records may have been removed since the last run, but none can have been added.
            let stored = self.last_records.get(partition).and_then(|stored| Some((stored, *stored.keys().next()?)));
            match stored.filter(|(_, first)| records.range(first..).next().is_some()) {
                Some((stored, first)) => {
                    if let Some((offset, _)) =
                        records.range(first..).find(|(at, digest)| stored.get(at) != Some(digest))
                    {
                        return Err(ExportError::HistoryDiverged { partition: *partition, offset: *offset });
                    }
                }
                // No stored digest can be compared: key compaction has removed all those records, or the ledger is of
                // format 1.
                None => drop(unverified.insert(*partition, records.clone())),
            }
        }
        if let Some(lost) = self.last_commit.filter(|commit| commit.is_lost_from(&state)) {
            check_written_before(scanner, &current, lost).await?;
        }
        Ok((Self { last_commit: Some(CommitRef::last_of(&state)), last_records: current }, unverified))
    }

    /// Returns the history once each partition has been read from its offset in `before` up to that in `after`.
    pub async fn advance(
        mut self,
        scanner: &TopicScanner<'_>,
        before: &[Offset],
        after: &[Offset],
    ) -> Result<Self, ExportError> {
        self.last_commit = Some(CommitRef::last_of(&scanner.state.borrow()));
        let has_advanced = |(at, end): &(u32, Offset)| *end > before.get(*at as usize).copied().unwrap_or(Offset::ZERO);
        self.last_records.extend(last_records(scanner, (0..).zip(after.iter().copied()).filter(has_advanced)).await?);
        Ok(self)
    }

    /// Keeps about `total` digests, but at least the last of each partition.
    pub fn truncate(&mut self, total: usize) {
        let each = (total / self.last_records.len().max(1)).max(1);
        for records in self.last_records.values_mut() {
            while records.len() > each {
                records.pop_first();
            }
        }
    }
}

/// Checks a store that has lost the last run's commit, and so has been restored. Its records at the exported offsets
/// are the exported ones only if they were written no later than that commit.
///
/// A store with another id may have been restored from a later point, after the compactor had joined the exported
/// records with later ones. So there a sealed extent that goes beyond them counts only by its oldest records.
async fn check_written_before(
    scanner: &TopicScanner<'_>,
    records: &LastRecords,
    lost: CommitRef,
) -> Result<(), ExportError> {
    let last = |(partition, records): (&u32, &BTreeMap<Offset, u64>)| {
        let offset = *records.keys().last()?;
        Some(PartitionScope::new(*partition, [Area { offsets: offset..offset + 1, times_ms: ALL_TIMES }]))
    };
    let is_later = async |state: &State, topic: &Topic, wanted: &PartitionScope| {
        let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
        let (offset, is_copy) = (wanted.start_offset(), lost.cluster != CommitRef::last_of(state).cluster);
        let leaf = scanner.reader.walk(partition, offset).next_leaf().await?;
        Ok(leaf.filter(|leaf| leaf.offsets.contains(&offset)).is_some_and(|leaf| {
            let joined = leaf.sealed().filter(|_| is_copy && leaf.offsets.end > offset + 1);
            joined.map_or(leaf.written_ms, |sealed| sealed.born_ms) > lost.time_ms
        }))
    };
    let scope = Vec::from_iter(records.iter().filter_map(last));
    match scanner.query_index(&scope, is_later).await?.into_iter().zip(&scope).find(|(is_later, _)| *is_later) {
        Some((_, wanted)) => {
            Err(ExportError::HistoryDiverged { partition: wanted.partition, offset: wanted.start_offset() })
        }
        None => Ok(()),
    }
}

impl CommitRef {
    fn last_of(state: &State) -> Self {
        let Slot { volume, index } = state.last_slot();
        let (id, cluster) = (state.last_commit().into(), state.cluster().map(u128::from));
        Self { volume, index, id, time_ms: state.last_commit_ms(), cluster }
    }

    /// Whether `state` is certain not to descend from this commit.
    fn is_lost_from(self, state: &State) -> bool {
        state.has_commit(Slot { volume: self.volume, index: self.index }, self.id.into()) == Some(false)
    }
}

/// Finds the last records below each partition's end in `ends`. It looks further back in each round, until it finds a
/// record or reaches the partition's start.
async fn last_records(
    scanner: &TopicScanner<'_>,
    ends: impl Iterator<Item = (u32, Offset)>,
) -> Result<LastRecords, ExportError> {
    let mut ends = Vec::from_iter(ends);
    let (mut all, mut span) = (RecordDigests::default(), DIGESTS_PER_PARTITION as i64);
    loop {
        let state = scanner.state.borrow().clone();
        let topic = scanner.topic_in(&state)?;
        let start =
            |partition: u32| topic.partition(partition).map_or(Offset::MAX, |partition| partition.start_offset());
        ends.retain(|(partition, end)| *end > start(*partition) && !all.found.contains_key(partition));
        if ends.is_empty() {
            return Ok(all.found);
        }
        let step_back = |(partition, end): &mut (u32, Offset)| {
            let from_offset = end.saturating_sub(span).max(start(*partition));
            PartitionScope::new(
                *partition,
                [Area { offsets: from_offset..std::mem::replace(end, from_offset), times_ms: ALL_TIMES }],
            )
        };
        let scope: Arc<[PartitionScope]> = ends.iter_mut().map(step_back).collect();
        let merge = async |digests: RecordDigests| {
            for (partition, records) in digests.found {
                records.into_iter().for_each(|(offset, digest)| all.keep(partition, offset, digest));
            }
            Ok(())
        };
        scanner
            .scan(("checking the history", ScanMode::All), &scope, &mut |_, _| Ok(()), RecordDigests::default, merge)
            .await?;
        span = span.saturating_mul(4);
    }
}

/// Compares `unverified` with the exported rows themselves, newest file first. Users may move files away, so a missing
/// row proves nothing.
async fn check_files(
    scanner: &TopicScanner<'_>,
    destination: &Destination,
    partitioning: Partitioning,
    mut unverified: LastRecords,
) -> Result<(), ExportError> {
    let mut keys = destination.data_files(partitioning).await?;
    keys.sort_by_key(|key| run_of_file(key));
    while !unverified.is_empty()
        && let Some(key) = keys.pop()
    {
        let Some(file) = destination.open(&key).await? else { continue };
        let mut matching = BTreeSet::new();
        for (index, _) in
            file.metadata().row_groups().iter().enumerate().filter(|(_, group)| may_hold(group, &unverified))
        {
            let (group, wanted) = (file.row_group(index).await?, unverified.clone());
            let compare = move || {
                let (mut digests, mut matching) = (RecordDigests::default(), Vec::new());
                group.for_each(|Row { partition, offset, record, stored }| {
                    // A value that was decoded with a schema cannot be rebuilt as it was.
                    match wanted
                        .get(&partition)
                        .and_then(|records| records.get(&offset))
                        .filter(|_| stored.schema.is_none())
                    {
                        Some(digest) if *digest == digests.digest(record) => matching.push((partition, offset)),
                        Some(_) => return Err(ExportError::HistoryDiverged { partition, offset }),
                        None => {}
                    }
                    Ok(())
                })?;
                Ok::<_, ExportError>(matching)
            };
            matching.extend(scanner.manifest.host().offload(compare).await?);
        }
        // An earlier record may date from before the two histories diverged, so only the last record verifies a
        // partition.
        unverified.retain(|partition, records| {
            records.keys().last().is_some_and(|last| !matching.contains(&(*partition, *last)))
        });
    }
    Ok(())
}

/// Whether the row group's statistics allow it to have any of the offsets in `wanted`.
fn may_hold(group: &RowGroupMetaData, wanted: &LastRecords) -> bool {
    let [_, offsets, ..] = group.columns() else { return true };
    let Some(Statistics::Int64(offsets)) = offsets.statistics() else { return true };
    let range = *offsets.min_opt().unwrap_or(&0)..=*offsets.max_opt().unwrap_or(&i64::MAX);
    wanted.values().flat_map(BTreeMap::keys).any(|offset| range.contains(&offset.0))
}

impl RecordDigests {
    /// Returns the record's digest. A record that has been rebuilt from its row has the same digest as the original.
    /// Ledgers store digests, so this function must never change.
    fn digest(&mut self, record: &Record<'_>) -> u64 {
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

    fn keep(&mut self, partition: u32, offset: Offset, digest: u64) {
        let records = self.found.entry(partition).or_default();
        records.insert(offset, digest);
        if records.len() > DIGESTS_PER_PARTITION {
            records.pop_first();
        }
    }
}

impl Accumulator for RecordDigests {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let digest = self.digest(record);
        self.keep(partition, offset, digest);
    }
}
