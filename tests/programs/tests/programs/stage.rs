//! Running programs under `hns-sim` with a probe for the provider that answered.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use hns_test_support::{Chip, Output, Provider, Run, Sim, dist, reserve_port};
use tempfile::{NamedTempFile, TempPath};

static PROBE: LazyLock<PathBuf> = LazyLock::new(|| {
    let staged = compile("probe.c", &["-shared", "-fPIC"]);
    let library = staged.with_file_name("probe.so");
    staged.persist(&library).unwrap();
    library
});

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/programs")
        .join(name)
}

/// Each chip with each provider.
pub fn every_sim() -> impl Iterator<Item = Sim> {
    Chip::ALL
        .into_iter()
        .flat_map(|chip| Provider::ALL.map(|provider| Sim::new(chip, provider)))
}

/// HIP09, which alone has UD and XRC, with each provider.
pub fn every_hip09() -> [Sim; 2] {
    Provider::ALL.map(|provider| Sim::new(Chip::Hip09, provider))
}

/// Builds one of the C programs beside this file.
pub fn compile(name: &str, options: &[&str]) -> TempPath {
    let program = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))
        .unwrap()
        .into_temp_path();
    let mut compiler = Command::new("cc");
    compiler
        .args(["-g", "-Wall", "-Werror", "-o"])
        .arg(&program)
        .arg(source(name));
    compiler.args(options).run().success();
    program
}

/// A command under one `hns-sim`.
pub struct Stage {
    provider: Provider,
    processes: usize,
    pub command: Command,
}

impl Stage {
    /// `program`, which is to open the device in this many processes.
    pub fn new(sim: &Sim, program: impl AsRef<OsStr>, processes: usize) -> Self {
        let mut command = sim.command(program);
        // The list cannot hold a path with a space, and the library is found along the next one.
        command.env("LD_PRELOAD", PROBE.file_name().unwrap());
        command.env("LD_LIBRARY_PATH", PROBE.parent().unwrap());
        Self {
            provider: sim.provider,
            processes,
            command,
        }
    }

    /// `program` as a server and as its client.
    pub fn pair(sim: &Sim, program: impl AsRef<OsStr>, arguments: &str) -> Self {
        let mut stage = Self::new(sim, "sh", 2);
        stage
            .command
            .arg(source("pair.sh"))
            .arg(reserve_port().to_string())
            .arg(program);
        stage.with(arguments)
    }

    /// For a command that chooses its own provider.
    pub fn expecting(self, provider: Provider) -> Self {
        Self { provider, ..self }
    }

    pub fn with(mut self, arguments: &str) -> Self {
        self.command.args(arguments.split_whitespace());
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Fails unless the command succeeds, with the expected provider in every context.
    #[track_caller]
    pub fn run(mut self) -> Output {
        let output = self.command.run().success();
        let ours = fs::canonicalize(dist("lib")).unwrap();
        assert!(probed(&output).count() >= self.processes, "{output}");
        for (provider, _) in probed(&output) {
            assert!(provider.to_string_lossy().contains("/libhns"), "{output}");
            assert_eq!(
                provider.starts_with(&ours),
                self.provider == Provider::Rust,
                "{output}"
            );
        }
        output
    }
}

/// The files of the provider and of libibverbs, for each context that was opened.
pub fn probed(output: &Output) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let real = |path| fs::canonicalize(path).unwrap();
    let reports = output
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("probe\t")?.split_once('\t'));
    reports.map(move |(provider, verbs)| (real(provider), real(verbs)))
}
