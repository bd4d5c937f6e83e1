//! Kafka's fetch: waits until there are records, then reads an unbroken run of batches from each partition.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use siltlog_metadata::{Abort, Extent, Offset, Partition, State, Topic, TopicRef};
use siltlog_segment::HEADER_BYTES;
use siltlog_store::Grant;
use tokio::time::Instant;

use crate::answer::{AnswerBlocks, AnswerLimits};
use crate::block_form::BlockForm;
use crate::block_key::BlockKey;
use crate::load::PARALLEL_READS;
use crate::plan::{FetchPlan, PartitionPlan, bytes_from};
use crate::read_ahead::ServedRange;
use crate::waiters::FetchWaiter;
use crate::{AbortedTransactions, FetchedPartition, ReadAhead, ReadError, Reader, locate};

/// A request for the batches of some partitions.
#[derive(Debug, Clone)]
pub struct Fetch {
    pub partitions: Vec<FetchPartition>,
    /// The limit on the whole answer. Its first batch is sent whole, even if it exceeds this or
    /// [`FetchPartition::max_bytes`].
    pub max_bytes: usize,
    /// The fetch stops waiting as soon as this many bytes are available.
    pub min_bytes: usize,
    pub isolation: Isolation,
    /// Whether repacked batches are compressed again, in their producers' codecs. That is wasted on a caller in this
    /// process which only reads their records.
    pub compresses: bool,
}

/// Kafka's `isolation.level`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Answers reach to the end of the partition, whatever the state of its transactions.
    Uncommitted,
    /// Answers end before the first open transaction, and say which of their batches are aborted.
    Committed,
}

/// What a [`Fetch`] asks of one partition.
#[derive(Debug, Clone)]
pub struct FetchPartition {
    pub topic: TopicRef,
    pub partition: u32,
    pub offset: Offset,
    pub max_bytes: usize,
}

/// The answer to a [`Fetch`].
pub struct Fetched {
    /// One result for each requested partition, in the request's order. All come from one state.
    pub partitions: Vec<Result<FetchedPartition, ReadError>>,
    /// The memory that the batches take. Hold it for as long as they are held.
    pub memory: Grant,
    /// When the wait for records ended, and the reading began.
    pub began_at: Instant,
}

/// Kafka's `fetch.max.bytes` on the broker.
pub(crate) const MAX_ANSWER_BYTES: usize = 55 << 20;

impl Reader {
    /// Waits until `min_bytes` are available or `give_up` resolves, then reads. An error that stale state could explain
    /// is reported only after it has been confirmed at the head of the chain.
    pub async fn fetch(&self, fetch: &Fetch, ahead: &mut ReadAhead, give_up: impl Future<Output = ()>) -> Fetched {
        let (mut state, mut is_confirmed) = self.wait_for_records(fetch, give_up, true).await;
        loop {
            let resumed = ahead.erased_runs.skip(&state, fetch);
            let (mut fetched, damaged) = self.read(&state, &resumed, ahead).await;
            ahead.erased_runs.record(&state, fetch, &mut fetched.partitions);
            let may_be_stale = |result: &Result<FetchedPartition, ReadError>| {
                !matches!(result, Ok(_) | Err(ReadError::Unavailable(_)))
            };
            if !fetched.partitions.iter().any(may_be_stale) || (is_confirmed && damaged.is_empty()) {
                return fetched;
            }
            // Another process may have just written what this state lacks, or replaced the object that could not be
            // read.
            match self.manifest.sync().await {
                Ok(head)
                    if is_confirmed
                        && damaged.iter().all(|(request, extent)| still_references(&head, request, extent)) =>
                {
                    return fetched;
                }
                Ok(head) => (state, is_confirmed) = (head, true),
                Err(error) => {
                    let unconfirmed = fetched.partitions.iter_mut().filter(|result| may_be_stale(result));
                    unconfirmed.for_each(|result| *result = Err(error.clone().into()));
                    return fetched;
                }
            }
        }
    }

