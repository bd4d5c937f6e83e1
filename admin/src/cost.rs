//! Reports what each topic, each hold and the whole bucket cost to keep.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::groups::Group;
use siltlog_metadata::tables::TABLES_FOLDER;
use siltlog_metadata::{State, StorageClass, TopicId};
use siltlog_reader::{PartitionExtent, ReadError, Reader};
use siltlog_store::Store;

use crate::lag::seconds;
use crate::prices::{GIB, kept_days};
use crate::{ClassComparison, Compression, Preview, Prices};

/// The report of `siltlog cost`. The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct CostReport {
    pub topics: Vec<TopicCost>,
    /// What each group's hold keeps. Records that several groups hold count for each of them.
    pub holds: Vec<HoldCost>,
    /// The cost of the tables that lie in the bucket, with the files that only their earlier snapshots have.
    pub tables: Cost,
    /// The cost of the manifest, of footers, and of dead bytes that have not been collected yet.
    pub overhead: Cost,
    /// The cost of everything in the bucket.
    pub total: Cost,
    pub dollars_per_gib_month: BTreeMap<&'static str, f64>,
}

/// The size of one topic, and what keeping it costs.
#[derive(Debug, Serialize)]
pub struct TopicCost {
    pub name: String,
    pub id: TopicId,
    pub deleted: bool,
    /// The size of every batch that was ever produced to the topic.
    pub produced_bytes: u64,
    /// The size of the batches that the topic still has, as produced, which is after the producers' own compression.
    pub retained_bytes: u64,
    /// The part of `retained_bytes` that retention would have removed if no group held it.
    pub held_bytes: u64,
    #[serde(flatten)]
    pub compression: Compression,
    /// The stored bytes that repacking the rest of the topic would save, if it shrank like the part that is
    /// repacked. It is null if there are bytes to repack, and none has been repacked yet.
    pub repack_saving_bytes: Option<u64>,
    /// The storage class that the topic's settings name, compared with STANDARD. It is null for STANDARD itself.
    pub storage_class: Option<ClassComparison>,
    /// Whether key compaction rewrites the topic's segments. A class's minimum time is billed again for each rewrite.
    #[serde(skip)]
    pub compacts: bool,
    #[serde(flatten)]
    pub cost: Cost,
}

/// What one group's hold keeps from retention, and what that costs.
#[derive(Debug, Serialize)]
pub struct HoldCost {
    pub group: String,
    pub hold_seconds: f64,
    pub held_bytes: u64,
    /// The held bytes' share of what their topics cost.
    pub dollars_per_month: f64,
}

/// The size and the monthly cost of some stored bytes.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Cost {
    pub stored_bytes: u64,
    /// The number of objects. An object that several topics share counts for each of them.
    pub objects: u64,
    pub dollars_per_month: f64,
    /// The part of `dollars_per_month` that is billed because retention deletes objects before their class's minimum
    /// time.
    pub early_deletion_dollars_per_month: f64,
    /// What the storage classes charge for reading all these bytes once.
    pub retrieval_dollars: f64,
}

/// What the index says about the bucket's objects: which topics they belong to, and how much of each is live.
#[derive(Default)]
struct IndexedObjects {
    topics: BTreeMap<TopicId, TopicObjects>,
    /// The class of each object that holds records, and how many of its bytes are live.
    used: BTreeMap<Object, (StorageClass, u64)>,
}

/// What a listing of the bucket adds up to. The fields are those of [`CostReport`].
#[derive(Default)]
struct BucketCost {
    tables: Cost,
    overhead: Cost,
    total: Cost,
}

/// The objects that hold one topic's records, and the cost of its bytes in them.
#[derive(Default)]
struct TopicObjects {
    kept_days: Option<f64>,
    cost: Cost,
    /// The part of the stored bytes that is repacked.
    repacked_stored_bytes: u64,
    objects: BTreeSet<Object>,
}

impl Cost {
    /// Computes only the `total` of a [`CostReport`]. That needs far less memory than the whole report, because only
    /// objects outside STANDARD have to be remembered.
    pub async fn of_bucket(store: &Store, reader: &Reader, state: &State, prices: Prices) -> Result<Self, ReadError> {
        let is_wanted = |class| class != StorageClass::Standard;
        let indexed = IndexedObjects::read(reader, state, prices, store.host().now_ms(), is_wanted).await?;
        Ok(indexed.list_bucket(store, prices).await?.total)
    }

    /// Adds the cost of `size_bytes` in `class`, which retention replaces with new bytes every `kept_days`.
    pub(crate) fn add(&mut self, prices: &Prices, class: StorageClass, size_bytes: u64, kept_days: Option<f64>) {
        let (price, gib) = (prices.of(class), size_bytes as f64 / GIB);
        let early_deletion = price.early_deletion_per_gib_month(kept_days) * gib;
        self.stored_bytes += size_bytes;
        self.dollars_per_month += price.dollars_per_gib_month * gib + early_deletion;
        self.early_deletion_dollars_per_month += early_deletion;
        self.retrieval_dollars += price.retrieval_dollars_per_gib * gib;
    }
}

