//! The ways in which the proxy misbehaves.

use std::collections::BTreeSet;

use hyper::HeaderMap;
use rand::Rng;

use super::{MultipartStep, Request, RequestKind};

const COPY_SOURCE: &str = "x-amz-copy-source";

/// Which faults are in force. Shares lie between 0 and 1, and a request meets one fault at most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The share of PUTs that meet [`Fault::Refused`].
    pub refuse_puts: f64,
    /// The share of PUTs that meet [`Fault::ReplyLost`].
    pub lose_put_replies: f64,
    /// The share of conditional PUTs that meet [`Fault::Conflict`].
    pub conflict_puts: f64,
    /// Every request meets [`Fault::Outage`].
    pub outage: bool,
    /// Every request meets [`Fault::Denied`].
    pub deny: bool,
    /// Every request meets [`Fault::Expired`].
    pub expired: bool,
    /// PUTs and DELETEs meet [`Fault::Denied`], as with credentials that may only read and list.
    pub deny_writes: bool,
    /// Conditional PUTs meet [`Fault::ConditionIgnored`].
    pub ignore_if_none_match: bool,
    /// A conditional PUT meets [`Fault::ConditionIgnored`] only if it arrives while another for the same key is in
    /// progress.
    pub ignore_if_none_match_in_races: bool,
    /// The share of copies that meet [`Fault::CopyLost`].
    pub lose_copies: f64,
    /// Every request meets [`Fault::Refused`].
    pub slow_down: bool,
    /// Every page of a listing but the first meets [`Fault::Refused`].
    pub refuse_later_pages: bool,
    /// A key that was once read as absent meets [`Fault::StaleNotFound`] from then on.
    pub cache_absence: bool,
    /// A new object without an encryption header meets [`Fault::Denied`], as under a bucket policy that requires one.
    pub require_encryption: bool,
    /// An upload without a checksum meets [`Fault::NoChecksum`], as under Object Lock.
    pub require_checksum: bool,
    /// A request that is signed for another region meets [`Fault::Redirected`].
    pub region: Option<&'static str>,
}

/// What the faults need to know of earlier requests.
#[derive(Default)]
pub(super) struct History {
    /// The key of each conditional PUT that has no response yet.
    racing: Vec<String>,
    /// The keys that have been read as absent while `cache_absence` was on.
    absent: BTreeSet<String>,
}

/// What the proxy does to one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The request gets 503 or 500, and has no effect.
    Refused,
    /// The request is carried out, and then the connection is closed with no response.
    ReplyLost,
    /// The PUT gets 409 and is not stored. S3 may do this even though no object is there.
    Conflict,
    /// The connection is closed, and nothing reaches the store.
    Outage,
    /// The request gets 403.
    Denied,
    /// The request gets S3's response to an expired session token.
    Expired,
    /// A conditional PUT is stored whether or not the object exists.
    ConditionIgnored,
    /// A copy gets 200 with no body, and is not made.
    CopyLost,
    /// The read gets 404, whether or not the object exists.
    StaleNotFound,
    /// The upload gets the response that a bucket with Object Lock gives when there is no checksum.
    NoChecksum,
    /// The request gets 301, with the bucket's region.
    Redirected,
}

impl History {
    pub fn begin(&mut self, request: &Request) {
        self.racing.extend(request.if_none_match.then(|| request.key.clone()));
    }

    pub fn end(&mut self, request: &Request, faults: &Faults) {
        if let Some(at) = self.racing.iter().position(|key| request.if_none_match && *key == request.key) {
            self.racing.swap_remove(at);
        }
        if faults.cache_absence && request.status == Some(404) && !request.key.is_empty() {
            self.absent.insert(request.key.clone());
        }
    }
}

impl Faults {
    /// Returns the fault for a request that lacks something which the bucket requires.
    fn unmet_requirement(&self, request: &Request, headers: &HeaderMap) -> Option<Fault> {
        let signature = headers.get("authorization")?.to_str().ok()?;
        if self.region.is_some_and(|region| !signature.contains(&format!("/{region}/s3/"))) {
            return Some(Fault::Redirected);
        }
        let is_single_put = request.kind == RequestKind::Put && request.query.is_empty();
        let creates = is_single_put || request.multipart == Some(MultipartStep::Begin);
        if self.require_encryption && creates && !headers.contains_key("x-amz-server-side-encryption") {
            return Some(Fault::Denied);
        }
        let uploads =
            (is_single_put && !headers.contains_key(COPY_SOURCE)) || request.multipart == Some(MultipartStep::Part);
        let has_checksum =
            headers.keys().any(|name| name == "content-md5" || name.as_str().starts_with("x-amz-checksum-"));
        (self.require_checksum && uploads && !has_checksum).then_some(Fault::NoChecksum)
    }

    /// Decides which fault, if any, a request meets.
    pub(super) fn draw(
        &self,
        request: &Request,
        headers: &HeaderMap,
        history: &History,
        rng: &mut impl Rng,
    ) -> Option<Fault> {
        if self.outage {
            return Some(Fault::Outage);
        }
        if self.expired {
            return Some(Fault::Expired);
        }
        if self.deny || (self.deny_writes && matches!(request.kind, RequestKind::Put | RequestKind::Delete)) {
            return Some(Fault::Denied);
        }
        if self.slow_down || (self.refuse_later_pages && request.query.contains("continuation-token")) {
            return Some(Fault::Refused);
        }
        if let Some(fault) = self.unmet_requirement(request, headers) {
            return Some(fault);
        }
        if request.kind != RequestKind::Put {
            let is_read = matches!(request.kind, RequestKind::Get | RequestKind::Head);
            return (self.cache_absence && is_read && history.absent.contains(&request.key))
                .then_some(Fault::StaleNotFound);
        }
        if self.lose_copies > 0.0 && headers.contains_key(COPY_SOURCE) && rng.random_bool(self.lose_copies) {
            return Some(Fault::CopyLost);
        }
        let draw: f64 = rng.random();
        if draw < self.refuse_puts {
            Some(Fault::Refused)
        } else if draw < self.refuse_puts + self.lose_put_replies {
            Some(Fault::ReplyLost)
        } else if !request.if_none_match {
            None
        } else if draw < self.refuse_puts + self.lose_put_replies + self.conflict_puts {
            Some(Fault::Conflict)
        } else {
            let is_racing = self.ignore_if_none_match_in_races && history.racing.contains(&request.key);
            ((self.ignore_if_none_match || is_racing) && request.multipart.is_none()).then_some(Fault::ConditionIgnored)
        }
    }
}
