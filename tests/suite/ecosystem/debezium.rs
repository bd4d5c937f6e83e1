//! Tests that a table which Debezium captures from PostgreSQL comes out unchanged, both from
//! `export --latest-per-key` and in upsert tables.

use serde_json::json;
use siltlog_rig::{
    ConnectWorker, Postgres, Process, Siltlog, Store, Tool, engines, heavy_test_lock, skipped_without, wait_until,
};

use super::committed_records;
use crate::BINARY;

const STAGES: &str = include_str!("debezium.sql");
const TOPIC: &str = "shop.public.items";
const SETTINGS: &str = "
    group.id=connect
    config.storage.topic=connect-configs
    offset.storage.topic=connect-offsets
    status.storage.topic=connect-status
    key.converter=org.apache.kafka.connect.json.JsonConverter
    value.converter=org.apache.kafka.connect.json.JsonConverter
    # This only shortens the test.
    offset.flush.interval.ms=200
";
/// Prints the table's columns with their types on one line, and then its rows.
const DUMP: &str = "
    SELECT json_agg(ARRAY[attname::text, format_type(atttypid, atttypmod)] ORDER BY attnum)::jsonb
    FROM pg_attribute WHERE attrelid = 'items'::regclass AND attnum > 0;
    SELECT to_json(items) FROM items;
";

#[test]
#[ignore = "slow: tests/run --full"]
fn the_latest_values_of_debeziums_topic_equal_the_database_after_every_kind_of_change() {
    if skipped_without(&[Tool::Connect, Tool::Debezium, Tool::Postgres, Tool::Engines]) {
        return;
    }
    let (_turn, store, postgres) = (heavy_test_lock(), Store::directory(), Postgres::start());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 4);
    let node = siltlog.serve(&["--group-initial-delay", "0s"]);
    // The node commits to this table while a stage's events are still arriving.
    siltlog.run(&["table", "create", TOPIC, "--name", "followed", "--upsert", "--every", "1s"]).success();
    let assert_copies_equal_database = |stage: &str, tables: &[&str]| {
        println!("after {stage}");
        siltlog.run(&["export", TOPIC, "--to", "items", "--latest-per-key"]).success();
        siltlog.run(&["table", "sync"]).success();
        let mut compare = engines("postgres_table.py");
        compare.arg(store.scratch().join("items"));
        for name in tables {
            let table: serde_json::Value =
                siltlog.run(&["table", "describe", name, "--json"]).success().parse().unwrap();
            compare.arg(table["metadata_location"].as_str().unwrap());
        }
        Process::run(&mut compare, postgres.run(DUMP)).success();
    };
    let mut stages = STAGES.split("\n-- stage: ").skip(1).map(|stage| stage.split_once('\n').unwrap());

    let (snapshot, sql) = stages.next().unwrap();
    postgres.run(sql);
    let plugins = Tool::Debezium.home();
    let settings = format!("bootstrap.servers={}\nplugin.path={}{SETTINGS}", node.address(), plugins.display());
    let mut worker = ConnectWorker::connect(&settings);
    let config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector", "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1", "database.port": postgres.port(), "database.user": "postgres",
        "database.dbname": "postgres", "topic.prefix": "shop",
        // By default Debezium skips TRUNCATE.
        "skipped.operations": "none",
        "topic.creation.default.partitions": "1", "topic.creation.default.replication.factor": "3",
    });
    worker.create_connector("shop", &config);
    let row_count: usize = postgres.run("SELECT count(*) FROM items").trim().parse().unwrap();
    worker.wait_for("the snapshot is stored", || (committed_records(&siltlog, TOPIC).len() == row_count).then_some(()));
    assert_copies_equal_database(snapshot, &["followed"]);

    for (number, (stage, sql)) in stages.enumerate() {
        postgres.run(sql);
        wait_until_captured(&postgres, &mut worker);
        let backfilled = format!("backfilled-{number}");
        siltlog.run(&["table", "create", TOPIC, "--name", &backfilled, "--upsert", "--partition-by", "none"]).success();
        assert_copies_equal_database(stage, &["followed", &backfilled, "backfilled-0"]);
    }
    let records = committed_records(&siltlog, TOPIC);
    let has_placeholder = |value: &str| value.contains("__debezium_unavailable_value");
    assert!(records.iter().filter_map(|record| record["value"].as_str()).any(has_placeholder), "nothing was TOASTed");
}

/// Waits until every change so far is in its topic. Connect commits the offset of a change only when that change and
/// all earlier ones have been acknowledged, so this makes one more change, and waits for its offset.
fn wait_until_captured(postgres: &Postgres, worker: &mut ConnectWorker) {
    let last: i64 = postgres.run("INSERT INTO stages DEFAULT VALUES RETURNING txid_current()").trim().parse().unwrap();
    wait_until("Debezium has caught up", || {
        worker.get("/connectors/shop/offsets")["offsets"][0]["offset"]["txId"].as_i64() >= Some(last)
    });
}
