//! Requests, from frame to handler to frame.

mod acls;
mod cluster;
mod configs;
mod fetch;
mod groups;
mod login;
mod metadata;
mod offsets;
mod produce;
mod replicas;
mod rights;
mod topics;
mod transactions;
mod users;
mod vacant;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use siltlog_manifest::{Arrival, ManifestError};
use siltlog_metadata::access::Principal;
use siltlog_metadata::{Slot, TopicId, TopicRef};
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub(crate) use self::groups::answer_relayed;
pub(super) use self::login::log_in;
pub(super) use self::produce::Produce;
pub(crate) use self::transactions::submit_relayed;
pub(super) use self::transactions::wake::StuckProducers;
use super::brokers::Brokers;
use super::frame::MIN_FRAME_BYTES;
use super::table::Api;
use super::{Door, guard};
use crate::Node;

/// What a connection's requests share.
pub(super) struct Client {
    pub door: Arc<Door>,
    local: SocketAddr,
    /// Where it connects from.
    pub peer: SocketAddr,
    host: IpAddr,
    /// Set once it is in.
    caller: OnceLock<Principal>,
    /// Set once it has been judged by rights that may be stale.
    doubt: OnceLock<ManifestError>,
    /// Once cancelled, no more requests are started, and none waits for records.
    pub closing: CancellationToken,
    /// The memory of its newest large request, until that has been started.
    pub unstarted_frame: parking_lot::Mutex<Weak<Grant>>,
    pub produces_with_acks: AtomicBool,
    pub produces_without_acks: AtomicBool,
    /// Its ApiVersions request named librdkafka 2.10 or later.
    is_recent_librdkafka: AtomicBool,
    /// Unlike other idempotent producers, Java's sends to a partition's new node while batches are unanswered at the old one.
    /// A handover keeps their order only if the old node answers. The stricter check of sequences that covers a dead node
    /// cannot be for every client, because librdkafka takes its refusal for a fatal error.
    is_roaming: AtomicBool,
    fetching: Mutex<fetch::History>,
    transacting: transactions::Witnessed,
    other_use: transactions::wake::OtherUse,
}

/// A request whose frame is safe to decode.
pub(super) struct Call {
    client: Arc<Client>,
    key: ApiKey,
    version: i16,
    correlation_id: i32,
    client_id: StrBytes,
    read_at: Instant,
    arrival: Arrival,
    /// Every commit before this one was in the chain before the request came.
    seen: Slot,
    /// `None` for an ApiVersions request that is too new to read.
    body: Option<Bytes>,
}

/// When a request may run, relative to the others on its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    AtOnce,
    /// After those before it.
    InOrder,
    /// After those before it, with any of its kind that have queued up behind it. Otherwise a consumer that does not wait
    /// for its offset commits could make only one for each of ours.
    Together,
    /// After those before it, and before the next is started, since it changes what a Produce would find.
    Alone,
}

pub(super) struct Reply {
    pub frame: Rope,
    /// Held until the frame has been sent.
    pub memory: Option<Grant>,
}

impl Client {
    pub fn new(door: Arc<Door>, local: SocketAddr, peer: SocketAddr, closing: CancellationToken) -> Self {
        let host = peer.ip().to_canonical();
        let anyone = (!door.node.authenticator.needs_login()).then_some(Principal { login: None, address: host });
        Self {
            caller: anyone.map(OnceLock::from).unwrap_or_default(),
            doubt: OnceLock::new(),
            door,
            local,
            peer,
            host,
            closing,
            unstarted_frame: Default::default(),
            produces_with_acks: false.into(),
            produces_without_acks: false.into(),
            is_recent_librdkafka: false.into(),
            is_roaming: false.into(),
            fetching: Mutex::default(),
            transacting: Default::default(),
            other_use: Default::default(),
        }
    }

    pub fn node(&self) -> &Node {
        &self.door.node
    }

    fn brokers(&self) -> Brokers {
        // The same for every request: librdkafka drops a broker that any answer lacks, and fails what it has sent there.
        Brokers::new(&self.door, self.local.ip().to_canonical(), self.is_recent_librdkafka.load(Relaxed))
    }

