//! Reads and writes the manifest's objects.
//!
//! Nothing read from a slot, its absence included, and no won write, may be trusted until [`Chain::is_retired`] has
//! afterwards said no for its volume: deleting a commit frees its name for a paused process to fill again.

pub mod envelope;
pub mod keys;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::StreamExt;
use siltlog_guards::Guard;
use siltlog_metadata::{Checkpoint, Commit, Epoch, Fact, FormatLevel, Slot, State};
use siltlog_store::{Backoff, CreateOutcome, Store, StoreError, StoreErrorKind};

use self::envelope::{CHECKPOINT_MAGIC, COMMIT_MAGIC, corrupt, rejected};
use crate::error::ManifestError;

/// The commits, checkpoints and markers in one store. It keeps no state of its own.
#[derive(Clone)]
pub struct Chain {
    store: Store,
}

/// A commit, as it lies in its slot.
#[derive(Debug, Clone)]
pub struct StoredCommit {
    pub commit: Commit,
    /// The start of its object, up to the inline records.
    pub envelope: Bytes,
}

/// Commits that follow one another, within one volume.
pub struct ConsecutiveCommits {
    pub commits: Vec<StoredCommit>,
    /// Whether the slot after them was empty, or else the error that reading it gave.
    pub reached_head: Result<bool, ManifestError>,
}

/// Whose commit has filled a slot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum RaceOutcome {
    /// The slot holds our commit. The object's ETag is known if the store's answer arrived.
    Won(Option<String>),
    Lost,
}

/// The size of the first read of a commit, which is enough for the facts of most.
const FIRST_READ_BYTES: u64 = 16 << 10;
const PARALLEL_READS: usize = 64;
/// No more reads of consecutive commits begin once their facts come to this much. A thousand commits of a backlog could
/// otherwise take hundreds of megabytes.
const MAX_CONSECUTIVE_BYTES: usize = 8 << 20;
/// The search for a checkpoint is repeated, because a listing is no snapshot, and a checkpoint may be deleted between
/// the listing and the read.
const CHECKPOINT_ATTEMPTS: u32 = 5;

impl StoredCommit {
    /// Puts `commit` in its envelope. `level` is the store's format level before this commit.
    pub fn encode(commit: Commit, level: FormatLevel) -> Self {
        let raised = |fact: &Fact| if let Fact::FormatLevelRaised(level) = fact { Some(*level) } else { None };
        let level = commit.known_facts().filter_map(raised).fold(level.0, u32::max);
        Self { envelope: envelope::encode(COMMIT_MAGIC, level, &commit), commit }
    }

    /// Reads the commit for `slot` from the start of `bytes`.
    pub fn decode(slot: Slot, bytes: &Bytes) -> Result<Self, ManifestError> {
        let key = keys::commit(slot);
        let commit: Commit = envelope::decode(&key, COMMIT_MAGIC, bytes)?;
        if commit.known_facts().count() < commit.facts.len() {
            return Err(ManifestError::Upgrade { key, what: "an unknown kind of fact".into() });
        }
        if commit.slot != slot {
            return Err(corrupt(&key, format_args!("it is a copy of {}", keys::commit(commit.slot))));
        }
        // The envelope is copied, so that it does not keep a whole receive buffer alive.
        let envelope = Bytes::copy_from_slice(&bytes[..envelope::size_bytes(&key, COMMIT_MAGIC, bytes)? as usize]);
        Ok(Self { commit, envelope })
    }

    /// The store's format level after this commit.
    pub fn format_level(&self) -> FormatLevel {
        FormatLevel(envelope::version(&self.envelope))
    }

    /// Where the inline records begin in the commit's object.
    pub fn records_position(&self) -> u64 {
        self.envelope.len() as u64
    }

    pub fn apply_to(&self, state: &mut State) -> Result<(), ManifestError> {
        let key = keys::commit(state.next_slot());
        state.apply(&self.commit, self.records_position()).map_err(|why| rejected(&key, why))
    }
}

impl Chain {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Reads a commit's facts, and none of its records if that can be helped.
    pub async fn read_commit(&self, slot: Slot) -> Result<Option<StoredCommit>, ManifestError> {
        let key = keys::commit(slot);
        let mut want_bytes = FIRST_READ_BYTES;
        // Each read starts from the first byte, since two reads of one slot need not see the same object.
        loop {
            let Some(bytes) = self.store.get_range(&key, 0..want_bytes).await? else { return Ok(None) };
            let size_bytes = envelope::size_bytes(&key, COMMIT_MAGIC, &bytes)?;
            if size_bytes <= want_bytes {
                return StoredCommit::decode(slot, &bytes).map(Some);
            }
            want_bytes = size_bytes;
        }
    }

