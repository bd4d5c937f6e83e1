//! How far behind a group is, and how close retention is behind it. The field names are part of the product's interface.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use siltlog_manifest::Manifest;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::groups::{CONSUMER, Group, GroupMember, GroupState, LostOffsets, Position, TopicIdPartition};
use siltlog_metadata::{State, Topic};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

use crate::with_steady_index;

/// Its figures are those of its `partitions`; `uncounted` and `hidden_topics` say what they leave out.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct GroupReport {
    pub group: String,
    /// As Kafka names it, such as `Stable` or `Empty`.
    #[schema(value_type = String)]
    pub state: GroupState,
    /// `classic` or `consumer`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub assignor: Option<String>,
    pub generation: i32,
    pub members: usize,
    /// Those that hold no partition.
    pub idle_members: usize,
    pub hold_seconds: Option<f64>,
    pub lag: u64,
    /// The greatest. Null if all of `lag` is gone.
    pub lag_seconds: Option<f64>,
    /// The part of `lag` that has been removed, and can no longer be read.
    pub lag_gone: u64,
    /// Records that `lag` leaves out, in partitions with no commit.
    pub uncounted: u64,
    /// Those in which its offset is past the end, where it may skip records unnoticed.
    pub partitions_past_end: usize,
    /// How many of its topics the caller may not describe. No figure counts them.
    pub hidden_topics: usize,
    /// Whether those are all its topics, so that its figures say nothing.
    pub is_all_hidden: bool,
    /// The least.
    pub margin_seconds: Option<f64>,
    pub lost: u64,
    pub commit_rate: f64,
    /// The most endangered first.
    pub partitions: Vec<LagReport>,
    /// The one with the greatest lag first.
    pub member_details: Vec<MemberReport>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct LagReport {
    pub topic: String,
    pub partition: u32,
    pub committed: Option<i64>,
    pub committed_at: Option<i64>,
    pub start_offset: i64,
    pub stable_offset: i64,
    pub end_offset: i64,
    /// Where `lag` begins: the committed offset, or with no commit the first that retention would count as lost.
    pub unread_from: Option<i64>,
    /// Up to the stable offset, leaving out markers and aborted records. Null with no commit and nothing to lose.
    pub lag: Option<u64>,
    /// The age of the first unread record that is left. Null if all of `lag` is gone.
    pub lag_seconds: Option<f64>,
    /// The part of `lag` that has been removed, and can no longer be read.
    pub lag_gone: u64,
    /// With no commit, the records that `lag` leaves out because the group may have chosen to skip them.
    pub uncounted: u64,
    pub margin: Option<u64>,
    /// Until retention takes the first unread record; null if there is none, or it never will.
    pub margin_seconds: Option<f64>,
    pub lost: u64,
    /// Each has `from_offset`, `until_offset`, `records` and `time_ms`.
    #[schema(value_type = Vec<Object>)]
    pub losses: Vec<LostOffsets>,
    /// Offsets a second.
    pub commit_rate: f64,
    pub member: Option<String>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct MemberReport {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub partitions: usize,
    /// Its partitions by topic. The figures below are those of these partitions.
    pub assignment: BTreeMap<String, BTreeSet<u32>>,
    pub lag: u64,
    pub lag_seconds: Option<f64>,
    pub commit_rate: f64,
    /// When the committed offset of one of them last changed.
    pub committed_at: Option<i64>,
}

/// What a group has yet to read in one partition. The fields are those of [`LagReport`].
struct Backlog {
    lag: u64,
    lag_gone: u64,
    lag_seconds: Option<f64>,
    margin_seconds: Option<f64>,
}

const PARALLEL_GROUPS: usize = 8;
const PARALLEL_PARTITIONS: usize = 16;

impl GroupReport {
    /// The most endangered first.
    pub async fn all(manifest: &Manifest, reader: &Reader) -> Result<Vec<Self>, ReadError> {
        let now_ms = manifest.host().now_ms();
        let report = |state: Arc<State>| async move {
            let reports = Vec::from_iter(state.groups().map(|group| Self::new(reader, &state, group, now_ms)));
            futures_util::stream::iter(reports).buffered(PARALLEL_GROUPS).try_collect().await
        };
        let mut reports: Vec<_> = with_steady_index(manifest, report).await?;
        reports.sort_by_key(Self::danger);
        Ok(reports)
    }

    pub async fn named(manifest: &Manifest, reader: &Reader, name: &str) -> Result<Option<Self>, ReadError> {
        let now_ms = manifest.host().now_ms();
        let report = |state: Arc<State>| async move {
            let Some(group) = state.group(name) else { return Ok(None) };
            Self::new(reader, &state, group, now_ms).await.map(Some)
        };
        with_steady_index(manifest, report).await
    }

    /// Has every partition of the topics in which the group has an offset or an assignment.
    async fn new(reader: &Reader, state: &State, group: &Group, now_ms: i64) -> Result<Self, ReadError> {
        let (roster, charter) = (&group.membership, &group.membership.metadata);
        let owners = BTreeMap::from_iter(roster.members().flat_map(|one| one.parts().map(move |part| (part, &**one))));
        let parts = group.positions().map(|position| position.committed.part).chain(owners.keys().copied());
        let topics = BTreeSet::from_iter(parts.map(|part| part.topic));
        let mut reports = Vec::new();
        for topic in topics.into_iter().filter_map(|id| state.topic(id)) {
            for part in (0..topic.partition_count()).map(|partition| TopicIdPartition { topic: topic.id, partition }) {
                reports.push(LagReport::new(reader, group, topic, part, owners.get(&part).copied(), now_ms));
            }
        }
        let mut partitions: Vec<_> =
            futures_util::stream::iter(reports).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        partitions.sort_by(|a, b| (a.danger(), &a.topic, a.partition).cmp(&(b.danger(), &b.topic, b.partition)));
        // What members of another kind hold, such as Kafka Connect's workers, is not partitions.
        let is_idle = |one: &GroupMember| charter.protocol_type == CONSUMER && one.assigned.is_empty();
        let report = Self {
            group: group.name.to_string(),
            state: roster.phase(),
            kind: if charter.is_server_assigned { "consumer" } else { "classic" },
            assignor: Some(charter.protocol.clone()).filter(|name| !name.is_empty() && !roster.is_empty()),
            generation: charter.generation,
            members: roster.len(),
            idle_members: roster.members().filter(|member| is_idle(member)).count(),
            hold_seconds: group.hold_ms.map(seconds),
            lag: 0,
            lag_seconds: None,
            lag_gone: 0,
            uncounted: 0,
            partitions_past_end: 0,
            hidden_topics: 0,
            is_all_hidden: false,
            margin_seconds: None,
            lost: 0,
            commit_rate: 0.0,
            partitions: Vec::new(),
            member_details: roster.members().map(|member| MemberReport::new(member)).collect(),
        };
        Ok(report.summing(partitions))
    }

    fn summing(self, partitions: Vec<LagReport>) -> Self {
        let mut owned = BTreeMap::<&str, Vec<&LagReport>>::new();
        for (member, one) in partitions.iter().filter_map(|one| Some((one.member.as_deref()?, one))) {
            owned.entry(member).or_default().push(one);
        }
        let sum = |member: MemberReport| {
            let partitions = owned.remove(member.id.as_str()).unwrap_or_default();
            member.summing(&partitions)
        };
        let mut member_details = Vec::from_iter(self.member_details.into_iter().map(sum));
        member_details.sort_by(|a, b| (b.lag, &a.id).cmp(&(a.lag, &b.id)));
        Self {
            member_details,
            lag: partitions.iter().filter_map(|one| one.lag).sum(),
            lag_seconds: greatest_age(partitions.iter()),
            lag_gone: partitions.iter().map(|one| one.lag_gone).sum(),
            uncounted: partitions.iter().map(|one| one.uncounted).sum(),
            partitions_past_end: partitions.iter().filter(|one| one.committed > Some(one.end_offset)).count(),
            margin_seconds: partitions.iter().filter_map(|one| one.margin_seconds).reduce(f64::min),
            lost: partitions.iter().map(|one| one.lost).sum(),
            commit_rate: partitions.iter().fold(0.0, |sum, one| sum + one.commit_rate),
            partitions,
            ..self
        }
    }

    /// Those that have a part in the topic, each as if it had no other. The most endangered first.
    pub fn within(reports: &[Self], topic: &str) -> Vec<Self> {
        let narrowed = reports.iter().map(|report| report.narrowed(|name| name == topic));
        let mut reports = Vec::from_iter(narrowed.filter(|report| !report.partitions.is_empty()));
        reports.iter_mut().for_each(|report| report.hidden_topics = 0);
        reports.sort_by_key(Self::danger);
        reports
    }

    /// What `rights` allow to be seen of them. The most endangered first.
    pub fn visible<'a>(reports: &'a [Self], rights: &Authorizer) -> Cow<'a, [Self]> {
        if rights.is_unlimited() {
            return reports.into();
        }
        let groups = reports.iter().filter(|report| rights.may(Describe, Resource::Group(&report.group)));
        let narrowed = groups.map(|report| {
            let mut hidden = BTreeSet::from_iter(report.partitions.iter().map(|one| one.topic.as_str()));
            hidden.retain(|name| !rights.may(Describe, Resource::Topic(name)));
            let shown = report.narrowed(|name| !hidden.contains(name));
            let is_all_hidden = !hidden.is_empty() && shown.partitions.is_empty();
            Self { hidden_topics: hidden.len(), is_all_hidden, ..shown }
        });
        let mut reports = Vec::from_iter(narrowed);
        reports.sort_by_key(Self::danger);
        reports.into()
    }

    fn narrowed(&self, keeps_topic: impl Fn(&str) -> bool) -> Self {
        let partitions = self.partitions.iter().filter(|one| keeps_topic(&one.topic)).cloned().collect();
        Self { member_details: self.member_details.clone(), ..self.brief() }.summing(partitions)
    }

    /// Without its partitions and members.
    pub fn brief(&self) -> Self {
        let (group, assignor) = (self.group.clone(), self.assignor.clone());
        Self { group, assignor, partitions: Vec::new(), member_details: Vec::new(), ..*self }
    }

    /// Less is worse.
    fn danger(&self) -> impl Ord + use<> {
        danger(self.lost, self.margin_seconds, Some(self.lag))
    }
}

