//! The AWS SDK's client for a bucket's settings, and what its errors mean.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_sdk_s3::Client;
use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextRef;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{BehaviorVersion, ConfigBag, Intercept, Region, RuntimeComponents};
use aws_sdk_s3::error::{BoxError, ProvideErrorMetadata, SdkError};
use aws_sdk_s3::types::CreateBucketConfiguration;
use siltlog_manifest::chain::keys::{MANIFEST, SEGMENTS};
use siltlog_metadata::tables::TABLES_FOLDER;
use siltlog_store::{AwsSettings, describe_error};

use crate::{CheckStatus, Finding, SetupError, SetupOptions};

/// The bucket that `init` is preparing.
pub(crate) struct Bucket {
    pub client: Client,
    pub name: String,
    /// What every key of the log begins with: nothing, or a folder and its slash.
    pub root: String,
    region: String,
    server: ServerHeader,
}

/// Why the store did not carry out a request.
#[derive(Debug)]
pub(crate) enum RequestError {
    /// There is no such setting, or no such upload.
    Absent,
    NoBucket,
    Denied,
    Unsupported,
    /// The bucket is in this other region.
    WrongRegion(String),
    Failed {
        code: String,
        cause: String,
    },
}

/// Captures the `Server` header of the store's first answer, by which MinIO is recognised.
#[derive(Debug, Clone, Default)]
struct ServerHeader(Arc<OnceLock<String>>);

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

impl Bucket {
    pub async fn connect(settings: &AwsSettings, region: String, name: &str, prefix: &str) -> Result<Self, String> {
        let server = ServerHeader::default();
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(region.clone()))
            .credentials_provider(settings.keys().await?)
            // The SDK must address the bucket in the same way as `siltlog_store` does.
            .force_path_style(settings.endpoint_options.has_bucket_in_path())
            .use_fips(settings.endpoint_options.uses_fips)
            .use_dual_stack(settings.endpoint_options.uses_dual_stack)
            .retry_config(RetryConfig::standard())
            .timeout_config(TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build())
            .interceptor(server.clone());
        config.set_endpoint_url(settings.endpoint.clone());
        config.set_http_client(settings.sdk_client.clone());
        let root = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { client: Client::from_conf(config.build()), name: name.to_owned(), root, region, server })
    }

    /// Whether the store calls itself MinIO. This is false until it has answered a request.
    pub fn is_minio(&self) -> bool {
        self.server.0.get().is_some_and(|server| server.starts_with("MinIO"))
    }

    /// The prefixes that hold the records and all parts of the manifest.
    pub fn folders(&self) -> [String; 2] {
        [MANIFEST, SEGMENTS].map(|folder| format!("{}{folder}/", self.root))
    }

    /// Whether a rule for the keys that begin with `prefix` applies to any record, table or part of the manifest.
    pub fn is_touched_by(&self, prefix: &str) -> bool {
        let mut folders = self.folders().into_iter().chain([format!("{}{TABLES_FOLDER}/", self.root)]);
        folders.any(|folder| folder.starts_with(prefix) || prefix.starts_with(&folder))
    }

    /// Finds the bucket, or creates it if `options` allow. This is the first check, so a wrong endpoint or key is
    /// reported here.
    pub async fn find(&self, options: SetupOptions) -> Result<Finding, SetupError> {
        let listing = self.client.list_objects_v2().bucket(&self.name).prefix(&self.root).max_keys(1);
        let unusable = |cause| Err(SetupError::Unusable { bucket: self.name.clone(), cause });
        match listing.send().await.map_err(RequestError::from) {
            Ok(_) => Ok(CheckStatus::Ok.finding("bucket", format!("{} exists", self.name))),
            Err(RequestError::NoBucket) if options.creates_bucket && !options.is_dry_run => self.create().await,
            Err(RequestError::NoBucket) => Err(SetupError::NoBucket(self.name.clone())),
            Err(failure @ (RequestError::Denied | RequestError::WrongRegion(_))) => unusable(format!(
                "{}. If it is not yours, choose another name: all accounts share them",
                failure.explain("s3:ListBucket")
            )),
            Err(failure) => unusable(failure.explain("s3:ListBucket")),
        }
    }

    async fn create(&self) -> Result<Finding, SetupError> {
        // S3 refuses a location constraint that names its default region.
        let location = CreateBucketConfiguration::builder().location_constraint(self.region.as_str().into()).build();
        let location = Some(location).filter(|_| self.region != "us-east-1");
        let creation = self.client.create_bucket().bucket(&self.name).set_create_bucket_configuration(location);
        match creation.send().await.map_err(RequestError::from) {
            Ok(_) => Ok(CheckStatus::Changed.finding("bucket", format!("created {} in {}", self.name, self.region))),
            Err(RequestError::Failed { code, .. }) if code == "BucketAlreadyOwnedByYou" => {
                Ok(CheckStatus::Ok.finding("bucket", format!("{} exists", self.name)))
            }
            Err(failure) => {
                Err(SetupError::NotCreated { bucket: self.name.clone(), cause: failure.explain("s3:CreateBucket") })
            }
        }
    }
}