    /// Waits as [`Self::fetch`] does. Returns the state to answer from, and whether the head has been confirmed since
    /// the fetch arrived. If `will_read` is set, new blocks of the awaited topics are cached as they are written.
    pub async fn wait_for_records(
        &self,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
        will_read: bool,
    ) -> (Arc<State>, bool) {
        let mut give_up = std::pin::pin!(give_up);
        let (mut is_confirmed, mut waiter) = (false, None::<FetchWaiter>);
        loop {
            let state = self.manifest.snapshot();
            match ready_bytes(&state, fetch) {
                Ok(size_bytes) if size_bytes >= fetch.min_bytes => return (state, is_confirmed),
                Ok(_) => {}
                // A consumer may be ahead of this node. Once the node has caught up, the consumer is at the end and
                // should wait there like any other.
                Err(_) if !is_confirmed && self.manifest.sync().await.is_ok() => {
                    is_confirmed = true;
                    continue;
                }
                Err(_) => return (state, is_confirmed),
            }
            let id_of = |request: &FetchPartition| Some((state.find(&request.topic)?.id, request.partition));
            let partitions = Vec::from_iter(fetch.partitions.iter().filter_map(id_of));
            drop(state);
            if will_read {
                self.tailed_topics.touch(partitions.iter().map(|(topic, _)| *topic));
            }
            // The fetch registers again if a name now stands for another topic. After registering it checks the state
            // once more, so that no commit is missed.
            let Some(waiter) = waiter.as_ref().filter(|waiter| waiter.is_for(&partitions)) else {
                waiter = Some(self.waiters.register(&self.manifest, partitions));
                continue;
            };
            tokio::select! {
                biased;
                () = &mut give_up => return (self.manifest.snapshot(), is_confirmed),
                () = waiter.changed() => {}
            }
        }
    }

    /// Reads the answer from `state`. It also returns each requested partition that ran into damage, with the extent in
    /// the state that led there.
    async fn read<'a>(
        &self,
        state: &State,
        fetch: &'a Fetch,
        ahead: &mut ReadAhead,
    ) -> (Fetched, Vec<(&'a FetchPartition, Extent)>) {
        let began_at = Instant::now();
        // Clients often leave an answer unread for a while. So answers get smaller as memory runs short, down to one
        // block.
        let max_cost = self.answer_budget.free_bytes() / 12;
        let mut bytes_left = fetch.max_bytes.min(MAX_ANSWER_BYTES);
        let mut plan = FetchPlan::new(bytes_left, max_cost, fetch.compresses);
        let planned = self.plan_partitions(state, fetch, &mut plan).await;
        let memory = self.answer_budget.take(plan.block_bytes).await;
        let load = async |form| {
            let of_form = plan.blocks.iter().filter(|((_, planned_form), _)| *planned_form == form);
            let wanted = Vec::from_iter(of_form.map(|(_, (block, _))| block.clone()));
            self.load_with_priority(&wanted, form, |block| plan.blocks[&(BlockKey::from(block), form)].1).await
        };
        let abort_searches = fetch.partitions.iter().zip(&planned).map(|(request, planned)| async move {
            match planned {
                Ok((_, partition, partition_plan)) if fetch.isolation == Isolation::Committed => {
                    self.aborted(partition, partition_plan.offsets(request.offset)).await
                }
                _ => Ok(AbortedTransactions::default()),
            }
        });
        let abort_searches = futures_util::stream::iter(abort_searches.collect::<Vec<_>>()).buffered(PARALLEL_READS);
        let (plain, recompressed, aborted) = tokio::join!(
            biased;
            load(BlockForm::Plain),
            load(BlockForm::Recompressed),
            abort_searches.collect::<Vec<_>>()
        );

        let (blocks, mut results) = (Arc::new(AnswerBlocks { plain, recompressed }), Vec::with_capacity(planned.len()));
        let (mut served, mut damaged) = (Vec::new(), Vec::new());
        let mut is_first = true;
        for ((request, planned), aborted) in fetch.partitions.iter().zip(planned).zip(aborted) {
            let answer = async {
                let (topic, partition, partition_plan) = planned?;
                let aborted = aborted.inspect_err(|error| {
                    let tops = partition.extents_aborting(partition_plan.offsets(request.offset));
                    let tops = tops.filter(|_| matches!(error, ReadError::Damaged { .. }));
                    damaged.extend(tops.map(|extent| (request, extent)));
                })?;
                let limits = AnswerLimits {
                    max_bytes: request.max_bytes.min(bytes_left),
                    is_first,
                    compresses: fetch.compresses,
                };
                let empty = FetchedPartition::empty(partition, request.offset);
                let (outcome, mut fetched) = self.fill(empty, partition_plan, blocks.clone(), limits).await;
                // The batches before a failure are served. The next fetch then starts at the failure, and reports it.
                if let Err(error) = outcome
                    && fetched.next_offset == request.offset
                {
                    let top = partition.extents_from(request.offset).next();
                    let top = top.filter(|_| matches!(error, ReadError::Damaged { .. }));
                    damaged.extend(top.map(|extent| (request, extent)));
                    return Err(error);
                }
                let overlaps =
                    |abort: &&Abort| !fetched.batches.is_empty() && abort.first_offset() < fetched.next_offset;
                fetched.aborted = AbortedTransactions::new(aborted.all().iter().filter(overlaps).copied().collect());
                is_first &= fetched.batches.is_empty();
                bytes_left = bytes_left.saturating_sub(fetched.batches.len());
                served.push(ServedRange {
                    topic: topic.id,
                    index: request.partition,
                    partition,
                    offsets: request.offset..fetched.next_offset,
                    suits_recompressed: BlockForm::suits_recompressed(fetch.compresses, request.max_bytes),
                });
                Ok(fetched)
            };
            results.push(answer.await);
        }
        ahead.advance(self, &served);
        (Fetched { partitions: results, memory, began_at }, damaged)
    }

    /// Fills one partition's answer. Compressing and filtering take milliseconds, so they are kept off the runtime's
    /// threads.
    async fn fill(
        &self,
        mut fetched: FetchedPartition,
        plan: PartitionPlan,
        blocks: Arc<AnswerBlocks>,
        limits: AnswerLimits,
    ) -> (Result<(), ReadError>, FetchedPartition) {
        let may_compress = limits.compresses
            && plan.leaves.iter().any(|(leaf, form)| leaf.block.is_repacked && *form == BlockForm::Plain);
        let is_slow = may_compress || plan.erasure_filter.is_some();
        let fill = move || (fetched.fill(plan, &blocks, limits), fetched);
        if !is_slow {
            return fill();
        }
        let _permit = self.decompression.core_permits.acquire().await;
        self.manifest.host().offload(fill).await
    }

    /// Adds each requested partition to `plan`, and returns what was planned for it.
    async fn plan_partitions<'a>(
        &self,
        state: &'a State,
        fetch: &Fetch,
        plan: &mut FetchPlan,
    ) -> Vec<Result<(&'a Topic, &'a Partition, PartitionPlan), ReadError>> {
        let resolved: Vec<_> = fetch.partitions.iter().map(|request| resolve(state, request)).collect();
        // Planning goes partition by partition, and would wait for their extent lists one after another. So the first
        // lists are loaded concurrently beforehand.
        let list_loads = fetch.partitions.iter().zip(&resolved).filter_map(|(request, resolved)| {
            let (_, partition) = resolved.as_ref().ok()?;
            let is_list = partition.extents_from(request.offset).next()?.height > 0;
            is_list.then_some(async move { self.walk(partition, request.offset).next_leaf().await })
        });
        join_all(list_loads.take(PARALLEL_READS).collect::<Vec<_>>()).await;
        let mut planned = Vec::with_capacity(resolved.len());
        for (request, resolved) in fetch.partitions.iter().zip(resolved) {
            planned.push(match resolved {
                Ok((topic, partition)) => {
                    let offsets = request.offset..fetch.isolation.end_of(partition);
                    Ok((topic, partition, plan.add(self, partition, offsets, request.max_bytes).await))
                }
                Err(error) => Err(error),
            });
        }
        planned
    }
}

