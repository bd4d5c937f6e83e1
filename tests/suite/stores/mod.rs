//! Tests Siltlog against the behaviour of real buckets, credentials and disks.

mod buckets;
mod credentials;
mod directories;
mod full_disk;
mod probe;

use std::net::TcpStream;

use siltlog_rig::{ACCESS_KEY, Process, SECRET_KEY, Siltlog, Store, unused_host};

use crate::BINARY;

/// A MinIO with other drives or settings than the rig's. It starts with no bucket.
struct CustomMinio {
    siltlog: Siltlog,
    address: String,
    _process: Process,
    _home: Store,
}

impl CustomMinio {
    /// Starts MinIO after running the script `prepare` in its directory. If that creates `certs/public.crt`, MinIO uses
    /// TLS.
    fn start(drives: &str, env: &[(&str, &str)], prepare: &str) -> Self {
        let home = Store::directory();
        let shell = Siltlog::new(BINARY, &home);
        shell.run_script(prepare).success();
        let has_tls = home.scratch().join("certs/public.crt").exists();
        // The rig's certificates are for 127.0.0.1 alone.
        let address = match has_tls {
            true => std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string(),
            false => format!("{}:9000", unused_host()),
        };
        let mut command =
            shell.program("minio", &["server", drives, "--quiet", "--address", &address, "--certs-dir", "certs"]);
        command.envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)]);
        // `MINIO_CI_CD` lets the drives be folders on the root disk.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "1")]);
        let mut process = Process::spawn(command.envs(env.iter().copied()));
        let url = format!("{}://{address}", if has_tls { "https" } else { "http" });
        let trust = if has_tls { "--cacert certs/authority.pem" } else { "" };
        let is_up = || shell.run_script(&format!("curl -q -sf {trust} {url}/minio/health/cluster")).status.success();
        process.wait_for("MinIO is up", |_| TcpStream::connect(&address).ok().filter(|_| is_up()));
        let siltlog = shell
            .with_env("AWS_ENDPOINT_URL", &url)
            .with_env("SILTLOG_STORE", "s3://bucket/logs/main")
            .with_env("MC_HOST_minio", &format!("http://{ACCESS_KEY}:{SECRET_KEY}@{address}"));
        Self { siltlog, address, _process: process, _home: home }
    }
}

/// Starts `serve` on free ports, and does not wait for it to listen.
fn spawn_node(siltlog: &Siltlog, flags: &[&str]) -> Process {
    let mut command = siltlog.command(&["serve", "--kafka-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]);
    Process::spawn(command.args(flags))
}
