//! What a trim or a retention setting would take from a topic, and from the groups that have not read that far.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use siltlog_manifest::state::groups::{Cut, Part};
use siltlog_manifest::state::{Partition, State, Topic, TopicConfig};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

#[derive(Debug, Default, Clone, Serialize, ToSchema)]
pub struct Outlook {
    /// Those that go now.
    pub offsets: u64,
    /// Of the batches that only holds keep.
    pub held_bytes: u64,
    /// Those that lose something or hold something.
    pub groups: BTreeMap<String, Stake>,
}

#[derive(Debug, Default, Clone, Copy, Serialize, ToSchema)]
pub struct Stake {
    pub partitions: u32,
    /// Unread, and going now.
    pub lost_records: u64,
    /// Unread, and kept for the time being by a hold, which may be another group's.
    pub held_records: u64,
    /// Of the batches that its own hold keeps.
    pub held_bytes: u64,
}

const PARALLEL_PARTITIONS: usize = 16;

impl Outlook {
    /// How many of the group's unread records a compactor's pass would take now.
    pub async fn due(reader: &Reader, state: &State, group: &str, now_ms: i64) -> Result<u64, ReadError> {
        let mut records = 0;
        for topic in state.group(group).into_iter().flat_map(|group| state.topics_of(group)) {
            let outlook = Self::of_retention(reader, state, topic, &topic.config, now_ms).await?;
            records += outlook.groups.get(group).map_or(0, |stake| stake.lost_records);
        }
        Ok(records)
    }

    /// If `config` were the topic's settings, and a compactor made a pass now.
    pub async fn of_retention(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        config: &TopicConfig,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let holds = &state.holds(topic.id);
        let outlooks = topic.partitions().map(|(index, partition)| async move {
            let wanted = reader.retained_from(partition, config, now_ms, 0).await?;
            let cut = reader.hold_back((index, wanted).into(), holds, partition, config, now_ms).await?;
            let mut outlook = Self::of_cut(reader, state, topic, &cut, partition, wanted).await?;
            let kept_bytes = async |from_offset: i64| match from_offset < wanted {
                true => Ok::<_, ReadError>(
                    reader.batch_bytes_from(partition, from_offset).await?
                        - reader.batch_bytes_from(partition, wanted).await?,
                ),
                false => Ok(0),
            };
            outlook.held_bytes = kept_bytes(cut.before).await?;
            for (group, hold_ms, unread_from) in Vec::from_iter(holds.on(index)) {
                let overdue = cut.overdue.iter().filter(|overdue| overdue.by_ms == hold_ms);
                let kept_from = overdue.map(|overdue| overdue.before).fold(unread_from.max(cut.before), i64::max);
                if kept_from < wanted {
                    let stake = outlook.groups.entry(group.name.to_string()).or_default();
                    (stake.partitions, stake.held_bytes) = (1, kept_bytes(kept_from).await?);
                }
            }
            Ok(outlook)
        });
        Self::sum(outlooks.collect()).await
    }

    /// If each of these partitions came to start at its offset.
    pub async fn of_trim(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        cuts: &[(u32, i64)],
    ) -> Result<Self, ReadError> {
        let outlooks = cuts.iter().map(|&cut| async move {
            let partition = topic.partition(cut.0).ok_or(ReadError::NoSuchPartition)?;
            Self::of_cut(reader, state, topic, &cut.into(), partition, cut.1).await
        });
        Self::sum(outlooks.collect()).await
    }

    /// `wanted` is where the cut would be but for holds.
    async fn of_cut(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        cut: &Cut,
        partition: &Partition,
        wanted: i64,
    ) -> Result<Self, ReadError> {
        let mut outlook = Self { offsets: (cut.before - partition.start_offset()).max(0) as u64, ..Self::default() };
        for (group, unread) in Vec::from_iter(state.unread(Part { topic: topic.id, partition: cut.partition }, wanted))
        {
            let kept_from = cut.before.max(unread.start);
            let lost_records = reader.count_records(partition, unread.start..kept_from).await?;
            let held_records = reader.count_records(partition, kept_from..unread.end).await?;
            if lost_records + held_records > 0 {
                let stake = Stake { partitions: 1, lost_records, held_records, held_bytes: 0 };
                outlook.groups.insert(group.name.to_string(), stake);
            }
        }
        Ok(outlook)
    }

    async fn sum(outlooks: Vec<impl Future<Output = Result<Self, ReadError>>>) -> Result<Self, ReadError> {
        let (mut outlooks, mut sum) =
            (futures_util::stream::iter(outlooks).buffer_unordered(PARALLEL_PARTITIONS), Self::default());
        while let Some(outlook) = outlooks.try_next().await? {
            sum.offsets += outlook.offsets;
            sum.held_bytes += outlook.held_bytes;
            for (group, stake) in outlook.groups {
                let total = sum.groups.entry(group).or_default();
                total.partitions += stake.partitions;
                total.lost_records += stake.lost_records;
                total.held_records += stake.held_records;
                total.held_bytes += stake.held_bytes;
            }
        }
        Ok(sum)
    }
}
