//! Tests that a store really has put-if-absent. Some accept the condition and ignore it; some honour it except in a race;
//! some answer reads from a cache.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::join_all;

use crate::retry::BUSY_TIMEOUT;
use crate::{Backoff, Created, Store, StoreError, StoreErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeDepth {
    /// One key, written twice. Finds a store that ignores the condition. A bucket that has never passed the thorough
    /// test, such as one that a log was copied to, gets that instead.
    Brief,
    /// Racing writes over dozens of keys. Also finds a store that is not atomic, or whose reads are stale. For a new log.
    Thorough,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "the store does not enforce put-if-absent: {0}. Two writers could overwrite each other's commits, so Siltlog \
         will not write here. Use S3, a directory with hard links, or MinIO on one drive"
    )]
    NotEnforced(&'static str),
    #[error(
        "the store's reads are stale: it says that an object which has just been written does not exist. A node \
         could miss acknowledged records, so Siltlog will not write here. Use a store with strong consistency"
    )]
    StaleReads,
    #[error(
        "the store is MinIO on several drives (its write quorum is {0}), which ignores put-if-absent while too few of \
         them answer. Two writers could then overwrite each other's commits and lose acknowledged records. Use MinIO \
         on one drive, or accept that with `siltlog init --allow-multi-drive-minio`"
    )]
    MultiDriveMinio(u32),
    #[error("a trial write to the store failed: {0}")]
    Store(#[from] StoreError),
    #[error("cannot test the store's put-if-absent: it answers that keys exist which do not")]
    Inconclusive,
}

pub const PROBES: &str = "probe";
const ATTEMPTS: u32 = 8;

