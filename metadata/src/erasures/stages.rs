//! The rules by which an erasure goes from stage to stage.
//!
//! Once no extent has an erased record, the compactor sets the erasure's **fence**. A job that was planned earlier may
//! have copied such records, so its swap is refused from then on. That is what lets one look at the segments' dead
//! bytes settle that the erasure is `Rewritten`.

use std::sync::Arc;

use super::{AdvanceErasures, Erasure, ErasureStage, FenceErasures, TopicErasures, filter};
use crate::apply::{CommitInfo, require_known};
use crate::{Contradiction, Fact, Refusal, Request, Slot, State, TopicId};

impl Erasure {
    /// The request that sets the fence of this erasure and of the topic's earlier ones.
    pub fn fence_request(&self) -> Request {
        Request::FenceErasures(FenceErasures { topic: self.topic, through: self.number, restarts: self.restarts })
    }

    /// The request that takes this erasure and the topic's earlier ones to `stage`.
    pub fn advance_request(&self, stage: ErasureStage) -> Request {
        let Self { topic, number: through, restarts, .. } = *self;
        Request::AdvanceErasures(AdvanceErasures { topic, through, stage: stage.into(), restarts })
    }
}

impl State {
    /// Whether a job that was planned before the slot `planned_at` was filled may have copied records of `topic` that
    /// have since been removed by an erasure.
    pub fn is_behind_fence(&self, topic: TopicId, planned_at: Slot) -> bool {
        let fence = self.erasures(topic).and_then(|erasures| erasures.iter().rev().find_map(|erasure| erasure.fence));
        fence.is_some_and(|fence| planned_at <= fence)
    }
}

pub(crate) fn decide_fence(state: &State, request: &FenceErasures) -> Result<Vec<Fact>, Refusal> {
    let erasure = unrestarted(state, request.topic, request.through, request.restarts)?;
    Ok(Vec::from_iter(erasure.fence.is_none().then_some(Fact::ErasuresFenced(*request))))
}

/// An erasure goes through the stages one at a time.
pub(crate) fn decide_advance(state: &State, request: &AdvanceErasures) -> Result<Vec<Fact>, Refusal> {
    let erasure = unrestarted(state, request.topic, request.through, request.restarts)?;
    let is_ready = match (erasure.stage(), request.stage()) {
        (now, wanted) if wanted <= now => return Ok(Vec::new()),
        (ErasureStage::Hidden, ErasureStage::Rewritten) => erasure.fence.is_some(),
        // No sweep can have deleted the objects of an epoch that the floor has not passed.
        (ErasureStage::Rewritten, ErasureStage::Collected) => erasure.stage_epoch() < state.floor(),
        _ => false,
    };
    if is_ready { Ok(vec![Fact::ErasuresAdvanced(*request)]) } else { Err(Refusal::Invalid) }
}

/// Finds an erasure. What the submitter has seen of the log counts for nothing if the erasure has begun again since.
fn unrestarted(state: &State, topic: TopicId, number: u64, restarts: u32) -> Result<&Erasure, Refusal> {
    let erasure = state.erasures(topic).and_then(|erasures| erasures.get(number)).ok_or(Refusal::Invalid)?;
    if erasure.restarts == restarts { Ok(erasure) } else { Err(Refusal::Changed) }
}

/// The facts that take every erasure back to `Hidden`, unless it has been collected. An index that has been rebuilt may
/// point at any segment in the bucket, including those that an erasure has replaced.
pub(crate) fn restart_all(state: &State) -> Vec<Fact> {
    let restart = |erasures: &TopicErasures| {
        let &Erasure { topic, number: through, restarts, .. } = erasures.uncollected().next()?;
        Some(Fact::ErasuresAdvanced(AdvanceErasures { topic, through, stage: ErasureStage::Hidden.into(), restarts }))
    };
    state.all_erasures().filter_map(restart).collect()
}

pub(crate) fn apply_fenced(state: &mut State, fenced: &FenceErasures, commit: CommitInfo) -> Result<(), Contradiction> {
    edit_uncollected(state, fenced.topic, fenced.through, |erasure| _ = erasure.fence.get_or_insert(commit.slot))?;
    // The filters have copies of the erasures, which would differ from those of a state that is read from a checkpoint.
    filter::install(state, fenced.topic)
}

pub(crate) fn apply_advanced(state: &mut State, advanced: &AdvanceErasures) -> Result<(), Contradiction> {
    require_known::<ErasureStage>(advanced.stage)?;
    let (epoch, stage) = (state.epoch(), advanced.stage());
    if stage == ErasureStage::Rewritten {
        // The next stage needs a cycle of collection, even if nothing had to be rewritten.
        state.sessions.note_garbage();
    }
    edit_uncollected(state, advanced.topic, advanced.through, |erasure| {
        match stage {
            ErasureStage::Hidden => (erasure.fence, erasure.restarts) = (None, erasure.restarts.wrapping_add(1)),
            ErasureStage::Rewritten if erasure.stage() == stage => return,
            ErasureStage::Rewritten => {}
            ErasureStage::Collected => erasure.ranges = Vec::new(),
        }
        (erasure.stage, erasure.stage_epoch) = (stage.into(), epoch.0);
    })?;
    filter::install(state, advanced.topic)
}

fn edit_uncollected(
    state: &mut State,
    topic: TopicId,
    through: u64,
    mut edit: impl FnMut(&mut Erasure),
) -> Result<(), Contradiction> {
    let erasures = state.erasures.by_topic.get_mut(&topic).ok_or(Contradiction("it names no erasure"))?;
    for index in erasures.reached(ErasureStage::Collected)..through.min(erasures.last().number) {
        edit(Arc::make_mut(&mut erasures.list[index as usize]));
    }
    Ok(())
}
