//! Prepares a bucket for a log, reviews its settings, and writes each role's IAM policy.
//!
//! Invariant: it adds to a bucket's settings and takes nothing from them, so it is safe to run twice.

mod bucket;
mod exposure;
mod finding;
mod lifecycle;
mod policy;
mod review;
mod trial;

pub use finding::{Finding, Verdict};
pub use policy::{Role, policy};
pub use review::{Options, SetupError, prepare};
