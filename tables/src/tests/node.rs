//! Tests when nodes take their turns.

use std::collections::BTreeMap;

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

#[tokio::test(start_paused = true)]
async fn a_restarted_node_does_not_wait_long_for_its_earlier_run() {
    let world = World::new(1, |_| {}).await;
    for _ in 0..3 {
        let (node, _) = world.syncer(SyncOptions::for_node(64 << 20)).await;
        let waited = tokio::select! { () = node.run_forever() => unreachable!(), waited = world.freshness() => waited };
        assert!(waited <= Duration::from_secs(6), "{waited:?}");
        world.advance_clock(10_000);
    }
}

#[tokio::test(start_paused = true)]
async fn nodes_that_start_later_take_their_share_of_the_tables_and_keep_it() {
    let world = World::new(1, |_| {}).await;
    let first = world.state().await.definition;
    for number in 3..8 {
        let definition = TableDefinition { id: number.into(), name: format!("t{number}"), ..first.clone() };
        world.submit(Request::CreateTable(CreateTable { definition })).await;
    }
    let owners_after_writes = async || {
        for _ in 0..60 {
            world.write(0, &[row(PAST_MS, "k", Some("{}"))]).await;
            sleep(Duration::from_secs(1)).await;
            world.advance_clock(1000);
        }
        Vec::from_iter(world.manifest.sync().await.unwrap().all_tables().map(|table| table.owner.unwrap()))
    };
    let run = async || world.syncer(SyncOptions::for_node(64 << 20)).await.0.run_forever().await;
    let story = async {
        owners_after_writes().await;
        let watch = async { [owners_after_writes().await, owners_after_writes().await] };
        tokio::select! { () = run() => unreachable!(), () = run() => unreachable!(), owners = watch => owners }
    };
    let [owners, later] = tokio::select! { () = run() => unreachable!(), owners = story => owners };
    let mut counts = BTreeMap::<u64, u32>::new();
    owners.iter().for_each(|owner| *counts.entry(*owner).or_default() += 1);
    assert_eq!((Vec::from_iter(counts.into_values()), later), (vec![2, 2, 2], owners));
}

#[tokio::test(start_paused = true)]
async fn a_restarted_node_goes_on_at_once_with_records_that_are_overdue() {
    let world = World::new(1, |definition| definition.settings.every_ms = 3_600_000).await;
    let (node, _) = world.syncer(SyncOptions::for_node(64 << 20)).await;
    tokio::select! { () = node.run_forever() => unreachable!(), _ = world.freshness() => {} }
    // These records were written long before the table's last commit, as those of an unfinished backfill are.
    world.advance_clock(-7_200_000);
    world.write(0, &[row(PAST_MS, "old", Some("{}"))]).await;
    world.advance_clock(7_200_000);
    let (node, _) = world.syncer(SyncOptions::for_node(64 << 20)).await;
    let waited = tokio::select! { () = node.run_forever() => unreachable!(), waited = world.freshness() => waited };
    assert!(waited <= Duration::from_secs(6), "{waited:?}");
}
