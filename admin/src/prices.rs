//! What a storage class charges: for keeping bytes, for deleting them early, and for reading them.

use serde::Serialize;
use siltlog_metadata::{Offset, StorageClass, Topic, TopicConfig};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

/// The prices of every storage class, indexed by the class's number.
#[derive(Debug, Clone, Copy)]
pub struct Prices([ClassPrice; StorageClass::NAMES.len()]);

/// What one storage class charges.
#[derive(Debug, Clone, Copy)]
pub struct ClassPrice {
    pub dollars_per_gib_month: f64,
    /// An object that is deleted sooner is billed as if it had stayed this long.
    pub minimum_days: f64,
    pub retrieval_dollars_per_gib: f64,
}

/// A storage class compared with STANDARD, for records that are kept for a given time. The field names are part of the
/// product's interface.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct ClassComparison {
    pub name: &'static str,
    /// The class bills every object for at least this long.
    pub minimum_days: f64,
    /// How long retention keeps a record. It is null if retention sets no limit.
    pub kept_days: Option<f64>,
    /// The monthly cost of each stored GiB, including the charge for deleting it before the minimum time.
    pub dollars_per_gib_month: f64,
    pub standard_dollars_per_gib_month: f64,
    pub retrieval_dollars_per_gib: f64,
    /// Whether the class costs more than STANDARD even if nothing is ever read.
    pub costs_more_than_standard: bool,
    /// The class costs more than STANDARD if everything is read more often than this in a month. It is null if reading
    /// is free.
    pub break_even_replays: Option<f64>,
}

pub(crate) const GIB: f64 = (1 << 30) as f64;
const DAY_MS: f64 = 86_400_000.0;
/// However short retention is, a dead object stays for one to two times the default `--gc-grace`.
const LEAST_KEPT_DAYS: f64 = 15.0 / (24.0 * 60.0);

impl Default for Prices {
    /// S3's prices in us-east-1. Intelligent-Tiering is at the price of its first tier.
    fn default() -> Self {
        let classes = [
            (0.023, 0.0, 0.0),
            (0.0125, 30.0, 0.01),
            (0.01, 30.0, 0.01),
            (0.023, 0.0, 0.0),
            (0.004, 90.0, 0.03),
            (0.024, 0.0, 0.0),
        ];
        Self(classes.map(|(dollars_per_gib_month, minimum_days, retrieval_dollars_per_gib)| ClassPrice {
            dollars_per_gib_month,
            minimum_days,
            retrieval_dollars_per_gib,
        }))
    }
}

impl Prices {
    pub fn of(&self, class: StorageClass) -> ClassPrice {
        self.0[class as usize]
    }

    pub fn of_mut(&mut self, class: StorageClass) -> &mut ClassPrice {
        &mut self.0[class as usize]
    }

    pub(crate) fn by_name(&self) -> impl Iterator<Item = (&'static str, ClassPrice)> {
        StorageClass::NAMES.into_iter().zip(self.0)
    }

    /// Compares the storage class of a topic with these settings, assuming that no limit on size removes its records
    /// sooner.
    pub fn compare_by_age(&self, config: &TopicConfig) -> Option<ClassComparison> {
        self.compare(config.storage_class, config.retention_ms.map(|retention_ms| retention_ms as f64 / DAY_MS))
    }

    /// Compares `class` with STANDARD for records that are kept for `kept_days`. Returns `None` for STANDARD itself.
    pub fn compare(&self, class: StorageClass, kept_days: Option<f64>) -> Option<ClassComparison> {
        let (price, standard) = (self.of(class), self.of(StorageClass::Standard).dollars_per_gib_month);
        let dollars_per_gib_month = price.dollars_per_gib_month + price.early_deletion_per_gib_month(kept_days);
        let (saving, retrieval) = (standard - dollars_per_gib_month, price.retrieval_dollars_per_gib);
        (class != StorageClass::Standard).then(|| ClassComparison {
            name: class.name(),
            minimum_days: price.minimum_days,
            kept_days,
            dollars_per_gib_month,
            standard_dollars_per_gib_month: standard,
            retrieval_dollars_per_gib: retrieval,
            costs_more_than_standard: saving < 0.0,
            break_even_replays: (retrieval > 0.0).then(|| saving.max(0.0) / retrieval),
        })
    }
}

impl ClassPrice {
    /// What a stored GiB costs on top of its price, if its records are replaced by new ones every `kept_days`.
    pub(crate) fn early_deletion_per_gib_month(&self, kept_days: Option<f64>) -> f64 {
        let times_billed = kept_days.map_or(1.0, |days| self.minimum_days / days.max(LEAST_KEPT_DAYS));
        self.dollars_per_gib_month * (times_billed - 1.0).max(0.0)
    }
}

/// How long retention keeps the topic's records; `None` if it sets no limit. Under a limit on size that is an estimate,
/// from how fast the partitions have filled.
pub(crate) async fn kept_days(reader: &Reader, topic: &Topic, now_ms: i64) -> Result<Option<f64>, ReadError> {
    let by_age = topic.config.retention_ms.map(|retention_ms| retention_ms as f64 / DAY_MS);
    // The answer changes the cost only outside STANDARD, so only there is it worth reading index pages for.
    let limit_bytes = topic.config.retention_bytes.filter(|_| topic.config.storage_class != StorageClass::Standard);
    let Some(limit_bytes) = limit_bytes else { return Ok(by_age) };
    let (mut bytes_per_day, mut room_bytes) = (0.0, 0.0);
    for partition in Vec::from_iter(topic.partitions().map(|(_, partition)| partition)) {
        let Some(first) = reader.walk(partition, Offset::ZERO).next_leaf().await? else { continue };
        // A partition that was filled a minute ago need not go on at that rate, unless it has been trimmed already.
        let least_days = if partition.start_offset() == Offset::ZERO { 1.0 } else { LEAST_KEPT_DAYS };
        let days = (now_ms.saturating_sub(first.written_ms) as f64 / DAY_MS).max(least_days);
        bytes_per_day += partition.totals().batch_bytes as f64 / days;
        room_bytes += limit_bytes as f64;
    }
    let by_size = (bytes_per_day > 0.0).then(|| room_bytes / bytes_per_day);
    Ok(by_age.into_iter().chain(by_size).reduce(f64::min))
}
