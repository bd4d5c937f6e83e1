//! Opens the bucket, and gives the rest of the product the few requests that it needs: metered, under deadlines, with
//! errors that name the object.
//!
//! Invariant: no request goes to an instance metadata address unless the user asked for it.

mod budget;
mod clock;
mod directory;
mod directory_clock;
mod error;
#[cfg(any(test, feature = "faulty"))]
pub mod faulty;
mod hedge;
mod host;
mod listing;
mod location;
mod meter;
mod open;
mod pieces;
mod probe;
mod rename;
mod reserve;
mod retry;
mod s3;
mod store;
mod upload;

pub use budget::{Budget, Grant};
pub use clock::{Baseline, Clock, Now, SavedBaseline, StoreClock};
pub use error::{OpenError, StoreError, StoreErrorKind, describe};
pub use host::{Host, Spawner};
pub use listing::Listed;
pub use location::Location;
pub use meter::{Meter, RequestKind, Usage};
pub use open::{Access, OpenOptions};
pub use pieces::{ObjectVersion, Piece};
pub use probe::{PROBES, ProbeDepth, ProbeError, is_probe};
pub use retry::Backoff;
pub use s3::{AwsSettings, HostOptions};
pub use store::{Created, Store};
pub use upload::{MIN_PART_BYTES, UPLOADS, Upload};
