//! The parts of a row in `apis.rs`.

use std::ops::RangeInclusive;

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::api_info::ApiInfo;
use super::context::{Reply, RequestContext};
use super::forward::CoordinatorHandler;
use super::layout::RequestLayout;

/// One row of the table of APIs.
pub(super) struct Api {
    pub info: ApiInfo,
    pub route: ApiRoute,
}

/// Where a request is answered.
pub(super) enum ApiRoute {
    /// The request is queued with this node's writer without waiting for earlier responses, so that a connection's
    /// requests share commits.
    Writer,
    /// This node answers the request.
    Local(Order, fn(RequestContext) -> BoxFuture<'static, Result<Reply>>),
    /// The group's coordinator answers the request, which is forwarded if that is another node.
    Coordinator(CoordinatorHandler),
}

/// When a request runs, relative to the others on its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// The request runs once those before it have been answered. Produce requests behind it do not wait for it.
    InTurn,
    /// The request also ends before the next one starts, because it changes what a Produce request would find.
    Exclusive,
}

impl Api {
    pub const fn new<R: RequestLayout>(versions: RangeInclusive<i16>, route: ApiRoute) -> Self {
        Self { info: ApiInfo { key: R::API_KEY, versions, layout: R::FIELDS }, route }
    }
}
