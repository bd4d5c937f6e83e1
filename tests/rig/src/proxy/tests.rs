//! Checks that the proxy's faults are real, because otherwise a test that passes under one would prove nothing.

use object_store::path::Path;
use object_store::{Attribute, Attributes, Error, ObjectStore, ObjectStoreExt, PutMode, PutResult};

use super::{Faults, MultipartStep, RequestKind, RequestTotals};
use crate::{RUNTIME, Store, Tool, skipped_without};

fn create(store: &Store, key: &str, text: &'static str) -> Result<PutResult, Error> {
    RUNTIME.block_on(store.s3_client().put_opts(&key.into(), text.into(), PutMode::Create.into()))
}

#[test]
fn signed_requests_pass_through_and_are_counted_by_kind() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (bucket, key) = (store.s3_client(), Path::from("segments/a"));
    store.proxy().model_s3(1);

    RUNTIME.block_on(async {
        bucket.put(&key, vec![7; 3 << 20].into()).await.unwrap();
        assert_eq!(bucket.get_range(&key, 10..14).await.unwrap(), [7; 4][..]);
        assert_eq!(bucket.head(&key).await.unwrap().size, 3 << 20);
        assert_eq!(bucket.list_with_delimiter(Some(&"segments".into())).await.unwrap().objects.len(), 1);
        bucket.delete(&key).await.unwrap();
    });

    let requests = store.proxy().requests();
    assert_eq!(requests.iter().map(|request| request.kind).collect::<Vec<_>>(), RequestKind::ALL);
    let get = &requests[1];
    assert_eq!((get.key.as_str(), get.range.as_deref(), get.status), ("segments/a", Some("10-13"), Some(206)));
    assert_eq!(store.proxy().totals(RequestKind::Put), RequestTotals { requests: 1, bytes: 3 << 20 });
    assert_eq!(store.proxy().totals(RequestKind::Get), RequestTotals { requests: 1, bytes: 4 });
}

#[test]
fn a_multipart_upload_counts_as_puts_and_is_unfinished_until_completed_or_aborted() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let bucket = store.s3_client();
    let attributes = Attributes::from_iter([(Attribute::StorageClass, "REDUCED_REDUNDANCY")]);

    let mut kept = RUNTIME.block_on(bucket.put_multipart_opts(&"kept".into(), attributes.into())).unwrap();
    RUNTIME.block_on(kept.put_part(vec![7; 5 << 20].into())).unwrap();
    RUNTIME.block_on(kept.put_part("end".into())).unwrap();
    let mut dropped = RUNTIME.block_on(bucket.put_multipart(&"dropped".into())).unwrap();
    assert_eq!((store.unfinished_uploads(), store.size_bytes("")), (2, 0));
    RUNTIME.block_on(kept.complete()).unwrap();
    RUNTIME.block_on(dropped.abort()).unwrap();

    assert_eq!(store.unfinished_uploads(), 0);
    assert_eq!(store.sizes(""), [("kept".to_owned(), (5 << 20) + 3)].into());
    let requests = store.proxy().requests();
    let steps: Vec<_> = requests.iter().map(|request| request.multipart.unwrap()).collect();
    let (begin, part) = (MultipartStep::Begin, MultipartStep::Part);
    assert_eq!(steps, [begin, part, part, begin, MultipartStep::Complete, MultipartStep::Abort]);
    assert_eq!((requests[0].key.as_str(), requests[0].storage_class.as_deref()), ("kept", Some("REDUCED_REDUNDANCY")));
    assert_eq!(
        (requests[1].bytes, requests[2].bytes, store.proxy().totals(RequestKind::Put).requests),
        (5 << 20, 3, 6)
    );
}

#[test]
fn a_failed_put_has_landed_only_if_its_reply_was_lost() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let none = Faults::default();
    let cases: [(_, _, &[_]); 5] = [
        ("refused", Faults { refuse_puts: 1.0, ..none }, &[Some(500), Some(503)]),
        ("lost", Faults { lose_put_replies: 1.0, ..none }, &[None]),
        ("conflict", Faults { conflict_puts: 1.0, ..none }, &[Some(409)]),
        ("outage", Faults { outage: true, ..none }, &[None]),
        ("denied", Faults { deny: true, ..none }, &[Some(403)]),
    ];

    for (key, faults, statuses) in cases {
        store.proxy().inject(faults);
        assert!(create(&store, key, "bytes").is_err(), "{key}");
        assert!(statuses.contains(&store.proxy().requests().pop().unwrap().status), "{key}");
    }

    assert_eq!(store.list(""), ["lost"]);
}

#[test]
fn put_if_absent_holds_until_the_proxy_ignores_it() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    create(&store, "slot", "first").unwrap();
    assert!(matches!(create(&store, "slot", "second"), Err(Error::AlreadyExists { .. })));

    store.proxy().inject(Faults { ignore_if_none_match: true, ..Faults::default() });
    create(&store, "slot", "third").unwrap();

    assert_eq!(store.read("slot"), b"third");
}

#[test]
fn the_proxy_outlives_a_restart_of_minio() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let mut store = Store::proxied();
    create(&store, "before", "bytes").unwrap();

    store.kill_minio();
    assert!(create(&store, "during", "bytes").is_err());
    store.restart_minio();
    create(&store, "after", "bytes").unwrap();

    assert_eq!(store.list(""), ["after", "before"]);
}
