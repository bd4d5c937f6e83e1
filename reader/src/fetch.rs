use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use siltlog_metadata::{Abort, Extent, Partition, State, Topic, TopicRef};
use siltlog_segment::{HEADER_BYTES, Placed, Rope};
use siltlog_store::Grant;
use tokio::time::Instant;

use crate::ahead::Served;
use crate::cache::BlockKey;
use crate::load::PARALLEL_READS;
use crate::parked::Spot;
use crate::plan::{Plan, Run, bytes_from};
use crate::{Aborted, Blocks, ReadAhead, ReadError, Reader, batches, locate};

#[derive(Debug, Clone)]
pub struct Fetch {
    pub partitions: Vec<FetchPartition>,
    /// The answer's first batch is sent whole, whatever this and [`Want::max_bytes`] say.
    pub max_bytes: usize,
    /// How much there must be before the wait ends early.
    pub min_bytes: usize,
    pub isolation: Isolation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted,
    /// Answers end before the first open transaction, and say which of their batches are aborted.
    Committed,
}

#[derive(Debug, Clone)]
pub struct FetchPartition {
    pub topic: TopicRef,
    pub partition: u32,
    pub offset: i64,
    pub max_bytes: usize,
}

pub struct Fetched {
    /// One for each want, all from one state.
    pub partitions: Vec<Result<FetchedPartition, ReadError>>,
    /// Hold this for as long as the records.
    pub memory: Grant,
    /// When the wait for records ended, and the reading began.
    pub began_at: Instant,
}

#[derive(Debug)]
pub struct FetchedPartition {
    pub start_offset: i64,
    pub stable_offset: i64,
    pub end_offset: i64,
    /// Under [`Isolation::Committed`], those that overlap the batches.
    pub aborted: Aborted,
    /// Whole batches with their offsets stamped. The first may begin before the offset that was wanted.
    pub batches: Rope,
    /// Where to fetch from next.
    pub next_offset: i64,
    /// Whether `next_offset` lies beyond the batches, because the partition's last records have been removed.
    pub ends_vacant: bool,
}

/// Kafka's `fetch.max.bytes` on the broker.
pub(crate) const MAX_ANSWER_BYTES: usize = 55 << 20;

impl Reader {
    /// Waits until there is enough to answer with or `give_up` resolves, then reads.
    pub async fn fetch(&self, fetch: &Fetch, ahead: &mut ReadAhead, give_up: impl Future<Output = ()>) -> Fetched {
        let (mut state, mut is_confirmed) = self.wait(fetch, give_up, true).await;
        loop {
            let (mut fetched, damaged) = self.read(&state, fetch, ahead).await;
            let is_doubtful =
                |part: &Result<FetchedPartition, ReadError>| !matches!(part, Ok(_) | Err(ReadError::Unavailable(_)));
            if !fetched.partitions.iter().any(is_doubtful) || (is_confirmed && damaged.is_empty()) {
                return fetched;
            }
            // Another process may have just written what we lack, or replaced the object that we could not read.
            match self.manifest.sync().await {
                Ok(head) if is_confirmed && damaged.iter().all(|(want, extent)| still_holds(&head, want, extent)) => {
                    return fetched;
                }
                Ok(head) => (state, is_confirmed) = (head, true),
                Err(error) => {
                    let doubtful = fetched.partitions.iter_mut().filter(|part| is_doubtful(part));
                    doubtful.for_each(|part| *part = Err(error.clone().into()));
                    return fetched;
                }
            }
        }
    }

