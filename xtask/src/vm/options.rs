//! The command line of `cargo xtask vm`.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use debian_archive::{Arch, Suite};

use crate::kernel::{Choice, Kernel};

/// The options of `cargo xtask vm`.
#[derive(clap::Args)]
pub struct Options {
    /// The chip to model.
    #[arg(long, default_value = "hip09", ignore_case = true)]
    chip: Chip,
    /// The number of cards, all on one wire.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub(super) cards: u8,
    /// The library that takes the device.
    #[arg(long, default_value = "rust", ignore_case = true)]
    pub(super) provider: Provider,
    /// The kernel's RoCE driver.
    #[arg(long, default_value = "stock", ignore_case = true)]
    pub(super) driver: Driver,
    /// One of Debian's kernels, or ours with every check on.
    #[arg(long, default_value = "6.12", ignore_case = true)]
    kernel: Choice,
    /// The kernel's page size: 4k unless it is the debug kernel, which has 64k alone.
    #[arg(long, ignore_case = true)]
    page_size: Option<PageSize>,
    /// Put the device behind an IOMMU, so that DMA to a stale address is caught.
    #[arg(long)]
    pub(super) iommu: bool,
    /// The Debian release of the user space, and so of libibverbs and the C provider.
    #[arg(long, default_value = "trixie", ignore_case = true)]
    pub(super) suite: UserSpace,
    /// Add Debian packages to the guest.
    #[arg(long = "package", value_name = "NAME", value_delimiter = ',')]
    pub(super) packages: Vec<String>,
    /// Load more of the kernel's modules.
    #[arg(long = "module", value_name = "NAME", value_delimiter = ',')]
    pub(super) modules: Vec<String>,
    /// Switch capabilities of the model on, as `hns-sim --help` lists them.
    #[arg(long, value_name = "CAPABILITY")]
    enable: Vec<String>,
    /// Switch capabilities of the model off.
    #[arg(long, value_name = "CAPABILITY")]
    disable: Vec<String>,
    /// Set the depth of the model's tables, as for hns-sim.
    #[arg(long, value_name = "TABLE=N")]
    hops: Vec<String>,
    /// The number of QPs that the model has.
    #[arg(long, value_name = "N")]
    qps: Option<String>,
    /// Record what reaches the device.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Take the guest to have hung after this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// What to run, as root, in the current folder.
    #[arg(required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Chip {
    Hip08,
    Hip09,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Provider {
    /// Ours.
    Rust,
    /// Debian's C libhns.
    System,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Driver {
    /// Ours.
    Rust,
    /// Debian's hns-roce-hw-v2.
    Stock,
}

impl Driver {
    pub(super) fn module(self) -> &'static str {
        match self {
            Self::Rust => "hns_roce_rs",
            Self::Stock => "hns_roce_hw_v2",
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum PageSize {
    #[value(name = "4k")]
    Small,
    #[value(name = "16k")]
    Medium,
    #[value(name = "64k")]
    Large,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum UserSpace {
    /// Debian 11.
    Bullseye,
    /// Debian 12.
    Bookworm,
    /// Debian 13.
    Trixie,
    #[value(alias = "sid")]
    Unstable,
}

impl From<UserSpace> for Suite {
    fn from(suite: UserSpace) -> Self {
        match suite {
            UserSpace::Bullseye => Self::Bullseye,
            UserSpace::Bookworm => Self::Bookworm,
            UserSpace::Trixie => Self::Trixie,
            UserSpace::Unstable => Self::Unstable,
        }
    }
}

fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.expect("no variant is skipped").get_name().to_owned()
}

impl Options {
    pub(super) fn kernel(&self) -> Result<Kernel> {
        if self.driver == Driver::Rust {
            self.kernel.ensure_takes_module()?;
        }
        ensure!(
            self.kernel != Choice::Bullseye || matches!(self.chip, Chip::Hip08),
            "Linux 5.10's RoCE driver does not know HIP09: add --chip hip08"
        );
        match (self.page_size, self.is_debug()) {
            (None, _) | (Some(PageSize::Small), false) | (Some(PageSize::Large), true) => {
                Kernel::resolve(self.kernel, Arch::Arm64)
            }
            (_, true) => bail!("the debug kernel has only 64k pages"),
            (Some(PageSize::Large), false) => bail!("64k pages need --kernel debug"),
            (Some(PageSize::Medium), false) => {
                ensure!(
                    !self.is_old(),
                    "Debian builds Linux {} only with 4k pages",
                    name(self.kernel)
                );
                Kernel::with_16k_pages(self.kernel.series())
            }
        }
    }

    pub(super) fn is_debug(&self) -> bool {
        self.kernel == Choice::Debug
    }

    fn is_old(&self) -> bool {
        matches!(self.kernel, Choice::Bullseye | Choice::Bookworm)
    }

    /// The quickest processor to emulate, of those that have the page size.
    pub(super) fn processor(&self) -> &'static str {
        match self.page_size {
            Some(PageSize::Medium) => "cortex-a76",
            _ => "cortex-a72",
        }
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// The options that `hns-sim` knows best how to check.
    pub(super) fn model_arguments(&self) -> Vec<OsString> {
        let mut arguments = vec![
            format!("--chip={}", name(self.chip)).into(),
            format!("--cards={}", self.cards).into(),
        ];
        for (option, values) in [
            ("enable", &self.enable[..]),
            ("disable", &self.disable),
            ("hops", &self.hops),
            ("qps", self.qps.as_slice()),
        ] {
            arguments.extend(values.iter().map(|v| format!("--{option}={v}").into()));
        }
        for (capability, is_ours) in [
            ("strict-provider", matches!(self.provider, Provider::Rust)),
            ("strict-driver", self.driver == Driver::Rust),
        ] {
            let mut disabled = self.disable.iter().flat_map(|list| list.split(','));
            if is_ours && !disabled.any(|name| name.eq_ignore_ascii_case(capability)) {
                arguments.push(format!("--enable={capability}").into());
            }
        }
        if self.is_old() {
            arguments.push("--enable=late-flush".into());
        }
        if let Some(file) = &self.trace {
            arguments.extend(["--trace".into(), file.into()]);
        }
        arguments
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (chip, driver, provider) = (name(self.chip), name(self.driver), name(self.provider));
        write!(f, "{chip}, {driver} driver, {provider} provider")
    }
}
