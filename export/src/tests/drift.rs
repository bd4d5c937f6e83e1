//! Tests schema drift: however the records are divided among runs, the destination ends up equal to one fresh export of
//! them.

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use rand::prelude::*;
use siltlog_records::json::Parser;
use siltlog_store::faulty::seeds;

use super::model::run_or_die;
use super::*;
use crate::table::CanonicalWriter;

const NAMES: [&str; 7] = ["a", "b", "B", "c", "date", "é\\n", ""];
/// Each list is one kind of value that a field can have. They include spellings that a column forgets, and values at
/// the edge of each type.
const SCALARS: [&[&str]; 12] = [
    &["1", "-20", "300"],
    &["10", "19.990", "1e2", "10.0", "-0.0", "0.10000000000000001"],
    &["9007199254740993", "18446744073709551615", "10000000000000000", "1e16"],
    &["1.5", "NaN", "-Infinity", "1e300"],
    &["1.000000000000000001", "1e999", "123456789012345678901234567890123456789012345"],
    &[r#""5""#, r#""19.90""#, r#""-3""#, r#""NaN""#],
    &[r#""n/a""#, r#""007""#, r#""\u00e9\/""#, r#""cut \ud83d""#],
    &["true", "false", r#""true""#],
    &["null", "[]", "{}"],
    &[r#""2026-01-01T00:00:00Z""#, r#""2026-01-01 02:00:00.5+0200""#, r#""2026-01-01T00:00:00.123456789Z""#],
    &[r#""2026-01-01""#, r#""1969-12-31""#],
    &["1767225600", "1767225600123456789", "1767225600123456000", "-1.5"],
];
const PINS: [&str; 13] = [
    "auto",
    "json",
    "string",
    "double",
    "int32",
    "decimal(20,2)",
    "boolean",
    "date",
    "timestamp",
    "timestamp_ns",
    "epoch_s",
    "epoch_ms",
    "epoch_ns",
];

/// Makes a random JSON value. `era` decides what kind it mostly is, so a new era is a drift in the schema.
fn value(rng: &mut StdRng, era: u64, depth: u32) -> String {
    let kind_seed = if rng.random_bool(0.04) { rng.random() } else { era };
    match StdRng::seed_from_u64(kind_seed).random_range(0..if depth < 3 { 16 } else { 12 }) {
        12 | 13 => object(rng, era, depth + 1),
        14 | 15 => format!(
            "[{}]",
            Vec::from_iter((0..rng.random_range(0..3)).map(|_| value(rng, era ^ 99, depth + 1))).join(", ")
        ),
        scalar => SCALARS[scalar].choose(rng).unwrap().to_string(),
    }
}

fn object(rng: &mut StdRng, era: u64, depth: u32) -> String {
    let mut names = Vec::from_iter((1..).zip(NAMES).filter(|_| rng.random_bool(0.5)));
    names.extend(names.first().copied().filter(|_| rng.random_bool(0.02)));
    if rng.random_bool(0.2) {
        names.reverse();
    }
    // Half of the fields keep their kind from one era to the next.
    let mut member = |(at, name): (u64, &str)| format!("\"{name}\": {}", value(rng, (era + at) / 2 * 31 + at, depth));
    format!("{{{}}}", Vec::from_iter(names.into_iter().map(&mut member)).join(","))
}

/// Describes one cell, with the fields of structs sorted by name.
fn describe(array: &ArrayRef, row: usize) -> String {
    match array.data_type() {
        DataType::Struct(fields) if array.is_valid(row) => {
            let members = fields.iter().zip(array.as_struct().columns());
            format!("{:?}", BTreeMap::from_iter(members.map(|(field, column)| (field.name(), describe(column, row)))))
        }
        DataType::List(_) if array.is_valid(row) => {
            let elements = array.as_list::<i32>().value(row);
            format!("{:?}", Vec::from_iter((0..elements.len()).map(|at| describe(&elements, at))))
        }
        DataType::Map(..) if array.is_valid(row) => {
            let entries: ArrayRef = Arc::new(array.as_map().value(row));
            format!("{:?}", Vec::from_iter((0..entries.len()).map(|at| describe(&entries, at))))
        }
        DataType::Struct(_) | DataType::List(_) | DataType::Map(..) => "null".into(),
        // Arrow shows a time with a zone only if it has a database of zones.
        DataType::Timestamp(..) => format!("{:?}", array.is_valid(row).then(|| array.to_data().buffer::<i64>(0)[row])),
        _ => format!("{:?}", array.slice(row, 1)),
    }
}

/// Rewrites the row's value as canonical JSON, so that rows compare by meaning.
fn canonicalize(row: Row) -> Row {
    let mut written = CanonicalWriter::default();
    let is_json =
        row.value.as_ref().and_then(|value| Parser::default().parse(value.as_bytes()).map(|json| written.value(json)));
    Row { value: is_json.map(|()| String::from_utf8(written.text).unwrap()).or(row.value.clone()), ..row }
}

impl World {
    /// Returns the records that are rebuilt from all the exported rows, sorted.
    pub async fn rebuilt(&self) -> Vec<Row> {
        let (destination, mut rows) = (self.exporter().destination(), Vec::new());
        for key in self.files().await.keys() {
            let file = destination.open(key).await.unwrap().unwrap();
            for index in 0..file.metadata().num_row_groups() {
                let visit = |table::Row { partition, offset: Offset(offset), record, .. }: table::Row<'_>| {
                    let [key, value] =
                        [record.key, record.value].map(|bytes| Some(String::from_utf8(bytes?.into()).unwrap()));
                    rows.push(canonicalize(Row { partition, offset, timestamp_ms: record.timestamp_ms, key, value }));
                    Ok(())
                };
                file.row_group(index).await.unwrap().for_each(visit).unwrap();
            }
        }
        rows.sort();
        rows
    }

    /// Returns the fields, which all the files must share, and a description of every row.
    pub async fn cells(&self) -> (Vec<table::Field>, Vec<String>) {
        let batches = Vec::from_iter(self.files().await.into_values().flatten());
        assert!(batches.iter().all(|batch| batch.schema().fields() == batches[0].schema().fields()));
        let tables = batches.into_iter().map(|batch| Arc::new(arrow_array::StructArray::from(batch)) as ArrayRef);
        let mut rows = Vec::from_iter(tables.flat_map(|table| (0..table.len()).map(move |row| describe(&table, row))));
        rows.sort();
        (self.exporter().destination().newest_ledger().await.unwrap().unwrap().contents.fields().to_vec(), rows)
    }
}

#[tokio::test(start_paused = true)]
async fn any_records_cut_into_any_runs_with_kills_between_end_as_one_fresh_export() {
    let (mut rewritten, mut killed_midway) = (0, 0);
    for seed in seeds(0..40) {
        println!("seed {seed}");
        let (mut rng, partitions) = (StdRng::seed_from_u64(seed), 1 + seed as u32 % 2);
        let (mut world, mut log, mut era) = (World::new(partitions, &[]).await, Vec::new(), seed * 1000);
        let partitioning =
            *[Partitioning::Day, Partitioning::Hour, Partitioning::Month, Partitioning::None].choose(&mut rng).unwrap();
        let values = *[ValueMode::Auto, ValueMode::Json].choose(&mut rng).unwrap();
        let mut last = ExportOptions { values, partitioning: Some(partitioning), ..options() };
        for _ in 0..6 {
            era += rng.random_range(0..2);
            let mut record = |_| {
                let value = match rng.random_range(0..30) {
                    0 => None,
                    1 => Some("not JSON".into()),
                    2 => Some("[1.50]".into()),
                    _ => Some(object(&mut rng, era, 0)),
                };
                row(PAST_MS + rng.random_range(0..2) * DAY_MS, "k", value.as_deref())
            };
            let rows = Vec::from_iter((0..6).map(&mut record));
            log.extend(
                world
                    .write(rng.random_range(0..partitions), &rows[..rng.random_range(1..=6)])
                    .await
                    .into_iter()
                    .map(canonicalize),
            );
            log.sort();

            let range = ExportOptions {
                until: *[OffsetSpec::End, OffsetSpec::Time(PAST_MS + DAY_MS)].choose(&mut rng).unwrap(),
                ..last.clone()
            };
            let (first, second): (u64, u64) = rng.random();
            tokio::join!(run_or_die(&world, &range, first, 1500), run_or_die(&world, &last, second, 1500));
            sleep(Duration::from_secs(1)).await;
            let schemas = Vec::from_iter(world.files().await.into_values().flatten().map(|batch| batch.schema()));
            killed_midway += u32::from(schemas.iter().any(|schema| schema.fields() != schemas[0].fields()));
            let rows = world.rebuilt().await;
            assert!(rows.is_sorted_by(|a, b| a < b) && rows.iter().all(|row| log.contains(row)), "{rows:?}");

            if rng.random_bool(0.3) {
                let pins = format!(r#"{{"a":"{}"}}"#, PINS.choose(&mut rng).unwrap());
                // Only the destination remembers the pin from here on.
                match world.export(&ExportOptions { pins: pins.parse().unwrap(), ..last.clone() }).await {
                    Ok(summary) => rewritten += summary.rewritten_files,
                    Err(error) => assert!(error.to_string().contains("fits only"), "{error}"),
                }
            }
        }
        rewritten += world.export(&last).await.unwrap().rewritten_files;
        assert_eq!(world.rebuilt().await, log);
        assert_eq!((world.keys("_siltlog/staged").await.len(), world.keys("_siltlog/published").await.len()), (0, 1));

        let (fields, rows) = world.cells().await;
        let pins = world.exporter().destination().newest_ledger().await.unwrap().unwrap().contents.pins;
        world.target = Bucket::default();
        last.pins = pins;
        // Later records may have left the pin fitting too few for a run that is given it.
        if let Err(error) = world.export(&last).await {
            assert!(error.to_string().contains("fits only"), "{error}");
            continue;
        }
        let (fresh_fields, fresh_rows) = world.cells().await;
        assert_eq!(evolve::changes(&fields, &fresh_fields), [""; 0]);
        assert_eq!(rows.len(), fresh_rows.len());
        rows.iter().zip(&fresh_rows).for_each(|(row, fresh)| assert_eq!(row, fresh));
    }
    assert!(
        rewritten > 0 && killed_midway > 0,
        "{rewritten} files were rewritten, and {killed_midway} rewrites cut short"
    );
}

#[tokio::test(start_paused = true)]
async fn a_rewrite_that_is_paused_cannot_put_older_columns_over_a_later_runs() {
    // The rewrite is paused before it stages the file, and then between its last check of the ledgers and its rename.
    for prefix in ["_siltlog/staged/part-000003", "date="] {
        let (world, options) = (World::new(1, &[]).await, typed("{}"));
        world.write_json(&[r#"{"a":1}"#]).await;
        world.export(&options).await.unwrap();
        world.write_json(&[r#"{"a":1.5}"#]).await;
        let later = async {
            world.write_json(&[r#"{"a":2,"b":true}"#]).await;
            world.export(&options).await.unwrap();
        };
        let paused = world.exporter();
        paused.run_paused(&options, (&paused.target, RequestKind::Put, prefix), later).await.unwrap();
        let (fields, rows) = world.cells().await;
        assert_eq!((fields.len(), rows.len(), world.keys("_siltlog/staged").await.len()), (2, 3, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_replaced_while_it_is_read_is_not_taken_for_the_one_that_was_opened() {
    let (world, mut rng) = (World::new(1, &[]).await, StdRng::seed_from_u64(1));
    let noise = Vec::from_iter((0..20_000).map(|_| rng.random::<u64>().to_string())).concat();
    world.write_json(&[&format!(r#"{{"a":1,"noise":"x{noise}"}}"#)]).await;
    world.export(&typed("{}")).await.unwrap();
    let key = world.files().await.pop_first().unwrap().0;
    let file = world.exporter().destination().open(&key).await.unwrap().unwrap();
    assert!(file.row_group(0).await.is_ok());
    assert_eq!(world.export(&typed(r#"{"a":"double"}"#)).await.unwrap().rewritten_files, 1);
    assert!(matches!(file.row_group(0).await, Err(ExportError::FileReplaced)));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_file_stops_a_rewrite_by_name_until_it_is_moved_away() {
    let (world, options) = (World::new(1, &[]).await, typed("{}"));
    world.write_json(&[r#"{"a":1}"#]).await;
    world.export(&options).await.unwrap();
    let (key, target) = (world.files().await.pop_first().unwrap().0, world.client(&world.target).store);
    target.upload(&key, &["cut short".into()]).await.unwrap();
    world.write_json(&[r#"{"a":1.5}"#]).await;
    assert!(world.export(&options).await.unwrap_err().to_string().contains(&format!("cannot read {key}")));
    target.delete(&[key]).await.unwrap();
    assert_eq!(world.export(&options).await.unwrap().records, 1);
}

#[tokio::test(start_paused = true)]
async fn a_file_that_was_away_during_a_rewrite_is_rewritten_when_it_is_back() {
    let (world, options) = (World::new(1, &[]).await, typed("{}"));
    world.write_json(&[r#"{"a":1}"#]).await;
    world.export(&options).await.unwrap();
    let (key, target) = (world.files().await.pop_first().unwrap().0, world.client(&world.target).store);
    let away = target.get(&key).await.unwrap().unwrap();
    target.delete(std::slice::from_ref(&key)).await.unwrap();
    world.write_json(&[r#"{"a":1.5}"#]).await;
    world.export(&options).await.unwrap();
    target.upload(&key, &[away]).await.unwrap();
    for (dry_run, rewritten_files, writes) in [(true, 1, false), (false, 1, true), (false, 0, false)] {
        let exporter = world.exporter();
        assert_eq!(
            exporter.run(&ExportOptions { dry_run, ..options.clone() }).await.unwrap().rewritten_files,
            rewritten_files
        );
        assert_eq!(exporter.target.store.meter().usage(RequestKind::Put).requests > 0, writes);
    }
    assert_eq!(world.cells().await.1.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_run_deletes_a_paused_rewrites_file_before_it_rewrites_any() {
    let (world, options) = (World::new(1, &[]).await, typed("{}"));
    world.write_json(&[r#"{"a":1}"#]).await;
    world.export(&options).await.unwrap();
    let paused = "_siltlog/staged/part-000002-0123456789abcdef-00000";
    world.client(&world.target).store.upload(paused, &["older columns".into()]).await.unwrap();
    world.write_json(&[r#"{"a":1.5}"#]).await;
    let exporter = world.exporter();
    let check = async { assert!(!world.keys("_siltlog/staged").await.contains(&paused.to_owned())) };
    exporter.run_paused(&options, (&exporter.target, RequestKind::Put, "date="), check).await.unwrap();
}
