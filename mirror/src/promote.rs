//! Promotes a mirrored topic: checks that it has all that its source has, and opens it to producers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use siltlog_manifest::{Manifest, ManifestError, SubmitError};
use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::mirrors::{Mirror, MirrorOffsets, MirrorSource, PromoteMirror};
use siltlog_metadata::{Offset, Partition, Refusal, Request, State, Topic, TopicId};
use tokio::time::sleep;

use crate::append::COMMIT_TIMEOUT;
use crate::follow::mirrored_groups;
use crate::problem::Problem;
use crate::source::{Fetched, SourceFetch, SourcePartition};
use crate::{Source, SourceError};

/// A promotion that has been checked and can be shown, and that [`Self::commit`] carries out.
#[derive(Debug, Clone, Serialize)]
pub struct Promotion {
    pub topic: String,
    pub source_address: String,
    /// Whether the source was left unasked.
    pub is_forced: bool,
    /// The offset that each partition's next record will get.
    pub end_offsets: Vec<Offset>,
    /// The groups whose offsets are the source's afterwards.
    pub groups: Vec<String>,
    /// The groups that keep some offset of their own, because they have members here or have committed here.
    pub kept_groups: Vec<String>,
    /// Whole sentences on what the copy lacks, or may lack.
    pub warnings: Vec<String>,
    #[serde(skip)]
    request: PromoteMirror,
}

/// Why a topic was not promoted. With every variant but [`Self::Submit`], nothing was changed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PromoteError {
    #[error("there is no such topic")]
    NoSuchTopic,
    #[error("it is not a mirror, and takes producers as it is")]
    NotAMirror,
    #[error("it has been promoted already")]
    Promoted,
    #[error(
        "partition {partition} ends at offset {end_offset} here and at {source_offset} at the source; stop its \
         producers there, let `siltlog mirror` catch up, and try again"
    )]
    Behind { partition: u32, end_offset: Offset, source_offset: Offset },
    #[error("the source has {0} partitions, and the copy has fewer; let `siltlog mirror` catch up, and try again")]
    LacksPartitions(u32),
    #[error(
        "a transaction is open in partition {partition} at the source, from offset {first_offset}; wait until it has \
         ended and `siltlog mirror` has caught up, and try again"
    )]
    OpenTransaction { partition: u32, first_offset: Offset },
    /// The copy cannot catch up as things are. The text says how to go on.
    #[error("{0}")]
    Stopped(String),
    #[error("cannot ask the source: {0}; if it is gone for good, --force promotes the copy as it is")]
    Source(#[from] SourceError),
    #[error("cannot read the groups' offsets at the source: {0}; --no-groups promotes without them")]
    Groups(SourceError),
    #[error("the store has no room for more groups or offsets; --no-groups promotes without them")]
    GroupsFull,
    #[error("the mirror has added records meanwhile, so the source still has producers; stop them, and try again")]
    Changed,
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error(transparent)]
    Submit(#[from] SubmitError),
}

