//! TLS between nodes. A node trusts another because it has the shared secret, and not because of its certificate.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, TlsStream};
use tokio_util::either::Either;

use crate::auth::{PROVIDER, Socket};

/// Accepts every certificate. The peer handshake is bound to the TLS session, and proves more than a certificate would.
#[derive(Debug)]
struct AnyCertificate;

/// Starts TLS on a connection to another node. Nothing on it can be trusted before the peer handshake has succeeded.
pub(super) async fn connect(socket: TcpStream) -> std::io::Result<Socket> {
    static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
        let config =
            ClientConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&[&rustls::version::TLS13]);
        let config = config.expect("the provider has TLS 1.3").dangerous();
        Arc::new(config.with_custom_certificate_verifier(Arc::new(AnyCertificate)).with_no_client_auth()).into()
    });
    let name = ServerName::from(socket.peer_addr()?.ip());
    Ok(Either::Right(Box::new(Box::pin(CONNECTOR.connect(name, socket)).await?.into())))
}

/// Returns a value that only the two ends of one TLS session know (RFC 9266). It is empty without TLS.
pub(super) fn channel_binding(socket: &Socket) -> std::io::Result<Vec<u8>> {
    const LABEL: &[u8] = b"EXPORTER-Channel-Binding";
    let Either::Right(stream) = socket else { return Ok(Vec::new()) };
    let exported = match &**stream {
        TlsStream::Client(stream) => stream.get_ref().1.export_keying_material(vec![0; 32], LABEL, None),
        TlsStream::Server(stream) => stream.get_ref().1.export_keying_material(vec![0; 32], LABEL, None),
    };
    exported.map_err(std::io::Error::other)
}

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
