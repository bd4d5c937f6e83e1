//! The order in which a pass reads: each partition by offset, and all of them abreast in the order in which they were
//! written. Dates then mostly end one after another, and a block that partitions share is read once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, SegmentId, Topic};
use siltlog_reader::{ReadError, Reader, Walk};

use super::{PARALLEL_PARTITIONS, Pass, Wanted};

pub(super) struct Order<'a> {
    cursors: Vec<Cursor<'a>>,
    /// The cursors that have a next leaf.
    turns: BinaryHeap<Reverse<(Turn, usize)>>,
}

struct Cursor<'a> {
    wanted: &'a Wanted,
    pass: Pass,
    walk: Walk<'a>,
    next: Option<Extent>,
}

pub(super) struct Leaf {
    /// Its partition's place in the scope.
    pub index: usize,
    pub extent: Extent,
    /// Where the partition's next wanted leaf begins.
    pub next_offset: i64,
}

type Turn = (i64, SegmentId, u64);

/// A tiny block still takes a request, so a job has at most this many.
const BLOCKS_PER_JOB: usize = 16;

impl<'a> Order<'a> {
    /// Also moves each of `offsets` past what the index rules out.
    pub async fn new(
        reader: &'a Reader,
        topic: &'a Topic,
        scope: &'a [Wanted],
        pass: Pass,
        offsets: &mut [i64],
    ) -> Result<Self, ReadError> {
        let cursors = scope.iter().zip(&*offsets).map(async |(wanted, offset)| {
            let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
            let mut cursor = Cursor { wanted, pass, walk: reader.walk(partition, *offset), next: None };
            cursor.advance().await.map(|_| cursor)
        });
        let cursors: Vec<_> = futures_util::stream::iter(cursors).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        cursors.iter().zip(offsets).for_each(|(cursor, offset)| *offset = cursor.next_offset().max(*offset));
        let turns =
            cursors.iter().enumerate().filter_map(|(index, one)| Some(Reverse((turn(one.next.as_ref()?), index))));
        Ok(Self { turns: turns.collect(), cursors })
    }

    /// The leaves of blocks that come to about `job_bytes`. None at the end.
    pub async fn next_job(&mut self, job_bytes: usize) -> Result<Vec<Leaf>, ReadError> {
        let (mut leaves, mut cost_bytes) = (Vec::<Leaf>::new(), 0);
        while let Some(Reverse(((_, segment, _), index))) = self.turns.pop() {
            let cursor = &mut self.cursors[index];
            // What follows in the same segment comes with the same request.
            while let Some(next) = cursor.next.as_ref().filter(|next| next.block.segment == segment) {
                if leaves.last().is_none_or(|last| last.extent.block != next.block) {
                    if cost_bytes >= job_bytes {
                        self.turns.push(Reverse((turn(next), index)));
                        return Ok(leaves);
                    }
                    cost_bytes += next.block.plain_bytes().max(job_bytes / BLOCKS_PER_JOB);
                }
                let extent = cursor.advance().await?.expect("there was a next leaf");
                leaves.push(Leaf { index, next_offset: cursor.next_offset(), extent });
            }
            self.turns.extend(cursor.next.as_ref().map(|next| Reverse((turn(next), index))));
        }
        Ok(leaves)
    }
}

impl Cursor<'_> {
    /// Returns the leaf that was next.
    async fn advance(&mut self) -> Result<Option<Extent>, ReadError> {
        let next = self.walk.next_where(0, |extent| self.pass.reads(self.wanted, extent)).await?;
        Ok(std::mem::replace(&mut self.next, next))
    }

    fn next_offset(&self) -> i64 {
        self.next.as_ref().map_or(i64::MAX, |next| next.offsets.start)
    }
}

fn turn(leaf: &Extent) -> Turn {
    let is_small = leaf.bytes.len() < leaf.block.plain_bytes() / 2;
    let time_ms = leaf.sealed().filter(|_| is_small).map_or(leaf.written_ms, |sealed| sealed.born_ms);
    (time_ms, leaf.block.segment, leaf.block.position)
}
