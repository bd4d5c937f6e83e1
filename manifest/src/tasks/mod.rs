//! The background tasks that drive the pipeline. They do the I/O and the waiting.

mod audit;
pub(crate) mod committer;
pub(crate) mod follower;
pub(crate) mod forwarder;
pub(crate) mod inbox;
