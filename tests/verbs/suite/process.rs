//! Child processes and the environment. Cases are forked, not executed, which keeps them quick
//! under emulation and under Valgrind.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{env, fmt, mem, panic, ptr, thread};

use hns_verbs::{Context, eventually, pause, timeout};

const PANICKED: i32 = 101;

/// How a child ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Status(i32),
    Signal(i32),
    Hung,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(PANICKED) => f.write_str("wrong result"),
            Self::Status(status) => write!(f, "status {status}"),
            Self::Signal(signal) => write!(f, "signal {signal}"),
            Self::Hung => f.write_str("hung"),
        }
    }
}

/// Ends the process without destructors, whatever its other threads are doing.
pub fn exit(status: i32) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Ends the calling thread alone, without destructors.
pub fn end_thread() -> ! {
    // SAFETY: the system call has no preconditions.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!()
}

/// A panic in any thread ends the process at once: unwinding could wait for a stuck thread.
pub fn exit_on_panic() {
    panic::set_hook(Box::new(|info| {
        crate::cancellation::disable();
        eprintln!("{info}");
        exit(PANICKED);
    }));
}

/// Takes the handler of SIGSEGV, and with it each trapped doorbell, off Rust's alternate stack.
/// If another thread runs while it is there, memcheck misses the next frame and reports each use of it.
pub fn handle_faults_on_the_same_stack() {
    // SAFETY: all zeros is a valid action, and the handler stays the same.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        assert_eq!(libc::sigaction(libc::SIGSEGV, ptr::null(), &mut action), 0);
        action.sa_flags &= !libc::SA_ONSTACK;
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut()), 0);
    }
}

/// Runs `body` in a child, and returns how that ended and what it wrote to stderr.
pub fn isolated(deadline: Duration, body: impl FnOnce()) -> (Ending, String) {
    let mut stderr: File = tempfile::tempfile().expect("a temporary file");
    // SAFETY: callers have no other thread that could hold a lock which the child needs.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "fork failed");
    if child == 0 {
        set_limit(libc::RLIMIT_CORE, 0);
        // SAFETY: these calls change only the settings of this new process.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::dup2(stderr.as_raw_fd(), libc::STDERR_FILENO);
        }
        body();
        exit(0);
    }
    let ending = reap(child, deadline);
    let mut said = Vec::new();
    stderr.rewind().expect("a regular file");
    stderr.read_to_end(&mut said).expect("a regular file");
    (ending, String::from_utf8_lossy(&said).into_owned())
}

fn reap(child: libc::pid_t, deadline: Duration) -> Ending {
    let (start, mut status) = (Instant::now(), 0);
    // SAFETY: the child is ours and not yet reaped, so its id names no other process.
    unsafe {
        while libc::waitpid(child, &mut status, libc::WNOHANG) == 0 {
            if start.elapsed() > deadline {
                libc::kill(child, libc::SIGKILL);
                libc::waitpid(child, &mut status, 0);
                return Ending::Hung;
            }
            pause(Duration::from_millis(2));
        }
    }
    if libc::WIFEXITED(status) {
        Ending::Status(libc::WEXITSTATUS(status))
    } else {
        Ending::Signal(libc::WTERMSIG(status))
    }
}

/// Runs `body` in a child whose only provider settings are `variables`, and returns its stderr.
/// If the child finds a feature absent, so does this case.
/// libibverbs reads its environment once, so the caller must not have opened the device.
#[track_caller]
pub fn with_env(variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    let (ending, said) = isolated(timeout() * 10, || {
        use_settings(variables);
        body();
    });
    let absent = crate::case::Feature::ALL.map(|feature| Ending::Status(feature.exit_status()));
    match ending {
        Ending::Status(status) if absent.contains(&ending) => exit(status),
        _ => assert!(
            ending == Ending::Status(0),
            "{variables:?}: {ending}\n{said}"
        ),
    }
    said
}

/// Makes `variables` the only provider settings. To be called before any thread is started.
pub fn use_settings(variables: &[(&str, &str)]) {
    forget_settings();
    for (name, value) in variables {
        // SAFETY: the process has one thread.
        unsafe { env::set_var(name, value) };
    }
}

/// Takes DCA and logging out of the environment. To be called before any thread is started.
pub fn forget_settings() {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("HNS_DCA") || name.starts_with("VERBS_LOG")) {
        // SAFETY: the process has one thread.
        unsafe { env::remove_var(name) };
    }
}

/// `ibv_fork_init`.
pub fn fork_init() {
    // SAFETY: it has no preconditions.
    assert_eq!(unsafe { hns_verbs::sys::ibv_fork_init() }, 0);
}

/// Ends a forked child by closing a context that it has inherited, with its parent's objects still in it.
pub fn close_and_exit(context: &Context) -> ! {
    // SAFETY: the context is live, and the process ends before any handle is used again.
    exit(unsafe { hns_verbs::sys::ibv_close_device(context.raw()) })
}

