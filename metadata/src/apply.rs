//! Moves the state on by a commit, passing each fact to its feature.

use siltlog_guards::Guard;

pub use crate::proto::commit::stored_fact::Fact;
pub use crate::proto::commit::{Commit, StoredFact};
use crate::{Epoch, FormatLevel, SchemaId, Slot, State};
use crate::{claims, erasures, groups, log, producers, tables, topics, transactions};

/// A commit or a checkpoint says something that cannot be true. The state that it was applied to must be thrown away.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Contradiction(pub &'static str);

impl Contradiction {
    /// The object's checksums hold, so a newer Siltlog wrote this. It must never be treated as damage.
    pub const UNKNOWN_KIND: Self = Self("something of a kind that this version does not know");
}

/// What a fact needs to know about the commit that holds it.
#[derive(Clone, Copy)]
pub(crate) struct CommitInfo {
    pub slot: Slot,
    pub time_ms: i64,
    /// The byte of the commit's object at which its inline segments begin.
    pub records_position: u64,
}

impl State {
    /// Moves on by one commit, whose inline segments begin at `records_position` in its object.
    pub fn apply(&mut self, commit: &Commit, records_position: u64) -> Result<(), Contradiction> {
        require(commit.slot == self.next_slot, "it was written for another slot")?;
        let follows = commit.parent == self.last_commit || !Guard::ChecksParent.is_on();
        require(follows, "its parent is not the commit before it, as when two logs are copied into one place")?;
        let info = CommitInfo { slot: commit.slot, time_ms: commit.time_ms, records_position };
        for stored in &commit.facts {
            self.apply_fact(stored.fact.as_ref().ok_or(Contradiction::UNKNOWN_KIND)?, info)?;
        }
        self.advance_past(commit);
        Ok(())
    }