impl LagReport {
    async fn new(
        reader: &Reader,
        group: &Group,
        topic: &Topic,
        part: TopicIdPartition,
        owner: Option<&GroupMember>,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let partition = topic.partition(part.partition).ok_or(ReadError::NoSuchPartition)?;
        let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
        let position = group.position(part);
        let committed = position.and_then(Position::offset);
        let stable_offset = partition.stable_offset();
        let from = group.unread_from(part).filter(|_| group.positions_in(part.topic).next().is_some());
        let backlog = match from {
            Some(from) => Some(Backlog::new(reader, group, topic, part, from, now_ms).await?),
            None => None,
        };
        // With no commit, a lag of 0 would say that the group has read what came before it began.
        let backlog = backlog.filter(|backlog| committed.is_some() || backlog.lag > 0);
        let skipped = start_offset..from.unwrap_or(stable_offset).min(stable_offset).max(start_offset);
        Ok(Self {
            topic: topic.name.to_string(),
            partition: part.partition,
            committed,
            committed_at: committed.and(position).map(|position| position.committed_ms),
            start_offset,
            stable_offset,
            end_offset,
            unread_from: from.filter(|_| backlog.is_some()),
            lag: backlog.as_ref().map(|backlog| backlog.lag),
            lag_seconds: backlog.as_ref().and_then(|backlog| backlog.lag_seconds),
            lag_gone: backlog.as_ref().map_or(0, |backlog| backlog.lag_gone),
            uncounted: if committed.is_none() { partition.records_in(skipped) } else { 0 },
            margin: committed.map(|committed| (committed - start_offset).max(0) as u64),
            margin_seconds: backlog.and_then(|backlog| backlog.margin_seconds),
            lost: position.map_or(0, |position| position.lost_records),
            losses: position.map(|position| position.losses.clone()).unwrap_or_default(),
            commit_rate: position.map_or(0.0, |position| (position.rate(now_ms) * 100.0).round() / 100.0),
            member: owner.map(|owner| owner.id.clone()),
        })
    }

