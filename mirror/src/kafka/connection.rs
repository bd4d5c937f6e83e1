//! One connection to one broker: TLS, the choice of versions, the login, and one request at a time.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use siltlog_store::Host;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::sasl::Credentials;
use super::{ClientConfig, codes, tls};
use crate::SourceError::{self, Refused, Unavailable};

/// A connection that is ready for requests. After a failed or cancelled request it must be dropped, since the rest of
/// that response may still arrive.
pub(super) struct Connection {
    socket: Box<dyn Socket>,
    address: String,
    client_id: StrBytes,
    /// The longest that the broker may stay silent. A large response on a slow link may take longer as a whole.
    timeout: Duration,
    /// The versions that the broker has of each API.
    versions: BTreeMap<i16, RangeInclusive<i16>>,
    correlation_id: i32,
    /// When the broker may begin to refuse this login.
    expires_at: Option<Instant>,
    /// What to suspect if the broker hangs up. It says nothing when it dislikes a client's security settings.
    hang_up_help: &'static str,
}

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// The most that a fetch asks of one broker.
pub(super) const MAX_FETCH_BYTES: usize = 64 << 20;
/// It leaves room for a batch of the largest size that a broker takes by default, which a fetch gets whole.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAY_NEED_TLS: &str = "; if it needs TLS, set security.protocol in --client-config";
const MAY_NEED_LOGIN: &str =
    "; if it needs a login, set security.protocol to SASL_SSL or SASL_PLAINTEXT in --client-config";
const MAY_NEED_CERTIFICATE: &str = "; if it needs a client's certificate, check ssl.keystore.location";

impl Connection {
    /// `address` is `HOST:PORT`, with an IPv6 address in brackets.
    pub async fn open(address: &str, config: &ClientConfig, host: &Host) -> Result<Self, SourceError> {
        let connect_timeout = CONNECT_TIMEOUT.min(config.request_timeout);
        let socket = within(connect_timeout, TcpStream::connect(address)).await;
        let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
        let socket = socket.map_err(|error| Unavailable(format!("cannot connect to {address}: {error}")))?;
        let socket: Box<dyn Socket> = match &config.tls {
            None => Box::new(socket),
            Some(tls) => {
                let name = address.rsplit_once(':').map_or(address, |(name, _)| name).trim_matches(['[', ']']);
                let help = " during the TLS handshake; if it does not speak TLS, correct security.protocol";
                let socket = within(connect_timeout, tls.connect(name, socket)).await;
                Box::new(socket.map_err(|error| io_failure(address, &error, help))?)
            }
        };
        let mut connection = Self {
            socket,
            address: address.into(),
            client_id: StrBytes::from_string(config.client_id.clone()),
            timeout: config.request_timeout,
            versions: BTreeMap::new(),
            correlation_id: 0,
            expires_at: None,
            hang_up_help: if config.tls.is_some() { MAY_NEED_CERTIFICATE } else { MAY_NEED_TLS },
        };
        // Every broker has version 0, and the later ones add nothing that is needed here.
        let response = connection.exchange(&ApiVersionsRequest::default(), 0).await?;
        codes::check(response.error_code, address, "list the versions of its APIs")?;
        connection.versions =
            response.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        connection.hang_up_help = if config.credentials.is_some() { "" } else { MAY_NEED_LOGIN };
        if let Some(credentials) = &config.credentials {
            connection.log_in(credentials, host).await?;
        }
        Ok(connection)
    }

