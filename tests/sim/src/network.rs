//! The peer channel. A call or its response may be lost, and a call may arrive late or twice.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::{Network, PeerError};
use siltlog_metadata::{NodeId, NodeInfo};

use crate::executor::OUTSIDE;
use crate::world::World;

/// One node's end of the peer channel.
pub struct FaultyNetwork {
    pub world: Arc<World>,
    /// The calling node's index in `RunConfig::node_roles`.
    pub from: usize,
}

impl Network for FaultyNetwork {
    fn call(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>> {
        let (world, id) = (self.world.clone(), to.id);
        let link = (self.from, to.peer_address.parse().unwrap());
        let has_fault = |world: &World| world.should_inject(world.config.peer_fault_rate / 3.0);
        // A second copy of the call may arrive up to 10 s later.
        if has_fault(&world) {
            let (world, message) = (world.clone(), message.clone());
            OUTSIDE.spawn(async move {
                world.sleep_ms(0..10_000).await;
                let _ = deliver(&world, link.1, id, api, message).await;
            });
        }
        // A forwarded request that is slow on its way can land after its client has gone on to another transaction.
        let is_slow = api == PeerApi::Transactions && world.should_inject(0.4);
        let call = async move {
            world.sleep_ms(0..if is_slow { 2000 } else { 3 }).await;
            let is_lost = |world: &World| world.cut_links.lock().contains(&link) || has_fault(world);
            if !is_lost(&world) {
                let response = deliver(&world, link.1, id, api, message).await;
                world.sleep_ms(0..3).await;
                if !is_lost(&world) {
                    return response;
                }
            }
            match world.draw(0..4) {
                3 => Err(PeerError::Refused("another secret".into())),
                0 => Err(PeerError::Gone("refused".into())),
                1 => Err(PeerError::Lost("reset".into())),
                _ => std::future::pending().await,
            }
        };
        call.boxed()
    }
}

/// Runs a call in the process of the node at `node_index`, if that is still the node with this `id`.
async fn deliver(
    world: &World,
    node_index: usize,
    id: NodeId,
    api: PeerApi,
    message: Bytes,
) -> Result<Bytes, PeerError> {
    let process =
        world.nodes.lock().get(&node_index).filter(|process| process.me().id == id && process.pid.is_alive()).cloned();
    let process = process.ok_or_else(|| PeerError::Gone("nobody is there".into()))?;
    let response = process.pid.run(async move { process.node().answer_peer(api, message).await });
    response.await.map_err(|_| PeerError::Lost("it died".into()))?
}
