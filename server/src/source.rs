use siltlog_reader::{Fetch, Fetched, ReadAhead};

use crate::Node;
use crate::metrics::Traffic;
use crate::peer::Relay;

/// Where one consumer's records come from: this node's reader, or at a node that is none, the readers.
#[derive(Default)]
pub(crate) struct Source {
    ahead: ReadAhead,
    relay: Relay,
}

impl Source {
    /// As [`siltlog_reader::Reader::fetch`], and counted as the `traffic` of a door.
    pub async fn fetch(
        &mut self,
        node: &Node,
        traffic: &Traffic,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
    ) -> Fetched {
        let fetched = match node.me.is_reader {
            true => node.reader.fetch(fetch, &mut self.ahead, give_up).await,
            false => self.relay.fetch(node, fetch, &mut self.ahead, give_up).await,
        };
        traffic.fetched(&fetched);
        fetched
    }
}
