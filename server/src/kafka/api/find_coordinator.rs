//! FindCoordinator, for groups and for transactions.

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};

use super::transactions::wake;
use crate::kafka::context::RequestContext;
use crate::kafka::rights::{LazyAuthorizer, allow};

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

/// Names a node even if no writer is up, because a consumer that is not a member still needs one to fetch its offsets
/// from.
pub(in crate::kafka) async fn find_coordinator(
    context: &RequestContext,
    request: FindCoordinatorRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<FindCoordinatorResponse> {
    let resource_of = |key| match request.key_type {
        GROUP_KEY => Some(Resource::Group(key)),
        TRANSACTION_KEY => Some(Resource::TransactionalId(key)),
        _ => None,
    };
    let keys = if context.version < 4 { std::slice::from_ref(&request.key) } else { &request.coordinator_keys };
    let allows_all = |authorizer: &Authorizer| {
        keys.iter().all(|key| resource_of(key).is_none_or(|resource| authorizer.may(Describe, resource)))
    };
    let authorizer = acls.unless_enough(allows_all).await;
    let (brokers, state) = (context.brokers(), context.node().manifest.snapshot());
    let find = |key| {
        if let Err(code) =
            resource_of(key).ok_or(Code::InvalidRequest).and_then(|resource| allow(&authorizer, Describe, resource))
        {
            let refusal = Coordinator::default().with_error_code(code.code());
            return refusal.with_node_id((-1).into()).with_port(-1).with_error_message(None);
        }
        let (mut id, mut node) = brokers.coordinator(&state, key);
        // Any node coordinates any transaction, and librdkafka will not use one that Metadata does not list.
        if request.key_type == TRANSACTION_KEY
            && (wake::adopt(context, &state, key) || brokers.all().all(|(listed, _)| listed != id))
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
    if context.version < 4 {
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
