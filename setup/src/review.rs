//! The steps of `init`, in order.

use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_store::{Access, AwsSettings, Host, Location, OpenError, OpenOptions, Store};

use crate::bucket::Bucket;
use crate::{Finding, Verdict, exposure, lifecycle, trial};

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub creates_bucket: bool,
    /// Changes no setting, and creates nothing but the trials' objects, which it deletes.
    pub is_dry_run: bool,
    pub instance_credentials: bool,
}

/// There is nothing to review.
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

/// Makes `location` fit for a log, and creates the log unless something there endangers it.
pub async fn prepare(location: &Location, options: Options, host: Host) -> Result<Vec<Finding>, SetupError> {
    let (Options { is_dry_run, instance_credentials, .. }, mut findings) = (options, Vec::new());
    let access = if is_dry_run { Access::Write } else { Access::Create };
    let store = Store::open(location, OpenOptions { access, instance_credentials }, host.clone()).await?;
    let mut can_write = true;
    if let Location::S3 { bucket: name, prefix } = location {
        let unusable = |cause| SetupError::Unusable { bucket: name.clone(), cause };
        let settings = AwsSettings::load(instance_credentials, &host).await.map_err(unusable)?;
        let bucket = Bucket::connect(&settings, name, prefix).await.map_err(unusable)?;
        findings.push(bucket.find(options).await?);
        findings.extend(exposure::block_public_access(&bucket, is_dry_run).await);
        findings.extend(exposure::review_encryption(&bucket).await);
        findings.extend(lifecycle::review(&bucket, is_dry_run).await);
        let permissions = trial::permissions(&bucket, &store).await;
        can_write = !has_danger(&permissions);
        findings.extend(permissions);
    }
    if can_write {
        findings.push(trial::put_if_absent(&store).await);
    }
    let obstacle = match has_danger(&findings) {
        true => Some("while there is a danger"),
        false => is_dry_run.then_some("with --dry-run"),
    };
    findings.push(open_log(store, obstacle).await);
    Ok(findings)
}

fn has_danger(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.status == Verdict::Danger)
}

async fn open_log(store: Store, obstacle: Option<&str>) -> Finding {
    const CHECK: &str = "log";
    let open = async |access| Manifest::open(store.clone(), ManifestOptions::new(access)).await;
    let opened = match (open(Access::Read).await, obstacle) {
        (Err(ManifestError::NoStore { .. }), Some(obstacle)) => {
            return Verdict::Warning.of(CHECK, format!("there is none, and none is created {obstacle}"));
        }
        (Err(ManifestError::NoStore { .. }), None) => {
            open(Access::Create).await.map(|manifest| (manifest, Verdict::Changed, "created"))
        }
        (opened, _) => opened.map(|manifest| (manifest, Verdict::Ok, "found")),
    };
    match opened {
        Ok((manifest, verdict, verb)) => {
            manifest.close().await;
            verdict.of(CHECK, format!("{verb} cluster {} at {}", manifest.cluster(), store.url()))
        }
        Err(error) => Verdict::Danger.of(CHECK, error.to_string()),
    }
}
