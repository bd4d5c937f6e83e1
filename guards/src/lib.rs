//! The checks without which there is a known way to lose, repeat or corrupt records.
//!
//! A test build can switch one off, to show that the simulation notices. In any other build they are constants.

mod clock;

pub use clock::{CLOCK_TOLERANCE_MS, LONGEST_SHUTDOWN_MS};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    /// After any answer but success, a committer reads the slot to learn whose it is.
    ReadsSlot,
    /// A winner acknowledges only once it has seen that the volume is not retired.
    WinnerChecksMarker,
    /// A follower makes the same check before it trusts a commit or an empty slot.
    FollowerChecksMarker,
    /// A commit is applied only if its parent is the last one applied.
    ChecksParent,
    /// A session's submissions are taken in order and once.
    TakesInTurn,
    /// A submitter hears of a refusal only from the chain.
    RefusalIsFact,
    /// Sessions below the floor are refused.
    RefusesBelowFloor,
    /// A new session submits nothing until the old one is settled.
    NewSessionWaits,
    /// What may have landed in retired commits is sent again only if a repeat can be told.
    DoubtsMissedCommits,
    /// A block is checked against its extent's checksum before it is served or cached.
    ChecksBlocks,
    /// A swap is refused if its inputs have changed.
    ChecksSwapInputs,
    /// A deleted topic's extents count as references until it is purged.
    KeepsDeletedTopics,
    /// Only objects below the floor are collected.
    CollectsBelowFloor,
    /// A volume is retired only once a later checkpoint reads back whole.
    CheckpointBeforeMarker,
    /// Markers are written in the order of their volumes.
    MarkersInOrder,
    /// A volume's marker is written before any of its commits is deleted.
    MarkerBeforeDelete,
    /// Offsets are taken only from a member of the group's present generation.
    FencesMembers,
    /// And only through the group's coordinator, if no other has committed any since they were sent.
    FencesCoordinators,
    /// Retention stops at a hold, whatever the compactor knew of it.
    HonoursHolds,
    /// A transaction takes records and requests only from its producer's present epoch.
    FencesProducers,
    /// A request about a transaction is refused if another has landed since its client was last known to be waiting.
    RefusesLateRequests,
    /// Key compaction stops at the first record whose transaction is still open.
    CompactsOnlyStable,
    /// The date is held against the store's clock and the monotonic one before it stamps or removes anything.
    ChecksClock,
    /// The format level is not raised while a listed writer is behind.
    WaitsForWriters,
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

    /// On this thread, until the next call.
    #[cfg(feature = "switchable")]
    pub fn switch_off(guard: Option<Self>) {
        OFF.set(guard);
    }
}
