//! One run of a command, from the probe to the exit status.

mod control;
mod directory;
mod environment;
#[allow(unsafe_code)]
mod family;
mod server;

use std::process::{Command, ExitCode};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::unistd::{SysconfVar, sysconf};

use crate::machine::Machine;
use crate::options::{Options, name_of};
use crate::uverbs::Uverbs;
use directory::Directory;
use family::{Family, Outcome};
use server::Server;

/// The name of the device.
const DEVICE: &str = "hns_0";

pub fn run(options: &Options, model: hns_device::Device) -> Result<ExitCode> {
    let (program, arguments) = options
        .command
        .split_first()
        .context("no command was given")?;
    let family = Family::found()?;
    let page_size = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
    let machine = Machine::boot(model, options.settings(page_size as u64))
        .context("the driver's probe failed")?;
    let directory = Directory::create(&machine)?;

    let mut command = Command::new(program);
    command.args(arguments);
    environment::prepare(&mut command, directory.path(), options.provider)?;
    let server = Arc::new(Server::new(
        Uverbs::new(machine, options.dialect())?,
        options,
    )?);
    server.start(directory.path())?;
    control::start(&server, directory.path())?;
    let (chip, provider) = (name_of(&options.chip), name_of(&options.provider));
    eprintln!("hns-sim: {DEVICE} is a modelled {chip}, with the {provider} provider");

    let outcome = family.run(command);
    drop(directory);
    Ok(match (server.finish(), outcome?) {
        (0, Outcome::Exited(status)) => status.into(),
        (0, Outcome::Killed(signal)) => family::die_of(signal),
        (complaints, _) => anyhow::bail!("the model made {complaints} complaint(s)"),
    })
}
