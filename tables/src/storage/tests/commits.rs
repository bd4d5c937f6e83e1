//! Commits, the search for the newest version, the hint, damage and relocation.

use std::time::Duration;

use siltlog_store::faulty::Fault;
use siltlog_store::{Host, Location, RequestKind};

use super::*;

const METADATA: &str = "tables/t/metadata/v";

#[tokio::test(start_paused = true)]
async fn another_process_loads_the_very_files_that_were_committed() {
    let bucket = Bucket::default();
    let (mut owner, _) = Owner::join(&bucket, 1).await;
    assert!(owner.current.is_none() && owner.table.is_vacant().await.unwrap());
    owner.append(&[-1, 7]).await;
    let key = owner.keys().remove(1);
    owner.delete_rows(&key, &[1]).await;
    owner.delete_rows(&key, &[0, 1]).await;

    let (reader, _) = Owner::join(&bucket, 2).await;
    assert!(reader.current().files().eq(owner.current().files()) && !reader.table.is_vacant().await.unwrap());
    assert_eq!(reader.current().stored.metadata, owner.current().stored.metadata);
    let file = reader.current().file(&key).unwrap();
    assert_eq!((file.period.0, file.version, file.value_count(2), file.long_bounds(2)), (7, 1, Some(2), Some(7..=12)));
    assert!(reader.table.read_deletes(file.deletes.as_ref().unwrap()).await.unwrap().iter().eq([0, 1]));
    let summary = &reader.current().stored.metadata.current_snapshot().summary;
    let counts = ["total-records", "total-position-deletes", "removed-position-deletes"].map(|name| &summary[name]);
    assert_eq!(counts, ["6", "2", "1"]);
    assert_eq!(reader.hint().await.unwrap(), "3");
}

