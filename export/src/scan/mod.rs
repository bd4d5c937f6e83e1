//! Scans a topic's committed records as they were at one point, in parallel and any number of times.
//!
//! Nothing holds the compactor back, so an object may be deleted while it is being read. The pass then continues from
//! the same offsets in a newer state, and still stops where the topic ended at first.

mod order;
mod scope;
mod work;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::Manifest;
use siltlog_metadata::{Extent, Offset, State, Topic, TopicId, TopicRef};
use siltlog_reader::{Progress, ReadError, Reader};
use siltlog_store::Backoff;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::order::ReadOrder;
pub use self::scope::PartitionScope;
pub use self::work::Accumulator;
use self::work::{JobBatch, ScanJob};
use crate::coverage::Area;
use crate::limits::ExportLimits;
use crate::table::Partitioning;
use crate::{ExportError, Gap};

/// Reads one topic for all the passes of a run.
pub struct TopicScanner<'a> {
    pub manifest: &'a Manifest,
    pub reader: Reader,
    pub limits: ExportLimits,
    pub on_progress: &'a dyn Fn(Progress),
    pub topic: TopicId,
    /// The state that is being read. It is replaced by a newer one when an object turns out to be missing or damaged.
    pub state: RefCell<Arc<State>>,
    /// The area of each partition that a table of latest values is made from. The scan fails if key compaction acts on
    /// a record beyond it.
    pub latest_sources: Vec<Area>,
}

/// Which extents a pass reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScanMode {
    /// Reads every extent that may have a wanted record.
    All,
    /// Skips the extents whose records all lie in one period, since the index can count those.
    Uncounted(Partitioning),
}

/// Called with wanted offsets that retention removed during the pass, and with whether the pass had already read from
/// their partition.
pub type OnGap<'a> = &'a mut dyn FnMut(Gap, bool) -> Result<(), ExportError>;

/// Remembers recent read errors, to tell transient failures from lasting ones.
#[derive(Default)]
struct RetryState {
    /// The same damage a second time, in a newer state, is real and not the compactor's doing.
    last_damage: Option<ReadError>,
    /// When the store became unavailable, and the backoff between retries since.
    outage: Option<(Instant, Backoff)>,
}

pub const PARALLEL_PARTITIONS: usize = 32;
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);

impl ScanMode {
    fn reads(self, wanted: &PartitionScope, extent: &Extent) -> bool {
        wanted.may_match_extent(extent)
            && extent.block.marker().is_none()
            && !matches!(self, Self::Uncounted(partitioning) if wanted.single_period(extent, partitioning).is_some())
    }
}

impl<'a> TopicScanner<'a> {
    pub fn new(
        manifest: &'a Manifest,
        topic: TopicId,
        state: Arc<State>,
        limits: ExportLimits,
        on_progress: &'a dyn Fn(Progress),
    ) -> Self {
        let reader = Reader::new(manifest.clone(), limits.reader_bytes, None);
        Self { manifest, reader, limits, on_progress, topic, state: state.into(), latest_sources: Vec::new() }
    }

    /// If batches of this size fit in the row buffers, it gets a cache that holds them all, so that several passes read
    /// them from the store only once.
    pub fn cache_if_small(&mut self, size_bytes: u64) {
        if size_bytes <= self.limits.row_buffer_bytes as u64 {
            // Half of a reader's memory is its cache, and the rest goes unused here.
            let memory_bytes = self.limits.reader_bytes + 2 * self.limits.row_buffer_bytes;
            self.reader = Reader::new(self.manifest.clone(), memory_bytes, None);
        }
    }

    /// Runs `query` for each partition of `scope`. After an error that may be transient, it runs them all again.
    pub async fn query_index<T>(
        &self,
        scope: &[PartitionScope],
        query: impl AsyncFn(&State, &Topic, &PartitionScope) -> Result<T, ReadError>,
    ) -> Result<Vec<T>, ExportError> {
        let mut retries = RetryState::default();
        loop {
            let state = self.state.borrow().clone();
            let topic = self.topic_in(&state)?;
            let answers = futures_util::stream::iter(scope).map(|wanted| query(&state, topic, wanted));
            match answers.buffered(PARALLEL_PARTITIONS).try_collect().await {
                Ok(answers) => return Ok(answers),
                Err(error) => self.recover(error, &mut retries).await?,
            }
        }
    }

    /// Folds, for each partition, the fewest extents that hold the wanted records: leaves, and higher extents that
    /// `is_whole` accepts.
    pub async fn fold_index<T: Default>(
        &self,
        scope: &[PartitionScope],
        is_whole: impl Fn(&PartitionScope, &Extent) -> bool,
        add: impl Fn(&mut T, &PartitionScope, &Extent),
    ) -> Result<Vec<T>, ExportError> {
        let fold = async |_: &State, topic: &Topic, wanted: &PartitionScope| {
            let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
            let (mut walk, mut sum) = (self.reader.walk(partition, wanted.start_offset()), T::default());
            while let Some(extent) = walk.find(|extent| wanted.may_match_extent(extent)) {
                if extent.height == 0 || is_whole(wanted, &extent) {
                    add(&mut sum, wanted, &extent);
                } else {
                    walk.enter(&extent).await?;
                }
            }
            Ok(sum)
        };
        self.query_index(scope, fold).await
    }

