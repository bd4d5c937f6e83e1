//! Says how each topic stands: in the report, in the log, and for a problem also in the state.

use siltlog_metadata::mirrors::ReportMirror;
use siltlog_metadata::{Refusal, Request, State, TopicId, TopicIdPartition};

use crate::append::COMMIT_TIMEOUT;
use crate::engine::Work;
use crate::problem::Problem;
use crate::topics::TopicPlan;
use crate::{Mirror, MirrorError, PartitionProgress, TopicProgress, TopicStatus};

impl Work {
    /// The topic's problem, or the gravest of its partitions'.
    fn problem<'a>(&'a self, plan: &'a TopicPlan) -> Option<&'a Problem> {
        if let TopicPlan::Stop { problem, .. } = plan {
            return Some(problem);
        }
        let problems = self.cursors_of(plan.topic()?).filter_map(|cursor| cursor.problem.as_ref());
        problems.min_by_key(|problem| !problem.is_final())
    }

    fn progress(&self, state: &State, plan: &TopicPlan) -> TopicProgress {
        let mirror = plan.topic().and_then(|topic| state.mirror(topic));
        let diverged = mirror.filter(|mirror| mirror.has_diverged()).and_then(|mirror| mirror.problem.as_ref());
        let reason = diverged.map(|it| it.reason.clone()).or_else(|| self.problem(plan).map(Problem::to_string));
        if *plan == TopicPlan::Promoted || mirror.is_some_and(|mirror| mirror.promoted_ms.is_some()) {
            return TopicProgress { status: TopicStatus::Promoted, ..TopicProgress::default() };
        }
        TopicProgress {
            status: reason.map_or(TopicStatus::Mirroring, |reason| TopicStatus::Stopped { reason }),
            partitions: plan.topic().map(|topic| self.partition_progress(state, topic)).unwrap_or_default(),
            warnings: plan.topic().map(|topic| state.mirror_warnings(topic)).unwrap_or_default(),
        }
    }

    fn partition_progress(&self, state: &State, topic: TopicId) -> Vec<PartitionProgress> {
        let partitions = state.topic(topic).into_iter().flat_map(|topic| topic.partitions());
        let progress = partitions.map(|(index, partition)| {
            let (end_offset, position) = (partition.end_offset(), state.mirror_position(topic, index));
            let cursor = self.cursors.get(&TopicIdPartition { topic, partition: index });
            match cursor.and_then(|cursor| cursor.offsets) {
                Some(offsets) if !state.has_mirror_begun(topic, index) => {
                    PartitionProgress { end_offset: offsets.start_offset, source_offset: offsets.stable_offset }
                }
                Some(offsets) => PartitionProgress { end_offset, source_offset: offsets.stable_offset },
                None => PartitionProgress {
                    end_offset,
                    source_offset: position.map_or(end_offset, |it| it.source_offset()),
                },
            }
        });
        progress.collect()
    }

    /// A failure of some topic or partition that is being retried.
    fn failure(&self) -> Option<String> {
        let of_topics = self.topics.iter().filter_map(|(name, plan)| match plan {
            TopicPlan::Retry { why, .. } => Some((name, why)),
            _ => None,
        });
        let of_partitions = self.cursors.values().filter_map(|it| Some((&it.source.topic, &it.failure.as_ref()?.1)));
        of_topics.chain(of_partitions).next().map(|(name, why)| format!("topic {name}: {why}"))
    }
}

impl Mirror {
    /// Brings the report up to date, and logs what is new in it.
    pub(crate) fn publish(&self, work: &Work) {
        let (state, mut report) = (self.manifest.snapshot(), self.report.lock());
        let mut old = std::mem::take(&mut report.topics);
        for (name, plan) in &work.topics {
            let (old, new) = (old.remove(&**name).unwrap_or_default(), work.progress(&state, plan));
            match &new.status {
                status if *status == old.status => {}
                TopicStatus::Stopped { reason } => tracing::warn!("topic {name} has stopped: {reason}"),
                TopicStatus::Promoted => tracing::info!("topic {name} is promoted, and is no longer copied"),
                TopicStatus::Mirroring => tracing::info!("topic {name} is being copied again"),
            }
            for warning in new.warnings.iter().filter(|warning| !old.warnings.contains(warning)) {
                tracing::warn!("topic {name}: {warning}");
            }
            report.topics.insert(name.to_string(), new);
        }
        let failure = work.failure();
        if let Some(failure) = failure.as_ref().filter(|_| report.retrying.is_none()) {
            tracing::warn!("{failure}; trying again");
        }
        report.retrying = failure;
    }

    /// Puts each topic's problem in the state, where `topic describe` finds it, or clears it once every partition goes
    /// on.
    pub(crate) async fn record_problems(&self, work: &mut Work) -> Result<(), MirrorError> {
        let mut reports = Vec::new();
        for plan in work.topics.values() {
            let Some(topic) = plan.topic() else { continue };
            let problem = work.problem(plan).and_then(Problem::stored);
            let is_well = matches!(plan, TopicPlan::Copy(_)) && work.cursors_of(topic).all(|it| it.is_confirmed);
            // Only a change is submitted, or two mirrors with different rights would keep undoing each other's commits.
            if (problem.is_some() || is_well) && work.recorded.get(&topic) != Some(&problem) {
                reports.push(ReportMirror { topic, problem });
            }
        }
        for report in reports {
            let request = Request::ReportMirror(report.clone());
            if self.manifest.snapshot().effects(&request).is_ok_and(|facts| !facts.is_empty()) {
                let refusal = self.manifest.submit_within(COMMIT_TIMEOUT, request).await?.refusal();
                if refusal == Some(Refusal::OutcomeUnknown) {
                    return Err(MirrorError::outcome_unknown());
                }
            }
            work.recorded.insert(report.topic, report.problem);
        }
        Ok(())
    }
}
