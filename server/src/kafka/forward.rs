//! Brings requests to their group's coordinator, which may be this node, and frames its responses.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, DeleteGroupsRequest, GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    OffsetCommitRequest, OffsetDeleteRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable};
use siltlog_cluster::protocol::groups::{ForwardedRequest, RequestBody};
use siltlog_groups::GroupError;
use siltlog_node::{GroupRequestKind, GroupRoute, Node};
use siltlog_segment::Rope;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::context::{Reply, RequestContext, ResponseBody};
use super::coordinator::CoordinatorContext;

/// How the requests of one API reach their coordinator, and what runs there.
pub(super) struct CoordinatorHandler {
    pub kind: GroupRequestKind,
    pub group_of: fn(&RequestBody) -> Result<GroupId>,
    pub run: RunAtCoordinator,
}

/// Returns an encoded response for each request.
type RunAtCoordinator = for<'a> fn(&'a CoordinatorContext<'a>, &'a [RequestBody]) -> BoxFuture<'a, Result<Vec<Bytes>>>;

/// A request that is routed by the group that it names.
pub(super) trait GroupRequest: Decodable {
    fn into_group(self) -> GroupId;
}

macro_rules! routed_by_group_id {
    ($($request:ty),*) => {$(
        impl GroupRequest for $request {
            fn into_group(self) -> GroupId {
                self.group_id
            }
        }
    )*};
}

routed_by_group_id!(
    JoinGroupRequest,
    SyncGroupRequest,
    HeartbeatRequest,
    LeaveGroupRequest,
    ConsumerGroupHeartbeatRequest,
    OffsetCommitRequest,
    OffsetDeleteRequest
);

/// Any writer can delete any group, so any of the names leads to a node that can delete them all.
impl GroupRequest for DeleteGroupsRequest {
    fn into_group(mut self) -> GroupId {
        self.groups_names.pop().unwrap_or_default()
    }
}

pub(super) fn group_of<R: GroupRequest>(body: &RequestBody) -> Result<GroupId> {
    Ok(decode::<R>(body)?.into_group())
}

fn decode<R: Decodable>(body: &RequestBody) -> Result<R> {
    R::decode(&mut body.bytes.clone(), body.version as i16)
}

/// Returns each request with its version.
pub(super) fn decode_all<R: Decodable>(bodies: &[RequestBody]) -> Result<Vec<(R, i16)>> {
    bodies.iter().map(|body| Ok((decode(body)?, body.version as i16))).collect()
}

/// Encodes each response in the version of its request.
pub(super) fn encode_all(bodies: &[RequestBody], responses: Vec<impl Encodable>) -> Result<Vec<Bytes>> {
    let encode = |(body, response): (&RequestBody, _)| {
        let mut bytes = Vec::new();
        Encodable::encode(&response, &mut bytes, body.version as i16)
            .context("cannot encode an answer about a group")?;
        Ok(bytes.into())
    };
    bodies.iter().zip(responses).map(encode).collect()
}

/// Answers one request, or several OffsetCommit requests that have queued up on one connection. Those for one group
/// share a call to its coordinator, and a commit.
pub(super) async fn answer(handler: &CoordinatorHandler, mut contexts: Vec<RequestContext>) -> Result<Reply> {
    let client = &*contexts[0].client.clone();
    let mut by_group = BTreeMap::<GroupId, (ForwardedRequest, Vec<usize>)>::new();
    for (index, context) in contexts.iter_mut().enumerate() {
        let body = RequestBody { version: context.version.into(), bytes: context.body.take().unwrap_or_default() };
        let malformed = || format!("its {:?} v{} request is malformed", context.key, context.version);
        let group = (handler.group_of)(&body).with_context(malformed)?;
        let (request, indexes) = by_group.entry(group).or_insert_with(|| (without_bodies(context), Vec::new()));
        request.bodies.push(body);
        indexes.push(index);
    }
    let calls = by_group.into_iter().map(|(group, (request, indexes))| async move {
        anyhow::Ok(indexes.into_iter().zip(handler.run_at_coordinator(client, &group, &request).await?))
    });
    let responses = BTreeMap::from_iter(try_join_all(calls.collect::<Vec<_>>()).await?.into_iter().flatten());
    let mut frame = Rope::default();
    for (context, response) in contexts.iter().zip(responses.into_values()) {
        frame.append(context.reply(ResponseBody::from(response))?.frame);
    }
    Ok(Reply { frame, memory: None })
}

fn without_bodies(context: &RequestContext) -> ForwardedRequest {
    ForwardedRequest {
        api_key: context.key as i32,
        client_id: context.client_id.to_string(),
        client_host: context.client.host().to_string(),
        bodies: Vec::new(),
        next_slot_before_arrival: context.next_slot_before_arrival,
        login: context.client.principal().login.clone(),
    }
}

impl CoordinatorHandler {
    /// Runs the request here or forwards it, as the node decides, and returns the encoded responses.
    async fn run_at_coordinator(&self, client: &Client, group: &str, request: &ForwardedRequest) -> Result<Vec<Bytes>> {
        let (node, closing) = (client.node(), &client.closing);
        let routing_error = match node.route_group_request(group, self.kind, closing) {
            GroupRoute::Here => None,
            GroupRoute::Refused(error) => Some(error),
            GroupRoute::Coordinator(coordinator) => {
                match node.forward_group_request(&coordinator, group, self.kind, request, closing).await {
                    Some(responses) => return Ok(responses),
                    None => Some(GroupError::NotCoordinator),
                }
            }
        };
        self.run_here(node, request, routing_error, closing).await
    }

    /// Runs the handler on this node. With a `routing_error` nothing is done, and the responses carry that error.
    pub async fn run_here(
        &self,
        node: &Node,
        request: &ForwardedRequest,
        routing_error: Option<GroupError>,
        closing: &CancellationToken,
    ) -> Result<Vec<Bytes>> {
        ensure!(!request.bodies.is_empty(), "a forwarded request is empty");
        (self.run)(&CoordinatorContext::new(node, request, routing_error, closing), &request.bodies).await
    }
}
