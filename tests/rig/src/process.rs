//! Child processes that never outlive their test.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::wait::{DEFAULT_TIMEOUT, wait_within};

/// A running child. Its output goes to files, so it never blocks on a full pipe.
pub struct Process {
    description: String,
    child: Child,
    input: Option<mpsc::Sender<Vec<u8>>>,
    output: TempDir,
    timeout: Duration,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = TempDir::new().expect("create a directory for output");
        let file = |name| File::create(output.path().join(name)).expect("create an output file");
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let description = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        command.stdin(Stdio::piped()).stdout(file("stdout")).stderr(file("stderr"));
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start `{description}`: {error}"));

        let mut stdin = child.stdin.take().expect("stdin is piped");
        let (input, queued) = mpsc::channel::<Vec<u8>>();
        // A write fails only if the child stopped reading, which its exit status will explain.
        std::thread::spawn(move || queued.iter().try_for_each(|bytes| stdin.write_all(&bytes)));
        Self { description, child, input: Some(input), output, timeout: DEFAULT_TIMEOUT }
    }

    /// Runs `command` to its end with `input` on stdin.
    pub fn run(command: &mut Command, input: impl Into<Vec<u8>>) -> ProcessOutput {
        let process = Self::spawn(command);
        process.write_stdin(input);
        process.finish()
    }

    /// Changes how long a wait on this process may take before it counts as a hang.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Queues bytes for stdin, and returns at once.
    pub fn write_stdin(&self, bytes: impl Into<Vec<u8>>) {
        let _ = self.input.as_ref().expect("stdin is open").send(bytes.into());
    }

    /// Returns what it has printed so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("poll a child").is_none()
    }

    /// Polls until `attempt` returns a value, and fails as soon as the process has exited without that.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut(&Self) -> Option<T>) -> T {
        wait_within(self.timeout, what, || {
            // This is checked before the attempt, so that the attempt sees all that an exited process wrote.
            let running = self.is_running();
            let value = attempt(self);
            assert!(value.is_some() || running, "`{}` exited while we waited until {what}", self.description);
            value
        })
    }

    /// Waits for line `index` (from 0) of stdout to be complete.
    #[track_caller]
    pub fn wait_for_line(&mut self, index: usize) -> String {
        self.wait_for(&format!("it prints line {index}"), |process| {
            Some(process.stdout().split_inclusive('\n').nth(index)?.strip_suffix('\n')?.to_owned())
        })
    }

    /// Closes stdin and waits for the exit.
    pub fn finish(mut self) -> ProcessOutput {
        self.input = None;
        let status = self.wait_for_exit();
        ProcessOutput { command: self.description.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Like [`Self::finish`], and also returns the resources that the process used. Its memory is last sampled up to
    /// one poll before it exits.
    pub fn finish_measured(mut self) -> (ProcessOutput, Usage) {
        self.input = None;
        let mut peak_rss_bytes = 0;
        // Until it is reaped, an exited child still shows its CPU time.
        wait_within(self.timeout, &format!("`{}` exits", self.description), || {
            self.peak_rss_bytes().inspect(|bytes| peak_rss_bytes = *bytes).is_none().then_some(())
        });
        let usage = Usage { cpu_seconds: self.cpu_seconds(), peak_rss_bytes };
        (self.finish(), usage)
    }

    /// Sends SIGKILL, and waits for the exit.
    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("kill a child");
    }

    /// Pauses the process with SIGSTOP while `meanwhile` runs.
    pub fn pause_during<T>(&mut self, meanwhile: impl FnOnce() -> T) -> T {
        assert!(self.is_running(), "`{}` has exited", self.description);
        kill_process(Pid::from_child(&self.child), Signal::STOP).expect("signal a child");
        // Its threads stop one by one, some time after the signal is sent.
        wait_within(self.timeout, &format!("`{}` has stopped", self.description), || {
            self.all_threads_stopped().then_some(())
        });
        let result = meanwhile();
        kill_process(Pid::from_child(&self.child), Signal::CONT).expect("signal a child");
        result
    }

    /// Sends SIGTERM, and returns the exit status.
    pub fn terminate(&mut self) -> ExitStatus {
        // Once a child has been reaped its id may be another process's.
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), Signal::TERM).expect("signal a child");
        }
        self.wait_for_exit()
    }

    /// Returns the resources that it has used since it started. This works only on Linux.
    pub fn usage(&self) -> Usage {
        Usage {
            cpu_seconds: self.cpu_seconds(),
            peak_rss_bytes: self.peak_rss_bytes().expect("the process is running"),
        }
    }

    fn all_threads_stopped(&self) -> bool {
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).expect("read /proc").flatten();
        threads
            .all(|thread| fs::read_to_string(thread.path().join("status")).is_ok_and(|text| text.contains("State:\tT")))
    }

    fn cpu_seconds(&self) -> f64 {
        let stat = self.read_proc("stat");
        // The name in brackets may hold spaces; user and system time are the 12th and 13th fields after it.
        let times = stat.rsplit_once(')').expect("a process name").1.split_whitespace().skip(11).take(2);
        let ticks: u64 = times.map(|field| field.parse::<u64>().expect("a number of ticks")).sum();
        ticks as f64 / rustix::param::clock_ticks_per_second() as f64
    }

    /// Returns `None` once the process has exited.
    fn peak_rss_bytes(&self) -> Option<u64> {
        self.memory_bytes("VmHWM:")
    }

    pub(crate) fn memory_bytes(&self, field: &str) -> Option<u64> {
        let status = self.read_proc("status");
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next())?;
        Some(kib.parse::<u64>().expect("a number of KiB") * 1024)
    }

    fn read_proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).expect("read /proc")
    }

    fn wait_for_exit(&mut self) -> ExitStatus {
        let what = format!("`{}` exits", self.description);
        wait_within(self.timeout, &what, || self.child.try_wait().expect("poll a child"))
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.output.path().join(name)).expect("read a child's output");
        String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("---- stderr of `{}`\n{}", self.description, tail(&self.stderr()));
        }
    }
}

/// The resources that a process has used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// User and system time together.
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
}

/// A process that gets SIGTERM, and not SIGKILL, when it is dropped. Use it for one that has children, which it would
/// leave behind if it were killed.
pub struct TerminateOnDrop(pub Process);

impl Drop for TerminateOnDrop {
    fn drop(&mut self) {
        self.0.terminate();
    }
}

/// How a process ended. Output that is not UTF-8 is converted lossily.
#[must_use]
pub struct ProcessOutput {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl ProcessOutput {
    /// Asserts exit status 0, and returns stdout.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "expected success: {self:?}");
        self.stdout
    }

    /// Asserts exit status `code`, with `text` somewhere in stderr.
    #[track_caller]
    pub fn assert_fails(&self, code: i32, text: &str) {
        let as_expected = self.status.code() == Some(code) && self.stderr.contains(text);
        assert!(as_expected, "expected exit status {code} and {text:?} on stderr: {self:?}");
    }
}

impl std::fmt::Debug for ProcessOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "`{command}` ended with {status}\n---- stdout\n{}\n---- stderr\n{}", tail(stdout), tail(stderr))
    }
}

fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(6000))..]
}
