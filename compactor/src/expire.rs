//! Expiry of everything but records: purges deleted topics, and ends the offsets, transactions and transactional ids
//! whose time has run out.

use siltlog_metadata::groups::GroupOperation;
use siltlog_metadata::transactions::TRANSACTIONAL_ID_EXPIRY_MS;
use siltlog_metadata::{PurgeTopic, Request};

use crate::{CompactError, Compactor, DAY_MS, PassMode};

/// How long a deleted topic can be restored.
const RESTORABLE_MS: i64 = DAY_MS;

impl Compactor {
    /// Brings back the times that a wrong clock has set in the future, so that the things which carry them can expire.
    pub(crate) async fn clamp_times(&self) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        if self.hints.lock().cannot_clamp_at == Some(state.format_level()) || !state.has_future_times(self.now_ms()) {
            return Ok(());
        }
        if state.format_level() >= Request::ClampTimes(()).required_level() {
            self.submit(Request::ClampTimes(())).await?;
        } else {
            tracing::warn!(
                "a wrong clock has dated idempotency keys, deleted topics, producers or groups in the future, so they do \
                 not expire; `siltlog upgrade` lets the compactor correct that"
            );
        }
        // The sequencer's clock decides what lies in the future. If ours is the one that is behind, asking again at
        // every pass would never end.
        let has_future_times = self.manifest.snapshot().has_future_times(self.now_ms());
        self.hints.lock().cannot_clamp_at = has_future_times.then_some(state.format_level());
        Ok(())
    }

    /// Purges the deleted topics that can no longer be restored.
    pub(crate) async fn purge(&self) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let purges = state.deleted_topics().filter_map(|topic| {
            let deleted_at_ms = topic.deleted_at_ms.filter(|at| now_ms.saturating_sub(*at) >= RESTORABLE_MS)?;
            Some(self.submit(Request::PurgeTopic(PurgeTopic { topic: topic.id, deleted_at_ms })))
        });
        let purged = futures_util::future::try_join_all(purges).await?;
        self.summary.lock().purged_topics += purged.iter().filter(|decided| decided.refusal().is_none()).count() as u64;
        Ok(())
    }

    /// Removes the committed offsets whose retention has passed.
    pub(crate) async fn expire_offsets(&self) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let requests = state.groups().map(|group| GroupOperation::Expire(now_ms).of(&group.name));
        let due = requests.filter(|request| state.effects(request).is_ok_and(|facts| !facts.is_empty()));
        futures_util::future::try_join_all(due.map(|request| self.submit(request))).await.map(drop)
    }

    /// Forgets transactional ids that have long been idle. A one-off pass also aborts overdue transactions, in case no
    /// node is running. A background pass leaves those to its node, which times them itself.
    pub(crate) async fn expire_transactions(&self, mode: PassMode) -> Result<(), CompactError> {
        let (state, now_ms) = (self.manifest.snapshot(), self.removal_ms());
        let overdue = state
            .open_transactions()
            .filter(|transaction| transaction.is_overdue(now_ms) && !matches!(mode, PassMode::Background { .. }));
        let aborts = overdue.filter_map(|transaction| transaction.abort_request(self.manifest.host().random()));
        let forget = Some(Request::ExpireTransactionalIds(now_ms.saturating_sub(TRANSACTIONAL_ID_EXPIRY_MS)));
        let forget = forget.filter(|request| state.effects(request).is_ok_and(|facts| !facts.is_empty()));
        let requests = aborts.map(Request::from).chain(forget);
        futures_util::future::try_join_all(requests.map(|request| self.submit(request))).await.map(drop)
    }
}
