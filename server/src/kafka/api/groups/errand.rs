//! Brings requests to their group's coordinator, and runs them there.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::future::try_join_all;
use kafka_protocol::messages::{
    ApiKey, ConsumerGroupHeartbeatRequest, DeleteGroupsRequest, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    OffsetCommitRequest, OffsetDeleteRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use prost::Message;
use siltlog_groups::{Answer, ConsumerHeartbeat, GroupError, Origin};
use siltlog_metadata::access::{AclOperation, Authorizer, Login, Principal, Resource};
use siltlog_metadata::{NodeInfo, Slot};
use siltlog_segment::Rope;
use tokio_util::sync::CancellationToken;

use super::super::{Call, Client, Reply};
use super::{delete, members, offsets};
use crate::{Node, peer};

/// One request for a group, or several of its offset commits, in order.
#[derive(Clone, PartialEq, Message)]
struct ForwardedRequest {
    #[prost(int32, tag = "1")]
    key: i32,
    #[prost(string, tag = "2")]
    client_id: String,
    #[prost(string, tag = "3")]
    client_host: String,
    #[prost(message, repeated, tag = "4")]
    requests: Vec<Body>,
    /// The first request's.
    #[prost(message, required, tag = "5")]
    seen: Slot,
    /// The coordinator checks the rights.
    #[prost(message, optional, tag = "6")]
    login: Option<Login>,
}

#[derive(Clone, PartialEq, Message)]
struct Body {
    #[prost(int32, tag = "1")]
    version: i32,
    /// It has passed the guard.
    #[prost(bytes = "bytes", tag = "2")]
    bytes: Bytes,
}

#[derive(Clone, PartialEq, Message)]
struct Responses {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    bodies: Vec<Bytes>,
}

/// Where an errand is run.
pub(super) struct RequestContext<'a> {
    pub node: &'a Node,
    pub origin: Origin,
    caller: Principal,
    pub seen: Slot,
    /// If set, nothing is done and this is the answer.
    pub excuse: Option<GroupError>,
    closing: &'a CancellationToken,
}

/// For what does not wait on other members. Longer than the coordinator waits for the store.
const RELAY_TIMEOUT: Duration = Duration::from_secs(15);

pub(in crate::kafka::api) fn is_errand(key: ApiKey) -> bool {
    use ApiKey::*;
    matches!(
        key,
        JoinGroup
            | SyncGroup
            | Heartbeat
            | LeaveGroup
            | ConsumerGroupHeartbeat
            | OffsetCommit
            | OffsetDelete
            | DeleteGroups
    )
}

/// Answers one request, or a run of offset commits, which then share a commit and a trip.
pub(in crate::kafka::api) async fn run(client: &Client, mut calls: Vec<Call>) -> Result<Reply> {
    let mut errands = BTreeMap::<StrBytes, (ForwardedRequest, Vec<usize>)>::new();
    for (place, call) in calls.iter_mut().enumerate() {
        let body = Body { version: call.version.into(), bytes: call.body.take().unwrap_or_default() };
        let group = body
            .group(call.key)
            .with_context(|| format!("its {:?} v{} request is malformed", call.key, call.version))?;
        let (errand, places) = errands.entry(group).or_insert_with(|| {
            let (client_id, client_host) = (call.client_id.to_string(), client.host.to_string());
            let (key, seen, login) = (call.key as i32, call.seen, client.caller().login.clone());
            (ForwardedRequest { key, client_id, client_host, requests: Vec::new(), seen, login }, Vec::new())
        });
        errand.requests.push(body);
        places.push(place);
    }
    let deliveries = errands.into_iter().map(|(group, (errand, places))| async move {
        anyhow::Ok(places.into_iter().zip(deliver(client, &group, errand).await?))
    });
    let bodies = BTreeMap::from_iter(try_join_all(deliveries.collect::<Vec<_>>()).await?.into_iter().flatten());
    let mut frame = Rope::default();
    for (call, bytes) in calls.iter().zip(bodies.into_values()) {
        let mut body = Rope::default();
        body.push(bytes);
        frame.append(call.frame(body).frame);
    }
    Ok(Reply { frame, memory: None })
}

async fn deliver(client: &Client, group: &str, errand: ForwardedRequest) -> Result<Vec<Bytes>> {
    let (node, key) = (client.node(), errand.key()?);
    let coordinator = node.manifest.snapshot().coordinator(group).cloned();
    let excuse = match coordinator {
        // Its client may have gone on to commit later offsets over another connection.
        _ if key == ApiKey::OffsetCommit && client.closing.is_cancelled() => Some(GroupError::NotCoordinator),
        // Any writer can do these, and none needs to be listed yet.
        _ if node.me.is_writer && matches!(key, ApiKey::OffsetDelete | ApiKey::DeleteGroups) => None,
        Some(coordinator) if coordinator.id == node.me.id => None,
        Some(coordinator) => match relay(client, &coordinator, group, &errand, key).await {
            Some(bodies) => return Ok(bodies),
            None => Some(GroupError::NotCoordinator),
        },
        None => Some(GroupError::Unavailable("no writer is up".into())),
    };
    errand.run(node, excuse, &client.closing).await
}

