//! A run in which compactors and commands keep Iceberg tables, under all the faults of an ordinary run.
//!
//! `clients.rs` produces records and manages the tables. `checker.rs` reads each version of each table as it is
//! committed (`engine.rs`), and compares its rows with the records that the chain has had (`true_log.rs`).

mod avro;
mod checker;
mod clients;
mod engine;
mod true_log;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{MappedMutexGuard, MutexGuard};
use siltlog_metadata::Request;
use siltlog_metadata::tables::{DeleteTable, Table, TableDefinition};
use siltlog_store::Access;
use siltlog_store::faulty::START_MS;
use tokio::time::sleep;

pub use self::checker::TableChecker;
use crate::clients::{operator, transactional};
use crate::clocks;
use crate::executor::OUTSIDE;
use crate::process::{Process, Roles, run_one_off};
use crate::run::{check_quiescence, end_faults, finish_in_time, start_faults, wait_until};
use crate::world::{RunConfig, World};

const DAY_MS: i64 = 24 * 3_600_000;
/// A table with a retention must remove the rows from before this time, and no others.
const EXPIRED_BEFORE_MS: i64 = START_MS - 30 * DAY_MS;
const FAULT_SECONDS: u32 = 30;
/// How long the compactors have to bring every table up to date by themselves. That may take a change of owner.
const CATCH_UP_SECONDS: u32 = 120;

/// Makes a run one of this kind, with at least two compactors.
pub fn with_tables(config: &mut RunConfig) {
    (config.has_tables, config.starts_at_first_level) = (true, false);
    config.node_roles.retain(|roles| roles.writes);
    config.node_roles.extend([Roles { writes: false, reads: false, compacts: true }; 2]);
}

fn checker(world: &World) -> MappedMutexGuard<'_, TableChecker> {
    MutexGuard::map(world.chain.lock(), |chain| chain.tables.as_mut().expect("the run has tables"))
}

pub async fn run(world: &Arc<World>) {
    run_one_off(world, Access::Create, operator::create_topics).await.unwrap();
    run_one_off(world, Access::Write, clients::create_topics).await.unwrap();
    start_faults(world);
    let mut clients = vec![
        OUTSIDE.run(clients::produce(world.clone())),
        OUTSIDE.run(transactional::run_producers(world.clone(), "one")),
        OUTSIDE.run(clients::run_commands(world.clone())),
        OUTSIDE.run(clients::run_commands(world.clone())),
        OUTSIDE.run(clients::change_topic(world.clone())),
        OUTSIDE.run(clients::erase_keys(world.clone())),
    ];
    clients.extend(clients::NAMES.map(|name| OUTSIDE.run(clients::manage_table(world.clone(), name))));
    clients.extend(world.config.has_store_clock.then(|| OUTSIDE.run(clocks::inject_faults(world.clone()))));
    end_faults(world, FAULT_SECONDS).await;
    finish_in_time("clients and commands finish", join_all(clients)).await;
    check_liveness(world).await;
    check_quiescence(world).await;
    audit(world).await;
    check_quiescence(world).await;
}

/// Checks that, without faults or commands, every table catches up and every deleted table goes.
async fn check_liveness(world: &Arc<World>) {
    // This gives late writes the time to land, and every node that was told to stop the time to do so.
    sleep(Duration::from_secs(15)).await;
    wait_until("every node is up", || world.live_nodes().len() == world.config.node_roles.len()).await;
    wait_until("every transaction ends", || world.chain.lock().head.open_transactions().next().is_none()).await;
    // A paused process may begin a table that has since been forgotten, where its successor was to lie. That is
    // reported as the successor's problem, whose remedy is to delete it.
    let head = world.chain.lock().head.clone();
    for TableDefinition { id, name, predecessor, .. } in head.tables().map(|table| table.definition.clone()) {
        if checker(world).occupant(&name).is_some_and(|other| other.id != id && Some(other.id) != predecessor) {
            let request = Request::DeleteTable(DeleteTable { table: id, keep_files: false });
            let delete = async move |process: Process| _ = process.manifest.submit(request).await;
            run_one_off(world, Access::Write, delete).await.unwrap();
        }
    }
    let lagging = || {
        let head = world.chain.lock().head.clone();
        let is_current = |table: &Table| {
            let mut partitions = head.any_topic(table.definition.topic).unwrap().partitions();
            let has_all = partitions.all(|(index, partition)| {
                table.next_offset(index).max(partition.start_offset()) == partition.end_offset()
            });
            let erasures = head.erasures(table.definition.topic).map_or(0, |erasures| erasures.last().number);
            has_all && table.progress.erased_through == erasures && !table.is_deleted && table.problem.is_none()
        };
        head.all_tables().find(|table| !is_current(table)).cloned()
    };
    for _ in (0..CATCH_UP_SECONDS).take_while(|_| lagging().is_some()) {
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(lagging(), None, "no progress after the faults: a table catches up");
}

/// Syncs every table in a new process, which knows only what is in the bucket, and checks what an engine then finds.
async fn audit(world: &Arc<World>) {
    let sync_all = async |process: Process| {
        let syncer = process.table_syncer();
        for table in process.manifest.snapshot().tables() {
            syncer.sync(table.definition.id).await.expect("a table cannot be synced after the faults");
        }
    };
    // A process whose clock is ahead may find more snapshots to expire, so one sync need not be the last to write.
    let until_idle = async {
        loop {
            let puts = checker(world).puts;
            run_one_off(world, Access::Write, sync_all).await.unwrap();
            if checker(world).puts == puts {
                break;
            }
        }
    };
    finish_in_time("a sync of idle tables writes nothing", until_idle).await;
    let head = world.chain.lock().head.clone();
    for table @ Table { definition, progress, .. } in head.tables() {
        let (checker, name) = (checker(world), &definition.name);
        let (number, version) = checker.newest(name).expect("a table that was synced has a version");
        assert_eq!(version.owner, Some((definition.id, table.generation)), "{name} is another table");
        assert_eq!((progress.version, &progress.offsets), (number as u64, &version.offsets), "{name} is not reported");
        assert_eq!(checker.hint(name), Some(&number.to_string().into()), "the hint of {name} is wrong");
        assert_eq!(checker.find_garbage(name), None, "a file of {name} is never swept");
        assert!(checker.has_expired_all(definition), "{name} has rows that are past its retention");
    }
}
