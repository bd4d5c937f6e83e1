//! A running `siltlog serve`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use tempfile::TempDir;

use crate::port::unused_address;
use crate::{Http, Process, ProcessOutput, Siltlog, Usage, wait_until};

/// A `siltlog serve` process that can be restarted at the same Kafka address. On S3 it gets a cache directory of its
/// own, unless its flags name one. On a directory it gets none.
pub struct Node {
    process: Process,
    /// The processes from before each restart, which are kept so that a failure shows their logs too.
    earlier_processes: Vec<Process>,
    launcher: Launcher,
    http_address: String,
}

impl Node {
    pub(crate) fn start(siltlog: &Siltlog, flags: &[&str]) -> Self {
        let mut launcher = Launcher::new(siltlog, flags);
        let (process, http_address) = launcher.listen();
        Self { process, earlier_processes: Vec::new(), launcher, http_address }
    }

    /// Runs a node that is expected to exit without ever listening.
    pub(crate) fn run_until_refused(siltlog: &Siltlog, flags: &[&str]) -> ProcessOutput {
        let mut launcher = Launcher::new(siltlog, flags);
        let mut process = Process::spawn(&mut launcher.command);
        wait_until("the node exits", || {
            assert_eq!(process.stdout(), "", "the node started");
            !process.is_running()
        });
        process.finish()
    }

    /// The `host:port` of the Kafka listener, which stays the same across restarts.
    pub fn address(&self) -> &str {
        &self.launcher.kafka_address
    }

    pub fn http(&self) -> Http {
        Http::new(self.http_address())
    }

    pub fn http_address(&self) -> &str {
        &self.http_address
    }

    /// Returns what the current process has written to stderr.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    pub fn usage(&self) -> Usage {
        self.process.usage()
    }

    /// Returns the node's resident memory now. [`Self::usage`] has the peak.
    pub fn rss_bytes(&self) -> u64 {
        self.process.memory_bytes("VmRSS:").expect("the node is running")
    }

    /// Returns a path through which the test reaches what the node sees at `path`, in the node's own mount namespace.
    pub fn path_in_namespace(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.process.id(), path.display()).into()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.is_running()
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Pauses the node with SIGSTOP while `meanwhile` runs.
    pub fn pause_during<T>(&mut self, meanwhile: impl FnOnce() -> T) -> T {
        self.process.pause_during(meanwhile)
    }

    /// Sends SIGTERM, and returns the exit status.
    pub fn terminate(&mut self) -> ExitStatus {
        self.process.terminate()
    }

    /// Starts a stopped node again, with the same flags, Kafka port and cache directory.
    pub fn restart(&mut self) {
        assert!(!self.is_running(), "kill or terminate the node first");
        let (process, http_address) = self.launcher.listen();
        self.earlier_processes.push(std::mem::replace(&mut self.process, process));
        self.http_address = http_address;
    }

    /// The cache directory that the rig gave it.
    pub fn cache_dir(&self) -> &Path {
        self.launcher.cache.path()
    }

    /// Every file in [`Self::cache_dir`], at any depth.
    pub fn cache_files(&self) -> Vec<PathBuf> {
        let (mut files, mut folders) = (Vec::new(), vec![self.cache_dir().to_owned()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).expect("list the cache") {
                let path = entry.expect("list the cache").path();
                if path.is_dir() { folders.push(path) } else { files.push(path) }
            }
        }
        files
    }

    /// Empties the cache directory of a stopped node.
    pub fn wipe_cache(&mut self) {
        assert!(!self.is_running(), "kill or terminate the node first");
        fs::remove_dir_all(self.cache_dir()).and_then(|()| fs::create_dir(self.cache_dir())).expect("wipe the cache");
    }
}

/// What stays the same when a node is restarted.
struct Launcher {
    command: Command,
    kafka_address: String,
    cache: TempDir,
}

impl Launcher {
    fn new(siltlog: &Siltlog, flags: &[&str]) -> Self {
        let (kafka_address, cache) = (unused_address(), TempDir::new().expect("create a cache directory"));
        let mut command = siltlog.command(&["serve", "--store", &siltlog.store_url]);
        command.args(["--kafka-listen", &kafka_address, "--http-listen", "127.0.0.1:0"]).args(flags);
        if siltlog.store_url.starts_with("s3://") && !flags.iter().any(|flag| flag.starts_with("--cache-dir")) {
            command.arg("--cache-dir").arg(cache.path());
        }
        Self { command, kafka_address, cache }
    }

    /// Starts the process, waits until it listens, and returns it with its HTTP address.
    fn listen(&mut self) -> (Process, String) {
        let mut process = Process::spawn(&mut self.command);
        assert_eq!(process.wait_for_line(0), format!("kafka listening on {}", self.kafka_address));
        let line = process.wait_for_line(1);
        (process, line.strip_prefix("http listening on ").expect("the HTTP address on the second line").to_owned())
    }
}
