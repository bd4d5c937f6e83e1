use std::collections::{BTreeMap, BTreeSet};

use siltlog_guards::Guard;

use super::apply::Stamp;
use super::fact::{Fact, StoredFact, TopicConfigured, TopicCreated, TopicGrown, TopicRestored};
use super::{Decided, FormatLevel, NodeInfo, Refusal, Request, Session, State, Submission, append, swap};
use crate::SessionId;

pub const MAX_TOPICS: usize = 100_000;
pub const MAX_PARTITIONS_PER_TOPIC: u32 = 100_000;
pub const MAX_PARTITIONS: u64 = 1_000_000;
/// The default of [`Turn::max_producers`].
pub const MAX_PRODUCERS: u64 = 2_000_000;

/// Kafka's `producer.id.expiration.ms`.
pub const PRODUCER_EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// A volume has at least one commit for this many extents, partitions and stubs of the state. Otherwise the bytes written
/// as checkpoints would grow with the square of the log's length.
const EXTENTS_PER_COMMIT: u64 = 200;
/// The same for producers, groups' offsets, transactional ids, users and ACLs. Each takes several times the bytes of an
/// extent, and sealing and paging never take them out of the state.
const ENTRIES_PER_COMMIT: u64 = 25;
/// About what one such entry takes in memory, for the parts of the state that count only their bytes.
const ENTRY_BYTES: u64 = 256;

/// What the committer brings to a decision.
#[derive(Debug, Clone, Copy)]
pub struct CommitContext<'a> {
    /// The commit's time.
    pub now_ms: i64,
    /// What idempotency keys and producers expire by. It is earlier while the committer's clocks disagree.
    pub removal_ms: i64,
    /// The least number of commits in a volume.
    pub volume_commits: u64,
    /// Past this [`State::producer_count`], a partition takes no producer that it does not know.
    pub max_producers: u64,
    pub claim: Option<Claim<'a>>,
}

/// The committer takes the role of sequencer.
#[derive(Debug, Clone, Copy)]
pub struct Claim<'a> {
    pub claimant: &'a NodeInfo,
    /// Whether the present sequencer is also taken off the list of writers.
    pub evicts: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// Empty if there is nothing to commit.
    pub facts: Vec<StoredFact>,
    pub closes_volume: bool,
}

/// Works out the next commit. Each submission sees the effects of those before it.
pub fn decide(state: &State, submissions: &[Submission], turn: CommitContext<'_>) -> Decision {
    let stamp = Stamp { slot: state.next_slot, time_ms: turn.now_ms, records_position: 0 };
    let mut draft = state.clone();
    let mut facts = turn.claim.map(|claim| claim.facts(state)).unwrap_or_default();
    // Appends in a row see each other through these two, which is much cheaper than applying each to the draft.
    let (mut partitions, mut numbers) = (append::Drafts::default(), BTreeMap::<SessionId, u64>::new());
    let (mut settled, mut is_plain) = (0, true);
    for submission in submissions {
        let is_append = matches!(*submission.request, Request::Append(_));
        if !(is_append && is_plain) {
            drop(partitions);
            for fact in &facts[settled..] {
                draft.apply_fact(fact, stamp).expect("about to commit a fact that contradicts the state");
            }
            (settled, partitions, numbers) = (facts.len(), append::Drafts::default(), BTreeMap::new());
        }
        is_plain = matches!(&*submission.request, Request::Append(segment) if segment.idempotent_appends.is_empty());
        let Submission { session: session @ Session { id, epoch }, number, .. } = *submission;
        let next_number = numbers.entry(id).or_insert_with(|| draft.next_number(id));
        // Below the floor, the session's objects may have been collected. Out of turn, it is a repeat or has overtaken.
        if draft.has_forgotten(session) || (number != *next_number && Guard::TakesInTurn.is_on()) {
            continue;
        }
        *next_number = number + 1;
        let mut decided = Decided { session: id, epoch, number, ..Decided::default() };
        let effects = match &*submission.request {
            request if request.required_level() > draft.format_level => Err(Refusal::NeedsUpgrade),
            Request::Append(segment) => {
                Ok(append::decide(&draft, &mut partitions, submission, segment, turn, &mut decided.batches))
            }
            _ if submission.in_doubt => Err(Refusal::OutcomeUnknown),
            // By the committer's time: the submitter's may be from long before the times that it would change.
            Request::ClampTimes => {
                Ok(Vec::from_iter(draft.has_future_times(turn.now_ms).then_some(Fact::TimesClamped(turn.now_ms))))
            }
            Request::Swap(swap) => swap::decide(&draft, swap, &mut decided.left_out),
            Request::Transaction(request) => draft.decide_transaction(request).map(|ruling| {
                decided.producer = Some(ruling.producer);
                ruling.facts
            }),
            request => draft.effects(request),
        };
        match effects {
            Ok(effects) => facts.extend(effects),
            Err(refusal) => decided.refused = Some(refusal.into()),
        }
        facts.push(Fact::Decided(decided));
    }
    if !facts.is_empty() {
        facts.extend(state.stubs.due_expiry(turn.removal_ms));
    }
    let volume_commits = turn.volume_commits.max(state.commits_per_checkpoint());
    // The checkpoint tells the collector what was dead when the epoch began, and lets it retire the commits before.
    let begins_epoch = facts.iter().any(|fact| matches!(fact, Fact::EpochAdvanced(_)));
    let closes_volume = begins_epoch || (!facts.is_empty() && state.next_slot.index + 1 >= volume_commits);
    if closes_volume {
        facts.push(Fact::ProducersExpired(turn.removal_ms - PRODUCER_EXPIRY_MS));
    }
    Decision { facts: facts.into_iter().map(|fact| StoredFact { fact: Some(fact) }).collect(), closes_volume }
}

