//! Fetches records for a consumer, whichever API it uses and whatever this node's roles are.

use siltlog_reader::{Fetch, Fetched, ReadAhead};

use crate::frontend::Frontend;
use crate::metrics::Traffic;
use crate::peer::fetch_relay::FetchRelay;

/// Where one consumer's records come from: this node's reader, or at a node that is none, the readers.
#[derive(Default)]
pub(crate) struct Source {
    ahead: ReadAhead,
    relay: FetchRelay,
}

impl Source {
    /// As [`siltlog_reader::Reader::fetch`], and counted as the `traffic` of one API.
    pub async fn fetch(
        &mut self,
        frontend: &Frontend,
        traffic: &Traffic,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
    ) -> Fetched {
        let fetched = match frontend.node.me.is_reader {
            true => frontend.node.reader.fetch(fetch, &mut self.ahead, give_up).await,
            false => self.relay.fetch(frontend, fetch, &mut self.ahead, give_up).await,
        };
        traffic.fetched(&fetched);
        fetched
    }
}
