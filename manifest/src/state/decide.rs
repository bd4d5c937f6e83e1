use super::apply::Stamp;
use super::fact::{Decided, Fact, StoredFact, TopicConfigured, TopicCreated, TopicGrown, TopicRestored, Trimmed};
use super::{Refusal, Request, State, Submission, append};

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
            request => draft.effects(request),
        };
        match effects {
            Ok(effects) => facts.extend(effects),
            Err(refusal) => decided.refused = Some(refusal.into()),
        }
        facts.push(Fact::Decided(decided));
    }
    let volume_commits = turn.volume_commits.max(state.extent_count / EXTENTS_PER_COMMIT);
    let closes_volume = !facts.is_empty() && state.next_slot.index + 1 >= volume_commits;
    if closes_volume {
        facts.push(Fact::ProducersExpired(turn.now_ms - PRODUCER_EXPIRY_MS));
    }
    Decision { facts: facts.into_iter().map(|fact| StoredFact { fact: Some(fact) }).collect(), closes_volume }
}

impl State {
    /// What `request` would change here, which may be nothing. Appends are judged batch by batch, and not here.
    pub fn effects(&self, request: &Request) -> Result<Vec<Fact>, Refusal> {
        let live = |topic| self.topic(topic).ok_or(Refusal::NoSuchTopic);
        let mut facts = Vec::new();
        match *request {
            Request::Append(_) => {}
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
            Request::Trim { topic, ref before } => {
                let current = live(topic)?;
                let mut starts = std::collections::BTreeMap::new();
                for &(index, offset) in before {
                    let partition = current.partition(index).ok_or(Refusal::NoSuchPartition)?;
                    if offset > partition.end_offset {
                        return Err(Refusal::OffsetOutOfRange);
                    }
                    if offset > *starts.get(&index).unwrap_or(&partition.start_offset) {
                        starts.insert(index, offset);
                    }
                }
                let trimmed = |(partition, start_offset)| Fact::Trimmed(Trimmed { topic, partition, start_offset });
                facts.extend(starts.into_iter().map(trimmed));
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
            Request::AdvanceEpoch => facts.push(Fact::EpochAdvanced(self.epoch + 1)),
            Request::RaiseFloor(floor) if floor > self.epoch => return Err(Refusal::Changed),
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
