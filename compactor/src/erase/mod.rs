//! The erase job: takes the records of every pending erasure out of the objects that the state refers to.
//!
//! 1. It seals all that is fresh, because a fresh segment is shared by all topics and may also hold refused batches.
//! 2. It searches the erasures' ranges (`search.rs`), and rewrites each segment that has an erased record
//!    (`eraser.rs`). Once a search finds none, it sets the fence, which shuts out the copies that slow jobs have made.
//! 3. It rewrites the segments that have erased records among their dead bytes (`dead_bytes.rs`). Once a look at all
//!    of them finds none, the erasure is `Rewritten`.
//!
//! The steps' futures are boxed, since in a debug build their copies would overflow the stack.
//!
//! The first complete sweep of a later epoch then makes it `Collected` (`collected.rs`).

mod collected;
mod dead_bytes;
mod eraser;
mod frozen;
mod obstacles;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::claims::Job;
use siltlog_metadata::erasures::{ErasureFilter, ErasureStage, TopicErasures};
use siltlog_metadata::{Request, Sealed, State, StorageClass, TopicId};

pub(crate) use self::collected::erasures_to_collect;
pub(crate) use self::eraser::Eraser;
pub use self::frozen::FrozenEraser;
pub(crate) use self::obstacles::ErasureHints;
use self::obstacles::{Obstacle, TopicHints};
use crate::fresh_windows::Backlog;
use crate::segment_writer::SegmentOptions;
use crate::{CompactError, Compactor, PassMode, Progress};

/// The erasures of one topic as they were when the job began. Later ones wait for the next job, or it might never end.
struct Target {
    erasures: TopicErasures,
    filters: BTreeMap<u32, Arc<ErasureFilter>>,
}

type Targets = BTreeMap<TopicId, Target>;

/// What one search has found.
#[derive(Default)]
struct Findings {
    /// The segments to rewrite, and the topics whose erased records they may hold.
    segments: BTreeMap<Object, Arc<Sealed>>,
    topics: BTreeSet<TopicId>,
    /// The topics whose erasures cannot be finished now.
    obstacles: BTreeMap<TopicId, Obstacle>,
}

/// Which bytes a search looks at.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Live,
    Dead,
}

/// The second search normally finds nothing. It finds more if other jobs have copied erased records meanwhile.
const MAX_SEARCHES: usize = 4;

impl Compactor {
    /// Takes every erasure to `Rewritten` that can be, unless another compactor is doing so. A command then waits for
    /// its turn.
    pub(crate) async fn erase(&self, mode: PassMode) -> Result<(), CompactError> {
        loop {
            let state = self.manifest.snapshot();
            let (targets, planned_at) = (self.targets(&state), state.next_slot());
            if targets.is_empty() {
                return Ok(());
            }
            if self.rival_claims(&state).iter().any(|claim| claim.job.is_erasure) {
                if matches!(mode, PassMode::Background { .. }) {
                    return Ok(());
                }
                self.wait_for_rival(|claim| claim.job.is_erasure).await?;
                continue;
            }
            let stored_bytes: u64 = targets.keys().filter_map(|id| Some(state.any_topic(*id)?.stored_bytes())).sum();
            let is_retry = targets.keys().all(|topic| self.obstacle(*topic).is_some());
            let is_large = stored_bytes >= self.options.size_targets.exclusive_bytes && !is_retry;
            let backlog = Backlog::new(&state);
            drop(state);
            // Sealing may wait for other compactors, so it comes before the claim.
            let must_seal = targets.values().any(Target::needs_fence);
            if must_seal {
                Box::pin(self.seal_and_wait(mode)).await?;
                if self.hints.lock().needs_another_round {
                    return Ok(());
                }
            }
            let is_sealed = !must_seal || backlog.is_sealed(&self.manifest.snapshot());
            if let Some(_claim) = self.claim_first(vec![Job::erasure()], planned_at, is_large).await? {
                return Box::pin(self.erase_targets(mode, targets, is_sealed)).await;
            }
        }
    }

    /// The topics that have erasures to rewrite, apart from those that damage has stopped.
    fn targets(&self, state: &State) -> Targets {
        let (hints, mut targets) = (&mut self.hints.lock().erasures, Targets::new());
        let mut earlier = std::mem::take(&mut hints.by_topic);
        for erasures in state.all_erasures().filter(|erasures| erasures.last().stage() == ErasureStage::Hidden) {
            let (topic, stamp) = (erasures.topic(), (erasures.last().number, erasures.last().restarts));
            let known = earlier.remove(&topic).filter(|known| known.stamp == stamp);
            let known = hints.by_topic.entry(topic).or_insert(TopicHints { stamp, ..known.unwrap_or_default() });
            if known.obstacle != Some(Obstacle::Damage) {
                let partitions = state.any_topic(topic).into_iter().flat_map(|topic| topic.partitions());
                let filters = partitions.filter_map(|(index, found)| Some((index, found.erasure_filter()?.clone())));
                targets.insert(topic, Target { erasures: erasures.clone(), filters: filters.collect() });
            }
        }
        targets
    }

