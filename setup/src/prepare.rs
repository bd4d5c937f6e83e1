//! The steps of `init`, in order.

use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_store::{Access, AwsSettings, Host, Location, OpenError, OpenOptions, Store};

use crate::bucket::Bucket;
use crate::exposure::Exposure;
use crate::policy::RESERVED;
use crate::{CheckStatus, Finding, lifecycle, trial};

/// The flags of `init`.
#[derive(Debug, Clone, Copy)]
pub struct SetupOptions {
    pub creates_bucket: bool,
    /// A dry run changes no setting, and creates nothing but test objects, which it deletes.
    pub is_dry_run: bool,
    pub instance_credentials: bool,
    pub allows_multi_drive_minio: bool,
}

/// Why `init` could not reach a bucket or directory to review.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("there is no bucket {0}; check its name and AWS_ENDPOINT_URL, or pass --create-bucket")]
    NoBucket(String),
    #[error("cannot create the bucket {bucket}: {cause}")]
    NotCreated { bucket: String, cause: String },
    #[error("cannot use the bucket {bucket}: {cause}")]
    Unusable { bucket: String, cause: String },
    #[error(transparent)]
    Open(#[from] OpenError),
}

const LOG: &str = "log";
const DRY_RUN: &str = "with --dry-run";

/// Reviews `location`. Unless something there endangers a log, it then adjusts the bucket's settings and creates the
/// log.
pub async fn prepare(location: &Location, options: SetupOptions, host: Host) -> Result<Vec<Finding>, SetupError> {
    let (SetupOptions { is_dry_run, instance_credentials, .. }, mut findings) = (options, Vec::new());
    let access = if is_dry_run { Access::Write } else { Access::Create };
    let store = match Store::open(location, OpenOptions { access, instance_credentials }, host.clone()).await {
        Err(OpenError::NoStore(_)) => return Ok(vec![no_log(DRY_RUN)]),
        opened => opened?,
    };
    if options.allows_multi_drive_minio {
        store.allow_multi_drive_minio();
    }
    let (mut reviewed, mut can_write) = (None, true);
    if let Location::S3 { bucket: name, prefix } = location {
        let unusable = |cause| SetupError::Unusable { bucket: name.clone(), cause };
        let settings = AwsSettings::load(instance_credentials, &host).await.map_err(unusable)?;
        // This read finds the bucket's region, and waits while the store is busy. Any other error is explained below.
        let _ = store.get(&store.probe_key()).await;
        let region = store.region().unwrap_or_else(|| settings.region.clone());
        let bucket = Bucket::connect(&settings, region, name, prefix).await.map_err(unusable)?;
        findings.push(bucket.find(options).await?);
        let exposure = Exposure::review(&bucket, &mut findings).await;
        findings.extend(lifecycle::review(&bucket).await);
        if bucket.is_minio() && prefix.contains(RESERVED) {
            let why = "MinIO cannot match a prefix with *, ? or $ in it as text, so it would refuse every role";
            findings.push(CheckStatus::Warning.finding("policies", why));
        }
        findings.extend(trial::minio_drives(&bucket, &store, options.allows_multi_drive_minio).await);
        let permissions = trial::permissions(&bucket, &store).await;
        can_write = !has_danger(&permissions);
        findings.extend(permissions);
        reviewed = Some((bucket, exposure));
    }
    if can_write {
        findings.push(trial::put_if_absent(&store).await);
    }
    let log = open_log(&store, Access::Read).await;
    let is_in_danger = has_danger(&findings) || has_danger(log.as_slice());
    let read_only_reason = if is_in_danger { Some("while there is a danger") } else { is_dry_run.then_some(DRY_RUN) };
    if let Some((bucket, exposure)) = reviewed {
        findings.push(exposure.block(&bucket, read_only_reason).await);
        findings.push(lifecycle::abort_uploads(&bucket, read_only_reason).await);
    }
    let log = match (log, read_only_reason) {
        (None, None) => open_log(&store, Access::Create).await,
        (log, _) => log,
    };
    findings.extend(log.or(read_only_reason.map(no_log)));
    Ok(findings)
}

/// The finding for a log that does not exist and may not be created.
fn no_log(read_only_reason: &str) -> Finding {
    CheckStatus::Warning.finding(LOG, format!("there is none, and none is created {read_only_reason}"))
}

fn has_danger(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.status == CheckStatus::Danger)
}

/// Opens or creates the log, and reports the outcome. Returns `None` if there is no log and `access` does not create
/// one.
async fn open_log(store: &Store, access: Access) -> Option<Finding> {
    match Manifest::open(store.clone(), ManifestOptions::new(access)).await {
        Ok(manifest) => {
            manifest.finish_background_writes().await;
            let (status, verb) =
                if access == Access::Create { (CheckStatus::Changed, "created") } else { (CheckStatus::Ok, "found") };
            Some(status.finding(LOG, format!("{verb} cluster {} at {}", manifest.cluster_id(), store.url())))
        }
        Err(ManifestError::NoStore { .. }) => None,
        Err(error) => Some(CheckStatus::Danger.finding(LOG, error.to_string())),
    }
}
