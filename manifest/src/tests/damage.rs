//! Commits and checkpoints that are missing, corrupt or too new.

use bytes::Bytes;
use siltlog_metadata::access::{Acl, Acls};
use siltlog_metadata::{Commit, Fact, Request, Slot, StoredFact};
use siltlog_store::Access;
use siltlog_store::faulty::Fault;
use tokio::time::sleep;

use super::harness::{PAUSE, VOLUME_COMMITS, offset, open_error, two_processes};
use crate::chain::{envelope, keys};
use crate::{Manifest, ManifestError, ManifestOptions};

#[tokio::test(start_paused = true)]
async fn a_hole_below_a_listed_commit_is_never_taken_for_the_head() {
    for index in 0..VOLUME_COMMITS {
        let (bucket, a, _) = two_processes().await;
        a.advance_to(1).await;
        offset(a.send(1)).await.unwrap();
        let hole = keys::commit(Slot { volume: 0, index });
        a.client.store.delete(&[hole.clone(), keys::checkpoint(0)]).await.unwrap();
        assert!(open_error(&bucket).await.starts_with(&format!("{hole} is missing")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_process_does_not_commit_into_a_hole_or_an_emptied_store() {
    for index in [1, 2] {
        let (_, a, b) = two_processes().await;
        a.client.inject(|_, _| Some(Fault::Refuse));
        for label in [1, 2] {
            offset(b.send(label)).await.unwrap();
        }
        let lost = keys::commit(Slot { volume: 0, index });
        let to_delete = if index == 1 { b.client.store.list("", "").await.unwrap() } else { vec![lost.clone()] };
        b.client.store.delete(&to_delete).await.unwrap();
        sleep(PAUSE).await;
        a.client.heal();
        assert!(a.send(3).await.unwrap_err().to_string().contains(&format!("{lost} is missing")));
        assert!(!b.client.store.exists(&keys::commit(Slot { volume: 0, index: 2 })).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn any_damage_to_a_commit_is_named_and_any_to_a_checkpoint_is_passed_over() {
    let (bucket, a, _) = two_processes().await;
    a.advance_to(1).await;
    a.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
    let store = &a.client.store;
    for key in [keys::checkpoint(0), keys::commit(Slot { volume: 1, index: 0 })] {
        let intact = store.get(&key).await.unwrap().unwrap();
        let flipped = (0..intact.len())
            .map(|at| intact.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect());
        let cut = (0..intact.len()).map(|len| intact.slice(..len));
        for damaged in flipped.chain(cut).chain([Bytes::from(vec![0; intact.len()])]) {
            store.upload(&key, &[damaged]).await.unwrap();
            if key == keys::checkpoint(0) {
                let opened = Manifest::open(bucket.client(9).store, ManifestOptions::new(Access::Read)).await;
                assert_eq!(opened.unwrap().snapshot(), a.manifest.snapshot());
            } else {
                assert!(open_error(&bucket).await.starts_with(&format!("{key} is corrupt")));
            }
        }
        store.upload(&key, &[intact]).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_level_or_kind_stops_a_process_and_says_upgrade() {
    let (bucket, a, b) = two_processes().await;
    let (slot, parent) = (a.manifest.snapshot().next_slot(), a.manifest.snapshot().last_commit());
    let commit = Commit { slot, parent, facts: vec![StoredFact { fact: None }], ..Commit::default() };
    let object = envelope::encode(envelope::COMMIT_MAGIC, 1, &commit);
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(a.send(1).await.unwrap_err().to_string().contains("upgrade"));
    assert!(matches!(a.manifest.failed().await, ManifestError::Upgrade { .. }));

    let object = envelope::encode(envelope::COMMIT_MAGIC, 100, &commit);
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(open_error(&bucket).await.contains("format level 100); upgrade"));

    let acl = Acl { user: "u".into(), name: "n".into(), host: "*".into(), kind: 100, ..Acl::default() };
    let facts = vec![StoredFact { fact: Some(Fact::AclsAdded(Acls { acls: vec![acl] })) }];
    let object = envelope::encode(envelope::COMMIT_MAGIC, 1, &Commit { facts, ..commit });
    b.client.store.upload(&keys::commit(slot), &[object]).await.unwrap();
    assert!(open_error(&bucket).await.contains("does not know); upgrade"));
}
