//! The server-side assignors of KIP-848, `uniform` and `range`. They are pure, and give the same result on every node.

mod pattern;
mod subscriptions;
#[cfg(test)]
mod tests;
mod uniform;

use std::collections::BTreeMap;

use siltlog_metadata::{TopicId, TopicIdPartition};

pub use self::pattern::compile;
pub(crate) use self::subscriptions::Subscriptions;

/// The names of the assignors. The first is the default.
pub(crate) const ASSIGNORS: [&str; 2] = ["uniform", "range"];

/// What an assignor needs to know about a group. A member is identified by its index in `previous`.
pub(crate) struct GroupSpec<'a> {
    pub topics: BTreeMap<TopicId, SubscribedTopic>,
    /// Each member's previous target assignment.
    pub previous: Vec<&'a [TopicIdPartition]>,
}

/// A topic that at least one member subscribes to.
pub(crate) struct SubscribedTopic {
    pub partition_count: u32,
    /// The indexes of the members that subscribe to it, in ascending order.
    pub subscribers: Vec<usize>,
}

impl GroupSpec<'_> {
    /// Returns each member's partitions, sorted.
    pub fn assign(&self, assignor: &str) -> Vec<Vec<TopicIdPartition>> {
        if assignor == "range" { self.range() } else { uniform::assign(self) }
    }

    /// Splits each topic into contiguous ranges, so that a member gets the same partition numbers of topics that have
    /// the same partition count and subscribers.
    fn range(&self) -> Vec<Vec<TopicIdPartition>> {
        let mut assignments = vec![Vec::new(); self.previous.len()];
        for (&topic, SubscribedTopic { partition_count, subscribers }) in &self.topics {
            let (mut partitions, count) =
                ((0..*partition_count).map(|partition| TopicIdPartition { topic, partition }), subscribers.len());
            let (quota, extra) = (*partition_count as usize / count, *partition_count as usize % count);
            for (rank, member) in subscribers.iter().enumerate() {
                assignments[*member].extend(partitions.by_ref().take(quota + usize::from(rank < extra)));
            }
        }
        assignments
    }
}
