//! Tests that a store really enforces put-if-absent. Some stores accept the condition and ignore it, some honour it
//! except in a race, and some answer reads from a cache.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::join_all;

use crate::retry::BUSY_TIMEOUT;
use crate::{Backoff, CreateOutcome, Store, StoreError, StoreErrorKind};

/// How hard [`Store::probe`] tests the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeDepth {
    /// Writes one key twice, which finds a store that ignores the condition. A bucket that has never passed the
    /// thorough test, such as one that a log was copied to, gets that test instead.
    Brief,
    /// Races writes over dozens of keys, which also finds a store that is not atomic or whose reads are stale. A new
    /// log gets this test.
    Thorough,
}

/// Why Siltlog will not write to a store.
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

/// The folder that holds the objects which probes write.
pub const PROBES: &str = "probe";
const MAX_ATTEMPTS: u32 = 8;

/// Whether `key` has the form that [`Store::probe_key`] gives.
pub fn is_probe(key: &str) -> bool {
    let id = key.strip_prefix(PROBES).and_then(|path| path.strip_prefix('/'));
    id.is_some_and(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

impl Store {
    /// Returns a new random key for a test write. The collector deletes any such object that is left behind.
    pub fn probe_key(&self) -> String {
        format!("{PROBES}/{:032x}", self.host().random())
    }

    /// Lets a new log be made on MinIO with several drives.
    pub fn allow_multi_drive_minio(&self) {
        self.0.allows_multi_drive_minio.store(true, Relaxed);
    }

    /// Tests the store before a process first writes to it. A bucket that passes the thorough test gets a marker object
    /// that records this. The marker's name depends on the endpoint and the bucket, so a copy of the store is tested
    /// again.
    pub async fn probe(&self, depth: ProbeDepth) -> Result<(), ProbeError> {
        let marker = self.0.s3.as_ref().map(|s3| format!("{PROBES}/passed-{:016x}", s3.fingerprint()));
        let has_passed = async || match &marker {
            Some(marker) => self.exists(marker).await,
            None => Ok(true),
        };
        if depth == ProbeDepth::Brief && has_passed().await? {
            return match self.test_consistency(depth).await {
                // Only a directory is ever full, and the commands that free its space must still run.
                Err(ProbeError::Store(error)) if error.kind == StoreErrorKind::Full => Ok(()),
                outcome => outcome,
            };
        }
        if let Some(quorum) = self.minio_write_quorum().await.filter(|quorum| *quorum > 1)
            && !self.0.allows_multi_drive_minio.load(Relaxed)
        {
            // No race on a healthy MinIO cluster shows this fault, so the quorum is checked instead. An existing log
            // must still open, so it gets only a warning.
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

    /// Repeats the warning for a server. The probe gives it only once, perhaps to a command that nobody watches.
    pub async fn warn_of_multi_drive_minio(&self) {
        if let Some(quorum) = self.minio_write_quorum().await.filter(|quorum| *quorum > 1) {
            tracing::warn!("{}", ProbeError::MultiDriveMinio(quorum));
        }
    }

    /// Makes the test requests of a probe and deletes their objects. Unlike [`Self::probe`], it leaves no marker.
    pub async fn test_consistency(&self, depth: ProbeDepth) -> Result<(), ProbeError> {
        let (key_count, racers) = match depth {
            ProbeDepth::Brief => (1, 1),
            // A directory needs few races, since one kernel call makes a hard link, and each racer costs two syncs.
            ProbeDepth::Thorough if self.is_directory() => (4, 4),
            ProbeDepth::Thorough => (32, 8),
        };
        let keys: Vec<String> = (0..key_count).map(|_| self.probe_key()).collect();
        let mut outcome = Ok(());
        // Each group of tests runs to its end, or an abandoned write could land after the keys have been deleted.
        for group in keys.chunks(8) {
            if outcome.is_ok() {
                outcome = join_all(group.iter().map(|key| self.test_key(key, racers))).await.into_iter().collect();
            }
        }
        if outcome.is_ok() {
            outcome = self.write_again(&keys[0]).await;
        }
        if let Err(error) = self.delete(&keys).await
            && outcome.is_ok()
        {
            tracing::warn!("the probe's objects stay in the bucket: {error}");
        }
        outcome
    }

    /// Races writes to `key`. The thorough test of a bucket also reads the key before and after: a node reads each slot
    /// of the chain while it is still empty, so a bucket must not cache that answer.
    async fn test_key(&self, key: &str, racers: u8) -> Result<(), ProbeError> {
        if racers == 1 || self.0.s3.is_none() {
            return self.race(key, racers).await;
        }
        tokio::try_join!(self.get(key), self.exists(key))?;
        self.race(key, racers).await?;
        if self.exists(key).await? { Ok(()) } else { Err(ProbeError::StaleReads) }
    }

    /// Sends `racers` put-if-absent requests for `key` at once, and checks that at most one wins and that its bytes are
    /// stored.
    async fn race(&self, key: &str, racers: u8) -> Result<(), ProbeError> {
        let mut backoff = Backoff::default();
        loop {
            let writes = (0..racers).map(|racer| async move { self.create(key, &[Bytes::from(vec![racer])], 0).await });
            let answers = join_all(writes).await;
            let winners: Vec<u8> =
                (0..racers).filter(|&racer| matches!(answers[racer as usize], Ok(CreateOutcome::Created))).collect();
            match (&winners[..], self.get(key).await?) {
                ([], None) => self.pause_or_fail(&mut backoff, answers.into_iter().find_map(Result::err)).await?,
                // The winner's reply was lost.
                ([], Some(_)) => return Ok(()),
                ([winner], Some(stored)) if stored[..] == [*winner] => return Ok(()),
                ([_], None) => return Err(ProbeError::StaleReads),
                ([_], _) => return Err(ProbeError::NotEnforced("a key does not hold what its winner wrote")),
                _ => return Err(ProbeError::NotEnforced("two racing writes to one new key both succeeded")),
            }
        }
    }

    /// Checks that a put-if-absent of an existing key is refused.
    async fn write_again(&self, key: &str) -> Result<(), ProbeError> {
        let mut backoff = Backoff::default();
        loop {
            match self.create(key, &[Bytes::from_static(b"again")], 0).await {
                Ok(CreateOutcome::ReportedExisting) => return Ok(()),
                Ok(CreateOutcome::Created) => {
                    return Err(ProbeError::NotEnforced("a write to an existing key succeeded"));
                }
                Err(error) => self.pause_or_fail(&mut backoff, Some(error)).await?,
            }
        }
    }

    /// Waits before another attempt, or fails if `error` is permanent or the attempts are used up.
    async fn pause_or_fail(&self, backoff: &mut Backoff, error: Option<StoreError>) -> Result<(), ProbeError> {
        // The pauses grow to about a second, so one more attempt for each second makes a busy store's retries last
        // about `BUSY_TIMEOUT`.
        let is_busy = error.as_ref().is_some_and(|error| error.kind == StoreErrorKind::Busy);
        let attempts = MAX_ATTEMPTS + if is_busy { BUSY_TIMEOUT.as_secs() as u32 } else { 0 };
        if backoff.attempts() >= attempts || error.as_ref().is_some_and(|error| !error.kind.is_retriable()) {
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
        let outcome = probe_with(ProbeDepth::Brief, Fault::IgnoreCondition, 1).await;
        assert!(matches!(outcome, Err(ProbeError::NotEnforced(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_fails_only_now_and_then_is_refused_by_the_thorough_probe() {
        assert!(probe_with(ProbeDepth::Brief, Fault::IgnoreCondition, 50).await.is_ok());
        let outcome = probe_with(ProbeDepth::Thorough, Fault::IgnoreCondition, 50).await;
        assert!(matches!(outcome, Err(ProbeError::NotEnforced(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_correct_store_passes_despite_errors_timeouts_and_lost_replies() {
        for fault in
            [Fault::Refuse, Fault::LoseReply, Fault::Conflict, Fault::Delay(std::time::Duration::from_secs(60))]
        {
            probe_with(ProbeDepth::Thorough, fault, 3).await.unwrap();
        }
    }
}
