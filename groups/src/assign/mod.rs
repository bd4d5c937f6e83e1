//! The server's assignors. They are pure, and give the same answer on every node.

mod pattern;
mod subscriptions;
#[cfg(test)]
mod tests;
mod uniform;

use std::collections::BTreeMap;

use siltlog_metadata::TopicId;
use siltlog_metadata::groups::TopicIdPartition;

pub use self::pattern::compile;
pub(crate) use self::subscriptions::Subscriptions;

/// The first is the default.
pub(crate) const ASSIGNORS: [&str; 2] = ["uniform", "range"];

/// Members are known by their places in `previous`.
pub(crate) struct Problem<'a> {
    pub topics: BTreeMap<TopicId, Wanted>,
    /// What each member was last assigned.
    pub previous: Vec<&'a [TopicIdPartition]>,
}

pub(crate) struct Wanted {
    pub partition_count: u32,
    /// In order, and not empty.
    pub subscribers: Vec<usize>,
}

impl Problem<'_> {
    /// Each member's partitions, sorted.
    pub fn solve(&self, assignor: &str) -> Vec<Vec<TopicIdPartition>> {
        if assignor == "range" { self.range() } else { uniform::solve(self) }
    }

    /// Cuts each topic into runs, so that a member has the same partitions of topics that are alike.
    fn range(&self) -> Vec<Vec<TopicIdPartition>> {
        let mut shares = vec![Vec::new(); self.previous.len()];
        for (&topic, Wanted { partition_count, subscribers }) in &self.topics {
            let (mut parts, count) =
                ((0..*partition_count).map(|partition| TopicIdPartition { topic, partition }), subscribers.len());
            let (share, spare) = (*partition_count as usize / count, *partition_count as usize % count);
            for (turn, member) in subscribers.iter().enumerate() {
                shares[*member].extend(parts.by_ref().take(share + usize::from(turn < spare)));
            }
        }
        shares
    }
}
