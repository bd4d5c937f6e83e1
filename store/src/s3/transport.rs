//! Sends a bucket's HTTP requests, and learns from error responses what the bucket requires: another region, a
//! checksum, or an encryption header. A refused request has had no effect, so it is sent again with what was missing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use object_store::CredentialProvider;
use object_store::aws::AwsAuthorizer;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpService,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use super::AwsSettings;
use super::clock::BucketClock;
use crate::Host;

/// The HTTP service beneath object_store's S3 client.
#[derive(Clone)]
pub(super) struct Transport(Arc<TransportInner>);

struct TransportInner {
    http: HttpClient,
    settings: AwsSettings,
    bucket: String,
    host: Host,
    clock: Arc<BucketClock>,
    required: Mutex<Requirements>,
    /// The bucket's default encryption, and when it was read.
    default_encryption: tokio::sync::Mutex<Option<(Instant, Option<Encryption>)>>,
    is_versioned: AtomicBool,
}

/// What the bucket has been found to require of requests.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
struct Requirements {
    /// The bucket's region, if it is not the configured one.
    region: Option<String>,
    /// A bucket with Object Lock refuses uploads without Content-MD5. Other buckets are spared the CPU that it costs.
    needs_md5: bool,
    /// The encryption headers to send, if the bucket's policy denies uploads without them.
    encryption: Option<Encryption>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
struct Encryption {
    #[serde(rename = "SSEAlgorithm")]
    algorithm: String,
    #[serde(rename = "KMSMasterKeyID")]
    kms_key: Option<String>,
}

/// The default encryption is read at most this often, so that a policy which denies writes for another reason does not
/// double the number of requests.
const ENCRYPTION_REREAD_AFTER: Duration = Duration::from_secs(10);
/// A request is resent at most once for each of the three requirements.
const MAX_RESENDS: usize = 3;

impl Transport {
    pub fn new(http: HttpClient, settings: AwsSettings, bucket: String, host: Host) -> Self {
        let (required, default_encryption, is_versioned) = Default::default();
        let clock = Arc::new(BucketClock::new(host.monotonic_clock()));
        Self(Arc::new(TransportInner {
            http,
            settings,
            bucket,
            host,
            clock,
            required,
            default_encryption,
            is_versioned,
        }))
    }

    pub fn clock(&self) -> Arc<BucketClock> {
        self.0.clock.clone()
    }

    pub fn settings(&self) -> &AwsSettings {
        &self.0.settings
    }

    /// Requests are built for this URL. The transport redirects them if the bucket turns out to be in another region.
    pub fn bucket_url(&self) -> String {
        self.0.settings.bucket_url(&self.0.bucket, &self.0.settings.region)
    }

    pub fn region(&self) -> String {
        self.0.required.lock().region.clone().unwrap_or_else(|| self.0.settings.region.clone())
    }

    /// Whether any answer has named an object's version.
    pub fn is_versioned(&self) -> bool {
        self.0.is_versioned.load(Relaxed)
    }

    /// Sends an unsigned GET.
    pub async fn get_anonymously(&self, url: &str) -> Result<HttpResponse, HttpError> {
        self.0.http.execute(get(url)?).await
    }

    /// Sends `request` once, adapted to `required`, and passes the answer's date to the clock.
    async fn send(&self, mut request: HttpRequest, required: &Requirements) -> Result<HttpResponse, HttpError> {
        if *required != Requirements::default() || !request.headers().contains_key("authorization") {
            self.apply_requirements(&mut request, required).await?;
            self.sign(&mut request, required.region.as_deref().unwrap_or(&self.0.settings.region)).await?;
        }
        let record_date = self.0.clock.begin_request();
        let response = self.0.http.execute(request).await?;
        if let Some(date) = response.headers().get("date").and_then(|date| date.to_str().ok()) {
            record_date(date);
        }
        Ok(response)
    }

    /// Changes the request's URL and headers to meet `required`. It must be signed again afterwards.
    async fn apply_requirements(&self, request: &mut HttpRequest, required: &Requirements) -> Result<(), HttpError> {
        if let Some(region) = &required.region {
            let regional_url = self.0.settings.bucket_url(&self.0.bucket, region);
            *request.uri_mut() =
                request.uri().to_string().replacen(&self.bucket_url(), &regional_url, 1).parse().map_err(invalid)?;
        }
        let mut headers = Vec::new();
        if required.needs_md5 && uploads_bytes(request) {
            let (mut body, mut pieces) = (request.body().clone(), Vec::<Bytes>::new());
            while let Some(frame) = body.frame().await {
                pieces.extend(frame?.into_data().ok());
            }
            let digest = move || pieces.iter().fold(Md5::new(), |md5, piece| md5.chain_update(piece)).finalize();
            headers.push(("content-md5", BASE64_STANDARD.encode(self.0.host.offload(digest).await)));
        }
        if let Some(encryption) = required.encryption.clone().filter(|_| creates_object(request)) {
            headers.push(("x-amz-server-side-encryption", encryption.algorithm));
            let key = encryption.kms_key.filter(|key| !key.is_empty());
            headers.extend(key.map(|key| ("x-amz-server-side-encryption-aws-kms-key-id", key)));
        }
        for (name, value) in headers {
            request.headers_mut().insert(name, value.parse().map_err(invalid)?);
        }
        Ok(())
    }

