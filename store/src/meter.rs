//! Counts the requests that a process makes of its store, for metrics and estimates of cost.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts a store's requests, failed ones and retries included, since those are billed too.
#[derive(Debug, Default)]
pub struct Meter {
    kinds: [Counters; RequestKind::ALL.len()],
}

/// The kinds of request that are counted separately.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    Put,
    Get,
    Head,
    List,
    Delete,
}

/// The totals for one kind of request.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct RequestUsage {
    pub requests: u64,
    pub failures: u64,
    /// Object bytes sent or received.
    pub bytes: u64,
}

#[derive(Debug, Default)]
struct Counters {
    requests: AtomicU64,
    failures: AtomicU64,
    bytes: AtomicU64,
}

impl RequestKind {
    pub const ALL: [Self; 5] = [Self::Put, Self::Get, Self::Head, Self::List, Self::Delete];

    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "PUT",
            Self::Get => "GET",
            Self::Head => "HEAD",
            Self::List => "LIST",
            Self::Delete => "DELETE",
        }
    }
}

impl Meter {
    pub fn usage(&self, kind: RequestKind) -> RequestUsage {
        let counters = &self.kinds[kind as usize];
        RequestUsage {
            requests: counters.requests.load(Relaxed),
            failures: counters.failures.load(Relaxed),
            bytes: counters.bytes.load(Relaxed),
        }
    }

    pub(crate) fn add(&self, kind: RequestKind, usage: RequestUsage) {
        let counters = &self.kinds[kind as usize];
        counters.requests.fetch_add(usage.requests, Relaxed);
        counters.failures.fetch_add(usage.failures, Relaxed);
        counters.bytes.fetch_add(usage.bytes, Relaxed);
    }
}

impl std::fmt::Display for Meter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kinds = RequestKind::ALL.map(|kind| {
            let RequestUsage { requests, failures, bytes } = self.usage(kind);
            format!("{} {requests} ({failures} failed, {bytes} bytes)", kind.name())
        });
        out.write_str(&kinds.join(", "))
    }
}