async fn relay(
    client: &Client,
    to: &NodeInfo,
    group: &str,
    errand: &ForwardedRequest,
    key: ApiKey,
) -> Option<Vec<Bytes>> {
    let (node, is_parked) = (client.node(), matches!(key, ApiKey::JoinGroup | ApiKey::SyncGroup));
    let mut states = node.manifest.subscribe();
    let deposed =
        async { drop(states.wait_for(|state| state.coordinator(group).is_none_or(|now| now.id != to.id)).await) };
    let answer = tokio::select! {
        biased;
        answer = peer::forward(node, to, peer::PeerApi::Groups, errand.encode_to_vec().into()) => answer.ok()?,
        () = deposed => return None,
        () = client.closing.cancelled(), if is_parked => return None,
        () = tokio::time::sleep(RELAY_TIMEOUT), if !is_parked => return None,
    };
    Responses::decode(answer)
        .ok()
        .map(|responses| responses.bodies)
        .filter(|bodies| bodies.len() == errand.requests.len())
}

/// The coordinator's side. It never relays in turn.
pub(crate) async fn answer_relayed(node: &Node, message: Bytes) -> Result<Bytes> {
    let bodies = ForwardedRequest::decode(message)?.run(node, None, &CancellationToken::new()).await?;
    Ok(Responses { bodies }.encode_to_vec().into())
}

impl ForwardedRequest {
    fn key(&self) -> Result<ApiKey> {
        ApiKey::try_from(self.key as i16).ok().context("an errand has an unknown API key")
    }

    async fn run(&self, node: &Node, excuse: Option<GroupError>, closing: &CancellationToken) -> Result<Vec<Bytes>> {
        let origin = Origin {
            client_id: self.client_id.clone(),
            client_host: self.client_host.clone(),
            login: self.login.clone(),
        };
        let caller = Principal::recall(self.login.clone(), &self.client_host);
        let (desk, first) = (
            &RequestContext { node, origin, caller, seen: self.seen, excuse, closing },
            self.requests.first().context("an errand is empty")?,
        );
        macro_rules! handle {
            ($handler:path) => {
                Ok(vec![first.answer($handler(desk, first.request()?, first.version as i16).await)?])
            };
        }
        match self.key()? {
            ApiKey::JoinGroup => handle!(members::join_group),
            ApiKey::SyncGroup => handle!(members::sync_group),
            ApiKey::Heartbeat => handle!(members::heartbeat),
            ApiKey::LeaveGroup => handle!(members::leave_group),
            ApiKey::ConsumerGroupHeartbeat => handle!(members::consumer_group_heartbeat),
            ApiKey::OffsetDelete => handle!(delete::offset_delete),
            ApiKey::DeleteGroups => handle!(delete::delete_groups),
            ApiKey::OffsetCommit => {
                let requests = self.requests.iter().map(|body| Ok((body.request()?, body.version as i16)));
                let responses = offsets::offset_commit(desk, requests.collect::<Result<_>>()?).await;
                self.requests.iter().zip(responses).map(|(body, response)| body.answer(response)).collect()
            }
            key => bail!("{key:?} is no errand"),
        }
    }
}

impl Body {
    fn request<R: Decodable>(&self) -> Result<R> {
        R::decode(&mut self.bytes.clone(), self.version as i16)
    }

    fn answer(&self, response: impl Encodable) -> Result<Bytes> {
        let mut bytes = Vec::new();
        response.encode(&mut bytes, self.version as i16).context("cannot encode an answer about a group")?;
        Ok(bytes.into())
    }

    fn group(&self, key: ApiKey) -> Result<StrBytes> {
        let group = match key {
            ApiKey::JoinGroup => self.request::<JoinGroupRequest>()?.group_id,
            ApiKey::SyncGroup => self.request::<SyncGroupRequest>()?.group_id,
            ApiKey::Heartbeat => self.request::<HeartbeatRequest>()?.group_id,
            ApiKey::LeaveGroup => self.request::<LeaveGroupRequest>()?.group_id,
            ApiKey::ConsumerGroupHeartbeat => self.request::<ConsumerGroupHeartbeatRequest>()?.group_id,
            ApiKey::OffsetCommit => self.request::<OffsetCommitRequest>()?.group_id,
            ApiKey::OffsetDelete => self.request::<OffsetDeleteRequest>()?.group_id,
            _ => self.request::<DeleteGroupsRequest>()?.groups_names.pop().unwrap_or_default(),
        };
        Ok(group.0)
    }
}

impl RequestContext<'_> {
    /// Whether the errand may go ahead.
    pub async fn check(&self, operation: AclOperation, group: &str) -> Result<(), GroupError> {
        let on = Resource::Group(group);
        self.node.authenticator.rights(&self.caller, |rights| rights.may(operation, on)).await?.check(operation, on)?;
        self.excuse.clone().map_or(Ok(()), Err)
    }

    pub async fn rights_on(&self, operation: AclOperation, topics: &[&str]) -> Result<Authorizer, GroupError> {
        let has_all = |rights: &Authorizer| topics.iter().all(|topic| rights.may(operation, Resource::Topic(topic)));
        Ok(self.node.authenticator.rights(&self.caller, has_all).await?)
    }

    pub async fn call(&self, group: &str, call: siltlog_groups::Call) -> Result<Answer, GroupError> {
        self.check(AclOperation::Read, group).await?;
        if let siltlog_groups::Call::Beat(ConsumerHeartbeat { topics: Some(topics), .. }) = &call {
            let topics = Vec::from_iter(topics.iter().map(String::as_str));
            let rights = self.rights_on(AclOperation::Describe, &topics).await?;
            topics.iter().try_for_each(|topic| rights.check(AclOperation::Describe, Resource::Topic(topic)))?;
        }
        let is_parked = matches!(call, siltlog_groups::Call::Join(_) | siltlog_groups::Call::Sync(_));
        tokio::select! {
            biased;
            answer = self.node.groups.call(group, call) => answer,
            // A rebalance can take minutes, and the node may be stopping.
            () = self.closing.cancelled(), if is_parked => Err(GroupError::NotCoordinator),
        }
    }
}
