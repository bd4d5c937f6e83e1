//! What the requests of one connection share.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use kafka_protocol::messages::ApiKey;
use siltlog_manifest::ManifestError;
use siltlog_metadata::access::Principal;
use siltlog_node::{Node, TransactionTracker};
use siltlog_store::Grant;
use tokio_util::sync::CancellationToken;

use super::fetch_history::FetchHistory;
use super::server::KafkaServer;
use super::socket::HangUpDetector;

/// One connection's client: who it is, and what its requests have revealed about it.
pub(super) struct Client {
    pub server: Arc<KafkaServer>,
    /// The address at which the client reached this node.
    pub local: SocketAddr,
    /// The address that the client connects from.
    pub peer: SocketAddr,
    /// This is set when the client has logged in, or from the start if the node has no logins.
    pub principal: OnceLock<Principal>,
    /// This is set if the head could not be read to confirm a denial. The connection is then closed.
    pub authorization_error: OnceLock<ManifestError>,
    /// Once this is cancelled, no more requests are started, and no fetch waits for records.
    pub closing: CancellationToken,
    /// This is set before the first request is read, unless the connection has no socket.
    pub hang_up_detector: OnceLock<HangUpDetector>,
    /// The memory of the newest large request, until that request has been started.
    pub unstarted_frame: parking_lot::Mutex<Weak<Grant>>,
    /// The connection has carried a Produce request that expects a response, so it must not close right after one.
    pub produces_with_acks: AtomicBool,
    /// The connection has carried a Produce request with `acks=0`, so it closes as soon as it starts no more requests.
    pub produces_without_acks: AtomicBool,
    /// The client's ApiVersions request named librdkafka 2.10 or later.
    pub is_recent_librdkafka: AtomicBool,
    /// The client's ApiVersions request named Java's client. Unlike other idempotent producers, that one sends to a
    /// partition's new node while batches are unanswered at the old one. A handover keeps their order only if the old
    /// node answers. The stricter check of sequences that covers a dead node cannot be for every client, because
    /// librdkafka takes its refusal for a fatal error.
    pub is_java: AtomicBool,
    /// The connection has carried a request that librdkafka does not send to its transaction coordinator.
    pub has_other_traffic: AtomicBool,
    pub fetch_history: tokio::sync::Mutex<FetchHistory>,
    pub transactions: TransactionTracker,
}

impl Client {
    pub fn new(server: Arc<KafkaServer>, local: SocketAddr, peer: SocketAddr) -> Self {
        let anonymous = Principal { login: None, address: peer.ip().to_canonical() };
        let needs_login = server.frontend.authenticator.needs_login();
        Self {
            principal: if needs_login { OnceLock::new() } else { anonymous.into() },
            authorization_error: OnceLock::new(),
            closing: server.node().shutdown.token(),
            hang_up_detector: OnceLock::new(),
            server,
            local,
            peer,
            unstarted_frame: Default::default(),
            produces_with_acks: false.into(),
            produces_without_acks: false.into(),
            is_recent_librdkafka: false.into(),
            is_java: false.into(),
            has_other_traffic: false.into(),
            fetch_history: Default::default(),
            transactions: TransactionTracker::default(),
        }
    }

    pub fn node(&self) -> &Node {
        self.server.node()
    }

    /// Whether the connection is still open at both ends. After a pause of this process, the client's end of it may lie
    /// unread just behind the request that is being run, so the socket itself is asked.
    pub fn is_connected(&self) -> bool {
        !self.closing.is_cancelled() && !self.hang_up_detector.get().is_some_and(HangUpDetector::has_hung_up)
    }

    /// The host that the client connects from, as ACLs name it.
    pub fn host(&self) -> IpAddr {
        self.peer.ip().to_canonical()
    }

    pub fn principal(&self) -> &Principal {
        self.principal.get().expect("only ApiVersions is answered before a login")
    }

    /// Records that a request with this key has come, which may set `has_other_traffic`.
    pub fn record_api(&self, key: ApiKey) {
        use ApiKey::*;
        let is_opening = matches!(key, ApiVersions | SaslHandshake | SaslAuthenticate | Metadata);
        if !is_opening && !matches!(key, InitProducerId | AddPartitionsToTxn | AddOffsetsToTxn | EndTxn) {
            self.has_other_traffic.store(true, Relaxed);
        }
    }
}
