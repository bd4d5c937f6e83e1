//! `siltlog serve`: opens the listeners, runs a node behind them, and drains it on a signal.

mod flags;
mod listeners;
mod memory;
mod mirror;
mod run;
mod start;

pub use self::flags::Args;
pub use self::run::run;
