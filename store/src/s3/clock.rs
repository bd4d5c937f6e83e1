//! A bucket's clock, as the `Date` header of its answers shows it. Reading it takes no request.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::clock::{Clock, StoreClock};

pub(crate) struct BucketClock {
    monotonic: Arc<dyn Clock>,
    /// The bucket's date less the monotonic time.
    offset_ms: Mutex<Option<i64>>,
}

/// A slower answer does not show when it was dated.
const MAX_ROUND_TRIP_MS: i64 = 3000;

impl BucketClock {
    pub fn new(monotonic: Arc<dyn Clock>) -> Self {
        Self { monotonic, offset_ms: Mutex::new(None) }
    }

    /// Call this as a request leaves, and what it returns with the answer's `Date`.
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
