//! Scripted scenarios for transactions. Each has one topic and one producer, which starts in epoch 0.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::txn_offset_commit_request::TxnOffsetCommitRequestTopic;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use siltlog_segment::BatchSequence;

use super::super::transactions::await_markers;
use super::super::{TIMEOUT_MS, batches, log, offsets};
use crate::differential::generator::Generator;
use crate::differential::harness::{Harness, ScenarioResult};
use crate::wire;

/// The last version of Produce before KIP-890, and the first with it.
const BEFORE_KIP_890: i16 = 11;
const KIP_890: i16 = 12;

fn init(g: &Generator<'_>) -> InitProducerIdRequest {
    message!(
        g,
        InitProducerIdRequest { transactional_id: Some(g.prefixed("x").into()), transaction_timeout_ms: TIMEOUT_MS }
    )
}

/// Creates the topic and initializes the producer. Returns its producer id.
fn start(harness: &mut Harness<'_>) -> ScenarioResult<i64> {
    harness.create_topics(&[("a", 1, &[])])?;
    Ok(harness.call(init)?.1.producer_id.0)
}

fn produce(g: &Generator<'_>, id: i64, first: i32) -> ProduceRequest {
    let batch = batches::with_sequence(
        g,
        BatchSequence { producer_id: g.producer(id).0, producer_epoch: 0, base_sequence: first },
        true,
    );
    log::produce_to(g, &g.prefixed("a"), 0, batch).with_transactional_id(Some(g.prefixed("x").into()))
}

fn write(harness: &mut Harness<'_>, version: i16, id: i64, first: i32) -> ScenarioResult {
    if version == BEFORE_KIP_890 {
        harness.call(|g| {
            let topic = message!(g, AddPartitionsToTxnTopic { name: g.prefixed("a").into(), partitions: vec![0] });
            let request =
                AddPartitionsToTxnRequest::default().with_v3_and_below_transactional_id(g.prefixed("x").into());
            request.with_v3_and_below_producer_id(g.producer(id)).with_v3_and_below_topics(vec![topic])
        })?;
    }
    harness.call_in(version..=version, |g| produce(g, id, first)).map(drop)
}

fn abort(harness: &mut Harness<'_>, version: i16, id: i64) -> ScenarioResult {
    harness.call_in(version..=version, |g| {
        message!(g, EndTxnRequest { transactional_id: g.prefixed("x").into(), producer_id: g.producer(id) })
    })?;
    await_markers(harness, &harness.namespace.name("x"));
    Ok(())
}

fn describe(harness: &mut Harness<'_>) -> ScenarioResult {
    harness
        .call(|g| message!(g, DescribeTransactionsRequest { transactional_ids: vec![g.prefixed("x").into()] }))
        .map(drop)
}

pub fn a_first_write_is_refused(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    write(harness, KIP_890, id, 5)?;
    harness.tag = Some("after a refused write");
    describe(harness)
}

pub fn a_batch_of_the_last_transaction_is_repeated(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    write(harness, BEFORE_KIP_890, id, 0)?;
    abort(harness, 4, id)?;
    harness.tag = Some("a repeat from the last transaction");
    write(harness, BEFORE_KIP_890, id, 0)
}

pub fn an_empty_transaction_is_aborted(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    abort(harness, 5, id)?;
    describe(harness)
}

pub fn a_plain_commit_overtakes_a_transaction(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    harness.call_in(5.., |g| {
        let topic = message!(
            g,
            TxnOffsetCommitRequestTopic { name: g.prefixed("a").into(), partitions: vec![Default::default()] }
        );
        let request = message!(
            g,
            TxnOffsetCommitRequest { transactional_id: g.prefixed("x").into(), group_id: g.prefixed("g").into() }
        );
        request.with_producer_id(g.producer(id)).with_topics(vec![topic])
    })?;
    describe(harness)?;
    offsets::create_group(harness)?;
    harness.tag = Some("offsets may have been overtaken");
    let all = |g: &Generator<'_>| {
        message!(g, OffsetFetchRequest { group_id: g.prefixed("g").into(), topics: None, require_stable: true })
    };
    harness.call_in(7..8, all).map(drop)
}

pub fn a_write_names_another_transactional_id(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    write(harness, KIP_890, id, 0)?;
    harness.tag = Some("another transactional id");
    harness.call_in(KIP_890.., |g| produce(g, id, 2).with_transactional_id(Some(g.prefixed("y").into()))).map(drop)
}

pub fn a_zombie_asks_for_a_new_epoch(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    harness.call(init)?;
    harness.call(init)?;
    harness.call(|g| {
        let request = message!(
            g,
            AddOffsetsToTxnRequest { transactional_id: g.prefixed("x").into(), group_id: g.prefixed("g").into() }
        );
        request.with_producer_id(g.producer(id)).with_producer_epoch(2)
    })?;
    harness.tag = Some("after a zombie's InitProducerId");
    harness.call_in(4.., |g| init(g).with_producer_id(g.producer(id)).with_producer_epoch(0))?;
    describe(harness)
}

pub fn an_open_transaction_is_trimmed(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    write(harness, KIP_890, id, 0)?;
    harness.call(|g| {
        let partitions = vec![message!(g, DeleteRecordsPartition { offset: 1 })];
        let topic = message!(g, DeleteRecordsTopic { name: g.prefixed("a").into(), partitions: partitions });
        message!(g, DeleteRecordsRequest { topics: vec![topic], timeout_ms: TIMEOUT_MS })
    })?;
    harness.tag = Some("trimmed within an open transaction");
    harness.call_in(5..13, |g| wire::fetch(&g.prefixed("a"), &[(0, 1)]).with_isolation_level(1))?;
    abort(harness, 5, id)?;
    harness.call_in(5..13, |g| wire::fetch(&g.prefixed("a"), &[(0, 1)]).with_isolation_level(1)).map(drop)
}

/// Aborts a transaction in the way that `kafka-transactions abort` does.
pub fn an_operator_aborts(harness: &mut Harness<'_>) -> ScenarioResult {
    let id = start(harness)?;
    write(harness, KIP_890, id, 0)?;
    for topic in ["missing", "a"] {
        harness.call(|g| {
            let topic =
                message!(g, WritableTxnMarkerTopic { name: g.prefixed(topic).into(), partition_indexes: vec![0] });
            let marker = message!(g, WritableTxnMarker { producer_id: g.producer(id), topics: vec![topic] });
            message!(g, WriteTxnMarkersRequest { markers: vec![marker] })
        })?;
    }
    let latest = |g: &Generator<'_>| wire::list_offsets(&g.prefixed("a"), wire::LATEST).with_replica_id(BrokerId(-1));
    harness.call_in(2.., |g| latest(g).with_isolation_level(1))?;
    harness.tag = Some("after an operator's abort");
    describe(harness)
}
