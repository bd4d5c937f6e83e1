//! Where the mirror stands in one partition, which may be ahead of the state. It does no I/O, and can always be made
//! again from the state.

use siltlog_guards::Guard;
use siltlog_metadata::erasures::TopicErasures;
use siltlog_metadata::mirrors::{MirrorPosition, MirroredRun};
use siltlog_metadata::{Offset, OpenTransaction, State, TopicIdPartition};
use siltlog_segment::{BatchError, Batches};
use tokio::time::Instant;

use crate::problem::Problem;
use crate::retry::retry_delay;
use crate::run::Run;
use crate::source::{SourceFetch, SourceOffsets, SourcePartition, SourceRecords};
use crate::{MirrorOptions, SourceError};

/// Where the mirror stands in one partition.
pub(crate) struct Cursor {
    pub id: TopicIdPartition,
    pub source: SourcePartition,
    /// The end of what has been fetched, or `None` if the partition has not been given its start.
    end_offset: Option<Offset>,
    open: Vec<OpenTransaction>,
    position: MirrorPosition,
    erasures: Option<TopicErasures>,
    /// What has been fetched, and has not been taken to be written.
    run: Option<Run>,
    /// The source's start offset, if the next fetch is to begin there and not at the end.
    skips_to: Option<Offset>,
    /// The source's offsets when it last said.
    pub offsets: Option<SourceOffsets>,
    /// The source's last stable offset when it first said.
    target_offset: Option<Offset>,
    /// Whether the source's last answer showed that it goes on from where the copy ends.
    pub is_confirmed: bool,
    /// The source's `delete.retention.ms`, if it compacts the topic.
    pub tombstone_retention_ms: Option<i64>,
    pub problem: Option<Problem>,
    /// Since when fetching has failed, and why it failed last.
    pub failure: Option<(Instant, String)>,
    pub retry_at: Option<Instant>,
    /// When a fetch last brought something. Those that have waited longest are asked for first.
    pub served_at: Option<Instant>,
}

/// The memory that a batch takes in a run, beyond its bytes.
const BATCH_OVERHEAD_BYTES: usize = 160;

impl Cursor {
    pub fn new(state: &State, id: TopicIdPartition, source: SourcePartition) -> Self {
        let mut cursor = Self {
            id,
            source,
            end_offset: None,
            open: Vec::new(),
            position: MirrorPosition::default(),
            erasures: None,
            run: None,
            skips_to: None,
            offsets: None,
            target_offset: None,
            is_confirmed: false,
            tombstone_retention_ms: None,
            problem: None,
            failure: None,
            retry_at: None,
            served_at: None,
        };
        cursor.reset(state);
        cursor
    }

    /// Takes what has been fetched, if that follows the state. If the cursor and the state have parted, as when another
    /// mirror was quicker, it goes back to the state. Nothing of this cursor's may be on its way to the store.
    pub fn take_run(&mut self, state: &State) -> Option<Run> {
        let is_in_step = match &self.run {
            Some(run) => state.takes_run(&run.stored),
            None => {
                let position = state.mirror_position(self.id.topic, self.id.partition);
                self.end_offset == stored_end(state, self.id)
                    && self.position.leader_epoch == position.and_then(|position| position.leader_epoch)
            }
        };
        if !is_in_step {
            self.reset(state);
        }
        self.run.take()
    }

    fn reset(&mut self, state: &State) {
        let TopicIdPartition { topic, partition } = self.id;
        let position = state.mirror_position(topic, partition).copied();
        self.position = position.unwrap_or(MirrorPosition { partition, ..MirrorPosition::default() });
        self.open = state.any_partition(topic, partition).map_or(Vec::new(), |it| it.open_transactions().to_vec());
        (self.end_offset, self.erasures) = (stored_end(state, self.id), state.erasures(topic).cloned());
        (self.run, self.skips_to, self.is_confirmed) = (None, None, false);
        // The problem was one of a position that the copy does not have.
        (self.problem, self.retry_at) = (None, None);
    }

    /// Whether the source must be asked for the partition's offsets before it can be fetched.
    pub fn needs_offsets(&self) -> bool {
        self.offsets.is_none() || self.next_offset().is_none()
    }

