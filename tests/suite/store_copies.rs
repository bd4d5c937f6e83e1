//! Nodes on a copy of a store keep apart from the original's, and nodes on one store work together under any of its
//! names.

use siltlog_rig::{Node, Siltlog, Store, Tool, skipped_without, wait_until};
use siltlog_store::is_probe;

use crate::BINARY;
use crate::groups::coordinator_of;
use crate::txn_producer::init_producer_id_request;
use crate::wire::{self, Wire, batch};

/// These roles leave out the compactor, so that the store stays as it was copied.
const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];
const READER: [&str; 2] = ["--roles", "reader"];

/// Copies the manifest, which includes inline segments, and no other objects.
pub fn copy_objects(from: &Store, to: &Store) {
    from.list("manifest").iter().for_each(|key| to.write(key, from.read(key)));
}

fn broker_count(node: &Node) -> usize {
    Wire::connect(node.address()).call(&wire::metadata("t"), 12).brokers.len()
}

/// Asserts that a reader on `copy` keeps apart from the nodes on `store`, while one that reaches `store` through
/// `by_another_name` works with them.
fn a_reader_works_only_with_its_own_store(store: &Store, by_another_name: &Siltlog, copy: &Store) {
    let (siltlog, on_copy) = (Siltlog::new(BINARY, store), Siltlog::new(BINARY, copy));
    siltlog.create_topic("t", 1);
    let writer = siltlog.serve(&NO_COMPACTOR);
    assert_eq!(Wire::connect(writer.address()).produce("t", batch("v")).error_code, 0);
    let readers = [siltlog.serve(&READER), by_another_name.serve(&READER)];
    assert_eq!(Wire::connect(readers[1].address()).commit("g", None, "t", 0), 0);
    wait_until("the readers list each other", || readers.iter().all(|reader| broker_count(reader) == 2));
    copy_objects(store, copy);

    let copy_reader = on_copy.serve(&READER);
    let mut wire = Wire::connect(copy_reader.address());
    assert_ne!(wire.commit("g", None, "t", 1), 0, "the original's writer took the copy's offsets");
    assert_ne!(wire.call(&init_producer_id_request("x", 60_000), 4).error_code, 0);
    assert!(!wire.produce("t", batch("no")).error_message.unwrap().contains(writer.address()));
    assert!(!wire.fetch("t", 0).records.unwrap().is_empty());

    assert_eq!([&copy_reader, &readers[0], &readers[1]].map(broker_count), [1, 2, 2]);
    assert_eq!(Wire::connect(writer.address()).committed("g", "t"), 0);
    assert_eq!(store.list("manifest"), copy.list("manifest"));
    assert!(copy_reader.log().contains("a copy of the other's store"), "{}", copy_reader.log());
    wait_until("the probe objects have been deleted", || !store.list("probe").iter().any(|key| is_probe(key)));
}

#[test]
fn a_reader_on_a_copy_of_an_idle_directory_keeps_apart_from_the_original() {
    let (store, link) = (Store::directory(), Store::directory());
    std::fs::remove_dir(link.url()).unwrap();
    std::os::unix::fs::symlink(store.url(), link.url()).unwrap();
    a_reader_works_only_with_its_own_store(&store, &Siltlog::new(BINARY, &link), &Store::directory());
}

#[test]
fn a_reader_on_a_mirror_of_an_idle_bucket_keeps_apart_from_the_original() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let endpoint = store.another_proxy();
    a_reader_works_only_with_its_own_store(
        &store,
        &Siltlog::new(BINARY, &store).through_proxy(&endpoint),
        &Store::minio(),
    );
}

#[test]
fn writers_that_cannot_talk_name_each_other_as_coordinators_only_if_they_share_a_store() {
    let (store, copy) = (Store::directory(), Store::directory());
    let (siltlog, on_copy) = (Siltlog::new(BINARY, &store), Siltlog::new(BINARY, &copy));
    let serve = |siltlog: &Siltlog, name: &str| {
        let secret = store.scratch_file(name, format!("the secret of the {name} node"));
        siltlog.serve(&[NO_COMPACTOR[0], NO_COMPACTOR[1], "--peer-secret-file", &secret])
    };
    let groups = Vec::from_iter((0..40).map(|number| format!("g{number}")));
    let refers_groups_to =
        |node: &Node, other: &Node| groups.iter().any(|group| coordinator_of(node, group) == other.address());
    siltlog.create_topic("t", 1);
    let first = serve(&siltlog, "first");
    copy_objects(&store, &copy);

    let (second, copy_writer) = (serve(&siltlog, "second"), serve(&on_copy, "copy"));

    wait_until("the copy lists only its own writer", || {
        assert!(!refers_groups_to(&copy_writer, &first), "the copy's groups are sent to the original");
        on_copy.writers() == [copy_writer.address()]
    });
    assert!(groups[..4].iter().all(|group| Wire::connect(copy_writer.address()).commit(group, None, "t", 0) == 0));
    assert!(refers_groups_to(&first, &second) && refers_groups_to(&second, &first));
    assert_eq!(siltlog.writers().len(), 2);
}
