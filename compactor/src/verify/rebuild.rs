//! Rebuilds the state without the commits that cannot be read, and stores it as a checkpoint in their place.

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::{Chain, StoredCommit, keys};
use siltlog_metadata::{ClusterId, Salvage, Salvaged, Slot};
use siltlog_store::Store;

use super::LostRange;
use super::chain_repair::corrected_commit;
use crate::CompactError;
use crate::collect::{mark_retired, write_spare};

/// The state as it would be without the unreadable commits, and what is lost with them.
pub struct ChainRebuild {
    pub commits: Vec<LostCommit>,
    /// The offsets that later commits show to have been in the lost ones.
    pub lost: Vec<LostRange>,
    /// What else the rebuild has assumed or left out, for the operator to read.
    pub notes: Vec<String>,
    /// Whether a flipped bit is all that is wrong with some commit, which is then not among the lost ones.
    pub is_correctable: bool,
    salvaged: Salvaged,
}

/// A commit that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LostCommit {
    pub key: String,
    /// The times of the commits on either side of it, where there are any.
    pub after_ms: Option<i64>,
    pub before_ms: Option<i64>,
}

const PARALLEL_READS: usize = 64;

impl ChainRebuild {
    /// Plans a rebuild, and only reads. Returns `None` if more is gone than some commits since a checkpoint, so that no
    /// rebuilt state could be trusted.
    pub async fn plan(store: &Store) -> Result<Option<Self>, CompactError> {
        Self::plan_after_retiring(store, None).await
    }

    /// As [`Self::plan`]. `retired` is the last volume that this process has marked as retired.
    async fn plan_after_retiring(store: &Store, retired: Option<u64>) -> Result<Option<Self>, CompactError> {
        let chain = Chain::new(store.clone());
        let base = chain.newest_checkpoint(0).await?.unwrap_or_default();
        let first = base.next_slot();
        let listed = store.list(keys::COMMITS, &keys::volume(first.volume)).await?;
        let slots = Vec::from_iter(listed.iter().filter_map(|key| keys::parse_commit(key)));
        // A collector writes a spare before it retires a volume, and then deletes its commits. A rebuild that was
        // interrupted has retired the volume, and done neither.
        let has_spare =
            store.list(keys::SPARES, "").await?.iter().any(|key| keys::parse_spare(key) >= Some(first.volume));
        let has_no_start = base.cluster().is_none() && slots.first() != Some(&first);
        if retired.is_none()
            && (slots.is_empty() || ((has_spare || has_no_start) && chain.is_retired(first.volume).await?))
        {
            return Ok(None);
        }
        let end = slots.last().map_or(first, |last| last.next(false));
        let reads = futures_util::stream::iter(slots.iter().map(|slot| read_commit(&chain, *slot)));
        let reads: Vec<_> = reads.buffered(PARALLEL_READS).try_collect().await?;
        let is_correctable = reads.iter().flatten().any(|(_, is_corrected)| *is_corrected);
        let mut links = Vec::from_iter(reads.into_iter().flatten().map(|(link, _)| link));
        // A commit whose successor names another parent has overwritten the true one.
        let is_replaced = |pair: &&[StoredCommit]| {
            let (commit, next) = (&pair[0].commit, &pair[1].commit);
            next.slot == commit.slot.next(commit.closes_volume) && next.parent != commit.id
        };
        let replaced = Vec::from_iter(links.windows(2).filter(is_replaced).map(|pair| pair[0].commit.slot));
        links.retain(|link| !replaced.contains(&link.commit.slot));

        let (mut next, mut after_ms) = (first, base.cluster().map(|_| base.last_commit_ms()));
        let (mut salvage, mut commits) = (Salvage::new(base), Vec::new());
        for at in 0..=links.len() {
            let link = links.get(at);
            let lost = slots_between(next, link.map_or(end, |link| link.commit.slot));
            if !lost.is_empty() {
                salvage.skip(links[at..].iter().map(|link| &link.commit));
            }
            let before_ms = link.map(|link| link.commit.time_ms);
            commits.extend(lost.into_iter().map(|slot| LostCommit { key: keys::commit(slot), after_ms, before_ms }));
            if let Some(link @ StoredCommit { commit, .. }) = link {
                salvage.apply(commit, link.records_position(), link.format_level());
                (next, after_ms) = (commit.slot.next(commit.closes_volume), before_ms);
            }
        }
        // A running node may have moved on to the next volume, which then ends too, though it is empty.
        let may_have_closed = next < end;
        let last_volume = next.volume.max(end.volume + u64::from(may_have_closed)).max(retired.unwrap_or(0));
        let mut salvaged = salvage.finish(last_volume, ClusterId::from_random(store.host().random()));
        let lost = salvaged.gaps.iter().filter_map(|(partition_id, offsets)| {
            let (topic, partition) =
                (salvaged.state.any_topic(partition_id.topic)?.name.to_string(), partition_id.partition);
            Some(LostRange {
                topic,
                topic_id: partition_id.topic,
                partition,
                start_offset: offsets.start,
                end_offset: offsets.end,
            })
        });
        let (lost, notes) = (lost.collect(), std::mem::take(&mut salvaged.notes));
        Ok(Some(Self { commits, lost, notes, is_correctable, salvaged }))
    }

