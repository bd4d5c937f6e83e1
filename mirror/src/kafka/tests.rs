//! Stories that one real broker cannot tell: old versions, several brokers, moving leaders and broken responses.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{OffsetFetchResponsePartition, OffsetFetchResponseTopic};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes, decode_request_header_from_buffer};
use parking_lot::Mutex;
use siltlog_metadata::Offset;
use siltlog_store::Host;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::topology::topic_name;
use super::{ClientConfig, KafkaSource};
use crate::source::{Fetched, SourceFetch, SourcePartition};
use crate::{Source, SourceError};

/// Two brokers with the versions of Kafka 2.1, and the one topic `t`.
struct OldCluster {
    id: &'static str,
    ports: Vec<u16>,
    /// The leader of each partition. All are in the epoch `epoch`.
    leaders: Vec<i32>,
    epoch: i32,
    /// The newest earlier epoch that the leaders know, and where it ends.
    last_epoch: (i32, i64),
    /// If it is set, every fetch gets the start of a batch with this base offset and leader epoch.
    batch: Option<(i64, i32)>,
}

const VERSIONS: [(ApiKey, i16); 5] = [
    (ApiKey::Fetch, 10),
    (ApiKey::Metadata, 7),
    (ApiKey::OffsetFetch, 5),
    (ApiKey::ListGroups, 2),
    (ApiKey::OffsetForLeaderEpoch, 2),
];

impl OldCluster {
    async fn start() -> (Arc<Mutex<Self>>, KafkaSource) {
        let cluster =
            Self { id: "old", ports: Vec::new(), leaders: vec![1, 0, 1], epoch: 4, last_epoch: (3, 50), batch: None };
        let cluster = Arc::new(Mutex::new(cluster));
        for broker in 0..2 {
            let (listener, cluster) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), cluster.clone());
            cluster.lock().ports.push(listener.local_addr().unwrap().port());
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(Self::serve(cluster.clone(), broker, socket));
                }
            });
        }
        let address = format!("127.0.0.1:{}", cluster.lock().ports[0]);
        (cluster, KafkaSource::new(&address, ClientConfig::default(), Host::system()))
    }

    /// It hangs up after its second answer, so the client finds each of its idle connections closed.
    async fn serve(cluster: Arc<Mutex<Self>>, broker: i32, mut socket: TcpStream) -> std::io::Result<()> {
        for _ in 0..2 {
            let mut request = vec![0; socket.read_u32().await? as usize];
            socket.read_exact(&mut request).await?;
            let response = cluster.lock().answer(broker, request.into());
            socket.write_all(&[&(response.len() as u32).to_be_bytes(), &response[..]].concat()).await?;
        }
        Ok(())
    }

    fn answer(&self, broker: i32, mut request: Bytes) -> BytesMut {
        let header = decode_request_header_from_buffer(&mut request).unwrap();
        let (version, mut out) = (header.request_api_version, BytesMut::from(&header.correlation_id.to_be_bytes()[..]));
        let encoded = match ApiKey::try_from(header.request_api_key).unwrap() {
            ApiKey::ApiVersions => {
                let apis =
                    VERSIONS.map(|(key, max)| ApiVersion::default().with_api_key(key as i16).with_max_version(max));
                ApiVersionsResponse::default().with_api_keys(apis.into()).encode(&mut out, version)
            }
            ApiKey::Metadata => self.metadata().encode(&mut out, version),
            ApiKey::Fetch => {
                self.fetch(broker, FetchRequest::decode(&mut request, version).unwrap()).encode(&mut out, version)
            }
            ApiKey::OffsetForLeaderEpoch => {
                let asked =
                    &OffsetForLeaderEpochRequest::decode(&mut request, version).unwrap().topics[0].partitions[0];
                let (epoch, end) = if asked.leader_epoch < self.epoch { self.last_epoch } else { (-1, -1) };
                let answer = EpochEndOffset::default().with_partition(asked.partition);
                let answer = answer.with_leader_epoch(epoch).with_end_offset(end);
                let topic =
                    OffsetForLeaderTopicResult::default().with_topic(topic_name("t")).with_partitions(vec![answer]);
                OffsetForLeaderEpochResponse::default().with_topics(vec![topic]).encode(&mut out, version)
            }
            ApiKey::ListGroups => {
                let names = ["a", "b"].map(|name| StrBytes::from_string(format!("{name}{broker}")));
                let groups = names.map(|name| ListedGroup::default().with_group_id(name.into()));
                ListGroupsResponse::default().with_groups(groups.into()).encode(&mut out, version)
            }
            _ => {
                let group = OffsetFetchRequest::decode(&mut request, version).unwrap().group_id;
                let offset = i64::from(group.as_bytes()[0] - b'a') + 10 * i64::from(broker);
                let partitions = vec![OffsetFetchResponsePartition::default().with_committed_offset(offset)];
                let topic = OffsetFetchResponseTopic::default().with_partitions(partitions);
                let topics = ["t", "other"].map(|name| topic.clone().with_name(topic_name(name)));
                OffsetFetchResponse::default().with_topics(topics.into()).encode(&mut out, version)
            }
        };
        encoded.map(|()| out).unwrap()
    }

    fn metadata(&self) -> MetadataResponse {
        let brokers = (0..).zip(&self.ports).map(|(id, port)| {
            let broker = MetadataResponseBroker::default().with_node_id(BrokerId(id));
            broker.with_host("127.0.0.1".into()).with_port(i32::from(*port))
        });
        let partitions = (0..).zip(&self.leaders).map(|(index, leader)| {
            let partition = MetadataResponsePartition::default().with_partition_index(index);
            partition.with_leader_id(BrokerId(*leader)).with_leader_epoch(self.epoch)
        });
        let topic =
            MetadataResponseTopic::default().with_name(Some(topic_name("t"))).with_partitions(partitions.collect());
        let response = MetadataResponse::default().with_cluster_id(Some(self.id.into()));
        response.with_brokers(brokers.collect()).with_topics(vec![topic])
    }

    /// A partition's records say which partition they are, and which broker sent them.
    fn fetch(&self, broker: i32, request: FetchRequest) -> FetchResponse {
        let partitions = request.topics[0].partitions.iter().rev().map(|asked| {
            let is_current =
                self.leaders[asked.partition as usize] == broker && asked.current_leader_epoch == self.epoch;
            PartitionData::default()
                .with_partition_index(asked.partition)
                .with_error_code(if is_current { 0 } else { Code::FencedLeaderEpoch.code() })
                .with_records(Some(match self.batch {
                    Some((offset, epoch)) => [&offset.to_be_bytes()[..], &[0; 4], &epoch.to_be_bytes()].concat().into(),
                    None => format!("{} from {broker}", asked.partition).into(),
                }))
        });
        let topic = FetchableTopicResponse::default().with_topic(topic_name("t")).with_partitions(partitions.collect());
        FetchResponse::default().with_responses(vec![topic])
    }
}

