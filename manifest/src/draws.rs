//! Requests that need a random number, which `state` never draws.

use siltlog_store::Host;

use crate::state::transactions::request::{Step, TransactionRequest};
use crate::state::transactions::{Incarnation, Transactor};

impl Incarnation {
    /// One of 2^62, so that drawing it costs no commit.
    pub fn draw_id(host: &Host) -> i64 {
        (host.random() >> 66) as i64
    }
}

impl Transactor {
    /// The request that aborts its open transaction, and no later one.
    pub fn abort_request(&self, host: &Host) -> Option<TransactionRequest> {
        let (_, began_in) = self.began.filter(|_| self.is_open())?;
        Some(TransactionRequest {
            id: self.id.to_string(),
            producer: Some(self.standing.producer),
            seen: began_in,
            spare_producer_id: Incarnation::draw_id(host),
            step: Some(Step::Abort(began_in)),
        })
    }
}
