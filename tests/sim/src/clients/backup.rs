//! Backs the store up again and again. Runs are killed, and two may overlap.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use siltlog_backup::{Backup, BackupError, BackupOptions, BackupRun, CopyOptions, KeepPolicy, Point, RestoreMode};
use siltlog_compactor::{Compactor, CompactorOptions, VerifyDepth, verify_chain};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_store::Access;
use siltlog_store::faulty::{Bucket, Fault};

use crate::process::{Process, run_one_off};
use crate::topics::NON_TRANSACTIONAL;
use crate::world::World;

const MEMORY_BYTES: usize = 32 << 20;

/// Runs `siltlog backup` during the fault phase. A run with only read access has no pin, and may read damaged bytes.
pub async fn run(world: Arc<World>) {
    let max_interval_ms = world.draw(200..6000);
    while world.faults_enabled() {
        let (shared, access) = (world.clone(), if world.chance(0.3) { Access::Read } else { Access::Write });
        let command = async move |process: Process| {
            let lifetime_ms = shared.draw(0..8000);
            let adding = add_point(&shared, &process, access);
            if let Ok(Err(error @ BackupError::Damaged { .. })) =
                tokio::time::timeout(Duration::from_millis(lifetime_ms), adding).await
            {
                assert!(process.corruption.of_records.load(SeqCst), "a backup has met damage: {error}");
            }
        };
        run_one_off(&world, access, command).await;
        world.sleep_ms(0..max_interval_ms).await;
    }
}

/// Makes one run, and asserts that its point is a state of the chain, with all that was acknowledged before it began.
async fn add_point(world: &Arc<World>, process: &Process, access: Access) -> Result<(), BackupError> {
    let (client, shared) = (world.backup.client_on(process.manifest.host().clone()), world.clone());
    client.inject(move |_, _| {
        let fault = shared.pick([Fault::Refuse, Fault::LoseReply, Fault::Delay(Duration::from_millis(700))]);
        fault.filter(|_| shared.should_inject(0.1))
    });
    let options = BackupOptions {
        listed_as: (access == Access::Write).then(|| "s3://backups/log".into()),
        keep: KeepPolicy { last: 3, daily: 0, weekly: 0 },
        copy: CopyOptions::new(MEMORY_BYTES),
    };
    let acknowledged = NON_TRANSACTIONAL.map(|partition| (partition, world.history.lock().acknowledged_end(partition)));
    let backup = Backup::new(client.store);
    let point = BackupRun::new(process.manifest.clone(), backup.clone(), options).run().await?.point;
    // Other runs may have dropped the point already.
    let Ok(contents) = backup.read_point(&point).await else { return Ok(()) };
    world.chain.lock().assert_contains(&contents.state);
    for (partition, end_offset) in acknowledged {
        let stored = contents.state.any_partition(partition.topic(), partition.index).unwrap();
        assert!(stored.end_offset().0 >= end_offset, "a backup lacks an acknowledged record");
    }
    Ok(())
}

/// Restores the points that the fault phase has left. A last run must then succeed, which also removes a dead run's
/// pin.
pub async fn audit(world: &Arc<World>, process: &Process) {
    let backup = Backup::new(world.backup.client_on(process.manifest.host().clone()).store);
    for point in backup.catalog().await.unwrap().points {
        restore_and_verify(&backup, &point).await;
    }
    add_point(world, process, Access::Write).await.expect("a backup fails after the faults");
}

async fn restore_and_verify(backup: &Backup, point: &Point) {
    let store = Bucket::default().client_on(backup.store().host().clone()).store;
    let restored = backup.restore(point, (&store, RestoreMode::Finish), &CopyOptions::new(MEMORY_BYTES)).await;
    restored.unwrap_or_else(|error| panic!("a point is damaged: {error}"));
    let manifest = Manifest::open(store.clone(), ManifestOptions::new(Access::Read)).await.unwrap();
    let compactor = Compactor::new(manifest, CompactorOptions::new(MEMORY_BYTES, Duration::ZERO));
    let damage = [compactor.verify(VerifyDepth::Deep).await.unwrap().damage, verify_chain(&store).await.unwrap().0];
    assert!(damage.iter().all(Vec::is_empty), "a point is damaged: {damage:?}");
}
