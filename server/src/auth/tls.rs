//! The server's side of TLS, with a certificate that is reloaded when its files change.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::RwLock;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, RootCertStore, ServerConfig};
use siltlog_store::Host;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsStream};
use tokio_util::either::Either;

/// A connection that is either plain TCP or TLS.
pub(crate) type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Accepts TLS connections for all of a node's listeners. Clones share the current certificate.
#[derive(Clone)]
pub struct Tls {
    acceptor: TlsAcceptor,
    current: Arc<CurrentCertificate>,
    files: PemFiles,
    /// The contents of the two files when the node started.
    loaded: Arc<[Vec<u8>; 2]>,
}

/// The certificate and key that new connections get.
#[derive(Debug)]
struct CurrentCertificate(RwLock<Arc<CertifiedKey>>);

#[derive(Clone)]
struct PemFiles {
    certificate: PathBuf,
    key: PathBuf,
}

pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().into());
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The first byte of every TLS handshake.
const HANDSHAKE_RECORD: u8 = 0x16;

impl Tls {
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let files = PemFiles { certificate: certificate.into(), key: key.into() };
        let loaded = files.read()?;
        let certified = files.parse(&loaded)?;
        // An expired certificate is served anyway: this machine's clock may be wrong, and there is no other to serve.
        files.check_expiry(&certified).unwrap_or_else(|error| tracing::warn!("{error}"));
        let current = Arc::new(CurrentCertificate(RwLock::new(certified)));
        let config = ServerConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
        let acceptor = Arc::new(config.with_no_client_auth().with_cert_resolver(current.clone())).into();
        Ok(Self { acceptor, current, files, loaded: loaded.into() })
    }

    /// Runs forever, and gives new connections whatever the files hold. If that cannot be used, the last good
    /// certificate stays in use.
    pub async fn follow_files(self, host: Host) {
        let (mut loaded, mut recent_errors) = (self.loaded, Vec::new());
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let (files, old) = (self.files.clone(), loaded.clone());
            let reload = move || {
                let Some(new) = Some(files.read()?).filter(|new| *new != *old) else { return Ok(None) };
                let certified = files.parse(&new)?;
                files.check_expiry(&certified).map(|()| Some((certified, new)))
            };
            match host.offload(reload).await {
                Ok(None) => recent_errors.clear(),
                Ok(Some((key, new))) => {
                    (*self.current.0.write(), loaded, recent_errors) = (key, new.into(), Vec::new());
                    tracing::info!("serving the new certificate in {}", self.files.certificate.display());
                }
                Err(error) => {
                    // An error is logged only the second time that it is seen in a row. The first time, one file may
                    // have been replaced and the other not yet.
                    let message = format!("{error:#}");
                    recent_errors.retain(|earlier| *earlier == message);
                    if recent_errors.len() == 1 {
                        tracing::warn!("the present certificate stays in use: {message}");
                    }
                    recent_errors.extend((recent_errors.len() < 2).then_some(message));
                }
            }
        }
    }

    /// When the current certificate expires, in seconds since 1970.
    pub(crate) fn expires_at(&self) -> Option<u64> {
        expiry(&self.current.0.read()).map(|time| time.as_secs())
    }

    /// Waits for the client's first byte, and returns whether it begins a TLS handshake.
    pub(crate) async fn begins_handshake(socket: &TcpStream) -> std::io::Result<bool> {
        let mut first = [HANDSHAKE_RECORD];
        socket.peek(&mut first).await.map(|_| first == [HANDSHAKE_RECORD])
    }

    /// Runs the handshake. It fails with an I/O error only if the client merely went away, which is not worth a
    /// warning.
    pub(crate) async fn accept(&self, socket: TcpStream) -> Result<Box<TlsStream<TcpStream>>> {
        ensure!(Self::begins_handshake(&socket).await?, "it spoke plain text, and this port speaks TLS");
        match Box::pin(self.acceptor.accept(socket)).await {
            Ok(stream) => Ok(Box::new(stream.into())),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => bail!("its TLS handshake failed: {error}"),
            Err(error) => Err(error.into()),
        }
    }
}

impl PemFiles {
    fn read(&self) -> Result<[Vec<u8>; 2]> {
        let read = |path: &Path, flag: &str| {
            let mut bytes = Vec::new();
            let file = std::fs::File::open(path).map(|file| std::io::Read::take(file, MAX_FILE_BYTES));
            let read = file.and_then(|mut file| std::io::Read::read_to_end(&mut file, &mut bytes));
            // The error leaves out the flag's value, in case the key itself was given instead of a path.
            read.map(|_| bytes).with_context(|| format!("cannot read the {flag}, which must be a file's path"))
        };
        Ok([read(&self.certificate, "--tls-cert")?, read(&self.key, "--tls-key")?])
    }

    fn check_expiry(&self, certified: &CertifiedKey) -> Result<()> {
        let has_expired = expiry(certified).is_some_and(|time| time < UnixTime::now());
        ensure!(!has_expired, "the certificate in {} has expired", self.certificate.display());
        Ok(())
    }

    /// The parser's own errors can quote a line of the file, so they are not passed on.
    fn parse(&self, [chain, key]: &[Vec<u8>; 2]) -> Result<Arc<CertifiedKey>> {
        let (chain_path, key_path) = (self.certificate.display(), self.key.display());
        let hint = if PrivateKeyDer::from_pem_slice(chain).is_ok() { ", but a key" } else { "" };
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        ensure!(!chain.is_empty(), "the --tls-cert {chain_path} does not hold certificates in PEM{hint}");
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| anyhow!("the --tls-key {key_path} does not hold a private key in PEM, with no passphrase"))?;
        match CertifiedKey::from_der(chain, key, &PROVIDER) {
            Ok(certified) => Ok(certified.into()),
            Err(rustls::Error::InconsistentKeys(_)) => {
                bail!("the --tls-key {key_path} is not the key of the first certificate in {chain_path}")
            }
            Err(error) => bail!("cannot use {chain_path} with {key_path}: {error}"),
        }
    }
}

/// Returns when the certificate expires. rustls gives the dates only in its reason for refusing a certificate, so it is
/// asked to verify this one at the end of time.
fn expiry(certified: &CertifiedKey) -> Option<UnixTime> {
    let parsed = ParsedCertificate::try_from(certified.end_entity_cert().ok()?).ok()?;
    let end_of_time = UnixTime::since_unix_epoch(Duration::MAX);
    match verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], end_of_time, &[]) {
        Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => Some(not_after),
        // The certificate's validity ends before it begins.
        Err(rustls::Error::InvalidCertificate(CertificateError::Expired)) => {
            Some(UnixTime::since_unix_epoch(Duration::ZERO))
        }
        _ => None,
    }
}

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}
