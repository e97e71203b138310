//! `cargo xtask demo`: Debian's unmodified programs, through our provider, on the model.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use anyhow::Result;

use crate::dist::{self, Dist};
use crate::host::{self, Level};
use crate::shell::{self, Run};

/// Starts the program in its arguments as a silent server and, once that listens, as its client.
const SERVER_AND_CLIENT: &str = r#"
port=$1; shift
"$@" -p "$port" >/dev/null & server=$!
until grep -qs ":$(printf %04X "$port") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; do
    kill -0 "$server" || exit
    sleep 0.05
done
"$@" -p "$port" 127.0.0.1 && wait "$server"
"#;

/// GID 3 is the port's RoCE v2 address. Without the last option, Debian 13's perftest asks any
/// device an mlx5 question and gives up.
const PERFTEST_OPTIONS: &[&str] = &["-x", "3", "-F", "-n", "1000", "--use_old_post_send"];

/// Installs, builds and shows.
pub fn run() -> Result<()> {
    host::provide(Level::Demo)?;
    let dist = dist::build()?;

    println!("\n$ hns-sim -- ibv_devinfo");
    dist.sim().args(["--", "ibv_devinfo"]).run()?;
    for (program, size) in [
        ("ib_write_bw", "65536"),
        ("ib_read_bw", "65536"),
        ("ib_write_lat", "8"),
        ("ib_send_lat", "8"),
    ] {
        pair(&dist, &[&[program, "-s", size], PERFTEST_OPTIONS].concat())?;
    }
    println!("\nThese rates are the software model's. They say nothing about the card's.");
    dca_example(&dist)?;
    println!("\nRun your own program with: target/dist/bin/hns-sim -- COMMAND");
    Ok(())
}

fn pair(dist: &Dist, program: &[&str]) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    println!(
        "\n$ {}    # server and client, under one hns-sim",
        program.join(" ")
    );
    dist.sim()
        .args(["--", "sh", "-c", SERVER_AND_CLIENT, "sh", &port.to_string()])
        .args(program)
        .run()
}

fn dca_example(dist: &Dist) -> Result<()> {
    println!("\n$ hns-sim -- ./dca    # examples/dca.c: the memory that DCA saves");
    let example = shell::target().join("dca");
    let mut cc = Command::new("cc");
    cc.current_dir(dist.root()).arg("-o").arg(&example);
    cc.arg(shell::root().join("examples/dca.c"));
    cc.args(["-Iinclude", "-Llib", "-lhns", "-libverbs"])
        .run()?;
    dist.sim().arg("--").arg(example).run()
}
