//! Processes that race for slots, and commits whose answers go wrong.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_store::RequestKind::Put;
use siltlog_store::faulty::{Bucket, Fault};
use tokio::time::sleep;

use super::harness::{PAUSE, offset, open_error, replay, start, two_processes};
use crate::MAX_INLINE_BYTES;
use crate::chain::keys;

#[tokio::test(start_paused = true)]
async fn two_writers_never_hand_out_the_same_offset() {
    let (bucket, a, b) = two_processes().await;
    let mut expected = BTreeMap::new();
    for label in (0..40).step_by(2) {
        let (first, second) = tokio::join!(offset(a.send(label)), offset(b.send(label + 1)));
        expected.extend([(first.unwrap(), label), (second.unwrap(), label + 1)]);
    }
    assert_eq!(replay(&bucket).await, expected.into_values().collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn whatever_becomes_of_a_commits_first_attempt_it_lands_once() {
    let late = [1, 15, 25, 5000].map(|ms| Fault::LandLate(Duration::from_millis(ms)));
    for fault in [Fault::LoseReply, Fault::Conflict, Fault::Refuse, Fault::Delay(Duration::from_secs(3600))]
        .into_iter()
        .chain(late)
    {
        let (bucket, a, _) = two_processes().await;
        a.client.inject_once(Put, keys::COMMITS, fault);
        assert_eq!(offset(a.send(1)).await, Ok(0), "{fault:?}");
        assert_eq!(offset(a.send(2)).await, Ok(1), "{fault:?}");
        sleep(PAUSE).await;
        assert_eq!(replay(&bucket).await, [1, 2], "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_is_not_taken_for_a_win_when_a_rival_has_the_slot() {
    let (bucket, a, b) = two_processes().await;
    assert_eq!(offset(b.send(1)).await, Ok(0));
    a.client.inject_once(Put, keys::COMMITS, Fault::LoseReply);
    assert_eq!(offset(a.send(2)).await, Ok(1));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_small_segment_costs_one_put_and_a_large_one_two() {
    let (_, a, _) = two_processes().await;
    let before = a.requests(Put);
    offset(a.send_as(1, MAX_INLINE_BYTES, None, Vec::new())).await.unwrap();
    assert_eq!(a.requests(Put) - before, 1);
    offset(a.send_large(2)).await.unwrap();
    assert_eq!(a.requests(Put) - before, 3);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_at_any_moment_cancels_nothing() {
    let (bucket, a, _) = two_processes().await;
    for label in 0..40 {
        let _ = tokio::time::timeout(Duration::from_millis(label.into()), a.send(label)).await;
        let _ = tokio::time::timeout(Duration::from_millis(label.into()), a.manifest.sync()).await;
    }
    assert_eq!(offset(a.send(40)).await, Ok(40));
    assert_eq!(replay(&bucket).await, Vec::from_iter(0..=40));
}

#[tokio::test(start_paused = true)]
async fn racing_creators_agree_on_one_cluster_and_a_reader_creates_none() {
    let bucket = Bucket::default();
    assert!(open_error(&bucket).await.contains("no Siltlog store"));
    let (a, b) = tokio::join!(start(&bucket, 1), start(&bucket, 2));
    assert_eq!(a.manifest.cluster_id(), b.manifest.cluster_id());
}