impl CommitContext<'_> {
    pub fn new(now_ms: i64, volume_commits: u64) -> Self {
        Self { now_ms, removal_ms: now_ms, volume_commits, max_producers: MAX_PRODUCERS, claim: None }
    }
}

impl Claim<'_> {
    fn facts(self, state: &State) -> Vec<Fact> {
        let id = self.claimant.id;
        let evicted = state.sequencer.filter(|sequencer| self.evicts && *sequencer != id).map(Fact::WriterLeft);
        let joined = (!state.lists(id)).then(|| Fact::WriterJoined(self.claimant.clone()));
        evicted.into_iter().chain(joined).chain([Fact::SequencerChanged(id)]).collect()
    }
}

impl State {
    /// The state that the [effects](Self::effects) of `request` would leave. Nothing is committed.
    pub fn after(&self, request: &Request, now_ms: i64) -> Result<Self, Refusal> {
        let (mut after, stamp) = (self.clone(), Stamp { slot: self.next_slot, time_ms: now_ms, records_position: 0 });
        for fact in self.effects(request)? {
            after.apply_fact(&fact, stamp).expect("a request's effects fit the state that they come from");
        }
        Ok(after)
    }

    /// What `request` would change here, which may be nothing. Appends, swaps and clamps are judged only in [`decide`].
    pub fn effects(&self, request: &Request) -> Result<Vec<Fact>, Refusal> {
        if request.required_level() > self.format_level {
            return Err(Refusal::NeedsUpgrade);
        }
        let live = |topic| self.topic(topic).ok_or(Refusal::NoSuchTopic);
        let mut facts = Vec::new();
        match *request {
            Request::Append(_) | Request::Swap(_) | Request::ClampTimes => {}
            Request::CreateCluster(_) if self.cluster.is_some() => {}
            Request::CreateCluster(id) => {
                facts.extend([Fact::ClusterCreated(id), Fact::FormatLevelRaised(FormatLevel::NEWEST.0)])
            }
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
            Request::Trim { topic, ref before } => facts = self.trims(live(topic)?, before, false)?,
            Request::Expire(ref expiries) => {
                let mut seen = BTreeSet::new();
                for expiry in expiries.iter().filter(|expiry| seen.insert(expiry.topic)) {
                    if let Some(topic) = self.topics.get(&expiry.topic).filter(|topic| topic.config == expiry.config) {
                        facts.extend(self.trims(topic, &expiry.before, true)?);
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
            Request::Join(ref member) => {
                facts.extend((!self.lists(member.id)).then(|| Fact::WriterJoined(member.clone())))
            }
            Request::Leave { writer, successor } => {
                facts.extend(self.lists(writer).then_some(Fact::WriterLeft(writer)));
                let inherits = |successor: &_| self.sequencer == Some(writer) && *successor != writer;
                facts.extend(successor.filter(inherits).filter(|id| self.lists(*id)).map(Fact::SequencerChanged));
            }
            Request::Group(ref request) => facts = self.group_effects(request)?,
            Request::Transaction(ref request) => facts = self.decide_transaction(request)?.facts,
            Request::ExpireTransactionalIds(before_ms) => facts.extend(self.forget_transactors(before_ms)),
            Request::Access(ref request) => facts = self.access_effects(request)?,
            Request::RaiseFormatLevel(level) => facts.extend(self.decide_level(level)?),
        }
        Ok(facts)
    }

    /// How many commits it takes to be worth a checkpoint of this state.
    fn commits_per_checkpoint(&self) -> u64 {
        let extents = self.extent_count + self.partition_count + self.stubs.count();
        let sized = (self.groups.size_bytes() + self.transactions.size_bytes()) / ENTRY_BYTES;
        let entries = self.producer_count + self.access.entry_count() + sized;
        extents / EXTENTS_PER_COMMIT + entries / ENTRIES_PER_COMMIT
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
