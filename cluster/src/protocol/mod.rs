//! The messages that nodes send each other.

pub(crate) mod membership;
