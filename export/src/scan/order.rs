//! Chooses the order in which a pass reads: each partition by offset, with the partitions interleaved in the order in
//! which they were written. Periods then mostly end one after another, and a block that partitions share is read once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, Offset, SegmentId, Topic};
use siltlog_reader::{ExtentWalker, ReadError, Reader};

use super::{PARALLEL_PARTITIONS, PartitionScope, ScanMode};

/// Merges the partitions' leaf extents into one sequence, and cuts that into jobs.
pub(super) struct ReadOrder<'a> {
    cursors: Vec<PartitionCursor<'a>>,
    /// The indexes of the cursors that have a next leaf, earliest leaf first.
    heap: BinaryHeap<Reverse<(ReadKey, usize)>>,
}

/// Walks one partition's wanted leaf extents.
struct PartitionCursor<'a> {
    wanted: &'a PartitionScope,
    mode: ScanMode,
    walk: ExtentWalker<'a>,
    next: Option<Extent>,
}

/// A leaf extent that a job reads.
pub(super) struct JobLeaf {
    /// The index of its partition in the scope.
    pub index: usize,
    pub extent: Extent,
    /// Where the partition's next wanted leaf begins.
    pub next_offset: Offset,
}

/// What leaves are ordered by: a time, then the segment, then the block's position in it.
type ReadKey = (i64, SegmentId, u64);

/// A tiny block still takes a request, so a job has at most this many blocks.
const BLOCKS_PER_JOB: usize = 16;

impl<'a> ReadOrder<'a> {
    /// Starts each partition at its entry in `offsets`, and moves that entry past the extents that the index rules out.
    pub async fn new(
        reader: &'a Reader,
        topic: &'a Topic,
        scope: &'a [PartitionScope],
        mode: ScanMode,
        offsets: &mut [Offset],
    ) -> Result<Self, ReadError> {
        let cursors = scope.iter().zip(&*offsets).map(async |(wanted, offset)| {
            let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
            let mut cursor = PartitionCursor { wanted, mode, walk: reader.walk(partition, *offset), next: None };
            cursor.advance().await.map(|_| cursor)
        });
        let cursors: Vec<_> = futures_util::stream::iter(cursors).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        cursors.iter().zip(offsets).for_each(|(cursor, offset)| *offset = cursor.next_offset().max(*offset));
        let heap = cursors
            .iter()
            .enumerate()
            .filter_map(|(index, cursor)| Some(Reverse((read_key(cursor.next.as_ref()?), index))));
        Ok(Self { heap: heap.collect(), cursors })
    }

    /// Returns the next leaves, whose blocks come to about `job_bytes`. The list is empty at the end of the pass.
    pub async fn next_job(&mut self, job_bytes: usize) -> Result<Vec<JobLeaf>, ReadError> {
        let (mut leaves, mut cost_bytes) = (Vec::<JobLeaf>::new(), 0);
        while let Some(Reverse(((_, segment, _), index))) = self.heap.pop() {
            let cursor = &mut self.cursors[index];
            // The partition's further leaves in the same segment are taken too, since the same request can fetch them.
            while let Some(next) = cursor.next.as_ref().filter(|next| next.block.segment == segment) {
                if leaves.last().is_none_or(|last| last.extent.block != next.block) {
                    if cost_bytes >= job_bytes {
                        self.heap.push(Reverse((read_key(next), index)));
                        return Ok(leaves);
                    }
                    cost_bytes += next.block.plain_bytes().max(job_bytes / BLOCKS_PER_JOB);
                }
                let extent = cursor.advance().await?.expect("there was a next leaf");
                leaves.push(JobLeaf { index, next_offset: cursor.next_offset(), extent });
            }
            self.heap.extend(cursor.next.as_ref().map(|next| Reverse((read_key(next), index))));
        }
        Ok(leaves)
    }
}

impl PartitionCursor<'_> {
    /// Moves to the following leaf, and returns the one that was next.
    async fn advance(&mut self) -> Result<Option<Extent>, ReadError> {
        let next = self.walk.next_where(0, |extent| self.mode.reads(self.wanted, extent)).await?;
        Ok(std::mem::replace(&mut self.next, next))
    }

    fn next_offset(&self) -> Offset {
        self.next.as_ref().map_or(Offset::MAX, |next| next.offsets.start)
    }
}

/// A leaf is ordered by when it was written. One that takes under half of a sealed block goes by its segment's oldest
/// commit instead, so that the leaves which share the block are read together.
fn read_key(leaf: &Extent) -> ReadKey {
    let is_small = leaf.bytes.len() < leaf.block.plain_bytes() / 2;
    let time_ms = leaf.sealed().filter(|_| is_small).map_or(leaf.written_ms, |sealed| sealed.born_ms);
    (time_ms, leaf.block.segment, leaf.block.position)
}