/// A change of leader passes within this many attempts, and a source that is gone is soon reported.
const ATTEMPTS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Promotion {
    /// Checks the topic against its source, and reads the groups' offsets there unless `copies_groups` is false.
    pub async fn check(
        manifest: &Manifest,
        name: &str,
        source: &dyn Source,
        copies_groups: bool,
    ) -> Result<Self, PromoteError> {
        let mut attempt = 1;
        loop {
            match Self::check_once(manifest, name, source, copies_groups).await {
                Err(
                    PromoteError::Source(SourceError::Unavailable(_))
                    | PromoteError::Groups(SourceError::Unavailable(_)),
                ) if attempt < ATTEMPTS => sleep(RETRY_DELAY).await,
                outcome => return outcome,
            }
            attempt += 1;
        }
    }

    async fn check_once(
        manifest: &Manifest,
        name: &str,
        source: &dyn Source,
        copies_groups: bool,
    ) -> Result<Self, PromoteError> {
        let state = manifest.sync().await?;
        let (topic, mirror) = mirrored_topic(&state, name)?;
        if let Some(problem) = mirror.problem.as_ref().filter(|problem| problem.is_final) {
            return Err(PromoteError::Stopped(problem.reason.clone()));
        }
        check_identity(topic, &mirror.source, source).await?;
        let source_name = Arc::<str>::from(mirror.source.topic_name.as_str());
        let groups = match copies_groups {
            true => source.groups(std::slice::from_ref(&source_name)).await.map_err(PromoteError::Groups)?,
            false => Vec::new(),
        };
        // The ends are read last, which leaves a producer at the source the least time to go unnoticed.
        check_ends(&state, topic, &mirror.source, source).await?;
        let mut promotion = Self::new(&state, topic, mirror, manifest.host().now_ms());
        promotion.source_address = source.address().to_owned();
        promotion.request.end_offsets = topic.partitions().map(|(_, it)| it.end_offset().0).collect();
        promotion.request.offsets.groups = mirrored_groups(groups, &BTreeMap::from([(source_name, topic.id)]));
        for group in &promotion.request.offsets.groups {
            let is_copied = group.offsets.iter().all(|it| state.takes_mirrored_offset(&group.name, it.topic_partition));
            if is_copied { &mut promotion.groups } else { &mut promotion.kept_groups }.push(group.name.clone());
            let is_before_start = |offset: &OffsetAndMetadata| {
                topic.partition(offset.topic_partition.partition).is_some_and(|it| offset.offset() < it.start_offset())
            };
            if is_copied && group.offsets.iter().any(is_before_start) {
                let name = &group.name;
                promotion
                    .warnings
                    .push(format!("group {name:?} has an offset before the copy's start, and will reset it"));
            }
        }
        Ok(promotion)
    }

    /// Plans to promote the topic as it is, without asking the source.
    pub fn force(state: &State, name: &str, now_ms: i64) -> Result<Self, PromoteError> {
        let (topic, mirror) = mirrored_topic(state, name)?;
        let mut promotion = Self { is_forced: true, ..Self::new(state, topic, mirror, now_ms) };
        let warnings = &mut promotion.warnings;
        warnings
            .push("the source is not asked, so records and groups' offsets that have not arrived never will".into());
        warnings.extend(mirror.problem.as_ref().map(|problem| format!("the mirror had stopped: {}", problem.reason)));
        let lag = state.mirror_lag(topic.id);
        warnings.extend((lag > 0).then(|| format!("the source had {lag} more offsets when the mirror last wrote")));
        let unbegun = topic.partitions().filter(|(index, _)| !state.has_mirror_begun(topic.id, *index)).count();
        warnings.extend((unbegun > 0).then(|| format!("nothing has been copied of {unbegun} of the partitions")));
        Ok(promotion)
    }

    fn new(state: &State, topic: &Topic, mirror: &Mirror, now_ms: i64) -> Self {
        // Promotion gives each aborted transaction that still lacks a marker one of its own.
        let end_offsets = topic.partitions().map(|(_, it)| it.end_offset() + it.open_transactions().len() as i64);
        Self {
            topic: topic.name.to_string(),
            source_address: mirror.source.address.clone(),
            is_forced: false,
            end_offsets: end_offsets.collect(),
            groups: Vec::new(),
            kept_groups: Vec::new(),
            warnings: state
                .mirror_warnings(topic.id)
                .into_iter()
                .chain(retention_warning(state, topic, now_ms))
                .collect(),
            request: PromoteMirror { topic: topic.id, end_offsets: Vec::new(), offsets: MirrorOffsets::default() },
        }
    }

    /// The id of the topic that is to be promoted.
    pub fn topic_id(&self) -> TopicId {
        self.request.topic
    }

    /// Copies the groups' offsets and opens the topic to producers, in one commit.
    pub async fn commit(&self, manifest: &Manifest) -> Result<(), PromoteError> {
        match manifest.submit_within(COMMIT_TIMEOUT, Request::PromoteMirror(self.request.clone())).await?.refusal() {
            None => Ok(()),
            Some(Refusal::NoSuchTopic) => Err(PromoteError::NoSuchTopic),
            Some(Refusal::NotMirrored) => Err(PromoteError::Promoted),
            Some(Refusal::Changed) => Err(PromoteError::Changed),
            Some(Refusal::GroupsFull) => Err(PromoteError::GroupsFull),
            Some(_) => Err(SubmitError::OutcomeUnknown("the commits that would tell are gone".into()).into()),
        }
    }
}

/// Warns if the topic may have records that only the source's coarser retention has kept so far.
fn retention_warning(state: &State, topic: &Topic, now_ms: i64) -> Option<String> {
    let is_overdue = |(_, partition): (u32, &Partition)| {
        let oldest_ms = partition.extents().next().map(|first| first.min_timestamp_ms);
        topic.config.retention_ms.zip(oldest_ms).is_some_and(|(limit_ms, oldest_ms)| oldest_ms < now_ms - limit_ms)
            || topic.config.retention_bytes.is_some_and(|limit_bytes| partition.totals().batch_bytes > limit_bytes)
    };
    (state.follows_source_start(topic) && topic.partitions().any(is_overdue)).then(|| {
        "Kafka drops only whole segments, so the topic may have records that are past its retention, and these go soon \
         after the promotion; if a group has yet to read them, first run `siltlog group hold`"
            .into()
    })
}

