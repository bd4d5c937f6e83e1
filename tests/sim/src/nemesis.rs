//! The nemesis, which during the fault phase kills, stops and pauses nodes, and cuts them off from each other and from
//! the store.

use std::sync::Arc;
use std::time::Duration;

use crate::executor::{OUTSIDE, Pid};
use crate::world::World;

/// Injects one fault after another, at random intervals, until the fault phase ends.
pub async fn run(world: Arc<World>) {
    let node_count = world.config.node_roles.len();
    let max_interval_ms = world.draw(1000..8000);
    loop {
        world.sleep_ms(0..max_interval_ms).await;
        if !world.faults_enabled() {
            return;
        }
        // Half of the faults are aimed at the sequencer, because its failures are the likeliest to reveal a bug.
        let sequencer = world.chain.lock().head.sequencer().filter(|_| world.chance(0.5)).map(|node_info| node_info.id);
        let processes = world.live_nodes();
        let process =
            processes.iter().find(|process| Some(process.me().id) == sequencer).or_else(|| world.pick(&processes));
        let Some(process) = process.cloned() else { continue };
        let (node_index, fault): (usize, _) = (process.me().peer_address.parse().unwrap(), world.draw(0..7));
        world.trace((
            node_index,
            [
                "is killed",
                "is stopped",
                "is paused",
                "is isolated",
                "loses a link",
                "loses the store",
                "loses the store, as do all",
            ][fault],
        ));
        match fault {
            0 => process.pid.kill(),
            1 => process.terminate(),
            2 => pause(&world, process.pid),
            3 => cut_links(
                &world,
                (0..node_count).flat_map(|other| [(node_index, other), (other, node_index)]).collect(),
            ),
            4 => cut_links(
                &world,
                vec![if world.chance(0.5) {
                    (node_index, world.draw(0..node_count))
                } else {
                    (world.draw(0..node_count), node_index)
                }],
            ),
            5 => start_outage(&world, vec![node_index]),
            _ => start_outage(&world, (0..node_count).collect()),
        }
    }
}

/// Pauses a process, and resumes it later. Some pauses last an hour: the other processes then work during its first and
/// last seconds, and time skips over the rest.
pub fn pause(world: &Arc<World>, pid: Pid) {
    let world = world.clone();
    pid.pause();
    OUTSIDE.spawn(async move {
        world.sleep_ms(100..6000).await;
        if world.should_inject(0.1) {
            world.trace("an hour passes");
            tokio::time::advance(Duration::from_secs(3600)).await;
            world.sleep_ms(100..6000).await;
        }
        pid.resume();
    });
}

/// Cuts the `links`, each from one node to another, for a random time.
fn cut_links(world: &Arc<World>, links: Vec<(usize, usize)>) {
    let world = world.clone();
    world.cut_links.lock().extend(&links);
    OUTSIDE.spawn(async move {
        world.sleep_ms(500..15_000).await;
        if world.faults_enabled() {
            world.cut_links.lock().retain(|link| !links.contains(link));
        }
    });
}

/// Keeps these nodes from reaching the store for a random time.
fn start_outage(world: &Arc<World>, node_indexes: Vec<usize>) {
    let world = world.clone();
    world.store_outages.lock().extend(&node_indexes);
    OUTSIDE.spawn(async move {
        world.sleep_ms(200..6000).await;
        world.store_outages.lock().retain(|node_index| !node_indexes.contains(node_index));
    });
}
