//! Transactions. Each scene has one producer, in epoch 0, and one topic.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::txn_offset_commit_request::TxnOffsetCommitRequestTopic;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use siltlog_segment::BatchSequence;

use super::super::transactions::await_markers;
use super::super::{PATIENCE_MS, batches, log, offsets};
use crate::differential::draw::Draw;
use crate::differential::stage::{Played, Stage};
use crate::wire;

/// The versions of Produce before KIP-890 and with it.
const OLD: i16 = 11;
const MODERN: i16 = 12;

fn init(d: &Draw<'_>) -> InitProducerIdRequest {
    new!(d, InitProducerIdRequest { transactional_id: Some(d.own("x").into()), transaction_timeout_ms: PATIENCE_MS })
}

/// Returns the producer's id.
fn start(stage: &mut Stage<'_>) -> Played<i64> {
    stage.create(&[("a", 1, &[])])?;
    Ok(stage.ask(init)?.1.producer_id.0)
}

fn produce(d: &Draw<'_>, id: i64, first: i32) -> ProduceRequest {
    let batch = batches::of_producer(
        d,
        BatchSequence { producer_id: d.producer(id).0, producer_epoch: 0, base_sequence: first },
        true,
    );
    log::produce_to(d, &d.own("a"), 0, batch).with_transactional_id(Some(d.own("x").into()))
}

fn write(stage: &mut Stage<'_>, version: i16, id: i64, first: i32) -> Played {
    if version == OLD {
        stage.ask(|d| {
            let topic = new!(d, AddPartitionsToTxnTopic { name: d.own("a").into(), partitions: vec![0] });
            let request = AddPartitionsToTxnRequest::default().with_v3_and_below_transactional_id(d.own("x").into());
            request.with_v3_and_below_producer_id(d.producer(id)).with_v3_and_below_topics(vec![topic])
        })?;
    }
    stage.ask_in(version..=version, |d| produce(d, id, first)).map(drop)
}

fn abort(stage: &mut Stage<'_>, version: i16, id: i64) -> Played {
    stage.ask_in(version..=version, |d| {
        new!(d, EndTxnRequest { transactional_id: d.own("x").into(), producer_id: d.producer(id) })
    })?;
    await_markers(stage, &stage.world.name("x"));
    Ok(())
}

fn describe(stage: &mut Stage<'_>) -> Played {
    stage.ask(|d| new!(d, DescribeTransactionsRequest { transactional_ids: vec![d.own("x").into()] })).map(drop)
}

pub fn a_first_write_is_refused(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    write(stage, MODERN, id, 5)?;
    stage.quirk = Some("after a refused write");
    describe(stage)
}

pub fn a_batch_of_the_last_transaction_is_repeated(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    write(stage, OLD, id, 0)?;
    abort(stage, 4, id)?;
    stage.quirk = Some("a repeat from the last transaction");
    write(stage, OLD, id, 0)
}

pub fn an_empty_transaction_is_aborted(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    abort(stage, 5, id)?;
    describe(stage)
}

pub fn a_plain_commit_overtakes_a_transaction(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    stage.ask_in(5.., |d| {
        let topic =
            new!(d, TxnOffsetCommitRequestTopic { name: d.own("a").into(), partitions: vec![Default::default()] });
        let request =
            new!(d, TxnOffsetCommitRequest { transactional_id: d.own("x").into(), group_id: d.own("g").into() });
        request.with_producer_id(d.producer(id)).with_topics(vec![topic])
    })?;
    describe(stage)?;
    offsets::found(stage)?;
    stage.quirk = Some("offsets may have been overtaken");
    let all =
        |d: &Draw<'_>| new!(d, OffsetFetchRequest { group_id: d.own("g").into(), topics: None, require_stable: true });
    stage.ask_in(7..8, all).map(drop)
}

pub fn a_write_names_another_transactional_id(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    write(stage, MODERN, id, 0)?;
    stage.quirk = Some("another transactional id");
    stage.ask_in(MODERN.., |d| produce(d, id, 2).with_transactional_id(Some(d.own("y").into()))).map(drop)
}

pub fn a_zombie_asks_for_a_new_epoch(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    stage.ask(init)?;
    stage.ask(init)?;
    stage.ask(|d| {
        let request =
            new!(d, AddOffsetsToTxnRequest { transactional_id: d.own("x").into(), group_id: d.own("g").into() });
        request.with_producer_id(d.producer(id)).with_producer_epoch(2)
    })?;
    stage.quirk = Some("after a zombie's InitProducerId");
    stage.ask_in(4.., |d| init(d).with_producer_id(d.producer(id)).with_producer_epoch(0))?;
    describe(stage)
}

pub fn an_open_transaction_is_trimmed(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    write(stage, MODERN, id, 0)?;
    stage.ask(|d| {
        let partitions = vec![new!(d, DeleteRecordsPartition { offset: 1 })];
        let topic = new!(d, DeleteRecordsTopic { name: d.own("a").into(), partitions: partitions });
        new!(d, DeleteRecordsRequest { topics: vec![topic], timeout_ms: PATIENCE_MS })
    })?;
    stage.quirk = Some("trimmed within an open transaction");
    stage.ask_in(5..13, |d| wire::fetch(&d.own("a"), &[(0, 1)]).with_isolation_level(1))?;
    abort(stage, 5, id)?;
    stage.ask_in(5..13, |d| wire::fetch(&d.own("a"), &[(0, 1)]).with_isolation_level(1)).map(drop)
}

/// As `kafka-transactions abort` does.
pub fn an_operator_aborts(stage: &mut Stage<'_>) -> Played {
    let id = start(stage)?;
    write(stage, MODERN, id, 0)?;
    for topic in ["missing", "a"] {
        stage.ask(|d| {
            let topic = new!(d, WritableTxnMarkerTopic { name: d.own(topic).into(), partition_indexes: vec![0] });
            let marker = new!(d, WritableTxnMarker { producer_id: d.producer(id), topics: vec![topic] });
            new!(d, WriteTxnMarkersRequest { markers: vec![marker] })
        })?;
    }
    let latest = |d: &Draw<'_>| wire::list_offsets(&d.own("a"), wire::LATEST).with_replica_id(BrokerId(-1));
    stage.ask_in(2.., |d| latest(d).with_isolation_level(1))?;
    stage.quirk = Some("after an operator's abort");
    describe(stage)
}
