//! `hnsctl`: enables and disables the provider, looks into the processes that use it, and tests it.

mod bench;
mod devices;
mod driver;
mod exports;
mod inspect;
mod installation;
mod loader;
mod metrics;
mod paths;
mod processes;
mod run;
mod self_test;
mod snapshot;
mod status;
mod switch;
mod topology;
mod verbs;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use installation::Installation;
use switch::{State, Switch};

/// Manages the Rust provider and driver for HiSilicon RoCE devices.
#[derive(Parser)]
#[command(version)]
enum Action {
    /// Run one program on the Rust provider, with no root and nothing changed. Fails if it would not get that provider.
    Run {
        #[command(flatten)]
        settings: run::Settings,
        /// The program and its arguments.
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        command: Vec<OsString>,
    },
    /// Print the environment variables that `run` sets, as NAME=VALUE lines.
    Env(run::Settings),
    /// Show a running process's queues, what looks wrong with them, and what DCA would save.
    Inspect(inspect::Options),
    /// Print each process's objects, memory and errors as Prometheus text.
    Metrics,
    /// Run the self-test, then make the Rust provider take hns devices in every program started from now on.
    Enable,
    /// Give the devices back to the C provider.
    Disable(Scope),
    /// After an upgrade: stay enabled only if the provider still works here. Packages run this.
    Refresh(Scope),
    /// Show each device's chip, kernel driver, provider and DCA, and the processes that use it.
    Status {
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Send checked data from each device to itself.
    #[command(alias = "selftest")]
    SelfTest(devices::Options),
    /// Measure both providers' message rate and latency, from each device to itself.
    Bench(devices::Options),
    /// Change the kernel driver until the next boot. This ends all RDMA traffic on hns devices.
    Driver {
        #[arg(ignore_case = true)]
        driver: driver::Driver,
    },
}

#[derive(clap::Args)]
struct Scope {
    /// Do nothing unless a setting names this installation of hns-rs. Packages give this.
    #[arg(long)]
    if_own: bool,
}

/// The library that drives a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Provider {
    /// Ours.
    Rust,
    /// The distribution's C libhns.
    System,
}

impl Provider {
    fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::System => "system",
        }
    }
}

fn run(action: Action, out: &mut impl Write) -> Result<()> {
    let switch = Switch::for_provider_in(Installation::locate()?.directory());
    match action {
        Action::Disable(scope) | Action::Refresh(scope)
            if scope.if_own && !switch.names_this_installation()? => {}
        Action::Run { settings, command } => match run::run(&settings, &command)? {},
        Action::Env(settings) => run::print(&settings, out)?,
        Action::Inspect(options) => inspect::run(&options, out)?,
        Action::Metrics => metrics::print(out)?,
        Action::Enable => {
            require_root()?;
            let installation = Installation::find()?;
            check(&installation).context("nothing has been changed")?;
            switch.enable()?;
            writeln!(out, "Programs started from now on use the Rust provider.")?;
        }
        Action::Disable(_) => {
            require_root()?;
            switch.disable()?;
            switch.check_is_off()?;
            match switch.check_loads_system() {
                Ok(()) => writeln!(out, "Programs started from now on use the C provider.")?,
                Err(error) => writeln!(out, "The Rust provider is disabled, but {error:#}.")?,
            }
        }
        Action::Refresh(_) => {
            require_root()?;
            refresh(&switch, out)?;
        }
        Action::Bench(options) => bench::run(&options, &switch, out)?,
        Action::Status { json } => {
            let status = status::Status::gather(&switch)?;
            match json {
                true => writeln!(out, "{:#}", status.json())?,
                false => write!(out, "{status}")?,
            }
        }
        Action::SelfTest(options) => self_test::run(&options, &switch, out)?,
        Action::Driver { driver } => {
            require_root()?;
            driver::change_to(driver)?;
            writeln!(out, "The kernel driver is {}.", driver.module())?;
        }
    }
    Ok(())
}

/// Whether the provider may be given to every program.
fn check(installation: &Installation) -> Result<()> {
    installation.check_fit_for_all_users()?;
    installation.check_accepts_libibverbs()?;
    installation.check_hides_no_symbol()?;
    for note in self_test::verdict::allows_enabling()? {
        eprintln!("hnsctl: {note}");
    }
    Ok(())
}

fn refresh(switch: &Switch, out: &mut impl Write) -> Result<()> {
    match switch.state()? {
        State::Disabled => {}
        // Somebody has undone a part, or `disable` was interrupted.
        State::Partial => {
            switch.disable()?;
            // That is no reason to fail an upgrade.
            match switch.check_is_off() {
                Ok(()) => writeln!(out, "hns-rs was partly enabled, and is now disabled.")?,
                Err(error) => writeln!(out, "hns-rs is partly enabled: {error:#}")?,
            }
        }
        State::Enabled | State::Suspended => {
            let installation = Installation::find()?;
            match check(&installation) {
                Ok(()) => switch.enable()?,
                Err(error) => {
                    switch.suspend()?;
                    writeln!(
                        out,
                        "hns-rs leaves the devices to the C provider for now: {error:#}"
                    )?;
                }
            }
        }
    }
    Ok(())
}

fn require_root() -> Result<()> {
    ensure!(verbs::is_root(), "only root can do this");
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(Action::parse(), &mut io::stdout()) else {
        return ExitCode::SUCCESS;
    };
    let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if cause != Some(io::ErrorKind::BrokenPipe) {
        eprintln!("hnsctl: {error:#}");
    }
    ExitCode::FAILURE
}
