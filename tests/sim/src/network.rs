//! The peer channel. A call or its answer may be lost, and a call may arrive late, or twice.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::{Network, PeerError};
use siltlog_metadata::{NodeId, NodeInfo};

use crate::executor::OUTSIDE;
use crate::world::World;

pub struct Wires {
    pub world: Arc<World>,
    /// The caller's place in the plan.
    pub from: usize,
}

impl Network for Wires {
    fn call(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>> {
        let (world, id) = (self.world.clone(), to.id);
        let way = (self.from, to.peer_address.parse().unwrap());
        let is_bad = |world: &World| world.meets_fault(world.plan.bad_calls / 3.0);
        if is_bad(&world) {
            let (world, message) = (world.clone(), message.clone());
            OUTSIDE.spawn(async move {
                world.sleep_ms(0..10_000).await;
                let _ = deliver(&world, way.1, id, api, message).await;
            });
        }
        // A forwarded request that is slow on its way can land after its client has gone on to another transaction.
        let is_slow = api == PeerApi::Transactions && world.meets_fault(0.4);
        let call = async move {
            world.sleep_ms(0..if is_slow { 2000 } else { 3 }).await;
            let is_lost = |world: &World| world.cuts.lock().contains(&way) || is_bad(world);
            if !is_lost(&world) {
                let answer = deliver(&world, way.1, id, api, message).await;
                world.sleep_ms(0..3).await;
                if !is_lost(&world) {
                    return answer;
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

async fn deliver(world: &World, place: usize, id: NodeId, api: PeerApi, message: Bytes) -> Result<Bytes, PeerError> {
    let node = world.nodes.lock().get(&place).filter(|node| node.me().id == id && node.pid.is_alive()).cloned();
    let node = node.ok_or_else(|| PeerError::Gone("nobody is there".into()))?;
    let answer = node.pid.run(async move { node.node().answer_peer(api, message).await });
    answer.await.map_err(|_| PeerError::Lost("it died".into()))?
}