    /// Waits as [`Self::fetch`] does. Returns the state to answer from, and whether the head has been confirmed since the
    /// fetch arrived.
    pub async fn wait(&self, fetch: &Fetch, give_up: impl Future<Output = ()>, will_read: bool) -> (Arc<State>, bool) {
        let mut give_up = std::pin::pin!(give_up);
        let (mut is_confirmed, mut spot) = (false, None::<Spot>);
        loop {
            let state = self.manifest.snapshot();
            match ready_bytes(&state, fetch) {
                Ok(size_bytes) if size_bytes >= fetch.min_bytes => return (state, is_confirmed),
                Ok(_) => {}
                // A consumer that is ahead of this node is at the end, and should wait there like any other.
                Err(_) if !is_confirmed && self.manifest.sync().await.is_ok() => {
                    is_confirmed = true;
                    continue;
                }
                Err(_) => return (state, is_confirmed),
            }
            let part = |want: &FetchPartition| Some((state.find(&want.topic)?.id, want.partition));
            let parts = Vec::from_iter(fetch.partitions.iter().filter_map(part));
            drop(state);
            if will_read {
                self.tails.note(parts.iter().map(|(topic, _)| *topic));
            }
            // A name may have come to stand for another topic.
            let Some(spot) = spot.as_ref().filter(|spot| spot.is_for(&parts)) else {
                spot = Some(self.parked.park(&self.manifest, parts));
                continue;
            };
            tokio::select! {
                biased;
                () = &mut give_up => return (self.manifest.snapshot(), is_confirmed),
                () = spot.changed() => {}
            }
        }
    }

    /// Also returns the wants that met damage, each with the extent in the state that led to it.
    async fn read<'a>(
        &self,
        state: &State,
        fetch: &'a Fetch,
        ahead: &mut ReadAhead,
    ) -> (Fetched, Vec<(&'a FetchPartition, Extent)>) {
        let began_at = Instant::now();
        // Clients often leave an answer unread for a while. As memory runs short answers get smaller, down to one block.
        let max_cost = self.answers.free_bytes() / 12;
        let mut bytes_left = fetch.max_bytes.min(MAX_ANSWER_BYTES);
        let mut plan = Plan::new(bytes_left, max_cost);
        let found: Vec<_> = fetch.partitions.iter().map(|want| resolve(state, want)).collect();
        // Planning goes partition by partition, and would wait for their lists one after another.
        let openings = fetch.partitions.iter().zip(&found).filter_map(|(want, found)| {
            let (_, partition) = found.as_ref().ok()?;
            let is_list = partition.extents_from(want.offset).next()?.height > 0;
            is_list.then_some(async move { self.walk(partition, want.offset).next_leaf().await })
        });
        join_all(openings.take(PARALLEL_READS).collect::<Vec<_>>()).await;
        let mut planned = Vec::with_capacity(found.len());
        for (want, found) in fetch.partitions.iter().zip(found) {
            planned.push(match found {
                Ok((topic, partition)) => {
                    let offsets = want.offset..fetch.isolation.end_of(partition);
                    Ok((topic, partition, plan.add(self, partition, offsets, want.max_bytes).await))
                }
                Err(error) => Err(error),
            });
        }
        let memory = self.answers.take(plan.block_bytes).await;
        let wanted: Vec<_> = plan.blocks.values().map(|(block, _)| block.clone()).collect();
        let blocks = self.load_as(&wanted, |block| plan.blocks[&BlockKey::from(block)].1);
        let searches = fetch.partitions.iter().zip(&planned).map(|(want, planned)| async move {
            match planned {
                Ok((_, partition, run)) if fetch.isolation == Isolation::Committed => {
                    self.aborted(partition, run.offsets(want.offset)).await
                }
                _ => Ok(Aborted::default()),
            }
        });
        let searches = futures_util::stream::iter(searches.collect::<Vec<_>>()).buffered(PARALLEL_READS);
        let (blocks, aborted) = tokio::join!(biased; blocks, searches.collect::<Vec<_>>());

        let mut parts = Vec::with_capacity(planned.len());
        let (mut served, mut damaged) = (Vec::new(), Vec::new());
        let mut is_first = true;
        for ((want, planned), aborted) in fetch.partitions.iter().zip(planned).zip(aborted) {
            parts.push(planned.and_then(|(topic, partition, run)| {
                let aborted = aborted.inspect_err(|error| {
                    let tops = partition.extents_aborting(run.offsets(want.offset));
                    let tops = tops.filter(|_| matches!(error, ReadError::Damaged { .. }));
                    damaged.extend(tops.map(|extent| (want, extent.clone())));
                })?;
                let mut part = FetchedPartition::empty(partition, want.offset);
                // What comes before a failure is served; the next fetch then starts at the failure, and reports it.
                if let Err(error) = part.fill(run, &blocks, want.max_bytes.min(bytes_left), is_first)
                    && part.batches.is_empty()
                {
                    let top = partition.extents_from(want.offset).next();
                    let top = top.filter(|_| matches!(error, ReadError::Damaged { .. }));
                    damaged.extend(top.map(|extent| (want, extent.clone())));
                    return Err(error);
                }
                let overlaps = |abort: &&Abort| !part.batches.is_empty() && abort.first_offset < part.next_offset;
                part.aborted = Aborted::new(aborted.all().iter().filter(overlaps).copied().collect());
                is_first &= part.batches.is_empty();
                bytes_left = bytes_left.saturating_sub(part.batches.len());
                served.push(Served {
                    topic: topic.id,
                    index: want.partition,
                    partition,
                    offsets: want.offset..part.next_offset,
                });
                Ok(part)
            }));
        }
        ahead.advance(self, &served);
        (Fetched { partitions: parts, memory, began_at }, damaged)
    }
}

