//! Cluster membership: the cluster's id, the list of writers, and which of them is the sequencer.

use std::sync::Arc;

use imbl::OrdMap;

use crate::apply::require;
use crate::feature::Feature;
pub use crate::proto::cluster::*;
use crate::{Checkpoint, ClusterId, Contradiction, Fact, FormatLevel, NodeId, State};

/// The cluster's part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Cluster {
    pub id: Option<ClusterId>,
    writers: OrdMap<NodeId, Arc<NodeInfo>>,
    /// The sequencer is always one of the writers.
    sequencer: Option<NodeId>,
}

/// The committer takes the role of sequencer in the commit that it is about to write.
#[derive(Debug, Clone, Copy)]
pub struct SequencerClaim<'a> {
    pub claimant: &'a NodeInfo,
    /// Whether the current sequencer is also taken off the list of writers.
    pub evicts: bool,
}

impl State {
    /// The cluster's id; `None` until the first commit.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster.id
    }

    /// The writers that have joined, and have neither left nor been found dead.
    pub fn writers(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.cluster.writers.values()
    }

    /// Whether the node is one of the [writers](Self::writers).
    pub fn is_listed(&self, writer: NodeId) -> bool {
        self.cluster.writers.contains_key(&writer)
    }

    pub fn sequencer(&self) -> Option<&Arc<NodeInfo>> {
        self.cluster.writers.get(&self.cluster.sequencer?)
    }
}

impl NodeInfo {
    /// The address of its Kafka listener, as `host:port`.
    pub fn kafka_address(&self) -> String {
        self.address(self.kafka_port)
    }

    /// The address of its HTTP listener, at the host that Kafka clients are told.
    pub fn http_address(&self) -> String {
        self.address(self.http_port)
    }

    fn address(&self, port: u32) -> String {
        show_address(if self.kafka_host.is_empty() { "0.0.0.0" } else { &self.kafka_host }, port)
    }
}

/// Formats an address as `host:port`, with an IPv6 host in brackets.
pub fn show_address(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) fn decide_create(state: &State, id: ClusterId) -> Vec<Fact> {
    match state.cluster.id {
        Some(_) => Vec::new(),
        None => vec![Fact::ClusterCreated(id), Fact::FormatLevelRaised(FormatLevel::NEWEST.0)],
    }
}

pub(crate) fn decide_join(state: &State, writer: &NodeInfo) -> Vec<Fact> {
    Vec::from_iter((!state.is_listed(writer.id)).then(|| Fact::WriterJoined(writer.clone())))
}

pub(crate) fn decide_leave(state: &State, &Leave { writer, successor }: &Leave) -> Vec<Fact> {
    let left = state.is_listed(writer).then_some(Fact::WriterLeft(writer));
    let inherits = |id: &NodeId| state.cluster.sequencer == Some(writer) && *id != writer && state.is_listed(*id);
    left.into_iter().chain(successor.filter(inherits).map(Fact::SequencerChanged)).collect()
}

impl SequencerClaim<'_> {
    pub(crate) fn facts(self, state: &State) -> Vec<Fact> {
        let id = self.claimant.id;
        let evicted = state.cluster.sequencer.filter(|sequencer| self.evicts && *sequencer != id).map(Fact::WriterLeft);
        evicted.into_iter().chain(decide_join(state, self.claimant)).chain([Fact::SequencerChanged(id)]).collect()
    }
}

impl Cluster {
    pub fn create(&mut self, id: ClusterId) -> Result<(), Contradiction> {
        require(self.id.replace(id).is_none(), "it creates the cluster again")
    }

    pub fn add_writer(&mut self, writer: &NodeInfo) {
        self.writers.insert(writer.id, Arc::new(writer.clone()));
    }

    pub fn remove_writer(&mut self, id: NodeId) -> Result<(), Contradiction> {
        self.sequencer.take_if(|sequencer| *sequencer == id);
        require(self.writers.remove(&id).is_some(), "it removes a writer that is not listed")
    }

    pub fn set_sequencer(&mut self, id: NodeId) -> Result<(), Contradiction> {
        self.sequencer = Some(id);
        require(self.writers.contains_key(&id), "it names a sequencer that is not listed")
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.cluster = state.cluster.id;
        checkpoint.writers = state.writers().map(|writer| NodeInfo::clone(writer)).collect();
        checkpoint.sequencer = state.cluster.sequencer;
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let writers = checkpoint.writers.drain(..).map(|writer| (writer.id, Arc::new(writer))).collect();
        state.cluster = Cluster { id: checkpoint.cluster, writers, sequencer: checkpoint.sequencer };
        Ok(())
    }
}
