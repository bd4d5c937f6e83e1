//! Tests that a restored store leaves the original's tables alone.

use siltlog_metadata::Epoch;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_store_that_is_restored_to_the_same_url_does_not_open_a_table_outside_it() {
    let folder = tempfile::tempdir().unwrap();
    let location = Some(format!("file://{}", folder.path().canonicalize().unwrap().display()));
    let world = World::new(1, |definition| definition.location = location).await;
    world.add(&["{}"]).await;
    let restored = world.manifest.sync().await.unwrap().as_new_cluster(7.into(), Epoch::ZERO, START_MS);
    let definition = &restored.any_table(world.table).unwrap().definition;
    let opened = open_location(world.manifest.store(), definition, Access::Create, false).await;
    assert!(opened.is_err_and(|error| error.to_string().contains("--keep-files")));
}