impl Isolation {
    /// The offset before which a consumer with this isolation may read.
    pub fn end_of(self, partition: &Partition) -> Offset {
        match self {
            Self::Uncommitted => partition.end_offset(),
            Self::Committed => partition.stable_offset(),
        }
    }
}

/// Finds the requested partition, and checks that the offset is within it.
pub(crate) fn resolve<'a>(state: &'a State, request: &FetchPartition) -> Result<(&'a Topic, &'a Partition), ReadError> {
    let (topic, partition) = locate(state, &request.topic, request.partition)?;
    let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
    if !(start_offset..=end_offset).contains(&request.offset) {
        return Err(ReadError::OutOfRange { start_offset, end_offset });
    }
    Ok((topic, partition))
}

/// Whether `state` still refers to `extent`, in which case damage below that extent is real.
fn still_references(state: &State, request: &FetchPartition, extent: &Extent) -> bool {
    let last_offset = extent.offsets.end - 1;
    resolve(state, request)
        .is_ok_and(|(_, partition)| partition.extents_from(last_offset).next().as_ref() == Some(extent))
}

/// Estimates how many bytes an answer would hold, counting no further than the fetch's minimum.
fn ready_bytes(state: &State, fetch: &Fetch) -> Result<usize, ReadError> {
    let mut total_bytes = 0;
    for request in &fetch.partitions {
        let limit_bytes = request.max_bytes.max(1).min(fetch.min_bytes.saturating_sub(total_bytes));
        let (partition, mut size_bytes) = (resolve(state, request)?.1, 0);
        let until_offset = fetch.isolation.end_of(partition);
        if request.offset >= until_offset {
            continue;
        }
        for extent in partition.extents_in(request.offset..until_offset) {
            if size_bytes >= limit_bytes {
                break;
            }
            size_bytes += bytes_from(&extent, request.offset) - bytes_from(&extent, until_offset);
        }
        total_bytes += if size_bytes == 0 { HEADER_BYTES } else { size_bytes };
    }
    Ok(total_bytes)
}