impl IndexedObjects {
    /// Walks the whole index, leaving out the objects whose class `is_wanted` rejects.
    async fn read(
        reader: &Reader,
        state: &State,
        prices: Prices,
        now_ms: i64,
        is_wanted: fn(StorageClass) -> bool,
    ) -> Result<Self, ReadError> {
        let mut indexed = Self::default();
        for topic in Vec::from_iter(state.all_topics()) {
            indexed.topics.entry(topic.id).or_default().kept_days = kept_days(reader, topic, now_ms).await?;
        }
        let visit = |entry: &PartitionExtent<'_>| {
            let extent = &entry.extent;
            let class = extent.sealed().map(|sealed| sealed.class).unwrap_or_default();
            if !extent.is_page() && extent.block.marker().is_none() && is_wanted(class) {
                let (object, topic) = (Object::of(&extent.block), indexed.topics.entry(entry.topic.id).or_default());
                topic.cost.add(&prices, class, extent.totals.stored_bytes, topic.kept_days);
                if extent.totals.repacked_bytes > 0 {
                    topic.repacked_stored_bytes += extent.totals.stored_bytes;
                }
                topic.cost.objects += u64::from(topic.objects.insert(object));
                indexed.used.entry(object).or_insert((class, 0)).1 += extent.totals.stored_bytes;
            }
        };
        match reader.visit_extents(state, visit).await.pop() {
            Some((_, error)) => Err(error),
            None => Ok(indexed),
        }
    }

    async fn list_bucket(&self, store: &Store, prices: Prices) -> Result<BucketCost, ReadError> {
        let BucketCost { mut tables, mut overhead, mut total } = BucketCost::default();
        let listing = store.for_each_object(|object| {
            let usage = Object::parse(&object.key).and_then(|object| self.used.get(&object)).copied();
            let (class, used_bytes) = usage.unwrap_or_default();
            total.add(&prices, class, object.size_bytes, None);
            total.objects += 1;
            let is_of_table = object.key.split_once('/').is_some_and(|(folder, _)| folder == TABLES_FOLDER);
            let share = if is_of_table { &mut tables } else { &mut overhead };
            share.add(&prices, class, object.size_bytes.saturating_sub(used_bytes), None);
            share.objects += u64::from(usage.is_none());
        });
        listing.await.map_err(|error| ReadError::Unavailable(error.to_string()))?;
        for topic in self.topics.values() {
            total.dollars_per_month += topic.cost.early_deletion_dollars_per_month;
            total.early_deletion_dollars_per_month += topic.cost.early_deletion_dollars_per_month;
        }
        Ok(BucketCost { tables, overhead, total })
    }
}

impl CostReport {
    pub async fn new(store: &Store, reader: &Reader, state: &State, prices: Prices) -> Result<Self, ReadError> {
        let indexed = IndexedObjects::read(reader, state, prices, store.host().now_ms(), |_| true).await?;
        let BucketCost { tables, overhead, total } = indexed.list_bucket(store, prices).await?;
        let hold = |group: &Group| {
            let (name, hold_seconds) = (group.name.to_string(), seconds(group.hold_ms?));
            Some((name.clone(), HoldCost { group: name, hold_seconds, held_bytes: 0, dollars_per_month: 0.0 }))
        };
        let (mut holds, mut costs) = (BTreeMap::from_iter(state.groups().filter_map(hold)), Vec::new());
        for topic in state.topics().chain(state.deleted_topics()) {
            let retention = match state.holds(topic.id).on(0).next() {
                Some(_) => Preview::of_retention(reader, state, topic, store.host().now_ms()).await?,
                None => Preview::default(),
            };
            let TopicObjects { cost, kept_days, repacked_stored_bytes, .. } = indexed.topics[&topic.id];
            let (retained_bytes, compression) = (topic.retained_bytes(), Compression::of(state, topic));
            for (group, impact) in &retention.groups {
                if let Some(hold) = holds.get_mut(group) {
                    hold.held_bytes += impact.held_bytes;
                    hold.dollars_per_month +=
                        cost.dollars_per_month * impact.held_bytes as f64 / retained_bytes.max(1) as f64;
                }
            }
            costs.push(TopicCost {
                name: topic.name.to_string(),
                id: topic.id,
                deleted: topic.deleted_at_ms.is_some(),
                produced_bytes: topic.produced_bytes(),
                retained_bytes,
                held_bytes: retention.held_bytes,
                compression,
                repack_saving_bytes: compression.expected_saving_bytes(cost.stored_bytes, repacked_stored_bytes),
                storage_class: prices.compare(topic.config.storage_class, kept_days),
                compacts: topic.config.compacts,
                cost,
            });
        }
        let dollars_per_gib_month = prices.by_name().map(|(name, price)| (name, price.dollars_per_gib_month)).collect();
        Ok(Self { topics: costs, holds: holds.into_values().collect(), tables, overhead, total, dollars_per_gib_month })
    }
}
