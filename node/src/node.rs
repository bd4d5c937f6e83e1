//! The parts of a running node.

use std::sync::Arc;

use bytes::Bytes;
use siltlog_admin::Admin;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::{Cluster, Network, PeerError};
use siltlog_groups::GroupCoordinator;
use siltlog_manifest::{Manifest, ManifestError};
use siltlog_metadata::access::{Authorizer, Principal};
use siltlog_metadata::{NodeInfo, State};
use siltlog_reader::Reader;
use siltlog_records::validate::SchemaValidator;
use siltlog_writer::Writer;

use crate::handover::connections::ProducerConnections;
use crate::pause::{ArrivalBound, PauseDetector};
use crate::shutdown::Shutdown;
use crate::status::statuses::Statuses;

/// A handle on a running node. Clones share everything.
#[derive(Clone)]
pub struct Node {
    /// The node's roles and addresses, as the other nodes know them.
    pub me: Arc<NodeInfo>,
    pub is_compactor: bool,
    pub manifest: Manifest,
    pub cluster: Cluster,
    pub admin: Admin,
    pub writer: Writer,
    pub reader: Reader,
    pub groups: GroupCoordinator,
    pub shutdown: Shutdown,
    pub(crate) network: Arc<dyn Network>,
    pub(crate) pause_detector: Arc<PauseDetector>,
    pub(crate) producers: Arc<ProducerConnections>,
    pub(crate) schema_validator: SchemaValidator,
    pub(crate) statuses: Arc<Statuses>,
}

impl Node {
    /// What `principal` may do. If the state that this node knows does not allow enough, the head is read first,
    /// because the right may just have been granted and clients take a denial as final.
    pub async fn authorizer(
        &self,
        principal: &Principal,
        is_enough: impl FnOnce(&Authorizer) -> bool,
    ) -> Result<Authorizer, ManifestError> {
        match principal.authorizer(&self.manifest.snapshot()) {
            authorizer if authorizer.is_unlimited() || is_enough(&authorizer) => Ok(authorizer),
            _ => Ok(principal.authorizer(&*self.manifest.sync().await?)),
        }
    }

    /// Returns the state that this node knows if that `is_enough`, and otherwise the head. A request must not be
    /// refused for a topic or a partition that only a stale state lacks.
    pub async fn state_or_head(&self, is_enough: impl FnOnce(&State) -> bool) -> Result<Arc<State>, ManifestError> {
        let state = self.manifest.snapshot();
        if is_enough(&state) { Ok(state) } else { self.manifest.sync().await }
    }

    /// A moment before the arrival of the request that has just woken the calling task.
    pub fn arrival_bound(&self) -> ArrivalBound {
        self.pause_detector.arrival_bound()
    }

    /// The nodes that Metadata may name. A writer that has just been lost stays among them for a while, because
    /// librdkafka hangs up on a node that leaves Metadata, and resends batches that a writer which was only paused will
    /// still store.
    pub fn advertised_nodes(&self) -> Vec<Arc<NodeInfo>> {
        [self.cluster.nodes(), self.cluster.recently_lost_writers()].concat()
    }

    /// Sends a call on a client's behalf to a writer. A copy of a store lists the original's writers, so the call is
    /// sent only once that writer is known to have this node's store.
    pub async fn forward(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> Result<Bytes, PeerError> {
        self.cluster.confirm_same_store(to).await?;
        self.network.call(to, api, message).await
    }
}