    fn next_offset(&self) -> Option<Offset> {
        self.skips_to.or(self.end_offset)
    }

    /// Whether the source had more to give when it last said.
    pub fn is_behind(&self) -> bool {
        self.offsets.zip(self.next_offset()).is_none_or(|(offsets, next)| next < offsets.stable_offset)
    }

    /// Whether a mirror that does not follow has nothing more to do here.
    pub fn is_done(&self) -> bool {
        self.problem.is_some()
            || (self.is_confirmed && self.end_offset.is_some() && self.end_offset >= self.target_offset)
    }

    pub fn fetch(&self, max_bytes: usize) -> Option<SourceFetch> {
        let checks_epoch = self.skips_to.is_none() && Guard::MirrorChecksEpoch.is_on();
        let last_epoch = self.position.leader_epoch.filter(|_| checks_epoch);
        Some(SourceFetch { partition: self.source.clone(), offset: self.next_offset()?, last_epoch, max_bytes })
    }

    /// Takes in the partition's offsets. `is_out_of_range` says that a fetch has just been refused for its offset.
    pub fn locate(&mut self, offsets: SourceOffsets, is_out_of_range: bool, options: &MirrorOptions) {
        self.note_offsets(offsets);
        let (partition, start_offset) = (self.id.partition, offsets.start_offset);
        match self.end_offset {
            None => self.skips_to = Some(start_offset),
            // A new leader's high watermark may lag for a moment, so only a refused fetch proves anything.
            Some(_) if !is_out_of_range => {}
            Some(end_offset) if end_offset > offsets.end_offset => self.diverge(Some(offsets.end_offset), options),
            Some(end_offset) if end_offset < start_offset && options.accepts_loss => self.skips_to = Some(start_offset),
            Some(from_offset) if from_offset < start_offset => {
                self.stop(Problem::Lost { partition, from_offset, until_offset: start_offset }, options);
            }
            Some(offset) => self.retry(format!("the source refuses offset {offset}, though it has it"), options),
        }
    }

    pub fn diverge(&mut self, source_offset: Option<Offset>, options: &MirrorOptions) {
        let (partition, end_offset) = (self.id.partition, self.end_offset.unwrap_or_default());
        self.stop(Problem::Truncated { partition, end_offset, source_offset }, options);
    }

    pub fn fail(&mut self, error: SourceError, options: &MirrorOptions) {
        match error {
            SourceError::Unavailable(why) => self.retry(why, options),
            SourceError::Refused(why) => self.stop(Problem::Refused(why), options),
        }
    }

    /// Notes a failure that may pass, and waits longer the longer it has lasted.
    pub fn retry(&mut self, why: String, options: &MirrorOptions) {
        let since = self.failure.take().map_or_else(Instant::now, |(since, _)| since);
        if !options.follows && since.elapsed() >= options.retry_timeout {
            return self.stop(Problem::GaveUp(why), options);
        }
        self.retry_at = Some(Instant::now() + retry_delay(since.elapsed()));
        self.failure = Some((since, why));
    }

    /// A problem of the same kind keeps its first words, or a start that keeps moving would cost a commit each time.
    fn stop(&mut self, problem: Problem, options: &MirrorOptions) {
        let is_same = |old: &Problem| std::mem::discriminant(old) == std::mem::discriminant(&problem);
        self.problem = Some(self.problem.take().filter(is_same).unwrap_or(problem));
        (self.is_confirmed, self.failure) = (false, None);
        self.retry_at = Some(Instant::now() + options.refresh_interval);
    }

    fn note_offsets(&mut self, offsets: SourceOffsets) {
        self.offsets = Some(offsets);
        let target_offset = self.target_offset.get_or_insert(offsets.stable_offset);
        // A source that is truncated beyond the copy's end may never reach the first target again.
        *target_offset = offsets.stable_offset.min(*target_offset);
    }

