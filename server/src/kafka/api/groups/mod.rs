//! The group APIs. Any node answers those that only read, from the chain. The others are errands for the group's
//! coordinator, and reach it as they came, over the peer channel if it is another node.

mod delete;
pub(super) mod describe;
mod errand;
pub(super) mod members;
pub(super) mod offsets;
pub(super) mod positions;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};

pub(crate) use self::errand::answer_relayed;
pub(super) use self::errand::{is_errand, run};
use super::rights::allow;
use super::transactions::wake;
use super::{Call, Client};

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

/// Always names a node, since a consumer that is no member needs one to fetch its offsets even when no writer is up.
pub(super) async fn find_coordinator(
    client: &Client,
    request: FindCoordinatorRequest,
    version: i16,
    call: &Call,
) -> Result<FindCoordinatorResponse> {
    let resource = |key| match request.key_type {
        GROUP_KEY => Some(Resource::Group(key)),
        TRANSACTION_KEY => Some(Resource::TransactionalId(key)),
        _ => None,
    };
    let keys = if version < 4 { std::slice::from_ref(&request.key) } else { &request.coordinator_keys };
    let has_all = |rights: &Authorizer| keys.iter().all(|key| resource(key).is_none_or(|on| rights.may(Describe, on)));
    let rights = client.rights(has_all).await;
    let (brokers, state) = (client.brokers(), client.node().manifest.snapshot());
    let find = |key| {
        if let Err(code) = resource(key).ok_or(Code::InvalidRequest).and_then(|on| allow(&rights, Describe, on)) {
            let refusal = Coordinator::default().with_error_code(code.code());
            return refusal.with_node_id((-1).into()).with_port(-1).with_error_message(None);
        }
        let (mut id, mut node) = brokers.coordinator(&state, key);
        // Any node coordinates any transaction, and librdkafka will not use one that Metadata does not list.
        if request.key_type == TRANSACTION_KEY
            && (wake::adopt(call, &state, key) || brokers.all().all(|(listed, _)| listed != id))
        {
            (id, node) = brokers.nearest();
        }
        Coordinator::default()
            .with_node_id(id)
            .with_host(node.host.clone())
            .with_port(node.port)
            .with_error_message(None)
    };
    let response = FindCoordinatorResponse::default();
    if version < 4 {
        let found = find(&request.key);
        return Ok(response
            .with_error_code(found.error_code)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port)
            .with_error_message(None));
    }
    Ok(response.with_coordinators(request.coordinator_keys.iter().map(|key| find(key).with_key(key.clone())).collect()))
}
