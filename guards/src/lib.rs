//! Names the checks without which there is a known way to lose, repeat or corrupt records.
//!
//! A test build can switch one guard off, to show that the simulation notices.
//!
//! Invariant: in any other build [`Guard::is_on`] is the constant `true`.

mod clock;

pub use clock::{CLOCK_TOLERANCE_MS, LONGEST_SHUTDOWN_MS};

/// One safety check. The code that makes the check asks [`Guard::is_on`] first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    /// After any answer but success, a committer reads the slot to learn whose commit is in it.
    ReadsSlot,
    /// The winner of a slot acknowledges its commit only once it has seen that the volume is not retired.
    WinnerChecksRetired,
    /// A follower checks that the volume is not retired before it trusts a commit or an empty slot.
    FollowerChecksRetired,
    /// A commit is applied only if its parent is the last one applied.
    ChecksParent,
    /// A session's submissions are decided in the order of their numbers, and each only once.
    DecidesInOrder,
    /// A submitter learns of a refusal only from a commit in the chain.
    RefusalIsFact,
    /// Sessions whose epoch is below the floor are refused.
    RefusesBelowFloor,
    /// A new session submits nothing until the outcome of every submission of the old one is known.
    NewSessionWaits,
    /// A submission that may have landed in a retired commit is sent again only if a duplicate would be detected.
    ResendsOnlyIdempotent,
    /// A block is checked against its extent's checksum before it is served or cached.
    ChecksBlocks,
    /// A swap is refused if its inputs have changed.
    ChecksSwapInputs,
    /// A mirror's append is refused if its segments were uploaded below the floor.
    MirrorsAboveFloor,
    /// A mirror tells the source the leader epoch of the last batch that it copied, so that a truncation shows.
    MirrorChecksEpoch,
    /// A deleted topic's extents count as references until it is purged.
    KeepsDeletedTopics,
    /// Only objects whose epoch is below the floor are collected.
    CollectsBelowFloor,
    /// A volume is retired only once a later checkpoint reads back whole.
    CheckpointsBeforeRetiring,
    /// Volumes get their `retired` markers in order.
    RetiresInOrder,
    /// A volume's `retired` marker is written before any of its commits is deleted.
    RetiresBeforeDeleting,
    /// The collector deletes nothing that a state which a running backup has pinned refers to.
    HonoursPins,
    /// A backup's blocks are checked against the index's checksums as they are copied.
    ChecksCopies,
    /// An offset commit is accepted only from a member of the group's current generation.
    FencesMembers,
    /// An offset commit is accepted only through the group's coordinator, and only if no other coordinator has
    /// committed offsets since it was sent.
    FencesCoordinators,
    /// Retention stops at a hold, even one that the compactor did not know of when it planned.
    HonoursHolds,
    /// Retention stops at the first record that a table has not read.
    RetentionWaitsForTables,
    /// Key compaction stops at the first record that a table has not read.
    CompactionWaitsForTables,
    /// A transaction accepts records and requests only from its producer's current epoch.
    FencesProducers,
    /// A request about a transaction is refused if another has landed since its client was last known to be waiting.
    RefusesLateRequests,
    /// Key compaction stops at the first record whose transaction is still open.
    CompactsOnlyStable,
    /// The date is checked against the store's clock and the monotonic clock before it stamps or removes anything.
    ChecksClock,
    /// The format level is not raised while a listed writer does not support the new level.
    WaitsForWriters,
    /// A schema is refused if the versions that it was compared with are no longer those of its subject.
    RechecksSchemas,
    /// An erasure is not rewritten while a live segment has its records among its dead bytes.
    ErasesDeadBytes,
    /// After any answer but success, a table's committer reads the version to learn whose it is.
    TableReadsVersion,
    /// A table's version counts only if its volume was not retired after it was written or read.
    TableChecksRetired,
    /// A table's file is swept only if it was written at or below the floor, and the floor does not refer to it.
    TableSweepsBelowFloor,
    /// The version that applies an erasure to a table keeps no earlier snapshot.
    TableErasesSnapshots,
}

#[cfg(feature = "switchable")]
thread_local! {
    static OFF: std::cell::Cell<Option<Guard>> = const { std::cell::Cell::new(None) };
}

impl Guard {
    #[cfg(not(feature = "switchable"))]
    #[inline(always)]
    pub fn is_on(self) -> bool {
        true
    }

    #[cfg(feature = "switchable")]
    pub fn is_on(self) -> bool {
        OFF.get() != Some(self)
    }

    /// Switches `guard` off on this thread until the next call. `None` switches every guard on.
    #[cfg(feature = "switchable")]
    pub fn switch_off(guard: Option<Self>) {
        OFF.set(guard);
    }
}
