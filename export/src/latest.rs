//! Finds the record that each key's row comes from, by sorting hashes of the keys: in memory while they fit, and
//! otherwise in runs on the disk that are then merged.
//!
//! In a partition the [`Order`] decides. Partitions have no common offsets, so between them the later timestamp wins.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use siltlog_segment::Record;
use siphasher::sip128::SipHasher13;

use crate::ExportError;
use crate::coverage::Area;
use crate::scan::{Pass, Piece, Source, Wanted};
use crate::scratch::{Scratch, Spilled};

/// What makes one of a key's records the latest in its partition.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// The highest offset, as in key compaction.
    #[default]
    Offset,
    /// The latest timestamp, and among equal ones the highest offset.
    Time,
}

#[derive(Default)]
pub(crate) struct KeyCounts {
    pub keyless_records: u64,
    /// Those for which the other [`Order`] would choose another record.
    pub keys_out_of_order: u64,
}

/// In the order of sorting, which puts a key's latest record in each partition before its others there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// Keyed at random, so that nobody can make two keys collide.
    hash: [u64; 2],
    partition: u32,
    /// The record's offset and timestamp, arranged by [`Order::arrange`].
    rank: Reverse<[i64; 2]>,
    /// The greatest second half of a rank, among this record and those that it supersedes.
    greatest_second: i64,
    makes_row: bool,
}

struct Keys {
    hasher: SipHasher13,
    order: Order,
    asked: Arc<[Area]>,
    entries: Vec<Entry>,
    keyless_count: u64,
}

struct Sorter {
    entries: Vec<Entry>,
    capacity: usize,
    scratch: Scratch,
    runs: Vec<Run>,
}

/// Sorted entries.
struct Run {
    spilled: VecDeque<Spilled>,
    ready: std::vec::IntoIter<Entry>,
}

/// A merge holds this many entries of each run.
const CHUNK_ENTRIES: usize = 1024;
const CHECK_EVERY: u64 = 1 << 16;

/// Narrows `scope` to the latest record of each key, if that is in `asked` and no tombstone.
pub(crate) async fn narrow(
    source: &Source<'_>,
    asked: &[Area],
    scope: &mut Vec<Wanted>,
    order: Order,
    folder: &Path,
) -> Result<KeyCounts, ExportError> {
    if scope.is_empty() {
        return Ok(KeyCounts::default());
    }
    // A record from before --from still supersedes others: one with an earlier time, those at lower offsets; and one at
    // a lower offset, those with earlier times in other partitions.
    let with_earlier = |(partition, area): (u32, &Area)| {
        let from_offset = match area.times_ms.start {
            i64::MIN => 0,
            _ => scope[scope.binary_search_by_key(&partition, |wanted| wanted.partition).ok()?].start_offset(),
        };
        let area = Area { offsets: from_offset..area.offsets.end, times_ms: i64::MIN..area.times_ms.end };
        (!area.is_empty()).then(|| Wanted::new(partition, [area]))
    };
    let history: Arc<[Wanted]> = (0..).zip(asked).filter_map(with_earlier).collect();
    let (host, shape) = (source.manifest.host(), source.shape);
    let hasher = SipHasher13::new_with_key(&host.random().to_le_bytes());
    let asked = Arc::<[Area]>::from(asked);
    let blank = move || Keys { hasher, order, asked: asked.clone(), entries: Vec::new(), keyless_count: 0 };
    let capacity = shape.keys_bytes / size_of::<Entry>();
    let mut sorter = Some(Sorter { entries: Vec::new(), capacity, scratch: Scratch::new(folder), runs: Vec::new() });
    let mut keyless_count = 0;
    let take = async |keys: Keys| {
        keyless_count += keys.keyless_count;
        let mut taken = sorter.take().expect("it is put back");
        sorter = Some(host.offload(move || taken.add(&keys.entries).map(|()| taken)).await?);
        Ok(())
    };
    source.scan(("finding the latest of each key", Pass::Records), &history, &mut |_, _| Ok(()), blank, take).await?;
    let sorter = sorter.expect("it is put back");
    let (mut survivors, keys_out_of_order) =
        host.offload(move || sorter.survivors(order, shape.survivors_bytes)).await?;
    scope.iter_mut().for_each(|wanted| wanted.only = survivors.remove(&wanted.partition));
    scope.retain(|wanted| wanted.only.is_some());
    Ok(KeyCounts { keyless_records: keyless_count, keys_out_of_order })
}

/// For each partition of a narrowed scope, the lowest offset that makes a row.
pub(crate) fn first_rows(scope: &[Wanted]) -> BTreeMap<u32, i64> {
    scope.iter().filter_map(|wanted| Some((wanted.partition, wanted.only.as_ref()?.min()? as i64))).collect()
}

impl Order {
    /// Puts the one that decides first. Applied to its own result, it gives back the offset and the timestamp.
    fn arrange(self, [offset, timestamp_ms]: [i64; 2]) -> [i64; 2] {
        if self == Self::Offset { [offset, timestamp_ms] } else { [timestamp_ms, offset] }
    }
}

