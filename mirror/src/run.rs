//! Turns what a fetch gives into a run: the batches that one partition is to gain, and what the state must know about
//! them. It does no I/O.
//!
//! The source gives no record whose transaction is undecided, and lists the aborted ones. So a transaction is open here
//! only if it is aborted and its marker has not arrived, and readers see what the source's own consumers see.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use siltlog_compactor::ImportedBatch;
use siltlog_metadata::erasures::TopicErasures;
use siltlog_metadata::mirrors::MirroredRun;
use siltlog_metadata::{Abort, Offset, OpenTransaction, ProducerBatch, ProducerEpoch, REMEMBERED_BATCHES};
use siltlog_segment::{Batch, BatchError, PlacedBatch};

use crate::source::AbortedTransaction;

/// What one partition is to gain.
pub(crate) struct Run {
    /// It has no extents and no producers' batches until the run is written.
    pub stored: MirroredRun,
    pub batches: Vec<ImportedBatch>,
    producers: BTreeMap<i64, Vec<ProducerBatch>>,
    erasures: Option<TopicErasures>,
}

/// Follows the aborted transactions through the batches of one fetch, as a consumer does.
struct AbortedList {
    /// The listed transactions that have not been reached, latest first.
    ahead: Vec<AbortedTransaction>,
    /// The producers whose present transaction is aborted.
    aborting: BTreeSet<i64>,
    /// The producers that have an open transaction here which the source no longer lists. Its cleaner has removed the
    /// transaction's records, and may have removed the marker too.
    unlisted: Vec<i64>,
}

impl Run {
    /// `stored` describes a run that is empty so far.
    pub fn new(stored: MirroredRun, erasures: Option<TopicErasures>) -> Self {
        Self { stored, batches: Vec::new(), producers: BTreeMap::new(), erasures }
    }

    pub fn end_offset(&self) -> Offset {
        self.stored.until_offset()
    }

    pub fn producer_batches(&self) -> Vec<ProducerBatch> {
        self.producers.values().flatten().copied().collect()
    }

    /// Leaves a gap up to `offset` if the run ends before it, for records that the source has lost.
    pub fn skip_to(&mut self, offset: Offset, time_ms: i64) {
        if offset <= self.end_offset() {
            return;
        }
        let mut open = Vec::from_iter(self.stored.open.iter().map(|open| open.producer_id));
        self.stored.position.lost_offsets += offset.count_since(self.end_offset());
        self.stored.position.leader_epoch = None;
        self.leave_gap(self.end_offset()..offset, &mut open, time_ms);
    }

    /// Adds the batches of one fetch, which began at the run's end. Returns the end of the last gap among them, if
    /// there is one. After an error the run has the batches before the bad one.
    pub fn extend(
        &mut self,
        batches: &[Batch],
        aborted: Vec<AbortedTransaction>,
    ) -> (Option<Offset>, Result<(), BatchError>) {
        let (mut aborted, gaps_until) = (AbortedList::new(aborted, &self.stored), self.stored.gaps_until());
        let outcome = (0..batches.len()).try_for_each(|index| self.push(&batches[index..], &mut aborted));
        (Some(self.stored.gaps_until()).filter(|until| *until > gaps_until), outcome)
    }

    /// Adds the first of `batches`. Whatever can fail comes before any change that would have to be undone.
    fn push(&mut self, batches: &[Batch], aborted: &mut AbortedList) -> Result<(), BatchError> {
        let batch = &batches[0];
        if !batch.passes_crc() {
            return Err(BatchError::BadCrc);
        }
        let end_offset = batch.base_offset().0.checked_add(batch.offset_count()).filter(|_| batch.offset_count() > 0);
        let end_offset = Offset(end_offset.ok_or(BatchError::Invalid("it has no offsets"))?);
        if end_offset <= self.end_offset() {
            return Ok(());
        }
        let commits = if batch.is_marker() { batch.marker_commits()? } else { None };
        let parts = if batch.record_count() == 0 || (batch.is_marker() && commits.is_none()) {
            Vec::new()
        } else if batch.base_offset() < self.end_offset() {
            batch.records_from(self.end_offset())?
        } else {
            vec![batch.clone()]
        };
        let mut adopted = Vec::new();
        for part in parts {
            let (placed, min_timestamp_ms) = part.adopt()?;
            adopted.extend(self.without_erased(placed)?.map(|placed| (placed, min_timestamp_ms)));
        }
        // The epoch is that of the batch which ends the run, and an error may now leave a gap at the end.
        self.stored.position.leader_epoch = None;
        for (placed, min_timestamp_ms) in adopted {
            aborted.sort_unlisted(batches);
            self.leave_gap(self.end_offset()..placed.base_offset, &mut aborted.unlisted, min_timestamp_ms);
            let abort = self.follow_transaction(&placed, commits, aborted)?;
            self.add(ImportedBatch { placed, min_timestamp_ms, abort });
        }
        aborted.sort_unlisted(&batches[1..]);
        self.leave_gap(self.end_offset()..end_offset, &mut aborted.unlisted, batch.max_timestamp_ms());
        self.stored.position.leader_epoch = batch.leader_epoch();
        self.remember_producer(batch);
        Ok(())
    }

    /// A copy that has been restored from a backup fetches again offsets whose records may have been erased since.
    fn without_erased(&self, placed: PlacedBatch) -> Result<Option<PlacedBatch>, BatchError> {
        let partition = self.stored.position.partition;
        match self.erasures.as_ref().filter(|erasures| placed.base_offset < erasures.last().end_offset(partition)) {
            Some(erasures) => placed.without_erased(|offset, key| erasures.covers(partition, offset, key)),
            None => Ok(Some(placed)),
        }
    }

