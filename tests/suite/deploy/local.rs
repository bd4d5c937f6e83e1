//! Tests the `infra/local-cluster` script.

use std::net::TcpStream;

use siltlog_rig::{
    Client, Process, Record, Siltlog, Store, TerminateOnDrop, Tool, assert_each_stored_once, heavy_test_lock,
    repository, skipped_without, unused_host, wait_for, wait_until,
};

use crate::BINARY;

#[test]
fn the_local_cluster_stores_serves_and_exports_records_while_its_nodes_are_killed() {
    if skipped_without(&[Tool::Minio, Tool::Python, Tool::Curl]) {
        return;
    }
    let _turn = heavy_test_lock();
    let (home, host) = (Store::directory(), unused_host());
    let siltlog = Siltlog::new(BINARY, &home);
    let script = || siltlog.program(&repository("infra/local-cluster"), &["my cluster", &host]);
    let shell = |commands: &str| siltlog.run_script(&format!(". 'my cluster/env'; {commands}")).success();
    let pid = |name: &str| std::fs::read_to_string(home.scratch().join(format!("my cluster/{name}.pid"))).ok();
    let mut cluster = TerminateOnDrop(Process::spawn(&mut script()));
    let [writers, readers] = [0, 1].map(|line| cluster.0.wait_for_line(line).rsplit(' ').next().unwrap().to_owned());
    Process::run(&mut script(), []).assert_fails(1, "already running");

    shell("siltlog topic create orders -p 6");
    let records = Record::series("order", 3000);
    let mut producer = Client::Confluent.producer(&writers, "orders", &["enable.idempotence=true"]);
    producer.send(&records[..2000]);
    producer.wait_for_acknowledged(500);
    let killed = ["writer-1", "reader-1", "compactor"].map(|name| (name, pid(name)));
    shell("cd 'my cluster'; kill -9 $(cat writer-1.pid reader-1.pid compactor.pid)");
    producer.send(&records[2000..]);
    let acknowledged = producer.finish();
    assert_eq!(acknowledged.len(), records.len());
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(&readers, "orders"));
    let count = "siltlog export orders --to orders
        duckdb -csv -noheader -c \"SELECT count(*), count(DISTINCT _value) FROM 'orders/*/*.parquet'\"";
    assert_eq!(shell(count), "3000,3000\n");
    for (name, old) in killed {
        wait_for("it has been started again", || pid(name).filter(|new| Some(new) != old.as_ref()));
    }
    wait_until("both writers are listed", || shell("siltlog inspect | jq '.writers | length'") == "2\n");

    assert!(cluster.0.terminate().success());
    for port in [9000, 9092, 9093, 9192, 9193, 8084] {
        assert!(TcpStream::connect((&*host, port)).is_err(), "something still listens at {port}");
    }
    let mut again = TerminateOnDrop(Process::spawn(&mut script()));
    again.0.wait_for_line(3);
    assert_eq!(shell("siltlog consume orders | wc -l"), "3000\n");
}
