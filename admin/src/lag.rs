//! Reports how far behind a group is (its lag), and how soon retention will remove records that it has not read (its
//! margin). The field names are part of the product's interface.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use siltlog_manifest::Manifest;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::groups::{CONSUMER, Group, GroupMember, GroupState, LostOffsets, Position};
use siltlog_metadata::{Offset, State, Topic, TopicIdPartition};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

use crate::retry_if_collected;

/// A group's lag, margin and losses. Its figures sum up its `partitions`; `uncounted` and `hidden_topics` say what they
/// leave out.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct GroupReport {
    pub group: String,
    /// The group's state as Kafka names it, such as `Stable` or `Empty`.
    #[schema(value_type = String)]
    pub state: GroupState,
    /// The group's protocol: `classic` or `consumer`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub assignor: Option<String>,
    pub generation: i32,
    pub members: usize,
    /// The number of members that are assigned no partition.
    pub idle_members: usize,
    /// The longest that retention waits for the group. It is null if the group has no hold.
    pub hold_seconds: Option<f64>,
    pub lag: u64,
    /// The greatest `lag_seconds` of the partitions. It is null if all of `lag` has been removed.
    pub lag_seconds: Option<f64>,
    /// The part of `lag` that has been removed, and can no longer be read.
    pub lag_gone: u64,
    /// Records that `lag` leaves out, in partitions with no commit.
    pub uncounted: u64,
    /// The number of partitions in which the group's offset is past the end, where it may skip records unnoticed.
    pub partitions_past_end: usize,
    /// How many of the group's topics the user may not describe. No figure counts them.
    pub hidden_topics: usize,
    /// Whether all of the group's topics are hidden, so that its figures mean nothing.
    pub is_all_hidden: bool,
    /// The least `margin_seconds` of the partitions.
    pub margin_seconds: Option<f64>,
    /// The tables that any of the partitions has in its own `held_by_tables`.
    pub held_by_tables: BTreeSet<String>,
    /// The number of records that were removed before the group had read them.
    pub lost: u64,
    pub commit_rate: f64,
    /// The partitions, those most at risk of losing unread records first.
    pub partitions: Vec<LagReport>,
    /// The members, the one with the greatest lag first.
    pub member_details: Vec<MemberReport>,
}

/// A group's lag, margin and losses in one partition.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct LagReport {
    pub topic: String,
    pub partition: u32,
    #[schema(value_type = Option<i64>)]
    pub committed: Option<Offset>,
    pub committed_at: Option<i64>,
    #[schema(value_type = i64)]
    pub start_offset: Offset,
    #[schema(value_type = i64)]
    pub stable_offset: Offset,
    #[schema(value_type = i64)]
    pub end_offset: Offset,
    /// The offset at which `lag` begins. It is the committed offset or, if there is no commit, the first offset that
    /// retention would count as lost.
    #[schema(value_type = Option<i64>)]
    pub unread_from: Option<Offset>,
    /// The unread records up to the stable offset, leaving out markers and aborted records. It is null if there is no
    /// commit and nothing to lose.
    pub lag: Option<u64>,
    /// The age of the first unread record that is left. It is null if all of `lag` has been removed.
    pub lag_seconds: Option<f64>,
    /// The part of `lag` that has been removed, and can no longer be read.
    pub lag_gone: u64,
    /// If there is no commit, the records that `lag` leaves out because the group may have chosen to skip them.
    pub uncounted: u64,
    /// How many offsets lie between the partition's start and the committed offset.
    pub margin: Option<u64>,
    /// The time until retention removes the first unread record. It is null if there is no such record, or retention
    /// will never remove it.
    pub margin_seconds: Option<f64>,
    /// If the first unread record is due for removal, the tables that have not read it either. It stays only until they
    /// have, so they add nothing to `margin_seconds`.
    pub held_by_tables: Vec<String>,
    pub lost: u64,
    /// The ranges of offsets that the group has lost. Each has `from_offset`, `until_offset`, `records` and `time_ms`.
    #[schema(value_type = Vec<Object>)]
    pub losses: Vec<LostOffsets>,
    /// How many offsets a second the committed offset advances.
    pub commit_rate: f64,
    /// The id of the member that the partition is assigned to.
    pub member: Option<String>,
}

/// A group's member, and its lag in the partitions that it is assigned.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct MemberReport {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub partitions: usize,
    /// The member's partitions, by topic. The other figures cover these partitions.
    pub assignment: BTreeMap<String, BTreeSet<u32>>,
    pub lag: u64,
    pub lag_seconds: Option<f64>,
    pub commit_rate: f64,
    /// When the committed offset of any of the member's partitions last changed.
    pub committed_at: Option<i64>,
}

