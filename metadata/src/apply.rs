use std::sync::Arc;

use siltlog_guards::Guard;

use super::fact::{Appended, Fact, Span};
use super::groups::TopicIdPartition;
use super::producer::Producer;
use super::transactions::fact::Marked;
use super::{
    Block, BlockLocation, Commit, Epoch, Extent, FormatLevel, MAX_PARTITIONS_PER_TOPIC, Marker, Partition,
    REMEMBERED_COMMITS, Session, SessionState, State, Topic, TopicConfig, Totals,
};
use crate::{Slot, TopicId};

/// A commit or checkpoint says something that cannot be so. The state that it was applied to must be thrown away.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Contradiction(pub &'static str);

impl Contradiction {
    /// The checksums hold, so this is the work of a newer Siltlog, and must never be treated as damage.
    pub const UNKNOWN_KIND: Self = Self("something of a kind that this version does not know");
}

/// What facts take from the commit around them.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub slot: Slot,
    pub time_ms: i64,
    pub records_position: u64,
}

pub(super) fn require(holds: bool, otherwise: &'static str) -> Result<(), Contradiction> {
    if holds { Ok(()) } else { Err(Contradiction(otherwise)) }
}

/// Checks that this version knows `number` as a value of the enumeration `T`.
pub(super) fn known<T: TryFrom<i32>>(number: i32) -> Result<(), Contradiction> {
    T::try_from(number).map(drop).map_err(|_| Contradiction::UNKNOWN_KIND)
}

const UNKNOWN_TOPIC: Contradiction = Contradiction("it names a topic that does not exist");

impl State {
    /// Moves on by one commit, whose riding records begin at `records_position` in its object.
    pub fn apply(&mut self, commit: &Commit, records_position: u64) -> Result<(), Contradiction> {
        require(commit.slot == self.next_slot, "it was written for another slot")?;
        let follows = commit.parent == self.last_commit || !Guard::ChecksParent.is_on();
        require(follows, "its parent is not the commit before it, as when two logs are copied into one place")?;
        let stamp = Stamp { slot: commit.slot, time_ms: commit.time_ms, records_position };
        for stored in &commit.facts {
            self.apply_fact(stored.fact.as_ref().ok_or(Contradiction::UNKNOWN_KIND)?, stamp)?;
        }
        self.follow(commit);
        Ok(())
    }

    /// Makes `commit`, whose facts have been applied, the last one.
    pub(super) fn follow(&mut self, commit: &Commit) {
        self.next_slot = commit.slot.next(commit.closes_volume);
        self.last_commit = commit.id;
        self.recent_commits.push_back((commit.slot, commit.id));
        if self.recent_commits.len() > REMEMBERED_COMMITS {
            self.recent_commits.pop_front();
        }
        self.last_commit_ms = commit.time_ms;
    }

