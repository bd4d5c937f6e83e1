//! Tests when nodes take their turns.

use siltlog_store::RequestKind;
use tokio::time::{Instant, sleep};

use super::*;

impl World {
    /// Writes a record, and returns how long it takes until the table has it.
    async fn freshness(&self) -> Duration {
        let (offset, started) = (self.write(0, &[row(PAST_MS, "k", Some("{}"))]).await[0].offset, Instant::now());
        while self.state().await.next_offset(0).0 <= offset {
            sleep(Duration::from_millis(100)).await;
        }
        started.elapsed()
    }
}

fn puts(client: &Client) -> u64 {
    client.store.meter().usage(RequestKind::Put).requests
}

#[tokio::test(start_paused = true)]
async fn a_node_keeps_a_table_fresh_beside_a_command_and_writes_nothing_when_idle() {
    let world = World::new(1, |_| {}).await;
    let (node, client) = world.syncer(SyncOptions::for_node(64 << 20)).await;
    let story = async {
        for round in 0..12 {
            assert!(world.freshness().await <= Duration::from_secs(11));
            if round == 5 {
                world.add(&["{}"]).await;
            }
        }
        sleep(Duration::from_secs(60)).await;
        let before = puts(&client);
        sleep(Duration::from_secs(2 * 3600)).await;
        assert_eq!(puts(&client), before);
        assert!(world.freshness().await <= Duration::from_secs(2));
    };
    tokio::select! { () = node.run_forever() => unreachable!(), () = story => {} }
    assert_eq!(world.rows().await.len(), 14);
}

#[tokio::test(start_paused = true)]
async fn a_second_node_stands_by_until_the_owner_has_gone() {
    let world = World::new(1, |_| {}).await;
    let nodes =
        [world.syncer(SyncOptions::for_node(64 << 20)).await, world.syncer(SyncOptions::for_node(64 << 20)).await];
    let mut running = nodes.each_ref().map(|(node, _)| Box::pin(node.run_forever()));
    let story = async {
        let mut before = [0; 2];
        for round in 0..8 {
            assert!(world.freshness().await <= Duration::from_secs(12));
            before = if round == 2 { nodes.each_ref().map(|(_, client)| puts(client)) } else { before };
        }
        Vec::from_iter((0..2).filter(|at| puts(&nodes[*at].1) == before[*at]))
    };
    let both = futures_util::future::join_all(running.iter_mut());
    let idle = tokio::select! { _ = both => unreachable!(), idle = story => idle };
    let [standby] = idle[..] else { panic!("both nodes write") };
    let story = async { [world.freshness().await, world.freshness().await] };
    let [first, second] = tokio::select! { () = &mut running[standby] => unreachable!(), waits = story => waits };
    assert!(first < Duration::from_secs(60) && second <= Duration::from_secs(11), "{first:?} {second:?}");
}
