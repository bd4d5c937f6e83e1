//! The records tab of the console.
