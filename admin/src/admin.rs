use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::Manifest;
use siltlog_metadata::{Refusal, Request, State};
use tokio::sync::Mutex;

use crate::{AdminError, TopicDefaults};

/// Changes topics, groups, transactions, users and ACLs.
#[derive(Clone)]
pub struct Admin {
    pub(crate) manifest: Manifest,
    pub(crate) defaults: TopicDefaults,
    /// How long to wait for a commit before calling its outcome unknown.
    patience: Duration,
    /// Held by a preview while it counts what key compaction would remove.
    pub(crate) compaction_count: Arc<Mutex<()>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Commit,
    /// Gives the answer that committing would, and changes nothing.
    Rehearse,
}

impl Admin {
    pub fn new(manifest: Manifest, defaults: TopicDefaults, patience: Duration) -> Self {
        Self { manifest, defaults, patience, compaction_count: Arc::default() }
    }

    pub fn defaults(&self) -> TopicDefaults {
        self.defaults
    }

    /// `head` must be confirmed, since it alone answers whatever would change nothing.
    pub(crate) async fn run(
        &self,
        head: &State,
        request: Request,
        mode: Mode,
        refused: impl Fn(Refusal) -> AdminError,
    ) -> Result<(), AdminError> {
        if head.effects(&request).map_err(&refused)?.is_empty() || mode == Mode::Rehearse {
            return Ok(());
        }
        let decided = self.manifest.within(self.patience, self.manifest.submit(request)).await?;
        decided.refusal().map_or(Ok(()), |refusal| Err(refused(refusal)))
    }
}
