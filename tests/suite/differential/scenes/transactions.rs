//! Transactional producers write records and offsets, and commit, abort, and fence each other. Each keeps to one protocol:
//! KIP-890's, in which a write adds its partition and every end raises the epoch, or the one before it.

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

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use super::log::{self, Ends};
use super::offsets::{self, Caller};
use super::{PATIENCE_MS, batches};
use crate::wire::text;

#[derive(Default)]
struct Producer {
    name: String,
    is_modern: bool,
    id: i64,
    epoch: i16,
    /// The next in this epoch, by partition.
    sequences: BTreeMap<i32, i32>,
    /// What its open transaction has: anything at all, records by partition, and offsets.
    is_open: bool,
    written: BTreeSet<i32>,
    has_offsets: bool,
}

/// Its markers are dated by the brokers' clocks.
const TOPIC: &str = "stamped";
const PARTITIONS: i32 = 2;
/// No broker gives this one out.
const NO_SUCH_PRODUCER: i64 = i64::MAX - 7;

pub fn play(stage: &mut Stage<'_>) -> Played {
    stage.create(&[(TOPIC, PARTITIONS, &[])])?;
    let mut ends = Ends::default();
    let mut producers = ["x", "y"].map(|suffix| Producer {
        name: stage.world.name(suffix),
        is_modern: stage.dice.flip(),
        id: NO_SUCH_PRODUCER,
        ..Producer::default()
    });
    for _ in 0..130 {
        let ids = producers.each_ref().map(|producer| producer.id);
        let (step, pending) = (stage.dice.within(0..32), producers.each_ref().map(|producer| producer.has_offsets));
        // Another transaction's end, or a plain commit, may overtake the offsets of one that is open.
        let may_overtake = (12..16).contains(&step) && pending == [true; 2] || step == 31;
        stage.quirk = if may_overtake { Some("offsets may have been overtaken") } else { stage.quirk };
        stage.quirk = stage.quirk.filter(|_| pending.contains(&true));
        let is_any_open = producers.iter().any(|producer| producer.is_open);
        let producer = &mut producers[stage.dice.within(0..2)];
        match step {
            _ if producer.id == NO_SUCH_PRODUCER && stage.dice.flip() => producer.init(stage)?,
            0..2 => producer.init(stage)?,
            2..9 => producer.produce(stage, &mut ends)?,
            9..12 => producer.commit_offsets(stage)?,
            12..16 => producer.end(stage)?,
            16 if !producer.is_modern => drop(stage.ask(|d| producer.add_partitions(d, None))?),
            16 | 17 => drop(stage.ask(|d| log::produce_to(d, &d.own(TOPIC), 0, batches::sound(d, 1, None)))?),
            18..22 => drop(stage.ask(|d| log::fetch(d, &ends))?),
            22..24 => drop(stage.ask(|d| log::list_offsets(d, &ends))?),
            24..27 => drop(stage.ask(|d| offsets::offset_fetch(d, &[]))?),
            27..29 => drop(stage.ask(describe_transactions)?),
            29 => drop(stage.ask(|d| list_transactions(d, ids))?),
            30 => drop(stage.ask(describe_producers)?),
            _ if stage.dice.flip() => offsets::step(stage, &[])?,
            _ if stage.dice.flip() => drop(stage.ask(offsets::offset_delete)?),
            _ if !is_any_open => ends.trim(stage)?,
            _ => {}
        }
        producer.look(stage);
    }
    Ok(())
}

/// Returns the transaction's state at Kafka afterwards.
pub fn await_markers(stage: &mut Stage<'_>, name: &str) -> String {
    let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(name).into()]);
    wait_for("Kafka has written the markers", || {
        let state = stage.pair.asides[0].call(&request, 0).transaction_states[0].transaction_state.to_string();
        (!state.starts_with("Prepare")).then_some(state)
    })
}

impl Producer {
    /// Those of its protocol, for an API that has KIP-890's from `modern` on.
    fn versions(&self, first: i16, modern: i16) -> RangeInclusive<i16> {
        if self.is_modern { modern..=i16::MAX } else { first..=modern - 1 }
    }

