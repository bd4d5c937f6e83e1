//! The peer protocol: everything that one node says to another.
//!
//! A connection opens with the [`handshake`]. It then carries calls and their answers, one at a time, each in a frame
//! that names its [`PeerApi`]. Nodes of different releases run side by side during an upgrade, so no tag here may
//! change.

pub mod fetch;
mod frame;
pub mod groups;
pub mod handover;
pub mod handshake;
pub(crate) mod membership;
pub mod status;

pub use frame::{PeerApi, read_frame};
