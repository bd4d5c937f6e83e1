//! Tests the requests that the log depends on, by making them.

use bytes::Bytes;
use siltlog_manifest::chain::keys::SEGMENTS;
use siltlog_store::{ProbeDepth, ProbeError, RequestKind, Store, StoreError, StoreErrorKind};

use crate::bucket::{Bucket, RequestError};
use crate::{CheckStatus, Finding};

const PERMISSIONS: &str = "permissions";

/// Tests whether these credentials may read, write, delete and abort an upload. Finding the bucket has already shown
/// that they may list.
pub(crate) async fn permissions(bucket: &Bucket, store: &Store) -> Vec<Finding> {
    let key = store.probe_key();
    let tried = [
        ("s3:PutObject", store.upload(&key, &[Bytes::from_static(b"trial")]).await),
        ("s3:GetObject", store.get(&key).await.map(drop)),
        ("s3:DeleteObject", store.delete(std::slice::from_ref(&key)).await),
    ];
    let to_finding = |action: &str, error: StoreError| match error.kind {
        StoreErrorKind::Denied if error.request == RequestKind::Put => {
            let other_cause = "or the bucket's policy demands an encryption that is not the bucket's default";
            CheckStatus::Danger.finding(PERMISSIONS, format!("{}, {other_cause}", RequestError::Denied.explain(action)))
        }
        StoreErrorKind::Denied => CheckStatus::Danger.finding(PERMISSIONS, RequestError::Denied.explain(action)),
        _ => CheckStatus::Danger.finding(PERMISSIONS, error.to_string()),
    };
    let mut findings =
        Vec::from_iter(tried.into_iter().filter_map(|(action, outcome)| Some(to_finding(action, outcome.err()?))));
    // The store checks the permission before it looks for the upload, so no upload has to be begun.
    let abort = bucket.client.abort_multipart_upload().bucket(&bucket.name).upload_id("none");
    if let Err(RequestError::Denied) =
        abort.key(format!("{}{SEGMENTS}/none", bucket.root)).send().await.map_err(RequestError::from)
    {
        let lack = RequestError::Denied.explain("s3:AbortMultipartUpload");
        findings.push(CheckStatus::Warning.finding(PERMISSIONS, format!("{lack}, which a compactor needs")));
    }
    if findings.is_empty() {
        findings.push(
            CheckStatus::Ok.finding(PERMISSIONS, "these credentials may list, read, write, delete and abort uploads"),
        );
    }
    findings
}

/// Checks that MinIO has only one drive, and returns `None` for another store. A proxy may hide MinIO's name, so the
/// health route is asked in any case.
pub(crate) async fn minio_drives(bucket: &Bucket, store: &Store, allows_several: bool) -> Option<Finding> {
    const DRIVES: &str = "drives";
    match store.minio_write_quorum().await {
        Some(..=1) => Some(CheckStatus::Ok.finding(DRIVES, "MinIO has one drive")),
        Some(_) if allows_several => Some(CheckStatus::Warning.finding(
            DRIVES,
            "MinIO has several drives, as allowed; acknowledged records can be lost while too few of them answer",
        )),
        Some(quorum) => Some(CheckStatus::Danger.finding(DRIVES, ProbeError::MultiDriveMinio(quorum).to_string())),
        None => bucket.is_minio().then(|| {
            let why = "not checked: /minio/health/cluster gives no write quorum; MinIO is safe only on one drive";
            CheckStatus::Warning.finding(DRIVES, why)
        }),
    }
}

/// Runs the thorough probe, without leaving its marker.
pub(crate) async fn put_if_absent(store: &Store) -> Finding {
    match store.test_consistency(ProbeDepth::Thorough).await {
        Ok(()) => {
            CheckStatus::Ok.finding("put-if-absent", "each race of writes had one winner, which reads then showed")
        }
        Err(error) => CheckStatus::Danger.finding("put-if-absent", error.to_string()),
    }
}
