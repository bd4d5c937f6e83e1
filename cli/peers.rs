//! The flags of `siltlog serve` for the peer channel: where it listens, the address that it advertises, and its secret.

use std::io::Read;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use siltlog_cluster::protocol::handshake::{MIN_SECRET_BYTES, Secret};
use siltlog_metadata::show_address;
use tokio::net::TcpListener;

use crate::values;

#[derive(clap::Args)]
pub struct PeerArgs {
    /// Where other nodes connect. They find the address in the store, so port 0 will do. Beyond loopback, or with
    /// --auth, it needs --peer-secret-file [default: 127.0.0.1:0]
    #[arg(long, env = "SILTLOG_PEER_LISTEN", value_name = "ADDRESS", value_parser = values::address)]
    peer_listen: Option<String>,
    /// The address that other nodes are told to use [default: --peer-listen, with the host of --advertise if that is
    /// 0.0.0.0]
    #[arg(long, env = "SILTLOG_PEER_ADVERTISE", value_name = "HOST:PORT", value_parser = reachable_address)]
    peer_advertise: Option<String>,
    /// A file with the secret that all nodes share, of at least 16 bytes. Keep it out of the store
    #[arg(long, env = "SILTLOG_PEER_SECRET_FILE", hide_env_values = true, value_name = "FILE")]
    peer_secret_file: Option<PathBuf>,
}

/// The peer port, which is open but not served yet.
pub struct PeerListener {
    pub listener: TcpListener,
    /// The address that other nodes are told to use.
    pub address: String,
    /// The host of `address`, unless that is loopback.
    pub external_host: Option<String>,
}

const MAX_SECRET_BYTES: u64 = 4096;

impl PeerArgs {
    /// Returns the secret for the peer handshake, which is empty if no file is given. Returns `None` if the node must
    /// have no peer channel: with logins but no secret, the channel would let anyone on the machine past the logins.
    pub fn secret(&self, has_logins: bool) -> Result<Option<Secret>> {
        let Some(path) = &self.peer_secret_file else {
            let wants_channel = self.peer_listen.is_some() || self.peer_advertise.is_some();
            ensure!(!(has_logins && wants_channel), "with --auth, the peer channel needs --peer-secret-file");
            return Ok((!has_logins).then(Secret::default));
        };
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes));
        // The error leaves out the flag's value, in case the secret itself was given instead of a path.
        read.context("cannot read the --peer-secret-file, which must be a file's path")?;
        Secret::new(&bytes).filter(|_| bytes.len() as u64 <= MAX_SECRET_BYTES).map(Some).ok_or_else(|| {
            anyhow!(
                "the --peer-secret-file {} must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes; make one with \
                 `head -c 32 /dev/urandom | base64`, and give every node the same",
                path.display()
            )
        })
    }

    /// Opens the peer port. Without a secret, it refuses to listen on or advertise anything but loopback.
    pub async fn listen(&self, secret: &Secret, advertised_host: Option<&str>) -> Result<PeerListener> {
        let requested = self.peer_listen.as_deref().unwrap_or("127.0.0.1:0");
        let failure = || format!("cannot listen on {requested} (choose another with --peer-listen)");
        let resolved: Vec<SocketAddr> = tokio::net::lookup_host(requested).await.with_context(failure)?.collect();
        let is_loopback = |address: &SocketAddr| address.ip().is_loopback();
        ensure!(
            !secret.is_none() || resolved.iter().all(is_loopback),
            "whoever reaches --peer-listen {requested} has full authority over the log, so beyond loopback it needs \
             --peer-secret-file"
        );
        let listener = TcpListener::bind(&resolved[..]).await.with_context(failure)?;
        let bound = listener.local_addr()?;
        let address = match (&self.peer_advertise, advertised_host) {
            (Some(address), _) => address.clone(),
            (None, _) if !bound.ip().is_unspecified() => bound.to_string(),
            (None, Some(host)) => show_address(host, bound.port()),
            (None, None) => anyhow::bail!(
                "other nodes cannot connect to {}; name this machine with --advertise, or give --peer-listen one of its \
                 addresses",
                bound.ip()
            ),
        };
        let advertises_loopback = address.parse().is_ok_and(|address| is_loopback(&address));
        ensure!(
            advertises_loopback || !secret.is_none(),
            "without --peer-secret-file, nodes connect only to loopback, and --peer-advertise {address} is not that"
        );
        let external_host = values::host_and_port(&address).ok().filter(|_| !advertises_loopback).map(|(host, _)| host);
        Ok(PeerListener { listener, address, external_host })
    }
}

fn reachable_address(text: &str) -> Result<String, &'static str> {
    match values::host_and_port(text) {
        // `localhost` becomes an IP address, because a node without a secret calls only addresses that are plainly
        // loopback.
        Ok((host, Some(port @ 1..))) => Ok(show_address(if host == "localhost" { "127.0.0.1" } else { &host }, port)),
        _ => Err("write it as HOST:PORT, with a port other than 0"),
    }
}
