//! What it costs to start up and to stay at the head of the chain.

use std::time::Duration;

use siltlog_store::Access;
use siltlog_store::RequestKind::{Get, Head, Put};
use siltlog_store::faulty::Fault;
use tokio::time::sleep;

use super::harness::{PAUSE, offset, open, start, two_processes};
use crate::chain::keys;

#[tokio::test(start_paused = true)]
async fn an_idle_process_writes_nothing_reads_little_and_still_notices_others() {
    let (_, a, b) = two_processes().await;
    let before = [a.requests(Put), a.requests(Get) + a.requests(Head)];
    sleep(Duration::from_secs(100)).await;
    assert_eq!(a.requests(Put), before[0]);
    assert!(a.requests(Get) + a.requests(Head) - before[1] <= 200);

    a.client.inject(|_, _| Some(Fault::Refuse));
    offset(b.send(1)).await.unwrap();
    sleep(Duration::from_secs(100)).await;
    a.client.heal();
    sleep(Duration::from_secs(2)).await;
    assert_eq!(a.manifest.snapshot(), b.manifest.snapshot());
}

#[tokio::test(start_paused = true)]
async fn syncs_share_a_read_but_never_one_that_began_before_them() {
    let (_, a, b) = two_processes().await;
    let before = a.requests(Get);
    futures_util::future::try_join_all((0..100).map(|_| a.manifest.sync())).await.unwrap();
    assert_eq!(a.requests(Get) - before, 1);

    a.client.inject_once(Head, keys::RETIRED, Fault::Delay(PAUSE));
    let late = async {
        sleep(Duration::from_millis(100)).await;
        offset(b.send(1)).await.unwrap();
        a.manifest.poll_mark()
    };
    let arrival = tokio::join!(a.manifest.sync(), late).1;
    assert_eq!(a.manifest.sync_since(arrival).await.unwrap(), b.manifest.snapshot());
    let before = a.requests(Get);
    a.manifest.sync_since(arrival).await.unwrap();
    assert_eq!(a.requests(Get), before);

    a.client.inject_once(Head, keys::RETIRED, Fault::Delay(PAUSE));
    let late = async {
        sleep(Duration::from_millis(100)).await;
        offset(b.send(2)).await.unwrap();
        a.manifest.sync().await.unwrap()
    };
    assert_eq!(tokio::join!(a.manifest.sync(), late).1, b.manifest.snapshot());
}

#[tokio::test(start_paused = true)]
async fn start_up_reads_the_newest_checkpoint_and_a_missing_one_is_made_up() {
    let (bucket, a, _) = two_processes().await;
    a.advance_to(6).await;
    offset(a.send(1)).await.unwrap();
    let fresh = bucket.client(3);
    assert_eq!(open(&fresh, Access::Read).await.unwrap().snapshot(), a.manifest.snapshot());
    assert_eq!([Get, Put].map(|kind| fresh.store.meter().usage(kind).requests), [3, 0]);

    a.client.store.delete(&[keys::checkpoint(4), keys::checkpoint(5)]).await.unwrap();
    start(&bucket, 4).await.manifest.finish_background_writes().await;
    assert!(a.client.store.exists(&keys::checkpoint(5)).await.unwrap());
}
