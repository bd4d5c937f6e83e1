//! What is waiting to be committed, and the decisions about when and by which route it goes.
//!
//! Nothing here does I/O, reads the clock or awaits. Whatever depends on the time takes `now` as an argument.

pub(crate) mod activity;
pub(crate) mod deferred;
pub(crate) mod draft;
pub(crate) mod forwarded;
pub(crate) mod inbox;
pub(crate) mod ordering;
pub(crate) mod pacing;
pub(crate) mod pending;
pub(crate) mod queue;
pub(crate) mod route;
