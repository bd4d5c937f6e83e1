//! A summary of a topic's size, skew and cost. Unlike a cost report it does not list the bucket, and it reads index
//! pages only for topics that name a storage class. The field names are part of the product's interface.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use siltlog_manifest::Manifest;
use siltlog_metadata::access::{AclOperation, Authorizer, Resource};
use siltlog_metadata::{Offset, State, StorageClass, Topic, TopicId, TopicRef};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

use crate::prices::kept_days;
use crate::{ClassComparison, Compression, Cost, Prices, retry_if_collected};

/// A topic's size, skew and monthly cost.
#[derive(Debug, Serialize, ToSchema)]
pub struct TopicUsage {
    pub name: String,
    #[schema(value_type = String)]
    pub id: TopicId,
    pub partitions: u32,
    pub records: u64,
    /// The size of the topic's batches as produced, which is after the producers' own compression.
    pub retained_bytes: u64,
    pub stored_bytes: u64,
    #[serde(flatten)]
    pub compression: Compression,
    /// The largest partition's retained bytes divided by the mean. It is null if the topic has no bytes.
    pub skew: Option<f64>,
    /// The stored bytes by tier: the fresh ones first, and then the sealed ones by storage class.
    pub tiers: Vec<Tier>,
    /// The cost at S3's prices in us-east-1, including what a class bills for objects that are deleted before its
    /// minimum time.
    pub dollars_per_month: f64,
    /// This field, `retention_bytes` and `compacts` are absent for a user who may not describe the topic's settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<i64>)]
    pub retention_ms: Option<Option<i64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    pub retention_bytes: Option<Option<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compacts: Option<bool>,
    /// The storage class that the topic's settings name. It is absent for STANDARD, and for a user who may not describe
    /// the settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class: Option<ClassComparison>,
    /// When the topic was deleted, if it is a deleted topic that can still be restored.
    pub deleted_at: Option<i64>,
}

/// The part of a topic's stored bytes that is fresh, or sealed in one storage class.
#[derive(Debug, Serialize, ToSchema)]
pub struct Tier {
    pub sealed: bool,
    pub storage_class: &'static str,
    pub stored_bytes: u64,
    pub dollars_per_month: f64,
}

impl TopicUsage {
    /// Reports on the live topics by name, and then on the deleted ones.
    pub async fn all(manifest: &Manifest, reader: &Reader) -> Result<Vec<Self>, ReadError> {
        let report = |state: Arc<State>| async move {
            let mut usages = Vec::new();
            for topic in Vec::from_iter(state.topics().chain(state.deleted_topics())) {
                usages.push(Self::new(reader, &state, topic, Prices::default(), manifest.host().now_ms()).await?);
                // Most topics need no read, so with many of them this loop would otherwise keep other tasks waiting.
                tokio::task::coop::consume_budget().await;
            }
            Ok(usages)
        };
        retry_if_collected(manifest, report).await
    }

    /// Reports on one live topic.
    pub async fn of_topic(manifest: &Manifest, reader: &Reader, id: TopicId) -> Result<Self, ReadError> {
        let now_ms = manifest.host().now_ms();
        let report = |state: Arc<State>| async move {
            let topic = state.topic(id).ok_or(ReadError::NoSuchTopic(TopicRef::Id(id)))?;
            Self::new(reader, &state, topic, Prices::default(), now_ms).await
        };
        retry_if_collected(manifest, report).await
    }

    async fn new(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        prices: Prices,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let reads_pages = topic.config.overrides().contains_key("siltlog.storage.class");
        let mut sizes = BTreeMap::<(bool, StorageClass), u64>::new();
        let (mut records, mut retained_bytes, mut largest_bytes) = (0, 0, 0);
        for partition in Vec::from_iter(topic.partitions().map(|(_, partition)| partition)) {
            records += partition.record_count();
            retained_bytes += partition.totals().batch_bytes;
            largest_bytes = largest_bytes.max(partition.totals().batch_bytes);
            let mut walk = reader.walk(partition, Offset::ZERO);
            while let Some(extent) = walk.next() {
                if extent.is_page() && reads_pages {
                    walk.enter(&extent).await?;
                    continue;
                }
                let class = extent.sealed().map(|sealed| sealed.class).unwrap_or_default();
                *sizes.entry((!extent.is_fresh(), class)).or_default() += extent.totals.stored_bytes;
            }
        }
        let kept_days = kept_days(reader, topic, now_ms).await?;
        let tier = |((sealed, class), stored_bytes): ((bool, StorageClass), u64)| {
            let mut cost = Cost::default();
            cost.add(&prices, class, stored_bytes, kept_days);
            Tier { sealed, storage_class: class.name(), stored_bytes, dollars_per_month: cost.dollars_per_month }
        };
        let tiers = Vec::from_iter(sizes.into_iter().filter(|(_, size_bytes)| *size_bytes > 0).map(tier));
        let mean_bytes = retained_bytes as f64 / f64::from(topic.partition_count());
        Ok(Self {
            name: topic.name.to_string(),
            id: topic.id,
            partitions: topic.partition_count(),
            records,
            retained_bytes,
            stored_bytes: topic.stored_bytes(),
            compression: Compression::of(state, topic),
            skew: (retained_bytes > 0).then(|| largest_bytes as f64 / mean_bytes),
            dollars_per_month: tiers.iter().fold(0.0, |sum, tier| sum + tier.dollars_per_month),
            tiers,
            retention_ms: Some(topic.config.retention_ms),
            retention_bytes: Some(topic.config.retention_bytes),
            compacts: Some(topic.config.compacts),
            storage_class: prices.compare(topic.config.storage_class, kept_days),
            deleted_at: topic.deleted_at_ms,
        })
    }

    /// The part of the report that `authorizer` allows seeing, or `None` if it does not allow describing the topic.
    pub fn visible_to(self, authorizer: &Authorizer) -> Option<Self> {
        let may = |operation| authorizer.may(operation, Resource::Topic(&self.name));
        match (may(AclOperation::Describe), may(AclOperation::DescribeConfigs)) {
            (false, _) => None,
            (true, true) => Some(self),
            (true, false) => {
                Some(Self { retention_ms: None, retention_bytes: None, compacts: None, storage_class: None, ..self })
            }
        }
    }
}

/// The size of the records that the compactor has yet to seal, in all topics.
pub fn fresh_bytes(state: &State) -> u64 {
    let partitions = state.all_topics().flat_map(|topic| topic.partitions());
    // Several compactors seal out of order, so fresh extents are not always a partition's last.
    let extents =
        partitions.filter(|(_, partition)| partition.has_fresh()).flat_map(|(_, partition)| partition.extents());
    let fresh = extents.filter(|extent| extent.is_fresh());
    fresh.map(|extent| extent.totals.stored_bytes).sum()
}
