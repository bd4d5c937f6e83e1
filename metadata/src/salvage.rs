//! Goes on past commits that cannot be read. What those did is inferred from the commits after them where that can be
//! done, and the offsets that they gave out become gaps.

use std::ops::Range;
use std::sync::Arc;

use super::access::Acls;
use super::apply::Stamp;
use super::fact::{Appended, Fact, Swapped, TopicCreated, TopicGrown, TopicRestored};
use super::groups::TopicIdPartition;
use super::transactions::fact::{Marked, MarkerPlace, TransactorChanged};
use super::transactions::{
    MAX_TIMEOUT_MS, ProducerIdAndEpoch, TransactionMetadata, TransactionState, TransactionStatus,
};
use super::{Commit, Contradiction, Epoch, FormatLevel, SessionState, State};
use crate::{ClusterId, Slot, TopicId};

/// A state that is being put together from a damaged chain.
pub struct Salvage {
    state: State,
    /// Offsets that a lost commit gave out, and whose records no later commit has pointed at.
    gaps: Vec<(TopicIdPartition, Range<i64>)>,
    notes: Vec<String>,
    /// The transactional ids whose open transaction may or may not have ended in a lost commit.
    undecided: Vec<Arc<str>>,
    has_lost: bool,
}

pub struct Salvaged {
    /// It ends a volume, so that it can be stored as a checkpoint.
    pub state: State,
    pub gaps: Vec<(TopicIdPartition, Range<i64>)>,
    /// What else had to be assumed or left out, for the operator.
    pub notes: Vec<String>,
}

impl Salvage {
    pub fn new(state: State) -> Self {
        Self { state, gaps: Vec::new(), notes: Vec::new(), undecided: Vec::new(), has_lost: false }
    }

