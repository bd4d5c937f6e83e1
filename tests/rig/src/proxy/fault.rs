//! The ways in which the proxy misbehaves.

use rand::Rng;

use super::{Kind, Request};

/// Which faults are in force. Shares lie between 0 and 1, and a request meets one fault at most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The share of PUTs that meet [`Fault::Refused`].
    pub refuse_puts: f64,
    /// The share of PUTs that meet [`Fault::ReplyLost`].
    pub lose_put_replies: f64,
    /// The share of conditional PUTs that meet [`Fault::Conflict`].
    pub conflict_puts: f64,
    pub outage: bool,
    pub deny: bool,
    pub expired: bool,
    /// As credentials that may only read and list.
    pub deny_writes: bool,
    pub ignore_if_none_match: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Answered 503 or 500, and not stored.
    Refused,
    /// Carried out, and then the connection is closed with no answer.
    ReplyLost,
    /// Answered 409 and not stored, as S3 may do though no object is there.
    Conflict,
    /// The connection is closed, and nothing reaches the store.
    Outage,
    /// Answered 403.
    Denied,
    /// Answered as S3 answers a session token that has run out.
    Expired,
    /// A conditional PUT is stored whether or not the object exists.
    ConditionIgnored,
}

impl Faults {
    pub(super) fn draw(&self, request: &Request, rng: &mut impl Rng) -> Option<Fault> {
        if self.outage {
            return Some(Fault::Outage);
        }
        if self.expired {
            return Some(Fault::Expired);
        }
        if self.deny || (self.deny_writes && matches!(request.kind, Kind::Put | Kind::Delete)) {
            return Some(Fault::Denied);
        }
        if request.kind != Kind::Put {
            return None;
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
            (self.ignore_if_none_match && request.multipart.is_none()).then_some(Fault::ConditionIgnored)
        }
    }
}
