//! Decides which node runs a request about a group, and checks the requests that need no coordinator.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use siltlog_admin::AdminError;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::protocol::groups::{ForwardedRequest, ForwardedResponse};
use siltlog_groups::GroupError;
use siltlog_metadata::groups::{CONSUMER, GroupMembership, GroupType};
use siltlog_metadata::{NodeInfo, State};
use tokio_util::sync::CancellationToken;

use crate::node::Node;

/// The kinds of request that change a group, as far as routing them differs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupRequestKind {
    /// JoinGroup and SyncGroup wait for the other members, which can take minutes.
    WaitsForMembers,
    /// Heartbeats and LeaveGroup are answered as soon as their effects are committed.
    Prompt,
    OffsetCommit,
    /// Deleting offsets or groups needs no coordinator, so any writer does it.
    Deletion,
}

/// Where a request about a group is run.
pub enum GroupRoute {
    Here,
    Coordinator(Arc<NodeInfo>),
    /// The request is not run, and gets this error.
    Refused(GroupError),
}

/// The longest wait for a forwarded request that does not wait for other members. It is longer than the coordinator
/// waits for the store.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(15);

impl Node {
    /// Chooses the node that runs a request about `group`. `closing` is cancelled once the client's connection is
    /// closing.
    pub fn route_group_request(&self, group: &str, kind: GroupRequestKind, closing: &CancellationToken) -> GroupRoute {
        match (kind, self.manifest.snapshot().coordinator(group)) {
            // The client may have gone on to commit later offsets over another connection.
            (GroupRequestKind::OffsetCommit, _) if closing.is_cancelled() => {
                GroupRoute::Refused(GroupError::NotCoordinator)
            }
            // This writer need not even be listed in the chain yet.
            (GroupRequestKind::Deletion, _) if self.me.is_writer => GroupRoute::Here,
            (_, Some(coordinator)) if coordinator.id == self.me.id => GroupRoute::Here,
            (_, Some(coordinator)) => GroupRoute::Coordinator(coordinator.clone()),
            (_, None) => GroupRoute::Refused(GroupError::Unavailable("no writer is up".into())),
        }
    }

    /// Returns the coordinator's response to each of the requests. Returns `None` if it gave none, or lost the group
    /// meanwhile; the client must then look for the coordinator again.
    pub async fn forward_group_request(
        &self,
        coordinator: &NodeInfo,
        group: &str,
        kind: GroupRequestKind,
        request: &ForwardedRequest,
        closing: &CancellationToken,
    ) -> Option<Vec<Bytes>> {
        let mut states = self.manifest.subscribe();
        let has_moved =
            |state: &Arc<State>| state.coordinator(group).is_none_or(|current| current.id != coordinator.id);
        let moved = async { drop(states.wait_for(has_moved).await) };
        let waits_for_members = kind == GroupRequestKind::WaitsForMembers;
        let answer = tokio::select! {
            biased;
            answer = self.forward(coordinator, PeerApi::Groups, request.encode_to_vec().into()) => answer.ok()?,
            () = moved => return None,
            () = closing.cancelled(), if waits_for_members => return None,
            () = tokio::time::sleep(FORWARD_TIMEOUT), if !waits_for_members => return None,
        };
        Some(ForwardedResponse::decode(answer).ok()?.bodies).filter(|bodies| bodies.len() == request.bodies.len())
    }
}

/// Under KIP-848 a member says who it is when it fetches offsets, and is refused if its epoch is old. A client that
/// gives neither an id nor an epoch is not a member, and may fetch any group's offsets.
pub fn check_offset_fetch(state: &State, group: &str, member_id: Option<&str>, epoch: i32) -> Result<(), GroupError> {
    let membership = state.group(group).map(|group| &group.membership);
    let Some(membership) = membership.filter(|membership| membership.metadata.group_type() == GroupType::Consumer)
    else {
        return Ok(());
    };
    if member_id.is_none() && epoch < 0 {
        return Ok(());
    }
    match membership.member(member_id.unwrap_or_default()).ok_or(GroupError::UnknownMember)? {
        member if member.epoch == epoch => Ok(()),
        member if member.is_classic() => Err(GroupError::IllegalGeneration),
        _ => Err(GroupError::StaleEpoch),
    }
}

/// Returns the group's membership if any of its offsets may be deleted. None may while it has members that are not
/// consumers, since their subscriptions cannot be read.
pub fn check_offset_deletion<'a>(state: &'a State, group: &str) -> Result<&'a GroupMembership, AdminError> {
    if group.is_empty() {
        return Err(AdminError::InvalidGroupName);
    }
    let membership = &state.group(group).ok_or_else(|| AdminError::NoSuchGroup(group.into()))?.membership;
    match membership.is_empty() || membership.metadata.protocol_type == CONSUMER {
        true => Ok(membership),
        false => Err(AdminError::GroupActive(group.into())),
    }
}
