//! Checks the chain from its oldest checkpoint. It needs no running manifest, so it works on a store that will not
//! open.

use std::collections::BTreeSet;

use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{Slot, State};
use siltlog_store::Store;

use super::Damage;

/// How many commits are read in one go.
const COMMITS_PER_READ: u64 = 256;
/// The most missing `retired` markers that are reported.
const MAX_MISSING_MARKERS: usize = 100;
/// How often the check may be made. A collector can retire what is being checked, which looks like damage until the
/// check is made again.
const MAX_ATTEMPTS: u32 = 20;

/// Returns what is wrong, and how many commits and checkpoints were read.
pub async fn verify_chain(store: &Store) -> Result<(Vec<Damage>, u64), ManifestError> {
    let chain = Chain::new(store.clone());
    check_chain(&chain).await.map(|check| (check.damage, check.read_count))
}

/// Replays the chain and compares it with its checkpoints, again if a collector has interfered.
pub(super) async fn check_chain(chain: &Chain) -> Result<ChainCheck<'_>, ManifestError> {
    let store = chain.store();
    let mut attempts = 0;
    loop {
        let listed = futures_util::future::try_join3(
            store.list(keys::CHECKPOINTS, ""),
            store.list(keys::SPARES, ""),
            store.list(keys::COMMITS, ""),
        );
        let (checkpoints, spares, commits) = listed.await?;
        let checkpoints: Vec<u64> = checkpoints.iter().filter_map(|key| keys::parse_checkpoint(key)).collect();
        let spares: Vec<u64> = spares.iter().filter_map(|key| keys::parse_spare(key)).collect();
        let last = commits.iter().filter_map(|key| keys::parse_commit(key)).max();
        // The markers are listed after the commits, so that any commit which a collector has deleted has its marker
        // here.
        let markers = store.list_objects(keys::RETIRED).await?;
        let markers: BTreeSet<u64> = markers.iter().filter_map(|marker| keys::parse_retired(&marker.key)).collect();
        // A spare is written for the checkpoint on which volumes are retired. So if such a volume's commits are gone,
        // it was collected, and what is missing is its marker.
        let has_begun = |volume: u64| commits.binary_search(&keys::commit(Slot { volume, index: 0 })).is_ok();
        let collected = (0..spares.last().map_or(0, |volume| volume + 1)).rfind(|volume| !has_begun(*volume));
        let retired = markers.last().copied().max(collected).map_or(0, |volume| volume + 1);
        let mut check = ChainCheck { chain, damage: Vec::new(), rebuilt: Vec::new(), read_count: 0 };
        for volume in (0..retired).filter(|volume| !markers.contains(volume)).take(MAX_MISSING_MARKERS) {
            // A listing is not a snapshot, so the marker may exist after all.
            if !chain.is_retired(volume).await? {
                let proof = "its volume has been collected".into();
                check.note_damage(ManifestError::Missing { key: keys::retired(volume), proof })?;
            }
        }
        check.run(retired, &checkpoints, &spares, last).await?;
        attempts += 1;
        if check.damage.is_empty() || attempts == MAX_ATTEMPTS || !chain.is_retired(retired).await? {
            return Ok(check);
        }
    }
}

/// What a check of the chain has found.
pub(super) struct ChainCheck<'a> {
    chain: &'a Chain,
    pub damage: Vec<Damage>,
    /// Checkpoints and spares that cannot be read, each with the state that it should hold.
    pub rebuilt: Vec<(String, State)>,
    read_count: u64,
}

impl ChainCheck<'_> {
    /// Replays the commits from one checkpoint to the next, and then up to `last`. `retired` is the number of retired
    /// volumes.
    async fn run(
        &mut self,
        retired: u64,
        checkpoints: &[u64],
        spares: &[u64],
        last: Option<Slot>,
    ) -> Result<(), ManifestError> {
        let is_kept = |volume: &&u64| **volume + 1 >= retired;
        // Where there is no state to replay from, the next checkpoint is taken on trust.
        let mut state = (retired == 0).then(State::default);
        let mut volumes: Vec<u64> = checkpoints.iter().chain(spares).filter(is_kept).copied().collect();
        volumes.sort_unstable();
        volumes.dedup();
        let mut unreadable = Vec::new();
        if retired > 0 && !checkpoints.iter().any(|volume| is_kept(&volume)) {
            let key = keys::checkpoint(volumes.first().copied().unwrap_or(retired - 1));
            unreadable.push(key.clone());
            self.note_damage(ManifestError::Missing { key, proof: format!("{} exists", keys::retired(retired - 1)) })?;
        }
        for volume in volumes {
            state = self.replay(state, Slot { volume: volume + 1, index: 0 }, &keys::checkpoint(volume)).await?;
            let copies = [(checkpoints, keys::checkpoint(volume)), (spares, keys::spare(volume))];
            for (_, key) in copies.into_iter().filter(|(listed, _)| listed.contains(&volume)) {
                self.read_count += 1;
                match self.chain.read_state(&key, volume).await {
                    Ok(Some(stored)) if state.as_ref().is_some_and(|replayed| *replayed != stored) => self
                        .note_damage(ManifestError::Corrupt {
                            key,
                            why: "it disagrees with the commits before it".into(),
                        })?,
                    Ok(stored) => state = stored.or(state),
                    Err(error) => {
                        self.note_damage(error)?;
                        unreadable.push(key);
                    }
                }
            }
            for (key, state) in unreadable.drain(..).filter_map(|key| Some((key, state.clone()?))) {
                self.damage
                    .iter_mut()
                    .filter(|damage| damage.key == key)
                    .for_each(|damage| damage.is_repairable = true);
                self.rebuilt.push((key, state));
            }
        }
        if let Some(last) = last {
            self.replay(state, last.next(false), &keys::commit(last)).await?;
        }
        Ok(())
    }

    /// Applies the commits before `until`, which the object `evidence` shows to exist. Returns `None` if one of them is
    /// damaged.
    async fn replay(
        &mut self,
        state: Option<State>,
        until: Slot,
        evidence: &str,
    ) -> Result<Option<State>, ManifestError> {
        let Some(mut state) = state else { return Ok(None) };
        while state.next_slot() < until {
            let from = state.next_slot();
            let count = if from.volume == until.volume { until.index - from.index } else { COMMITS_PER_READ };
            let run = self.chain.read_consecutive(from, count.min(COMMITS_PER_READ)).await;
            self.read_count += run.commits.len() as u64;
            let applied = run.commits.iter().try_for_each(|link| link.apply_to(&mut state));
            let error = match applied.and(run.reached_head) {
                Ok(false) => continue,
                Ok(true) => {
                    ManifestError::Missing { key: keys::commit(state.next_slot()), proof: format!("{evidence} exists") }
                }
                Err(error) => error,
            };
            self.note_damage(error)?;
            return Ok(None);
        }
        Ok(Some(state))
    }

    /// Records a corrupt or missing object as damage. Any other error is returned.
    fn note_damage(&mut self, error: ManifestError) -> Result<(), ManifestError> {
        let (ManifestError::Corrupt { key, .. } | ManifestError::Missing { key, .. }) = &error else {
            return Err(error);
        };
        self.damage.push(Damage {
            key: key.clone(),
            problem: error.to_string(),
            lost: Vec::new(),
            is_repairable: false,
        });
        Ok(())
    }
}