    /// Passes over a lost commit. `later` are the commits after it that can be read.
    pub fn skip<'a>(&mut self, later: impl Iterator<Item = &'a Commit> + Clone) {
        self.has_lost = true;
        for open in Vec::from_iter(self.state.open_transactions().cloned()) {
            let mut facts = later.clone().flat_map(Commit::known_facts);
            match facts.find_map(|fact| is_still_open(&open, fact)) {
                Some(true) => {}
                Some(false) => self.abort(&open, open.status.producer),
                None => self.undecided.push(open.id),
            }
        }
    }

    /// Takes the next commit that can be read, which is stamped with `level`.
    pub fn apply(&mut self, commit: &Commit, records_position: u64, level: FormatLevel) {
        let stamp = Stamp { slot: commit.slot, time_ms: commit.time_ms, records_position };
        for fact in commit.known_facts().flat_map(split) {
            if self.has_lost {
                self.prepare(&fact, stamp);
            }
            match (self.try_apply(&fact, stamp), &fact) {
                (Ok(()), Fact::Swapped(swapped)) => self.close_gaps(swapped),
                // The list of writers mends itself once nodes run.
                (Ok(()), _) | (Err(_), Fact::WriterLeft(_) | Fact::SequencerChanged(_)) => {}
                (Err(why), _) => self.notes.push(format!("a change in a later commit is left out, because {why}")),
            }
        }
        self.state.format_level = self.state.format_level.max(level);
        self.state.follow(commit);
    }

    /// Ends the state with `volume`. It gets `spare_cluster` as its id if the first commit is lost.
    pub fn finish(mut self, volume: u64, spare_cluster: ClusterId) -> Salvaged {
        for id in std::mem::take(&mut self.undecided) {
            if let Some(open) = self.state.transaction(&id).filter(|one| one.is_open()).cloned() {
                // If it had not ended, its producer must not go on to commit the rest of it.
                let producer = open.status.producer;
                self.abort(&open, ProducerIdAndEpoch { epoch: producer.epoch + 1, ..producer });
            }
        }
        self.state.cluster.get_or_insert(spare_cluster);
        self.state.next_slot = Slot { volume: volume + 1, index: 0 };
        // A running process numbers its submissions on from the lost ones, so it must start a new session. Its own may be
        // of an epoch that a lost commit began.
        let (number, began_ms) = (self.state.epoch.number + 2, self.state.last_commit_ms);
        self.state.epoch = Epoch { number, began_ms, closed_volume: Some(volume), has_garbage: true };
        self.state.floor = number;
        self.state.sessions.clear();
        let retained = |(part, offsets): (TopicIdPartition, Range<i64>)| {
            let start_offset = self.state.any_partition(part.topic, part.partition)?.start_offset;
            Some((part, offsets.start.max(start_offset)..offsets.end)).filter(|(_, offsets)| !offsets.is_empty())
        };
        self.notes.dedup();
        Salvaged { gaps: self.gaps.into_iter().filter_map(retained).collect(), state: self.state, notes: self.notes }
    }

    /// A fact that fails leaves the state as it was.
    fn try_apply(&mut self, fact: &Fact, stamp: Stamp) -> Result<(), Contradiction> {
        let mut next = self.state.clone();
        next.apply_fact(fact, stamp)?;
        self.state = next;
        Ok(())
    }

    /// Applies what a lost commit must have done, unless the state shows that it has been done.
    fn assume(&mut self, fact: Fact, stamp: Stamp) {
        let _ = self.try_apply(&fact, stamp);
    }

    /// Makes true what `fact` takes for granted.
    fn prepare(&mut self, fact: &Fact, stamp: Stamp) {
        match fact {
            Fact::Decided(decided) => {
                let session = SessionState { epoch: decided.epoch, next_number: decided.number };
                if decided.epoch >= self.state.floor {
                    self.state.sessions.insert(decided.session, session);
                }
                self.state.epoch.number = self.state.epoch.number.max(decided.epoch);
            }
            Fact::FloorRaised(floor) => self.state.epoch.number = self.state.epoch.number.max(*floor),
            Fact::Appended(appended) => self.prepare_append(appended, stamp),
            Fact::Marked(marked) => marked.places.iter().for_each(|place| self.reach(place.part, place.offset, stamp)),
            Fact::Trimmed(trimmed) => self.reach(
                TopicIdPartition { topic: trimmed.topic, partition: trimmed.partition },
                trimmed.start_offset,
                stamp,
            ),
            Fact::Swapped(swapped) => swapped.replaced.iter().for_each(|one| {
                self.reach(
                    TopicIdPartition { topic: one.topic, partition: one.partition },
                    one.until_offset.max(one.gaps_until),
                    stamp,
                )
            }),
            // A group has read these offsets, and would pass over new records that were given them again.
            Fact::OffsetsCommitted(committed) => committed.offsets.iter().for_each(|read| {
                let partition = self.state.any_partition(read.part.topic, read.part.partition);
                let end_offset = partition.map_or(0, |partition| partition.end_offset);
                let is_plausible = read.offset <= end_offset.saturating_add(u32::MAX.into());
                self.reach(read.part, if is_plausible { read.offset } else { 0 }, stamp)
            }),
            Fact::TopicCreated(TopicCreated { name, .. }) => self.free_name(name, stamp),
            Fact::TopicRestored(TopicRestored { topic, name }) => {
                self.ensure_topic(*topic, stamp);
                self.assume(Fact::TopicDeleted(*topic), stamp);
                self.free_name(name, stamp);
            }
            Fact::TopicPurged(topic) => self.assume(Fact::TopicDeleted(*topic), stamp),
            Fact::TopicGrown(TopicGrown { topic, .. }) | Fact::TopicDeleted(topic) => self.ensure_topic(*topic, stamp),
            Fact::TopicConfigured(configured) => self.ensure_topic(configured.topic, stamp),
            Fact::TransactorChanged(changed) => {
                self.state.transactions.release_producer(changed.standing.producer.producer_id, &changed.id)
            }
            _ => {}
        }
    }

    fn prepare_append(&mut self, appended: &Appended, stamp: Stamp) {
        let mut seen = std::collections::BTreeSet::new();
        for extent in appended.blocks.iter().flat_map(|block| &block.extents) {
            let part = TopicIdPartition { topic: extent.topic, partition: extent.partition };
            if seen.insert(part) {
                self.reach(part, extent.span.base_offset, stamp);
            }
            // Only a live topic takes records, and a deleted one would be purged with them.
            if self.state.topic(part.topic).is_none() {
                let name = recovered_name(part.topic);
                self.notes.push(format!("a topic was restored in the lost commit, and is now named {name:?}"));
                self.assume(Fact::TopicRestored(TopicRestored { topic: part.topic, name }), stamp);
            }
            for batch in extent.sequenced.iter().filter(|batch| batch.is_transactional) {
                if self.state.transaction_of(batch.producer_id).is_none() {
                    let producer = ProducerIdAndEpoch { producer_id: batch.producer_id, epoch: batch.producer_epoch };
                    let standing =
                        TransactionStatus { producer, timeout_ms: MAX_TIMEOUT_MS, ..TransactionStatus::default() };
                    let id = format!("recovered-{}", batch.producer_id);
                    self.assume(Fact::TransactorChanged(TransactorChanged { id, standing }), stamp);
                }
            }
        }
    }

    /// Makes the partition exist, and end no earlier than `offset`.
    fn reach(&mut self, part: TopicIdPartition, offset: i64, stamp: Stamp) {
        self.ensure_topic(part.topic, stamp);
        if self.state.any_partition(part.topic, part.partition).is_none() {
            let grown = TopicGrown { topic: part.topic, partitions: part.partition.saturating_add(1) };
            self.assume(Fact::TopicGrown(grown), stamp);
        }
        if let Ok(partition) = self.state.partition_mut(part.topic, part.partition)
            && partition.end_offset < offset
        {
            self.gaps.push((part, partition.end_offset..offset));
            (partition.end_offset, partition.gaps_until) = (offset, offset);
        }
    }

    fn ensure_topic(&mut self, topic: TopicId, stamp: Stamp) {
        if self.state.any_topic(topic).is_none() {
            let name = recovered_name(topic);
            self.notes.push(format!(
                "a topic's name and settings were in the lost commit, so it is now named {name:?}; `siltlog topic delete` \
                 and `siltlog topic restore --as` rename it"
            ));
            self.assume(
                Fact::TopicCreated(TopicCreated { topic, name, partitions: 1, config: Default::default() }),
                stamp,
            );
        }
    }

    /// A topic that has the name must have been deleted in a lost commit.
    fn free_name(&mut self, name: &str, stamp: Stamp) {
        if let Some(topic) = self.state.topic_named(name) {
            self.assume(Fact::TopicDeleted(topic.id), stamp);
        }
    }

    /// Left open, its records would share the outcome of the producer's next transaction. The id belongs to `producer`
    /// afterwards.
    fn abort(&mut self, open: &TransactionMetadata, producer: ProducerIdAndEpoch) {
        let stamp = Stamp { slot: self.state.next_slot, time_ms: self.state.last_commit_ms, records_position: 0 };
        let place = |part: TopicIdPartition| {
            Some(MarkerPlace { part, offset: self.state.any_partition(part.topic, part.partition)?.end_offset })
        };
        let places = open.partitions().filter_map(place).collect();
        self.assume(Fact::Marked(Marked { producer, commits: false, places }), stamp);
        let standing = TransactionStatus {
            producer,
            previous: None,
            stage: TransactionState::CompleteAbort.into(),
            ..open.status
        };
        self.assume(Fact::TransactorChanged(TransactorChanged { id: open.id.to_string(), standing }), stamp);
        self.notes.push(format!(
            "a transaction of {:?} may have ended in the lost commit, and counts as aborted; consumers of uncommitted records still \
             get its records",
            open.id
        ));
    }

    /// A compactor that knew the lost commit has copied these offsets' records, so they are not lost.
    fn close_gaps(&mut self, swapped: &Swapped) {
        for one in &swapped.replaced {
            let copied = TopicIdPartition { topic: one.topic, partition: one.partition };
            let rest = |(part, gap): (TopicIdPartition, Range<i64>)| {
                let (from, until) =
                    if part == copied { (one.from_offset, one.until_offset) } else { (i64::MIN, i64::MIN) };
                [(part, gap.start..gap.end.min(from)), (part, gap.start.max(until)..gap.end)]
            };
            self.gaps = self.gaps.drain(..).flat_map(rest).filter(|(_, gap)| !gap.is_empty()).collect();
        }
    }
}

