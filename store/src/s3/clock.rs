//! A bucket's clock, as the `Date` header of its answers shows it. Reading it takes no request.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::clock::{Clock, StoreClock};

/// The [`StoreClock`] of a bucket.
pub(crate) struct BucketClock {
    monotonic: Arc<dyn Clock>,
    /// The bucket's date minus the monotonic time, once an answer has shown it.
    offset_ms: Mutex<Option<i64>>,
}

/// The `Date` of a slower answer is ignored, because it could have been taken at any point of the round trip.
const MAX_ROUND_TRIP_MS: i64 = 3000;

impl BucketClock {
    pub fn new(monotonic: Arc<dyn Clock>) -> Self {
        Self { monotonic, offset_ms: Mutex::new(None) }
    }

    /// Call this when a request is sent, and call the returned closure with the answer's `Date` header.
    pub fn begin_request(&self) -> impl FnOnce(&str) {
        let sent_ms = self.monotonic.now_ms();
        move |date| {
            let answered_ms = self.monotonic.now_ms();
            if let Ok(date) = chrono::DateTime::parse_from_rfc2822(date)
                && answered_ms - sent_ms <= MAX_ROUND_TRIP_MS
            {
                *self.offset_ms.lock() = Some(date.timestamp_millis() - answered_ms);
            }
        }
    }
}

impl StoreClock for BucketClock {
    fn now_ms(&self) -> Option<i64> {
        self.offset_ms.lock().map(|offset_ms| offset_ms + self.monotonic.now_ms())
    }
}
