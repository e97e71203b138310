//! The command line.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{LineWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use hns_device::{Config, Device, Strictness, trace};

use hns_sim_protocol::MOST_CARDS;

use crate::linux::uverbs::Dialect;
use crate::platform::{Scatter, Settings};
use crate::{log, port};

const QPS: u32 = 1 << 17;

/// Runs COMMAND with a modelled HiSilicon RoCE card, `hns_0`, and exits with its status.
///
/// Use its GID 3, or with librdmacm and libfabric the address 127.0.1.1. Every process that COMMAND
/// starts shares the card.
#[derive(Debug, Parser)]
#[command(name = "hns-sim", version)]
pub struct Options {
    /// The chip to model
    #[arg(long, value_enum, ignore_case = true, default_value_t = Chip::Hip09)]
    pub(crate) chip: Chip,

    /// The number of cards, all on one wire. hns_1 is 127.0.0.2, and so on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=i64::from(MOST_CARDS)))]
    pub(crate) cards: u8,

    /// The libhns that takes the device [default: system if HNS_PROVIDER says so, or else rust]
    #[arg(long, value_enum, ignore_case = true)]
    provider: Option<Provider>,

    /// Switch capabilities on
    #[arg(
        long,
        value_enum,
        value_name = "CAPABILITY",
        value_delimiter = ',',
        ignore_case = true
    )]
    enable: Vec<Capability>,

    /// Switch capabilities off
    #[arg(
        long,
        value_enum,
        value_name = "CAPABILITY",
        value_delimiter = ',',
        ignore_case = true,
        hide_possible_values = true
    )]
    disable: Vec<Capability>,

    /// Set the depths of tables: context, buffer (of CQs and SRQs), sq, sge, rq
    #[arg(long, value_name = "TABLE=N", value_delimiter = ',', value_parser = parse_hops)]
    hops: Vec<(Table, u8)>,

    /// The number of QPs, a power of two [default: 131072, or 4096 with --vfio-user]
    #[arg(long, value_name = "N")]
    qps: Option<u32>,

    /// The memory that each process may pin, such as 64k or 8MiB
    #[arg(long, value_name = "SIZE", default_value = "unlimited", value_parser = parse_limit)]
    pub(crate) memlock: Limit,

    /// Fail if no send request reaches a card, as when a test falls back on TCP
    #[arg(long, conflicts_with_all = ["serve", "vfio_user", "plain_doorbells"])]
    pub(crate) require_traffic: bool,

    /// Record what reaches the device, decoded by field name
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Map doorbells as plain memory that the device does not watch, to measure a provider alone
    #[arg(long)]
    pub(crate) plain_doorbells: bool,

    /// Serve the device to QEMU at SOCKET instead. Standard input takes commands, such as `link down`
    #[arg(long, value_name = "SOCKET", conflicts_with_all = ["command", "provider", "memlock", "plain_doorbells"])]
    pub(crate) vfio_user: Option<PathBuf>,

    /// Keep running until SIGINT or SIGTERM, for commands that join with --attach DIR
    #[arg(long, value_name = "DIR", conflicts_with_all = ["command", "provider", "vfio_user"])]
    pub(crate) serve: Option<PathBuf>,

    /// Run COMMAND on the cards of `hns-sim --serve DIR`
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "chip", "cards", "enable", "disable", "hops", "qps", "memlock", "trace", "plain_doorbells", "vfio_user", "serve",
    ])]
    pub(crate) attach: Option<PathBuf>,

    /// The program to run, and its arguments
    #[arg(required_unless_present_any = ["vfio_user", "serve"], trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Chip {
    Hip08,
    Hip09,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Provider {
    /// Ours
    Rust,
    /// The distribution's, in C
    System,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Capability {
    /// A lone WQE is stored straight into the device (HIP09; on)
    DirectWqe,
    /// Extended reliable connections (HIP09; on)
    Xrc,
    /// Dynamic context attachment (HIP09; on)
    Dca,
    /// CQs have record doorbells (on)
    CqRecord,
    /// QPs have record doorbells (on)
    QpRecord,
    /// SRQs have record doorbells
    SrqRecord,
    /// Small messages arrive over their receive WQE
    RqInline,
    /// Small messages arrive in their CQE (HIP09)
    CqeInline,
    /// The device may fetch WQEs by their owner bits
    OwnerMode,
    /// It does so, about every millisecond
    Prefetch,
    /// Requests run some milliseconds after their post
    Deferred,
    /// The kernel may flush a QP that it has just destroyed, as Linux 6.1 does
    LateFlush,
    /// The provider must obey the rules that C libhns breaks (on, but not for C libhns or QEMU)
    StrictProvider,
    /// The driver must obey the rules that Linux's breaks (on, but not for QEMU)
    StrictDriver,
    /// The kernel offers memory windows (on)
    MemoryWindows,
    /// The kernel takes ioctls as well as written commands (on)
    Ioctl,
    /// The kernel sizes the extended SGE ring for inline data (on)
    ExtSge,
    /// The kernel announces a reset in a shared page, as openEuler's does (on)
    ResetPage,
    /// The kernel numbers DCA's attributes as early openEuler 22.03 did
    EarlyDcaIds,
    /// The kernel lends and takes back DCA rings as openEuler's driver does
    OpeneulerDca,
    /// The NIC takes a packet's priority from its DSCP
    Dscp,
    /// Pinned pages are contiguous on the bus, as behind an IOMMU
    Contiguous,
}

/// The capabilities of the system around the card, which under QEMU are the guest's affair.
const OF_THE_SYSTEM: [Capability; 10] = {
    use Capability::*;
    [
        Prefetch,
        Deferred,
        MemoryWindows,
        Ioctl,
        ExtSge,
        ResetPage,
        EarlyDcaIds,
        OpeneulerDca,
        Dscp,
        Contiguous,
    ]
};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Table {
    Context,
    Buffer,
    Sq,
    Sge,
    Rq,
}

/// A number of bytes, or no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit(pub Option<u64>);

/// How the command line spells `value`.
pub(crate) fn name_of(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

fn parse_hops(text: &str) -> Result<(Table, u8)> {
    let (table, hops) = text
        .split_once('=')
        .context("expected TABLE=N, such as sq=3")?;
    let table = Table::from_str(table.trim(), true)
        .map_err(|_| anyhow!("the tables are context, buffer, sq, sge and rq"))?;
    Ok((
        table,
        hops.trim()
            .parse()
            .context("the number of hops is 0 to 3")?,
    ))
}

fn parse_limit(text: &str) -> Result<Limit> {
    let text = text.trim().to_ascii_lowercase();
    let bytes = match text.strip_prefix("0x") {
        _ if text == "unlimited" => return Ok(Limit(None)),
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => parse_size::Config::new()
            .with_binary()
            .parse_size(&text)
            .ok(),
    };
    Ok(Limit(Some(bytes.context(
        "expected a size such as 65536, 64k or 8MiB, or `unlimited`",
    )?)))
}

/// `path` for the first card, `path.1` for the second, and so on.
pub(crate) fn path_for_card(path: &Path, card: u8) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    if card > 0 {
        path.push(format!(".{card}"));
    }
    path.into()
}

/// Writes each record as it comes, so that a run that is killed leaves a whole trace.
fn trace_to(path: &Path) -> Result<trace::Sink> {
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    let (mut file, path) = (LineWriter::new(file), path.to_owned());
    Ok(Box::new(move |record| {
        if let Err(error) = writeln!(file, "{record}") {
            crate::abandon(format_args!("cannot write to {}: {error}", path.display()));
        }
    }))
}

impl Options {
    /// Whether `capability` is on, given what it would be if the command line were silent.
    pub(crate) fn has(&self, capability: Capability, default: bool) -> bool {
        self.enable.contains(&capability) || (default && !self.disable.contains(&capability))
    }

    fn config(&self) -> Result<Config> {
        use Capability::*;
        let mut config = Config::new(match self.chip {
            Chip::Hip08 => hns_device::Chip::Hip08,
            Chip::Hip09 => hns_device::Chip::Hip09,
        });
        // A guest has to find room for a BAR with 64 KiB for each.
        config.qps = self.qps.unwrap_or(if self.vfio_user.is_some() {
            config.qps
        } else {
            QPS
        });
        let features = &mut config.features;
        features.direct_wqe &= !self.plain_doorbells;
        for (capability, feature) in [
            (DirectWqe, &mut features.direct_wqe),
            (Xrc, &mut features.xrc),
            (Dca, &mut features.dca),
            (CqRecord, &mut features.cq_record),
            (QpRecord, &mut features.qp_record),
            (SrqRecord, &mut features.srq_record),
            (RqInline, &mut features.rq_inline),
            (CqeInline, &mut features.cqe_inline),
            (OwnerMode, &mut features.owner_mode),
            (LateFlush, &mut config.late_flush),
        ] {
            *feature = self.has(capability, *feature);
        }
        for &(table, hops) in &self.hops {
            *match table {
                Table::Context => &mut config.hops.contexts,
                Table::Buffer => &mut config.hops.buffers,
                Table::Sq => &mut config.hops.sq,
                Table::Sge => &mut config.hops.sge,
                Table::Rq => &mut config.hops.rq,
            } = hops;
        }
        config.check().map_err(|reason| anyhow!(reason))?;
        Ok(config)
    }

    /// Only whoever boots a guest knows whose code is in it. Plain doorbells hide most of a post.
    fn strictness(&self) -> Strictness {
        let ours = self.vfio_user.is_none();
        Strictness {
            provider: self.has(Capability::StrictProvider, ours && !self.plain_doorbells),
            driver: self.has(Capability::StrictDriver, ours),
        }
    }

    pub(crate) fn provider(&self) -> Provider {
        match env::var_os("HNS_PROVIDER") {
            Some(name) if name.to_string_lossy().trim().eq_ignore_ascii_case("system") => {
                self.provider.unwrap_or(Provider::System)
            }
            _ => self.provider.unwrap_or(Provider::Rust),
        }
    }

    /// The cards that were asked for.
    pub(crate) fn models(&self) -> Result<Vec<Device>> {
        for capability in self.enable.iter().chain(&self.disable) {
            let name = name_of(capability);
            let both = self.enable.contains(capability) && self.disable.contains(capability);
            ensure!(!both, "{name} is both enabled and disabled");
            let the_guests = self.vfio_user.is_some() && OF_THE_SYSTEM.contains(capability);
            ensure!(!the_guests, "{name} cannot be switched with --vfio-user");
        }
        let config = self.config()?;
        let idle_prefetch = self.has(Capability::Prefetch, false) && !config.features.owner_mode;
        ensure!(!idle_prefetch, "prefetch needs owner-mode");
        let model = |card| {
            let mut model = Device::new(Config {
                card,
                ..config.clone()
            });
            *model.strictness() = self.strictness();
            let trace = self
                .trace
                .as_deref()
                .map(|path| trace_to(&path_for_card(path, card)));
            model.set_trace(trace.transpose()?);
            let name = port::device_name(card);
            model.set_reasons(Some(Box::new(move |reason| {
                log::explain(format_args!("{name}: {reason}"))
            })));
            Ok(model)
        };
        (0..self.cards).map(model).collect()
    }

    pub(crate) fn settings(&self, page_size: u64) -> Settings {
        // A ring with no table must be in one piece.
        let direct = self
            .hops
            .iter()
            .any(|(table, hops)| *hops == 0 && !matches!(table, Table::Context));
        Settings {
            page_shift: page_size.ilog2(),
            scatter: if self.has(Capability::Contiguous, direct) {
                Scatter::Contiguous
            } else {
                Scatter::Pages
            },
            dscp: self.has(Capability::Dscp, false),
            ..Settings::default()
        }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        Dialect {
            ioctl: self.has(Capability::Ioctl, true),
            windows_for_all: self.has(Capability::DirectWqe, false),
            strict_for_all: self.has(Capability::StrictProvider, false),
            ext_sge: self.has(Capability::ExtSge, true),
            memory_windows: self.has(Capability::MemoryWindows, true),
            reset_page: self.has(Capability::ResetPage, true),
            early_dca_ids: self.has(Capability::EarlyDcaIds, false),
            openeuler_dca: self.has(Capability::OpeneulerDca, false),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_code_is_held_to_every_rule_unless_a_guest_may_have_other_code() {
        for (arguments, provider, driver) in [
            ("true", true, true),
            ("--serve=cards", true, true),
            ("--plain-doorbells true", false, true),
            ("--disable=strict-driver true", true, false),
            ("--vfio-user=socket", false, false),
            ("--vfio-user=socket --enable=strict-provider", true, false),
        ] {
            let options = Options::parse_from(["hns-sim"].into_iter().chain(arguments.split(' ')));
            let found = *options.models().unwrap()[0].strictness();
            assert_eq!(found, Strictness { provider, driver }, "{arguments}");
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64k", "64K", "64KiB", "64 kB", "0x10000", " 64k "] {
            assert_eq!(parse_limit(text).unwrap(), Limit(Some(65536)), "{text}");
        }
        assert_eq!(parse_limit("Unlimited").unwrap(), Limit(None));
        for text in ["", "-1", "lots", "64q", "0x", "99999999999999999999"] {
            assert!(parse_limit(text).is_err(), "{text}");
        }
    }
}
