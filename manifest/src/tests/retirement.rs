//! Processes that are paused while the collector raises the floor and retires volumes.

use std::time::Duration;

use siltlog_metadata::{REMEMBERED_COMMITS, Refusal, Request, Slot};
use siltlog_store::RequestKind::Put;
use siltlog_store::faulty::Fault;
use tokio::time::sleep;

use super::harness::{PAUSE, VOLUME_COMMITS, offset, replay, start, two_processes};
use crate::chain::keys;

#[tokio::test(start_paused = true)]
async fn a_paused_writer_that_wins_a_collected_slot_acknowledges_nothing_that_is_lost() {
    let (bucket, a, b) = two_processes().await;
    a.pause();
    let zombie = a.send(1);
    b.advance_to(3).await;
    b.collect().await;
    a.resume().await;
    assert_eq!(offset(zombie).await, Ok(0));
    assert_eq!(replay(&bucket).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_false_win_that_closes_a_volume_has_no_successor() {
    let (bucket, a, b) = two_processes().await;
    for _ in 0..2 {
        a.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
    }
    assert_eq!(a.manifest.snapshot().next_slot().index, VOLUME_COMMITS - 1);
    a.pause();
    let closing = a.send(1);
    b.advance_to(1).await;
    // This is the earliest that a volume could be retired: the next one is still empty.
    b.client.store.upload(&keys::retired(0), &[]).await.unwrap();
    b.client.store.delete(&[keys::commit(Slot { volume: 0, index: VOLUME_COMMITS - 1 })]).await.unwrap();
    a.resume().await;
    let next = a.send(2);
    assert_eq!((offset(closing).await, offset(next).await), (Ok(0), Ok(1)));
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_follower_trusts_neither_an_empty_slot_nor_a_commit_in_a_retired_volume() {
    for has_zombie in [false, true] {
        let (bucket, a, b) = two_processes().await;
        let follower = start(&bucket, 3).await;
        follower.client.inject(|_, _| Some(Fault::Refuse));
        a.pause();
        let _zombie = has_zombie.then(|| a.send(1));
        b.advance_to(3).await;
        assert_eq!(offset(b.send(2)).await, Ok(0));
        b.collect().await;
        a.client.inject(|_, _| Some(Fault::Refuse));
        sleep(PAUSE * 2).await;
        let mut seen = follower.manifest.subscribe();
        follower.client.heal();
        seen.changed().await.unwrap();
        assert_eq!(seen.borrow().next_slot().volume, 3, "it showed a state that never was");
        assert_eq!(follower.manifest.sync().await.unwrap(), b.manifest.snapshot());
    }
}

#[tokio::test(start_paused = true)]
async fn a_process_that_the_floor_overtakes_uploads_again_and_its_clients_never_know() {
    let (bucket, a, b) = two_processes().await;
    a.client.inject_once(Put, keys::COMMITS, Fault::Delay(PAUSE));
    let sent = [a.send_large(1), a.send(2)];
    sleep(Duration::from_millis(100)).await;
    b.raise_floor().await;
    b.collect().await;
    assert_eq!(b.client.store.list(keys::SEGMENTS, "").await.unwrap(), [""; 0]);
    for (pending, expected) in sent.into_iter().zip(0..) {
        assert_eq!(offset(pending).await, Ok(expected));
    }
    assert_eq!(replay(&bucket).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn after_missing_retired_commits_only_what_cannot_repeat_is_sent_again() {
    for raises_floor in [false, true] {
        let (bucket, a, b) = two_processes().await;
        // The commit lands, and the process hears nothing more for a long time.
        let mut first = Some(Fault::LoseReply);
        a.client.inject(move |kind, _| first.take_if(|_| kind == Put).or(Some(Fault::Refuse)));
        let (idempotent, plain) = (a.send_as(1, 2, Some(0), Vec::new()), a.send(2));
        sleep(Duration::from_millis(100)).await;
        let never_left = a.send(3);
        if raises_floor {
            b.raise_floor().await;
        }
        b.advance_to(3 + REMEMBERED_COMMITS as u64 / VOLUME_COMMITS).await;
        b.collect().await;
        a.client.inject(|_, key| key.starts_with(&keys::volume(0)).then_some(Fault::Refuse));
        a.manifest.sync().await.unwrap();
        a.client.heal();
        assert_eq!(offset(idempotent).await, Ok(0));
        assert_eq!(offset(plain).await, Err(Refusal::OutcomeUnknown));
        assert_eq!(offset(never_left).await, Ok(2));
        assert_eq!(replay(&bucket).await, [1, 2, 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_recently_retired_commit_has_a_known_outcome_whether_it_landed_or_not() {
    for fault in [Fault::LoseReply, Fault::Refuse] {
        let (bucket, a, b) = two_processes().await;
        let mut first = Some(fault);
        a.client.inject(move |kind, _| first.take_if(|_| kind == Put).or(Some(Fault::Refuse)));
        let plain = a.send(1);
        sleep(Duration::from_millis(100)).await;
        b.raise_floor().await;
        b.advance_to(3).await;
        b.collect().await;
        a.client.inject(|_, key| key.starts_with(&keys::volume(0)).then_some(Fault::Refuse));
        a.manifest.sync().await.unwrap();
        a.client.heal();
        assert_eq!(offset(plain).await, Ok(0), "{fault:?}");
        assert_eq!(replay(&bucket).await, [1]);
    }
}
