//! Tells the store of a run: pins its objects against collection, and records how the run has ended.

use std::convert::Infallible;
use std::time::Duration;

use siltlog_manifest::Manifest;
use siltlog_metadata::backups::{EndBackup, FinishedBackup, MAX_BACKUP_DESTINATIONS, PinBackup};
use siltlog_metadata::{Refusal, Request};

/// One run's pin on a store.
pub(crate) struct Pin {
    manifest: Manifest,
    url: String,
    run: u64,
}

/// A pin expires this long after its run has last renewed it.
const LIFETIME: Duration = Duration::from_secs(300);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

impl Pin {
    pub fn new(manifest: Manifest, url: String) -> Self {
        Self { run: manifest.host().random() as u64, manifest, url }
    }

    /// Sets or renews the pin. An error says why that has failed.
    pub async fn set(&self) -> Result<(), String> {
        let lifetime_ms = LIFETIME.as_millis() as u32;
        self.submit(Request::PinBackup(PinBackup { url: self.url.clone(), run: self.run, lifetime_ms })).await
    }

    pub async fn renew_forever(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            if let Err(why) = self.set().await {
                tracing::debug!("the backup's pin was not renewed: {why}");
            }
        }
    }

    pub async fn end(&self, finished: Option<FinishedBackup>) -> Result<(), String> {
        self.submit(Request::EndBackup(EndBackup { url: self.url.clone(), run: self.run, finished })).await
    }

    async fn submit(&self, request: Request) -> Result<(), String> {
        let outcome = self.manifest.submit_within(COMMIT_TIMEOUT, request).await.map_err(|error| error.to_string())?;
        match outcome.refusal() {
            None => Ok(()),
            Some(Refusal::BackupsFull) => Err(format!(
                "the store already lists {MAX_BACKUP_DESTINATIONS} backups; `siltlog backup --forget --to URL` drops \
                 one"
            )),
            Some(Refusal::Invalid) => Err("the backup's URL is too long".into()),
            Some(_) => Err("the outcome is unknown".into()),
        }
    }
}