/// What a group has yet to read in one partition. The undescribed fields are those of [`LagReport`].
struct Backlog {
    lag: u64,
    lag_gone: u64,
    lag_seconds: Option<f64>,
    margin_seconds: Option<f64>,
    /// The offset of the first unread record that is left, if retention is due to remove it.
    overdue_offset: Option<Offset>,
}

const PARALLEL_GROUPS: usize = 8;
const PARALLEL_PARTITIONS: usize = 16;

impl GroupReport {
    /// Reports on every group, those most at risk of losing unread records first.
    pub async fn all(manifest: &Manifest, reader: &Reader) -> Result<Vec<Self>, ReadError> {
        let now_ms = manifest.host().now_ms();
        let report = |state: Arc<State>| async move {
            let reports = Vec::from_iter(state.groups().map(|group| Self::new(reader, &state, group, now_ms)));
            futures_util::stream::iter(reports).buffered(PARALLEL_GROUPS).try_collect().await
        };
        let mut reports: Vec<_> = retry_if_collected(manifest, report).await?;
        reports.sort_by_key(Self::risk_order);
        Ok(reports)
    }

    /// Reports on one group, or returns `None` if it does not exist.
    pub async fn named(manifest: &Manifest, reader: &Reader, name: &str) -> Result<Option<Self>, ReadError> {
        let now_ms = manifest.host().now_ms();
        let report = |state: Arc<State>| async move {
            let Some(group) = state.group(name) else { return Ok(None) };
            Self::new(reader, &state, group, now_ms).await.map(Some)
        };
        retry_if_collected(manifest, report).await
    }

    /// The report covers every partition of each topic in which the group has an offset or an assignment.
    async fn new(reader: &Reader, state: &State, group: &Group, now_ms: i64) -> Result<Self, ReadError> {
        let (membership, metadata) = (&group.membership, &group.membership.metadata);
        let assignments =
            membership.members().flat_map(|member| member.assigned_partitions().map(move |owned| (owned, &**member)));
        let owners = BTreeMap::from_iter(assignments);
        let topic_partitions =
            group.positions().map(|position| position.committed.topic_partition).chain(owners.keys().copied());
        let topics = BTreeSet::from_iter(topic_partitions.map(|topic_partition| topic_partition.topic));
        let mut reports = Vec::new();
        for topic in topics.into_iter().filter_map(|id| state.topic(id)) {
            for topic_partition in
                (0..topic.partition_count()).map(|partition| TopicIdPartition { topic: topic.id, partition })
            {
                let owner = owners.get(&topic_partition).copied();
                reports.push(LagReport::new(reader, state, group, topic, topic_partition, owner, now_ms));
            }
        }
        let mut partitions: Vec<_> =
            futures_util::stream::iter(reports).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        partitions
            .sort_by(|a, b| (a.risk_order(), &a.topic, a.partition).cmp(&(b.risk_order(), &b.topic, b.partition)));
        // Members of another protocol type, such as Kafka Connect's workers, are not assigned partitions, so they are
        // never idle.
        let is_idle = |member: &GroupMember| metadata.protocol_type == CONSUMER && member.assigned.is_empty();
        let report = Self {
            group: group.name.to_string(),
            state: membership.state(),
            kind: metadata.group_type().name(),
            assignor: Some(metadata.protocol.clone()).filter(|name| !name.is_empty() && !membership.is_empty()),
            generation: metadata.generation,
            members: membership.len(),
            idle_members: membership.members().filter(|member| is_idle(member)).count(),
            hold_seconds: group.hold_ms.map(seconds),
            lag: 0,
            lag_seconds: None,
            lag_gone: 0,
            uncounted: 0,
            partitions_past_end: 0,
            hidden_topics: 0,
            is_all_hidden: false,
            margin_seconds: None,
            held_by_tables: BTreeSet::new(),
            lost: 0,
            commit_rate: 0.0,
            partitions: Vec::new(),
            member_details: membership.members().map(|member| MemberReport::new(member)).collect(),
        };
        Ok(report.with_totals_of(partitions))
    }

