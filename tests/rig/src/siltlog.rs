//! The `siltlog` binary, pointed at one store.

use std::collections::BTreeMap;
use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::Value;

use crate::tools::{installed, isolated};
use crate::{Node, Process, ProcessOutput, Proxy, Store, wait_until};

/// Starts commands and nodes. Their home and working directory is the store's scratch directory.
#[derive(Clone)]
pub struct Siltlog {
    binary: PathBuf,
    home: PathBuf,
    env: BTreeMap<String, String>,
    pub(crate) store_url: String,
    /// A folder, and the size of the file system that is mounted there for each process.
    disk: Option<(PathBuf, usize)>,
    file_limit: Option<usize>,
}

impl Siltlog {
    pub fn new(binary: impl Into<PathBuf>, store: &Store) -> Self {
        Self {
            binary: std::path::absolute(binary.into()).expect("a path to the binary"),
            home: store.scratch().to_owned(),
            env: store.env().into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            store_url: store.url().to_owned(),
            disk: None,
            file_limit: None,
        }
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Limits each process to `count` open files. The process cannot raise the limit.
    pub fn with_file_limit(self, count: usize) -> Self {
        Self { file_limit: Some(count), ..self }
    }

    /// Gives each process an empty disk of its own at `folder`. The test can reach it with [`Node::path_in_namespace`].
    pub fn with_disk(self, folder: &Path, size_bytes: usize) -> Self {
        std::fs::create_dir_all(folder).expect("create a mount point");
        Self { disk: Some((folder.to_owned(), size_bytes)), ..self }
    }

    /// Returns a copy whose processes reach the store through `proxy`.
    pub fn through_proxy(&self, proxy: &Proxy) -> Self {
        self.clone().with_env("AWS_ENDPOINT_URL", &format!("http://{}", proxy.address()))
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    /// Returns a `siltlog` command. The store is named by `SILTLOG_STORE`, so a `--store` among `args` overrides it.
    pub fn command(&self, args: &[&str]) -> Command {
        let on_disk = self.disk.as_ref().map(|(folder, size_bytes)| on_disk(folder, *size_bytes, &self.binary));
        let limited = self.file_limit.map(|count| {
            let mut command = isolated("sh");
            command.args(["-c", &format!(r#"ulimit -n {count} && exec "$0" "$@""#)]).arg(&self.binary);
            command
        });
        self.configure(on_disk.or(limited).unwrap_or_else(|| isolated(&self.binary)), args)
    }

    /// Runs shell commands that find `siltlog` and the tools on their path. The first failure ends them.
    pub fn run_script(&self, script: &str) -> ProcessOutput {
        Process::run(&mut self.program("bash", &["-euo", "pipefail", "-c", script]), [])
    }

    /// Returns a command for another program, with the same variables, and with `siltlog` and the tools on its path.
    pub fn program(&self, program: &str, args: &[&str]) -> Command {
        let binaries = self.binary.parent().expect("the binary is in a folder").to_owned();
        let (ours, inherited) = ([binaries, installed("bin"), installed("venv/bin")], env::var_os("PATH"));
        let path = env::join_paths(ours.into_iter().chain(env::split_paths(&inherited.unwrap_or_default())));
        let mut command = self.configure(isolated(program), args);
        command.env("PATH", path.expect("a path"));
        command
    }

    /// Runs a command `count` times. Every third run finishes. The others are killed at a random point within the time
    /// that the last finished run took.
    pub fn kill_at_random(&self, args: &[&str], count: usize, seed: u64) {
        let (mut rng, mut full_duration) = (StdRng::seed_from_u64(seed), Duration::ZERO);
        for number in 0..count {
            let (mut process, began) = (Process::spawn(&mut self.command(args)), Instant::now());
            if number % 3 == 0 {
                process.finish().success();
                full_duration = began.elapsed();
            } else {
                let end = full_duration.mul_f64(rng.random());
                wait_until("its time is up", || began.elapsed() >= end);
                process.kill();
            }
        }
    }

    fn configure(&self, mut command: Command, args: &[&str]) -> Command {
        command.args(args).current_dir(&self.home).env("HOME", &self.home).env_remove("XDG_CACHE_HOME");
        command.env("SILTLOG_STORE", &self.store_url).envs(&self.env);
        command
    }

    /// Runs a one-off command with nothing on stdin.
    pub fn run(&self, args: &[&str]) -> ProcessOutput {
        self.run_with_input(args, [])
    }

    pub fn run_with_input(&self, args: &[&str], input: impl Into<Vec<u8>>) -> ProcessOutput {
        Process::run(&mut self.command(args), input)
    }

    pub fn create_topic(&self, name: &str, partitions: u32) {
        self.run(&["topic", "create", name, "-p", &partitions.to_string()]).success();
    }

    /// Starts `serve` with extra `flags`, and waits until it listens.
    pub fn serve(&self, flags: &[&str]) -> Node {
        Node::start(self, flags)
    }

    /// Starts a node that is only a compactor, and so has no Kafka listener, and waits until it is up.
    pub fn serve_compactor(&self, flags: &[&str]) -> Process {
        let mut command = self.command(&["serve", "--roles", "compactor", "--http-listen", "127.0.0.1:0"]);
        let mut compactor = Process::spawn(command.args(flags));
        assert!(compactor.wait_for_line(0).starts_with("http listening on "));
        compactor
    }

    /// The Kafka addresses of the writers that `inspect` shows, sorted.
    pub fn writers(&self) -> Vec<String> {
        self.writers_where(|_| true)
    }

    /// The Kafka address of the sequencer that `inspect` shows.
    pub fn sequencer(&self) -> Option<String> {
        self.writers_where(|writer| writer["is_sequencer"] == true).pop()
    }

    fn writers_where(&self, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        let report: Value = serde_json::from_str(&self.run(&["inspect"]).success()).expect("a report in JSON");
        let writers = report["writers"].as_array().expect("a list").iter().filter(|writer| is_wanted(writer));
        let mut addresses =
            Vec::from_iter(writers.map(|writer| writer["kafka_address"].as_str().expect("text").to_owned()));
        addresses.sort();
        addresses
    }

    /// Runs a `serve` that is expected to exit by itself, and fails if it listens instead.
    pub fn serve_until_refused(&self, flags: &[&str]) -> ProcessOutput {
        Node::run_until_refused(self, flags)
    }
}

/// Runs `program` in namespaces of its own, so that it needs no privilege and its mount ends with it.
fn on_disk(folder: &Path, size_bytes: usize, program: &Path) -> Command {
    let (mut command, script) =
        (isolated("unshare"), format!(r#"mount -t tmpfs -o size={size_bytes} disk "$0" && exec "$@""#));
    command.args(["--map-root-user", "--mount", "sh", "-c", &script]).args([folder, program]);
    command
}

/// Returns whether the calling test must return early, because this kernel lets no process mount a disk of its own. If
/// so, it prints a notice.
#[must_use]
pub fn skipped_without_disks() -> bool {
    let folder = tempfile::TempDir::new().expect("create a mount point");
    let works = on_disk(folder.path(), 4096, Path::new("true")).output().is_ok_and(|output| output.status.success());
    if !works {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        writeln!(std::io::stderr(), "\n*** SKIPPED {test}: `unshare --map-root-user --mount` is refused ***")
            .expect("write");
    }
    !works
}