    /// Reads up to `count` slots in parallel, stopping at the head or at the end of the volume. It may stop
    /// sooner if the commits are large.
    pub async fn read_consecutive(&self, from: Slot, count: u64) -> ConsecutiveCommits {
        let read_bytes = AtomicUsize::new(0);
        let indexes = (from.index..from.index + count).take_while(|_| read_bytes.load(Relaxed) < MAX_CONSECUTIVE_BYTES);
        let reads = indexes.map(|index| self.read_commit(Slot { index, ..from }));
        let mut reads = futures_util::stream::iter(reads).buffered(PARALLEL_READS);
        let mut commits = Vec::new();
        let reached_head = loop {
            match reads.next().await {
                Some(Ok(Some(stored))) => {
                    read_bytes.fetch_add(stored.envelope.len(), Relaxed);
                    if commits.push_mut(stored).commit.closes_volume {
                        break Ok(false);
                    }
                }
                Some(Ok(None)) => break Ok(true),
                Some(Err(error)) => break Err(error),
                None => break Ok(false),
            }
        };
        ConsecutiveCommits { commits, reached_head }
    }

    /// Tries for the commit's slot until it is filled, whoever fills it. `report` is told of each failed attempt.
    pub(crate) async fn write_slot(
        &self,
        commit: &Commit,
        body: &[Bytes],
        report: impl Fn(&StoreError),
    ) -> RaceOutcome {
        let key = keys::commit(commit.slot);
        let (mut backoff, mut timeouts) = (Backoff::default(), 0);
        loop {
            match self.store.create_hedged(&key, body, timeouts).await {
                Ok((CreateOutcome::Created, e_tag)) => return RaceOutcome::Won(e_tag),
                Ok(_) if backoff.attempts() > 0 && !Guard::ReadsSlot.is_on() => return RaceOutcome::Won(None),
                Ok((CreateOutcome::ReportedExisting, _)) => {}
                Err(error) => {
                    timeouts += u32::from(error.kind == StoreErrorKind::TimedOut);
                    report(&error);
                }
            }
            // The write may have landed with its reply lost, or have collided with its own earlier attempt.
            match self.read_commit(commit.slot).await {
                Ok(Some(found)) if found.commit.id == commit.id => match self.store.ensure_durable(&key).await {
                    Ok(()) => return RaceOutcome::Won(None),
                    Err(error) => report(&error),
                },
                Ok(None) => {}
                Err(ManifestError::Store(error)) => report(&error),
                // If it cannot be read, following the chain will say so.
                Ok(Some(_)) | Err(_) => return RaceOutcome::Lost,
            }
            backoff.pause(self.store.host()).await;
        }
    }

    /// Whether `volume` has a `retired` marker. Markers are written in order, so a no holds for every later volume too.
    pub async fn is_retired(&self, volume: u64) -> Result<bool, StoreError> {
        self.store.exists(&keys::retired(volume)).await
    }

    /// The greatest slot that a listing shows, in `volume` or later.
    pub async fn last_listed(&self, volume: u64) -> Result<Option<Slot>, StoreError> {
        let listed = self.store.list(keys::COMMITS, &keys::volume(volume)).await?;
        Ok(listed.iter().filter_map(|key| keys::parse_commit(key)).max())
    }

    /// Reads a checkpoint as it is stored, without building the state from it.
    pub async fn read_checkpoint(&self, key: &str) -> Result<Option<Checkpoint>, ManifestError> {
        let key = key.to_owned();
        let Some(bytes) = self.store.get(&key).await? else { return Ok(None) };
        self.store.host().offload(move || envelope::decode(&key, CHECKPOINT_MAGIC, &bytes).map(Some)).await
    }

    /// The state in the newest checkpoint of `volume` or later, if the listing shows one that can still be read. For a
    /// damaged one it takes the spare, or else an older one, from which the commits lead to the same state.
    pub async fn newest_checkpoint(&self, volume: u64) -> Result<Option<State>, ManifestError> {
        let after = volume.checked_sub(1).map(keys::checkpoint).unwrap_or_default();
        let listed = self.store.list(keys::CHECKPOINTS, &after).await?;
        let volumes = listed.iter().rev().filter_map(|key| keys::parse_checkpoint(key));
        self.first_intact(
            volumes.flat_map(|volume| [(keys::checkpoint(volume), volume), (keys::spare(volume), volume)]).collect(),
        )
        .await
    }

    /// The state in the first of `copies`, each a key and its volume, that exists and is not corrupt.
    async fn first_intact(&self, copies: Vec<(String, u64)>) -> Result<Option<State>, ManifestError> {
        for (key, volume) in copies {
            match self.read_state(&key, volume).await {
                Ok(None) => {}
                Err(error @ ManifestError::Corrupt { .. }) => tracing::warn!("going on without a checkpoint: {error}"),
                read => return read,
            }
        }
        Ok(None)
    }

