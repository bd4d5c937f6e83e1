//! The handle through which every administrative change is checked against the head and then committed.

use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::Manifest;
use siltlog_metadata::{Refusal, Request, State};
use tokio::sync::{Mutex, Semaphore};

use crate::schemas::{MAX_PARSERS, NormalizedHashes};
use crate::{AdminError, TopicDefaults};

/// Changes topics, groups, transactions, schemas, users and ACLs.
#[derive(Clone)]
pub struct Admin {
    pub(crate) manifest: Manifest,
    pub(crate) defaults: TopicDefaults,
    /// How long to wait for a commit before calling its outcome unknown.
    pub(crate) commit_timeout: Duration,
    /// A preview holds this lock while it counts what key compaction would remove.
    pub(crate) compaction_count_lock: Arc<Mutex<()>>,
    /// Whatever parses schemas holds one of these.
    pub(crate) parser_permits: Arc<Semaphore>,
    pub(crate) normalized_hashes: NormalizedHashes,
    /// Whether the instance metadata service may be asked for the credentials of a table outside the store.
    pub(crate) instance_credentials: bool,
}

/// Whether an operation is committed or only checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExecutionMode {
    Commit,
    /// Gives the answer that committing would, and changes nothing.
    DryRun,
}

impl Admin {
    pub fn new(manifest: Manifest, defaults: TopicDefaults, commit_timeout: Duration) -> Self {
        let parser_permits = Arc::new(Semaphore::new(MAX_PARSERS));
        Self {
            manifest,
            defaults,
            commit_timeout,
            compaction_count_lock: Arc::default(),
            parser_permits,
            normalized_hashes: NormalizedHashes::default(),
            instance_credentials: false,
        }
    }

    /// Lets tables outside the store be opened with credentials from the instance metadata service.
    pub fn with_instance_credentials(self, instance_credentials: bool) -> Self {
        Self { instance_credentials, ..self }
    }

    pub fn defaults(&self) -> TopicDefaults {
        self.defaults
    }

    /// Commits `request`, unless it is refused, changes nothing or is a dry run. Those three outcomes are decided from
    /// `head` alone, so it must be confirmed to be the head. `to_error` turns a refusal into this operation's error.
    pub(crate) async fn run<E: From<AdminError>>(
        &self,
        head: &State,
        request: Request,
        mode: ExecutionMode,
        to_error: impl Fn(Refusal) -> E,
    ) -> Result<(), E> {
        if head.effects(&request).map_err(&to_error)?.is_empty() || mode == ExecutionMode::DryRun {
            return Ok(());
        }
        let decided = self.manifest.submit_within(self.commit_timeout, request).await.map_err(AdminError::from)?;
        decided.refusal().map_or(Ok(()), |refusal| Err(to_error(refusal)))
    }
}
