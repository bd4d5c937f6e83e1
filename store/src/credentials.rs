//! AWS settings from the usual variables and profiles. object_store's own look-up is never used: it reads no
//! profiles, and falls back to the instance metadata address without being asked.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use aws_config::environment::{EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider};
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{ecs, imds, web_identity_token};
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_types::service_config::{LoadServiceConfig, ServiceConfigKey};
use object_store::aws::AwsCredential;

use crate::Host;
use crate::error::describe;

/// Marks an object_store error as a failure to get credentials.
pub(crate) const SOURCE: &str = "credentials";

const RENEW_EARLY_MS: i64 = 5 * 60_000;
const RENEW_SPACING_MS: i64 = 10_000;
/// Keys in a file have no expiry, but the file may be rewritten.
const REREAD_AFTER_MS: i64 = 5 * 60_000;
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(8);

/// Where S3 is, and how to log in to it.
pub struct AwsSettings {
    pub region: String,
    /// None for AWS itself.
    pub endpoint: Option<String>,
    pub(crate) credentials: Arc<Credentials>,
}

impl AwsSettings {
    pub async fn load(instance_credentials: bool, host: &Host) -> Result<Self, String> {
        let mut regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new());
        if instance_credentials {
            regions = regions.or_else(imds::region::ImdsRegionProvider::builder().build());
        }
        let region = regions.region().await.unwrap_or(aws_config::Region::from_static("us-east-1"));
        // Loaded only for the endpoint. Given a region and no credentials, it makes no request.
        let shared = aws_config::from_env().region(region.clone()).no_credentials().load().await;
        let config = ProviderConfig::without_region().with_region(Some(region.clone()));
        let credentials =
            Credentials { chain: chain(&config, instance_credentials), host: host.clone(), held: Default::default() };
        let endpoint = endpoint(|name| std::env::var_os(name), shared.service_config());
        endpoint.as_deref().map(check_endpoint).transpose()?;
        Ok(Self { region: region.to_string(), endpoint, credentials: Arc::new(credentials) })
    }

    /// The present keys, for a client that ends long before they do.
    pub async fn keys(&self) -> Result<aws_credential_types::Credentials, String> {
        self.credentials.look_up().await
    }
}

/// object_store panics on an endpoint that does not parse.
fn check_endpoint(endpoint: &str) -> Result<(), String> {
    if endpoint.contains('@') {
        return Err("the endpoint has a login in it; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into());
    }
    let is_http = url::Url::parse(endpoint).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    if !is_http || !endpoint.bytes().all(|c| c.is_ascii_graphic()) {
        return Err(format!("the endpoint {endpoint:?} is not a URL such as http://127.0.0.1:9000"));
    }
    Ok(())
}

/// The endpoint as the user wrote it. aws-config's own answer leaves out one that does not parse, which would send a
/// mistyped MinIO address to AWS.
fn endpoint(variable: impl Fn(&str) -> Option<OsString>, profile: Option<&dyn LoadServiceConfig>) -> Option<String> {
    let from_variable =
        ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().filter_map(variable).find(|url| !url.is_empty());
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    let from_profile = || profile?.load_config(key.expect("every part is given")).filter(|url| !url.is_empty());
    from_variable.map(|url| url.to_string_lossy().into_owned()).or_else(from_profile)
}

fn chain(config: &ProviderConfig, instance_credentials: bool) -> CredentialsProviderChain {
    let mut profile = ProfileFileCredentialsProvider::builder().configure(config);
    if !instance_credentials {
        // A profile can name the metadata service as its credential_source.
        let refusal =
            || async { Err(CredentialsError::invalid_configuration("this profile needs --instance-credentials")) };
        profile = profile.with_custom_provider("Ec2InstanceMetadata", provide_credentials_fn(refusal));
    }
    let web_identity = web_identity_token::WebIdentityTokenCredentialsProvider::builder().configure(config);
    let chain = CredentialsProviderChain::first_try("environment", EnvironmentVariableCredentialsProvider::new())
        .or_else("profile", profile.build())
        .or_else("web identity", web_identity.build())
        .or_else("container", ecs::EcsCredentialsProvider::builder().configure(config).build());
    if !instance_credentials {
        return chain;
    }
    chain.or_else("instance", imds::credentials::ImdsCredentialsProvider::builder().configure(config).build())
}

/// Hands object_store the chain's credentials, and renews them before they expire.
pub(crate) struct Credentials {
    chain: CredentialsProviderChain,
    host: Host,
    held: tokio::sync::Mutex<Option<Held>>,
}

struct Held {
    credential: Arc<AwsCredential>,
    renew_at_ms: i64,
    expires_at_ms: i64,
}

impl Credentials {
    async fn look_up(&self) -> Result<aws_credential_types::Credentials, String> {
        match tokio::time::timeout(LOOK_UP_TIMEOUT, self.chain.provide_credentials()).await {
            Ok(Ok(found)) => Ok(found),
            Ok(Err(CredentialsError::CredentialsNotLoaded(_))) => {
                Err("no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                     AWS_PROFILE, or pass --instance-credentials on EC2"
                    .into())
            }
            Ok(Err(error)) => Err(describe(&error)),
            Err(_) => Err("the look-up of AWS credentials timed out".into()),
        }
    }

    async fn renew(&self, now_ms: i64) -> Result<Held, String> {
        let found = self.look_up().await?;
        let expiry = found.expiry().map(|at| at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64);
        Ok(Held {
            credential: Arc::new(AwsCredential {
                key_id: found.access_key_id().to_owned(),
                secret_key: found.secret_access_key().to_owned(),
                token: found.session_token().map(str::to_owned),
            }),
            renew_at_ms: expiry
                .map_or(now_ms + REREAD_AFTER_MS, |at| (at - RENEW_EARLY_MS).max(now_ms + RENEW_SPACING_MS)),
            expires_at_ms: expiry.unwrap_or(i64::MAX),
        })
    }
}

#[async_trait::async_trait]
impl object_store::CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut held = self.held.lock().await;
        let now_ms = self.host.now_ms();
        if let Some(held) = held.as_ref().filter(|held| now_ms < held.renew_at_ms) {
            return Ok(held.credential.clone());
        }
        match (self.renew(now_ms).await, held.as_mut()) {
            (Ok(fresh), _) => Ok(held.insert(fresh).credential.clone()),
            (Err(cause), Some(old)) if now_ms < old.expires_at_ms => {
                tracing::warn!("cannot renew the AWS credentials, so the present ones stay in use: {cause}");
                old.renew_at_ms = now_ms + RENEW_SPACING_MS;
                Ok(old.credential.clone())
            }
            (Err(cause), _) => Err(object_store::Error::Generic { store: SOURCE, source: cause.into() }),
        }
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Credentials")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct Profile;

    impl LoadServiceConfig for Profile {
        fn load_config(&self, _: ServiceConfigKey<'_>) -> Option<String> {
            Some("minio:9000".into())
        }
    }

    #[test]
    fn a_mistyped_endpoint_is_kept_so_that_it_is_refused_and_not_replaced_by_aws() {
        let variables = |name: &str| Some(if name == "AWS_ENDPOINT_URL" { "127.0.0.1:9000" } else { "" }.into());
        for (found, written) in
            [(endpoint(variables, None), "127.0.0.1:9000"), (endpoint(|_| None, Some(&Profile)), "minio:9000")]
        {
            assert_eq!(found.as_deref(), Some(written));
            assert!(check_endpoint(written).is_err() && check_endpoint(&format!("http://{written}")).is_ok());
        }
    }
}
