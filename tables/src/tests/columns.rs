//! Tests how a table's columns follow its records.

use super::*;

const INT: &str = r#"{"type":"record","name":"A","fields":[{"name":"n","type":"int"},
    {"name":"m","type":{"type":"map","values":{"type":"record","name":"P","fields":[{"name":"x","type":"int"}]}}}]}"#;
const LONG: &str = r#"{"type":"record","name":"A","fields":[{"name":"n","type":"long"}]}"#;
/// `n` is 1, and `m` is `{"k": {"x": 2}}`.
const INT_VALUE: &str = "\0\0\0\0\x01\x02\x02\x02k\x04\0";

#[tokio::test(start_paused = true)]
async fn a_new_field_is_a_new_column_and_rewrites_nothing() {
    let world = World::new(1, |_| {}).await;
    world.sync().await;
    assert_eq!((world.columns().await, world.rows().await), (String::new(), Vec::new()));
    world.add(&[r#"{"a":1,"later":null,"s":{"x":1}}"#]).await;
    let id = world.column_id("a").await;
    let summary = world.add(&[r#"{"b":"x","a":2,"later":true,"s":{"y":{"z":1}}}"#]).await;
    assert_eq!((summary.rewritten_files, world.column_id("a").await), (0, id));
    assert_eq!(world.columns().await, "a long, s struct<x: long, y: struct<z: long>>, later boolean, b string");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_type_is_a_new_column_id_and_a_rewrite_in_one_snapshot() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"n":1}"#, r#"{"n":2}"#]).await;
    let id = world.column_id("n").await;
    world.trim(0, 2).await;
    let summary = world.add(&[r#"{"n":2.5}"#]).await;
    assert_eq!((summary.commits, summary.rewritten_files, &world.columns().await[..]), (1, 1, "n double"));
    let new_id = world.column_id("n").await;
    assert!(new_id > id && world.files().await.iter().all(|file| file.value_count(new_id) == Some(file.rows)));
    assert_eq!(
        Vec::from_iter(world.values().await.as_array().unwrap().iter().map(|row| row["n"].as_f64())),
        [1.0, 2.0, 2.5].map(Some)
    );
}

#[tokio::test(start_paused = true)]
async fn empty_lists_that_came_first_move_into_their_column() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"tags":[]}"#]).await;
    assert_eq!(world.add(&[r#"{"tags":["a"]}"#]).await.rewritten_files, 1);
    let rest = world.column_id("_rest").await;
    assert!(world.files().await.iter().all(|file| file.value_count(rest) == Some(0)));
}

#[tokio::test(start_paused = true)]
async fn a_field_on_the_border_between_two_types_does_not_change_in_every_sync() {
    let mut world = World::new(1, |_| {}).await;
    world.sizes.limits = None;
    let mut types = Vec::new();
    for _ in 0..16 {
        for values in [&[r#"{"n":1}"#; 198][..], &[r#"{"n":"x"}"#; 2], &[r#"{"n":"x"}"#], &[r#"{"n":1}"#; 99]] {
            world.add(values).await;
            types.push(world.columns().await);
        }
    }
    types.dedup();
    assert!((3..=11).contains(&types.len()), "{types:?}");
}

#[tokio::test(start_paused = true)]
async fn a_column_keeps_its_name_and_no_field_takes_one_that_an_engine_needs() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"ID":1,"date":"d","a.b":1,"a":{"b":2},"a_b":3,"_pos":1,"_schema_id":1}"#]).await;
    world.add(&[r#"{"id":1}"#; 300]).await;
    let columns =
        "ID long, date string, a_b_ long, a struct<b: long>, a_b long, _pos_ long, _schema_id_ long, id_ long";
    assert_eq!(world.columns().await, columns);
    assert!(world.report().await.warnings.contains(&r#"the field "id" is in the column "id_""#.to_owned()));
}

#[tokio::test(start_paused = true)]
async fn an_object_whose_names_are_ids_does_not_take_the_room_of_real_fields() {
    let mut world = World::new(1, |_| {}).await;
    world.sizes.limits = None;
    for ids in [0..999, 999..1200] {
        let values = Vec::from_iter(ids.map(|id| format!(r#"{{"n":1,"by_user":{{"u{id}":1}}}}"#)));
        world.add(&Vec::from_iter(values.iter().map(String::as_str))).await;
    }
    world.add(&[r#"{"n":1,"real":2}"#]).await;
    assert_eq!(world.columns().await, "n long, real long");
    assert_eq!(world.values().await[0], json!({"n": 1, "by_user": {"u0": 1}}));
}

#[tokio::test(start_paused = true)]
async fn a_pin_that_is_added_later_rewrites_the_rows_and_what_does_not_fit_is_named() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"at":"2026-01-05T09:00:00Z"}"#, r#"{"at":"soon"}"#]).await;
    world.alter(|settings| settings.pins = r#"{"at":"timestamp"}"#.into()).await;
    let summary = world.sync().await;
    assert_eq!(world.columns().await, "at timestamptz");
    assert_eq!(summary.warnings, [r#"some values fit no column, and are only in _rest: 1 of "at""#]);
    assert_eq!(world.values().await, json!([{"at": "2026-01-05T09:00:00Z"}, {"at": "soon"}]));
}

#[tokio::test(start_paused = true)]
async fn a_timestamp_that_no_engine_reads_is_kept_in_a_column_that_appears_for_it() {
    let world = World::new(1, |_| {}).await;
    let written = world.write(0, &[row(i64::MIN + 1, "k", None)]).await;
    world.sync().await;
    assert_eq!((world.rows().await, &world.columns().await[..]), (written, "_far_timestamp long"));
}

#[tokio::test(start_paused = true)]
async fn rows_whose_schema_was_missing_are_decoded_once_it_turns_up() {
    for (is_upsert, is_trimmed) in [(false, true), (true, false), (true, true)] {
        let world = World::new(1, |definition| definition.is_upsert = is_upsert).await;
        let summary = world.add(&[INT_VALUE]).await;
        assert!(summary.warnings[0].contains("could not be decoded") && world.state().await.progress.raw_records == 1);
        world.trim(0, is_trimmed.into()).await;
        world.schemas.lock().push(INT);
        let warnings = world.sync().await.warnings;
        assert_eq!(warnings.len(), usize::from(is_upsert && is_trimmed), "{warnings:?}");
        assert_eq!(
            (world.values().await, world.state().await.progress.raw_records),
            (json!([{"n": 1, "m": {"k": {"x": 2}}}]), 0)
        );
        assert_eq!(world.sync().await.commits, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_schema_widens_the_earlier_rows_but_another_registry_stops_the_table() {
    let world = World::new(1, |_| {}).await;
    *world.schemas.lock() = vec![INT, LONG];
    world.add(&[INT_VALUE]).await;
    world.add(&["\0\0\0\0\x02\x04"]).await;
    assert_eq!(world.columns().await, "n long, m map<string, struct<x: int>>, _schema_id int, _schema_name string");
    *world.schemas.lock() = vec![LONG, INT];
    world.write(0, &[row(PAST_MS, "k", Some(INT_VALUE))]).await;
    let error = world.try_sync().await.unwrap_err().to_string();
    assert!(error.contains("schema 1 is not the one") && world.state().await.problem == Some(error));
    *world.schemas.lock() = vec![INT, LONG];
    world.sync().await;
    assert_eq!((world.rows().await.len(), world.state().await.problem), (3, None));
}

#[tokio::test(start_paused = true)]
async fn a_row_group_with_a_nan_has_no_bounds_by_which_an_engine_would_skip_it() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"a":1.5,"s":{"b":[1.5],"c":1.5}}"#, r#"{"a":NaN,"s":{"b":[NaN],"c":2.5}}"#]).await;
    let stored = StoredFile::open_immutable(world.manifest.store(), &world.files().await[0].key).await.unwrap();
    let doubles = &stored.metadata().row_group(0).columns()[4..7];
    assert_eq!(Vec::from_iter(doubles.iter().map(|chunk| chunk.statistics().is_some())), [false, false, true]);
}
