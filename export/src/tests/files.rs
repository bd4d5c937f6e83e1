//! Tests how rows are divided among files, and how much is read and spilled on the way.

use rand::prelude::*;

use super::*;

fn noise(rng: &mut StdRng, timestamp_ms: i64) -> Row {
    row(timestamp_ms, "k", Some(&String::from_iter((0..200).map(|_| char::from(rng.random_range(0..128u8))))))
}

#[tokio::test(start_paused = true)]
async fn times_in_no_order_across_years_give_one_file_for_each_date() {
    let (world, mut rng, mut written) = (World::new(2, &[]).await, StdRng::seed_from_u64(1), Vec::new());
    let mut rows = [daily(0..800), daily(0..800), daily(0..800)].concat();
    rows.shuffle(&mut rng);
    for (rows, partition) in rows.chunks(40).zip([0, 1].into_iter().cycle()) {
        written.extend(world.write(partition, rows).await);
    }
    let summary = world.export(&options()).await.unwrap();
    assert!(summary.files == 800 && summary.spilled_bytes > 0, "{summary:?}");
    written.sort();
    assert_eq!(world.rows().await, written);
}

#[tokio::test(start_paused = true)]
async fn times_in_order_need_no_disk_even_with_outliers_among_them() {
    let (world, mut rng) = (World::new(2, &[]).await, StdRng::seed_from_u64(1));
    for index in 0..200 {
        let timestamp_ms = if index % 50 == 49 { 0 } else { PAST_MS + index * DAY_MS / 20 };
        world.advance_clock(1);
        world.write(index as u32 % 2, &[noise(&mut rng, timestamp_ms)]).await;
    }
    let exporter = Exporter {
        limits: ExportLimits { open_periods: 2, row_buffer_bytes: 3000, ..TINY_LIMITS },
        ..world.exporter()
    };
    let summary = exporter.run(&ExportOptions { temp_dir: "/nowhere".into(), ..options() }).await.unwrap();
    assert_eq!((summary.records, summary.files, summary.spilled_bytes), (200, 11, 0));
}

#[tokio::test(start_paused = true)]
async fn a_large_date_is_cut_into_files_of_which_none_is_small() {
    const FILE_BYTES: u64 = 40_000;
    for count in [150, 250, 330, 400, 900] {
        let (world, mut rng) = (World::new(1, &[]).await, StdRng::seed_from_u64(1));
        for _ in 0..count / 10 {
            world.write(0, &Vec::from_iter((0..10).map(|_| noise(&mut rng, PAST_MS)))).await;
        }
        let limits = ExportLimits { file_bytes: FILE_BYTES as usize, row_group_bytes: 5000, ..TINY_LIMITS };
        let exporter = Exporter { limits, ..world.exporter() };
        exporter.run(&options()).await.unwrap();
        let files = exporter.target.store.list_objects("date=2022-01-08").await.unwrap();
        assert!(files.iter().all(|file| (FILE_BYTES / 2..FILE_BYTES * 5 / 2).contains(&file.size_bytes)), "{files:?}");
        assert_eq!(world.rows().await.len(), count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_range_of_times_reads_little_but_its_own_blocks() {
    let (world, mut rng) = (World::new(1, &[]).await, StdRng::seed_from_u64(1));
    for day in 0..100 {
        world.write(0, &Vec::from_iter((0..10).map(|_| noise(&mut rng, PAST_MS + day * DAY_MS)))).await;
    }
    world.compact().await;
    let read_bytes = async |from_day: i64, until_day: i64| {
        let [from, until] = [from_day, until_day].map(|day| OffsetSpec::Time(PAST_MS + day * DAY_MS));
        let exporter = Exporter { target: world.client(&Bucket::default()), ..world.exporter() };
        let records = exporter.run(&ExportOptions { from, until, ..options() }).await.unwrap().records;
        assert_eq!(records as i64, (until_day - from_day) * 10);
        exporter.log.store.meter().usage(RequestKind::Get).bytes
    };
    let (none, some, all) = (read_bytes(0, 0).await, read_bytes(40, 45).await, read_bytes(0, 100).await);
    assert!((some - none) * 5 < all - none, "{none}, {some} and {all} bytes");
}

#[tokio::test(start_paused = true)]
async fn a_temporary_folder_that_cannot_be_used_is_named() {
    let world = World::new(1, &[]).await;
    for _ in 0..3 {
        world.write(0, &daily(0..100)).await;
    }
    let error = world.export(&ExportOptions { temp_dir: "/nowhere".into(), ..options() }).await.unwrap_err();
    assert!(error.to_string().contains("/nowhere") && world.keys("").await.is_empty(), "{error}");
}

#[tokio::test(start_paused = true)]
async fn records_that_are_dense_with_values_make_smaller_row_groups() {
    let world = World::new(1, &[]).await;
    let value = format!(r#"{{"a":[{}1]}}"#, "1,".repeat(40_000));
    world.write_each(0, &vec![row(PAST_MS, "k", Some(&value)); 6]).await;
    let limits =
        ExportLimits { row_buffer_bytes: 1 << 20, row_group_bytes: 1 << 20, row_group_values: 1 << 16, ..TINY_LIMITS };
    let exporter = Exporter { limits, ..world.exporter() };
    assert_eq!(exporter.run(&ExportOptions { values: ValueMode::Auto, ..options() }).await.unwrap().files, 1);
    let file = exporter.target.store.get(&world.keys("date=2022-01-08").await[0]).await.unwrap().unwrap();
    let reader = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
    let rows = Vec::from_iter(reader.metadata().row_groups().iter().map(|group| group.num_rows()));
    assert_eq!((rows, world.rows().await.len()), (vec![2, 2, 2], 6));
}
