//! The client's side of TLS, set up from the `ssl.*` properties.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::config::{Properties, read_file};
use super::keystore::{KeyStore, Passwords};

#[derive(Clone)]
pub(super) struct TlsClient(TlsConnector);

impl TlsClient {
    pub fn new(properties: &Properties) -> Result<Self> {
        let mut versions = vec![(&TLS12, "TLSv1.2"), (&TLS13, "TLSv1.3")];
        if let Some(enabled) = properties.list("ssl.enabled.protocols") {
            versions.retain(|(_, name)| enabled.contains(name));
            ensure!(!versions.is_empty(), "ssl.enabled.protocols must include TLSv1.2 or TLSv1.3");
        }
        match properties.get("ssl.protocol") {
            None | Some("TLS" | "SSL" | "TLSv1.3") => {}
            Some("TLSv1.2") => versions.truncate(1),
            Some(_) => bail!("ssl.protocol must be TLSv1.2 or TLSv1.3"),
        }
        let checks_name = match properties.get_even_empty("ssl.endpoint.identification.algorithm") {
            Some("") => false,
            name if name.is_none_or(|name| name.eq_ignore_ascii_case("https")) => true,
            _ => bail!("ssl.endpoint.identification.algorithm must be https, or empty to accept any host name"),
        };
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        if let Some(names) = properties.list("ssl.cipher.suites") {
            let standard_name = |name: &str| name.replace("TLS13_", "TLS_");
            let is_listed = |name: &str| names.contains(&&*standard_name(name));
            provider.cipher_suites.retain(|suite| suite.suite().as_str().is_some_and(is_listed));
        }
        let provider = Arc::new(provider);
        let builder = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&Vec::from_iter(versions.into_iter().map(|(version, _)| version)))
            .map_err(|_| {
                anyhow!("ssl.cipher.suites must include a suite with AES-GCM or ChaCha20, and not TLS_RSA_*")
            })?;

        let identity = identity(properties, &provider)?;
        let trusted = trusted_certificates(properties)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let standard = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
        let standard =
            standard.map_err(|_| anyhow!("there is no certificate to trust; set ssl.truststore.location"))?;
        let verifier = Arc::new(BrokerVerifier { standard, trusted, checks_name });
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        let config = match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, host: &str, socket: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(std::io::Error::other)?;
        self.0.connect(name, socket).await
    }
}

/// Says which property to look at, if TLS failed in a way that trying again will not mend.
pub(super) fn explain_refusal(error: &std::io::Error) -> Option<String> {
    use CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    let help = match error {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "set ssl.truststore.location to a file with the authority that signed it"
        }
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "its subject alternative names must have the host, unless ssl.endpoint.identification.algorithm is empty"
        }
        rustls::Error::InvalidCertificate(_) => "the broker needs a current X.509 version 3 certificate",
        // A broker that is shutting down may send this, and it is nothing that the user could correct.
        rustls::Error::AlertReceived(rustls::AlertDescription::InternalError) => return None,
        rustls::Error::AlertReceived(_) => "if the broker asks for a client's certificate, check ssl.keystore.location",
        rustls::Error::InvalidMessage(_) => "check security.protocol, since this port does not seem to speak TLS",
        _ => return None,
    };
    Some(format!("TLS failed: {error}; {help}"))
}

/// Reads `ssl.truststore.location` or `ssl.keystore.location`. The file's first bytes tell its format, as they do in
/// Java, where a file of type JKS may really be PKCS12.
fn read_store(properties: &Properties, store: &str, wants_keys: bool) -> Result<Option<KeyStore>> {
    let Some(path) = properties.get(&format!("ssl.{store}.location")) else { return Ok(None) };
    let is_known = |kind: &str| ["JKS", "PKCS12", "PEM"].contains(&&*kind.to_ascii_uppercase());
    let kind = properties.get(&format!("ssl.{store}.type"));
    ensure!(kind.is_none_or(is_known), "ssl.{store}.type must be JKS, PKCS12 or PEM");
    let store_password = properties.get(&format!("ssl.{store}.password"));
    let key = wants_keys.then(|| properties.get("ssl.key.password").or(store_password).unwrap_or_default());
    // The error leaves out the path, in case a key was given in its place.
    let bytes = read_file(Path::new(path)).with_context(|| format!("cannot read ssl.{store}.location"))?;
    let parsed = KeyStore::parse(&bytes, Passwords { store: store_password, key });
    parsed.map(Some).with_context(|| format!("cannot use ssl.{store}.location, {path}, with ssl.{store}.password"))
}