    pub(super) fn apply_fact(&mut self, fact: &Fact, stamp: Stamp) -> Result<(), Contradiction> {
        self.epoch.has_garbage |= match fact {
            Fact::Trimmed(_) | Fact::TopicPurged(_) | Fact::Swapped(_) => true,
            Fact::Decided(decided) => {
                decided.batches.iter().any(|batch| batch.refused.is_some() || batch.repeat_of_timestamp_ms.is_some())
            }
            _ => false,
        };
        self.topics_revision += u64::from(matches!(
            fact,
            Fact::TopicCreated(_) | Fact::TopicGrown(_) | Fact::TopicDeleted(_) | Fact::TopicRestored(_)
        ));
        match fact {
            Fact::ClusterCreated(id) => require(self.cluster.replace(*id).is_none(), "it creates the cluster again")?,
            // A submission that raises the floor over its own session leaves no trace of that session.
            Fact::Decided(decided) if self.has_forgotten(Session { id: decided.session, epoch: decided.epoch }) => {}
            Fact::Decided(decided) => {
                let is_in_turn = decided.number == self.next_number(decided.session) || !Guard::TakesInTurn.is_on();
                require(is_in_turn, "it takes a submission out of turn")?;
                self.sessions
                    .insert(decided.session, SessionState { epoch: decided.epoch, next_number: decided.number + 1 });
            }
            Fact::Appended(appended) => self.append(appended, stamp)?,
            Fact::TopicCreated(created) => {
                let config = Arc::new(TopicConfig::new(created.config.clone()));
                let name = created.name.as_str().into();
                self.add_topic(Topic {
                    id: created.topic,
                    name,
                    config,
                    deleted_at_ms: None,
                    partitions: Default::default(),
                })?;
                self.grow(created.topic, created.partitions)?;
            }
            Fact::TopicGrown(grown) => self.grow(grown.topic, grown.partitions)?,
            Fact::TopicConfigured(configured) => {
                self.topic_mut(configured.topic)?.config = Arc::new(TopicConfig::new(configured.config.clone()));
            }
            Fact::Trimmed(trimmed) => self.edit(trimmed.topic, trimmed.partition, |partition| {
                let held = partition.start_offset..=partition.end_offset;
                require(held.contains(&trimmed.start_offset), "it trims to an offset outside the partition")?;
                partition.start_offset = trimmed.start_offset;
                partition.remove(0, trimmed.start_offset);
                Ok(())
            })?,
            Fact::Swapped(swapped) => {
                let blocks = swapped.catalog.open(None)?;
                for replaced in &swapped.replaced {
                    let extents = blocks.extents(&replaced.extents)?;
                    self.edit(replaced.topic, replaced.partition, |partition| partition.replace(replaced, extents))?;
                }
            }
            Fact::TopicDeleted(id) => {
                let topic = self.topic_mut(*id)?;
                require(topic.deleted_at_ms.replace(stamp.time_ms).is_none(), "it deletes a deleted topic")?;
                let name = topic.name.clone();
                self.names.remove(&name);
            }
            Fact::TopicRestored(restored) => {
                let topic = self.remove_deleted_topic(restored.topic)?;
                self.add_topic(Topic { name: restored.name.as_str().into(), deleted_at_ms: None, ..topic })?;
            }
            Fact::TopicPurged(id) => {
                self.remove_deleted_topic(*id)?;
                self.groups.purge(*id);
            }
            Fact::EpochAdvanced(epoch) => {
                require(*epoch > self.epoch.number, "it lowers the epoch")?;
                let (began_ms, closed_volume) = (stamp.time_ms, Some(stamp.slot.volume));
                self.epoch = Epoch { number: *epoch, began_ms, closed_volume, has_garbage: false };
            }
            Fact::FloorRaised(floor) => {
                require(
                    (self.floor..=self.epoch.number).contains(floor),
                    "it moves the floor down, or past the epoch",
                )?;
                self.floor = *floor;
                self.sessions = self
                    .sessions
                    .iter()
                    .filter(|(_, session)| session.epoch >= *floor)
                    .map(|(id, session)| (*id, *session))
                    .collect();
            }
            Fact::ProducersExpired(before_ms) => self.expire_producers(*before_ms, stamp.slot.volume)?,
            Fact::WriterJoined(member) => _ = self.writers.insert(member.id, Arc::new(member.clone())),
            Fact::WriterLeft(id) => {
                require(self.writers.remove(id).is_some(), "it removes a writer that is not listed")?;
                self.sequencer.take_if(|sequencer| sequencer == id);
            }
            Fact::SequencerChanged(id) => {
                require(self.lists(*id), "it names a sequencer that is not listed")?;
                self.sequencer = Some(*id);
            }
            Fact::RosterChanged(changed) => self.groups.change_roster(changed, stamp),
            Fact::OffsetsCommitted(committed) => {
                self.groups.commit(committed, stamp);
                let parts = committed.offsets.iter().map(|offset| offset.part);
                self.transactions.supersede(&committed.group, parts, committed.producer_id);
            }
            Fact::OffsetsDeleted(deleted) => {
                self.groups.delete_offsets(deleted, stamp);
                self.transactions.supersede(&deleted.group, deleted.parts.iter().copied(), None);
            }
            Fact::OffsetsLost(lost) => self.groups.lose(lost, stamp)?,
            Fact::LossesCleared(cleared) => self.groups.clear_losses(cleared)?,
            Fact::HoldChanged(changed) => self.groups.change_hold(changed, stamp),
            Fact::GroupDeleted(name) => {
                self.groups.delete(name)?;
                self.transactions.delete_group(name);
            }
            Fact::TransactorChanged(changed) => self.transactions.change(changed, stamp)?,
            Fact::TransactionGrown(grown) => {
                self.transactions.grow(grown, stamp)?;
                if let Some(group) = grown.group.as_ref().filter(|_| !grown.offsets.is_empty()) {
                    self.groups.open(group, stamp.time_ms);
                }
            }
            Fact::Marked(marked) => self.mark(marked, stamp)?,
            Fact::TransactorsExpired(before_ms) => self.transactions.expire(*before_ms),
            Fact::TicketTaken(stub) => self.stubs.keep(stub.clone())?,
            Fact::StubsExpired(before_ms) => self.stubs.expire(*before_ms),
            Fact::PepperChosen(pepper) => self.access.choose_pepper(pepper)?,
            Fact::UserChanged(user) => self.access.put_user(user)?,
            Fact::UserDeleted(name) => self.access.delete_user(name)?,
            Fact::AclsAdded(added) => self.access.add_acls(&added.acls)?,
            Fact::AclsRemoved(removed) => self.access.remove_acls(&removed.acls)?,
            Fact::FormatLevelRaised(level) => self.raise_level(FormatLevel(*level))?,
            Fact::TimesClamped(now_ms) => self.clamp_times(*now_ms),
        }
        Ok(())
    }