    /// Less is worse.
    pub fn danger(&self) -> impl Ord + use<> {
        danger(self.lost, self.margin_seconds, self.lag)
    }
}

impl Backlog {
    /// `from` is the first offset that the group has not read, by the same rule that decides what it loses.
    async fn new(
        reader: &Reader,
        group: &Group,
        topic: &Topic,
        part: TopicIdPartition,
        from: i64,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let partition = topic.partition(part.partition).ok_or(ReadError::NoSuchPartition)?;
        let (start_offset, stable_offset) = (partition.start_offset(), partition.stable_offset());
        let position = group.position(part);
        let committed = position.and_then(Position::offset);
        let losses = position.map_or(&[][..], |position| &position.losses);
        let unread = reader.first_record_from(partition, from).await?;
        // Most clients commit the offset after their last record, and so stop before those that compaction has emptied.
        let is_at_vacant_end = unread.is_none() && from < partition.gaps_until();
        let counts_offsets = partition.markers_until() == 0 && !is_at_vacant_end;
        let kept = match unread {
            _ if counts_offsets => (stable_offset - from.max(start_offset)).max(0) as u64,
            Some(_) => reader.count_records(partition, from.max(start_offset)..stable_offset).await?.max(1),
            None => 0,
        };
        let lag_gone = match committed {
            Some(committed) if counts_offsets => (start_offset.min(stable_offset) - committed).max(0) as u64,
            _ => losses.iter().map(|loss| loss.records.min((loss.until_offset - from).max(0) as u64)).sum(),
        };
        let is_gone = committed.is_some_and(|committed| committed.max(partition.plain_from()) < start_offset);
        let margin_seconds = match unread {
            _ if is_gone || losses.last().is_some_and(|loss| loss.until_offset > from) => Some(0.0),
            Some(unread) => {
                let doomsday_ms = reader.doomsday_ms(partition, &topic.config, unread.offset, now_ms).await?;
                doomsday_ms.map(|at| seconds(at.saturating_add(group.hold_ms.unwrap_or(0)).saturating_sub(now_ms)))
            }
            None => None,
        };
        let lag_seconds = match unread {
            Some(unread) => Some(seconds(now_ms.saturating_sub(unread.timestamp_ms))),
            // The timestamps of removed records went with them.
            None => (lag_gone == 0).then_some(0.0),
        };
        Ok(Self { lag: kept + lag_gone, lag_gone, lag_seconds, margin_seconds })
    }
}