    /// The state at the end of `volume`, from its checkpoint or its spare.
    pub async fn read_state(&self, key: &str, volume: u64) -> Result<Option<State>, ManifestError> {
        let Some(state) = self.read_any_state(key).await? else { return Ok(None) };
        if state.next_slot() != (Slot { volume: volume + 1, index: 0 }) {
            return Err(corrupt(key, "it is a copy of another volume's checkpoint"));
        }
        Ok(Some(state))
    }

    /// The state that is stored at `key` in the form of a checkpoint, whichever slot it is of.
    pub async fn read_any_state(&self, key: &str) -> Result<Option<State>, ManifestError> {
        let Some(bytes) = self.store.get(key).await? else { return Ok(None) };
        let key = key.to_owned();
        let decode = move || {
            let checkpoint = envelope::message_bytes(&key, CHECKPOINT_MAGIC, &bytes)?;
            State::decode_checkpoint(checkpoint).map_err(|why| rejected(&key, why))
        };
        self.store.host().offload(decode).await.map(Some)
    }

    /// The key of a segment of this epoch or a later one, if there is any.
    pub async fn find_segment_from_epoch(&self, epoch: Epoch) -> Result<Option<String>, StoreError> {
        let listed = self.store.list(keys::SEGMENTS, &keys::epoch_start(keys::SEGMENTS, epoch)).await?;
        Ok(listed.into_iter().rfind(|key| keys::Object::parse(key).is_some()))
    }

    /// How many volumes are retired, given that it is no more than `at_most`.
    pub async fn retired_count(&self, at_most: u64) -> Result<u64, StoreError> {
        // The answer is most often near the top.
        let (mut low, mut high, mut stride) = (0, at_most, 1u64);
        while low < high {
            let volume = high.saturating_sub(stride).max(low.midpoint(high));
            (low, high) = if self.is_retired(volume).await? { (volume + 1, high) } else { (low, volume) };
            stride = stride.saturating_mul(2);
        }
        Ok(low)
    }

    /// The state at the end of `volume` or of a later one. `volume` is retired, so such a checkpoint must exist.
    pub(crate) async fn checkpoint_past(&self, volume: u64) -> Result<State, ManifestError> {
        let mut backoff = Backoff::default();
        while backoff.attempts() < CHECKPOINT_ATTEMPTS {
            if let Some(state) = self.newest_checkpoint(volume).await? {
                return Ok(state);
            }
            backoff.pause(self.store.host()).await;
        }
        let spares = self.store.list(keys::SPARES, "").await?;
        let spares = spares.into_iter().rev().filter_map(|key| keys::parse_spare(&key).map(|spare| (key, spare)));
        let spares = Vec::from_iter(spares.filter(|(_, spare)| *spare >= volume));
        let wanted = spares.first().map_or(volume, |(_, spare)| *spare);
        if let Some(state) = self.first_intact(spares).await? {
            return Ok(state);
        }
        let (key, proof) = (keys::checkpoint(wanted), format!("{} exists", keys::retired(volume)));
        self.read_state(&key, wanted).await?.ok_or(ManifestError::Missing { key, proof })
    }

    /// Stores `state`, which is the state at the end of a volume. Whoever writes it writes the same thing.
    pub(crate) async fn write_checkpoint(&self, state: State) -> Result<(), StoreError> {
        self.write_state(&keys::checkpoint(state.next_slot().volume - 1), state).await
    }

    /// Stores `state` at `key`, in the form of a checkpoint.
    pub async fn write_state(&self, key: &str, state: State) -> Result<(), StoreError> {
        self.store.upload(key, &[self.encode_state(state).await]).await
    }

    /// The bytes of the checkpoint that holds `state`.
    pub async fn encode_state(&self, state: State) -> Bytes {
        let level = state.format_level().0;
        let encode = move || envelope::encode_with(CHECKPOINT_MAGIC, level, |out| state.encode_checkpoint(out));
        self.store.host().offload(encode).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_is_stamped_with_the_level_that_it_leads_to() {
        let stamp = |fact: Fact| {
            let commit = Commit { facts: vec![siltlog_metadata::StoredFact { fact: Some(fact) }], ..Commit::default() };
            envelope::version(&StoredCommit::encode(commit, FormatLevel::FIRST).envelope)
        };
        assert_eq!(stamp(Fact::EpochAdvanced(1)), 1);
        assert_eq!(stamp(Fact::FormatLevelRaised(FormatLevel::SECOND.0)), 2);
    }
}