/// Whether a later fact shows that `open` outlasted a lost commit, or that it did not. `None` if it shows neither.
fn is_still_open(open: &TransactionMetadata, fact: &Fact) -> Option<bool> {
    let producer = open.status.producer;
    match fact {
        Fact::Marked(marked) if marked.producer.producer_id == producer.producer_id => {
            Some(open.partitions().all(|part| marked.places.iter().any(|place| place.part == part)))
        }
        // No transaction ends without its markers before this, and none is given a partition twice.
        Fact::TransactorChanged(changed) if *changed.id == *open.id => Some(open.partitions().next().is_none()),
        Fact::TransactionGrown(grown) if *grown.id == *open.id => {
            open.partitions().any(|part| grown.parts.contains(&part)).then_some(false)
        }
        Fact::Appended(appended) => {
            let mut batches = appended.blocks.iter().flat_map(|block| &block.extents).flat_map(|one| &one.sequenced);
            batches
                .any(|one| one.producer_id == producer.producer_id && one.producer_epoch != producer.epoch)
                .then_some(false)
        }
        _ => None,
    }
}

/// Takes a fact apart where its parts stand alone, so that one which no longer fits does not take the others with it.
fn split(fact: &Fact) -> Vec<Fact> {
    match fact {
        Fact::Swapped(Swapped { catalog, replaced }) => Vec::from_iter(
            replaced.iter().map(|one| Fact::Swapped(Swapped { catalog: catalog.clone(), replaced: vec![one.clone()] })),
        ),
        Fact::AclsRemoved(Acls { acls }) => {
            Vec::from_iter(acls.iter().map(|acl| Fact::AclsRemoved(Acls { acls: vec![acl.clone()] })))
        }
        fact => vec![fact.clone()],
    }
}

fn recovered_name(topic: TopicId) -> String {
    format!("recovered-{:032x}", u128::from(topic))
}
