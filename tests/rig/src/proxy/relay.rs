//! Relays requests to MinIO and responses back, and applies the faults and delays on the way.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::ETAG;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3;
use parking_lot::Mutex;
use rand::Rng;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::request::content_length;
use super::{Fault, Request, RequestKind, State, delay};
use crate::minio::{self, PREFIX};

type Inbound = hyper::Request<Incoming>;
type Response = hyper::Response<BoxBody<Bytes, std::convert::Infallible>>;
/// An error closes the client's connection with no response.
type RelayResult = Result<Response, Box<dyn std::error::Error + Send + Sync>>;

pub(super) struct Relay {
    minio_address: String,
    http: Client<HttpConnector, Incoming>,
    bucket: AmazonS3,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub fn new(minio_address: &str, state: Arc<Mutex<State>>) -> Arc<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let http = Client::builder(TokioExecutor::new()).build(connector);
        Arc::new(Self { minio_address: minio_address.to_owned(), http, bucket: minio::connect(minio_address), state })
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        // The set is dropped with this task, which closes every connection.
        let mut connections = JoinSet::new();
        loop {
            let (socket, _) = listener.accept().await.expect("accept a connection");
            let _ = socket.set_nodelay(true);
            let relay = self.clone();
            // Each request gets a task of its own, so that it still lands and is counted if its client hangs up, as on
            // S3.
            let service = service_fn(move |inbound| {
                let result = tokio::spawn(relay.clone().handle(inbound));
                async { result.await? }
            });
            connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            while connections.try_join_next().is_some() {}
        }
    }

    async fn handle(self: Arc<Self>, inbound: Inbound) -> RelayResult {
        let arrived = Instant::now();
        let (head, body) = inbound.into_parts();
        let mut request = Request::from_head(&head);
        request.fault = {
            let state = &mut *self.state.lock();
            let fault = state.faults.draw(&request, &head.headers, &state.history, &mut state.fault_rng);
            state.history.begin(&request);
            fault
        };

        let result = self.respond(&request, Inbound::from_parts(head, body)).await;
        if let Ok(response) = &result {
            request.status = Some(response.status().as_u16());
            if matches!(request.kind, RequestKind::Get | RequestKind::List) && response.status().is_success() {
                request.bytes = content_length(response.headers());
            }
        }

        let modelled = {
            let state = &mut *self.state.lock();
            state.history.end(&request, &state.faults);
            state.delay_rng.as_mut().map(|rng| delay::draw(&request, rng) * state.slowness)
        };
        if let Some(total) = modelled {
            // The modelled figure is the request's total time, so MinIO's own time is subtracted from it, not added.
            sleep_until(arrived + total).await;
        }
        self.state.lock().requests.push(request);
        result
    }

    async fn respond(&self, request: &Request, inbound: Inbound) -> RelayResult {
        match request.fault {
            None => self.forward(inbound).await,
            Some(Fault::Outage) => Err("outage".into()),
            Some(Fault::ReplyLost) => self.forward(inbound).await.and(Err("reply lost".into())),
            Some(Fault::Refused) => {
                let throttled = self.state.lock().fault_rng.random();
                let (status, code) = if throttled { (503, "SlowDown") } else { (500, "InternalError") };
                refuse(inbound, status, code).await
            }
            Some(Fault::Conflict) => refuse(inbound, 409, "ConditionalRequestConflict").await,
            Some(Fault::Denied) => refuse(inbound, 403, "AccessDenied").await,
            Some(Fault::Expired) => refuse(inbound, 400, "ExpiredToken").await,
            Some(Fault::CopyLost) => Ok(Response::default()),
            Some(Fault::StaleNotFound) => refuse(inbound, 404, "NoSuchKey").await,
            Some(Fault::NoChecksum) => {
                let message = "Content-MD5 OR x-amz-checksum- HTTP header is required with Object Lock parameters";
                refuse_with_message(inbound, 400, "InvalidRequest", message).await
            }
            Some(Fault::Redirected) => {
                let region = self.state.lock().faults.region.unwrap_or_default();
                let mut response = refuse(inbound, 301, "PermanentRedirect").await?;
                response.headers_mut().insert("x-amz-bucket-region", region.parse()?);
                Ok(response)
            }
            Some(Fault::ConditionIgnored) => self.overwrite(&request.key, inbound).await,
        }
    }

    /// Forwards the headers unchanged, `Host` included, so that the client's signature stays valid.
    async fn forward(&self, mut inbound: Inbound) -> RelayResult {
        *inbound.uri_mut() = format!("http://{}{}", self.minio_address, inbound.uri()).parse()?;
        let (head, body) = self.http.request(inbound).await?.into_parts();
        // The body is collected, without copying, so that the whole transfer falls within the modelled time.
        Ok(Response::from_parts(head, body.collect().await?.boxed()))
    }

    /// `If-None-Match` is signed and cannot simply be dropped, so the proxy stores the object under its own signature.
    async fn overwrite(&self, key: &str, inbound: Inbound) -> RelayResult {
        let bytes = inbound.into_body().collect().await?.to_bytes();
        let stored = self.bucket.put(&format!("{PREFIX}/{key}").into(), bytes.into()).await?;
        Ok(hyper::Response::builder().header(ETAG, stored.e_tag.unwrap_or_default()).body(BoxBody::default())?)
    }
}

async fn refuse(inbound: Inbound, status: u16, code: &str) -> RelayResult {
    refuse_with_message(inbound, status, code, "Injected by the test proxy").await
}

async fn refuse_with_message(inbound: Inbound, status: u16, code: &str, message: &str) -> RelayResult {
    // The body is read first, because a client that is still sending would see a reset and not the status.
    inbound.into_body().collect().await?;
    let body = format!("<?xml version=\"1.0\"?><Error><Code>{code}</Code><Message>{message}</Message></Error>");
    Ok(hyper::Response::builder().status(status).body(Full::from(body).boxed())?)
}
