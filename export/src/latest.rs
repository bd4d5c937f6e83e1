//! Finds the latest record of each key, for `--latest-per-key`. It sorts hashes of the keys: in memory while they fit,
//! and otherwise with an external merge sort.
//!
//! Within a partition the [`LatestOrder`] decides which record is the latest. Offsets cannot be compared across
//! partitions, so there the later timestamp wins.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use siltlog_metadata::Offset;
use siltlog_segment::Record;
use siphasher::sip128::SipHasher13;

use crate::ExportError;
use crate::coverage::Area;
use crate::scan::{Accumulator, PartitionScope, ScanMode, TopicScanner};
use crate::spill::{SpillWriter, SpilledChunk};

/// What makes one of a key's records the latest in its partition.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LatestOrder {
    /// The highest offset wins, as in key compaction.
    #[default]
    Offset,
    /// The latest timestamp wins, and among equal timestamps the highest offset.
    Time,
}

/// What the user is warned of after the search for the latest records.
#[derive(Default)]
pub(crate) struct KeyCounts {
    pub keyless_records: u64,
    /// How many keys would get another record under the other [`LatestOrder`].
    pub keys_out_of_order: u64,
}

/// One record of a key. The fields are in sort order, which puts a key's latest record in each partition before its
/// other records in that partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct KeyEntry {
    /// The key's hash. The hash function is keyed at random, so that nobody can make two keys collide.
    hash: [u64; 2],
    partition: u32,
    /// The record's offset and timestamp, arranged by [`LatestOrder::arrange`].
    rank: Reverse<[i64; 2]>,
    /// The greatest `rank[1]` of this record and those that it supersedes. If it exceeds this record's own, the two
    /// orders disagree about the key.
    max_secondary: i64,
    /// The record is in the requested range and is not a tombstone, so it gets a row if it is its key's latest.
    makes_row: bool,
}

/// Hashes the keys of one worker's share of the records.
struct KeyCollector {
    hasher: SipHasher13,
    order: LatestOrder,
    requested: Arc<[Area]>,
    entries: Vec<KeyEntry>,
    keyless_count: u64,
}

/// Sorts entries within a memory limit. What does not fit is spilled to disk in sorted runs, which are merged at the
/// end.
struct KeySorter {
    entries: Vec<KeyEntry>,
    capacity: usize,
    spill: SpillWriter,
    sorted_runs: Vec<SortedRun>,
}

/// One input of the merge: sorted entries, of which `ready` come first and `spilled` follow.
struct SortedRun {
    spilled: VecDeque<SpilledChunk>,
    ready: std::vec::IntoIter<KeyEntry>,
}

/// Entries are spilled in chunks of this many, and the merge holds one chunk of each sorted run in memory.
const CHUNK_ENTRIES: usize = 1024;
/// The size of the latest offsets is checked against its limit each time this many more have been found.
const SIZE_CHECK_INTERVAL: u64 = 1 << 16;

