use super::fact::Sequenced;
use super::{ProducerSequence, Refusal};

/// What a partition remembers of an idempotent producer.
#[derive(Clone, PartialEq, serde::Serialize, prost::Message)]
pub struct Producer {
    /// Its latest batches, oldest first, all of one epoch. Never empty.
    #[prost(message, repeated, tag = "1")]
    pub recent: Vec<Sequenced>,
    #[prost(int64, tag = "2")]
    pub last_write_ms: i64,
    #[prost(uint64, tag = "3")]
    pub last_write_volume: u64,
    /// How many of its records have been stored in that epoch. Their sequences are one unbroken run.
    #[prost(uint64, tag = "4")]
    pub record_count: u64,
}

/// As many as a client may have in flight on one connection.
const REMEMBERED_BATCHES: usize = 5;
/// Sequences wrap, so one that is further behind than this is taken to be ahead.
const MAX_SEQUENCES_BEHIND: u64 = 1 << 30;

pub(super) enum Verdict {
    New,
    Repeat(Sequenced),
}

impl Producer {
    /// Judges a batch by Kafka's rules. A default `Producer` stands for an unknown one.
    pub(super) fn judge(&self, claim: &ProducerSequence, record_count: u32) -> Result<Verdict, Refusal> {
        let Some(last) = self.recent.last() else {
            // An unknown producer may start anywhere, but not by overtaking a batch that it is going to send again.
            return if claim.must_start_at_zero && claim.first != 0 {
                Err(Refusal::OutOfOrderSequence)
            } else {
                Ok(Verdict::New)
            };
        };
        let epoch = i32::from(claim.producer_epoch);
        if epoch < last.producer_epoch {
            return Err(Refusal::StaleProducerEpoch);
        }
        let mut expected = 0;
        if epoch == last.producer_epoch {
            let same = |seen: &&Sequenced| seen.first_sequence == claim.first && seen.record_count == record_count;
            if let Some(seen) = self.recent.iter().find(same) {
                return Ok(Verdict::Repeat(*seen));
            }
            expected = last.first_sequence.wrapping_add_unsigned(last.record_count) & i32::MAX;
            let behind = (expected.wrapping_sub(claim.first) & i32::MAX) as u64;
            if (u64::from(record_count)..=self.record_count.min(MAX_SEQUENCES_BEHIND)).contains(&behind) {
                return Err(Refusal::OldRepeat);
            }
        }
        if claim.first == expected { Ok(Verdict::New) } else { Err(Refusal::OutOfOrderSequence) }
    }

    /// A copy that [`Self::remember`] need not reallocate.
    pub(super) fn with_room(&self) -> Self {
        let mut recent = Vec::with_capacity((self.recent.len() + 1).min(REMEMBERED_BATCHES));
        recent.extend_from_slice(&self.recent);
        Self { recent, ..*self }
    }

    pub(super) fn remember(&mut self, batch: Sequenced) {
        self.recent.retain(|seen| seen.producer_epoch == batch.producer_epoch);
        self.record_count = if self.recent.is_empty() { 0 } else { self.record_count } + u64::from(batch.record_count);
        if self.recent.len() >= REMEMBERED_BATCHES {
            self.recent.remove(0);
        }
        self.recent.push(batch);
    }
}