fn fetch_of(index: u32, offset: i64, last_epoch: Option<i32>) -> SourceFetch {
    let partition = SourcePartition { topic: "t".into(), topic_id: None, index };
    SourceFetch { partition, offset: Offset(offset), last_epoch, max_bytes: 100 }
}

async fn fetch_all(source: &KafkaSource) -> Vec<String> {
    let results = source.fetch(&[0, 1, 2].map(|index| fetch_of(index, 0, None)), 1000).await;
    let describe = |result| match result {
        Ok(Fetched::Records(records)) => String::from_utf8(records.batches.into()).unwrap(),
        Err(SourceError::Unavailable(_)) => "unavailable".into(),
        other => format!("{other:?}"),
    };
    results.into_iter().map(describe).collect()
}

#[tokio::test]
async fn fetches_follow_leaders_but_never_into_another_cluster() {
    let (cluster, source) = OldCluster::start().await;
    assert_eq!(fetch_all(&source).await, ["0 from 1", "1 from 0", "2 from 1"]);
    cluster.lock().leaders = vec![0, 0, -1];
    assert_eq!(fetch_all(&source).await, ["unavailable", "1 from 0", "unavailable"]);
    assert_eq!(fetch_all(&source).await, ["0 from 0", "1 from 0", "unavailable"]);
    cluster.lock().id = "new";
    assert_eq!(fetch_all(&source).await, ["unavailable"; 3]);
    assert_eq!(source.cluster().await.unwrap().id, "new");
}

#[tokio::test]
async fn a_log_that_was_truncated_and_has_grown_again_has_diverged() {
    let (cluster, source) = OldCluster::start().await;
    let fetch = async |offset, epoch| source.fetch(&[fetch_of(0, offset, Some(epoch))], 1000).await.remove(0);
    assert!(matches!(fetch(50, 3).await, Ok(Fetched::Records(_))));
    assert!(matches!(fetch(70, 4).await, Ok(Fetched::Records(_))));
    assert_eq!(fetch(70, 9).await, Ok(Fetched::Diverged { end_offset: None }));
    // The same broker leads again, having lost the end of its log.
    cluster.lock().epoch = 5;
    assert!(matches!(fetch(70, 4).await, Err(SourceError::Unavailable(_))));
    assert_eq!(fetch(70, 4).await, Ok(Fetched::Diverged { end_offset: Some(Offset(50)) }));
    // The leader has never heard of epoch 4. That is harmless only if compaction has removed all its batches.
    cluster.lock().last_epoch = (3, 90);
    for (batch, is_whole) in [((60, 3), false), ((75, 3), false), ((90, 5), true)] {
        cluster.lock().batch = Some(batch);
        assert_eq!(matches!(fetch(70, 4).await.unwrap(), Fetched::Records(_)), is_whole, "{batch:?}");
    }
}

#[tokio::test]
async fn groups_are_gathered_from_every_coordinator_one_request_each() {
    let (_cluster, source) = OldCluster::start().await;
    let groups = source.groups(&["t".into()]).await.unwrap();
    let offsets = groups.iter().flat_map(|group| group.offsets.iter().map(|offset| (&*group.name, offset.offset.0)));
    assert_eq!(Vec::from_iter(offsets), [("a0", 0), ("a1", 10), ("b0", 1), ("b1", 11)]);
}

#[tokio::test]
async fn a_server_that_is_no_broker_is_named_for_what_it_is() {
    for (answer, expected) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "does not speak Kafka's protocol"),
        (b"\x15\x03\x03\x00\x02\x02\x50", "speaks TLS; set security.protocol"),
        (b"\0\0\0\x0a\0\0\0\x01\0\0\x7f\xff\xff\xff", "malformed response"),
        (b"\0\0\0\x0a\0\0\0\x01\0\0\0\0\0\0", "Kafka 2.1 or later"),
        (b"", "no answer in 50ms"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = ClientConfig::parse(if answer.is_empty() { b"request.timeout.ms=50" } else { b"" }).unwrap();
        let source = KafkaSource::new(&listener.local_addr().unwrap().to_string(), config, Host::system());
        let serve = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.write_all(answer).await.map(|()| socket)
        };
        let error = tokio::join!(source.cluster(), serve).0.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