/// Narrows `scope` to the latest record of each key, if that record is in `requested` and is not a tombstone.
pub(crate) async fn narrow_to_latest(
    scanner: &TopicScanner<'_>,
    requested: &[Area],
    scope: &mut Vec<PartitionScope>,
    order: LatestOrder,
    temp_dir: &Path,
) -> Result<KeyCounts, ExportError> {
    if scope.is_empty() {
        return Ok(KeyCounts::default());
    }
    // Records from before --from must be read too, since they can supersede records in the range. One with an earlier
    // time supersedes those at lower offsets, and one at a lower offset supersedes those with earlier times in other
    // partitions.
    let with_earlier = |(partition, area): (u32, &Area)| {
        let from_offset = match area.times_ms.start {
            i64::MIN => Offset::ZERO,
            _ => scope[scope.binary_search_by_key(&partition, |wanted| wanted.partition).ok()?].start_offset(),
        };
        let area = Area { offsets: from_offset..area.offsets.end, times_ms: i64::MIN..area.times_ms.end };
        (!area.is_empty()).then(|| PartitionScope::new(partition, [area]))
    };
    let with_superseding: Arc<[PartitionScope]> = (0..).zip(requested).filter_map(with_earlier).collect();
    let (host, limits) = (scanner.manifest.host(), scanner.limits);
    let hasher = SipHasher13::new_with_key(&host.random().to_le_bytes());
    let requested = Arc::<[Area]>::from(requested);
    let new_collector =
        move || KeyCollector { hasher, order, requested: requested.clone(), entries: Vec::new(), keyless_count: 0 };
    let capacity = limits.key_sort_bytes / size_of::<KeyEntry>();
    let mut sorter =
        Some(KeySorter { entries: Vec::new(), capacity, spill: SpillWriter::new(temp_dir), sorted_runs: Vec::new() });
    let mut keyless_count = 0;
    let merge = async |keys: KeyCollector| {
        keyless_count += keys.keyless_count;
        let mut taken = sorter.take().expect("it is put back");
        sorter = Some(host.offload(move || taken.add(&keys.entries).map(|()| taken)).await?);
        Ok(())
    };
    scanner
        .scan(
            ("finding the latest of each key", ScanMode::All),
            &with_superseding,
            &mut |_, _| Ok(()),
            new_collector,
            merge,
        )
        .await?;
    let sorter = sorter.expect("it is put back");
    let (mut latest_offsets, keys_out_of_order) =
        host.offload(move || sorter.latest_offsets(order, limits.latest_offsets_bytes)).await?;
    scope.iter_mut().for_each(|wanted| wanted.only_offsets = latest_offsets.remove(&wanted.partition));
    scope.retain(|wanted| wanted.only_offsets.is_some());
    Ok(KeyCounts { keyless_records: keyless_count, keys_out_of_order })
}

/// Returns the lowest offset that makes a row, for each partition of a narrowed scope.
pub(crate) fn first_rows(scope: &[PartitionScope]) -> BTreeMap<u32, Offset> {
    scope
        .iter()
        .filter_map(|wanted| Some((wanted.partition, Offset(wanted.only_offsets.as_ref()?.min()? as i64))))
        .collect()
}

impl LatestOrder {
    /// Puts whichever of the offset and the timestamp decides first. Applied to its own result, it gives back the
    /// offset and the timestamp.
    fn arrange(self, [offset, timestamp_ms]: [i64; 2]) -> [i64; 2] {
        if self == Self::Offset { [offset, timestamp_ms] } else { [timestamp_ms, offset] }
    }
}

impl Accumulator for KeyCollector {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let (area, timestamp_ms) = (&self.requested[partition as usize], record.timestamp_ms);
        let is_requested = area.offsets.contains(&offset) && area.contains_time(timestamp_ms);
        let Some(key) = record.key else { return self.keyless_count += u64::from(is_requested) };
        let (hash, makes_row) = (self.hasher.hash(key).as_u64().into(), is_requested && record.value.is_some());
        let rank = self.order.arrange([offset.0, timestamp_ms]);
        self.entries.push(KeyEntry { hash, partition, rank: Reverse(rank), max_secondary: rank[1], makes_row });
    }

    fn end(&mut self) {
        keep_latest(&mut self.entries);
    }
}

/// Sorts `entries`, and keeps only the latest for each key and partition.
fn keep_latest(entries: &mut Vec<KeyEntry>) {
    entries.sort_unstable();
    entries.dedup_by(|earlier, latest| latest.supersede(earlier));
}

impl KeyEntry {
    /// Merges in a superseded entry, which sorts after this one. Returns false if it is of another key or partition.
    fn supersede(&mut self, earlier: &Self) -> bool {
        let is_same = (self.hash, self.partition) == (earlier.hash, earlier.partition);
        if is_same {
            self.max_secondary = self.max_secondary.max(earlier.max_secondary);
        }
        is_same
    }
}