#[tokio::test(start_paused = true)]
async fn of_two_attempts_at_one_version_the_second_loses() {
    let bucket = Bucket::default();
    let ((mut first, _), (mut second, _)) = (Owner::join(&bucket, 1).await, Owner::join(&bucket, 2).await);
    first.append(&[1]).await;
    assert!(matches!(second.commit(second.write(&[2]).await).await, Err(TableError::LostRace)));
    second.refresh().await;
    second.append(&[2]).await;
    assert!(first.table.has_newer(first.current()).await.unwrap());
    assert!(!second.table.has_newer(second.current()).await.unwrap());
    for known_version in [0, 1, 2, 3, 99] {
        assert_eq!(first.table.newest(known_version).await.unwrap().unwrap().version, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_succeeds_once_whatever_the_answer_to_its_put() {
    let (mut owner, client) = Owner::join(&Bucket::default(), 1).await;
    for fault in [Fault::LoseReply, Fault::Refuse, Fault::Conflict, Fault::LandLate(Duration::from_millis(12))] {
        client.inject_once(RequestKind::Put, METADATA, fault);
        owner.append(&[1]).await;
    }
    owner.refresh().await;
    assert_eq!((owner.current().stored.version, owner.keys().len()), (4, 4));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_whose_outcome_is_unknown_is_not_discarded() {
    let (mut owner, client) = Owner::join(&Bucket::default(), 1).await;
    let (given_up, _) = owner.write(&[1]).await;
    owner.table.discard(&given_up).await.unwrap();
    assert!(owner.table.is_vacant().await.unwrap());

    let (attempt, change) = owner.write(&[1]).await;
    client.inject(|kind, key| {
        key.starts_with(METADATA).then_some(if kind == RequestKind::Put { Fault::LoseReply } else { Fault::Refuse })
    });
    assert!(matches!(owner.commit((attempt.clone(), change)).await, Err(TableError::Store(_))));
    client.heal();
    owner.table.discard(&attempt).await.unwrap();
    owner.assert_whole().await;
}

#[tokio::test(start_paused = true)]
async fn a_paused_owner_that_takes_a_deleted_number_has_not_committed() {
    let bucket = Bucket::default();
    let (mut owner, _) = Owner::join(&bucket, 1).await;
    owner.snapshot_retention_ms = 0;
    owner.append(&[1]).await;
    let (mut paused, client) = Owner::join(&bucket, 2).await;
    let late = paused.write(&[2]).await;
    for _ in 0..9 {
        owner.append(&[1]).await;
    }
    owner.sweep().await;
    assert_eq!(owner.list("retired").await.len(), 2);
    assert!(paused.table.has_newer(paused.current()).await.unwrap());

    // It cannot delete the file that it should not have made, which must then mislead nobody.
    client.inject(|kind, _| (kind == RequestKind::Delete).then_some(Fault::Refuse));
    paused.commit(late).await.unwrap_err();
    let stray = "tables/t/metadata/v2.metadata.json".to_owned();
    assert!(owner.list("metadata").await.contains(&stray));
    assert_eq!(owner.table.newest(2).await.unwrap().unwrap().version, 10);
    owner.sweep().await;
    assert!(!owner.list("metadata").await.contains(&stray));

    client.heal();
    assert!(matches!(paused.commit(paused.write(&[2]).await).await, Err(TableError::LostRace)));
    assert_eq!(owner.hint().await.unwrap(), "10");
}

#[tokio::test(start_paused = true)]
async fn a_hint_that_was_written_late_or_never_is_put_right() {
    let bucket = Bucket::default();
    let ((mut slow, client), (mut fast, _)) = (Owner::join(&bucket, 1).await, Owner::join(&bucket, 2).await);
    client.inject_once(RequestKind::Put, "tables/t/metadata/version-hint", Fault::Delay(Duration::from_secs(5)));
    tokio::join!(slow.append(&[1]), async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        fast.refresh().await;
        fast.append(&[2]).await;
    });
    assert_eq!(fast.hint().await.unwrap(), "2");

    slow.refresh().await;
    client.inject(|_, key| key.ends_with(".text").then_some(Fault::Refuse));
    slow.append(&[3]).await;
    assert_eq!(fast.hint().await.unwrap(), "2");
    fast.refresh().await;
    fast.table.repair_hint(fast.current()).await.unwrap();
    assert_eq!(fast.hint().await.unwrap(), "3");
}

#[tokio::test(start_paused = true)]
async fn many_commits_leave_few_manifests_and_rewrite_each_entry_a_few_times() {
    let (mut owner, client) = Owner::join(&Bucket::default(), 1).await;
    let (commits, mut written_entries) = (200, 0);
    for day in 0..commits {
        owner.append(&[day]).await;
        let manifests = &owner.current().manifests;
        assert!(manifests.len() <= 8, "{} manifests after {day} commits", manifests.len());
        written_entries += manifests.last().unwrap().entries.len() as i64;
    }
    assert!(written_entries < 6 * commits, "{written_entries}");
    // Each commit writes its data file, one manifest, the manifest list, the metadata and the hint.
    assert_eq!(client.store.meter().usage(RequestKind::Put).requests, 5 * commits as u64);

    let cached = owner.current().clone();
    owner.append(&[0]).await;
    let gets = || client.store.meter().usage(RequestKind::Get).requests;
    let before = gets();
    assert_eq!(owner.table.load(owner.current().stored.clone(), Some(cached)).await.unwrap().files().count(), 201);
    assert_eq!(gets() - before, 2);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_file_is_named_and_never_read_as_something_else() {
    let (mut owner, client) = Owner::join(&Bucket::default(), 1).await;
    owner.append(&[1]).await;
    owner.delete_rows(&owner.keys()[0], &[0, 2]).await;
    let (store, current) = (&client.store, owner.current());
    let read = async || {
        let loaded = owner.table.load(owner.table.newest(2).await?.unwrap(), None).await?;
        Ok::<_, TableError>((loaded.stored.metadata.clone(), Vec::from_iter(loaded.files().cloned())))
    };
    let intact = read().await.unwrap();
    let list_url = &current.stored.metadata.current_snapshot().manifest_list;
    let manifests = current.manifests.iter().map(|manifest| manifest.file.path.clone());
    for path in manifests.chain([list_url[owner.table.url().len() + 1..].into(), names::metadata_path(2)]) {
        let key = owner.table.key(&path);
        let bytes = store.get(&key).await.unwrap().unwrap();
        for at in (0..bytes.len()).rev().step_by(7) {
            let mut flipped = bytes.to_vec();
            flipped[at] ^= 1;
            for damaged in [flipped.into(), bytes.slice(..at)] {
                store.upload(&key, &[damaged]).await.unwrap();
                match read().await {
                    Ok(read) => assert!(read == intact, "byte {at} of {key}"),
                    Err(error) => assert!(error.to_string().contains(&key), "{error}"),
                }
            }
        }
        store.upload(&key, &[bytes]).await.unwrap();
    }

    // Deleting or rebuilding the table needs none of its manifests.
    store.delete(&owner.list("manifests").await).await.unwrap();
    assert!(matches!(read().await, Err(TableError::Missing { key }) if key == *list_url));
    owner.current = Some(TableVersion::without_files(owner.current().stored.clone()));
    owner.append(&[5]).await;
    owner.sweep().await;
    assert_eq!(owner.list("data").await, owner.keys());
    owner.assert_whole().await;
}

#[tokio::test(start_paused = true)]
async fn a_version_by_a_newer_siltlog_or_another_program_is_refused() {
    let (mut owner, client) = Owner::join(&Bucket::default(), 1).await;
    owner.append(&[1]).await;
    let json = String::from_utf8(owner.current().stored.json.to_vec()).unwrap();
    let newer = json.replace(r#""siltlog.format":"1""#, r#""siltlog.format":"2""#);
    for (json, advice) in [(json, "another program"), (newer, "upgrade")] {
        client.store.upload("tables/t/metadata/v2.metadata.json", &[json.into()]).await.unwrap();
        assert!(owner.table.newest(1).await.unwrap_err().to_string().contains(advice));
    }
}

#[tokio::test(start_paused = true)]
async fn a_copied_table_is_relocated_without_touching_the_original() {
    let (mut original, client) = Owner::join(&Bucket::default(), 1).await;
    original.append(&[1, 2]).await;
    original.delete_rows(&original.keys()[0], &[2]).await;
    let store = &client.store;
    for key in store.list("tables/t", "").await.unwrap() {
        store.upload(&key.replace("/t/", "/copy/"), &[store.get(&key).await.unwrap().unwrap()]).await.unwrap();
    }
    client.inject(|_, key| {
        assert!(key.starts_with("tables/copy"), "{key}");
        None
    });
    let mut copy = Owner::on(store, "copy").await;
    assert!(copy.current().stored.is_moved(&copy.table));
    copy.sweep().await;
    copy.change(&[], |change| change.operation = None).await;
    copy.sweep().await;
    copy.assert_whole().await;

    let TableVersion { stored, .. } = copy.current();
    assert!(!stored.is_moved(&copy.table) && !str::from_utf8(&stored.json).unwrap().contains("tables/t/"));
    let deletes = copy.current().files().next().unwrap().deletes.clone().unwrap();
    assert!(copy.table.read_deletes(&deletes).await.unwrap().iter().eq([2]));
    let bytes = store.get(&deletes.key).await.unwrap().unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains(&format!("memory/{}", copy.keys()[0])));
    assert_eq!((stored.metadata.snapshots.len(), copy.list("data").await.len()), (1, 3));
}

#[tokio::test]
async fn a_location_that_engines_would_misread_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().canonicalize().unwrap();
    let log = Store::open(&Location::Directory(root.join("a/../my log")), OPTIONS, Host::system()).await.unwrap();
    let table = TableStore::open(&log, "t.1", None, OPTIONS).await.unwrap();
    assert_eq!(table.url(), format!("file://{}/my log/tables/t.1", root.display()));
    for name in ["50%", "a#b", "why?", "a*"] {
        let location = root.join(name);
        let error = TableStore::open(&log, "t", location.to_str(), OPTIONS).await.err().unwrap();
        assert!(error.to_string().contains("engines cannot read") && !location.exists(), "{error}");
    }
    let (absent, only_reading) = (root.join("absent"), OpenOptions { access: Access::Read, ..OPTIONS });
    assert!(matches!(
        TableStore::open(&log, "t", absent.to_str(), only_reading).await,
        Err(TableError::NoDirectory(_))
    ));
}
