//! The transaction APIs. The chain holds all of a transaction, so any node answers them; a reader has a writer submit.

pub(super) mod operate;
pub(super) mod steps;
pub(super) mod wake;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use parking_lot::Mutex;
use prost::Message;
use siltlog_manifest::SubmitError;
use siltlog_metadata::transactions::ProducerIdAndEpoch;
use siltlog_metadata::transactions::request::{TransactionRequest, TxnAction};
use siltlog_metadata::{Decided, Slot, State};
use siltlog_writer::{TransactionError, TxnOperation};

use super::Client;
use super::groups::offsets::find;
use crate::Node;
use crate::peer::{self, PeerApi};

/// The transaction that a connection last added to and has not ended: its producer, and the commit in which it began.
#[derive(Default)]
pub(super) struct Witnessed(Mutex<Option<(i64, Slot)>>);

/// Well within the 30 s after which clients give up on a request.
const PATIENCE: Duration = Duration::from_secs(10);

/// Returns who the producer is afterwards.
async fn run(client: &Client, petition: TxnOperation<'_>) -> Result<ProducerIdAndEpoch, TransactionError> {
    let (node, id) = (client.node(), petition.id);
    let is_addition = matches!(petition.step, TxnAction::AddPartitions(_) | TxnAction::AddGroup(_));
    let is_old_ending = matches!(petition.step, TxnAction::End(ending) if !ending.bumps_epoch);
    let is_last = matches!(petition.step, TxnAction::End(_) | TxnAction::Init(_));
    let witnessed = client.transacting.0.lock().take_if(|_| is_last).filter(|_| is_old_ending);
    let open = |state: &State| {
        let transactor = state.transaction(id).filter(|transactor| transactor.is_open())?;
        Some((transactor.status.producer.producer_id, transactor.began?.1))
    };
    // Before KIP-890 nothing in an EndTxn says which transaction it is for. One that has crawled here while its client went on
    // over another connection is turned away; if it was meant after all, the client sends it again.
    let is_for_another =
        |state: &State| witnessed.zip(open(state)).is_some_and(|(then, now)| then.0 == now.0 && then != now);
    let is_awaited = |state: &State| !client.closing.is_cancelled() && !is_for_another(state);
    let outcome = petition.run(&node.manifest, PATIENCE, is_awaited, |request| submit(node, request)).await;
    if is_addition {
        *client.transacting.0.lock() = open(&node.manifest.snapshot());
    }
    outcome
}

async fn submit(node: &Node, request: TransactionRequest) -> Result<Decided, SubmitError> {
    if node.me.is_writer {
        return node.manifest.submit(request.into()).await;
    }
    let writer = node.manifest.snapshot().coordinator(&request.id).cloned();
    let writer = writer.ok_or_else(|| SubmitError::NotStored("no writer is up".into()))?;
    let answer = peer::forward(node, &writer, PeerApi::Transactions, request.encode_to_vec().into()).await;
    let decided = answer.ok().and_then(|answer| Decided::decode(answer).ok());
    decided.ok_or_else(|| SubmitError::OutcomeUnknown("the writer did not answer".into()))
}

/// The writer's side.
pub(crate) async fn submit_relayed(node: &Node, message: Bytes) -> Result<Bytes> {
    let request = TransactionRequest::decode(message)?;
    ensure!(request.action.is_some(), "it sent an unknown kind of request");
    Ok(node.manifest.submit(request.into()).await?.encode_to_vec().into())
}

/// A state that has all of `parts`, or else the head.
async fn state_for<'a>(client: &Client, mut parts: impl Iterator<Item = (&'a str, i32)>) -> Result<Arc<State>, Code> {
    let state = client.node().manifest.snapshot();
    match parts.all(|(topic, index)| find(&state, topic, index).is_ok()) {
        true => Ok(state),
        false => client.node().manifest.sync().await.map_err(|_| Code::CoordinatorNotAvailable),
    }
}
