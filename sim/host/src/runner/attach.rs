//! The directory through which `--attach` finds `--serve`. It holds a lock, and a link to the simulator's
//! own directory, whose path suits a socket and a list whatever this one's is.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::geteuid;

use super::{Tally, control};

const LINK: &str = "hns-sim";
/// The server may have been started in the background just before.
const START_TIME: Duration = Duration::from_secs(10);

/// A server's hold on the directory.
pub struct Offer {
    link: PathBuf,
    _lock: Flock<File>,
}

impl Offer {
    pub fn make(place: &Path, sim_directory: &Path) -> Result<Self> {
        let failure = || format!("cannot serve in {}", place.display());
        let directory = fs::create_dir_all(place).and_then(|()| File::open(place));
        let lock = Flock::lock(
            directory.with_context(failure)?,
            FlockArg::LockExclusiveNonblock,
        )
        .map_err(|_| anyhow!("another hns-sim serves in {}", place.display()))?;
        let link = place.join(LINK);
        // One that was killed has left its link.
        if link.is_symlink() {
            fs::remove_file(&link).with_context(failure)?;
        }
        symlink(sim_directory, &link).with_context(|| format!("cannot make {}", link.display()))?;
        Ok(Self { link, _lock: lock })
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.link);
    }
}

/// A connection to a server. What that says appears on our standard error, and we end if it does.
pub struct Attachment {
    pub sim_directory: PathBuf,
    pub server: i32,
    before: Tally,
    stream: UnixStream,
    leaving: Arc<AtomicBool>,
    echo: JoinHandle<()>,
}

fn connect(sim_directory: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(sim_directory.join(control::SOCKET))
}

fn tally(sim_directory: &Path) -> Result<Tally> {
    let (mut stream, mut answers) = (connect(sim_directory)?, String::new());
    stream.write_all(b"complaints\ncounts\n")?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut answers)?;
    let count = |name| {
        answers
            .split_whitespace()
            .find_map(|word| word.strip_prefix(name)?.parse().ok())
    };
    let tally = || {
        Some(Tally {
            violations: count("complaints=")?,
            opens: count("opens=")?,
            posts: count("posts=")?,
        })
    };
    tally().context("the simulator has gone")
}

fn is_locked(place: &Path) -> bool {
    File::open(place)
        .is_ok_and(|directory| Flock::lock(directory, FlockArg::LockSharedNonblock).is_err())
}

/// Waits for the server in `place`. Returns a connection to it, and its own directory.
pub fn find(place: &Path) -> Result<(UnixStream, PathBuf)> {
    let start = Instant::now();
    loop {
        match fs::read_link(place.join(LINK))
            .and_then(|sim_directory| Ok((connect(&sim_directory)?, sim_directory)))
        {
            Err(error)
                if error.kind() != io::ErrorKind::PermissionDenied
                    && start.elapsed() < START_TIME =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            // The server holds the lock, but its link leads nowhere here.
            Err(_)
                if fs::read_link(place.join(LINK)).is_ok_and(|target| !target.exists())
                    && is_locked(place) =>
            {
                bail!(
                    "the simulator in {} has its files in a temporary directory that is not shared with this \
                 process: start it with TMPDIR set to a directory that both see at one path",
                    place.display()
                )
            }
            found => {
                return found.with_context(|| {
                    format!("no `hns-sim --serve` of yours runs in {}", place.display())
                });
            }
        }
    }
}

impl Attachment {
    pub fn make((mut stream, sim_directory): (UnixStream, PathBuf)) -> Result<Self> {
        // A server gets at its programs' memory.
        let server = getsockopt(&stream, PeerCredentials)?;
        ensure!(
            server.uid() == geteuid().as_raw(),
            "that simulator is another user's"
        );

        stream.write_all(b"attach\nlog\n")?;
        let mut lines = BufReader::new(stream.try_clone()?)
            .lines()
            .map_while(Result::ok);
        let answer = lines.next().context("the simulator has gone")?;
        ensure!(answer == "ok", "{}", answer.trim_start_matches("error "));
        lines
            .find(|line| line == "ok")
            .context("the simulator has gone")?;
        let leaving = Arc::new(AtomicBool::new(false));
        let expected = Arc::clone(&leaving);
        let echo = thread::spawn(move || {
            lines.for_each(|line| _ = writeln!(io::stderr(), "{line}"));
            if !expected.load(Relaxed) {
                crate::abandon("the simulator has gone, so the command is ended");
            }
        });
        Ok(Self {
            before: tally(&sim_directory)?,
            sim_directory,
            server: server.pid(),
            stream,
            leaving,
            echo,
        })
    }

    /// Returns what has happened meanwhile.
    pub fn leave(self) -> Result<Tally> {
        let now = tally(&self.sim_directory).context("the simulator has gone")?;
        self.leaving.store(true, Relaxed);
        self.stream.shutdown(Shutdown::Write)?;
        _ = self.echo.join();
        Ok(Tally {
            violations: now.violations - self.before.violations,
            opens: now.opens - self.before.opens,
            posts: now.posts - self.before.posts,
        })
    }
}
