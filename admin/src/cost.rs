//! What each topic costs to keep.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use siltlog_manifest::TopicId;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::state::groups::Group;
use siltlog_manifest::state::{State, StorageClass};
use siltlog_reader::{Held, ReadError, Reader};
use siltlog_store::Store;

use crate::Preview;
use crate::lag::seconds;

/// Dollars for a GiB for a month, by the number of the storage class.
#[derive(Debug, Clone, Copy)]
pub struct Prices([f64; StorageClass::NAMES.len()]);

/// The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct CostReport {
    pub topics: Vec<TopicCost>,
    /// Where several groups hold the same records, they count for each.
    pub holds: Vec<HoldCost>,
    /// The manifest, footers, and dead bytes that have not been collected yet.
    pub overhead: Cost,
    /// Everything in the bucket.
    pub total: Cost,
    pub dollars_per_gib_month: BTreeMap<&'static str, f64>,
}

#[derive(Debug, Serialize)]
pub struct TopicCost {
    pub name: String,
    pub id: TopicId,
    pub deleted: bool,
    /// Every batch that it has ever taken.
    pub produced_bytes: u64,
    /// The batches that it still has, at the size that consumers get.
    pub retained_bytes: u64,
    /// Those of them that retention would have dropped, but for holds.
    pub held_bytes: u64,
    #[serde(flatten)]
    pub cost: Cost,
}

#[derive(Debug, Serialize)]
pub struct HoldCost {
    pub group: String,
    pub hold_seconds: f64,
    pub held_bytes: u64,
    /// Their share of what their topics cost.
    pub dollars_per_month: f64,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Cost {
    pub stored_bytes: u64,
    /// An object that topics share counts for each of them.
    pub objects: u64,
    pub dollars_per_month: f64,
}

impl Default for Prices {
    /// S3's in us-east-1. Intelligent-Tiering is at the price of its first tier.
    fn default() -> Self {
        Self([0.023, 0.0125, 0.01, 0.023, 0.004, 0.024])
    }
}

impl Prices {
    pub fn of(&self, class: StorageClass) -> f64 {
        self.0[class as usize]
    }

    pub fn set(&mut self, class: StorageClass, dollars: f64) {
        self.0[class as usize] = dollars;
    }

    fn add(&self, cost: &mut Cost, class: StorageClass, size_bytes: u64) {
        cost.stored_bytes += size_bytes;
        cost.dollars_per_month += self.0[class as usize] * size_bytes as f64 / f64::from(1 << 30);
    }
}

impl CostReport {
    pub async fn new(store: &Store, reader: &Reader, state: &State, prices: Prices) -> Result<Self, ReadError> {
        let mut topics = BTreeMap::<TopicId, (Cost, BTreeSet<Object>)>::new();
        let mut used = BTreeMap::<Object, (StorageClass, u64)>::new();
        let visit = |held: &Held<'_>| {
            let extent = &held.extent;
            if !extent.is_page() && extent.block.marker().is_none() {
                let (object, class) = (Object::of(&extent.block), extent.sealed().map(|sealed| sealed.class));
                let (cost, objects) = topics.entry(held.topic.id).or_default();
                prices.add(cost, class.unwrap_or_default(), extent.totals.stored_bytes);
                cost.objects += u64::from(objects.insert(object));
                used.entry(object).or_insert((class.unwrap_or_default(), 0)).1 += extent.totals.stored_bytes;
            }
        };
        if let Some((_, error)) = reader.survey(state, visit).await.pop() {
            return Err(error);
        }
        let (mut overhead, mut total) = (Cost::default(), Cost::default());
        for object in store.inventory("").await.map_err(|error| ReadError::Unavailable(error.to_string()))? {
            let usage = Object::parse(&object.key).and_then(|object| used.get(&object)).copied();
            let (class, used_bytes) = usage.unwrap_or_default();
            prices.add(&mut total, class, object.size_bytes);
            prices.add(&mut overhead, class, object.size_bytes.saturating_sub(used_bytes));
            total.objects += 1;
            overhead.objects += u64::from(usage.is_none());
        }
        let hold = |group: &Group| {
            let (name, hold_seconds) = (group.name.to_string(), seconds(group.hold_ms?));
            Some((name.clone(), HoldCost { group: name, hold_seconds, held_bytes: 0, dollars_per_month: 0.0 }))
        };
        let (mut holds, mut costs) = (BTreeMap::from_iter(state.groups().filter_map(hold)), Vec::new());
        for topic in state.topics().chain(state.deleted_topics()) {
            let outlook = match state.holds(topic.id).on(0).next() {
                Some(_) => Preview::of_retention(reader, state, topic, store.host().now_ms()).await?,
                None => Preview::default(),
            };
            let cost = topics.get(&topic.id).map(|(cost, _)| *cost).unwrap_or_default();
            let retained_bytes = topic.retained_bytes();
            for (group, stake) in &outlook.groups {
                if let Some(hold) = holds.get_mut(group) {
                    hold.held_bytes += stake.held_bytes;
                    hold.dollars_per_month +=
                        cost.dollars_per_month * stake.held_bytes as f64 / retained_bytes.max(1) as f64;
                }
            }
            costs.push(TopicCost {
                name: topic.name.to_string(),
                id: topic.id,
                deleted: topic.deleted_at_ms.is_some(),
                produced_bytes: topic.produced_bytes(),
                retained_bytes,
                held_bytes: outlook.held_bytes,
                cost,
            });
        }
        let dollars_per_gib_month = StorageClass::NAMES.into_iter().zip(prices.0).collect();
        Ok(Self { topics: costs, holds: holds.into_values().collect(), overhead, total, dollars_per_gib_month })
    }
}