impl Isolation {
    pub fn end_of(self, partition: &Partition) -> i64 {
        match self {
            Self::Uncommitted => partition.end_offset(),
            Self::Committed => partition.stable_offset(),
        }
    }
}

impl FetchedPartition {
    pub(crate) fn empty(partition: &Partition, next_offset: i64) -> Self {
        Self {
            start_offset: partition.start_offset(),
            stable_offset: partition.stable_offset(),
            end_offset: partition.end_offset(),
            aborted: Aborted::default(),
            batches: Rope::default(),
            next_offset,
            ends_vacant: false,
        }
    }

    fn fill(&mut self, run: Run, blocks: &Blocks, max_bytes: usize, is_first: bool) -> Result<(), ReadError> {
        for leaf in &run.leaves {
            let block = blocks[&BlockKey::from(&*leaf.block)].as_ref().map_err(Clone::clone)?;
            for placed in batches(leaf, block)?.into_iter().take_while(|one| one.base_offset < run.until_offset) {
                // A consumer that got only records from before its offset would ask again for ever.
                if placed.records_end_offset() > self.next_offset && !self.push(&placed, max_bytes, is_first) {
                    return Ok(());
                }
            }
        }
        // So would one whose position could not reach the end, where the last records have been removed.
        if run.is_all? && self.next_offset < run.until_offset {
            (self.next_offset, self.ends_vacant) = (run.until_offset, true);
        }
        Ok(())
    }

    fn push(&mut self, placed: &Placed, max_bytes: usize, is_first: bool) -> bool {
        let fits =
            self.batches.len() + placed.batch.bytes().len() <= max_bytes || (is_first && self.batches.is_empty());
        if fits {
            placed.batch.stamp_into(placed.base_offset, &mut self.batches);
            self.next_offset = placed.end_offset();
        }
        fits
    }
}

pub(crate) fn resolve<'a>(state: &'a State, want: &FetchPartition) -> Result<(&'a Topic, &'a Partition), ReadError> {
    let (topic, partition) = locate(state, &want.topic, want.partition)?;
    let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
    if !(start_offset..=end_offset).contains(&want.offset) {
        return Err(ReadError::OutOfRange { start_offset, end_offset });
    }
    Ok((topic, partition))
}

fn still_holds(state: &State, want: &FetchPartition, extent: &Extent) -> bool {
    let last_offset = extent.offsets.end - 1;
    resolve(state, want).is_ok_and(|(_, partition)| partition.extents_from(last_offset).next() == Some(extent))
}

/// How much an answer would hold, counted no further than the fetch's minimum.
fn ready_bytes(state: &State, fetch: &Fetch) -> Result<usize, ReadError> {
    let mut total_bytes = 0;
    for want in &fetch.partitions {
        let limit_bytes = want.max_bytes.max(1).min(fetch.min_bytes.saturating_sub(total_bytes));
        let (partition, mut size_bytes) = (resolve(state, want)?.1, 0);
        let until_offset = fetch.isolation.end_of(partition);
        if want.offset >= until_offset {
            continue;
        }
        for extent in partition.extents_in(want.offset..until_offset) {
            if size_bytes >= limit_bytes {
                break;
            }
            size_bytes += bytes_from(extent, want.offset) - bytes_from(extent, until_offset);
        }
        total_bytes += if size_bytes == 0 { HEADER_BYTES } else { size_bytes };
    }
    Ok(total_bytes)
}
