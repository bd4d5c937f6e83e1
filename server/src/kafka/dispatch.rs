//! Finds a request's API, checks that the request is safe to decode, and sends it on its route.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::{ApiKey, RequestHeader};
use kafka_protocol::protocol::Decodable;
use prost::Message;
use siltlog_cluster::protocol::groups::{ForwardedRequest, ForwardedResponse};
use siltlog_metadata::Slot;
use siltlog_node::Node;
use tokio_util::sync::CancellationToken;

use super::api::cluster::unsupported_api_versions;
use super::client::Client;
use super::context::{Reply, RequestContext};
use super::frame::MIN_FRAME_BYTES;
use super::route::ApiRoute;
use super::{apis, forward, layout};

/// A request whose header has been read, and whose body is safe to decode.
pub(super) struct Request {
    pub route: &'static ApiRoute,
    pub context: RequestContext,
}

impl Request {
    /// Every commit before `next_slot_before_arrival` must have been in the chain before the request arrived.
    pub fn parse(client: Arc<Client>, mut frame: Bytes, next_slot_before_arrival: Slot) -> Result<Self> {
        ensure!(
            frame.len() >= MIN_FRAME_BYTES,
            "it sent a request of {} bytes, which cannot hold a header",
            frame.len()
        );
        let mut start = &frame[..];
        let (key, version, correlation_id) = (start.get_i16(), start.get_i16(), start.get_i32());
        let Some(api) = apis::with_key(key, client.server.frontend.authenticator.needs_login()) else {
            let name = ApiKey::try_from(key).map_or(format!("API key {key}"), |known| format!("{known:?}"));
            let unless = if apis::with_key(key, true).is_some() { " without --auth" } else { "" };
            bail!("it sent {name}, which is not supported{unless}");
        };
        let (info, key) = (&api.info, api.info.key);
        client.record_api(key);
        let mut context = RequestContext::new(client, key, correlation_id, next_slot_before_arrival);
        if info.versions.contains(&version) {
            let header = layout::check(&frame, info.layout, version, info.is_flexible(version))
                .and_then(|()| RequestHeader::decode(&mut frame, key.request_header_version(version)))
                .with_context(|| format!("its {key:?} v{version} request is malformed"))?;
            (context.version, context.client_id) = (version, header.client_id.unwrap_or_default());
            context.body = Some(frame);
        } else if key != ApiKey::ApiVersions {
            bail!("it sent version {version} of {key:?}; versions {:?} are supported", info.versions);
        }
        Ok(Self { route: &api.route, context })
    }

    /// Answers any request but Produce, which `requests.rs` queues by itself.
    pub async fn answer(self) -> Result<Reply> {
        let Self { route, context } = self;
        match route {
            _ if context.body.is_none() => context.reply(unsupported_api_versions(&context)),
            ApiRoute::Local(_, handler) => handler(context).await,
            ApiRoute::Coordinator(handler) => forward::answer(handler, vec![context]).await,
            ApiRoute::Writer => bail!("{:?} cannot be answered in turn", context.key),
        }
    }
}

/// Answers the requests that another node has forwarded to this one, as their group's coordinator. They are never
/// forwarded again.
pub fn answer_forwarded(node: &Node, message: Bytes) -> BoxFuture<'_, Result<Bytes>> {
    Box::pin(async move {
        let request = ForwardedRequest::decode(message)?;
        let Some(ApiRoute::Coordinator(handler)) = apis::with_key(request.api_key as i16, false).map(|api| &api.route)
        else {
            bail!("it forwarded API key {}, which is not for a coordinator", request.api_key);
        };
        let bodies = handler.run_here(node, &request, None, &CancellationToken::new()).await?;
        Ok(ForwardedResponse { bodies }.encode_to_vec().into())
    })
}