impl KeySorter {
    fn add(&mut self, entries: &[KeyEntry]) -> Result<(), ExportError> {
        if self.entries.len() + entries.len() > self.capacity {
            keep_latest(&mut self.entries);
            if self.entries.len() + entries.len() > self.capacity / 2 {
                let spilled = self.entries.chunks(CHUNK_ENTRIES).map(|chunk| self.spill.put(&encode(chunk)));
                self.sorted_runs
                    .push(SortedRun { spilled: spilled.collect::<Result<_, _>>()?, ready: Vec::new().into_iter() });
                self.entries.clear();
            }
        }
        // The full capacity is reserved at once, since growing the vector would hold two copies. Pages that are never
        // written take no memory.
        if self.entries.len() + entries.len() > CHUNK_ENTRIES * CHUNK_ENTRIES / 16 {
            let _ = self.entries.try_reserve_exact(self.capacity.saturating_sub(self.entries.len()));
        }
        self.entries.extend_from_slice(entries);
        Ok(())
    }

    /// Merges the sorted runs. Returns the offsets that make rows, by partition, and for how many keys the two orders
    /// disagree.
    fn latest_offsets(
        mut self,
        order: LatestOrder,
        limit_bytes: usize,
    ) -> Result<(BTreeMap<u32, RoaringTreemap>, u64), ExportError> {
        keep_latest(&mut self.entries);
        self.sorted_runs.push(SortedRun { spilled: VecDeque::new(), ready: self.entries.into_iter() });
        let mut heap = BinaryHeap::new();
        for (at, sorted_run) in self.sorted_runs.iter_mut().enumerate() {
            heap.extend(sorted_run.next()?.map(|entry| Reverse((entry, at))));
        }
        let (mut latest_offsets, mut count, mut out_of_order) = (BTreeMap::<u32, RoaringTreemap>::new(), 0, 0);
        let mut by_partition = Vec::<KeyEntry>::new();
        while let Some(&Reverse((first, _))) = heap.peek() {
            by_partition.clear();
            while let Some(&Reverse((entry, at))) = heap.peek().filter(|Reverse((next, _))| next.hash == first.hash) {
                heap.pop();
                heap.extend(self.sorted_runs[at].next()?.map(|entry| Reverse((entry, at))));
                if !by_partition.last_mut().is_some_and(|latest| latest.supersede(&entry)) {
                    by_partition.push(entry);
                }
            }
            let best = by_partition.iter().max_by_key(|entry| order.arrange(entry.rank.0)[1]).unwrap_or(&first);
            // Offsets can be compared only within a partition.
            let mut comparable =
                by_partition.iter().filter(|entry| order == LatestOrder::Offset || entry.partition == best.partition);
            out_of_order += u64::from(comparable.any(|entry| entry.max_secondary > best.rank.0[1]));
            if best.makes_row {
                latest_offsets.entry(best.partition).or_default().insert(order.arrange(best.rank.0)[0] as u64);
                count += 1;
                if count % SIZE_CHECK_INTERVAL == 0
                    && latest_offsets.values().map(RoaringTreemap::serialized_size).sum::<usize>() > limit_bytes
                {
                    return Err(ExportError::TooManyKeys);
                }
            }
        }
        Ok((latest_offsets, out_of_order))
    }
}

impl SortedRun {
    fn next(&mut self) -> Result<Option<KeyEntry>, ExportError> {
        if self.ready.len() == 0
            && let Some(spilled) = self.spilled.pop_front()
        {
            self.ready = decode(&spilled.read()?).into_iter();
        }
        Ok(self.ready.next())
    }
}

fn encode(entries: &[KeyEntry]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(entries));
    for entry in entries {
        entry.hash.iter().for_each(|half| bytes.put_u64_le(*half));
        bytes.put_u32_le(entry.partition);
        entry.rank.0.iter().for_each(|half| bytes.put_i64_le(*half));
        bytes.put_i64_le(entry.max_secondary);
        bytes.put_u8(entry.makes_row.into());
    }
    bytes
}

fn decode(mut bytes: &[u8]) -> Vec<KeyEntry> {
    let entry = || {
        bytes.has_remaining().then(|| KeyEntry {
            hash: [bytes.get_u64_le(), bytes.get_u64_le()],
            partition: bytes.get_u32_le(),
            rank: Reverse([bytes.get_i64_le(), bytes.get_i64_le()]),
            max_secondary: bytes.get_i64_le(),
            makes_row: bytes.get_u8() != 0,
        })
    };
    std::iter::from_fn(entry).collect()
}
