//! Checks transactions. It reads the true chain fact by fact, and compares that with what transactional producers asked
//! for and what their consumers got.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use siltlog_metadata::Fact;
use siltlog_metadata::transactions::{ProducerIdAndEpoch, TransactionState};

use crate::topics::{Partition, TRANSACTIONAL_COMPACTED};

/// Identifies a transactional batch by its producer id, producer epoch, partition and first sequence number.
pub type BatchId = (i64, i32, Partition, i32);

/// A model of all the transactions of a run.
#[derive(Default)]
pub struct TransactionChecker {
    /// Every transaction that was begun. Its index here is its number, which is the value of each of its records and
    /// the offset that it commits for its group.
    transactions: Vec<Transaction>,
    /// The transaction's number and the records' keys, for each batch that was sent.
    sent: BTreeMap<BatchId, (usize, Vec<u8>)>,
    /// For each producer id, the batches that were stored since its last marker, with their base offsets.
    unmarked: BTreeMap<i64, Vec<(BatchId, i64)>>,
    /// The transactions whose records have been committed since a transaction's status last changed.
    pending_records: BTreeSet<usize>,
    /// The transactions whose group offsets have been committed since then.
    pending_offsets: BTreeSet<usize>,
    /// The transaction's number and the key of the committed record at each offset.
    committed: BTreeMap<(Partition, i64), (usize, u8)>,
}

/// What a producer has put into one transaction, and how that ended.
#[derive(Default)]
pub struct Transaction {
    batches: BTreeSet<BatchId>,
    /// The producer has asked to commit a group's offset in this transaction.
    pub has_offset: bool,
    /// The producer has asked to commit the transaction.
    pub commit_requested: bool,
    is_committed: bool,
}

impl TransactionChecker {
    /// Registers a new transaction, and returns its number.
    pub fn begin(&mut self) -> usize {
        self.transactions.push(Transaction::default());
        self.transactions.len() - 1
    }

    pub fn transaction(&mut self, number: usize) -> &mut Transaction {
        &mut self.transactions[number]
    }

    /// Registers a batch that is about to be sent in transaction `number`.
    pub fn on_send(
        &mut self,
        number: usize,
        producer: ProducerIdAndEpoch,
        partition: Partition,
        first_sequence: i32,
        keys: &[u8],
    ) {
        let batch_id = (producer.producer_id, producer.epoch, partition, first_sequence);
        assert!(self.sent.insert(batch_id, (number, keys.to_vec())).is_none(), "two instances were given one epoch");
        self.transactions[number].batches.insert(batch_id);
    }

    /// Checks the outcome that the producer of transaction `number` has been told.
    pub fn on_ended(&self, number: usize, is_committed: bool) {
        assert_eq!(
            self.transactions[number].is_committed, is_committed,
            "transaction {number} did not end as it was told"
        );
    }

    pub fn on_fact(&mut self, fact: &Fact) {
        match fact {
            Fact::Appended(appended) => {
                for extent in appended.blocks.iter().flat_map(|block| &block.extents) {
                    let partition = Partition::new(u128::from(extent.topic) as u8, extent.partition);
                    for batch in extent.producer_batches.iter().filter(|batch| batch.is_transactional) {
                        let batch_id = (batch.producer_id, batch.producer_epoch, partition, batch.first_sequence);
                        self.unmarked.entry(batch.producer_id).or_default().push((batch_id, batch.base_offset));
                    }
                }
            }
            Fact::MarkersWritten(marked) => {
                let batches = self.unmarked.remove(&marked.producer.producer_id).unwrap_or_default();
                let marked_partitions = BTreeSet::from_iter(
                    marked
                        .markers
                        .iter()
                        .map(|marker| (marker.topic_partition.topic, marker.topic_partition.partition)),
                );
                assert!(
                    batches
                        .iter()
                        .all(|((_, _, partition, _), _)| marked_partitions
                            .contains(&(partition.topic(), partition.index))),
                    "a marker is missing"
                );
                if marked.commits {
                    self.commit(batches);
                }
            }
            Fact::OffsetsCommitted(committed) if committed.producer_id.is_some() => {
                self.pending_offsets.extend(committed.offsets.iter().map(|offset| offset.offset as usize));
            }
            Fact::TransactionStatusChanged(changed) => {
                let records = std::mem::take(&mut self.pending_records);
                let offsets = std::mem::take(&mut self.pending_offsets);
                assert!(
                    changed.status.state() == TransactionState::CompleteCommit
                        || (records.is_empty() && offsets.is_empty())
                );
                let expected = records.iter().copied().filter(|number| self.transactions[*number].has_offset);
                assert!(offsets.into_iter().eq(expected), "a transaction's offsets did not come with its records");
            }
            _ => {}
        }
    }

    /// Checks that the batches under a commit marker are exactly those of one transaction whose producer asked to
    /// commit it.
    fn commit(&mut self, batches: Vec<(BatchId, i64)>) {
        let numbers = BTreeSet::from_iter(batches.iter().map(|(batch_id, _)| self.sent[batch_id].0));
        assert!(numbers.len() <= 1, "a transaction has committed another's records");
        let number = numbers.first().copied().filter(|number| self.transactions[*number].commit_requested);
        let number = number.expect("a transaction was committed unasked");
        let transaction = &mut self.transactions[number];
        let is_complete = batches.len() == transaction.batches.len() && !transaction.is_committed;
        assert!(is_complete, "transaction {number} was not committed whole and once");
        transaction.is_committed = true;
        self.pending_records.insert(number);
        for (batch_id, base_offset) in batches {
            let records = (base_offset..).zip(&self.sent[&batch_id].1);
            self.committed.extend(records.map(|(offset, key)| ((batch_id.2, offset), (number, *key))));
        }
    }

    /// Checks a `read_committed` fetch that covered `offsets`. `received` maps the offset of each record that it
    /// returned to that record's transaction.
    pub fn on_fetch(&self, partition: Partition, offsets: Range<i64>, received: &BTreeMap<i64, usize>) {
        for (offset, number) in received {
            let expected = self.committed.get(&(partition, *offset)).map(|(number, _)| number);
            assert_eq!(
                expected,
                Some(number),
                "a consumer got a record that is not committed: {offset} of {partition:?}"
            );
        }
        for (&(_, offset), (_, key)) in self.committed.range((partition, offsets.start)..(partition, offsets.end)) {
            let mut later = self.committed.range((partition, offset + 1)..(partition, i64::MAX));
            let is_superseded = partition == TRANSACTIONAL_COMPACTED && later.any(|(_, (_, other))| other == key);
            assert!(
                received.contains_key(&offset) || is_superseded,
                "a consumer skipped a committed record: {offset} of {partition:?}"
            );
        }
        let mut open = self.unmarked.values().flatten().filter(|(batch_id, _)| batch_id.2 == partition);
        assert!(
            open.all(|(_, offset)| offsets.is_empty() || *offset >= offsets.end),
            "a consumer passed an open transaction"
        );
    }
}
