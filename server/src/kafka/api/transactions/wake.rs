//! Wakes a librdkafka producer that is stuck in `send_offsets_to_transaction`.
//!
//! From version 2.10 librdkafka drops a broker that has left Metadata, but keeps it as a group's cached coordinator. After
//! AddOffsetsToTxn it then waits for that broker for ever, and looks for another only when one of its connections goes up or
//! down. So if no offsets follow AddOffsetsToTxn, we close the producer's connection to its transaction coordinator, and
//! close the one that replaces it too, until they do. librdkafka sends no records on that connection, and we close none that
//! has carried any.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::{Slot, State};

use super::super::{Call, Client};

/// librdkafka looks for a coordinator once a second at most, and a node's state may lag by a little more than that.
const WAKE_DELAY: Duration = Duration::from_secs(2);

/// The producers that may be stuck and are about to connect to this node, by transactional id.
#[derive(Default)]
pub(in crate::kafka) struct StuckProducers(Mutex<BTreeMap<Arc<str>, (Origin, Progress)>>);

/// All that tells whose a new connection is.
#[derive(PartialEq)]
struct Origin {
    host: IpAddr,
    client_id: String,
}

/// How far an open transaction that has a group has come.
#[derive(PartialEq)]
struct Progress {
    id: Arc<str>,
    began_in: Slot,
    offsets: Vec<OffsetAndMetadata>,
}

/// Whether a connection has carried a request that librdkafka does not send to its transaction coordinator.
#[derive(Default)]
pub(in crate::kafka::api) struct OtherUse(AtomicBool);

impl OtherUse {
    pub fn note(&self, key: ApiKey) {
        use ApiKey::*;
        let is_opening = matches!(key, ApiVersions | SaslHandshake | SaslAuthenticate | Metadata);
        if !is_opening && !matches!(key, InitProducerId | AddPartitionsToTxn | AddOffsetsToTxn | EndTxn) {
            self.0.store(true, Relaxed);
        }
    }
}

impl Origin {
    fn of(client: &Client, client_id: &StrBytes) -> Self {
        Self { host: client.host, client_id: client_id.to_string() }
    }
}

impl Progress {
    fn of(state: &State, id: &str) -> Option<Self> {
        let transactor = state.transaction(id).filter(|one| one.is_open() && one.groups().next().is_some())?;
        let offsets = state.offsets_staged_by(transactor).cloned().collect();
        Some(Self { id: transactor.id.clone(), began_in: transactor.began?.1, offsets })
    }

    fn is_unchanged(&self, state: &State) -> bool {
        Self::of(state, &self.id).as_ref() == Some(self)
    }
}

impl StuckProducers {
    fn add(&self, state: &State, origin: Origin, progress: Progress) {
        let mut stuck = self.0.lock();
        stuck.retain(|_, (_, progress)| progress.is_unchanged(state));
        stuck.insert(progress.id.clone(), (origin, progress));
    }

    fn has(&self, state: &State, origin: &Origin) -> bool {
        let mut stuck = self.0.lock();
        stuck.retain(|_, (_, progress)| progress.is_unchanged(state));
        stuck.values().any(|(own, _)| own == origin)
    }
}

/// Earlier versions of librdkafka do not drop brokers.
fn can_get_stuck(client: &Client) -> bool {
    client.is_recent_librdkafka.load(Relaxed)
}

/// For an AddOffsetsToTxn that has succeeded, before it is answered.
pub(super) async fn expect_offsets(call: &Call, id: &str) {
    if !can_get_stuck(&call.client) {
        return;
    }
    let manifest = &call.client.node().manifest;
    let progress = match Progress::of(&manifest.snapshot(), id) {
        // A reader has had a writer commit the step, and may not have seen that commit yet.
        None => manifest.sync().await.ok().and_then(|head| Progress::of(&head, id)),
        known => known,
    };
    let Some(progress) = progress else { return };
    close_later_if(call, move |stuck, state, origin| {
        let is_stuck = progress.is_unchanged(state);
        if is_stuck {
            stuck.add(state, origin, progress);
        }
        is_stuck
    });
}

/// For a connection that has just named such a version. It may be a stuck producer's, which one waking has not freed.
pub(in crate::kafka::api) fn watch_new_connection(call: &Call) {
    close_later_if(call, |stuck, state, origin| stuck.has(state, &origin));
}

/// For a producer that is looking for its transaction coordinator. Returns whether it may be stuck. It must then be sent to
/// this node, since the node that was to wake it may be gone.
pub(in crate::kafka::api) fn adopt(call: &Call, state: &State, id: &str) -> bool {
    let client = &call.client;
    let Some(progress) = Progress::of(state, id).filter(|_| can_get_stuck(client)) else { return false };
    client.door.stuck_producers.add(state, Origin::of(client, &call.client_id), progress);
    true
}

fn close_later_if(call: &Call, is_stuck: impl FnOnce(&StuckProducers, &State, Origin) -> bool + Send + 'static) {
    let (client, origin) = (call.client.clone(), Origin::of(&call.client, &call.client_id));
    call.client.node().manifest.host().spawn(async move {
        let is_open = tokio::time::timeout(WAKE_DELAY, client.closing.cancelled()).await.is_err();
        let may_close = is_open && !client.other_use.0.load(Relaxed);
        if may_close && is_stuck(&client.door.stuck_producers, &client.node().manifest.snapshot(), origin) {
            tracing::debug!("closing the Kafka connection from {}, to wake a producer that owes offsets", client.peer);
            client.closing.cancel();
        }
    });
}