/// The topic of this name and its source, if it is waiting to be promoted.
pub fn mirrored_topic<'a>(state: &'a State, name: &str) -> Result<(&'a Topic, &'a Mirror), PromoteError> {
    let topic = state.topic_named(name).ok_or(PromoteError::NoSuchTopic)?;
    let mirror = state.mirror(topic.id).ok_or(PromoteError::NotAMirror)?;
    if mirror.promoted_ms.is_some() { Err(PromoteError::Promoted) } else { Ok((topic, mirror)) }
}

impl From<Problem> for PromoteError {
    fn from(problem: Problem) -> Self {
        Self::Stopped(problem.to_string())
    }
}

async fn check_identity(topic: &Topic, ours: &MirrorSource, source: &dyn Source) -> Result<(), PromoteError> {
    let cluster = source.cluster().await?;
    if cluster.id != ours.cluster_id {
        return Err(PromoteError::Stopped(format!(
            "it is a copy from cluster {}, and {} is cluster {}; give the right address with --from",
            ours.cluster_id,
            source.address(),
            cluster.id
        )));
    }
    let theirs = cluster.topics.iter().find(|found| *found.name == *ours.topic_name).ok_or(Problem::Gone)?;
    if ours.topic_id.zip(theirs.id).is_some_and(|(ours, theirs)| u128::from(ours) != theirs) {
        Err(Problem::Recreated.into())
    } else if theirs.partitions > topic.partition_count() {
        Err(PromoteError::LacksPartitions(theirs.partitions))
    } else if theirs.partitions < topic.partition_count() {
        Err(SourceError::Unavailable("it lists fewer partitions than the copy has".into()).into())
    } else {
        Ok(())
    }
}

/// Checks that each partition ends where the source's does, and with the same records.
async fn check_ends(
    state: &State,
    topic: &Topic,
    ours: &MirrorSource,
    source: &dyn Source,
) -> Result<(), PromoteError> {
    let (name, topic_id) = (Arc::<str>::from(ours.topic_name.as_str()), ours.topic_id.map(u128::from));
    let fetches = Vec::from_iter(topic.partitions().map(|(index, partition)| SourceFetch {
        partition: SourcePartition { topic: name.clone(), topic_id, index },
        offset: partition.end_offset(),
        last_epoch: state.mirror_position(topic.id, index).and_then(|position| position.leader_epoch),
        max_bytes: 1,
    }));
    let answers = source.fetch(&fetches, 1).await;
    assert_eq!(answers.len(), fetches.len(), "a source answers for each partition");
    // A new leader answers a fetch with a high watermark that may be behind what was acknowledged. Only a listing of
    // offsets waits until that has caught up.
    let listed = source.offsets(&Vec::from_iter(fetches.iter().map(|fetch| fetch.partition.clone()))).await;
    assert_eq!(listed.len(), fetches.len(), "a source answers for each partition");
    for ((fetch, answer), offsets) in fetches.iter().zip(answers).zip(listed) {
        let (partition, end_offset) = (fetch.partition.index, fetch.offset);
        let truncated = |source_offset| Problem::Truncated { partition, end_offset, source_offset }.into();
        let is_in_range = match answer? {
            Fetched::Records(_) => true,
            Fetched::Diverged { end_offset } => return Err(truncated(end_offset)),
            Fetched::OutOfRange => false,
        };
        let offsets = offsets?;
        if end_offset > offsets.end_offset && !is_in_range {
            return Err(truncated(Some(offsets.end_offset)));
        } else if end_offset < offsets.start_offset && state.has_mirror_begun(topic.id, partition) {
            return Err(Problem::Lost { partition, from_offset: end_offset, until_offset: offsets.start_offset }.into());
        } else if end_offset >= offsets.stable_offset && offsets.stable_offset < offsets.end_offset {
            return Err(PromoteError::OpenTransaction { partition, first_offset: offsets.stable_offset });
        } else if end_offset < offsets.end_offset {
            return Err(PromoteError::Behind { partition, end_offset, source_offset: offsets.end_offset });
        } else if end_offset > offsets.end_offset || !is_in_range {
            return Err(SourceError::Unavailable(format!("partition {partition} is changing its leader")).into());
        }
    }
    Ok(())
}
