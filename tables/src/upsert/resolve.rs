//! Decides, for each key that has new records, which of its records stands.

use std::collections::BTreeMap;

use roaring::RoaringTreemap;
use siltlog_export::latest::{ErasureHashes, KeyEntry, KeySorter, MergedKeys};
use siltlog_export::{ExportError, LatestOrder};

use super::deleted_keys::{DeletedKey, DeletedKeysWriter};
use super::index::{KeyPlace, KeyRecord};
use super::{DeletedRows, UpsertStep};
use crate::TableError;
use crate::sync::Draft;

/// A record that may be its key's latest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    record: KeyRecord,
    source: CandidateSource,
}

/// Where a candidate comes from. Between records of one time in different partitions, a new one wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CandidateSource {
    Stored(KeyPlace),
    New { log_position: i64, makes_row: bool, erasure_hashes: ErasureHashes },
}

/// The keys of a step are looked up in slices. Each key takes about this many candidates' worth of memory.
const CANDIDATES_PER_KEY: usize = 6;

impl UpsertStep<'_, '_> {
    /// Returns the offsets of the new records that make rows, by partition. The rows that they replace are added to
    /// `deleted`, and the keys that they delete to the draft.
    pub(super) async fn resolve(
        &self,
        sorter: KeySorter,
        deleted: &mut DeletedRows,
        draft: &mut Draft,
    ) -> Result<BTreeMap<u32, RoaringTreemap>, TableError> {
        let (host, limits, order) = (self.turn.host(), self.turn.lane.limits, self.order);
        let slice_keys = (limits.key_sort_bytes / CANDIDATES_PER_KEY / size_of::<Candidate>()).max(1);
        let known_deleted = draft.contents.upsert.deleted_keys.clone();
        let mut deleted_keys = DeletedKeysWriter::new(self.turn, &draft.attempt, known_deleted.clone(), order);
        let (mut keys, mut rows) =
            (host.offload(move || sorter.merge()).await?, BTreeMap::<u32, RoaringTreemap>::new());
        loop {
            let mut candidates;
            (keys, candidates) = host.offload(move || next_slice(keys, slice_keys, order)).await?;
            if candidates.is_empty() {
                draft.contents.upsert.deleted_keys = deleted_keys.finish().await?;
                return Ok(rows);
            }
            let hashes = candidates.iter().map(|candidate| candidate.record.hash).collect();
            let found = self.index().find(host, hashes, self.files, &known_deleted).await?;
            for of_file in found.chunk_by(|(_, a), (_, b)| a.file() == b.file()) {
                let gone = match of_file[0].1.file() {
                    Some(file) => deleted.of(&self.turn.store, self.files[file as usize]).await?,
                    None => Default::default(),
                };
                let stands =
                    |place: &KeyPlace| !matches!(place, KeyPlace::Row { position, .. } if gone.contains(*position));
                let standing = of_file.iter().filter(|(_, place)| stands(place));
                candidates.extend(
                    standing.map(|&(record, place)| Candidate { record, source: CandidateSource::Stored(place) }),
                );
            }
            drop(found);
            let decided;
            (decided, rows) = host.offload(move || (decide(candidates, order, &mut rows), rows)).await;
            for (file, position) in decided.replaced_rows {
                deleted.add(self.files[file as usize], position);
            }
            deleted_keys.add(decided.deleted_keys).await?;
            if rows.values().map(RoaringTreemap::serialized_size).sum::<usize>() > 2 * limits.latest_offsets_bytes {
                return Err(ExportError::TooManyKeys.into());
            }
        }
    }
}

/// What the new records of some keys do to what the table has.
#[derive(Default)]
struct Decisions {
    /// The file and position of each row that goes.
    replaced_rows: Vec<(u32, u32)>,
    deleted_keys: Vec<DeletedKey>,
}

/// Takes about `count` keys from the merge. This blocks.
fn next_slice(
    mut keys: MergedKeys,
    count: usize,
    order: LatestOrder,
) -> Result<(MergedKeys, Vec<Candidate>), ExportError> {
    let (mut candidates, mut entries) = (Vec::new(), Vec::<KeyEntry>::new());
    while candidates.len() < count && keys.next_key(&mut entries)? {
        candidates.extend(entries.drain(..).map(|entry| {
            let KeyEntry { hash, partition, max_log_position: log_position, makes_row, erasure_hashes, .. } = entry;
            let record =
                KeyRecord { hash, partition, offset: entry.offset(order), timestamp_ms: entry.timestamp_ms(order) };
            Candidate { record, source: CandidateSource::New { log_position, makes_row, erasure_hashes } }
        }));
    }
    Ok((keys, candidates))
}

/// Adds to `rows` the offsets of the new records that make rows.
fn decide(mut candidates: Vec<Candidate>, order: LatestOrder, rows: &mut BTreeMap<u32, RoaringTreemap>) -> Decisions {
    let mut decisions = Decisions::default();
    candidates.sort_unstable();
    let mut of_key = Vec::new();
    for all in candidates.chunk_by(|a, b| a.record.hash == b.record.hash) {
        // A row that stands has already outlasted the deletes that are remembered for its key.
        let has_row = all.iter().any(|candidate| candidate.row().is_some());
        of_key.clear();
        of_key
            .extend(all.iter().filter(|other| !has_row || other.source != CandidateSource::Stored(KeyPlace::Deleted)));
        let Some(winner) = latest(&of_key, order) else { continue };
        decisions.replaced_rows.extend(all.iter().filter(|other| **other != winner).filter_map(Candidate::row));
        match winner.source {
            CandidateSource::Stored(_) => {}
            CandidateSource::New { makes_row: false, erasure_hashes, .. } => {
                decisions.deleted_keys.push(DeletedKey { record: winner.record, erasure_hashes });
            }
            CandidateSource::New { makes_row: true, .. } => {
                rows.entry(winner.record.partition).or_default().insert(winner.record.offset.0 as u64);
            }
        }
    }
    decisions
}

/// The latest of one key's records, which are sorted. Within a partition `order` decides. Offsets cannot be compared
/// across partitions, so there the later timestamp wins.
fn latest(candidates: &[Candidate], order: LatestOrder) -> Option<Candidate> {
    let by_partition = candidates.chunk_by(|a, b| a.record.partition == b.record.partition);
    let rank = |candidate: &&Candidate| order.arrange([candidate.record.offset.0, candidate.record.timestamp_ms]);
    let recency = |candidate: &&Candidate| match candidate.source {
        CandidateSource::Stored(_) => (candidate.record.timestamp_ms, None),
        CandidateSource::New { log_position, .. } => (candidate.record.timestamp_ms, Some(log_position)),
    };
    by_partition.filter_map(|same| same.iter().max_by_key(rank)).max_by_key(recency).copied()
}

impl Candidate {
    /// The file and position of the candidate's row, if it is one that the table has.
    fn row(&self) -> Option<(u32, u32)> {
        match self.source {
            CandidateSource::Stored(KeyPlace::Row { file, position }) => Some((file, position)),
            _ => None,
        }
    }
}

impl KeyPlace {
    fn file(self) -> Option<u32> {
        match self {
            Self::Row { file, .. } => Some(file),
            Self::Deleted => None,
        }
    }
}
