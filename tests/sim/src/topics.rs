//! The topics and partitions of a run. `clients::operator::create_topics` gives them their settings.

use siltlog_metadata::TopicId;

/// A partition of a simulated topic. Topic number `n` has the id `n` and the name `tn`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition {
    pub topic_number: u8,
    pub index: u32,
}

/// The partitions of a topic from which no record may ever be removed.
pub const PLAIN: [Partition; 2] = [Partition::new(1, 0), Partition::new(1, 1)];
/// A partition that is compacted by key.
pub const COMPACTED: Partition = Partition::new(2, 0);
/// A partition that the operator trims, and whose topic it deletes and restores.
pub const DELETABLE: Partition = Partition::new(3, 0);
/// A partition with a small `retention.bytes`, so that retention keeps removing its records.
pub const SIZE_LIMITED: Partition = Partition::new(4, 0);
/// The partitions whose records the `History` checks.
pub const NON_TRANSACTIONAL: [Partition; 5] = [PLAIN[0], PLAIN[1], COMPACTED, DELETABLE, SIZE_LIMITED];

/// A partition that is written in transactions and compacted by key.
pub const TRANSACTIONAL_COMPACTED: Partition = Partition::new(6, 0);
/// The partitions whose records the `TransactionChecker` checks.
pub const TRANSACTIONAL: [Partition; 3] = [Partition::new(5, 0), Partition::new(5, 1), TRANSACTIONAL_COMPACTED];

/// Only a run with erasures has this topic. The operator erases its keys, and trims it.
pub const ERASABLE: Partition = Partition::new(9, 0);

/// Only a run with tables has this topic. It has a small `retention.bytes`, and the operator trims and grows it.
pub const EVENTS: Partition = Partition::new(7, 0);
/// Only a run with tables has this topic. It is compacted by key, and its tombstones soon expire.
pub const ACCOUNTS: Partition = Partition::new(8, 0);

impl Partition {
    pub const fn new(topic_number: u8, index: u32) -> Self {
        Self { topic_number, index }
    }

    pub fn topic(self) -> TopicId {
        u128::from(self.topic_number).into()
    }
}
