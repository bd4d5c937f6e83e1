//! Upgrades: a store begins at the first format level, and is raised to the newest while writers of both levels join
//! and leave.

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
    world.chain.lock().on_put(&key, &bytes);
}

/// Draws the format level that a node which starts now will support.
pub fn draw_level(world: &World) -> FormatLevel {
    let may_be_old = world.chain.lock().head.format_level() == FormatLevel::FIRST;
    if may_be_old && world.should_inject(0.3) { FormatLevel::FIRST } else { FormatLevel::NEWEST }
}

/// Resolves when a node that supports `level` would meet a commit that it cannot read.
pub async fn until_unsupported(manifest: &Manifest, level: FormatLevel) {
    drop(manifest.subscribe().wait_for(|state| state.format_level() > level).await);
}

/// Tries `siltlog upgrade` now and then. After the fault phase it stops all the old nodes, and goes on until the level
/// is raised.
pub async fn run(world: Arc<World>) {
    let is_old = || world.chain.lock().head.format_level() < FormatLevel::NEWEST;
    // While the peer channel is cut, a dead writer may stay listed forever, and would block the upgrade.
    while is_old() && (world.faults_enabled() || !world.config.links_stay_cut) {
        world.sleep_ms(0..4000).await;
        for process in
            world.live_nodes().into_iter().filter(|process| process.me().id.format_level() < FormatLevel::NEWEST)
        {
            if !world.faults_enabled() || world.chance(0.2) {
                process.terminate();
            }
        }
        if let Some(process) = world.any_writer() {
            process.pid.spawn(async move {
                _ = process.manifest.submit(Request::RaiseFormatLevel(FormatLevel::NEWEST.0)).await
            });
        }
    }
}
