//! Reads a topic's committed records as they were at one point, in parallel, any number of times.
//!
//! Nothing holds the compactor back, so objects may go while they are being read. The pass then goes on from the same
//! offsets in a newer index, and still stops where the topic ended at first.

mod order;
mod scope;
mod work;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::Manifest;
use siltlog_metadata::{Extent, State, Topic, TopicId, TopicRef};
use siltlog_reader::{Progress, ReadError, Reader, batches_in};
use siltlog_store::Backoff;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::order::Order;
pub(crate) use self::scope::Wanted;
pub(crate) use self::work::Piece;
use self::work::{Input, Job};
use crate::coverage::Area;
use crate::plan::is_compacted_past;
use crate::shape::Shape;
use crate::table::Partitioning;
use crate::{ExportError, Gap};

pub(crate) struct Source<'a> {
    pub manifest: &'a Manifest,
    pub reader: Reader,
    pub shape: Shape,
    pub tell: &'a dyn Fn(Progress),
    pub topic: TopicId,
    pub state: RefCell<Arc<State>>,
    /// By partition: fail if key compaction acts on a record beyond these offsets or times.
    pub intact: Vec<Area>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    Records,
    /// Leaves out the extents whose records the index can count for their period.
    Uncounted(Partitioning),
}

/// Is told of wanted offsets that retention took during the pass, and whether the pass had begun on their partition.
pub(crate) type OnGap<'a> = &'a mut dyn FnMut(Gap, bool) -> Result<(), ExportError>;

/// Tells passing trouble from lasting.
#[derive(Default)]
struct Setbacks {
    last_damage: Option<ReadError>,
    outage: Option<(Instant, Backoff)>,
}

pub(crate) const PARALLEL_PARTITIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(60);

impl Pass {
    fn reads(self, wanted: &Wanted, extent: &Extent) -> bool {
        wanted.meets(extent)
            && extent.block.marker().is_none()
            && !matches!(self, Self::Uncounted(by) if wanted.sole_period(extent, by).is_some())
    }
}

