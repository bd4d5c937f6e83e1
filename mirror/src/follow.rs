//! Copies what moves behind the records: the groups' offsets, and the partitions' start offsets.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::mirrors::{MirrorOffsets, MirroredGroup};
use siltlog_metadata::{Cut, Expire, Expiry, Refusal, Request, TopicId, TopicIdPartition};

use crate::append::COMMIT_TIMEOUT;
use crate::engine::Work;
use crate::source::{CommittedOffset, SourceGroup};
use crate::topics::TopicPlan;
use crate::{Mirror, MirrorError, SourceError};

/// A request holds about this many offsets at most, so that one commit stays small.
const MAX_REQUEST_OFFSETS: usize = 10_000;

impl Mirror {
    /// A refusal is reported and is no error, since the records are worth copying without the offsets.
    pub(crate) async fn copy_groups(&self, work: &Work) -> Result<(), MirrorError> {
        let fetched = |(name, plan): (&Arc<str>, &TopicPlan)| Some((name.clone(), plan.fetched_topic()?));
        let topics = BTreeMap::from_iter(work.topics.iter().filter_map(fetched));
        if !self.options.copies_groups || topics.is_empty() {
            return Ok(());
        }
        let groups = match self.source.groups(&Vec::from_iter(topics.keys().cloned())).await {
            Ok(groups) => mirrored_groups(groups, &topics),
            // One coordinator that is down must not hold up the records.
            Err(SourceError::Unavailable(why)) if self.options.follows => {
                self.note_groups_problem(Some(why));
                return Ok(());
            }
            Err(SourceError::Refused(why)) => {
                self.note_groups_problem(Some(format!("{why}; to copy only the records, give --no-groups")));
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        };
        self.report.lock().groups = groups.len() as u64;
        let (state, mut requests, mut offset_count) = (self.manifest.snapshot(), Vec::<MirrorOffsets>::new(), 0);
        for group in groups {
            let alone = Request::MirrorOffsets(MirrorOffsets { groups: vec![group.clone()] });
            if state.effects(&alone).is_ok_and(|facts| facts.is_empty()) {
                continue;
            }
            if requests.is_empty() || offset_count >= MAX_REQUEST_OFFSETS {
                requests.push(MirrorOffsets::default());
                offset_count = 0;
            }
            offset_count += group.offsets.len();
            requests.last_mut().expect("one has been begun").groups.push(group);
        }
        let mut problem = None;
        for request in requests {
            match self.manifest.submit_within(COMMIT_TIMEOUT, Request::MirrorOffsets(request)).await?.refusal() {
                None => {}
                Some(Refusal::GroupsFull) => problem = Some("the store has no room for more groups or offsets".into()),
                Some(_) => return Err(MirrorError::outcome_unknown()),
            }
        }
        self.note_groups_problem(problem);
        Ok(())
    }

    fn note_groups_problem(&self, problem: Option<String>) {
        let mut report = self.report.lock();
        if let Some(problem) = problem.as_ref().filter(|_| report.groups_problem.is_none()) {
            tracing::warn!("cannot copy the groups' offsets: {problem}");
        }
        report.groups_problem = problem;
    }

    /// Drops what the source has dropped. It asks as retention does, so holds and tables keep what they need.
    pub(crate) async fn follow_starts(&self, work: &Work) -> Result<(), MirrorError> {
        let (state, mut expiries) = (self.manifest.snapshot(), Vec::new());
        for topic in work.topics.values().filter_map(|plan| state.topic(plan.fetched_topic()?)) {
            let cuts = work.cursors_of(topic.id).filter(|cursor| cursor.is_confirmed).filter_map(|cursor| {
                let partition = topic.partition(cursor.id.partition)?;
                let before = cursor.offsets?.start_offset.min(partition.end_offset());
                (before > partition.start_offset()).then(|| Cut::from((cursor.id.partition, before)))
            });
            let cuts = Vec::from_iter(cuts);
            let mirror = state.mirror(topic.id).filter(|mirror| mirror.promoted_ms.is_none() && !mirror.has_diverged());
            if !cuts.is_empty() && mirror.is_some_and(|mirror| mirror.follows_start(&topic.config)) {
                expiries.push(Expiry { topic: topic.id, config: topic.config.overrides().clone(), cuts });
            }
        }
        let request = Request::Expire(Expire { expiries });
        if state.effects(&request).is_ok_and(|facts| !facts.is_empty()) {
            self.manifest.submit_within(COMMIT_TIMEOUT, request).await?;
        }
        Ok(())
    }
}

/// The groups' offsets in `topics`, which gives the id that each name has here.
pub(crate) fn mirrored_groups(groups: Vec<SourceGroup>, topics: &BTreeMap<Arc<str>, TopicId>) -> Vec<MirroredGroup> {
    let convert = |CommittedOffset { topic, partition, offset, metadata }| {
        let topic_partition = TopicIdPartition { topic: *topics.get(&topic)?, partition };
        Some(OffsetAndMetadata { metadata, ..OffsetAndMetadata::new(topic_partition, offset.non_negative()?) })
    };
    let groups = groups.into_iter().map(|SourceGroup { name, offsets }| MirroredGroup {
        name,
        offsets: offsets.into_iter().filter_map(convert).collect(),
    });
    groups.filter(|group| !group.offsets.is_empty()).collect()
}
