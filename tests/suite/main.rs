//! The `siltlog` binary as its users meet it. One test binary, so that it is linked once and heavy tests take turns.

mod cache;
mod codecs;
mod corruption;
mod faults;
mod flights;
mod tools;

const BINARY: &str = env!("CARGO_BIN_EXE_siltlog");
