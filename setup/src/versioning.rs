//! Finds out whether a bucket keeps the objects that are deleted from it.

use std::time::Duration;

use siltlog_store::{AwsSettings, Location, Store};

use crate::bucket::Bucket;
use crate::lifecycle;

/// Whether a bucket keeps old versions. `expiry_days` is how long a lifecycle rule lets it keep the log's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Versioning {
    Off,
    Enabled {
        expiry_days: Option<i32>,
    },
    /// The bucket still has the versions that were written while versioning was on.
    Suspended {
        expiry_days: Option<i32>,
    },
}

/// The answer only adds to a report, which should not wait long for it.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The versioning of `store`, which is open at `location`. It is `None` if the bucket does not tell these credentials.
pub async fn read_versioning(location: &Location, store: &Store, instance_credentials: bool) -> Option<Versioning> {
    let Location::S3 { bucket: name, prefix } = location else { return Some(Versioning::Off) };
    let read = async {
        let settings = AwsSettings::load(instance_credentials, store.host()).await.ok()?;
        let region = store.region().unwrap_or_else(|| settings.region.clone());
        let bucket = Bucket::connect(&settings, region, name, prefix).await.ok()?;
        lifecycle::versioning(&bucket, &lifecycle::rules(&bucket).await).await.ok()
    };
    tokio::time::timeout(TIMEOUT, read).await.ok()?
}
