//! Running a command to its end, under a deadline.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// Only a hang should reach this: programs that busy-poll crawl on a loaded machine.
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);

/// How long a late command has to tidy up between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);

/// What a finished command left. `Display` shows all of it.
#[derive(Debug)]
pub struct Output {
    /// The command line.
    pub command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Fails the test, showing everything, unless the command succeeded.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\nended with {}", self.command, self.status)?;
        write!(f, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}

/// Runs a [`Command`] in a process group of its own, which does not outlive the call.
pub trait Run {
    /// Fails the test if the program is missing, or still runs after `deadline`.
    fn run_within(&mut self, deadline: Duration) -> Output;

    /// [`Run::run_within`] the [`DEFAULT_DEADLINE`].
    #[track_caller]
    fn run(&mut self) -> Output {
        self.run_within(DEFAULT_DEADLINE)
    }
}

impl Run for Command {
    #[track_caller]
    fn run_within(&mut self, deadline: Duration) -> Output {
        // Files, since a stray grandchild could hold a pipe open for ever.
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().expect("a temporary file"));
        let command = format!("{self:?}");
        let mut child = self
            .stdin(Stdio::null())
            .stdout(stdout.try_clone().expect("a spare descriptor"))
            .stderr(stderr.try_clone().expect("a spare descriptor"))
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command}: {error}"));
        let leader = Pid::from_raw(child.id().try_into().expect("a process id"));

        let in_time = ends_within(leader, deadline);
        if !in_time {
            let _ = killpg(leader, Signal::SIGTERM);
            ends_within(leader, GRACE);
        }
        let _ = killpg(leader, Signal::SIGKILL);
        let output = Output {
            command,
            status: child.wait().expect("our own child"),
            stdout: text_of(stdout),
            stderr: text_of(stderr),
        };
        assert!(in_time, "still running after {deadline:?}: {output}");
        output
    }
}

/// Leaves the child unreaped, so that its id still names our group and nobody else's.
fn ends_within(child: Pid, limit: Duration) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let start = Instant::now();
    while waitid(Id::Pid(child), flags) == Ok(WaitStatus::StillAlive) {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

fn text_of(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().expect("a regular file");
    file.read_to_end(&mut bytes).expect("a regular file");
    String::from_utf8_lossy(&bytes).into_owned()
}
