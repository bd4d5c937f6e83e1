//! What a handler has when it runs at a group's coordinator. The client may be connected to another node.

use siltlog_cluster::protocol::groups::ForwardedRequest;
use siltlog_groups::{ClientInfo, ConsumerHeartbeat, GroupError, MembershipRequest, MembershipResponse};
use siltlog_metadata::Slot;
use siltlog_metadata::access::{AclOperation, Authorizer, Principal, Resource};
use siltlog_node::Node;
use tokio_util::sync::CancellationToken;

/// The client and the node of a request that is being run for a group.
pub(super) struct CoordinatorContext<'a> {
    pub node: &'a Node,
    pub client: ClientInfo,
    principal: Principal,
    /// Every commit before this slot was in the chain before the request arrived.
    pub next_slot_before_arrival: Slot,
    /// This is set if the request could not reach its coordinator. The handler then runs only to put this error into
    /// the right response.
    routing_error: Option<GroupError>,
    closing: &'a CancellationToken,
}

impl<'a> CoordinatorContext<'a> {
    pub fn new(
        node: &'a Node,
        request: &ForwardedRequest,
        routing_error: Option<GroupError>,
        closing: &'a CancellationToken,
    ) -> Self {
        let (client_id, client_host) = (request.client_id.clone(), request.client_host.clone());
        let principal = Principal::from_stored(request.login.clone(), &client_host);
        let client = ClientInfo { client_id, client_host, login: request.login.clone() };
        Self {
            node,
            client,
            principal,
            next_slot_before_arrival: request.next_slot_before_arrival,
            routing_error,
            closing,
        }
    }

    /// Succeeds if the client has this right on the group, and the request has reached a node that may run it.
    pub async fn check(&self, operation: AclOperation, group: &str) -> Result<(), GroupError> {
        let resource = Resource::Group(group);
        self.node
            .authorizer(&self.principal, |authorizer| authorizer.may(operation, resource))
            .await?
            .check(operation, resource)?;
        self.routing_error.clone().map_or(Ok(()), Err)
    }

    /// The rights by which to check `topics`. Nothing is read if all of them are allowed.
    pub async fn for_topics(&self, operation: AclOperation, topics: &[&str]) -> Result<Authorizer, GroupError> {
        let allows_all =
            |authorizer: &Authorizer| topics.iter().all(|topic| authorizer.may(operation, Resource::Topic(topic)));
        Ok(self.node.authorizer(&self.principal, allows_all).await?)
    }

    /// Checks a member's rights, and passes its request to the group's state machine.
    pub async fn call(&self, group: &str, request: MembershipRequest) -> Result<MembershipResponse, GroupError> {
        self.check(AclOperation::Read, group).await?;
        if let MembershipRequest::ConsumerHeartbeat(ConsumerHeartbeat { topics: Some(topics), .. }) = &request {
            let topics = Vec::from_iter(topics.iter().map(String::as_str));
            let authorizer = self.for_topics(AclOperation::Describe, &topics).await?;
            topics.iter().try_for_each(|topic| authorizer.check(AclOperation::Describe, Resource::Topic(topic)))?;
        }
        let waits_for_members = matches!(request, MembershipRequest::Join(_) | MembershipRequest::Sync(_));
        tokio::select! {
            biased;
            answer = self.node.groups.handle(group, request) => answer,
            // A rebalance can take minutes, and the node may be stopping.
            () = self.closing.cancelled(), if waits_for_members => Err(GroupError::NotCoordinator),
        }
    }
}