    async fn sign(&self, request: &mut HttpRequest, region: &str) -> Result<(), HttpError> {
        let credential = self.0.settings.credentials.get_credential().await.map_err(invalid)?;
        // object_store has already hashed the body for its own signature, so that hash is reused.
        let hash = request.headers().get("x-amz-content-sha256").and_then(|hash| from_hex(hash.to_str().ok()?));
        for name in ["authorization", "x-amz-security-token"] {
            request.headers_mut().remove(name);
        }
        AwsAuthorizer::new(&credential, "s3", region).try_authorize(request, hash.as_deref()).map_err(invalid)
    }

    /// Reads the bucket's default encryption. Headers that name the default change nothing about how an object is
    /// stored, so they are safe to try against a policy that denies uploads without them.
    async fn default_encryption(&self, required: &Requirements) -> Option<Encryption> {
        #[derive(Deserialize)]
        struct Configuration {
            #[serde(rename = "Rule")]
            rules: Vec<Rule>,
        }
        #[derive(Deserialize)]
        struct Rule {
            #[serde(rename = "ApplyServerSideEncryptionByDefault")]
            default: Option<Encryption>,
        }
        let mut known = self.0.default_encryption.lock().await;
        if known.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() >= ENCRYPTION_REREAD_AFTER) {
            let request = get(&format!("{}?encryption", self.bucket_url())).ok()?;
            let body = self.send(request, required).await.ok()?.into_body().bytes().await.ok()?;
            let found = quick_xml::de::from_reader::<_, Configuration>(&body[..]).ok();
            *known = Some((Instant::now(), found.and_then(|all| all.rules.into_iter().find_map(|rule| rule.default))));
        }
        known.as_ref()?.1.clone()
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (mut required, mut resends) = (self.0.required.lock().clone(), 0);
        loop {
            let response = self.send(request.clone(), &required).await?;
            let status = response.status().as_u16();
            if !matches!(status, 301 | 400 | 403) || resends == MAX_RESENDS {
                if resends > 0 && response.status().is_success() && creates_object(&request) {
                    self.0.required.lock().encryption = required.encryption;
                }
                if response.headers().contains_key("x-amz-version-id") {
                    self.0.is_versioned.store(true, Relaxed);
                }
                return Ok(response);
            }
            let (head, body) = response.into_parts();
            let body = body.bytes().await?;
            let region = head.headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
            let signed_for = required.region.as_deref().unwrap_or(&self.0.settings.region);
            let names_md5 =
                ["Content-MD5", "ContentMD5"].iter().any(|name| String::from_utf8_lossy(&body).contains(name));
            if let Some(region) = region.filter(|region| status != 403 && *region != signed_for && is_region(region)) {
                required.region = Some(region.to_owned());
                if self.0.required.lock().region.replace(region.to_owned()) != required.region {
                    tracing::info!("the bucket {} is in {region}, so requests go there", self.0.bucket);
                }
            } else if status == 400 && names_md5 && uploads_bytes(&request) && !required.needs_md5 {
                required.needs_md5 = true;
                self.0.required.lock().needs_md5 = true;
            } else if creates_object(&request)
                // A KMS key that has since been replaced and disabled is refused with 400.
                && (status == 403 || required.encryption.is_some())
                && let Some(encryption) = self.default_encryption(&required).await
                && required.encryption.as_ref() != Some(&encryption)
            {
                required.encryption = Some(encryption);
            } else {
                return Ok(HttpResponse::from_parts(head, body.into()));
            }
            resends += 1;
        }
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &object_store::ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl std::fmt::Debug for Transport {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Transport")
    }
}

/// Builds an unsigned GET.
pub(super) fn get(url: &str) -> Result<HttpRequest, HttpError> {
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.uri_mut() = url.parse().map_err(invalid)?;
    Ok(request)
}

/// Whether the request is PutObject or UploadPart.
fn uploads_bytes(request: &HttpRequest) -> bool {
    request.method() == "PUT" && !request.headers().contains_key("x-amz-copy-source")
}

/// Whether the request is PutObject, CopyObject or CreateMultipartUpload. S3 refuses encryption headers on any other.
fn creates_object(request: &HttpRequest) -> bool {
    let query = request.uri().query().unwrap_or_default();
    (request.method() == "PUT" && query.is_empty()) || (request.method() == "POST" && query.starts_with("uploads"))
}

/// Whether `name` is safe to use as a region. It becomes part of a host name, so it must not be able to name another
/// domain.
fn is_region(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}

fn invalid(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::InvalidRequest, error)
}
