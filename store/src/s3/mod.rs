//! The S3 client, and what a bucket needs beyond object_store: settings, credentials, listings and a clock.

mod clock;
pub(crate) mod credentials;
mod list;
mod settings;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpConnector, ReqwestConnector};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, RetryConfig};
use siphasher::sip::SipHasher13;

use self::credentials::Credentials;
pub use self::settings::{AwsSettings, EndpointOptions};
use self::transport::Transport;
use crate::store::READ_TIMEOUT;
use crate::{Host, RequestKind, Store, StoreClock};

/// The client of one bucket and prefix.
pub(crate) struct S3 {
    pub objects: Arc<PrefixStore<AmazonS3>>,
    transport: Transport,
    /// What every key begins with in the bucket: nothing, or a folder and its slash.
    root: String,
}

impl S3 {
    /// Builds the client without making any request.
    pub fn new(settings: AwsSettings, bucket: &str, prefix: &str, host: Host) -> object_store::Result<Self> {
        // object_store's timeouts and retries are switched off. This crate has its own, which suit each request and
        // meter every attempt.
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_timeout_disabled()
            .with_pool_idle_timeout(Duration::from_secs(15));
        let options = settings.ca_bundle.iter().cloned().fold(options, ClientOptions::with_root_certificate);
        let transport = Transport::new(ReqwestConnector::default().connect(&options)?, settings, bucket.into(), host);
        let objects = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(&transport.settings().region)
            .with_credentials(Arc::new(transport.settings().credentials.clone()))
            // This style makes object_store use the URL as it is, which has the bucket in it either way.
            .with_virtual_hosted_style_request(true)
            .with_endpoint(transport.bucket_url())
            .with_client_options(options)
            .with_http_connector(transport.clone())
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()?;
        let root = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { objects: Arc::new(PrefixStore::new(objects, Path::parse(prefix)?)), transport, root })
    }

    pub fn clock(&self) -> Arc<dyn StoreClock> {
        self.transport.clock()
    }

    pub fn credentials(&self) -> &Credentials {
        &self.transport.settings().credentials
    }

    /// A hash of the bucket's URL. It differs for a copy of the store at another endpoint or in another bucket.
    pub fn fingerprint(&self) -> u64 {
        SipHasher13::new().hash(self.transport.bucket_url().as_bytes())
    }
}

impl Store {
    /// The bucket's region, as its answers so far have shown it. A directory has none.
    pub fn region(&self) -> Option<String> {
        self.0.s3.as_ref().map(|s3| s3.transport.region())
    }

    /// The URL of the S3 service, if one has been set in place of AWS's own.
    pub fn endpoint(&self) -> Option<&str> {
        self.0.s3.as_ref()?.transport.settings().endpoint.as_deref()
    }

    /// Whether the answers so far have shown that the bucket keeps versions, and so a marker for each deleted object.
    pub fn is_versioned(&self) -> bool {
        self.0.s3.as_ref().is_some_and(|s3| s3.transport.is_versioned())
    }

    /// How many drives must accept a write, if the store is MinIO and its health route reports that.
    pub async fn minio_write_quorum(&self) -> Option<u32> {
        let transport = &self.0.s3.as_ref()?.transport;
        let endpoint = transport.settings().endpoint.as_ref().filter(|endpoint| !endpoint.contains(".amazonaws."))?;
        let url = format!("{}/minio/health/cluster", endpoint.trim_end_matches('/'));
        let ask = || async {
            let answer = transport.get_anonymously(&url).await;
            answer.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
        };
        let answer = self.request_with_retries(RequestKind::Get, &url, 0, READ_TIMEOUT, ask).await.ok()?;
        answer.headers().get("x-minio-write-quorum")?.to_str().ok()?.parse().ok()
    }
}
