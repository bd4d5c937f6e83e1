//! Opens a node's ports, and works out the addresses by which other nodes and clients will know it.

use anyhow::Result;
use siltlog_cluster::protocol::handshake::Secret;
use siltlog_metadata::NodeInfo;
use siltlog_server::kafka::broker_id;
use tokio::net::TcpListener;

use super::flags::{Args, Role};
use crate::peers::PeerListener;

/// A node's listening sockets. They are opened before the store is, so that a port which is taken is reported at once.
/// A node that is only a compactor has no Kafka port and no peer port.
pub(super) struct Listeners {
    pub kafka: Option<TcpListener>,
    pub http: TcpListener,
    pub registry: Option<TcpListener>,
    pub peer: Option<PeerListener>,
}

impl Listeners {
    pub async fn open(args: &Args, secret: Option<&Secret>) -> Result<Self> {
        let kafka = match args.serves_kafka() {
            true => Some(args.safety.listen(&args.kafka_listen, "--kafka-listen").await?),
            false => None,
        };
        let http = args.safety.listen(&args.http_listen, "--http-listen").await?;
        let registry = match &args.registry_listen {
            Some(address) => Some(args.safety.listen(address, "--registry-listen").await?),
            None => None,
        };
        let peer = match secret.filter(|_| args.serves_kafka()) {
            Some(secret) => Some(args.peers.listen(secret, args.advertised_host()).await?),
            None => None,
        };
        Ok(Self { kafka, http, registry, peer })
    }

    /// How the other nodes, and through them clients, will know this node. Its id is drawn later.
    pub fn node_info(&self, args: &Args, has_tls: bool) -> Result<NodeInfo> {
        let (http, peer) = (self.http.local_addr()?, self.peer.as_ref());
        let kafka = self.kafka.as_ref().map(TcpListener::local_addr).transpose()?;
        let bound_ip = kafka.unwrap_or(http).ip();
        let bound_host = Some(bound_ip.to_string()).filter(|_| !bound_ip.is_unspecified());
        let host = args.advertised_host().map(str::to_owned).or(bound_host);
        let host = host.or(peer.and_then(|peer| peer.external_host.clone()));
        let info = NodeInfo {
            kafka_host: host.clone().unwrap_or_default(),
            http_port: http.port().into(),
            ..NodeInfo::default()
        };
        let Some(kafka) = kafka else { return Ok(info) };
        let port = args.advertise.as_ref().and_then(|(_, port)| *port).unwrap_or(kafka.port());
        Ok(NodeInfo {
            peer_address: peer.map(|peer| peer.address.clone()).unwrap_or_default(),
            has_tls,
            broker_id: broker_id(&host.unwrap_or(bound_ip.to_string()), port),
            kafka_port: port.into(),
            lanes: args.lanes.into(),
            is_writer: args.has(Role::Writer),
            is_reader: args.has(Role::Reader),
            ..info
        })
    }
}