    /// Gives the lost commits up. Nodes that are still running either stop or go on from the rebuilt state.
    pub async fn store(self, store: &Store) -> Result<Self, CompactError> {
        let (chain, mut planned) = (Chain::new(store.clone()), self);
        loop {
            // The markers go first. No commit is acknowledged after them, so the chain that is read next has every one
            // that was.
            let volume = planned.last_volume();
            mark_retired(&chain, volume).await?;
            let is_agreed = |lost: &LostCommit| planned.commits.iter().any(|agreed| agreed.key == lost.key);
            let replanned = Self::plan_after_retiring(store, Some(volume))
                .await?
                .filter(|replanned| replanned.commits.iter().all(is_agreed));
            planned = replanned.ok_or(CompactError::Conflict)?;
            if planned.last_volume() <= volume {
                break;
            }
        }
        let state = &planned.salvaged.state;
        chain.write_state(&keys::checkpoint(planned.last_volume()), state.clone()).await?;
        write_spare(&chain, state).await?;
        Ok(planned)
    }

    /// Whether the rebuilt state lists a writer, which may then still be running.
    pub(super) fn lists_writers(&self) -> bool {
        self.salvaged.state.writers().next().is_some()
    }

    fn last_volume(&self) -> u64 {
        self.salvaged.state.next_slot().volume - 1
    }
}

/// Reads a commit, and says whether a bit of it had to be corrected. Returns `None` if it cannot be read.
async fn read_commit(chain: &Chain, slot: Slot) -> Result<Option<(StoredCommit, bool)>, CompactError> {
    match chain.read_commit(slot).await {
        Err(ManifestError::Corrupt { .. }) => {
            let bytes = corrected_commit(chain, slot).await?;
            Ok(bytes.and_then(|bytes| StoredCommit::decode(slot, &bytes).ok()).map(|link| (link, true)))
        }
        read => Ok(read?.map(|link| (link, false))),
    }
}

/// The slots from `from` up to `until` that must have held a commit. In a volume whose end is lost, only the first
/// missing slot is certain.
fn slots_between(from: Slot, until: Slot) -> Vec<Slot> {
    let first_of = |volume| if volume == from.volume { from.index } else { 0 };
    let end_of = |volume| if volume == until.volume { until.index } else { first_of(volume) + 1 };
    let volumes = from.volume..=until.volume;
    volumes.flat_map(|volume| (first_of(volume)..end_of(volume)).map(move |index| Slot { volume, index })).collect()
}