impl MemberReport {
    fn new(member: &GroupMember) -> Self {
        Self {
            id: member.id.clone(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            host: member.client_host.clone(),
            partitions: member.assigned.len(),
            assignment: BTreeMap::new(),
            lag: 0,
            lag_seconds: None,
            commit_rate: 0.0,
            committed_at: None,
        }
    }

    fn summing(self, partitions: &[&LagReport]) -> Self {
        let mut assignment = BTreeMap::<String, BTreeSet<u32>>::new();
        partitions.iter().for_each(|one| _ = assignment.entry(one.topic.clone()).or_default().insert(one.partition));
        Self {
            assignment,
            lag: partitions.iter().filter_map(|one| one.lag).sum(),
            lag_seconds: greatest_age(partitions.iter().copied()),
            commit_rate: partitions.iter().fold(0.0, |sum, one| sum + one.commit_rate),
            committed_at: partitions.iter().filter_map(|one| one.committed_at).max(),
            ..self
        }
    }
}

/// Partitions that are fully read count only if all are, or their 0 would pass for the age of records that are gone.
fn greatest_age<'a>(partitions: impl Iterator<Item = &'a LagReport> + Clone) -> Option<f64> {
    let is_behind = partitions.clone().any(|one| one.lag > Some(0));
    partitions.filter(|one| !is_behind || one.lag > Some(0)).filter_map(|one| one.lag_seconds).reduce(f64::max)
}

/// Those that have lost records, then those that will soonest, then those that are furthest behind.
fn danger(lost: u64, margin_seconds: Option<f64>, lag: Option<u64>) -> impl Ord {
    (lost == 0, margin_seconds.map_or(u64::MAX, |seconds| (seconds * 1000.0) as u64), std::cmp::Reverse((lost, lag)))
}

/// Never negative.
pub(crate) fn seconds(span_ms: i64) -> f64 {
    span_ms.max(0) as f64 / 1000.0
}
