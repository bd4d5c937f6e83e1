//! Listing and aborting transactions. The field names are part of the product's interface.

use serde::Serialize;
use siltlog_metadata::transactions::{TransactionMetadata, TransactionState};
use siltlog_metadata::{Offset, ProducerEpoch, Refusal, State};

use crate::lag::seconds;
use crate::{Admin, AdminError, ExecutionMode};

/// A transactional id, and its open transaction if it has one.
#[derive(Debug, Clone, Serialize)]
pub struct TransactionReport {
    pub transactional_id: String,
    pub state: TransactionState,
    pub producer_id: i64,
    pub producer_epoch: ProducerEpoch,
    pub timeout_seconds: f64,
    /// How long the open transaction has been open. The fields after this one describe that transaction too.
    pub open_seconds: Option<f64>,
    pub records: u64,
    pub partitions: Vec<TransactionPartition>,
    pub groups: Vec<String>,
}

/// A partition that has been added to an open transaction.
#[derive(Debug, Clone, Serialize)]
pub struct TransactionPartition {
    pub topic: String,
    pub partition: u32,
    /// The transaction's first offset in the partition. It is null until the transaction has a record there.
    pub first_offset: Option<Offset>,
    pub records: u64,
}

impl TransactionReport {
    /// Reports on every transactional id, those with the oldest open transaction first.
    pub fn all(state: &State, now_ms: i64) -> Vec<Self> {
        let mut reports = Vec::from_iter(state.transactions().map(|transaction| Self::new(state, transaction, now_ms)));
        reports.sort_by(|a, b| b.open_seconds.unwrap_or(-1.0).total_cmp(&a.open_seconds.unwrap_or(-1.0)));
        reports
    }

    fn new(state: &State, transaction: &TransactionMetadata, now_ms: i64) -> Self {
        let (status, producer_id) = (transaction.status, transaction.status.producer.producer_id);
        let partitions = Vec::from_iter(transaction.partitions().filter_map(|topic_partition| {
            let topic = state.topic(topic_partition.topic)?;
            let open = topic.partition(topic_partition.partition)?.open_transaction(producer_id);
            let (first_offset, records) = (open.map(|open| open.first_offset()), open.map_or(0, |open| open.records));
            Some(TransactionPartition {
                topic: topic.name.to_string(),
                partition: topic_partition.partition,
                first_offset,
                records,
            })
        }));
        let began = transaction.began.filter(|_| transaction.is_open());
        Self {
            transactional_id: transaction.id.to_string(),
            state: status.state(),
            producer_id,
            producer_epoch: status.producer.epoch(),
            timeout_seconds: seconds(status.timeout_ms.into()),
            open_seconds: began.map(|(began_ms, _)| seconds(now_ms.saturating_sub(began_ms))),
            records: partitions.iter().map(|partition| partition.records).sum(),
            partitions,
            groups: transaction.groups().map(str::to_owned).collect(),
        }
    }
}

impl Admin {
    /// Aborts the transaction that was open when `transaction` was read, and no later one, as its timeout would.
    pub async fn abort_transaction(&self, transaction: &TransactionMetadata) -> Result<(), AdminError> {
        let not_open = || AdminError::NoOpenTransaction(transaction.id.to_string());
        let request = transaction.abort_request(self.manifest.host().random()).ok_or_else(not_open)?;
        let to_error = |refusal| match refusal {
            Refusal::OutcomeUnknown => AdminError::outcome_unknown(),
            _ => not_open(),
        };
        self.run(&*self.manifest.sync().await?, request.into(), ExecutionMode::Commit, to_error).await
    }
}
