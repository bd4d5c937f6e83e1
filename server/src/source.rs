//! Fetches records for a consumer, whichever API it uses and whatever this node's roles are.

use siltlog_reader::{Fetch, Fetched, ReadAhead};

use crate::frontend::Frontend;
use crate::metrics::Traffic;
use crate::peer::fetch_relay::FetchRelay;

/// Where one consumer's records come from. That is this node's reader if the node has that role, and otherwise the
/// cluster's readers.
#[derive(Default)]
pub(crate) struct FetchSource {
    read_ahead: ReadAhead,
    relay: FetchRelay,
}

impl FetchSource {
    /// Has the same contract as [`siltlog_reader::Reader::fetch`], and also counts the fetch in `traffic`.
    pub async fn fetch(
        &mut self,
        frontend: &Frontend,
        traffic: &Traffic,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
    ) -> Fetched {
        let fetched = match frontend.node.me.is_reader {
            true => frontend.node.reader.fetch(fetch, &mut self.read_ahead, give_up).await,
            false => self.relay.fetch(frontend, fetch, &mut self.read_ahead, give_up).await,
        };
        traffic.record_fetch(&fetched);
        fetched
    }
}
