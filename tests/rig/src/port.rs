//! Ports for servers that must come back at the same address.

use std::net::TcpListener;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

/// These ports are below the kernel's ephemeral range, in which any connection could take a port while its server is
/// down.
const PORTS: Range<u32> = 20_000..32_000;

/// Returns a loopback address that is free now, and that this process has not given out before.
pub fn unused_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    // Test processes that run side by side start far apart.
    let first = std::process::id() % 1000 * 499;
    PORTS
        .map(|_| PORTS.start + (first + TAKEN.fetch_add(1, Ordering::Relaxed)) % (PORTS.end - PORTS.start))
        .map(|port| format!("127.0.0.1:{port}"))
        .find(|address| TcpListener::bind(address).is_ok())
        .expect("a free port on loopback")
}

/// Returns a loopback IP address for the caller alone, for programs whose ports are fixed.
pub fn unused_host() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let (process, number) = (std::process::id(), TAKEN.fetch_add(1, Ordering::Relaxed));
    format!("127.{}.{}.{}", 1 + process % 250, process / 250 % 250, 1 + number % 250)
}
