//! Opens the bucket or directory, and offers the few requests that the other crates need. Every request is metered and
//! has a deadline, and its error names the object. The crate also supplies the clock, randomness and tasks ([`Host`])
//! and byte budgets ([`Budget`]).
//!
//! Invariant: no request goes to an instance metadata address unless the user asked for it.

mod budget;
mod clock;
mod directory;
mod error;
#[cfg(any(test, feature = "faulty"))]
pub mod faulty;
mod hedge;
mod host;
mod listing;
mod location;
mod meter;
mod open;
mod probe;
mod ranges;
mod rename;
mod reserve;
mod retry;
mod s3;
mod store;
mod upload;

pub use budget::{Budget, Grant};
pub use clock::{Clock, ClockBaseline, Now, SavedBaseline, StoreClock};
pub use error::{OpenError, StoreError, StoreErrorKind, describe_error};
pub use host::{Host, Spawner};
pub use listing::ListedObject;
pub use location::Location;
pub use meter::{Meter, RequestKind, RequestUsage};
pub use open::{Access, OpenOptions};
pub use probe::{PROBES, ProbeDepth, ProbeError, is_probe};
pub use ranges::{ObjectVersion, RangeBytes};
pub use retry::Backoff;
pub use s3::{AwsSettings, EndpointOptions};
pub use store::{CreateOutcome, Store};
pub use upload::{MIN_PART_BYTES, UPLOADS, Upload};