    /// Moves the end over offsets that have no record. An aborted transaction needs a marker to end it, so the first of
    /// `unmarked` each get one there, and are taken out of that list.
    fn leave_gap(&mut self, gap: Range<Offset>, unmarked: &mut Vec<i64>, time_ms: i64) {
        if gap.is_empty() {
            return;
        }
        let count = unmarked.len().min(gap.end.count_since(gap.start).try_into().unwrap_or(usize::MAX));
        for (producer_id, base_offset) in unmarked.drain(..count).zip(Offset::each(gap.clone())) {
            let mut bytes = Batch::marker(producer_id, ProducerEpoch::ZERO, false, time_ms);
            let batch = Batch::split_from(&mut bytes).expect("it was encoded just now");
            let abort = self.close(producer_id, base_offset);
            self.add(ImportedBatch { placed: PlacedBatch { base_offset, batch }, min_timestamp_ms: time_ms, abort });
        }
        self.stored.set_until_offset(gap.end);
        self.stored.set_gaps_until(gap.end);
    }

    fn add(&mut self, batch: ImportedBatch) {
        let (placed, end_offset) = (&batch.placed, batch.placed.end_offset());
        if i64::from(placed.batch.record_count()) < placed.batch.offset_count() {
            self.stored.set_gaps_until(end_offset);
        }
        if placed.batch.is_marker() {
            self.stored.set_markers_until(end_offset);
        }
        self.stored.set_until_offset(end_offset);
        self.batches.push(batch);
    }

    /// Keeps the open transactions in step with a batch. `commits` is the outcome if the batch is a marker. Returns
    /// what it aborts.
    fn follow_transaction(
        &mut self,
        placed: &PlacedBatch,
        commits: Option<bool>,
        aborted: &mut AbortedList,
    ) -> Result<Option<Abort>, BatchError> {
        let Some(producer_id) = placed.batch.transactional_producer_id() else { return Ok(None) };
        aborted.reach(placed.end_offset());
        aborted.unlisted.retain(|unlisted| *unlisted != producer_id);
        if commits == Some(false) {
            aborted.aborting.remove(&producer_id);
            return Ok(self.close(producer_id, placed.base_offset));
        }
        let is_aborted = commits.is_none() && aborted.aborting.contains(&producer_id);
        let records = placed.batch.record_count() as u64;
        match self.stored.open.iter_mut().find(|open| open.producer_id == producer_id) {
            Some(open) if is_aborted => open.records += records,
            // Going on would hide committed records, or show aborted ones.
            Some(_) => {
                return Err(BatchError::Invalid("its producer's last transaction was aborted, and has no marker"));
            }
            None if is_aborted => {
                self.stored.open.push(OpenTransaction { producer_id, first_offset: placed.base_offset.0, records });
            }
            None => {}
        }
        Ok(None)
    }

    fn close(&mut self, producer_id: i64, marker_offset: Offset) -> Option<Abort> {
        let index = self.stored.open.iter().position(|open| open.producer_id == producer_id)?;
        let open = self.stored.open.remove(index);
        self.stored.longest_abort = self.stored.longest_abort.max(marker_offset - open.first_offset());
        Some(Abort::new(producer_id, open.first_offset(), marker_offset, open.records))
    }

    /// Keeps an idempotent producer's last batches, so that one which it sends again after promotion is a repeat. A
    /// transactional producer gets a new id here, so it needs none.
    fn remember_producer(&mut self, batch: &Batch) {
        let sequence = batch.sequence().filter(|sequence| sequence.base_sequence >= 0 && !batch.is_transactional());
        let Some(sequence) = sequence else { return };
        let recent = self.producers.entry(sequence.producer_id).or_default();
        if recent.len() == REMEMBERED_BATCHES {
            recent.remove(0);
        }
        recent.push(ProducerBatch {
            producer_id: sequence.producer_id,
            producer_epoch: ProducerEpoch::from_wire(sequence.producer_epoch).0,
            first_sequence: sequence.base_sequence,
            // A batch keeps its sequence numbers when it loses records.
            record_count: batch.offset_count() as u32,
            base_offset: batch.base_offset().0,
            max_timestamp_ms: batch.max_timestamp_ms(),
            is_transactional: false,
        });
    }
}

impl AbortedList {
    fn new(mut listed: Vec<AbortedTransaction>, run: &MirroredRun) -> Self {
        listed.sort_by_key(|aborted| std::cmp::Reverse(aborted.first_offset));
        let is_listed = |producer_id: &i64| {
            listed.iter().any(|it| it.producer_id == *producer_id && it.first_offset < run.until_offset())
        };
        let unlisted = run.open.iter().map(|open| open.producer_id).filter(|id| !is_listed(id)).collect();
        Self { ahead: listed, aborting: BTreeSet::new(), unlisted }
    }

    fn reach(&mut self, offset: Offset) {
        while let Some(aborted) = self.ahead.pop_if(|next| next.first_offset < offset) {
            self.aborting.insert(aborted.producer_id);
        }
    }

    /// A gap may be too short for all who lack a marker. So this drops those whose own marker is among the `later`
    /// batches, and puts those first who go on soonest.
    fn sort_unlisted(&mut self, later: &[Batch]) {
        let next = |producer_id: &i64| {
            later
                .iter()
                .find(|batch| batch.transactional_producer_id() == Some(*producer_id) && batch.record_count() > 0)
        };
        let aborts = |batch: &Batch| batch.is_marker() && batch.marker_commits() == Ok(Some(false));
        self.unlisted.retain(|producer_id| !next(producer_id).is_some_and(aborts));
        self.unlisted.sort_by_key(|producer_id| next(producer_id).map_or(Offset::MAX, Batch::base_offset));
    }
}