    /// Applies one fact. After an error the state may be partly changed.
    pub(crate) fn apply_fact(&mut self, fact: &Fact, commit: CommitInfo) -> Result<(), Contradiction> {
        match fact {
            Fact::ClusterCreated(id) => self.cluster.create(*id)?,
            Fact::WriterJoined(writer) => self.cluster.add_writer(writer),
            Fact::WriterLeft(id) => self.cluster.remove_writer(*id)?,
            Fact::SequencerChanged(id) => self.cluster.set_sequencer(*id)?,

            Fact::Decided(decided) => self.sessions.record_outcome(decided)?,
            Fact::EpochAdvanced(epoch) => self.sessions.advance_epoch(Epoch(*epoch), commit)?,
            Fact::FloorRaised(floor) => self.sessions.raise_floor(Epoch(*floor))?,
            Fact::Swept(sweep) => self.collection.record(sweep, commit),

            Fact::TopicCreated(created) => self.topics.create(created)?,
            Fact::TopicGrown(grown) => self.topics.grow(grown)?,
            Fact::TopicConfigured(configured) => self.topics.configure(configured)?,
            Fact::TopicDeleted(id) => self.topics.delete(*id, commit)?,
            Fact::TopicRestored(restored) => {
                self.topics.undelete(restored)?;
                self.tables.rename_topic(restored);
            }
            Fact::TopicPurged(id) => topics::apply_purged(self, *id)?,

            Fact::Appended(appended) => log::apply_appended(self, appended, commit)?,
            Fact::Trimmed(trimmed) => log::apply_trimmed(self, trimmed)?,
            Fact::Swapped(swapped) => log::apply_swapped(self, swapped)?,

            Fact::ErasureBegun(erasure) => erasures::apply_begun(self, erasure)?,
            Fact::ErasuresAdvanced(advanced) => erasures::apply_advanced(self, advanced)?,
            Fact::ErasuresFenced(fenced) => erasures::apply_fenced(self, fenced, commit)?,

            Fact::MirrorChanged(mirror) => crate::mirrors::apply_changed(self, mirror)?,
            Fact::Mirrored(mirrored) => crate::mirrors::apply_mirrored(self, mirrored, commit)?,
            Fact::MirrorPromoted(topic) => crate::mirrors::apply_promoted(self, *topic, commit)?,

            Fact::ProducersExpired(before_ms) => producers::apply_expired(self, *before_ms, commit)?,

            Fact::MembershipChanged(changed) => self.groups.change_membership(changed, commit),
            Fact::OffsetsCommitted(committed) => groups::apply_offsets_committed(self, committed, commit),
            Fact::OffsetsDeleted(deleted) => groups::apply_offsets_deleted(self, deleted, commit),
            Fact::OffsetsLost(lost) => self.groups.record_losses(lost, commit)?,
            Fact::LossesCleared(cleared) => self.groups.clear_losses(cleared)?,
            Fact::HoldChanged(changed) => self.groups.change_hold(changed, commit),
            Fact::GroupDeleted(name) => groups::apply_deleted(self, name)?,

            Fact::TransactionStatusChanged(changed) => self.transactions.change_status(changed, commit)?,
            Fact::TransactionGrown(grown) => transactions::apply_grown(self, grown, commit)?,
            Fact::MarkersWritten(written) => transactions::apply_markers(self, written, commit)?,
            Fact::TransactionalIdsExpired(before_ms) => self.transactions.expire(*before_ms),

            Fact::IdempotencyKeyUsed(record) => self.idempotency.insert(record.clone())?,
            Fact::IdempotencyRecordsExpired(before_ms) => self.idempotency.expire(*before_ms),

            Fact::PepperChosen(pepper) => self.access.choose_pepper(pepper)?,
            Fact::UserChanged(user) => self.access.put_user(user)?,
            Fact::UserDeleted(name) => self.access.delete_user(name)?,
            Fact::AclsAdded(added) => self.access.add_acls(&added.acls)?,
            Fact::AclsRemoved(removed) => self.access.remove_acls(&removed.acls)?,

            Fact::SchemaAdded(schema) => self.schemas.add_schema(schema.clone())?,
            Fact::SchemaVersionChanged(version) => self.schemas.put_version(version)?,
            Fact::SchemaVersionPurged(version) => self.schemas.purge_version(version)?,
            Fact::SchemaSettingsChanged(settings) => self.schemas.put_settings(settings)?,
            Fact::SchemaIdsReserved(through) => self.schemas.reserve_ids(SchemaId(*through)),

            Fact::TableCreated(definition) => tables::apply_created(self, definition)?,
            Fact::TableAltered(altered) => self.tables.alter(altered)?,
            Fact::TableRebuilt(rebuilt) => self.tables.rebuild(rebuilt)?,
            Fact::TableReported(reported) => self.tables.record_report(reported)?,
            Fact::TableDeleted(id) => self.tables.delete(*id)?,
            Fact::TablePurged(id) => self.tables.purge(*id)?,
            Fact::TableAssigned(assigned) => self.tables.assign(assigned)?,

            Fact::ClaimsUpdated(updated) => claims::apply_updated(self, updated, commit),

            Fact::BackupPinned(pin) => self.backups.pin(pin, commit),
            Fact::BackupEnded(end) => self.backups.end(end),
            Fact::BackupForgotten(url) => self.backups.forget(url),

            Fact::FormatLevelRaised(level) => self.format_level.raise_to(FormatLevel(*level))?,
            Fact::TimesClamped(now_ms) => self.clamp_times(*now_ms),
        }
        Ok(())
    }
}

impl Commit {
    /// The facts of kinds that this version knows. A commit that has any others is never applied.
    pub fn known_facts(&self) -> impl Iterator<Item = &Fact> {
        self.facts.iter().filter_map(|stored| stored.fact.as_ref())
    }
}

pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), Contradiction> {
    if holds { Ok(()) } else { Err(Contradiction(otherwise)) }
}

/// Checks that this version knows `number` as a value of the enum `T`.
pub(crate) fn require_known<T: TryFrom<i32>>(number: i32) -> Result<(), Contradiction> {
    T::try_from(number).map(drop).map_err(|_| Contradiction::UNKNOWN_KIND)
}
