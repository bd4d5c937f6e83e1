//! What the proxy counted, and what S3 would charge for it.

use std::collections::BTreeMap;

use siltlog_rig::{Kind, Proxy, Tally};

pub const SECONDS_PER_MONTH: f64 = 730.0 * 3600.0;

/// The requests that the proxy has seen since it was last cleared, and their price.
#[derive(Clone, Copy)]
pub struct Requests {
    pub all: u64,
    pub puts: u64,
    pub lists: u64,
    pub heads: u64,
    pub gets: Tally,
    pub dollars: f64,
}

impl Requests {
    pub fn counted_by(proxy: &Proxy) -> Self {
        // S3 Standard's prices in us-east-1.
        let dollars_per_thousand = |kind| match kind {
            Kind::Put | Kind::List => 0.005,
            Kind::Get | Kind::Head => 0.0004,
            Kind::Delete => 0.0,
        };
        let count = |kind| proxy.tally(kind).requests;
        Self {
            all: Kind::ALL.map(count).iter().sum(),
            puts: count(Kind::Put),
            lists: count(Kind::List),
            heads: count(Kind::Head),
            gets: proxy.tally(Kind::Get),
            dollars: Kind::ALL.map(|kind| count(kind) as f64 * dollars_per_thousand(kind) / 1000.0).iter().sum(),
        }
    }
}

/// The PUTs of keys that begin with `prefix`, whether or not they succeeded.
pub fn puts_under(proxy: &Proxy, prefix: &str) -> Tally {
    proxy.requests().iter().filter(|request| request.kind == Kind::Put && request.key.starts_with(prefix)).collect()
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