    /// For calls whose turn is [`Turn::Together`].
    pub async fn answer_together(&self, calls: Vec<Call>) -> Result<Reply> {
        groups::run(self, calls).await
    }
}

impl Call {
    pub fn parse(client: Arc<Client>, mut frame: Bytes, seen: Slot) -> Result<Self> {
        ensure!(
            frame.len() >= MIN_FRAME_BYTES,
            "it sent a request of {} bytes, which cannot hold a header",
            frame.len()
        );
        let mut start = &frame[..];
        let (key, version, correlation_id) = (start.get_i16(), start.get_i16(), start.get_i32());
        let Some(api) = Api::with_key(key, client.node().authenticator.needs_login()) else {
            let name = ApiKey::try_from(key).map_or(format!("API key {key}"), |known| format!("{known:?}"));
            let unless = if Api::with_key(key, true).is_some() { " without --auth" } else { "" };
            bail!("it sent {name}, which is not supported{unless}");
        };
        let (key, read_at, arrival) = (api.key, Instant::now(), client.node().manifest.arrival());
        client.other_use.note(key);
        if !api.versions.contains(&version) {
            if key == ApiKey::ApiVersions {
                return Ok(Self {
                    client,
                    key,
                    version: 0,
                    correlation_id,
                    client_id: StrBytes::default(),
                    read_at,
                    arrival,
                    seen,
                    body: None,
                });
            }
            bail!("it sent version {version} of {key:?}; versions {:?} are supported", api.versions);
        }
        let header = guard::check(&frame, api.request, version, api.is_flexible(version))
            .and_then(|()| RequestHeader::decode(&mut frame, key.request_header_version(version)))
            .with_context(|| format!("its {key:?} v{version} request is malformed"))?;
        let client_id = header.client_id.unwrap_or_default();
        Ok(Self { client, key, version, correlation_id, client_id, read_at, arrival, seen, body: Some(frame) })
    }

    pub fn turn(&self) -> Turn {
        use ApiKey::*;
        match self.key {
            ApiKey::Produce => Turn::AtOnce,
            OffsetCommit => Turn::Together,
            CreateTopics
            | DeleteTopics
            | CreatePartitions
            | DeleteRecords
            | AlterConfigs
            | IncrementalAlterConfigs
            | AlterPartitionReassignments
            | CreateAcls
            | DeleteAcls => Turn::Alone,
            _ => Turn::InOrder,
        }
    }

