//! Keeps a connection's later batches from landing after an earlier one has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Submissions that must not overtake one another, such as those of one connection. Once one has failed, all that
/// follow in its group fail too, even those that were not yet submitted. Clones are the same group.
#[derive(Debug, Default, Clone)]
pub struct OrderingGroup(Arc<AtomicBool>);

impl OrderingGroup {
    pub fn has_failed(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Makes every later submission in this group fail.
    pub fn mark_failed(&self) {
        self.0.store(true, Relaxed);
    }
}

impl PartialEq for OrderingGroup {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
