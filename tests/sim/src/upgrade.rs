//! A store that begins at the first format level, and is raised while writers of both levels come and go.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use siltlog_manifest::Manifest;
use siltlog_manifest::chain::{StoredCommit, keys};
use siltlog_metadata::{Commit, Fact, FormatLevel, Request, Slot, StoredFact};

use crate::world::World;

/// Writes the commit with which a binary of the first level begins a store.
pub async fn create_at_first_level(world: &World) {
    let facts = vec![StoredFact { fact: Some(Fact::ClusterCreated(1.into())) }];
    let commit = Commit { id: 1.into(), time_ms: world.clocks.true_ms(), facts, ..Commit::default() };
    let (key, bytes) = (keys::commit(Slot::default()), StoredCommit::encode(commit, FormatLevel::FIRST).envelope);
    world.objects.put(&key.as_str().into(), bytes.clone().into()).await.unwrap();
    world.chain.lock().written(&key, &bytes);
}

/// The level that a server which starts now announces.
pub fn draw_level(world: &World) -> FormatLevel {
    let may_be_old = world.chain.lock().head.format_level() == FormatLevel::FIRST;
    if may_be_old && world.meets_fault(0.3) { FormatLevel::FIRST } else { FormatLevel::NEWEST }
}

/// Resolves when a server of `level` would meet a commit that it cannot read.
pub async fn outgrown(manifest: &Manifest, level: FormatLevel) {
    drop(manifest.subscribe().wait_for(|state| state.format_level() > level).await);
}

/// Runs `siltlog upgrade` now and then. After the storm it stops the old servers, and goes on until the level is raised.
pub async fn operate(world: Arc<World>) {
    let is_old = || world.chain.lock().head.format_level() < FormatLevel::NEWEST;
    // With the channel cut, a dead writer may stay listed for ever.
    while is_old() && (world.is_stormy() || !world.plan.stays_cut) {
        world.sleep_ms(0..4000).await;
        for node in world.live_nodes().into_iter().filter(|node| node.me().id.format_level() < FormatLevel::NEWEST) {
            if !world.is_stormy() || world.chance(0.2) {
                node.terminate();
            }
        }
        if let Some(node) = world.any_writer() {
            node.pid
                .spawn(async move { _ = node.manifest.submit(Request::RaiseFormatLevel(FormatLevel::NEWEST.0)).await });
        }
    }
}
