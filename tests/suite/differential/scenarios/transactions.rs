//! A scenario in which transactional producers write records and offsets, commit, abort, and are fenced.
//!
//! Each producer keeps to one protocol. Under KIP-890 a write adds its partition to the transaction, and the end of
//! each transaction raises the epoch. The older protocol does neither.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use siltlog_rig::wait_for;
use siltlog_segment::BatchSequence;

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use super::log::{self, EndOffsets};
use super::offsets::{self, Sender};
use super::{TIMEOUT_MS, batches};
use crate::wire::text;

/// What the scenario knows of one transactional producer.
#[derive(Default)]
struct Producer {
    name: String,
    uses_kip_890: bool,
    id: i64,
    epoch: i16,
    /// The next sequence number in this epoch, by partition.
    sequences: BTreeMap<i32, i32>,
    /// Whether the producer has an open transaction.
    is_open: bool,
    /// The partitions to which the open transaction has written.
    written: BTreeSet<i32>,
    /// Whether the open transaction has committed offsets.
    has_offsets: bool,
}

/// The name ends in `stamped` because the brokers' clocks give the transaction markers their timestamps.
/// `log::list_offsets` does not ask such a topic for its greatest timestamp.
const TOPIC: &str = "stamped";
const PARTITIONS: i32 = 2;
/// A producer id that neither broker assigns.
const NO_SUCH_PRODUCER: i64 = i64::MAX - 7;

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[(TOPIC, PARTITIONS, &[])])?;
    let mut ends = EndOffsets::default();
    let mut producers = ["x", "y"].map(|suffix| Producer {
        name: harness.namespace.name(suffix),
        uses_kip_890: harness.rng.coin_flip(),
        id: NO_SUCH_PRODUCER,
        ..Producer::default()
    });
    for _ in 0..130 {
        let ids = producers.each_ref().map(|producer| producer.id);
        let (step, pending) = (harness.rng.in_range(0..32), producers.each_ref().map(|producer| producer.has_offsets));
        // Another transaction's end, or a plain commit, may overtake the offsets of one that is open.
        let may_overtake = (12..16).contains(&step) && pending == [true; 2] || step == 31;
        harness.tag = if may_overtake { Some("offsets may have been overtaken") } else { harness.tag };
        harness.tag = harness.tag.filter(|_| pending.contains(&true));
        let is_any_open = producers.iter().any(|producer| producer.is_open);
        let producer = &mut producers[harness.rng.in_range(0..2)];
        match step {
            _ if producer.id == NO_SUCH_PRODUCER && harness.rng.coin_flip() => producer.init(harness)?,
            0..2 => producer.init(harness)?,
            2..9 => producer.produce(harness, &mut ends)?,
            9..12 => producer.commit_offsets(harness)?,
            12..16 => producer.end(harness)?,
            16 if !producer.uses_kip_890 => drop(harness.call(|g| producer.add_partitions(g, None))?),
            16 | 17 => drop(harness.call(|g| log::produce_to(g, &g.prefixed(TOPIC), 0, batches::valid(g, 1, None)))?),
            18..22 => drop(harness.call(|g| log::fetch(g, &ends))?),
            22..24 => drop(harness.call(|g| log::list_offsets(g, &ends))?),
            24..27 => drop(harness.call(|g| offsets::offset_fetch(g, &[]))?),
            27..29 => drop(harness.call(describe_transactions)?),
            29 => drop(harness.call(|g| list_transactions(g, ids))?),
            30 => drop(harness.call(describe_producers)?),
            _ if harness.rng.coin_flip() => offsets::step(harness, &[])?,
            _ if harness.rng.coin_flip() => drop(harness.call(offsets::offset_delete)?),
            _ if !is_any_open => ends.trim(harness)?,
            _ => {}
        }
        producer.refresh(harness);
    }
    Ok(())
}

/// Waits until Kafka has written the transaction's markers, and returns the transaction's state there.
pub fn await_markers(harness: &mut Harness<'_>, name: &str) -> String {
    let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(name).into()]);
    wait_for("Kafka has written the markers", || {
        let state = harness.brokers.control[0].call(&request, 0).transaction_states[0].transaction_state.to_string();
        (!state.starts_with("Prepare")).then_some(state)
    })
}

impl Producer {
    /// Returns the versions that this producer uses of an API that follows KIP-890 from `first_kip_890` on.
    fn versions(&self, first: i16, first_kip_890: i16) -> RangeInclusive<i16> {
        if self.uses_kip_890 { first_kip_890..=i16::MAX } else { first..=first_kip_890 - 1 }
    }

