//! AWS credentials from the usual variables and profiles. object_store's own look-up is never used: it reads no
//! profiles, and falls back to the instance metadata address without being asked.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use aws_config::credential_process::CredentialProcessProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{ecs, imds, web_identity_token};
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Host;
use crate::error::describe_error;

/// Marks an object_store error as a failure to get credentials.
pub(crate) const SOURCE: &str = "credentials";

/// Credentials are renewed this long before they expire.
const RENEW_EARLY_MS: i64 = 5 * 60_000;
/// The least time between renewals that are due to expiry.
const MIN_RENEW_INTERVAL_MS: i64 = 10_000;
/// Keys in a file have no expiry, but the file may be rewritten, so they are read again after this long.
const REREAD_AFTER_MS: i64 = 5 * 60_000;
/// The least time between renewals that refusals cause. A policy that keeps denying requests must not make the process
/// flood the source of its credentials.
const MIN_REFUSAL_INTERVAL: Duration = Duration::from_secs(5);
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(8);
/// aws-config's error names this Cargo feature when it meets a profile that `aws login` made.
const LOGIN_FEATURE: &str = "credentials-login";
/// Such a profile is read through the AWS CLI, which renews its session and prints its keys.
const LOGIN_COMMAND: &str = "aws configure export-credentials --format process";

/// Hands object_store the present credentials, and renews them before they expire and when the store refuses them.
#[derive(Clone)]
pub(crate) struct Credentials(Arc<CredentialsInner>);

struct CredentialsInner {
    /// A `ProviderConfig` parses the profile files only once, so each look-up needs a new one.
    new_config: Box<dyn Fn() -> ProviderConfig + Send + Sync>,
    instance_credentials: bool,
    host: Host,
    cached: Mutex<Option<CachedCredential>>,
    /// This is locked during a renewal, so that only one runs at a time. It holds the time of the last renewal that a
    /// refusal caused.
    renewal: tokio::sync::Mutex<Option<Instant>>,
}

/// The credentials in use, and when to replace them.
struct CachedCredential {
    credential: Arc<AwsCredential>,
    renew_at_ms: i64,
    expires_at_ms: i64,
}

impl Credentials {
    pub fn new(
        new_config: impl Fn() -> ProviderConfig + Send + Sync + 'static,
        instance_credentials: bool,
        host: Host,
    ) -> Self {
        let (new_config, cached, renewal) = (Box::new(new_config), Mutex::default(), Default::default());
        Self(Arc::new(CredentialsInner { new_config, instance_credentials, host, cached, renewal }))
    }

    /// Asks the provider chain for credentials, bypassing the cached ones.
    pub async fn look_up(&self) -> Result<aws_credential_types::Credentials, String> {
        let chain = chain(&(self.0.new_config)(), self.0.instance_credentials);
        let look_up = async {
            match chain.provide_credentials().await {
                Err(error) if describe_error(&error).contains(LOGIN_FEATURE) => {
                    CredentialProcessProvider::new(LOGIN_COMMAND.into()).provide_credentials().await
                }
                found => found,
            }
        };
        match tokio::time::timeout(LOOK_UP_TIMEOUT, look_up).await {
            Ok(Ok(found)) => Ok(found),
            Ok(Err(CredentialsError::CredentialsNotLoaded(_))) => {
                Err("no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                     AWS_PROFILE, or pass --instance-credentials on EC2"
                    .into())
            }
            Ok(Err(error)) => Err(describe_error(&error)),
            Err(_) => Err("the look-up of AWS credentials timed out".into()),
        }
    }

    /// Renews the credentials after the store has refused a request. The keys may have been rotated, so the retry
    /// should use the newest.
    pub async fn renew_after_refusal(&self) {
        let mut renewed_at = self.0.renewal.lock().await;
        if renewed_at.is_none_or(|at| at.elapsed() >= MIN_REFUSAL_INTERVAL) {
            self.renew_or_warn().await;
            *renewed_at = Some(Instant::now());
        }
    }

    /// Returns the cached keys, unless they have expired. If a renewal is due it is started in the background, where it
    /// delays no request.
    fn unexpired(&self) -> Option<Arc<AwsCredential>> {
        let (mut cached, now_ms) = (self.0.cached.lock(), self.0.host.now_ms());
        let cached = cached.as_mut().filter(|cached| now_ms < cached.expires_at_ms)?;
        if now_ms >= cached.renew_at_ms {
            cached.renew_at_ms = now_ms + MIN_RENEW_INTERVAL_MS;
            let credentials = self.clone();
            self.0.host.spawn(async move {
                if let Ok(_renewal) = credentials.0.renewal.try_lock() {
                    credentials.renew_or_warn().await;
                }
            });
        }
        Some(cached.credential.clone())
    }

    async fn renew_or_warn(&self) {
        if let Err(cause) = self.renew().await {
            tracing::warn!("cannot renew the AWS credentials, so the present ones stay in use: {cause}");
        }
    }

    async fn renew(&self) -> Result<Arc<AwsCredential>, String> {
        let found = self.look_up().await?;
        let credential = Arc::new(AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        });
        let expiry = found.expiry().map(|at| at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64);
        let now_ms = self.0.host.now_ms();
        // Keys that arrive expired by our clock are still tried, or every request would look them up again.
        let soonest_ms = now_ms + MIN_RENEW_INTERVAL_MS;
        *self.0.cached.lock() = Some(CachedCredential {
            credential: credential.clone(),
            renew_at_ms: expiry.map_or(now_ms + REREAD_AFTER_MS, |at| (at - RENEW_EARLY_MS).max(soonest_ms)),
            expires_at_ms: expiry.map_or(i64::MAX, |at| at.max(soonest_ms)),
        });
        Ok(credential)
    }
}

/// The sources of credentials, in the order in which they are tried. The instance metadata service is among them only
/// if the user asked for it.
fn chain(config: &ProviderConfig, instance_credentials: bool) -> CredentialsProviderChain {
    let mut profile = ProfileFileCredentialsProvider::builder().configure(config);
    if !instance_credentials {
        // A profile can name the metadata service as its credential_source, which must not get round the user's choice.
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

#[async_trait::async_trait]
impl object_store::CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        if let Some(credential) = self.unexpired() {
            return Ok(credential);
        }
        let _renewal = self.0.renewal.lock().await;
        if let Some(credential) = self.unexpired() {
            return Ok(credential);
        }
        self.renew().await.map_err(|cause| object_store::Error::Generic { store: SOURCE, source: cause.into() })
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Credentials")
    }
}
