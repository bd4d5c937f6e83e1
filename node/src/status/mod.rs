//! Nodes tell each other their roles and what they have asked of the store, so that each can list them all and show the
//! same bill. None of this is stored, and only reports depend on it.
//!
//! Every two seconds a node exchanges news with the node that has the lowest id among those that answer it. That node
//! hears from everyone, and everyone keeps a whole copy, so any node can take its place.

mod own_counts;
mod replica;
mod reporter;
pub(crate) mod statuses;
mod table;

pub use statuses::requests_of;