/// Whether `key` is one that a probe writes.
pub fn is_probe(key: &str) -> bool {
    let id = key.strip_prefix(PROBES).and_then(|rest| rest.strip_prefix('/'));
    id.is_some_and(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

impl Store {
    /// A new key for a trial. The collector deletes any that is left behind.
    pub fn probe_key(&self) -> String {
        format!("{PROBES}/{:032x}", self.host().random())
    }

    /// Lets a new log be made on MinIO with several drives.
    pub fn allow_multi_drive_minio(&self) {
        self.0.allows_multi_drive_minio.store(true, Relaxed);
    }

    /// Tests the store before a process first writes to it. A bucket that passes the thorough test gets a marker that
    /// says so, whose name holds only for that endpoint and bucket.
    pub async fn probe(&self, depth: ProbeDepth) -> Result<(), ProbeError> {
        let marker = self.0.s3.as_ref().map(|s3| format!("{PROBES}/passed-{:016x}", s3.fingerprint()));
        let has_passed = async || match &marker {
            Some(marker) => self.exists(marker).await,
            None => Ok(true),
        };
        if depth == ProbeDepth::Brief && has_passed().await? {
            return match self.test_consistency(depth).await {
                // Only a directory is ever full, and the commands that free its space must still run.
                Err(ProbeError::Store(error)) if error.trouble == StoreErrorKind::Full => Ok(()),
                verdict => verdict,
            };
        }
        if let Some(quorum) = self.minio_write_quorum().await.filter(|quorum| *quorum > 1)
            && !self.0.allows_multi_drive_minio.load(Relaxed)
        {
            // No race on a healthy cluster shows this fault. A log that is there already must still open.
            match depth {
                ProbeDepth::Thorough => return Err(ProbeError::MultiDriveMinio(quorum)),
                ProbeDepth::Brief => tracing::warn!("{}", ProbeError::MultiDriveMinio(quorum)),
            }
        }
        self.test_consistency(ProbeDepth::Thorough).await?;
        if let Some(marker) = marker
            && let Err(error) = self.create(&marker, &[], 0).await
        {
            tracing::debug!("the next process will test the store again: {error}");
        }
        Ok(())
    }

    /// For a server, since the probe says this only once, and perhaps to a command that nobody watches.
    pub async fn warn_of_multi_drive_minio(&self) {
        if let Some(quorum) = self.minio_write_quorum().await.filter(|quorum| *quorum > 1) {
            tracing::warn!("{}", ProbeError::MultiDriveMinio(quorum));
        }
    }

    /// The requests of a probe, which leave nothing in the store.
    pub async fn test_consistency(&self, depth: ProbeDepth) -> Result<(), ProbeError> {
        let (key_count, racers) = match depth {
            ProbeDepth::Brief => (1, 1),
            // A hard link is made by one kernel call, and each racer costs two syncs.
            ProbeDepth::Thorough if self.is_directory() => (4, 4),
            ProbeDepth::Thorough => (32, 8),
        };
        let keys: Vec<String> = (0..key_count).map(|_| self.probe_key()).collect();
        let mut verdict = Ok(());
        // Each wave runs to its end, or a write that was abandoned could land after the keys have been deleted.
        for wave in keys.chunks(8) {
            if verdict.is_ok() {
                verdict = join_all(wave.iter().map(|key| self.test_key(key, racers))).await.into_iter().collect();
            }
        }
        if verdict.is_ok() {
            verdict = self.write_again(&keys[0]).await;
        }
        if let Err(error) = self.delete(&keys).await
            && verdict.is_ok()
        {
            tracing::warn!("the probe's objects stay in the bucket: {error}");
        }
        verdict
    }

    /// A node reads each slot of the chain while it is empty, so a bucket must not remember that answer.
    async fn test_key(&self, key: &str, racers: u8) -> Result<(), ProbeError> {
        if racers == 1 || self.0.s3.is_none() {
            return self.race(key, racers).await;
        }
        tokio::try_join!(self.get(key), self.exists(key))?;
        self.race(key, racers).await?;
        if self.exists(key).await? { Ok(()) } else { Err(ProbeError::StaleReads) }
    }

    async fn race(&self, key: &str, racers: u8) -> Result<(), ProbeError> {
        let mut backoff = Backoff::default();
        loop {
            let writes = (0..racers).map(|racer| async move { self.create(key, &[Bytes::from(vec![racer])], 0).await });
            let answers = join_all(writes).await;
            let winners: Vec<u8> =
                (0..racers).filter(|&racer| matches!(answers[racer as usize], Ok(Created::Yes))).collect();
            match (&winners[..], self.get(key).await?) {
                ([], None) => self.pause(&mut backoff, answers.into_iter().find_map(Result::err)).await?,
                // The winner's reply was lost.
                ([], Some(_)) => return Ok(()),
                ([winner], Some(stored)) if stored[..] == [*winner] => return Ok(()),
                ([_], None) => return Err(ProbeError::StaleReads),
                ([_], _) => return Err(ProbeError::NotEnforced("a key does not hold what its winner wrote")),
                _ => return Err(ProbeError::NotEnforced("two racing writes to one new key both succeeded")),
            }
        }
    }

    async fn write_again(&self, key: &str) -> Result<(), ProbeError> {
        let mut backoff = Backoff::default();
        loop {
            match self.create(key, &[Bytes::from_static(b"again")], 0).await {
                Ok(Created::SaidToExist) => return Ok(()),
                Ok(Created::Yes) => return Err(ProbeError::NotEnforced("a write to an existing key succeeded")),
                Err(error) => self.pause(&mut backoff, Some(error)).await?,
            }
        }
    }

    async fn pause(&self, backoff: &mut Backoff, error: Option<StoreError>) -> Result<(), ProbeError> {
        // The pauses grow to about a second.
        let is_busy = error.as_ref().is_some_and(|error| error.trouble == StoreErrorKind::Busy);
        let attempts = ATTEMPTS + if is_busy { BUSY_TIMEOUT.as_secs() as u32 } else { 0 };
        if backoff.attempts() >= attempts || error.as_ref().is_some_and(|error| !error.trouble.may_pass()) {
            return Err(error.map_or(ProbeError::Inconclusive, ProbeError::Store));
        }
        backoff.pause(self.host()).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RequestKind;
    use crate::faulty::{Bucket, Fault};

    async fn probe_with(depth: ProbeDepth, fault: Fault, one_put_in: u32) -> Result<(), ProbeError> {
        let client = Bucket::default().client(1);
        let mut puts = 0;
        client.inject(move |kind, _| {
            puts += u32::from(kind == RequestKind::Put);
            (kind == RequestKind::Put && puts % one_put_in == 0).then_some(fault)
        });
        client.store.probe(depth).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_ignores_the_condition_is_refused() {
        let verdict = probe_with(ProbeDepth::Brief, Fault::IgnoreCondition, 1).await;
        assert!(matches!(verdict, Err(ProbeError::NotEnforced(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_fails_only_now_and_then_is_refused_by_the_thorough_probe() {
        assert!(probe_with(ProbeDepth::Brief, Fault::IgnoreCondition, 50).await.is_ok());
        let verdict = probe_with(ProbeDepth::Thorough, Fault::IgnoreCondition, 50).await;
        assert!(matches!(verdict, Err(ProbeError::NotEnforced(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_sound_store_passes_through_errors_silence_and_lost_replies() {
        for fault in
            [Fault::Refuse, Fault::LoseReply, Fault::Conflict, Fault::Delay(std::time::Duration::from_secs(60))]
        {
            probe_with(ProbeDepth::Thorough, fault, 3).await.unwrap();
        }
    }
}
