//! Wakes a librdkafka producer that is stuck in `send_offsets_to_transaction`.
//!
//! From version 2.10 librdkafka drops a broker that has left Metadata, but keeps it as a group's cached coordinator.
//! After AddOffsetsToTxn it then waits for that broker forever, and looks for another only when one of its connections
//! goes up or down. So if no offsets follow AddOffsetsToTxn, we close the producer's connection to its transaction
//! coordinator, and close the one that replaces it too, until they do. librdkafka sends no records on that connection,
//! and we close none that has carried any.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use siltlog_metadata::State;

use crate::kafka::context::RequestContext;
use crate::kafka::stuck_producers::{ClientOrigin, StuckProducers, TxnProgress};

/// librdkafka looks for a coordinator once a second at most, and a node's state may lag by a little more than that.
const WAKE_DELAY: Duration = Duration::from_secs(2);

fn origin(context: &RequestContext) -> ClientOrigin {
    ClientOrigin { host: context.client.host(), client_id: context.client_id.to_string() }
}

/// Earlier versions of librdkafka do not drop brokers.
fn can_get_stuck(context: &RequestContext) -> bool {
    context.client.is_recent_librdkafka.load(Relaxed)
}

/// Closes the connection later if no offsets follow. Call it before answering an AddOffsetsToTxn that has succeeded.
pub(super) async fn expect_offsets(context: &RequestContext, id: &str) {
    if !can_get_stuck(context) {
        return;
    }
    let manifest = &context.node().manifest;
    let progress = match TxnProgress::of(&manifest.snapshot(), id) {
        // A reader has had a writer commit the operation, and may not have seen that commit yet.
        None => manifest.sync().await.ok().and_then(|head| TxnProgress::of(&head, id)),
        known => known,
    };
    let Some(progress) = progress else { return };
    close_later_if(context, move |stuck, state, origin| {
        let is_stuck = progress.is_unchanged(state);
        if is_stuck {
            stuck.add(state, origin, progress);
        }
        is_stuck
    });
}

/// Call this when a connection names such a version of librdkafka. It may belong to a producer that is still stuck
/// after its last connection was closed.
pub(in crate::kafka::api) fn watch_new_connection(context: &RequestContext) {
    close_later_if(context, |stuck, state, origin| stuck.contains(state, &origin));
}

/// Call this when a producer looks for its transaction coordinator. Returns whether it may be stuck. It must then be
/// sent to this node, since the node that was to wake it may be gone.
pub(in crate::kafka::api) fn adopt(context: &RequestContext, state: &State, id: &str) -> bool {
    let Some(progress) = TxnProgress::of(state, id).filter(|_| can_get_stuck(context)) else { return false };
    context.server().stuck_producers.add(state, origin(context), progress);
    true
}

fn close_later_if(
    context: &RequestContext,
    is_stuck: impl FnOnce(&StuckProducers, &State, ClientOrigin) -> bool + Send + 'static,
) {
    let (client, origin) = (context.client.clone(), origin(context));
    context.node().manifest.host().spawn(async move {
        let is_open = tokio::time::timeout(WAKE_DELAY, client.closing.cancelled()).await.is_err();
        let may_close = is_open && !client.has_other_traffic.load(Relaxed);
        if may_close && is_stuck(&client.server.stuck_producers, &client.node().manifest.snapshot(), origin) {
            tracing::debug!("closing the Kafka connection from {}, to wake a producer that owes offsets", client.peer);
            client.closing.cancel();
        }
    });
}