    /// Returns the transactional id, producer id and epoch to send, which are usually correct. A wrong transactional id
    /// in the middle of a transaction is left to a scripted scenario.
    fn identity(&self, g: &Generator<'_>) -> (TransactionalId, ProducerId, i16) {
        let own = (text(&self.name), self.id, self.epoch);
        let (name, id, epoch) = match g.in_range(0..40) {
            0 if !self.is_open => (g.pick(&[g.prefixed("unknown"), text("")]), own.1, own.2),
            1 => (own.0, NO_SUCH_PRODUCER, own.2),
            2 => (own.0, own.1, own.2 + 1),
            3..6 => (own.0, own.1, (own.2 - g.in_range(1..3)).max(0)),
            _ => own,
        };
        (name.into(), g.producer(id), epoch)
    }

    /// Adopts the producer id and epoch from a response. A new epoch restarts the sequence numbers.
    fn adopt(&mut self, id: ProducerId, epoch: i16) {
        if id.0 >= 0 && (id.0, epoch) != (self.id, self.epoch) {
            (self.id, self.epoch) = (id.0, epoch);
            self.sequences.clear();
        }
    }

    /// Waits for the markers, which Kafka writes after it has responded, and learns whether a transaction is open.
    fn refresh(&mut self, harness: &mut Harness<'_>) {
        self.is_open = await_markers(harness, &self.name) == "Ongoing";
        self.written.retain(|_| self.is_open);
        self.has_offsets &= self.is_open;
    }

    fn init(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let (_, response) = harness.call(|g| {
            // A wrong epoch in the middle of a transaction is left to a scripted scenario.
            let (_, id, epoch) = self.identity(g);
            let epoch = if self.is_open { self.epoch } else { epoch };
            let (id, epoch) = if g.coin_flip() {
                (id, epoch)
            } else {
                g.usually((ProducerId(-1), -1), &[(id, -1), (ProducerId(-1), 0)])
            };
            message!(g, InitProducerIdRequest {
                transactional_id: Some(text(g.usually(&self.name, &[""])).into()),
                transaction_timeout_ms: g.usually(TIMEOUT_MS, &[0, -1, 900_000, 900_001]),
                producer_id[3..]: id,
                producer_epoch[3..]: epoch,
            })
        })?;
        self.adopt(response.producer_id, response.producer_epoch);
        Ok(())
    }