    fn append(&mut self, appended: &Appended, stamp: Stamp) -> Result<(), Contradiction> {
        let home = match appended.rides_at {
            Some(position) => {
                BlockLocation::Commit { slot: stamp.slot, position: stamp.records_position.saturating_add(position) }
            }
            None => BlockLocation::Object { epoch: appended.epoch },
        };
        for stored in &appended.blocks {
            let (position, size_bytes, crc32c) = (stored.position, stored.size_bytes, stored.crc32c);
            let home = home.clone();
            let block =
                Arc::new(Block { segment: appended.segment, position, size_bytes, plain_bytes: None, crc32c, home });
            for appended in &stored.extents {
                let extent = Extent::fresh(&appended.span, block.clone(), stamp.time_ms)?;
                self.edit(appended.topic, appended.partition, |partition| {
                    let adjoins = extent.offsets.start == partition.end_offset;
                    require(adjoins, "it leaves a gap or an overlap in a partition's offsets")?;
                    partition.append(extent);
                    for batch in &appended.sequenced {
                        let producer = Arc::make_mut(partition.producers.entry(batch.producer_id).or_default());
                        producer.remember(*batch);
                        (producer.last_write_ms, producer.last_write_volume) = (stamp.time_ms, stamp.slot.volume);
                        if batch.is_transactional {
                            partition.keep_open(batch.producer_id, batch.base_offset, batch.record_count.into());
                        }
                    }
                    Ok(())
                })?;
                let part = TopicIdPartition { topic: appended.topic, partition: appended.partition };
                for batch in appended.sequenced.iter().filter(|batch| batch.is_transactional) {
                    self.transactions.enlist(batch.producer_id, part, stamp)?;
                }
            }
        }
        Ok(())
    }

    fn mark(&mut self, marked: &Marked, stamp: Stamp) -> Result<(), Contradiction> {
        let (producer_id, producer_epoch) = (marked.producer.producer_id, marked.producer.epoch);
        let marker = Marker { producer_id, producer_epoch, commits: marked.commits, time_ms: stamp.time_ms };
        let block = marker.block();
        marked.places.iter().try_for_each(|place| {
            self.edit(place.part.topic, place.part.partition, |partition| {
                require(place.offset == partition.end_offset, "it puts a marker elsewhere than at a partition's end")?;
                partition.mark(marker, block.clone());
                Ok(())
            })
        })
    }

