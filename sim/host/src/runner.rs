//! A run of the simulator, from the probe to the exit status, and a command's run on it.

mod attach;
#[allow(unsafe_code)]
mod children;
mod control;
mod directory;
mod environment;
mod plain_doorbells;
mod scheduler;
mod server;
mod sysfs;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use hns_sim_protocol::SERVER_VARIABLE;
use nix::unistd::{SysconfVar, sysconf};

use crate::machine::Machine;
use crate::options::{Options, name_of};
use crate::{log, port};
use attach::{Attachment, Offer};
use children::{Children, Outcome};
use directory::Directory;
use server::Server;

fn start(options: &Options) -> Result<(Arc<Server>, Directory)> {
    ensure!(
        std::fs::read_link("/proc/self")
            .is_ok_and(|own| own.as_os_str() == &*std::process::id().to_string()),
        "/proc is not that of this PID namespace: mount it, as `unshare --mount-proc` does"
    );
    let page_size = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
    let machines = Machine::boot_all(options.models()?, &options.settings(page_size as u64))
        .context("the driver's probe failed")?;
    let directory = Directory::create(&machines, page_size as u64, options.serve.is_some())?;
    let server = Arc::new(Server::new(machines, options, &directory)?);
    server.start()?;
    control::start(&server, directory.path())?;
    Ok((server, directory))
}

fn describe(options: &Options) -> String {
    let chip = name_of(&options.chip);
    match options.cards {
        1 => format!("hns_0 is a modelled {chip}"),
        cards => format!(
            "hns_0 to {} are each a modelled {chip}",
            port::device_name(cards - 1)
        ),
    }
}

fn command(options: &Options, sim_directory: &Path) -> Result<Command> {
    let (program, arguments) = options
        .command
        .split_first()
        .context("no command was given")?;
    let mut command = Command::new(program);
    command.args(arguments);
    environment::prepare(&mut command, sim_directory, options.provider())?;
    Ok(command)
}

/// What has happened while a command ran.
struct Tally {
    violations: u64,
    opens: u64,
    posts: u64,
}

impl Tally {
    fn of(server: &Server) -> Self {
        Self {
            violations: server.finish(),
            opens: server.opens.load(Relaxed),
            posts: server.posts.load(Relaxed),
        }
    }
}

fn exit(options: &Options, tally: Tally, outcome: Outcome) -> Result<ExitCode> {
    if tally.opens == 0 {
        log::say("no process has opened the card");
    }
    Ok(match (tally.violations, outcome) {
        (0, Outcome::Exited(0)) if options.require_traffic && tally.posts == 0 => {
            anyhow::bail!("no send request has reached a card, and --require-traffic asks for one")
        }
        (0, Outcome::Exited(status)) => status.into(),
        (0, Outcome::Killed(signal)) => children::die_of(signal),
        (violations, _) => anyhow::bail!("the model reported {violations} violation(s)"),
    })
}

/// Runs the command on a simulator of its own.
pub fn run(options: &Options) -> Result<ExitCode> {
    let children = Children::found()?;
    let (server, directory) = start(options)?;
    let command = command(options, directory.path())?;
    log::say(format_args!(
        "{}, with the {} provider",
        describe(options),
        name_of(&options.provider())
    ));
    let outcome = children.run(command);
    drop(directory);
    exit(options, Tally::of(&server), outcome?)
}

/// Keeps a simulator running for [`attach`], until a signal ends it.
pub fn serve(options: &Options, place: &Path) -> Result<ExitCode> {
    let children = Children::found()?;
    let (server, directory) = start(options)?;
    let offer = Offer::make(place, directory.path())?;
    log::say(format_args!(
        "{}, served in {}",
        describe(options),
        place.display()
    ));
    children.wait_for_the_end()?;
    drop((offer, directory));
    exit(options, Tally::of(&server), Outcome::Exited(0))
}

/// Runs the command on the simulator that is served in `place`.
pub fn attach(options: &Options, place: &Path) -> Result<ExitCode> {
    let server = attach::find(place)?;
    let children = Children::found()?;
    let attachment = Attachment::make(server)?;
    let mut command = command(options, &attachment.sim_directory)?;
    command.env(
        &*SERVER_VARIABLE.to_string_lossy(),
        attachment.server.to_string(),
    );
    let outcome = children.run(command)?;
    exit(options, attachment.leave()?, outcome)
}
