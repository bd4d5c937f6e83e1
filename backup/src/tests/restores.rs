//! Restores that are killed or repeated, what the new store is like, and putting single objects back.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_restored_store_needs_none_of_the_old_chain_and_goes_on() {
    let (world, process) = World::start(1).await;
    process.write_history().await;
    let restored = world.restore(&world.back_up(KEEP_ONE).await.unwrap().point).await;
    let state = restored.manifest.snapshot();
    assert_ne!(state.cluster(), process.manifest.snapshot().cluster());
    assert_eq!((state.session_count(), state.backup_destinations().count()), (0, 0));
    let list = async |process: &Process, folder| process.store().list(folder, "").await.unwrap().len();
    assert!(list(&process, store_keys::RETIRED).await > 5);
    assert_eq!((list(&restored, store_keys::RETIRED).await, list(&restored, store_keys::COMMITS).await), (1, 0));
    assert_eq!(restored.assert_whole().await, 0..34);

    restored.write(7).await;
    restored.compact().await;
    assert_eq!(restored.assert_whole().await, 0..41);
    restored.trim(41).await;
    restored.compact().await;
    assert_eq!(list(&restored, SEGMENTS).await + list(&restored, store_keys::PAGES).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_stops_at_any_write_leaves_no_store_or_a_whole_one_and_goes_on() {
    let (world, process) = World::start(1).await;
    process.write_history().await;
    let (backup, point) = (world.backup(), world.back_up(KEEP_ONE).await.unwrap().point);
    let options = CopyOptions::new(MEMORY_BYTES);
    for allowed_writes in 0.. {
        let (bucket, mut writes) = (Bucket::default(), 0);
        let (client, to) = (world.client(&bucket), world.client(&bucket).store);
        client.inject(move |kind, key| {
            let is_write = matches!(kind, RequestKind::Put | RequestKind::Delete) && !key.starts_with("probe");
            writes += u32::from(is_write);
            (is_write && writes > allowed_writes).then_some(Fault::Refuse)
        });
        if backup.restore(&point, (&client.store, RestoreMode::Finish), &options).await.is_ok() {
            return assert!(u64::from(allowed_writes) > point.objects);
        }
        let copied = to.list(SEGMENTS, "").await.unwrap().len() as u64;
        if !to.list("", "").await.unwrap().is_empty() {
            match Manifest::open(to.clone(), ManifestOptions::new(Access::Create)).await {
                Ok(manifest) => assert_eq!(assert_records(&manifest).await, 0..34),
                Err(error) => assert!(error.to_string().contains("has not finished"), "{error}"),
            }
        }
        let report = backup.restore(&point, (&to, RestoreMode::Finish), &options).await.unwrap();
        assert!(report.copied_objects <= point.objects - copied);
        assert_eq!(world.open(&bucket).await.assert_whole().await, 0..34);
    }
}

#[tokio::test(start_paused = true)]
async fn a_prepared_restore_can_be_finished_with_a_later_or_an_earlier_point() {
    let (world, process) = World::start(1).await;
    let (backup, mut points) = (world.backup(), Vec::new());
    for _ in 0..2 {
        process.write_history().await;
        points.push(world.back_up(KeepPolicy::DEFAULT).await.unwrap().point);
    }
    for (prepared, finished) in [(points[0], points[1]), (points[1], points[0])] {
        let bucket = Bucket::default();
        let to = world.client(&bucket).store;
        backup.restore(&prepared, (&to, RestoreMode::Prepare), &copy_options()).await.unwrap();
        assert!(Manifest::open(to.clone(), ManifestOptions::new(Access::Create)).await.is_err());
        let report = backup.restore(&finished, (&to, RestoreMode::Finish), &copy_options()).await.unwrap();
        assert!(report.copied_objects < finished.objects);
        let objects = to.list("", "").await.unwrap().into_iter().filter_map(|key| store_keys::Object::parse(&key));
        assert_eq!(objects.count() as u64, finished.objects);
        let restored = world.open(&bucket).await;
        assert_eq!(restored.compact().await.problems, [""; 0]);
        assert_eq!(restored.assert_whole().await, 0..finished.records as i64);
    }
}

#[tokio::test(start_paused = true)]
async fn of_two_restores_to_one_place_one_wins_whole() {
    let (world, process) = World::start(1).await;
    let (backup, bucket, mut points) = (world.backup(), Bucket::default(), Vec::new());
    for _ in 0..2 {
        process.write_history().await;
        points.push(world.back_up(KeepPolicy::DEFAULT).await.unwrap().point);
    }
    let (slow, fast, options) = (world.client(&bucket), world.client(&bucket), copy_options());
    let losing = backup.restore(&points[0], (&slow.store, RestoreMode::Finish), &options);
    let winning = async { backup.restore(&points[1], (&fast.store, RestoreMode::Finish), &options).await.unwrap() };
    let error = paused_at(&slow, store_keys::CHECKPOINTS, losing, winning).await.unwrap_err();
    assert!(error.to_string().contains("another restore"), "{error}");
    assert_eq!(world.open(&bucket).await.assert_whole().await, 0..68);
}

#[tokio::test(start_paused = true)]
async fn every_object_can_be_put_back_but_no_commit_into_another_cluster() {
    let ((world, process), (_, other)) = (World::start(1).await, World::start(2).await);
    process.write_history().await;
    other.write_history().await;
    let (backup, point) = (world.backup(), world.back_up(KEEP_ONE).await.unwrap().point);
    for object in backup.read_copies(&point).await.unwrap().into_keys() {
        let keys = [object.key()];
        process.store().delete(&keys).await.unwrap();
        assert_eq!(backup.put_back(&keys, (process.store(), None), &copy_options()).await.unwrap(), keys);
        if object.epoch().is_none() {
            let head = other.manifest.snapshot();
            assert!(backup.put_back(&keys, (other.store(), Some(&head)), &copy_options()).await.unwrap().is_empty());
        }
    }
    assert_eq!(world.open(&world.log).await.assert_whole().await, 0..34);
}