impl Source<'_> {
    /// Asks the index about each partition of `scope`.
    pub async fn ask<T>(
        &self,
        scope: &[Wanted],
        ask: impl AsyncFn(&State, &Topic, &Wanted) -> Result<T, ReadError>,
    ) -> Result<Vec<T>, ExportError> {
        let mut setbacks = Setbacks::default();
        loop {
            let state = self.state.borrow().clone();
            let topic = self.topic_in(&state)?;
            let answers = futures_util::stream::iter(scope).map(|wanted| ask(&state, topic, wanted));
            match answers.buffered(PARALLEL_PARTITIONS).try_collect().await {
                Ok(answers) => return Ok(answers),
                Err(error) => self.recover(error, &mut setbacks).await?,
            }
        }
    }

    /// Folds the fewest extents that hold what is wanted: leaves, and larger ones that `is_whole` accepts.
    pub async fn fold_index<T: Default>(
        &self,
        scope: &[Wanted],
        is_whole: impl Fn(&Wanted, &Extent) -> bool,
        add: impl Fn(&mut T, &Wanted, &Extent),
    ) -> Result<Vec<T>, ExportError> {
        let fold = async |_: &State, topic: &Topic, wanted: &Wanted| {
            let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
            let (mut walk, mut sum) = (self.reader.walk(partition, wanted.start_offset()), T::default());
            while let Some(extent) = walk.find(|extent| wanted.meets(extent)) {
                if extent.height == 0 || is_whole(wanted, &extent) {
                    add(&mut sum, wanted, &extent);
                } else {
                    walk.enter(&extent).await?;
                }
            }
            Ok(sum)
        };
        self.ask(scope, fold).await
    }

    /// The size of the batches that a pass reads.
    pub async fn measure(&self, scope: &[Wanted], pass: Pass) -> Result<u64, ExportError> {
        let is_whole = |wanted: &Wanted, extent: &Extent| match pass {
            Pass::Records => wanted.holds(extent),
            Pass::Uncounted(by) => wanted.sole_period(extent, by).is_some(),
        };
        let add = |sum: &mut u64, wanted: &Wanted, extent: &Extent| {
            *sum += if pass.reads(wanted, extent) { extent.totals.batch_bytes } else { 0 };
        };
        Ok(self.fold_index(scope, is_whole, add).await?.into_iter().sum())
    }

    /// Shows each wanted record to one piece, and gives `take` the pieces in order.
    pub async fn scan<P: Piece>(
        &self,
        (job, pass): (&'static str, Pass),
        scope: &Arc<[Wanted]>,
        on_gap: OnGap<'_>,
        blank: impl Fn() -> P + Clone + Send + 'static,
        mut take: impl AsyncFnMut(P) -> Result<(), ExportError>,
    ) -> Result<(), ExportError> {
        (self.tell)(Progress::Began { job, total_bytes: Some(self.measure(scope, pass).await?) });
        let (sender, mut jobs) = mpsc::channel(self.shape.workers);
        let host = self.manifest.host();
        let start =
            move |inputs| Job::start(host.clone(), scope.clone(), blank.clone(), inputs, 2 * self.shape.job_bytes);
        let feed = async move {
            let mut places = Places::new(scope);
            let mut setbacks = Setbacks::default();
            loop {
                let state = self.state.borrow().clone();
                let topic = self.topic_in(&state)?;
                places.find_gaps(topic, scope, on_gap)?;
                let before = places.offsets.clone();
                let hand_on = async |inputs| {
                    if let Ok(turn) = sender.reserve().await {
                        turn.send(start(inputs));
                    }
                };
                let Err(error) = self.feed(topic, scope, pass, &mut places, hand_on).await else { return Ok(()) };
                if places.offsets != before {
                    setbacks.outage = None;
                }
                self.recover(error, &mut setbacks).await?;
            }
        };
        let drain = async {
            while let Some(mut job) = jobs.recv().await {
                while let Some(piece) = job.pieces.recv().await {
                    let (piece, bytes) = piece?;
                    take(piece).await?;
                    (self.tell)(Progress::Advanced { bytes });
                }
                job.finish().await;
            }
            Ok::<_, ExportError>(())
        };
        tokio::try_join!(feed, drain).map(drop)
    }

    async fn feed(
        &self,
        topic: &Topic,
        scope: &[Wanted],
        pass: Pass,
        places: &mut Places,
        hand_on: impl AsyncFn(VecDeque<Input>),
    ) -> Result<(), ReadError> {
        let Shape { job_bytes, jobs_ahead, .. } = self.shape;
        let mut order = Order::new(&self.reader, topic, scope, pass, &mut places.offsets).await?;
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
            let (mut inputs, mut outcome) = (VecDeque::new(), Ok(()));
            for (leaf, bytes) in leaves.into_iter().zip(load.await.expect("reading does not panic")) {
                let partition = topic.partition(scope[leaf.index].partition).ok_or(ReadError::NoSuchPartition)?;
                let aborted = self.reader.aborted(partition, leaf.extent.offsets.clone()).await;
                let batches = match aborted.and_then(|aborted| Ok((aborted, batches_in(&leaf.extent, bytes?)?))) {
                    Ok((aborted, batches)) => batches.into_iter().filter(move |placed| !aborted.hides(placed)),
                    Err(error) => {
                        outcome = Err(error);
                        break;
                    }
                };
                let (index, block) = (leaf.index, leaf.extent.block);
                let from_offset = std::mem::replace(&mut places.offsets[index], leaf.next_offset);
                places.has_begun[index] = true;
                inputs.extend(batches.map(|placed| Input { index, from_offset, placed, block: block.clone() }));
            }
            hand_on(inputs).await;
            outcome?;
        }
    }

    /// Moves on to the newest state, unless trying again cannot help.
    async fn recover(&self, error: ReadError, setbacks: &mut Setbacks) -> Result<(), ExportError> {
        tracing::debug!("{error}; looking again");
        let error = match error {
            ReadError::Damaged { .. } if setbacks.last_damage.as_ref() != Some(&error) => {
                match self.manifest.sync().await {
                    Ok(head) => {
                        setbacks.last_damage = Some(error);
                        return self.move_to(head);
                    }
                    Err(error) => error.into(),
                }
            }
            error => error,
        };
        let (since, backoff) = setbacks.outage.get_or_insert_with(|| (Instant::now(), Backoff::default()));
        if !matches!(error, ReadError::Unavailable(_)) || since.elapsed() > PATIENCE {
            return Err(error.into());
        }
        backoff.pause(self.manifest.host()).await;
        Ok(())
    }

    fn move_to(&self, state: Arc<State>) -> Result<(), ExportError> {
        let partitions = self.topic_in(&state)?.partitions().map(|(_, partition)| partition);
        if partitions.zip(&self.intact).any(|(partition, area)| is_compacted_past(partition, area)) {
            return Err(ExportError::Passed);
        }
        *self.state.borrow_mut() = state;
        Ok(())
    }

    pub fn topic_in<'s>(&self, state: &'s State) -> Result<&'s Topic, ReadError> {
        state.any_topic(self.topic).ok_or(ReadError::NoSuchTopic(TopicRef::Id(self.topic)))
    }
}

/// How far a pass has come in each partition of its scope.
struct Places {
    offsets: Vec<i64>,
    has_begun: Vec<bool>,
}

impl Places {
    fn new(scope: &[Wanted]) -> Self {
        Self { offsets: scope.iter().map(Wanted::start_offset).collect(), has_begun: vec![false; scope.len()] }
    }

    /// Moves each place up to where its partition now starts.
    fn find_gaps(&mut self, topic: &Topic, scope: &[Wanted], on_gap: OnGap<'_>) -> Result<(), ExportError> {
        for ((wanted, offset), has_begun) in scope.iter().zip(&mut self.offsets).zip(&self.has_begun) {
            let start_offset = topic.partition(wanted.partition).map_or(0, |partition| partition.start_offset());
            if *offset < start_offset && wanted.may_have(*offset..start_offset) {
                Gap::all_in(wanted.partition, &wanted.areas, *offset..start_offset)
                    .into_iter()
                    .try_for_each(|gap| on_gap(gap, *has_begun))?;
            }
            *offset = start_offset.max(*offset);
        }
        Ok(())
    }
}