    /// A connection whose login is about to expire is replaced, which spares it a second login.
    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| Instant::now() >= time)
    }

    /// The newest of `ours` that the broker has too.
    pub fn version<R: Request>(&self, ours: &RangeInclusive<i16>) -> Result<i16, SourceError> {
        let common = |theirs: &RangeInclusive<i16>| ours.clone().rev().find(|version| theirs.contains(version));
        self.versions.get(&R::KEY).and_then(common).ok_or_else(|| {
            let (address, api, first, last) = (&self.address, api_name::<R>(), ours.start(), ours.end());
            Refused(format!(
                "{address} has none of versions {first} to {last} of {api}; it must be a broker of Kafka 2.1 or later"
            ))
        })
    }

    /// The response's bytes and strings share the one buffer that was read from the socket.
    pub async fn exchange<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response, SourceError> {
        self.correlation_id = self.correlation_id.wrapping_add(1) & i32::MAX;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = BytesMut::zeroed(4);
        let encoded = header.encode(&mut frame, R::header_version(version));
        let encoded = encoded.and_then(|()| request.encode(&mut frame, version));
        encoded.map_err(|error| Refused(format!("cannot encode a request for {}: {error}", api_name::<R>())))?;
        let size = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&size.to_be_bytes());

        let size = self.send(&frame).await.map_err(|error| io_failure(&self.address, &error, self.hang_up_help))?;
        self.check_size(size)?;
        let mut body = self.receive(size as usize).await.map_err(|error| io_failure(&self.address, &error, ""))?;
        if !self.versions.is_empty() {
            self.hang_up_help = "";
        }
        let header = ResponseHeader::decode(&mut body, R::Response::header_version(version)).ok();
        let response = header.filter(|header| header.correlation_id == self.correlation_id);
        response.and_then(|_| R::Response::decode(&mut body, version).ok()).ok_or_else(|| {
            Unavailable(format!(
                "{} sent a malformed response to version {version} of {}",
                self.address,
                api_name::<R>()
            ))
        })
    }

    /// Sends a request, and returns the size of its response.
    async fn send(&mut self, frame: &[u8]) -> std::io::Result<u32> {
        within(self.timeout, async {
            self.socket.write_all(frame).await?;
            self.socket.flush().await?;
            self.socket.read_u32().await
        })
        .await
    }

    fn check_size(&self, size: u32) -> Result<(), SourceError> {
        let problem = match size.to_be_bytes() {
            _ if size as usize <= MAX_RESPONSE_BYTES => return Ok(()),
            // This is how a TLS alert begins.
            [0x15, 0x03, ..] => "speaks TLS; set security.protocol to SSL or SASL_SSL in --client-config".into(),
            _ if self.versions.is_empty() => "does not speak Kafka's protocol".into(),
            _ => format!("sent a response of {size} bytes, and the limit is {} MiB", MAX_RESPONSE_BYTES >> 20),
        };
        Err(Refused(format!("{} {problem}", self.address)))
    }

    async fn receive(&mut self, size: usize) -> std::io::Result<Bytes> {
        let mut body = BytesMut::with_capacity(size).limit(size);
        while body.has_remaining_mut() {
            if within(self.timeout, self.socket.read_buf(&mut body)).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(body.into_inner().freeze())
    }

    async fn log_in(&mut self, credentials: &Credentials, host: &Host) -> Result<(), SourceError> {
        let (address, name) = (self.address.clone(), credentials.mechanism_name());
        let without_sasl = || Refused(format!("{address} takes no logins; set security.protocol to SSL or PLAINTEXT"));
        let version = self.version::<SaslHandshakeRequest>(&(1..=1)).map_err(|_| without_sasl())?;
        let response = self.exchange(&SaslHandshakeRequest::default().with_mechanism(name.into()), version).await?;
        if response.error_code != 0 {
            let offered = Vec::from_iter(response.mechanisms.iter().map(StrBytes::as_str)).join(", ");
            let wrong_mechanism = Refused(format!("{address} does not take sasl.mechanism={name}, only {offered}"));
            return Err(if offered.is_empty() { without_sasl() } else { wrong_mechanism });
        }

        let nonce = format!("{:032x}", host.random());
        let challenge = self.authenticate(credentials.first_message(&nonce)).await?;
        let Some(mechanism) = credentials.scram else { return Ok(()) };
        let credentials = credentials.clone();
        let proof = host.offload(move || credentials.prove(mechanism, &nonce, &challenge)).await;
        let proof = proof.map_err(|error| Refused(format!("cannot log in at {address}: {error}")))?;
        let answer = self.authenticate(proof.message).await?;
        if answer.split(|byte| *byte == b',').next() != Some(proof.expected_answer.as_bytes()) {
            return Err(Refused(format!("{address} took the login, but could not prove that it knows the password")));
        }
        Ok(())
    }

    async fn authenticate(&mut self, message: String) -> Result<Bytes, SourceError> {
        let (version, sent_at) = (self.version::<SaslAuthenticateRequest>(&(0..=2))?, Instant::now());
        let response =
            self.exchange(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), version).await?;
        // The broker's own message is left out, since some brokers quote what they were sent.
        codes::check(response.error_code, &self.address, "log in").map_err(|error| match error {
            Refused(message) => Refused(format!("{message}; check the username and password in sasl.jaas.config")),
            unavailable => unavailable,
        })?;
        let lifetime = Duration::from_millis(response.session_lifetime_ms.max(0) as u64);
        self.expires_at = sent_at.checked_add(lifetime / 5 * 4).filter(|_| !lifetime.is_zero());
        Ok(response.auth_bytes)
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
    timeout(limit, work)
        .await
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, format!("no answer in {limit:?}"))))
}

fn io_failure(address: &str, error: &Error, hang_up_help: &str) -> SourceError {
    match (tls::explain_refusal(error), error.kind()) {
        (Some(why), _) => Refused(format!("cannot connect to {address}: {why}")),
        (None, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
            Unavailable(format!("{address} closed the connection{hang_up_help}"))
        }
        (None, _) => Unavailable(format!("a request to {address} failed: {error}")),
    }
}

fn api_name<R: Request>() -> String {
    ApiKey::try_from(R::KEY).map_or_else(|()| R::KEY.to_string(), |key| format!("{key:?}"))
}
