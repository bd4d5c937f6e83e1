//! What a sweep deletes, and what it must leave.

use rand::prelude::*;
use siltlog_store::faulty::{Fault, seeds};
use siltlog_store::{Host, Location};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_replaced_file_stays_for_the_retention_after_it_was_replaced() {
    let (mut owner, _) = Owner::join(&Bucket::default(), 1).await;
    owner.append(&[1, 2]).await;
    pass(9 * DAY_MS).await;
    owner.rewrite().await;
    for (span_ms, is_expired, data_files) in [(DAY_MS - HOUR_MS, false, 3), (HOUR_MS, true, 1)] {
        pass(span_ms).await;
        let removal_ms = owner.table.store().host().now().removal_ms;
        assert_eq!(owner.current().has_expired_snapshots(removal_ms, DAY_MS), is_expired);
        owner.change(&[], |change| change.operation = None).await;
        owner.sweep().await;
        assert_eq!(owner.list("data").await.len(), data_files);
        owner.assert_whole().await;
    }
    assert_eq!((owner.current().floor(), owner.list("manifests").await.len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_query_of_a_snapshot_that_was_thinned_out_keeps_its_files() {
    let (mut owner, _) = Owner::join(&Bucket::default(), 1).await;
    owner.append(&[1]).await;
    owner.rewrite().await;
    let queried = owner.current().stored.clone();
    for _ in 0..110 {
        owner.rewrite().await;
    }
    owner.sweep().await;
    assert!(!owner.current().stored.metadata.snapshots.contains(queried.metadata.current_snapshot()));
    let files = owner.table.files_of(&queried, queried.metadata.current_snapshot()).await.unwrap();
    assert!(owner.list("data").await.contains(&files[0].key));
    // Two volumes are kept beside the newest, which has one version, and there is the hint.
    assert_eq!(owner.list("metadata").await.len(), 2 * 4 + 2);
}

#[tokio::test(start_paused = true)]
async fn only_the_files_of_attempts_that_have_lost_are_orphans() {
    let bucket = Bucket::default();
    let ((mut owner, client), (mut rival, _)) = (Owner::join(&bucket, 1).await, Owner::join(&bucket, 2).await);
    let foreign = ["data/mine.parquet", "data/x/all-v1-0000000000000001-0.parquet", "metadata/v01.metadata.json"];
    let (lost, _) = rival.write(&[1]).await;
    let (attempt, change) = owner.write(&[1]).await;
    let [live_side, dead_side] = [(); 2].map(|()| owner.table.side_key(&attempt));
    let note = format!("{}/{}", owner.table.uploads_folder(), rival.table.side_key(&lost));
    for key in foreign.map(|path| owner.table.key(path)).iter().chain([&live_side, &dead_side, &note]) {
        client.store.upload(key, &["x".into()]).await.unwrap();
    }
    owner.commit((attempt, change)).await.unwrap();
    rival.refresh().await;
    let running = rival.write(&[2]).await;

    let summary = owner.table.sweep(owner.current(), std::slice::from_ref(&live_side)).await.unwrap();
    assert!(summary.deleted_files == 2 && summary.abandoned_ms.is_some(), "{summary:?}");
    assert_eq!((owner.list("keys").await, owner.list("uploads").await), (vec![live_side], vec![]));
    rival.commit(running).await.unwrap();
    rival.assert_whole().await;
    assert_eq!(rival.sweep().await.abandoned_ms, None);
    for path in foreign {
        assert!(client.store.exists(&owner.table.key(path)).await.unwrap(), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_table_leaves_only_its_numbers_and_a_late_sweep_spares_the_next_table() {
    let bucket = Bucket::default();
    let (mut owner, client) = Owner::join(&bucket, 1).await;
    for day in 0..5 {
        owner.append(&[day]).await;
    }
    let (before_drop, _) = Owner::join(&bucket, 2).await;
    let removed = owner.keys();
    let properties = [(DROPPED_PROPERTY.to_owned(), "true".to_owned())].into();
    owner.change(&[], |change| (change.removed, change.properties) = (removed, properties)).await;
    owner.sweep().await;
    let objects = client.store.list_objects("tables/t").await.unwrap();
    let filled = Vec::from_iter(objects.iter().filter(|object| object.size_bytes > 0).map(|object| &object.key));
    assert!(matches!(filled[..], [list, last] if list.contains("/list-v6-") && last.contains("/v6.")), "{filled:?}");

    let (at_drop, _) = Owner::join(&bucket, 3).await;
    owner.change(&[1], |change| change.table_uuid = 2).await;
    before_drop.sweep().await;
    at_drop.sweep().await;
    owner.assert_whole().await;
    assert_eq!((owner.hint().await.unwrap(), owner.current().floor()), ("7".into(), 7));
}

#[tokio::test(start_paused = true)]
async fn a_late_sweep_spares_a_table_that_began_again_in_an_emptied_folder() {
    let bucket = Bucket::default();
    let (mut stale, client) = Owner::join(&bucket, 1).await;
    stale.append(&[1]).await;
    stale.append(&[2]).await;
    client.store.delete(&client.store.list("tables/t", "").await.unwrap()).await.unwrap();
    assert!(stale.table.has_newer(stale.current()).await.unwrap());
    let (mut owner, _) = Owner::join(&bucket, 2).await;
    owner.append(&[3]).await;
    assert_eq!(stale.sweep().await, SweepSummary::default());
    owner.assert_whole().await;
}

#[tokio::test]
async fn a_directorys_half_written_files_go_once_their_version_is_taken() {
    let scratch = tempfile::tempdir().unwrap();
    let store = Store::open(&Location::Directory(scratch.path().into()), OPTIONS, Host::system()).await.unwrap();
    let mut owner = Owner::on(&store, "t").await;
    owner.append(&[1]).await;
    let staged = [
        ("data/all-v1-0000000000000001-0.parquet#1", false),
        ("metadata/v1.metadata.json#1", false),
        ("data/all-v2-0000000000000001-0.parquet#1", true),
        ("metadata/v2.metadata.json#1", true),
        ("metadata/version-hint.text#1", true),
        ("data/mine#1", true),
    ];
    let file = |path| scratch.path().join("tables/t").join(path);
    staged.iter().for_each(|(path, _)| std::fs::write(file(*path), "half").unwrap());
    let summary = owner.sweep().await;
    assert!(summary.deleted_bytes == 8 && summary.abandoned_ms.is_some(), "{summary:?}");
    assert_eq!(staged.map(|(path, _)| (path, file(path).exists())), staged);
}

#[tokio::test(start_paused = true)]
async fn owners_with_stale_versions_and_failing_requests_never_lose_a_file() {
    for seed in seeds(0..6) {
        let (bucket, mut rng) = (Bucket::default(), StdRng::seed_from_u64(seed));
        let (mut judge, _) = Owner::join(&bucket, 0).await;
        judge.append(&[0]).await;
        let mut owners = Vec::new();
        for id in 1..4 {
            let ((mut owner, client), mut rng) = (Owner::join(&bucket, id).await, StdRng::seed_from_u64(seed * 4 + id));
            let faults = [Fault::Refuse, Fault::LoseReply, Fault::LandLate(std::time::Duration::from_secs(4000))];
            client.inject(move |_, _| rng.random_bool(0.05).then(|| *faults.choose(&mut rng).unwrap()));
            owner.snapshot_retention_ms = HOUR_MS;
            owners.push(owner);
        }
        for _ in 0..120 {
            let owner = owners.choose_mut(&mut rng).unwrap();
            match rng.random_range(0..5) {
                0 => drop(owner.sweep().await),
                1 | 2 => owner.refresh().await,
                _ => {
                    let (attempt, mut change) = owner.write(&[rng.random_range(0..9)]).await;
                    change.removed = owner.keys().into_iter().filter(|_| rng.random_bool(0.3)).collect();
                    let file = owner.current().files().choose(&mut rng).unwrap();
                    let deletes = owner.table.write_deletes(&attempt, file, &[1].into()).await.unwrap();
                    change.deletes.push((file.key.clone(), deletes));
                    if owner.commit((attempt, change)).await.is_ok() {
                        judge.refresh().await;
                        assert!(judge.current().files().eq(owner.current().files()), "seed {seed}");
                    }
                }
            }
            pass(rng.random_range(0..HOUR_MS / 4)).await;
            judge.assert_whole().await;
        }
        judge.refresh().await;
        judge.change(&[], |change| change.forgets_snapshots = true).await;
        judge.sweep().await;
        let live: usize = judge.current().files().map(|file| 1 + usize::from(file.deletes.is_some())).sum();
        assert_eq!(judge.list("data").await.len(), live, "seed {seed}");
        assert_eq!(judge.list("manifests").await.len(), judge.current().manifests.len() + 1, "seed {seed}");
    }
}