    /// The volume is a second opinion: one node's clock running a day ahead must not make us forget busy producers.
    fn expire_producers(&mut self, before_ms: i64, volume: u64) -> Result<(), Contradiction> {
        let is_idle = |producer: &Producer| producer.last_write_ms < before_ms && producer.last_write_volume < volume;
        for topic in self.topics.clone().values() {
            for (index, partition) in topic.partitions() {
                let idle = partition.producers.iter().filter(|(_, producer)| is_idle(producer));
                for (id, _) in idle.filter(|(id, _)| partition.open_transaction(**id).is_none()) {
                    self.partition_mut(topic.id, index)?.producers.remove(id);
                    self.producer_count -= 1;
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_topic(&mut self, topic: Topic) -> Result<(), Contradiction> {
        if topic.deleted_at_ms.is_none() {
            require(self.names.insert(topic.name.clone(), topic.id).is_none(), "it gives two topics one name")?;
        }
        self.partition_count += u64::from(topic.partition_count());
        self.extent_count += extent_count(&topic);
        self.fresh_count += fresh_count(&topic);
        self.producer_count += producer_count(&topic);
        require(self.topics.insert(topic.id, Arc::new(topic)).is_none(), "it gives two topics one id")
    }

    fn remove_deleted_topic(&mut self, id: TopicId) -> Result<Topic, Contradiction> {
        let topic = self.topics.remove(&id).ok_or(UNKNOWN_TOPIC)?;
        require(topic.deleted_at_ms.is_some(), "it restores or purges a live topic")?;
        self.partition_count -= u64::from(topic.partition_count());
        self.extent_count -= extent_count(&topic);
        self.fresh_count -= fresh_count(&topic);
        self.producer_count -= producer_count(&topic);
        Ok(Arc::unwrap_or_clone(topic))
    }

    fn grow(&mut self, id: TopicId, partitions: u32) -> Result<(), Contradiction> {
        let topic = self.topic_mut(id)?;
        let had = topic.partition_count();
        require(
            (had + 1..=MAX_PARTITIONS_PER_TOPIC).contains(&partitions),
            "it gives a topic too few or too many partitions",
        )?;
        topic.partitions.extend(std::iter::repeat_n(Arc::default(), (partitions - had) as usize));
        self.partition_count += u64::from(partitions - had);
        Ok(())
    }

    /// Changes a partition's extents or producers, and keeps the counts of them.
    fn edit(
        &mut self,
        topic: TopicId,
        index: u32,
        change: impl FnOnce(&mut Partition) -> Result<(), Contradiction>,
    ) -> Result<(), Contradiction> {
        let partition = self.partition_mut(topic, index)?;
        let counts = |partition: &Partition| {
            [partition.extents.len() as u64, partition.fresh_count, partition.producers.len() as u64]
        };
        let before = counts(partition);
        change(partition)?;
        let after = counts(partition);
        self.extent_count = self.extent_count + after[0] - before[0];
        self.fresh_count = self.fresh_count + after[1] - before[1];
        self.producer_count = self.producer_count + after[2] - before[2];
        Ok(())
    }

    fn topic_mut(&mut self, id: TopicId) -> Result<&mut Topic, Contradiction> {
        self.topics.get_mut(&id).map(Arc::make_mut).ok_or(UNKNOWN_TOPIC)
    }

    pub(super) fn partition_mut(&mut self, topic: TopicId, index: u32) -> Result<&mut Partition, Contradiction> {
        let partition = self.topic_mut(topic)?.partitions.get_mut(index as usize);
        partition.map(Arc::make_mut).ok_or(Contradiction("it names a partition that does not exist"))
    }
}

fn extent_count(topic: &Topic) -> u64 {
    topic.partitions.iter().map(|partition| partition.extents.len() as u64).sum()
}

fn fresh_count(topic: &Topic) -> u64 {
    topic.partitions.iter().map(|partition| partition.fresh_count).sum()
}

fn producer_count(topic: &Topic) -> u64 {
    topic.partitions.iter().map(|partition| partition.producers.len() as u64).sum()
}

impl Extent {
    fn fresh(span: &Span, block: Arc<Block>, written_ms: i64) -> Result<Self, Contradiction> {
        let (records, size_bytes) = (span.offset_count.into(), span.size_bytes.into());
        let (offsets, bytes) = block.place(span.base_offset, records, span.position, span.size_bytes)?;
        Ok(Self {
            offsets,
            height: 0,
            block,
            bytes,
            min_timestamp_ms: span.min_timestamp_ms,
            max_timestamp_ms: span.max_timestamp_ms,
            written_ms,
            tombstones_since_ms: None,
            aborts: None,
            totals: Totals { records, hidden: 0, batch_bytes: size_bytes, stored_bytes: size_bytes },
        })
    }
}
