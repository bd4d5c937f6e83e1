//! What must hold of transactions. It reads the true chain fact by fact, and hears from their producers and consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use siltlog_metadata::Fact;
use siltlog_metadata::transactions::{ProducerIdAndEpoch, TransactionState};

use crate::history::Part;

/// Compacted by key.
pub const TABLE: Part = Part(6, 0);
pub const TRANSACTED: [Part; 3] = [Part(5, 0), Part(5, 1), TABLE];

/// A batch: its producer and epoch, its partition, and its first sequence.
pub type Label = (i64, i32, Part, i32);

#[derive(Default)]
pub struct Journal {
    /// Its place here is a transaction's number, which is in its records and is the offset that it commits.
    transactions: Vec<Transaction>,
    /// Each with its transaction and its keys.
    sent: BTreeMap<Label, (usize, Vec<u8>)>,
    /// By producer: the batches since its last marker, each with its offset.
    unmarked: BTreeMap<i64, Vec<(Label, i64)>>,
    /// The transactions whose records and whose offsets the facts since the last outcome have committed.
    pending: [BTreeSet<usize>; 2],
    /// Each record's transaction and key.
    committed: BTreeMap<(Part, i64), (usize, u8)>,
}

#[derive(Default)]
pub struct Transaction {
    batches: BTreeSet<Label>,
    pub has_offset: bool,
    /// Its producer has asked for that.
    pub is_to_commit: bool,
    is_committed: bool,
}

impl Journal {
    pub fn begin(&mut self) -> usize {
        self.transactions.push(Transaction::default());
        self.transactions.len() - 1
    }

    pub fn transaction(&mut self, number: usize) -> &mut Transaction {
        &mut self.transactions[number]
    }

    pub fn sending(&mut self, number: usize, producer: ProducerIdAndEpoch, part: Part, first: i32, keys: &[u8]) {
        let label = (producer.producer_id, producer.epoch, part, first);
        assert!(self.sent.insert(label, (number, keys.to_vec())).is_none(), "two instances were given one epoch");
        self.transactions[number].batches.insert(label);
    }

    pub fn told(&self, number: usize, is_committed: bool) {
        assert_eq!(
            self.transactions[number].is_committed, is_committed,
            "transaction {number} did not end as it was told"
        );
    }

    pub fn read(&mut self, fact: &Fact) {
        match fact {
            Fact::Appended(appended) => {
                for extent in appended.blocks.iter().flat_map(|block| &block.extents) {
                    let part = Part(u128::from(extent.topic) as u8, extent.partition);
                    for batch in extent.producer_batches.iter().filter(|batch| batch.is_transactional) {
                        let label = (batch.producer_id, batch.producer_epoch, part, batch.first_sequence);
                        self.unmarked.entry(batch.producer_id).or_default().push((label, batch.base_offset));
                    }
                }
            }
            Fact::MarkersWritten(marked) => {
                let batches = self.unmarked.remove(&marked.producer.producer_id).unwrap_or_default();
                let parts = BTreeSet::from_iter(
                    marked.markers.iter().map(|one| (one.topic_partition.topic, one.topic_partition.partition)),
                );
                assert!(
                    batches.iter().all(|((_, _, part, _), _)| parts.contains(&(part.topic(), part.1))),
                    "a marker is missing"
                );
                if marked.commits {
                    self.commit(batches);
                }
            }
            Fact::OffsetsCommitted(committed) if committed.producer_id.is_some() => {
                self.pending[1].extend(committed.offsets.iter().map(|offset| offset.offset as usize));
            }
            Fact::TransactionStatusChanged(changed) => {
                let [records, offsets] = std::mem::take(&mut self.pending);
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

    fn commit(&mut self, batches: Vec<(Label, i64)>) {
        let numbers = BTreeSet::from_iter(batches.iter().map(|(label, _)| self.sent[label].0));
        assert!(numbers.len() <= 1, "a transaction has committed another's records");
        let number = numbers.first().copied().filter(|number| self.transactions[*number].is_to_commit);
        let number = number.expect("a transaction was committed unasked");
        let transaction = &mut self.transactions[number];
        let is_whole = batches.len() == transaction.batches.len() && !transaction.is_committed;
        assert!(is_whole, "transaction {number} was not committed whole and once");
        transaction.is_committed = true;
        self.pending[0].insert(number);
        for (label, base_offset) in batches {
            let records = (base_offset..).zip(&self.sent[&label].1);
            self.committed.extend(records.map(|(offset, key)| ((label.2, offset), (number, *key))));
        }
    }

    /// A consumer of committed records has gone through `offsets`, and got these, each with its transaction.
    pub fn consumed(&self, part: Part, offsets: Range<i64>, got: &BTreeMap<i64, usize>) {
        for (offset, number) in got {
            let truth = self.committed.get(&(part, *offset)).map(|(number, _)| number);
            assert_eq!(truth, Some(number), "a consumer got a record that is not committed: {offset} of {part:?}");
        }
        for (&(_, offset), (_, key)) in self.committed.range((part, offsets.start)..(part, offsets.end)) {
            let mut later = self.committed.range((part, offset + 1)..(part, i64::MAX));
            let is_superseded = part == TABLE && later.any(|(_, (_, other))| other == key);
            assert!(
                got.contains_key(&offset) || is_superseded,
                "a consumer skipped a committed record: {offset} of {part:?}"
            );
        }
        let mut open = self.unmarked.values().flatten().filter(|(label, _)| label.2 == part);
        assert!(
            open.all(|(_, offset)| offsets.is_empty() || *offset >= offsets.end),
            "a consumer passed an open transaction"
        );
    }
}
