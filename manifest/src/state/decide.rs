use std::collections::{BTreeMap, BTreeSet};

use super::apply::Stamp;
use super::fact::{Decided, Fact, StoredFact, TopicConfigured, TopicCreated, TopicGrown, TopicRestored, Trimmed};
use super::{Refusal, Request, State, Submission, Topic, append, swap};

pub const MAX_TOPICS: usize = 100_000;
pub const MAX_PARTITIONS_PER_TOPIC: u32 = 100_000;
pub const MAX_PARTITIONS: u64 = 1_000_000;

/// Kafka's `producer.id.expiration.ms`.
const PRODUCER_EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// A volume has at least one commit for this many extents of the state. Otherwise the bytes written as checkpoints
/// would grow with the square of the log's length.
const EXTENTS_PER_COMMIT: u64 = 200;

/// What the committer brings to a decision.
#[derive(Debug, Clone, Copy)]
pub struct Turn {
    pub now_ms: i64,
    /// The least number of commits in a volume.
    pub volume_commits: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// Empty if there is nothing to commit.
    pub facts: Vec<StoredFact>,
    pub closes_volume: bool,
}

/// Works out the next commit. Each submission sees the effects of those before it.
pub fn decide(state: &State, submissions: &[Submission], turn: Turn) -> Decision {
    let stamp = Stamp { slot: state.next_slot, time_ms: turn.now_ms, records_position: 0 };
    let mut draft = state.clone();
    let mut facts = Vec::new();
    let mut settled = 0;
    for submission in submissions {
        for fact in &facts[settled..] {
            draft.apply_fact(fact, stamp).expect("about to commit a fact that contradicts the state");
        }
        settled = facts.len();
        let Submission { session, number, .. } = *submission;
        // Below the floor, the session's objects may have been collected. Out of turn, it is a repeat or has overtaken.
        if session.epoch < draft.floor || number != draft.next_number(session.id) {
            continue;
        }
        let mut decided = Decided { session: session.id, epoch: session.epoch, number, ..Decided::default() };
        let effects = match &*submission.request {
            Request::Append(segment) => Ok(append::decide(&draft, submission, segment, &mut decided.batches)),
            _ if submission.in_doubt => Err(Refusal::OutcomeUnknown),
            Request::Swap(swap) => swap::decide(&draft, swap, &mut decided.left_out),
            request => draft.effects(request),
        };
        match effects {
            Ok(effects) => facts.extend(effects),
            Err(refusal) => decided.refused = Some(refusal.into()),
        }
        facts.push(Fact::Decided(decided));
    }
    let volume_commits = turn.volume_commits.max(state.extent_count / EXTENTS_PER_COMMIT);
    // The checkpoint tells the collector what was dead when the epoch began, and lets it retire the commits before.
    let begins_epoch = facts.iter().any(|fact| matches!(fact, Fact::EpochAdvanced(_)));
    let closes_volume = begins_epoch || (!facts.is_empty() && state.next_slot.index + 1 >= volume_commits);
    if closes_volume {
        facts.push(Fact::ProducersExpired(turn.now_ms - PRODUCER_EXPIRY_MS));
    }
    Decision { facts: facts.into_iter().map(|fact| StoredFact { fact: Some(fact) }).collect(), closes_volume }
}

