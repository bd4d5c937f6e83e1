//! What operators see of transactions, and do to them. The field names are part of the product's interface.

use serde::Serialize;
use siltlog_metadata::transactions::{TransactionMetadata, TransactionState};
use siltlog_metadata::{Refusal, State};

use crate::lag::seconds;
use crate::{Admin, AdminError, Mode};

#[derive(Debug, Clone, Serialize)]
pub struct TransactionReport {
    pub transactional_id: String,
    pub state: TransactionState,
    pub producer_id: i64,
    pub producer_epoch: i32,
    pub timeout_seconds: f64,
    /// This and the rest are of its open transaction.
    pub open_seconds: Option<f64>,
    pub records: u64,
    pub partitions: Vec<TransactionPart>,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct TransactionPart {
    pub topic: String,
    pub partition: u32,
    /// Null until it has a record there.
    pub first_offset: Option<i64>,
    pub records: u64,
}

impl TransactionReport {
    /// Reports on every transactional id, those with the oldest open transaction first.
    pub fn all(state: &State, now_ms: i64) -> Vec<Self> {
        let mut reports = Vec::from_iter(state.transactions().map(|transactor| Self::new(state, transactor, now_ms)));
        reports.sort_by(|a, b| b.open_seconds.unwrap_or(-1.0).total_cmp(&a.open_seconds.unwrap_or(-1.0)));
        reports
    }

    fn new(state: &State, transactor: &TransactionMetadata, now_ms: i64) -> Self {
        let (standing, producer_id) = (transactor.status, transactor.status.producer.producer_id);
        let partitions = Vec::from_iter(transactor.partitions().filter_map(|part| {
            let topic = state.topic(part.topic)?;
            let open = topic.partition(part.partition)?.open_transaction(producer_id);
            let (first_offset, records) = (open.map(|open| open.first_offset), open.map_or(0, |open| open.records));
            Some(TransactionPart { topic: topic.name.to_string(), partition: part.partition, first_offset, records })
        }));
        let began = transactor.began.filter(|_| transactor.is_open());
        Self {
            transactional_id: transactor.id.to_string(),
            state: standing.stage(),
            producer_id,
            producer_epoch: standing.producer.epoch,
            timeout_seconds: seconds(standing.timeout_ms.into()),
            open_seconds: began.map(|(began_ms, _)| seconds(now_ms.saturating_sub(began_ms))),
            records: partitions.iter().map(|part| part.records).sum(),
            partitions,
            groups: transactor.groups().map(str::to_owned).collect(),
        }
    }
}

impl Admin {
    /// Aborts the transaction that was open when `transactor` was read, and no later one, as its timeout would.
    pub async fn abort_transaction(&self, transactor: &TransactionMetadata) -> Result<(), AdminError> {
        let not_open = || AdminError::NoOpenTransaction(transactor.id.to_string());
        let request = transactor.abort_request(self.manifest.host().random()).ok_or_else(not_open)?;
        let refused = |refusal| match refusal {
            Refusal::OutcomeUnknown => AdminError::untold(),
            _ => not_open(),
        };
        self.run(&*self.manifest.sync().await?, request.into(), Mode::Commit, refused).await
    }
}