    async fn erase_targets(&self, mode: PassMode, targets: Targets, is_sealed: bool) -> Result<(), CompactError> {
        let (unfenced, mut fenced): (Targets, Targets) = targets.into_iter().partition(|(_, it)| it.needs_fence());
        let removed = Box::pin(self.remove_all(mode, Phase::Live, unfenced)).await?;
        if is_sealed {
            self.submit_all(removed.values().map(|target| target.erasures.last().fence_request())).await?;
            // This compactor holds no plan now, so none of its own is behind the fences.
            self.begin_planning();
            fenced.extend(removed);
        } else {
            removed.keys().for_each(|topic| self.note_obstacle(*topic, Some(Obstacle::Damage)));
        }
        let rewritten = Box::pin(self.remove_all(mode, Phase::Dead, fenced)).await?;
        let advance = |target: &Target| target.erasures.last().advance_request(ErasureStage::Rewritten);
        self.submit_all(rewritten.values().map(advance)).await
    }

    /// Searches and rewrites in turn. Returns the targets of which a whole search has found nothing.
    async fn remove_all(&self, mode: PassMode, phase: Phase, mut targets: Targets) -> Result<Targets, CompactError> {
        let mut finished = Targets::new();
        for _ in 0..MAX_SEARCHES {
            if targets.is_empty() {
                break;
            }
            self.report_progress(Progress::Began { job: "searching for erased records", total_bytes: None });
            let mut findings = match phase {
                Phase::Live => self.search_live(mode, &targets).await?,
                Phase::Dead => self.search_dead(mode, &targets).await?,
            };
            if !findings.segments.is_empty() {
                let total_bytes = Some(findings.segments.values().map(|sealed| sealed.batch_bytes).sum());
                self.report_progress(Progress::Began { job: "erasing", total_bytes });
            }
            for (object, sealed) in std::mem::take(&mut findings.segments) {
                Box::pin(self.seal_if_urgent(mode)).await?;
                let erased = (phase == Phase::Live).then_some(&targets);
                Box::pin(self.rewrite_segment(mode, (object, sealed), erased, &mut findings)).await?;
            }
            // What could not be read may only have been replaced. The next round begins at the head, and tells.
            if self.hints.lock().needs_another_round {
                return Ok(finished);
            }
            for (topic, target) in std::mem::take(&mut targets) {
                let obstacle = findings.obstacles.get(&topic).copied();
                self.note_obstacle(topic, obstacle);
                if obstacle.is_none() {
                    if findings.topics.contains(&topic) { &mut targets } else { &mut finished }.insert(topic, target);
                }
            }
        }
        self.hints.lock().needs_another_round |= !targets.is_empty();
        Ok(finished)
    }

    /// Copies what is live of a segment, without the erased records of `targets`.
    async fn rewrite_segment(
        &self,
        mode: PassMode,
        (object, sealed): (Object, Arc<Sealed>),
        targets: Option<&Targets>,
        findings: &mut Findings,
    ) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let inputs = self.extents_of(&state, [(object, sealed.clone())].into()).await?;
        if inputs.is_empty() {
            return Ok(());
        }
        let mut eraser = Eraser::default();
        for input in &inputs {
            let target = targets.and_then(|targets| targets.get(&input.topic.id));
            let Some(filter) = target.and_then(|target| target.filters.get(&input.partition_index)) else { continue };
            if let Err(error) = eraser.add(&self.reader, input, filter).await {
                findings.obstruct(input.topic.id, Obstacle::Damage);
                return self.note_unreadable(error).map(drop);
            }
        }
        let is_final = mode == PassMode::Thorough || sealed.class != StorageClass::Standard;
        let begun = self.begin_rewrite(inputs, self.window_bytes()).await.map(|rewrite| rewrite.erasing(eraser));
        if self.finish_rewrite(begun, SegmentOptions { merges: sealed.merges, is_final }).await? {
            self.summary.lock().rewritten_segments += 1;
        }
        Ok(())
    }

    /// Submits requests that move erasures on. One is refused only if a repair has restarted its erasure.
    async fn submit_all(&self, requests: impl Iterator<Item = Request>) -> Result<(), CompactError> {
        let outcomes = futures_util::future::try_join_all(requests.map(|request| self.submit(request))).await?;
        if outcomes.iter().all(|outcome| outcome.refusal().is_none()) { Ok(()) } else { Err(CompactError::Conflict) }
    }
}

impl Target {
    fn needs_fence(&self) -> bool {
        self.erasures.last().fence.is_none()
    }
}

impl Findings {
    fn obstruct(&mut self, topic: TopicId, obstacle: Obstacle) {
        let known = self.obstacles.entry(topic).or_insert(obstacle);
        *known = obstacle.max(*known);
    }

    /// Notes that a segment may hold erased records of `topic`. A segment that is damaged cannot be copied.
    fn add(&mut self, topic: TopicId, object: Object, sealed: &Arc<Sealed>, is_damaged: bool) {
        if is_damaged {
            self.obstruct(topic, Obstacle::Damage);
        } else {
            self.segments.insert(object, sealed.clone());
            self.topics.insert(topic);
        }
    }
}