    /// Returns the total size of the batches that a pass reads.
    pub async fn measure(&self, scope: &[PartitionScope], mode: ScanMode) -> Result<u64, ExportError> {
        let is_whole = |wanted: &PartitionScope, extent: &Extent| match mode {
            ScanMode::All => wanted.contains_extent(extent),
            ScanMode::Uncounted(partitioning) => wanted.single_period(extent, partitioning).is_some(),
        };
        let add = |sum: &mut u64, wanted: &PartitionScope, extent: &Extent| {
            *sum += if mode.reads(wanted, extent) { extent.totals.batch_bytes } else { 0 };
        };
        Ok(self.fold_index(scope, is_whole, add).await?.into_iter().sum())
    }

    /// Reads the index in the order of a pass, until it has passed about `max_bytes` of batches or `max_offsets`
    /// offsets. Returns the offset that each partition of `scope` has then reached, which is `Offset::MAX` at its end.
    pub async fn prefix(
        &self,
        scope: &[PartitionScope],
        max_bytes: u64,
        max_offsets: u64,
    ) -> Result<Vec<Offset>, ExportError> {
        let mut retries = RetryState::default();
        loop {
            let state = self.state.borrow().clone();
            let (topic, mut offsets) = (self.topic_in(&state)?, ScanPositions::new(scope).offsets);
            let walk = async {
                let mut order = ReadOrder::new(&self.reader, topic, scope, ScanMode::All, &mut offsets).await?;
                let (mut size_bytes, mut count) = (0, 0);
                while size_bytes < max_bytes && count < max_offsets {
                    let leaves = order.next_job(1).await?;
                    if leaves.is_empty() {
                        break;
                    }
                    for leaf in leaves {
                        size_bytes += leaf.extent.totals.batch_bytes;
                        count += (leaf.extent.offsets.end.0 - leaf.extent.offsets.start.0) as u64;
                        offsets[leaf.index] = leaf.next_offset;
                    }
                }
                Ok(())
            };
            match walk.await {
                Ok(()) => return Ok(offsets),
                Err(error) => self.recover(error, &mut retries).await?,
            }
        }
    }

