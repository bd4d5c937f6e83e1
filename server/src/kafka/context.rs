//! One request's header and connection, as its handler sees them, and the framing of its response.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use siltlog_manifest::PollMark;
use siltlog_metadata::Slot;
use siltlog_node::Node;
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::time::Instant;

use super::brokers::Brokers;
use super::client::Client;
use super::server::KafkaServer;
use crate::frontend::Frontend;

/// Everything about a request but its decoded body.
pub(super) struct RequestContext {
    pub client: Arc<Client>,
    pub key: ApiKey,
    pub version: i16,
    correlation_id: i32,
    pub client_id: StrBytes,
    pub read_at: Instant,
    /// Any read of the head that begins after this is fresh enough for the request.
    pub poll_mark: PollMark,
    /// Every commit before this slot was in the chain before the request arrived.
    pub next_slot_before_arrival: Slot,
    /// This is `None` once the body has been decoded, and for an ApiVersions request that is too new to read.
    pub body: Option<Bytes>,
}

/// An encoded response, without its header.
pub(super) struct ResponseBody {
    pub bytes: Rope,
    /// The memory that its records hold, which is kept until they have been sent.
    pub memory: Option<Grant>,
}

/// One or more framed responses, ready for the socket.
pub(super) struct Reply {
    pub frame: Rope,
    pub memory: Option<Grant>,
}

/// What a handler may return: one of kafka-protocol's responses, or a body that it has encoded itself.
pub(super) trait Response {
    fn into_body(self, version: i16) -> Result<ResponseBody>;
}

impl<T: Encodable> Response for T {
    fn into_body(self, version: i16) -> Result<ResponseBody> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes, version)?;
        Ok(Bytes::from(bytes).into())
    }
}

impl Response for ResponseBody {
    fn into_body(self, _: i16) -> Result<ResponseBody> {
        Ok(self)
    }
}

impl From<Bytes> for ResponseBody {
    fn from(encoded: Bytes) -> Self {
        let mut bytes = Rope::default();
        bytes.push(encoded);
        Self { bytes, memory: None }
    }
}

impl RequestContext {
    /// The context of a request that is being read now. It has version 0 and no body until its header has been read.
    pub fn new(client: Arc<Client>, key: ApiKey, correlation_id: i32, next_slot_before_arrival: Slot) -> Self {
        let (read_at, arrival) = (Instant::now(), client.node().manifest.poll_mark());
        Self {
            client,
            key,
            version: 0,
            correlation_id,
            client_id: StrBytes::default(),
            read_at,
            poll_mark: arrival,
            next_slot_before_arrival,
            body: None,
        }
    }

    pub fn server(&self) -> &KafkaServer {
        &self.client.server
    }

    pub fn frontend(&self) -> &Frontend {
        &self.client.server.frontend
    }

    pub fn node(&self) -> &Node {
        self.client.node()
    }

    /// The brokers that this client is shown. They do not depend on the request, because librdkafka drops a broker that
    /// any response lacks, and fails what it has sent there.
    pub fn brokers(&self) -> Brokers {
        let client = &self.client;
        Brokers::new(&client.server, client.local.ip().to_canonical(), client.is_recent_librdkafka.load(Relaxed))
    }

    /// Takes the body, so that a response which is waiting does not keep the request's frame in memory.
    pub fn decode<R: Decodable>(&mut self) -> Result<R> {
        let decoded = R::decode(&mut self.body.take().unwrap_or_default(), self.version);
        decoded.with_context(|| format!("its {:?} v{} request is malformed", self.key, self.version))
    }

    /// Fails if the client has been denied something by rights that may be stale. No error code makes every client send
    /// every request again, in order, but a closed connection does.
    pub fn check_rights_confirmed(&self) -> Result<()> {
        self.client.authorization_error.get().map_or(Ok(()), |error| bail!("its rights cannot be confirmed: {error}"))
    }

    /// Frames a local handler's response, unless that may hold a denial which could not be confirmed.
    pub fn finish(&self, response: impl Response) -> Result<Reply> {
        self.check_rights_confirmed()?;
        self.reply(response)
    }

    /// Encodes a response, and puts its length and header before it.
    pub fn reply(&self, response: impl Response) -> Result<Reply> {
        let ResponseBody { bytes, memory } = response
            .into_body(self.version)
            .with_context(|| format!("cannot encode {:?} v{}", self.key, self.version))?;
        let tagged_fields: &[u8] = if self.key.response_header_version(self.version) >= 1 { &[0] } else { &[] };
        let mut header = Vec::with_capacity(9);
        header.put_u32((4 + tagged_fields.len() + bytes.len()) as u32);
        header.put_i32(self.correlation_id);
        header.put_slice(tagged_fields);
        let mut frame = Rope::default();
        frame.push_slice(&header);
        frame.append(bytes);
        Ok(Reply { frame, memory })
    }
}
