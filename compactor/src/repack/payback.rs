//! Decides whether repacking a stored segment saves more than it costs. It does no I/O.

use siltlog_metadata::{Extent, Sealed, StorageClass, TopicConfig};

use crate::DAY_MS;

/// Records that no retention by time will remove are assumed to stay this long.
const HORIZON_DAYS: i64 = 365;

/// Whether the records of `extent` will stay long enough for repacking in `class` to pay.
pub(super) fn pays_back(extent: &Extent, class: StorageClass, config: &TopicConfig, now_ms: i64) -> bool {
    let life_ms = match config.retention_ms {
        Some(retention_ms) => extent.latest_ms().saturating_add(retention_ms).saturating_sub(now_ms),
        None => i64::MAX,
    };
    life_ms.min(HORIZON_DAYS * DAY_MS) >= payback_days(class) * DAY_MS
}

/// Nobody knows when `retention.bytes` will remove a segment, so it is assumed to stay as long again as it has so far.
pub(super) fn outlasts_size_limit(sealed: &Sealed, config: &TopicConfig, now_ms: i64) -> bool {
    config.retention_bytes.is_none() || now_ms.saturating_sub(sealed.born_ms) >= payback_days(sealed.class) * DAY_MS
}

/// Whether the segment has been stored for as long as its class bills it anyway.
pub(super) fn has_served_minimum(sealed: &Sealed, now_ms: i64) -> bool {
    let minimum_days = match sealed.class {
        StorageClass::Standard | StorageClass::ReducedRedundancy | StorageClass::IntelligentTiering => return true,
        StorageClass::StandardIa | StorageClass::OnezoneIa => 30,
        StorageClass::GlacierIr => 90,
    };
    now_ms.saturating_sub(sealed.made_ms) >= minimum_days * DAY_MS
}

/// How long half of a segment's storage bill takes to cover the rewrite, at S3's list prices.
fn payback_days(class: StorageClass) -> i64 {
    match class {
        // These bill only the requests.
        StorageClass::Standard | StorageClass::ReducedRedundancy => 1,
        // These bill $0.01 for each GB that is read, and $0.0125 or $0.01 a month for each that is stored.
        StorageClass::StandardIa | StorageClass::OnezoneIa => 60,
        // The copy spends three months in dearer tiers before it is back at $0.004 a month.
        StorageClass::IntelligentTiering => 270,
        // This bills $0.03 for each GB that is read, and $0.004 a month for each that is stored.
        StorageClass::GlacierIr => 450,
    }
}