    /// Most often its own. Another transactional id in the middle of a transaction has a scripted scene.
    fn claim(&self, d: &Draw<'_>) -> (TransactionalId, ProducerId, i16) {
        let own = (text(&self.name), self.id, self.epoch);
        let (name, id, epoch) = match d.within(0..40) {
            0 if !self.is_open => (d.pick(&[d.own("unknown"), text("")]), own.1, own.2),
            1 => (own.0, NO_SUCH_PRODUCER, own.2),
            2 => (own.0, own.1, own.2 + 1),
            3..6 => (own.0, own.1, (own.2 - d.within(1..3)).max(0)),
            _ => own,
        };
        (name.into(), d.producer(id), epoch)
    }

    fn take(&mut self, id: ProducerId, epoch: i16) {
        if id.0 >= 0 && (id.0, epoch) != (self.id, self.epoch) {
            (self.id, self.epoch) = (id.0, epoch);
            self.sequences.clear();
        }
    }

    /// Waits for the markers, which Kafka writes after it has answered, and learns whether a transaction is open.
    fn look(&mut self, stage: &mut Stage<'_>) {
        self.is_open = await_markers(stage, &self.name) == "Ongoing";
        self.written.retain(|_| self.is_open);
        self.has_offsets &= self.is_open;
    }

    fn init(&mut self, stage: &mut Stage<'_>) -> Played {
        let (_, answer) = stage.ask(|d| {
            // Another epoch in the middle of a transaction has a scripted scene.
            let (_, id, epoch) = self.claim(d);
            let epoch = if self.is_open { self.epoch } else { epoch };
            let (id, epoch) =
                if d.flip() { (id, epoch) } else { d.mostly((ProducerId(-1), -1), &[(id, -1), (ProducerId(-1), 0)]) };
            new!(d, InitProducerIdRequest {
                transactional_id: Some(text(d.mostly(&self.name, &[""])).into()),
                transaction_timeout_ms: d.mostly(PATIENCE_MS, &[0, -1, 900_000, 900_001]),
                producer_id[3..]: id,
                producer_epoch[3..]: epoch,
            })
        })?;
        self.take(answer.producer_id, answer.producer_epoch);
        Ok(())
    }