    pub async fn answer(mut self) -> Result<Reply> {
        let (client, version) = (&*self.client.clone(), self.version);
        if self.body.is_none() {
            return self.reply(cluster::unsupported_api_versions());
        }
        macro_rules! handle {
            ($handler:path $(, $more:expr)?) => {{
                let response = $handler(client, self.request()?, version $(, $more)?).await?;
                client.check_sure()?;
                self.reply(response)
            }};
        }
        match self.key {
            ApiKey::Fetch => {
                let (body, memory) = fetch::fetch(client, self.request()?, version).await;
                client.check_sure()?;
                Ok(Reply { memory, ..self.frame(body) })
            }
            ApiKey::ApiVersions => handle!(cluster::api_versions, &self),
            ApiKey::DescribeCluster => handle!(cluster::describe_cluster),
            ApiKey::DescribeLogDirs => handle!(cluster::describe_log_dirs),
            ApiKey::FindCoordinator => handle!(groups::find_coordinator, &self),
            ApiKey::OffsetFetch => handle!(groups::positions::offset_fetch),
            ApiKey::ListGroups => handle!(groups::describe::list_groups, self.arrival),
            ApiKey::DescribeGroups => handle!(groups::describe::describe_groups, self.arrival),
            ApiKey::ConsumerGroupDescribe => handle!(groups::describe::consumer_group_describe, self.arrival),
            key if groups::is_errand(key) => groups::run(client, vec![self]).await,
            ApiKey::Metadata => handle!(metadata::metadata, self.read_at),
            ApiKey::DescribeTopicPartitions => handle!(metadata::describe_topic_partitions),
            ApiKey::InitProducerId => handle!(transactions::steps::init_producer_id),
            ApiKey::AddPartitionsToTxn => handle!(transactions::steps::add_partitions),
            ApiKey::AddOffsetsToTxn => handle!(transactions::steps::add_offsets, &self),
            ApiKey::TxnOffsetCommit => handle!(transactions::steps::txn_offset_commit),
            ApiKey::EndTxn => handle!(transactions::steps::end_txn),
            ApiKey::WriteTxnMarkers => handle!(transactions::operate::write_txn_markers),
            ApiKey::DescribeProducers => handle!(transactions::operate::describe_producers, self.arrival),
            ApiKey::DescribeTransactions => handle!(transactions::operate::describe_transactions, self.arrival),
            ApiKey::ListTransactions => handle!(transactions::operate::list_transactions, self.arrival),
            ApiKey::ListOffsets => handle!(offsets::list_offsets, self.arrival),
            ApiKey::OffsetForLeaderEpoch => handle!(offsets::offset_for_leader_epoch, self.arrival),
            ApiKey::CreateTopics => handle!(topics::create_topics),
            ApiKey::DeleteTopics => handle!(topics::delete_topics),
            ApiKey::CreatePartitions => handle!(topics::create_partitions),
            ApiKey::DeleteRecords => handle!(topics::delete_records),
            ApiKey::AlterPartitionReassignments => handle!(replicas::alter_reassignments),
            ApiKey::ListPartitionReassignments => handle!(replicas::list_reassignments),
            ApiKey::DescribeConfigs => handle!(configs::describe_configs),
            ApiKey::AlterConfigs => handle!(configs::alter_configs),
            ApiKey::IncrementalAlterConfigs => handle!(configs::incremental_alter_configs),
            ApiKey::ListConfigResources => handle!(configs::list_config_resources),
            ApiKey::SaslHandshake => handle!(login::sasl_handshake),
            ApiKey::SaslAuthenticate => handle!(login::sasl_authenticate),
            ApiKey::DescribeAcls => handle!(acls::describe_acls),
            ApiKey::CreateAcls => handle!(acls::create_acls),
            ApiKey::DeleteAcls => handle!(acls::delete_acls),
            ApiKey::DescribeUserScramCredentials => handle!(users::describe_credentials),
            ApiKey::AlterUserScramCredentials => handle!(users::alter_credentials),
            ApiKey::DescribeClientQuotas => handle!(users::describe_client_quotas),
            key => bail!("{key:?} has no handler"),
        }
    }

    /// Takes the body, so that an answer in waiting does not keep the frame alive.
    fn request<R: Decodable>(&mut self) -> Result<R> {
        let decoded = R::decode(&mut self.body.take().unwrap_or_default(), self.version);
        decoded.with_context(|| format!("its {:?} v{} request is malformed", self.key, self.version))
    }

    fn reply(&self, response: impl Encodable) -> Result<Reply> {
        let mut bytes = Vec::new();
        response
            .encode(&mut bytes, self.version)
            .with_context(|| format!("cannot encode {:?} v{}", self.key, self.version))?;
        let mut body = Rope::default();
        body.push(bytes.into());
        Ok(self.frame(body))
    }

    fn frame(&self, body: Rope) -> Reply {
        let tagged_fields: &[u8] = if self.key.response_header_version(self.version) >= 1 { &[0] } else { &[] };
        let mut header = Vec::with_capacity(9);
        header.put_u32((4 + tagged_fields.len() + body.len()) as u32);
        header.put_i32(self.correlation_id);
        header.put_slice(tagged_fields);
        let mut frame = Rope::default();
        frame.push_slice(&header);
        frame.append(body);
        Reply { frame, memory: None }
    }
}

fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

fn by_name(name: &str) -> TopicRef {
    TopicRef::Name(name.into())
}

fn by_id(id: Uuid) -> TopicRef {
    TopicRef::Id(id.as_u128().into())
}

fn uuid(id: TopicId) -> Uuid {
    Uuid::from_u128(id.into())
}

/// A negative partition becomes one that no topic has.
fn partition_index(index: i32) -> u32 {
    index as u32
}

/// The items that occur more than once.
fn repeated<T: Ord + Clone>(items: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    items.into_iter().filter(|item| !seen.insert(item.clone())).collect()
}