    /// Sets the report's partitions, and recomputes its own and its members' figures from them.
    fn with_totals_of(self, partitions: Vec<LagReport>) -> Self {
        let mut owned = BTreeMap::<&str, Vec<&LagReport>>::new();
        for (member, partition) in
            partitions.iter().filter_map(|partition| Some((partition.member.as_deref()?, partition)))
        {
            owned.entry(member).or_default().push(partition);
        }
        let sum = |member: MemberReport| {
            let partitions = owned.remove(member.id.as_str()).unwrap_or_default();
            member.with_totals_of(&partitions)
        };
        let mut member_details = Vec::from_iter(self.member_details.into_iter().map(sum));
        member_details.sort_by(|a, b| (b.lag, &a.id).cmp(&(a.lag, &b.id)));
        Self {
            member_details,
            lag: partitions.iter().filter_map(|partition| partition.lag).sum(),
            lag_seconds: greatest_age(partitions.iter()),
            lag_gone: partitions.iter().map(|partition| partition.lag_gone).sum(),
            uncounted: partitions.iter().map(|partition| partition.uncounted).sum(),
            partitions_past_end: partitions
                .iter()
                .filter(|partition| partition.committed > Some(partition.end_offset))
                .count(),
            margin_seconds: partitions.iter().filter_map(|partition| partition.margin_seconds).reduce(f64::min),
            held_by_tables: partitions.iter().flat_map(|partition| partition.held_by_tables.clone()).collect(),
            lost: partitions.iter().map(|partition| partition.lost).sum(),
            commit_rate: partitions.iter().fold(0.0, |sum, partition| sum + partition.commit_rate),
            partitions,
            ..self
        }
    }

    /// The reports of the groups that have an offset or an assignment in `topic`, each restricted to that topic. Those
    /// most at risk come first.
    pub fn in_topic(reports: &[Self], topic: &str) -> Vec<Self> {
        let narrowed = reports.iter().map(|report| report.restricted_to(|name| name == topic));
        let mut reports = Vec::from_iter(narrowed.filter(|report| !report.partitions.is_empty()));
        reports.iter_mut().for_each(|report| report.hidden_topics = 0);
        reports.sort_by_key(Self::risk_order);
        reports
    }

    /// The reports, restricted to the groups and topics that `authorizer` allows describing. Those most at risk come
    /// first.
    pub fn visible_to<'a>(reports: &'a [Self], authorizer: &Authorizer) -> Cow<'a, [Self]> {
        if authorizer.is_unlimited() {
            return reports.into();
        }
        let groups = reports.iter().filter(|report| authorizer.may(Describe, Resource::Group(&report.group)));
        let narrowed = groups.map(|report| {
            let mut hidden = BTreeSet::from_iter(report.partitions.iter().map(|partition| partition.topic.as_str()));
            hidden.retain(|name| !authorizer.may(Describe, Resource::Topic(name)));
            let shown = report.restricted_to(|name| !hidden.contains(name));
            let is_all_hidden = !hidden.is_empty() && shown.partitions.is_empty();
            Self { hidden_topics: hidden.len(), is_all_hidden, ..shown }
        });
        let mut reports = Vec::from_iter(narrowed);
        reports.sort_by_key(Self::risk_order);
        reports.into()
    }

    fn restricted_to(&self, keeps_topic: impl Fn(&str) -> bool) -> Self {
        let partitions = self.partitions.iter().filter(|partition| keeps_topic(&partition.topic)).cloned().collect();
        Self { member_details: self.member_details.clone(), ..self.brief() }.with_totals_of(partitions)
    }

    /// A copy of the report that keeps its totals but lists no partitions or members.
    pub fn brief(&self) -> Self {
        let (group, assignor, held_by_tables) =
            (self.group.clone(), self.assignor.clone(), self.held_by_tables.clone());
        Self { group, assignor, held_by_tables, partitions: Vec::new(), member_details: Vec::new(), ..*self }
    }

    /// A sort key that puts the report most at risk of losing unread records first.
    fn risk_order(&self) -> impl Ord + use<> {
        risk_order(self.lost, self.margin_seconds, Some(self.lag))
    }
}

impl LagReport {
    async fn new(
        reader: &Reader,
        state: &State,
        group: &Group,
        topic: &Topic,
        topic_partition: TopicIdPartition,
        owner: Option<&GroupMember>,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let partition = topic.partition(topic_partition.partition).ok_or(ReadError::NoSuchPartition)?;
        let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
        let position = group.position(topic_partition);
        let committed = position.and_then(Position::offset);
        let stable_offset = partition.stable_offset();
        let from =
            group.unread_from(topic_partition).filter(|_| group.positions_in(topic_partition.topic).next().is_some());
        let backlog = match from {
            Some(from) => Some(Backlog::new(reader, group, topic, topic_partition, from, now_ms).await?),
            None => None,
        };
        // With no commit, a lag of 0 would say that the group has read what came before it began.
        let backlog = backlog.filter(|backlog| committed.is_some() || backlog.lag > 0);
        let skipped = start_offset..from.unwrap_or(stable_offset).min(stable_offset).max(start_offset);
        let overdue_offset = backlog.as_ref().and_then(|backlog| backlog.overdue_offset);
        let holding = state
            .tables_of(topic.id)
            .filter(|table| Some(table.next_offset(topic_partition.partition)) <= overdue_offset);
        Ok(Self {
            topic: topic.name.to_string(),
            partition: topic_partition.partition,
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
            held_by_tables: holding.map(|table| table.definition.name.clone()).collect(),
            lost: position.map_or(0, |position| position.lost_records),
            losses: position.map(|position| position.losses.clone()).unwrap_or_default(),
            commit_rate: position.map_or(0.0, |position| (position.rate(now_ms) * 100.0).round() / 100.0),
            member: owner.map(|owner| owner.id.clone()),
        })
    }

