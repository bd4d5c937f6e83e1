//! Submissions land in the order in which they were made, whatever becomes of their uploads and sessions.

use siltlog_metadata::{Epoch, Request};
use siltlog_store::RequestKind::Put;
use siltlog_store::faulty::{Bucket, Fault};
use tokio::time::sleep;

use super::harness::{PAUSE, offset, replay, start, two_processes};
use crate::chain::keys;
use crate::{OrderingGroup, SubmitError};

#[tokio::test(start_paused = true)]
async fn a_new_session_does_not_overtake_the_old_one() {
    let (bucket, a, b) = two_processes().await;
    a.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE));
    let old = a.send_large(1);
    b.manifest.submit(Request::AdvanceEpoch(())).await.unwrap();
    assert_eq!(a.manifest.sync().await.unwrap().epoch(), Epoch(1));
    let new = a.send(2);
    let (old, new) = (old.await.unwrap(), new.await.unwrap());
    assert_eq!((old.epoch, new.epoch), (0, 1));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_fails_for_good_fails_all_behind_it_and_the_process_carries_on() {
    let (bucket, a, _) = two_processes().await;
    a.client.inject(|_, key| key.starts_with(keys::SEGMENTS).then_some(Fault::Refuse));
    let group = OrderingGroup::default();
    let (before, failing, behind) = (a.send(1), a.send_large(2), a.send_as(3, 2, None, vec![group.clone()]));
    assert_eq!(offset(before).await, Ok(0));
    for pending in [failing, behind] {
        assert!(matches!(pending.await, Err(SubmitError::NotStored(cause)) if cause.contains("PUT segments/")));
    }
    a.client.heal();
    assert!(matches!(a.send_as(4, 2, None, vec![group]).await, Err(SubmitError::NotStored(_))));
    assert_eq!(offset(a.send_large(5)).await, Ok(1));
    assert_eq!(replay(&bucket).await, [1, 5]);
}

#[tokio::test(start_paused = true)]
async fn uploads_overlap_and_still_land_in_order() {
    let (bucket, a, _) = two_processes().await;
    a.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE));
    let sent = [a.send_large(1), a.send_large(2), a.send(3)];
    sleep(PAUSE / 2).await;
    assert_eq!(a.client.store.list(keys::SEGMENTS, "").await.unwrap().len(), 1);
    futures_util::future::join_all(sent).await;
    assert_eq!(replay(&bucket).await, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_hangs_counts_as_a_wait() {
    let process = start(&Bucket::default(), 1).await;
    process.pause();
    let pending = process.send_large(1);
    process.resume().await;
    assert_eq!(process.manifest.oldest_submission_wait(), Some(PAUSE / 2));
    assert_eq!((offset(pending).await, process.manifest.oldest_submission_wait()), (Ok(0), None));
}