impl State {
    /// What `request` would change here, which may be nothing. Appends and swaps are judged part by part, and not here.
    pub fn effects(&self, request: &Request) -> Result<Vec<Fact>, Refusal> {
        let live = |topic| self.topic(topic).ok_or(Refusal::NoSuchTopic);
        let mut facts = Vec::new();
        match *request {
            Request::Append(_) | Request::Swap(_) => {}
            Request::CreateCluster(id) => facts.extend(self.cluster.is_none().then_some(Fact::ClusterCreated(id))),
            Request::CreateTopic { topic, ref name, partitions, ref config } => {
                if self.names.contains_key(name.as_str()) || self.topics.contains_key(&topic) {
                    return Err(Refusal::TopicExists);
                }
                if self.topics.len() >= MAX_TOPICS {
                    return Err(Refusal::TooManyTopics);
                }
                self.allow_growth(0, partitions)?;
                facts.push(Fact::TopicCreated(TopicCreated {
                    topic,
                    name: name.clone(),
                    partitions,
                    config: config.clone(),
                }));
            }
            Request::AlterTopic { topic, partitions, ref config } => {
                let current = live(topic)?;
                if let Some(partitions) = partitions {
                    self.allow_growth(current.partition_count(), partitions)?;
                    facts.push(Fact::TopicGrown(TopicGrown { topic, partitions }));
                }
                match config {
                    Some([old, _]) if old != current.config.overrides() => return Err(Refusal::Changed),
                    Some([old, new]) if old != new => {
                        facts.push(Fact::TopicConfigured(TopicConfigured { topic, config: new.clone() }))
                    }
                    _ => {}
                }
            }
            Request::Trim { topic, ref before } => facts = trims(live(topic)?, before)?,
            Request::Expire(ref expiries) => {
                let mut seen = BTreeSet::new();
                for expiry in expiries.iter().filter(|expiry| seen.insert(expiry.topic)) {
                    if let Some(topic) = self.topics.get(&expiry.topic).filter(|topic| topic.config == expiry.config) {
                        facts.extend(trims(topic, &expiry.before)?);
                    }
                }
            }
            Request::PurgeTopic { topic, deleted_at_ms } => {
                if self.topics.get(&topic).is_none_or(|topic| topic.deleted_at_ms != Some(deleted_at_ms)) {
                    return Err(Refusal::Changed);
                }
                facts.push(Fact::TopicPurged(topic));
            }
            Request::DeleteTopic { topic, purge } => {
                if self.topic(topic).is_some() {
                    facts.push(Fact::TopicDeleted(topic));
                } else if !(purge && self.topics.contains_key(&topic)) {
                    return Err(Refusal::NoSuchTopic);
                }
                facts.extend(purge.then_some(Fact::TopicPurged(topic)));
            }
            Request::RestoreTopic { topic, ref name } => {
                if self.topics.get(&topic).is_none_or(|topic| topic.deleted_at_ms.is_none()) {
                    return Err(Refusal::NoSuchTopic);
                }
                if self.names.contains_key(name.as_str()) {
                    return Err(Refusal::TopicExists);
                }
                facts.push(Fact::TopicRestored(TopicRestored { topic, name: name.clone() }));
            }
            Request::AdvanceEpoch => facts.push(Fact::EpochAdvanced(self.epoch.number + 1)),
            Request::RaiseFloor(floor) if floor > self.epoch.number => return Err(Refusal::Changed),
            Request::RaiseFloor(floor) => facts.extend((floor > self.floor).then_some(Fact::FloorRaised(floor))),
        }
        Ok(facts)
    }

    fn allow_growth(&self, from: u32, to: u32) -> Result<(), Refusal> {
        if to <= from {
            Err(Refusal::PartitionsNotMore)
        } else if to > MAX_PARTITIONS_PER_TOPIC || self.partition_count + u64::from(to - from) > MAX_PARTITIONS {
            Err(Refusal::TooManyPartitions)
        } else {
            Ok(())
        }
    }
}

fn trims(topic: &Topic, before: &[(u32, i64)]) -> Result<Vec<Fact>, Refusal> {
    let mut starts = BTreeMap::new();
    for &(index, offset) in before {
        let partition = topic.partition(index).ok_or(Refusal::NoSuchPartition)?;
        if offset > partition.end_offset {
            return Err(Refusal::OffsetOutOfRange);
        }
        if offset > *starts.get(&index).unwrap_or(&partition.start_offset) {
            starts.insert(index, offset);
        }
    }
    let trimmed = |(partition, start_offset)| Fact::Trimmed(Trimmed { topic: topic.id, partition, start_offset });
    Ok(starts.into_iter().map(trimmed).collect())
}
