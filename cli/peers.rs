//! A server's flags for the peer channel, and how it describes itself to the others.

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
    /// Where other nodes connect. They find it in the store, so port 0 will do. Beyond loopback, and with --auth, it
    /// needs a secret [default: 127.0.0.1:0]
    #[arg(long, env = "SILTLOG_PEER_LISTEN", value_name = "ADDRESS", value_parser = values::address)]
    peer_listen: Option<String>,
    /// The address that other nodes are told to use [default: --peer-listen, with the host of --advertise if that is 0.0.0.0]
    #[arg(long, env = "SILTLOG_PEER_ADVERTISE", value_name = "HOST:PORT", value_parser = reachable_address)]
    peer_advertise: Option<String>,
    /// A file with the secret that all nodes share, of at least 16 bytes. Keep it out of the store
    #[arg(long, env = "SILTLOG_PEER_SECRET_FILE", hide_env_values = true, value_name = "FILE")]
    peer_secret_file: Option<PathBuf>,
}

/// A peer channel that listens, and does not answer yet.
pub struct PeerListener {
    pub listener: TcpListener,
    /// As the others are told it.
    pub address: String,
    /// The host in that address, unless it is loopback.
    pub outside_host: Option<String>,
}

const MAX_SECRET_BYTES: u64 = 4096;

impl PeerArgs {
    /// `None` if there is to be no peer channel: without a secret it would let anyone on the machine past the logins.
    pub fn secret(&self, has_logins: bool) -> Result<Option<Secret>> {
        let Some(path) = &self.peer_secret_file else {
            let wants_channel = self.peer_listen.is_some() || self.peer_advertise.is_some();
            ensure!(!(has_logins && wants_channel), "with --auth, the peer channel needs --peer-secret-file");
            return Ok((!has_logins).then(Secret::default));
        };
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes));
        // Not with its name, which may be the secret itself.
        read.context("cannot read the --peer-secret-file, which must be a file's path")?;
        Secret::new(&bytes).filter(|_| bytes.len() as u64 <= MAX_SECRET_BYTES).map(Some).ok_or_else(|| {
            anyhow!(
                "the --peer-secret-file {} must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes; make one with \
                 `head -c 32 /dev/urandom | base64`, and give every node the same",
                path.display()
            )
        })
    }

    pub async fn listen(&self, secret: &Secret, advertised_host: Option<&str>) -> Result<PeerListener> {
        let asked = self.peer_listen.as_deref().unwrap_or("127.0.0.1:0");
        let failure = || format!("cannot listen on {asked} (choose another with --peer-listen)");
        let wanted: Vec<SocketAddr> = tokio::net::lookup_host(asked).await.with_context(failure)?.collect();
        let is_loopback = |address: &SocketAddr| address.ip().is_loopback();
        ensure!(
            !secret.is_none() || wanted.iter().all(is_loopback),
            "whoever reaches --peer-listen {asked} has full authority over the log, so beyond loopback it needs \
             --peer-secret-file"
        );
        let listener = TcpListener::bind(&wanted[..]).await.with_context(failure)?;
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
        let is_inside = address.parse().is_ok_and(|address| is_loopback(&address));
        ensure!(
            is_inside || !secret.is_none(),
            "without --peer-secret-file, nodes connect only to loopback, and --peer-advertise {address} is not that"
        );
        let outside_host = values::host_and_port(&address).ok().filter(|_| !is_inside).map(|(host, _)| host);
        Ok(PeerListener { listener, address, outside_host })
    }
}

fn reachable_address(text: &str) -> Result<String, &'static str> {
    match values::host_and_port(text) {
        // Without a secret, only an address that is plainly loopback is called.
        Ok((host, Some(port @ 1..))) => Ok(show_address(if host == "localhost" { "127.0.0.1" } else { &host }, port)),
        _ => Err("write it as HOST:PORT, with a port other than 0"),
    }
}
