//! Loads the region, endpoint and trusted certificates from the variables and profiles that AWS's own tools read.

use std::ffi::OsString;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::sdk_config::SharedHttpClient;
use aws_types::service_config::{LoadServiceConfig, ServiceConfigKey};
use object_store::Certificate;

use super::credentials::Credentials;
use crate::Host;
use crate::error::describe_error;

/// Where S3 is, and how to log in to it.
pub struct AwsSettings {
    pub region: String,
    /// This is `None` for AWS itself.
    pub endpoint: Option<String>,
    pub endpoint_options: EndpointOptions,
    /// A client for the AWS SDK that also trusts the CA bundle, if there is one.
    pub sdk_client: Option<SharedHttpClient>,
    pub(super) ca_bundle: Vec<Certificate>,
    pub(super) credentials: Credentials,
}

/// Selects which of a region's AWS endpoints is used.
#[derive(Debug, Clone, Copy, Default)]
pub struct EndpointOptions {
    pub uses_fips: bool,
    pub uses_dual_stack: bool,
}

/// The prefix of the regions' names, and their domain, for each AWS partition outside `amazonaws.com`.
const DOMAINS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
];

impl AwsSettings {
    /// Loads the settings. The instance metadata service is asked for the region only if `instance_credentials` is set.
    pub async fn load(instance_credentials: bool, host: &Host) -> Result<Self, String> {
        let mut regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new());
        if instance_credentials {
            regions = regions.or_else(imds::region::ImdsRegionProvider::builder().build());
        }
        let region = regions.region().await.unwrap_or(aws_config::Region::from_static("us-east-1"));
        // Given a region and no credentials, this makes no request.
        let shared = aws_config::from_env().region(region.clone()).no_credentials().load().await;
        let (variable, profile) = (|name: &str| std::env::var_os(name), shared.service_config());
        let endpoint = endpoint(variable, profile);
        endpoint.as_deref().map(check_endpoint).transpose()?;
        let (ca_bundle, sdk_client) = match setting(variable, profile, &["AWS_CA_BUNDLE"], "ca_bundle") {
            Some(path) => {
                let unusable = |why| format!("cannot use the CA bundle {path}: {why}");
                read_ca_bundle(&path).map(|(bundle, client)| (bundle, Some(client))).map_err(unusable)?
            }
            None => (Vec::new(), None),
        };
        let (fips, dual_stack) = (shared.use_fips(), shared.use_dual_stack());
        let (name, client) = (region.to_string(), sdk_client.clone());
        let new_config = move || {
            let config = ProviderConfig::without_region().with_region(Some(region.clone()));
            let config = config.with_use_fips(fips).with_use_dual_stack(dual_stack);
            client.clone().into_iter().fold(config, ProviderConfig::with_http_client)
        };
        let endpoint_options = match endpoint {
            Some(_) => EndpointOptions::default(),
            None => EndpointOptions { uses_fips: fips == Some(true), uses_dual_stack: dual_stack == Some(true) },
        };
        let credentials = Credentials::new(new_config, instance_credentials, host.clone());
        Ok(Self { region: name, endpoint, endpoint_options, sdk_client, ca_bundle, credentials })
    }

    /// Looks up the current keys. They are not renewed, so this suits only a short-lived client.
    pub async fn keys(&self) -> Result<aws_credential_types::Credentials, String> {
        self.credentials.look_up().await
    }

    /// The URL that an object's key is appended to, if the bucket is in `region`.
    pub(super) fn bucket_url(&self, bucket: &str, region: &str) -> String {
        match &self.endpoint {
            Some(endpoint) => format!("{}/{bucket}", endpoint.trim_end_matches('/')),
            None => self.endpoint_options.bucket_url(bucket, region),
        }
    }
}

impl EndpointOptions {
    /// Whether the bucket's name goes in the URL's path. AWS's FIPS endpoints accept it only in the host name.
    pub fn has_bucket_in_path(self) -> bool {
        !self.uses_fips
    }

    /// The URL of `bucket` at AWS.
    pub fn bucket_url(self, bucket: &str, region: &str) -> String {
        let domain =
            DOMAINS.iter().find(|(start, _)| region.starts_with(start)).map_or("amazonaws.com", |(_, domain)| domain);
        let fips = if self.uses_fips { "-fips" } else { "" };
        let dual_stack = if self.uses_dual_stack { ".dualstack" } else { "" };
        let host = format!("s3{fips}{dual_stack}.{region}.{domain}");
        if self.has_bucket_in_path() { format!("https://{host}/{bucket}") } else { format!("https://{bucket}.{host}") }
    }
}

/// Reads the certificate authorities that are trusted in addition to the system's. Returns them for object_store, and a
/// client that trusts them for the AWS SDK.
fn read_ca_bundle(path: &str) -> Result<(Vec<Certificate>, SharedHttpClient), String> {
    let pem = std::fs::read(path).map_err(|error| describe_error(&error))?;
    let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| describe_error(&error))?;
    if certificates.is_empty() {
        return Err("it holds no certificate in PEM form".into());
    }
    let trusted = TrustStore::empty().with_native_roots(true).with_pem_certificate(pem);
    let tls = TlsContext::builder().with_trust_store(trusted).build().map_err(|error| describe_error(&error))?;
    let client = Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).tls_context(tls.clone()).build()
    });
    Ok((certificates, client))
}

/// Refuses an endpoint that is not a plain HTTP or HTTPS URL. object_store would panic on one that does not parse.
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
    setting(variable, profile, &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
}

/// The first of the variables `names` that is set, or else the profile's `property`.
fn setting(
    variable: impl Fn(&str) -> Option<OsString>,
    profile: Option<&dyn LoadServiceConfig>,
    names: &[&str],
    property: &str,
) -> Option<String> {
    let from_variable = names.iter().filter_map(|name| variable(name)).find(|value| !value.is_empty());
    let key = ServiceConfigKey::builder().service_id("S3").env(names.last()?).profile(property).build();
    let from_profile = || profile?.load_config(key.expect("every part is given")).filter(|value| !value.is_empty());
    from_variable.map(|value| value.to_string_lossy().into_owned()).or_else(from_profile)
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
