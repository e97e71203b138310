//! What `self-test` and `bench` share: the devices and the provider to use, and a report that can be
//! published.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::{Value, json};

use crate::Provider;
use crate::installation::Installation;
use crate::status::{self, Card, Host};
use crate::switch::Switch;
use crate::verbs::{self, Context, Device, DeviceList, Route};

#[derive(Clone, Default, clap::Args)]
pub struct Options {
    /// Use this device alone.
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Use this GID. By default: RoCE v2 if there is one, over IPv4 if possible.
    #[arg(short, long, value_name = "N")]
    gid_index: Option<u8>,
    /// Use this provider alone, whether or not ours is enabled.
    #[arg(long, ignore_case = true)]
    pub provider: Option<Provider>,
    /// Print JSON, with no address or host name.
    #[arg(long)]
    pub json: bool,
}

/// A device that is ready for traffic.
pub struct Subject<'a> {
    pub device: Device<'a>,
    pub context: &'a Context,
    pub card: &'a Card,
    pub route: &'a Route,
}

/// Runs `work` on each chosen device, and adds the object that it returns to that device's part of the
/// report. A device that could not be used has an `error` instead. Unless JSON is wanted, `out` gets
/// the text as it comes.
pub fn each(
    options: &Options,
    switch: &Switch,
    out: &mut dyn Write,
    work: impl Fn(&Subject<'_>, &mut dyn Write) -> Result<Value>,
) -> Result<Value> {
    match options.provider {
        Some(Provider::Rust) => verbs::prefer(&Installation::find()?.library())?,
        Some(Provider::System) => verbs::prefer_system(),
        None => {}
    }
    let (host, mut silence) = (Host::gather(switch)?, io::sink());
    let out: &mut dyn Write = if options.json { &mut silence } else { out };
    write!(out, "{host}")?;

    let (list, mut devices) = (DeviceList::get()?, Vec::new());
    let is_wanted = |d: &Device<'_>| options.device.as_ref().is_none_or(|name| *name == d.name());
    for device in list.devices().filter(is_wanted) {
        let mut report = json!({});
        let mut examine = || {
            let Some(context) = &status::open_if_hns(device)? else {
                return Ok(false);
            };
            let card = &Card::gather(device, context)?;
            report = card.json();
            write!(out, "{card}")?;
            let answered = card.provider;
            ensure!(
                options.provider.is_none_or(|asked| asked == answered),
                "the {} provider has taken the device",
                answered.name()
            );
            let route = &Route::choose(context, options.gid_index)?;
            writeln!(out, "  GID            {route}")?;
            status::add(
                &mut report,
                work(
                    &Subject {
                        device,
                        context,
                        card,
                        route,
                    },
                    out,
                )?,
            );
            Ok(true)
        };
        match examine() {
            Ok(false) => continue,
            Ok(true) => {}
            Err(error) => {
                writeln!(out, "  {} FAILED: {error:#}", device.name())?;
                report["error"] = format!("{error:#}").into();
            }
        }
        report["name"] = without_address(&device.name()).into();
        devices.push(report);
    }
    if let (true, Some(name)) = (devices.is_empty(), &options.device) {
        bail!("there is no hns device `{name}`: see `hnsctl status`");
    }
    let mut report = host.json();
    report["devices"] = devices.into();
    Ok(report)
}

/// udev may name a device after its GUID, which holds the MAC address.
fn without_address(name: &str) -> &str {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_hexdigit());
    if name.len() - stem.len() >= 12 {
        stem
    } else {
        name
    }
}

/// The devices of a report.
pub fn of(report: &Value) -> &[Value] {
    report["devices"].as_array().map_or(&[], Vec::as_slice)
}

/// Gets the report of `command` on `provider` from another process, since a process has only one
/// provider, and a faulty one may crash it.
pub fn ask(command: &str, options: &Options, provider: Provider) -> Result<Value> {
    let mut hnsctl = Command::new(Installation::find()?.program());
    hnsctl.args([command, "--json", "--provider", provider.name()]);
    hnsctl.args(options.device.iter().map(|name| format!("--device={name}")));
    hnsctl.args(
        options
            .gid_index
            .map(|index| format!("--gid-index={index}")),
    );
    let output = hnsctl
        .stdin(Stdio::null())
        .output()
        .context("cannot run hnsctl")?;
    serde_json::from_slice(&output.stdout).or_else(|_| {
        let said = String::from_utf8_lossy(&output.stderr);
        let said = said.trim_end().trim_start_matches("hnsctl: ");
        bail!(
            "the {} provider's {command} ended early ({}): {said}",
            provider.name(),
            output.status
        )
    })
}

#[cfg(test)]
mod tests {
    use super::without_address;

    #[test]
    fn only_a_name_that_holds_a_guid_is_cut() {
        let names = ["hns_0", "rocep125s0f0", "rocex7425fffe8a01b2c3"];
        assert_eq!(
            names.map(without_address),
            ["hns_0", "rocep125s0f0", "rocex"]
        );
    }
}