    /// Adds each wanted record to exactly one accumulator, and gives the accumulators to `consume` in read order.
    /// `label` names the pass in progress reports.
    pub async fn scan<P: Accumulator>(
        &self,
        (label, mode): (&'static str, ScanMode),
        scope: &Arc<[PartitionScope]>,
        on_gap: OnGap<'_>,
        new_accumulator: impl Fn() -> P + Clone + Send + 'static,
        mut consume: impl AsyncFnMut(P) -> Result<(), ExportError>,
    ) -> Result<(), ExportError> {
        (self.on_progress)(Progress::Began { job: label, total_bytes: Some(self.measure(scope, mode).await?) });
        let (sender, mut jobs) = mpsc::channel(self.limits.workers);
        let host = self.manifest.host();
        let start = move |job_batches| {
            ScanJob::start(host.clone(), scope.clone(), new_accumulator.clone(), job_batches, 2 * self.limits.job_bytes)
        };
        let loading = async move {
            let mut positions = ScanPositions::new(scope);
            let mut retries = RetryState::default();
            loop {
                let state = self.state.borrow().clone();
                let topic = self.topic_in(&state)?;
                positions.skip_gaps(topic, scope, on_gap)?;
                let before = positions.offsets.clone();
                let start_job = async |job_batches| {
                    if let Ok(permit) = sender.reserve().await {
                        permit.send(start(job_batches));
                    }
                };
                let Err(error) = self.load_jobs(topic, scope, mode, &mut positions, start_job).await else {
                    return Ok(());
                };
                if positions.offsets != before {
                    retries.outage = None;
                }
                self.recover(error, &mut retries).await?;
            }
        };
        let drain = async {
            while let Some(mut job) = jobs.recv().await {
                while let Some(accumulator) = job.results.recv().await {
                    let (accumulator, bytes) = accumulator?;
                    consume(accumulator).await?;
                    (self.on_progress)(Progress::Advanced { bytes });
                }
                job.finish().await;
            }
            Ok::<_, ExportError>(())
        };
        tokio::try_join!(loading, drain).map(drop)
    }

    /// Loads blocks ahead of the workers and gives each job's batches to `start_job`. It advances `positions` as it
    /// goes, so that a retry after an error repeats no record.
    async fn load_jobs(
        &self,
        topic: &Topic,
        scope: &[PartitionScope],
        mode: ScanMode,
        positions: &mut ScanPositions,
        start_job: impl AsyncFn(VecDeque<JobBatch>),
    ) -> Result<(), ReadError> {
        let ExportLimits { job_bytes, jobs_ahead, .. } = self.limits;
        let mut order = ReadOrder::new(&self.reader, topic, scope, mode, &mut positions.offsets).await?;
        let mut loads = VecDeque::new();
        loop {
            while loads.len() < jobs_ahead {
                let leaves = order.next_job(job_bytes).await?;
                if leaves.is_empty() {
                    break;
                }
                let (reader, extents) =
                    (self.reader.clone(), Vec::from_iter(leaves.iter().map(|leaf| leaf.extent.clone())));
                let load = async move { reader.load_leaves(&extents, 4 * job_bytes).await };
                loads.push_back((leaves, AbortOnDropHandle::new(tokio::spawn(load))));
            }
            let Some((leaves, load)) = loads.pop_front() else { return Ok(()) };
            let (mut job_batches, mut outcome) = (VecDeque::new(), Ok(()));
            for (leaf, bytes) in leaves.into_iter().zip(load.await.expect("reading does not panic")) {
                let partition = topic.partition(scope[leaf.index].partition).ok_or(ReadError::NoSuchPartition)?;
                let batches = match self.reader.committed_batches_in(partition, &leaf.extent, bytes).await {
                    Ok(batches) => batches.into_iter(),
                    Err(error) => {
                        outcome = Err(error);
                        break;
                    }
                };
                let (index, block) = (leaf.index, leaf.extent.block);
                let from_offset = std::mem::replace(&mut positions.offsets[index], leaf.next_offset);
                positions.has_begun[index] = true;
                job_batches.extend(batches.map(|placed| JobBatch { index, from_offset, placed, block: block.clone() }));
            }
            start_job(job_batches).await;
            outcome?;
        }
    }

    /// Prepares a retry: moves to the newest state after damage, or waits during an outage. Fails if a retry cannot
    /// help.
    async fn recover(&self, error: ReadError, retries: &mut RetryState) -> Result<(), ExportError> {
        tracing::debug!("{error}; looking again");
        let error = match error {
            ReadError::Damaged { .. } if retries.last_damage.as_ref() != Some(&error) => {
                match self.manifest.sync().await {
                    Ok(head) => {
                        retries.last_damage = Some(error);
                        return self.move_to(head);
                    }
                    Err(error) => error.into(),
                }
            }
            error => error,
        };
        let (since, backoff) = retries.outage.get_or_insert_with(|| (Instant::now(), Backoff::default()));
        if !matches!(error, ReadError::Unavailable(_)) || since.elapsed() > OUTAGE_TIMEOUT {
            return Err(error.into());
        }
        backoff.pause(self.manifest.host()).await;
        Ok(())
    }

    /// Continues in `state`, unless key compaction has passed the point that is being read.
    fn move_to(&self, state: Arc<State>) -> Result<(), ExportError> {
        let partitions = self.topic_in(&state)?.partitions().map(|(_, partition)| partition);
        if partitions.zip(&self.latest_sources).any(|(partition, area)| area.is_compacted_past(partition)) {
            return Err(ExportError::OvertakenByCompaction);
        }
        *self.state.borrow_mut() = state;
        Ok(())
    }

    /// Whether key compaction has ever acted on the topic.
    pub fn is_compacted(&self) -> Result<bool, ReadError> {
        Ok(self.topic_in(&self.state.borrow())?.partitions().any(|(_, partition)| partition.compacted_ms().is_some()))
    }

    pub fn topic_in<'s>(&self, state: &'s State) -> Result<&'s Topic, ReadError> {
        state.any_topic(self.topic).ok_or(ReadError::NoSuchTopic(TopicRef::Id(self.topic)))
    }
}

/// How far a pass has read in each partition of its scope.
struct ScanPositions {
    offsets: Vec<Offset>,
    has_begun: Vec<bool>,
}

impl ScanPositions {
    fn new(scope: &[PartitionScope]) -> Self {
        Self { offsets: scope.iter().map(PartitionScope::start_offset).collect(), has_begun: vec![false; scope.len()] }
    }

    /// Moves each position up to its partition's current start, and reports the wanted offsets that this skips.
    fn skip_gaps(&mut self, topic: &Topic, scope: &[PartitionScope], on_gap: OnGap<'_>) -> Result<(), ExportError> {
        for ((wanted, offset), has_begun) in scope.iter().zip(&mut self.offsets).zip(&self.has_begun) {
            let start_offset =
                topic.partition(wanted.partition).map_or(Offset::ZERO, |partition| partition.start_offset());
            if *offset < start_offset && wanted.may_match_offsets(*offset..start_offset) {
                Gap::all_in(wanted.partition, &wanted.areas, *offset..start_offset)
                    .into_iter()
                    .try_for_each(|gap| on_gap(gap, *has_begun))?;
            }
            *offset = start_offset.max(*offset);
        }
        Ok(())
    }
}