impl RequestError {
    /// Explains the failure to the user. `action` is the IAM permission that the request needs.
    pub fn explain(&self, action: &str) -> String {
        match self {
            Self::Absent => "the store answers 404; check AWS_ENDPOINT_URL".into(),
            Self::NoBucket => "the bucket is gone".into(),
            Self::Denied => format!("these credentials lack {action}"),
            Self::Unsupported => "the store does not support it".into(),
            Self::WrongRegion(region) => format!("it is in {region}; set AWS_REGION={region}"),
            Self::Failed { cause, .. } => cause.clone(),
        }
    }

    /// The finding for a setting that could not be read.
    pub fn unchecked(&self, check: &'static str, action: &str) -> Finding {
        let status = if matches!(self, Self::Unsupported) { CheckStatus::Unsupported } else { CheckStatus::Warning };
        status.finding(check, format!("not checked: {}", self.explain(action)))
    }
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> From<SdkError<E>> for RequestError {
    fn from(error: SdkError<E>) -> Self {
        let answer = error.raw_response();
        let status = answer.map(|answer| answer.status().as_u16());
        let region = answer.and_then(|answer| answer.headers().get("x-amz-bucket-region"));
        match (error.code().unwrap_or_default(), status, region) {
            ("NoSuchBucket", ..) => Self::NoBucket,
            ("AccessDenied", ..) => Self::Denied,
            ("PermanentRedirect" | "AuthorizationHeaderMalformed", _, Some(region)) => Self::WrongRegion(region.into()),
            ("NotImplemented", ..) | (_, Some(405 | 501), _) => Self::Unsupported,
            (_, Some(404), _) => Self::Absent,
            ("", ..) => Self::Failed { code: String::new(), cause: describe_error(&error) },
            (code, ..) => Self::Failed {
                code: code.into(),
                cause: format!("{code} ({})", error.message().unwrap_or("no message")),
            },
        }
    }
}

impl Intercept for ServerHeader {
    fn name(&self) -> &'static str {
        "Server"
    }

    fn read_before_deserialization(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        self.0.get_or_init(|| context.response().headers().get("server").unwrap_or_default().to_owned());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_s3::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
    use siltlog_store::EndpointOptions;

    #[tokio::test]
    async fn the_store_addresses_a_bucket_as_the_sdk_does_in_every_partition() {
        let regions = "us-east-1 eu-west-1 us-gov-west-1 cn-north-1 eusc-de-east-1 us-iso-east-1 us-isob-east-1 \
                       us-isof-south-1 eu-isoe-west-1";
        for region in regions.split(' ') {
            for (uses_fips, uses_dual_stack) in [(false, false), (false, true), (true, false), (true, true)] {
                // China has no FIPS hosts.
                if uses_fips && region.starts_with("cn-") {
                    continue;
                }
                let options = EndpointOptions { uses_fips, uses_dual_stack };
                let params = Params::builder().bucket("bucket").region(region).use_fips(uses_fips);
                let params = params.use_dual_stack(uses_dual_stack).force_path_style(options.has_bucket_in_path());
                let (resolver, params) = (DefaultResolver::new(), params.build().unwrap());
                assert_eq!(
                    options.bucket_url("bucket", region),
                    resolver.resolve_endpoint(&params).await.unwrap().url()
                );
            }
        }
    }
}