    fn add_partitions(&self, d: &Draw<'_>, index: Option<i32>) -> AddPartitionsToTxnRequest {
        let (transactional_id, id, epoch) = self.claim(d);
        let topic = |name, all| new!(d, AddPartitionsToTxnTopic { name: name, partitions: all });
        let one = index.map(|index| vec![topic(d.own(TOPIC).into(), vec![index])]);
        new!(
            d,
            AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: transactional_id,
                v3_and_below_producer_id: id,
                v3_and_below_producer_epoch: epoch,
                v3_and_below_topics: one.unwrap_or_else(|| d.spread(|_, index| index, topic)),
            }
        )
    }

    fn produce(&mut self, stage: &mut Stage<'_>, ends: &mut Ends) -> Played {
        let index = stage.dice.within(0..PARTITIONS);
        if !self.is_modern && !stage.dice.one_in(4) {
            stage.ask(|d| self.add_partitions(d, Some(index)))?;
        }
        let next = self.sequences.get(&index).copied().unwrap_or(0);
        // What a transaction's first batch in a partition does when it is not stored has scripted scenes.
        let first =
            if self.written.contains(&index) { stage.dice.pick(&[next, next, next, next + 2, next - 2]) } else { next };
        let is_plain = next > 0 && first == next && stage.dice.one_in(8);
        let (request, answer) = stage.ask_in(self.versions(3, 12), |d| {
            let (transactional_id, id, producer_epoch) = self.claim(d);
            let sequence = BatchSequence { producer_id: id.0, producer_epoch, base_sequence: first };
            if is_plain {
                let own = BatchSequence {
                    producer_id: d.producer(self.id).0,
                    producer_epoch: self.epoch,
                    base_sequence: first,
                };
                return log::produce_to(d, &d.own(TOPIC), index, batches::of_producer(d, own, false));
            }
            let request = log::produce_to(d, &d.own(TOPIC), index, batches::of_producer(d, sequence, true));
            request.with_transactional_id((!d.one_in(24)).then_some(transactional_id))
        })?;
        if answer.responses[0].partition_responses[0].error_code == 0 {
            self.written.extend((!is_plain).then_some(index));
            self.sequences.insert(index, next.max(first + 2));
        }
        ends.note((request, answer));
        Ok(())
    }

    fn commit_offsets(&mut self, stage: &mut Stage<'_>) -> Played {
        if !self.is_modern && !stage.dice.one_in(4) {
            stage.ask(|d| {
                let (name, id, epoch) = self.claim(d);
                let request = new!(d, AddOffsetsToTxnRequest { transactional_id: name, group_id: d.own("g").into() });
                request.with_producer_id(id).with_producer_epoch(epoch)
            })?;
        }
        let asked = stage.ask_in(self.versions(0, 5), |d| {
            let ((transactional_id, id, epoch), by) = (self.claim(d), Caller::among(d, &[]));
            let by = if self.is_modern && !self.has_offsets { Caller::NOBODY } else { by };
            let mut metadata = offsets::metadata(d);
            let partition = |topic: &str, index| {
                new!(d, TxnOffsetCommitRequestPartition {
                    partition_index: index,
                    committed_offset: d.within(0..99),
                    committed_leader_epoch[2..]: d.pick(&[-1, 0]),
                    committed_metadata: metadata(topic, index),
                })
            };
            new!(d, TxnOffsetCommitRequest {
                transactional_id: transactional_id,
                group_id: d.own("g").into(),
                producer_id: id,
                producer_epoch: epoch,
                generation_id_or_member_epoch[3..]: by.generation,
                member_id[3..]: d.member(&by.id),
                group_instance_id[3..]: by.instance,
                topics: d.spread(partition, |name, all| new!(d, TxnOffsetCommitRequestTopic { name: name, partitions: all })),
            })
        });
        self.has_offsets |= asked?.1.topics.iter().any(|topic| topic.partitions.iter().any(|one| one.error_code == 0));
        Ok(())
    }

    /// At times twice, as when the answer is lost.
    fn end(&mut self, stage: &mut Stage<'_>) -> Played {
        let (commits, mut granted) = (stage.dice.flip(), Vec::new());
        for _ in 0..stage.dice.pick(&[1, 1, 2]) {
            let (_, answer) = stage.ask_in(self.versions(0, 5), |d| {
                let (name, id, epoch) = self.claim(d);
                let request =
                    new!(d, EndTxnRequest { transactional_id: name, committed: d.mostly(commits, &[!commits]) });
                request.with_producer_id(id).with_producer_epoch(epoch)
            })?;
            self.look(stage);
            granted.push((answer.producer_id, answer.producer_epoch));
        }
        granted.into_iter().for_each(|(id, epoch)| self.take(id, epoch));
        Ok(())
    }
}

fn describe_transactions(d: &Draw<'_>) -> DescribeTransactionsRequest {
    let names = d.some(3, || d.mostly(d.own(d.pick(&["x", "y"])), &[d.own("unknown"), text("")]).into());
    new!(d, DescribeTransactionsRequest { transactional_ids: names })
}

fn list_transactions(d: &Draw<'_>, ids: [i64; 2]) -> ListTransactionsRequest {
    let states = ["Ongoing", "Empty", "CompleteCommit", "CompleteAbort", "PrepareCommit", "Dead", "ongoing", "odd"];
    new!(d, ListTransactionsRequest {
        state_filters: if d.flip() { Vec::new() } else { d.some(3, || text(d.pick(&states))) },
        producer_id_filters: Vec::from_iter(d.one_in(3).then(|| d.producer(d.pick(&ids)))),
        duration_filter[1..]: d.pick(&[-1, -1, -5, 86_400_000]),
        transactional_id_pattern[2..]: d.flip().then(|| text(d.pick(&["", ".*-x", "x", "("]))),
    })
}

fn describe_producers(d: &Draw<'_>) -> DescribeProducersRequest {
    let topics = d.spread(|_, index| index, |name, all| new!(d, TopicRequest { name: name, partition_indexes: all }));
    new!(d, DescribeProducersRequest { topics: topics })
}
