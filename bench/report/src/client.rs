//! Starts the client on each provider, and talks to it.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use debian_archive::Arch;
use xtask::cross::Toolchain;
use xtask::dist::{self, Dist};
use xtask::shell::{self, Run};

use crate::case::Card;

const TURNS_PER_CLIENT: u16 = 7;

/// Whose provider answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// This project's.
    Ours,
    /// The libhns of rdma-core 65: conda-forge's build, or on arm64 under QEMU Debian unstable's.
    C65,
}

impl Provider {
    /// As `hns-sim` and the client name it.
    pub fn kind(self) -> &'static str {
        if self == Self::Ours { "rust" } else { "system" }
    }

    /// `hns-sim`'s options for measuring it on this machine.
    pub fn options(self, card: Card) -> &'static [&'static str] {
        card.options(self == Self::Ours || Arch::HOST == Arch::Arm64)
    }
}

/// The built programs.
pub struct Lab {
    pub dist: Dist,
    client: PathBuf,
    /// Our plug-in, as `RDMAV_DRIVERS` names it, if it is not the one in `dist`.
    plug_in: Option<PathBuf>,
}

impl Lab {
    pub fn build() -> Result<Self> {
        let dist = dist::build()?;
        shell::cargo("build")
            .args(["--quiet", "--release", "-p", "hns-bench-client"])
            .run()?;
        Ok(Self {
            dist,
            client: shell::target().join("release/hns-bench-client"),
            plug_in: None,
        })
    }

    /// The same with the client and the provider from Debian 13's rustc, whatever this machine's is.
    pub fn with_fixed_compiler() -> Result<Self> {
        let toolchain = Toolchain::fetch_for(Arch::HOST)?;
        Ok(Self {
            dist: dist::build()?,
            client: toolchain
                .build(&["hns-bench-client"])?
                .join("hns-bench-client"),
            plug_in: Some(toolchain.provider()?.join("lib/libhns")),
        })
    }

    /// Starts `hns-sim OPTIONS -- WRAPPER CLIENT`. Each provider's client starts as any program does, on the same
    /// libibverbs: started through `ld.so` it would lie beside the libraries, which makes each call cheaper.
    pub fn start(&self, provider: Provider, options: &[&str], wrapper: &[&str]) -> Result<Client> {
        let mut sim = self.dist.sim();
        sim.env(
            "LD_LIBRARY_PATH",
            xtask::conda::install("rdma-core=65.0")?.join("lib"),
        )
        .args(["--provider", provider.kind()])
        .args(options)
        .arg("--");
        if let (Provider::Ours, Some(plug_in)) = (provider, &self.plug_in) {
            sim.arg("env")
                .arg(format!("RDMAV_DRIVERS={}", plug_in.display()));
        }
        Client::start(sim.args(wrapper).arg(&self.client).arg(provider.kind()))
    }

    /// Has C's client and ours run `round` by turns, so that both meet the same noise. Returns each turn's two
    /// results. Where a process's memory lies can slow one row by half, so new clients take over every few turns.
    pub fn alternate<T>(
        &self,
        options: impl Fn(Provider) -> &'static [&'static str],
        rounds: u16,
        round: impl Fn(&mut Client) -> Result<T>,
    ) -> Result<Vec<[T; 2]>> {
        let start = |provider| self.start(provider, options(provider), &[]);
        let mut turns = Vec::new();
        for done in (0..rounds).step_by(TURNS_PER_CLIENT.into()) {
            let (mut theirs, mut ours) = (start(Provider::C65)?, start(Provider::Ours)?);
            let mut turn = || anyhow::Ok([round(&mut theirs)?, round(&mut ours)?]);
            let _practice = turn()?;
            for _ in 0..TURNS_PER_CLIENT.min(rounds - done) {
                turns.push(turn()?);
            }
            theirs.finish()?;
            ours.finish()?;
        }
        Ok(turns)
    }
}

/// A running client.
pub struct Client {
    child: Child,
    answers: BufReader<ChildStdout>,
    log: tempfile::NamedTempFile,
}

impl Client {
    /// Returns once the client has the device, through the provider that it was told to expect.
    pub fn start(command: &mut Command) -> Result<Self> {
        let log = tempfile::NamedTempFile::new()?;
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.reopen()?);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut client = Self {
            child,
            answers,
            log,
        };
        client
            .answer::<1>()
            .with_context(|| format!("{command:?}"))?;
        Ok(client)
    }

    /// Makes a request, as the client's documentation lists them.
    pub fn ask<const N: usize>(&mut self, request: &str) -> Result<[u64; N]> {
        let line = format!("{request}\n");
        self.child
            .stdin
            .as_mut()
            .context("no pipe")?
            .write_all(line.as_bytes())?;
        self.answer()
            .with_context(|| format!("asked for `{request}`"))
    }

    fn answer<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let numbers: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        numbers.try_into().ok().with_context(|| self.failure())
    }

    /// Lets the client end, and checks that neither it nor the model found fault.
    pub fn finish(mut self) -> Result<()> {
        ensure!(self.child.wait()?.success(), self.failure());
        Ok(())
    }

    fn failure(&self) -> String {
        format!(
            "the client failed:\n{}",
            std::fs::read_to_string(&self.log).unwrap_or_default()
        )
    }
}