fn trusted_certificates(properties: &Properties) -> Result<Vec<CertificateDer<'static>>> {
    let (name, store) =
        match (properties.get("ssl.truststore.certificates"), read_store(properties, "truststore", false)?) {
            (Some(_), Some(_)) => bail!("set only one of ssl.truststore.certificates and ssl.truststore.location"),
            (Some(pem), None) => {
                ("ssl.truststore.certificates", KeyStore::from_pem(pem, None).context("ssl.truststore.certificates")?)
            }
            (None, Some(store)) => ("ssl.truststore.location", store),
            (None, None) => return Ok(rustls_native_certs::load_native_certs().certs),
        };
    ensure!(!store.certificates.is_empty(), "{name} holds no certificate");
    Ok(store.certificates.into_iter().map(CertificateDer::from).collect())
}

/// Returns the client's certificate and key, if it has one.
fn identity(properties: &Properties, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    let inline = ["ssl.keystore.key", "ssl.keystore.certificate.chain"].map(|name| properties.get(name));
    let (name, store) = match (inline, read_store(properties, "keystore", true)?) {
        ([None, None], None) => return Ok(None),
        ([None, None], Some(store)) => ("ssl.keystore.location", store),
        ([Some(key), Some(chain)], None) => {
            let password = properties.get("ssl.key.password").unwrap_or_default();
            let store = KeyStore::from_pem(&format!("{key}{chain}"), Some(password));
            ("ssl.keystore.key", store.context("ssl.keystore.key and ssl.keystore.certificate.chain")?)
        }
        _ => bail!("set either ssl.keystore.location, or both ssl.keystore.key and ssl.keystore.certificate.chain"),
    };
    let [key] = &store.keys[..] else { bail!("{name} must hold one private key, and holds {}", store.keys.len()) };
    let key =
        PrivateKeyDer::try_from(key.clone()).ok().and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.with_context(|| format!("the key in {name} must be RSA of at least 2048 bits, ECDSA or Ed25519"))?;
    // A store lists certificates in any order, and TLS wants the key's own first. It is found by its public key, since
    // rustls cannot parse the version 1 certificates that `openssl x509 -req` has long made and that brokers accept.
    let public_key = key.public_key().with_context(|| format!("the key in {name} has no public half"))?;
    let mut chain = store.certificates;
    let own = chain.iter().position(|der| der.windows(public_key.len()).any(|bytes| bytes == public_key.as_ref()));
    let own = own.with_context(|| format!("there is no certificate for the key in {name}"))?;
    chain[..=own].rotate_right(1);
    let mut seen = std::collections::BTreeSet::new();
    chain.retain(|der| seen.insert(der.clone()));
    Ok(Some(CertifiedKey::new(chain.into_iter().map(CertificateDer::from).collect(), key)))
}

/// Verifies a broker's certificate as rustls does, with two things that Java allows besides.
#[derive(Debug)]
struct BrokerVerifier {
    standard: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

impl ServerCertVerifier for BrokerVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        // A trust store may hold the broker's own certificate, and not the authority that signed it.
        let outcome = if self.trusted.iter().any(|trusted| trusted == own) {
            rustls::client::verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
        } else {
            self.standard.verify_server_cert(own, intermediates, name, ocsp, now)
        };
        match outcome {
            // The name is checked last, so the chain is known to be good.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
