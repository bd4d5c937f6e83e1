//! HAProxy in front of the nodes' HTTP ports.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use tempfile::TempDir;

use crate::Process;
use crate::port::unused_address;
use crate::tools::{installed, isolated};

/// Sends every request to one node, and returns 503 while that node is down. It makes no health checks, so the test
/// decides how long a stopped node stays in service. Needs [`crate::Tool::Haproxy`].
pub struct LoadBalancer {
    process: Process,
    home: TempDir,
    address: String,
    /// The index of the node that is in service.
    current: usize,
}

/// With `logasap`, a stream is logged when it begins and not when it ends.
const CONFIG: &str = r#"
global
    log stdout format raw local0
    nbthread 1
    maxconn 256
    stats socket unix@admin.sock level admin
listen nodes
    mode http
    log global
    option logasap
    log-format "%s %ST %HP"
    retries 0
    timeout connect 5m
    timeout client 5m
    timeout server 5m
"#;

impl LoadBalancer {
    /// Starts HAProxy with the first node in service.
    pub fn start(http_addresses: &[String]) -> Self {
        let (home, address) = (TempDir::new().expect("create HAProxy's directory"), unused_address());
        let mut config = format!("{CONFIG}    bind {address}\n");
        for (index, node) in http_addresses.iter().enumerate() {
            config += &format!("    server node{index} {node}{}\n", if index == 0 { "" } else { " disabled" });
        }
        fs::write(home.path().join("haproxy.cfg"), config).expect("write HAProxy's settings");
        let mut command = isolated(installed("bin/haproxy"));
        let mut process = Process::spawn(command.args(["-db", "-f", "haproxy.cfg"]).current_dir(&home));
        process.wait_for("HAProxy listens", |_| TcpStream::connect(&address).ok());
        Self { process, home, address, current: 0 }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Sends new requests to the node with this index instead.
    pub fn switch_to(&mut self, node: usize) {
        let mut socket = UnixStream::connect(self.home.path().join("admin.sock")).expect("reach HAProxy");
        let commands = format!("enable server nodes/node{node}; disable server nodes/node{}\n", self.current);
        let mut error_text = String::new();
        socket.write_all(commands.as_bytes()).expect("write to HAProxy");
        socket.read_to_string(&mut error_text).expect("read from HAProxy");
        assert_eq!(error_text.trim(), "");
        self.current = node;
    }

    /// Returns the node and the status of each response so far to a request for `path`, from HAProxy's own log.
    pub fn responses(&self, path: &str) -> Vec<(usize, u16)> {
        let parse = |line: &str| {
            let (node, status) = line.strip_prefix("node")?.strip_suffix(path)?.trim_end().split_once(' ')?;
            node.parse().ok().zip(status.parse().ok())
        };
        self.process.stdout().lines().filter_map(parse).collect()
    }
}
