//! Expire: purges deleted topics, and ends the offsets, transactions and transactional ids that have run out.

use siltlog_metadata::Request;
use siltlog_metadata::groups::request::GroupOperation;
use siltlog_metadata::transactions::TRANSACTIONAL_ID_EXPIRY_MS;

use crate::{CompactError, Compactor, DAY_MS, PassMode};

/// How long a deleted topic can be restored.
const RESTORABLE_MS: i64 = DAY_MS;

impl Compactor {
    /// Lets whatever a wrong clock has dated in the future expire again.
    pub(crate) async fn clamp_times(&self) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        if self.notes.lock().cannot_clamp_at == Some(state.format_level()) || !state.has_future_times(self.now_ms()) {
            return Ok(());
        }
        if state.format_level() >= Request::ClampTimes.required_level() {
            self.submit(Request::ClampTimes).await?;
        } else {
            tracing::warn!(
                "a wrong clock has dated idempotency keys, deleted topics, producers or groups in the future, so they do \
                 not expire; `siltlog upgrade` lets the compactor correct that"
            );
        }
        // The sequencer's clock decides. If ours is the one that is behind, asking at every pass would never end.
        let is_left = self.manifest.snapshot().has_future_times(self.now_ms());
        self.notes.lock().cannot_clamp_at = is_left.then_some(state.format_level());
        Ok(())
    }

    pub(crate) async fn purge(&self) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let purges = state.deleted_topics().filter_map(|topic| {
            let deleted_at_ms = topic.deleted_at_ms.filter(|at| now_ms.saturating_sub(*at) >= RESTORABLE_MS)?;
            Some(self.submit(Request::PurgeTopic { topic: topic.id, deleted_at_ms }))
        });
        let purged = futures_util::future::try_join_all(purges).await?;
        self.summary.lock().purged_topics += purged.iter().filter(|decided| decided.refusal().is_none()).count() as u64;
        Ok(())
    }

    pub(crate) async fn expire_offsets(&self) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let requests = state.groups().map(|group| GroupOperation::Expire(now_ms).of(&group.name));
        let due = requests.filter(|request| state.effects(request).is_ok_and(|facts| !facts.is_empty()));
        futures_util::future::try_join_all(due.map(|request| self.submit(request))).await.map(drop)
    }

    /// A server times transactions itself. A command aborts those that are overdue, in case none is up.
    pub(crate) async fn expire_transactions(&self, zeal: PassMode) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let overdue =
            state.open_transactions().filter(|one| one.is_overdue(now_ms) && !matches!(zeal, PassMode::Lazy { .. }));
        let aborts = overdue.filter_map(|transactor| transactor.abort_request(self.manifest.host().random()));
        let forget = Some(Request::ExpireTransactionalIds(now_ms.saturating_sub(TRANSACTIONAL_ID_EXPIRY_MS)));
        let forget = forget.filter(|request| state.effects(request).is_ok_and(|facts| !facts.is_empty()));
        let requests = aborts.map(Request::from).chain(forget);
        futures_util::future::try_join_all(requests.map(|request| self.submit(request))).await.map(drop)
    }
}
