//! The doors. Only this crate knows a wire protocol, and it holds no log logic.
//!
//! Invariant: whatever bytes a client sends, they cost at most its own connection.

pub mod http;
pub mod kafka;
pub mod peer;
mod placement;

use std::sync::Arc;

use siltlog_admin::Admin;
use siltlog_groups::Coordinator;
use siltlog_manifest::Manifest;
use siltlog_manifest::state::Member;
use siltlog_reader::Reader;
use siltlog_writer::Writer;

/// What stands behind the doors.
#[derive(Clone)]
pub struct Node {
    pub manifest: Manifest,
    pub admin: Admin,
    pub writer: Writer,
    pub reader: Reader,
    pub groups: Coordinator,
    /// Its roles and addresses.
    pub me: Arc<Member>,
    pub channel: peer::Channel,
}
