//! Prepares a bucket for a log, reviews its settings, and writes each role's IAM policy.
//!
//! Invariant: it changes no setting of a bucket that it refuses, and keeps the rules that are there.

mod bucket;
mod exposure;
mod finding;
mod grants;
mod lifecycle;
mod policy;
mod prepare;
mod trial;
mod versioning;

pub use finding::{CheckStatus, Finding};
pub use policy::{Role, policy};
pub use prepare::{SetupError, SetupOptions, prepare};
pub use versioning::{Versioning, read_versioning};
