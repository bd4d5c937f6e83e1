//! Answers the calls of other nodes.

use bytes::Bytes;
use siltlog_cluster::PeerError;
use siltlog_cluster::protocol::PeerApi;

use crate::node::Node;

impl Node {
    /// Answers one call from another node. After an error that node gets no answer, and so cannot tell what was done.
    ///
    /// Two APIs are not answered here. Forwarded group requests are in Kafka's wire protocol, and relayed fetches read
    /// ahead for one connection, so the front end answers those itself.
    pub async fn answer_peer(&self, api: PeerApi, message: Bytes) -> Result<Bytes, PeerError> {
        let answer = match api {
            PeerApi::Membership => Ok(self.cluster.answer(message).await),
            PeerApi::Transactions => self.submit_forwarded_transaction(message).await,
            PeerApi::Handover => self.answer_handover(message).await.map_err(|error| error.to_string()),
            PeerApi::Status => self.statuses.answer(message).map_err(|error| error.to_string()),
            PeerApi::Fetch | PeerApi::Groups => Err(format!("this node has no front end to answer {api:?}")),
        };
        answer.map_err(PeerError::Lost)
    }
}