/// Sets both limits of one of the `RLIMIT_*` resources.
pub fn set_limit(resource: libc::__rlimit_resource_t, value: u64) {
    let limit = libc::rlimit {
        rlim_cur: value,
        rlim_max: value,
    };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

/// Stops every thread of this process for at least `time`, as Ctrl-Z and `fg` would.
pub fn stop_for(time: Duration) {
    let (id, seconds) = (std::process::id(), time.as_secs_f64());
    let script = format!("kill -STOP {id}; sleep {seconds}; kill -CONT {id}");
    let status = Command::new("sh").args(["-c", &script]).status();
    assert!(status.expect("a shell").success(), "{script}");
}

static HANDLER: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// Sets what [`raise_signal`] runs. A process has one such handler.
pub fn on_signal(handler: impl Fn() + Send + Sync + 'static) {
    extern "C" fn run(_signal: libc::c_int) {
        HANDLER.get().expect("a handler")();
    }
    assert!(HANDLER.set(Box::new(handler)).is_ok(), "a second handler");
    // SAFETY: the signal arrives within `raise`, or within the call that unblocks it. Neither holds
    // a lock of the C library or of Rust's, so the handler may call both.
    unsafe { libc::signal(libc::SIGUSR2, run as *const () as libc::sighandler_t) };
}

/// Interrupts this thread with the handler of [`on_signal`]: now, or once it unblocks the signal.
pub fn raise_signal() {
    // SAFETY: raise has no preconditions.
    assert_eq!(unsafe { libc::raise(libc::SIGUSR2) }, 0);
}

pub fn has_one_thread() -> bool {
    // A directory has two links, and one more for each subdirectory.
    fs::metadata("/proc/self/task").is_ok_and(|tasks| tasks.nlink() == 3)
}

/// The time as the provider reads it.
pub fn coarse_milliseconds() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// What the kernel says of a thread, since this was made.
pub struct ThreadStatus {
    directory: PathBuf,
    earlier_time: Duration,
}

impl ThreadStatus {
    pub fn of_this_thread() -> Self {
        let thread = fs::read_link("/proc/thread-self").expect("/proc is mounted");
        let mut status = Self {
            directory: Path::new("/proc").join(thread),
            earlier_time: Duration::ZERO,
        };
        status.earlier_time = status.processor_time();
        status
    }

    /// One of the thread's files, which is empty once the thread has ended.
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(name)).unwrap_or_default()
    }

    /// Whether it is in a sleep or a futex wait. A thread that spins, yields or waits for the device
    /// is not, however seldom it gets a processor.
    pub fn is_asleep(&self) -> bool {
        let call = self.read("syscall");
        let number = call.split(' ').next().and_then(|word| word.parse().ok());
        matches!(
            number,
            Some(libc::SYS_futex | libc::SYS_nanosleep | libc::SYS_clock_nanosleep)
        )
    }

    /// Whether it has run for far longer than a verb takes.
    pub fn has_spun(&self) -> bool {
        self.processor_time() > Duration::from_millis(100)
    }

    /// Whether it waits for a lock. Ours sleep after a while, and the C provider's spin.
    pub fn is_blocked(&self) -> bool {
        self.is_asleep() || self.has_spun()
    }

    fn processor_time(&self) -> Duration {
        const TICK: Duration = Duration::from_millis(10);
        // These are fields 14 and 15 of proc_pid_stat(5). The second is a name, and may hold spaces.
        let stat = self.read("stat");
        let after_name = stat.rsplit(") ").next().unwrap_or_default();
        let times = after_name.split(' ').skip(14 - 3).take(2);
        (TICK * times.flat_map(str::parse::<u32>).sum()).saturating_sub(self.earlier_time)
    }
}

/// Starts `body` on a thread, and returns when that waits for a lock or has finished.
pub fn spawn_until_blocked<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    body: impl FnOnce() -> T + Send + 'scope,
) -> thread::ScopedJoinHandle<'scope, T> {
    let (sender, receiver) = mpsc::channel();
    let handle = scope.spawn(move || {
        sender.send(ThreadStatus::of_this_thread()).unwrap();
        body()
    });
    let status = receiver.recv().unwrap();
    eventually("a thread to block or finish", || {
        (handle.is_finished() || status.is_blocked()).then_some(())
    });
    handle
}

/// Fails the case unless the result is dropped in time. For calls that may spin for ever.
pub fn watchdog(what: &'static str) -> Sender<()> {
    let (guard, dropped) = mpsc::channel();
    thread::spawn(move || {
        let late = dropped.recv_timeout(timeout()) == Err(RecvTimeoutError::Timeout);
        assert!(!late, "deadlock: {what}");
    });
    guard
}

/// How [`limit_time`] ends a process that has used up its processor time.
pub const SPUN: Ending = Ending::Signal(libc::SIGPROF);
/// How it ends one that has run out of time otherwise.
pub const SLEPT: Ending = Ending::Signal(libc::SIGALRM);

/// Ends the process unless this is called again in time. The processor's time shows a spinning
/// thread soon, however busy the machine is.
pub fn limit_time(processor: Duration, clock: Duration) {
    let timeval = |time: Duration| libc::timeval {
        tv_sec: time.as_secs() as libc::time_t,
        tv_usec: time.subsec_micros().into(),
    };
    for (timer, time) in [(libc::ITIMER_PROF, processor), (libc::ITIMER_REAL, clock)] {
        let once = libc::itimerval {
            it_interval: timeval(Duration::ZERO),
            it_value: timeval(time),
        };
        // SAFETY: the new value is ours, and the old one is not asked for.
        let code = unsafe { libc::syscall(libc::SYS_setitimer, timer, &once, 0_usize) };
        assert_eq!(code, 0, "setitimer");
    }
}

/// The first word of a line of `/proc/self/status`.
pub fn status_field(name: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let after_name = |line| str::strip_prefix(line, name)?.strip_prefix(':');
    let value = status.lines().find_map(after_name).expect(name);
    value.split_whitespace().next().expect(name).to_owned()
}