    /// A sort key that puts the report most at risk of losing unread records first.
    pub fn risk_order(&self) -> impl Ord + use<> {
        risk_order(self.lost, self.margin_seconds, self.lag)
    }
}

impl Backlog {
    /// `from` is the first offset that the group has not read, by the same rule that decides what it loses.
    async fn new(
        reader: &Reader,
        group: &Group,
        topic: &Topic,
        topic_partition: TopicIdPartition,
        from: Offset,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let partition = topic.partition(topic_partition.partition).ok_or(ReadError::NoSuchPartition)?;
        let (start_offset, stable_offset) = (partition.start_offset(), partition.stable_offset());
        let position = group.position(topic_partition);
        let committed = position.and_then(Position::offset);
        let losses = position.map_or(&[][..], |position| &position.losses);
        let unread = reader.first_record_from(partition, from).await?;
        // Most clients commit the offset after their last record, and so stop before any final offsets that key
        // compaction has emptied. Those offsets are not lag.
        let is_at_compacted_end = unread.is_none() && from < partition.gaps_until();
        let counts_offsets = partition.markers_until() == Offset::ZERO && !is_at_compacted_end;
        let kept = match unread {
            _ if counts_offsets => stable_offset.count_since(from.max(start_offset)),
            Some(_) => reader.count_records(partition, from.max(start_offset)..stable_offset).await?.max(1),
            None => 0,
        };
        let lag_gone = match committed {
            Some(committed) if counts_offsets => start_offset.min(stable_offset).count_since(committed),
            _ => losses.iter().map(|loss| loss.records.min(loss.until_offset().count_since(from))).sum(),
        };
        let is_gone = committed.is_some_and(|committed| committed.max(partition.plain_from()) < start_offset);
        let has_lost = is_gone || losses.last().is_some_and(|loss| loss.until_offset() > from);
        let margin_seconds = match unread {
            _ if has_lost => Some(0.0),
            Some(unread) => {
                let expiry_ms = reader.expiry_time_ms(partition, &topic.config, unread.offset, now_ms).await?;
                expiry_ms.map(|at| seconds(at.saturating_add(group.hold_ms.unwrap_or(0)).saturating_sub(now_ms)))
            }
            None => None,
        };
        let overdue_offset = unread.filter(|_| !has_lost && margin_seconds == Some(0.0)).map(|unread| unread.offset);
        let lag_seconds = match unread {
            Some(unread) => Some(seconds(now_ms.saturating_sub(unread.timestamp_ms))),
            // The age of records that have been removed is unknown, because their timestamps went with them.
            None => (lag_gone == 0).then_some(0.0),
        };
        Ok(Self { lag: kept + lag_gone, lag_gone, lag_seconds, margin_seconds, overdue_offset })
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

    fn with_totals_of(self, partitions: &[&LagReport]) -> Self {
        let mut assignment = BTreeMap::<String, BTreeSet<u32>>::new();
        for partition in partitions {
            assignment.entry(partition.topic.clone()).or_default().insert(partition.partition);
        }
        Self {
            assignment,
            lag: partitions.iter().filter_map(|partition| partition.lag).sum(),
            lag_seconds: greatest_age(partitions.iter().copied()),
            commit_rate: partitions.iter().fold(0.0, |sum, partition| sum + partition.commit_rate),
            committed_at: partitions.iter().filter_map(|partition| partition.committed_at).max(),
            ..self
        }
    }
}

/// The age of the oldest unread record. Fully read partitions count only if all are fully read, or their 0 would be
/// taken for the age of records that have been removed.
fn greatest_age<'a>(partitions: impl Iterator<Item = &'a LagReport> + Clone) -> Option<f64> {
    let is_behind = partitions.clone().any(|partition| partition.lag > Some(0));
    partitions
        .filter(|partition| !is_behind || partition.lag > Some(0))
        .filter_map(|partition| partition.lag_seconds)
        .reduce(f64::max)
}

/// A sort key that puts first those that have lost records, then those that will lose some soonest, then those that are
/// furthest behind.
fn risk_order(lost: u64, margin_seconds: Option<f64>, lag: Option<u64>) -> impl Ord {
    (lost == 0, margin_seconds.map_or(u64::MAX, |seconds| (seconds * 1000.0) as u64), std::cmp::Reverse((lost, lag)))
}

/// Converts milliseconds to seconds. A negative span becomes zero.
pub(crate) fn seconds(span_ms: i64) -> f64 {
    span_ms.max(0) as f64 / 1000.0
}