impl Piece for Keys {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        let (area, timestamp_ms) = (&self.asked[partition as usize], record.timestamp_ms);
        let is_asked = area.offsets.contains(&offset) && area.has_time(timestamp_ms);
        let Some(key) = record.key else { return self.keyless_count += u64::from(is_asked) };
        let (hash, makes_row) = (self.hasher.hash(key).as_u64().into(), is_asked && record.value.is_some());
        let rank = self.order.arrange([offset, timestamp_ms]);
        self.entries.push(Entry { hash, partition, rank: Reverse(rank), greatest_second: rank[1], makes_row });
    }

    fn end(&mut self) {
        keep_latest(&mut self.entries);
    }
}

fn keep_latest(entries: &mut Vec<Entry>) {
    entries.sort_unstable();
    entries.dedup_by(|earlier, latest| latest.absorb(earlier));
}

impl Entry {
    /// Takes in a record that sorts after it, if that is of the same key and partition.
    fn absorb(&mut self, earlier: &Self) -> bool {
        let is_same = (self.hash, self.partition) == (earlier.hash, earlier.partition);
        if is_same {
            self.greatest_second = self.greatest_second.max(earlier.greatest_second);
        }
        is_same
    }
}

impl Sorter {
    fn add(&mut self, entries: &[Entry]) -> Result<(), ExportError> {
        if self.entries.len() + entries.len() > self.capacity {
            keep_latest(&mut self.entries);
            if self.entries.len() + entries.len() > self.capacity / 2 {
                let spilled = self.entries.chunks(CHUNK_ENTRIES).map(|chunk| self.scratch.put(&encode(chunk)));
                self.runs.push(Run { spilled: spilled.collect::<Result<_, _>>()?, ready: Vec::new().into_iter() });
                self.entries.clear();
            }
        }
        // Growing would hold two copies. Pages that are never written take no memory.
        if self.entries.len() + entries.len() > CHUNK_ENTRIES * CHUNK_ENTRIES / 16 {
            let _ = self.entries.try_reserve_exact(self.capacity.saturating_sub(self.entries.len()));
        }
        self.entries.extend_from_slice(entries);
        Ok(())
    }

    /// The offsets that make rows, by partition, and how many keys are out of order.
    fn survivors(
        mut self,
        order: Order,
        limit_bytes: usize,
    ) -> Result<(BTreeMap<u32, RoaringTreemap>, u64), ExportError> {
        keep_latest(&mut self.entries);
        self.runs.push(Run { spilled: VecDeque::new(), ready: self.entries.into_iter() });
        let mut heads = BinaryHeap::new();
        for (at, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.next()?.map(|entry| Reverse((entry, at))));
        }
        let (mut survivors, mut count, mut out_of_order) = (BTreeMap::<u32, RoaringTreemap>::new(), 0, 0);
        let mut by_partition = Vec::<Entry>::new();
        while let Some(&Reverse((first, _))) = heads.peek() {
            by_partition.clear();
            while let Some(&Reverse((entry, at))) = heads.peek().filter(|Reverse((next, _))| next.hash == first.hash) {
                heads.pop();
                heads.extend(self.runs[at].next()?.map(|entry| Reverse((entry, at))));
                if !by_partition.last_mut().is_some_and(|latest| latest.absorb(&entry)) {
                    by_partition.push(entry);
                }
            }
            let best = by_partition.iter().max_by_key(|entry| order.arrange(entry.rank.0)[1]).unwrap_or(&first);
            // Offsets can be compared only within a partition.
            let mut rivals =
                by_partition.iter().filter(|one| order == Order::Offset || one.partition == best.partition);
            out_of_order += u64::from(rivals.any(|one| one.greatest_second > best.rank.0[1]));
            if best.makes_row {
                survivors.entry(best.partition).or_default().insert(order.arrange(best.rank.0)[0] as u64);
                count += 1;
                if count % CHECK_EVERY == 0
                    && survivors.values().map(RoaringTreemap::serialized_size).sum::<usize>() > limit_bytes
                {
                    return Err(ExportError::TooManyKeys);
                }
            }
        }
        Ok((survivors, out_of_order))
    }
}

impl Run {
    fn next(&mut self) -> Result<Option<Entry>, ExportError> {
        if self.ready.len() == 0
            && let Some(spilled) = self.spilled.pop_front()
        {
            self.ready = decode(&spilled.read()?).into_iter();
        }
        Ok(self.ready.next())
    }
}

fn encode(entries: &[Entry]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(entries));
    for entry in entries {
        entry.hash.iter().for_each(|half| bytes.put_u64_le(*half));
        bytes.put_u32_le(entry.partition);
        entry.rank.0.iter().for_each(|half| bytes.put_i64_le(*half));
        bytes.put_i64_le(entry.greatest_second);
        bytes.put_u8(entry.makes_row.into());
    }
    bytes
}

fn decode(mut bytes: &[u8]) -> Vec<Entry> {
    let entry = || {
        bytes.has_remaining().then(|| Entry {
            hash: [bytes.get_u64_le(), bytes.get_u64_le()],
            partition: bytes.get_u32_le(),
            rank: Reverse([bytes.get_i64_le(), bytes.get_i64_le()]),
            greatest_second: bytes.get_i64_le(),
            makes_row: bytes.get_u8() != 0,
        })
    };
    std::iter::from_fn(entry).collect()
}
