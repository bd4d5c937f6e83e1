//! What the proxy counted, and what S3 would charge for it.

use std::collections::BTreeMap;

use siltlog_rig::{Proxy, RequestKind, RequestTotals};

pub const SECONDS_PER_MONTH: f64 = 730.0 * 3600.0;

/// The requests that the proxy has seen since it was last cleared, and their price.
#[derive(Clone, Copy)]
pub struct Requests {
    pub all: u64,
    pub puts: u64,
    pub lists: u64,
    pub heads: u64,
    pub gets: RequestTotals,
    pub dollars: f64,
}

impl Requests {
    pub fn counted_by(proxy: &Proxy) -> Self {
        // S3 Standard's prices in us-east-1.
        let dollars_per_thousand = |kind| match kind {
            RequestKind::Put | RequestKind::List => 0.005,
            RequestKind::Get | RequestKind::Head => 0.0004,
            RequestKind::Delete => 0.0,
        };
        let count = |kind| proxy.totals(kind).requests;
        Self {
            all: RequestKind::ALL.map(count).iter().sum(),
            puts: count(RequestKind::Put),
            lists: count(RequestKind::List),
            heads: count(RequestKind::Head),
            gets: proxy.totals(RequestKind::Get),
            dollars: RequestKind::ALL.map(|kind| count(kind) as f64 * dollars_per_thousand(kind) / 1000.0).iter().sum(),
        }
    }
}

/// The PUTs of keys that begin with `prefix`, whether or not they succeeded.
pub fn puts_under(proxy: &Proxy, prefix: &str) -> RequestTotals {
    proxy
        .requests()
        .iter()
        .filter(|request| request.kind == RequestKind::Put && request.key.starts_with(prefix))
        .collect()
}

/// Describes the requests a second by method and folder, for the benchmark's log.
pub fn by_folder(proxy: &Proxy, seconds: f64) -> String {
    let mut counts = BTreeMap::<String, f64>::new();
    for request in proxy.requests() {
        let folder = request.key.trim_start_matches("manifest/").split('/').next().unwrap_or_default();
        *counts.entry(format!("{:?} {folder}", request.kind)).or_default() += 1.0 / seconds;
    }
    Vec::from_iter(counts.iter().map(|(what, rate)| format!("{what} {rate:.2}"))).join(", ")
}
