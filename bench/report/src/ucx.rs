//! What DCA saves a program that is not ours: the server of UCX's `io_demo`.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};
use xtask::shell::Run;

use crate::client::Lab;
use crate::dca::{DRIVERS, estimated};
use crate::table;

const CONNECTIONS: usize = 500;

/// Prints the server's resident KiB while its client uses every connection in turn, and again four
/// seconds after that has been stopped, and then the KiB that DCA would save. The client never has DCA.
const SCRIPT: &str = r#"
    set -eu
    hnsctl=$0 port=$1
    shift
    resident() { awk '/^RssAnon/ { print $2 }' /proc/$server/status; }
    io_demo -q -d 64 -p $port >/dev/null & server=$!
    exec {log}< <(HNS_DCA=0 exec io_demo -q -d 64 -i 100000000 -n inf -t inf -c inf -y 0.2 "$@")
    client=$!
    # UCX's own buffers have stopped growing after some 15,000 messages.
    messages=0
    while ((messages < 25000)); do
        read -r -t 120 -u $log line
        [[ $line =~ total:([0-9]+).*active:$#/$# ]] && ((messages += BASH_REMATCH[1]))
    done
    "$hnsctl" status | grep "$server (io_demo), rust provider" >/dev/null
    resident
    kill -STOP $client
    sleep 4
    resident
    "$hnsctl" inspect --json $server | grep -o '"would_save":[0-9]*' | awk -F: '{ print $2 / 1024 }'
"#;

fn resident(lab: &Lab, capability: &str, dca: &str) -> Result<[f64; 3]> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let mut sim = lab.dist.sim();
    sim.args(["--enable", capability, "--", "bash", "-c", SCRIPT])
        .arg(lab.dist.root().join("bin/hnsctl"))
        .arg(address.port().to_string())
        .args(vec![address.to_string(); CONNECTIONS])
        .envs([
            ("HNS_DCA", dca),
            ("UCX_IB_GID_INDEX", "3"),
            ("UCX_NET_DEVICES", "hns_0:1,lo"),
            ("UCX_SOCKADDR_TLS_PRIORITY", "tcp"),
            ("UCX_TLS", "rc_verbs,tcp"),
        ]);
    let output = sim.read()?;
    let figures = output
        .lines()
        .flat_map(str::parse)
        .map(|kib: f64| kib / 1024.0);
    let figures = Vec::from_iter(figures).try_into().ok();
    figures.with_context(|| format!("io_demo's server gave `{output}`"))
}

pub fn run(lab: &Lab) -> Result<()> {
    let mut lines = Vec::new();
    for (driver, capability) in DRIVERS {
        let ([busy, quiet, estimate], [busy_with, quiet_with, _]) = (
            resident(lab, capability, "0")?,
            resident(lab, capability, "1")?,
        );
        let figures = [busy, busy_with, quiet, quiet_with].map(|mib| format!("{mib:.1}"));
        lines.push(
            [
                &[driver.to_owned()][..],
                &figures,
                &estimated(quiet - quiet_with, estimate),
            ]
            .concat(),
        );
    }
    table::print(
        "Resident MiB of UCX's io_demo server, with 500 connections over rc_verbs.",
        &[
            "Driver",
            "All in use",
            "with DCA",
            "Quiet for 4 s",
            "with DCA",
            "Saved",
            "Estimate",
        ],
        &lines,
    );
    Ok(())
}
