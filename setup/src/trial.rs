//! Tries the requests that the log lives on.

use bytes::Bytes;
use siltlog_manifest::chain::keys::SEGMENTS;
use siltlog_store::{ProbeDepth, ProbeError, RequestKind, Store, StoreError, StoreErrorKind};

use crate::bucket::{Bucket, Refusal};
use crate::{Finding, Verdict};

const PERMISSIONS: &str = "permissions";

/// Whether these credentials may read, write and delete, and abort an upload. They have been seen to list.
pub(crate) async fn permissions(bucket: &Bucket, store: &Store) -> Vec<Finding> {
    let key = store.probe_key();
    let tried = [
        ("s3:PutObject", store.upload(&key, &[Bytes::from_static(b"trial")]).await),
        ("s3:GetObject", store.get(&key).await.map(drop)),
        ("s3:DeleteObject", store.delete(std::slice::from_ref(&key)).await),
    ];
    let failure = |action: &str, error: StoreError| match error.trouble {
        StoreErrorKind::Denied if error.kind == RequestKind::Put => {
            let other_cause = "or the bucket's policy demands an encryption that is not the bucket's default";
            Verdict::Danger.of(PERMISSIONS, format!("{}, {other_cause}", Refusal::Denied.explain(action)))
        }
        StoreErrorKind::Denied => Verdict::Danger.of(PERMISSIONS, Refusal::Denied.explain(action)),
        _ => Verdict::Danger.of(PERMISSIONS, error.to_string()),
    };
    let mut findings = Vec::from_iter(tried.into_iter().filter_map(|(action, how)| Some(failure(action, how.err()?))));
    // The store checks the right before it looks for the upload, so none has to be begun.
    let abort = bucket.client.abort_multipart_upload().bucket(&bucket.name).upload_id("none");
    if let Err(Refusal::Denied) =
        abort.key(format!("{}{SEGMENTS}/none", bucket.root)).send().await.map_err(Refusal::from)
    {
        let lack = Refusal::Denied.explain("s3:AbortMultipartUpload");
        findings.push(Verdict::Warning.of(PERMISSIONS, format!("{lack}, which a compactor needs")));
    }
    if findings.is_empty() {
        findings.push(Verdict::Ok.of(PERMISSIONS, "these credentials may list, read, write, delete and abort uploads"));
    }
    findings
}

/// `None` for a store that is not MinIO. A proxy before it may hide its name, so the health route is asked anyway.
pub(crate) async fn minio_drives(bucket: &Bucket, store: &Store, allows_several: bool) -> Option<Finding> {
    const DRIVES: &str = "drives";
    match store.minio_write_quorum().await {
        Some(..=1) => Some(Verdict::Ok.of(DRIVES, "MinIO has one drive")),
        Some(_) if allows_several => Some(Verdict::Warning.of(
            DRIVES,
            "MinIO has several drives, as allowed; acknowledged records can be lost while too few of them answer",
        )),
        Some(quorum) => Some(Verdict::Danger.of(DRIVES, ProbeError::MultiDriveMinio(quorum).to_string())),
        None => bucket.is_minio().then(|| {
            let why = "not checked: /minio/health/cluster gives no write quorum; MinIO is safe only on one drive";
            Verdict::Warning.of(DRIVES, why)
        }),
    }
}

pub(crate) async fn put_if_absent(store: &Store) -> Finding {
    match store.test_consistency(ProbeDepth::Thorough).await {
        Ok(()) => Verdict::Ok.of("put-if-absent", "each race of writes had one winner, which reads then showed"),
        Err(error) => Verdict::Danger.of("put-if-absent", error.to_string()),
    }
}