    fn add_partitions(&self, g: &Generator<'_>, index: Option<i32>) -> AddPartitionsToTxnRequest {
        let (transactional_id, id, epoch) = self.identity(g);
        let topic = |name, partitions| message!(g, AddPartitionsToTxnTopic { name: name, partitions: partitions });
        let single = index.map(|index| vec![topic(g.prefixed(TOPIC).into(), vec![index])]);
        message!(
            g,
            AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: transactional_id,
                v3_and_below_producer_id: id,
                v3_and_below_producer_epoch: epoch,
                v3_and_below_topics: single.unwrap_or_else(|| g.topics_with_partitions(|_, index| index, topic)),
            }
        )
    }

    fn produce(&mut self, harness: &mut Harness<'_>, ends: &mut EndOffsets) -> ScenarioResult {
        let index = harness.rng.in_range(0..PARTITIONS);
        if !self.uses_kip_890 && !harness.rng.one_in(4) {
            harness.call(|g| self.add_partitions(g, Some(index)))?;
        }
        let next = self.sequences.get(&index).copied().unwrap_or(0);
        // A transaction's first batch in a partition always has the right sequence number. Scripted scenarios cover the
        // cases in which that batch is not stored.
        let first = if self.written.contains(&index) {
            harness.rng.pick(&[next, next, next, next + 2, next - 2])
        } else {
            next
        };
        let is_non_transactional = next > 0 && first == next && harness.rng.one_in(8);
        let (request, response) = harness.call_in(self.versions(3, 12), |g| {
            let (transactional_id, id, producer_epoch) = self.identity(g);
            let sequence = BatchSequence { producer_id: id.0, producer_epoch, base_sequence: first };
            if is_non_transactional {
                let own = BatchSequence {
                    producer_id: g.producer(self.id).0,
                    producer_epoch: self.epoch,
                    base_sequence: first,
                };
                return log::produce_to(g, &g.prefixed(TOPIC), index, batches::with_sequence(g, own, false));
            }
            let request = log::produce_to(g, &g.prefixed(TOPIC), index, batches::with_sequence(g, sequence, true));
            request.with_transactional_id((!g.one_in(24)).then_some(transactional_id))
        })?;
        if response.responses[0].partition_responses[0].error_code == 0 {
            self.written.extend((!is_non_transactional).then_some(index));
            self.sequences.insert(index, next.max(first + 2));
        }
        ends.record_produce((request, response));
        Ok(())
    }

    fn commit_offsets(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        if !self.uses_kip_890 && !harness.rng.one_in(4) {
            harness.call(|g| {
                let (name, id, epoch) = self.identity(g);
                let request =
                    message!(g, AddOffsetsToTxnRequest { transactional_id: name, group_id: g.prefixed("g").into() });
                request.with_producer_id(id).with_producer_epoch(epoch)
            })?;
        }
        let result = harness.call_in(self.versions(0, 5), |g| {
            let ((transactional_id, id, epoch), sender) = (self.identity(g), Sender::pick_from(g, &[]));
            let sender = if self.uses_kip_890 && !self.has_offsets { Sender::NON_MEMBER } else { sender };
            let mut metadata = offsets::metadata(g);
            let partition = |topic: &str, index| {
                message!(g, TxnOffsetCommitRequestPartition {
                    partition_index: index,
                    committed_offset: g.in_range(0..99),
                    committed_leader_epoch[2..]: g.pick(&[-1, 0]),
                    committed_metadata: metadata(topic, index),
                })
            };
            let topic =
                |name, partitions| message!(g, TxnOffsetCommitRequestTopic { name: name, partitions: partitions });
            message!(g, TxnOffsetCommitRequest {
                transactional_id: transactional_id,
                group_id: g.prefixed("g").into(),
                producer_id: id,
                producer_epoch: epoch,
                generation_id_or_member_epoch[3..]: sender.generation,
                member_id[3..]: g.member(&sender.id),
                group_instance_id[3..]: sender.instance,
                topics: g.topics_with_partitions(partition, topic),
            })
        });
        self.has_offsets |=
            result?.1.topics.iter().any(|topic| topic.partitions.iter().any(|partition| partition.error_code == 0));
        Ok(())
    }

    /// Commits or aborts the transaction. Sometimes it sends EndTxn twice, as a client does when the response is lost.
    fn end(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let (commits, mut granted) = (harness.rng.coin_flip(), Vec::new());
        for _ in 0..harness.rng.pick(&[1, 1, 2]) {
            let (_, response) = harness.call_in(self.versions(0, 5), |g| {
                let (name, id, epoch) = self.identity(g);
                let request =
                    message!(g, EndTxnRequest { transactional_id: name, committed: g.usually(commits, &[!commits]) });
                request.with_producer_id(id).with_producer_epoch(epoch)
            })?;
            self.refresh(harness);
            granted.push((response.producer_id, response.producer_epoch));
        }
        granted.into_iter().for_each(|(id, epoch)| self.adopt(id, epoch));
        Ok(())
    }
}

fn describe_transactions(g: &Generator<'_>) -> DescribeTransactionsRequest {
    let names = g.distinct_or_repeated(3, || {
        g.usually(g.prefixed(g.pick(&["x", "y"])), &[g.prefixed("unknown"), text("")]).into()
    });
    message!(g, DescribeTransactionsRequest { transactional_ids: names })
}

fn list_transactions(g: &Generator<'_>, ids: [i64; 2]) -> ListTransactionsRequest {
    let states = ["Ongoing", "Empty", "CompleteCommit", "CompleteAbort", "PrepareCommit", "Dead", "ongoing", "odd"];
    message!(g, ListTransactionsRequest {
        state_filters: if g.coin_flip() { Vec::new() } else { g.distinct_or_repeated(3, || text(g.pick(&states))) },
        producer_id_filters: Vec::from_iter(g.one_in(3).then(|| g.producer(g.pick(&ids)))),
        duration_filter[1..]: g.pick(&[-1, -1, -5, 86_400_000]),
        transactional_id_pattern[2..]: g.coin_flip().then(|| text(g.pick(&["", ".*-x", "x", "("]))),
    })
}

fn describe_producers(g: &Generator<'_>) -> DescribeProducersRequest {
    let topics = g.topics_with_partitions(
        |_, index| index,
        |name, partitions| message!(g, TopicRequest { name: name, partition_indexes: partitions }),
    );
    message!(g, DescribeProducersRequest { topics: topics })
}