    /// Adds a fetch's batches to the run. Returns the memory that they take, or `None` if the cursor has not moved.
    pub fn absorb(&mut self, records: SourceRecords, now_ms: i64, options: &MirrorOptions) -> Option<usize> {
        let SourceRecords { batches: bytes, aborted, offsets } = records;
        self.note_offsets(offsets);
        let from_offset = self.next_offset()?;
        let (mut batches, mut outcome) = (Vec::new(), Ok(()));
        for batch in Batches(bytes.clone()) {
            match batch {
                Ok(batch) => batches.push(batch),
                Err(BatchError::Truncated) => {}
                Err(error) => outcome = Err(error),
            }
        }
        // A partition that has been given its start must go on from there, so that waits until there is something to
        // keep.
        if !batches.is_empty() || (self.skips_to.is_some() && !self.is_behind()) {
            let is_first = self.end_offset.is_none();
            let mut run = self.run.take().unwrap_or_else(|| self.begin_run(from_offset, now_ms));
            run.skip_to(from_offset, batches.first().map_or(now_ms, |first| first.max_timestamp_ms()));
            let (gaps_until, extended) = run.extend(&batches, aborted);
            if let Some(gaps_until) = gaps_until {
                self.note_compaction(&mut run.stored, gaps_until, now_ms);
            }
            outcome = extended.and(outcome);
            if !(is_first && outcome.is_err() && run.end_offset() == from_offset) {
                self.keep(run, offsets, now_ms);
            }
        }
        let has_moved = self.next_offset() > Some(from_offset);
        if let Err(why) = outcome {
            self.stop(Problem::unreadable(self.id.partition, self.next_offset()?, why), options);
        } else if has_moved || !self.is_behind() {
            (self.is_confirmed, self.problem, self.failure, self.retry_at) = (true, None, None, None);
        }
        if !self.is_behind() {
            self.position.caught_up_ms = now_ms;
            self.run.iter_mut().for_each(|run| run.stored.position.caught_up_ms = now_ms);
        }
        has_moved.then(|| bytes.len() + batches.len() * BATCH_OVERHEAD_BYTES)
    }

    fn begin_run(&self, first_offset: Offset, now_ms: i64) -> Run {
        let caught_up_ms = if self.end_offset.is_none() { now_ms } else { self.position.caught_up_ms };
        let stored = MirroredRun {
            topic: self.id.topic,
            position: MirrorPosition { caught_up_ms, ..self.position },
            from_offset: self.end_offset.unwrap_or_default().0,
            until_offset: self.end_offset.unwrap_or(first_offset).0,
            start_offset: self.end_offset.is_none().then_some(first_offset.0),
            leader_epoch_before: self.position.leader_epoch,
            open_before: self.open.clone(),
            open: self.open.clone(),
            ..MirroredRun::default()
        };
        Run::new(stored, self.erasures.clone())
    }

    /// A tombstone stays at the source for `delete.retention.ms` after the values that it deletes have gone. A copy
    /// that has been behind for longer may have those values, and never get the tombstone.
    fn note_compaction(&self, run: &mut MirroredRun, gaps_until: Offset, now_ms: i64) {
        run.compacted_ms = Some(now_ms);
        let behind_ms = now_ms.saturating_sub(run.position.caught_up_ms);
        if self.tombstone_retention_ms.is_some_and(|retention_ms| behind_ms > retention_ms) {
            run.position.set_tombstones_missed_until(gaps_until);
        }
    }

    fn keep(&mut self, mut run: Run, offsets: SourceOffsets, now_ms: i64) {
        if run.stored.start_offset.is_none() && run.end_offset() == run.stored.from_offset() {
            return;
        }
        (run.stored.position.source_offset, run.stored.position.seen_ms) = (offsets.stable_offset.0, now_ms);
        (self.end_offset, self.skips_to, self.position) = (Some(run.end_offset()), None, run.stored.position);
        self.open.clone_from(&run.stored.open);
        self.run = Some(run);
    }
}

/// Where the partition ends in the state, if copying has begun.
fn stored_end(state: &State, TopicIdPartition { topic, partition }: TopicIdPartition) -> Option<Offset> {
    Some(state.any_partition(topic, partition)?.end_offset()).filter(|_| state.has_mirror_begun(topic, partition))
}
