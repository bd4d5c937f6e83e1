//! What befalls whole processes and links while the storm lasts.

use std::sync::Arc;
use std::time::Duration;

use crate::executor::{OUTSIDE, Pid};
use crate::world::World;

pub async fn rage(world: Arc<World>) {
    let count = world.plan.servers.len();
    let longest_lull_ms = world.draw(1000..8000);
    loop {
        world.sleep_ms(0..longest_lull_ms).await;
        if !world.is_stormy() {
            return;
        }
        // The sequencer's share of misfortune is the most telling.
        let sequencer = world.chain.lock().head.sequencer().filter(|_| world.chance(0.5)).map(|member| member.id);
        let nodes = world.live_nodes();
        let node = nodes.iter().find(|node| Some(node.me().id) == sequencer).or_else(|| world.pick(&nodes));
        let Some(node) = node.cloned() else { continue };
        let (place, fate): (usize, _) = (node.me().peer_address.parse().unwrap(), world.draw(0..7));
        world.note((
            place,
            ["is killed", "is stopped", "is paused", "is cut off", "is cut", "loses the store", "and all lose it"]
                [fate],
        ));
        match fate {
            0 => node.pid.kill(),
            1 => node.terminate(),
            2 => pause(&world, node.pid),
            3 => cut(&world, (0..count).flat_map(|other| [(place, other), (other, place)]).collect()),
            4 => cut(
                &world,
                vec![if world.chance(0.5) { (place, world.draw(0..count)) } else { (world.draw(0..count), place) }],
            ),
            5 => outage(&world, vec![place]),
            _ => outage(&world, (0..count).collect()),
        }
    }
}

/// Some pauses last an hour. The others are at work for the first and last seconds of it, and all leap over the rest.
pub fn pause(world: &Arc<World>, pid: Pid) {
    let world = world.clone();
    pid.pause();
    OUTSIDE.spawn(async move {
        world.sleep_ms(100..6000).await;
        if world.meets_fault(0.1) {
            world.note("an hour passes");
            tokio::time::advance(Duration::from_secs(3600)).await;
            world.sleep_ms(100..6000).await;
        }
        pid.resume();
    });
}

fn cut(world: &Arc<World>, ways: Vec<(usize, usize)>) {
    let world = world.clone();
    world.cuts.lock().extend(&ways);
    OUTSIDE.spawn(async move {
        world.sleep_ms(500..15_000).await;
        if world.is_stormy() {
            world.cuts.lock().retain(|way| !ways.contains(way));
        }
    });
}

fn outage(world: &Arc<World>, places: Vec<usize>) {
    let world = world.clone();
    world.outages.lock().extend(&places);
    OUTSIDE.spawn(async move {
        world.sleep_ms(200..6000).await;
        world.outages.lock().retain(|place| !places.contains(place));
    });
}
