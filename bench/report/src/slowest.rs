//! The commands to the kernel that DCA adds to a program's slowest call.

use anyhow::Result;

use crate::client::Lab;
use crate::dca::{DRIVERS, ask};
use crate::table::{self, marked};

const QPS: u64 = 10_000;
const NEW_QPS: u64 = 600;
const POST_TARGET: u64 = 8;
const OTHER_TARGET: u64 = 64;

/// Each situation, and the client's word for it.
const SITUATIONS: [(&str, &str); 2] = [
    ("fall quiet at once", "quiet"),
    ("have a stuck send", "stuck"),
];

/// The cells that describe a whole run, and the commands in the slowest call of each kind.
fn watch(lab: &Lab, driver: &str, situation: &str, calls: &str) -> Result<([String; 3], [u64; 6])> {
    let request = format!("slowest {situation} {calls} {QPS}");
    let [rings, milliseconds, in_time, total, slowest @ ..] =
        ask::<10>(lab, driver, "HNS_DCA=1", &request)?;
    let seconds = format!("{:.1}", milliseconds as f64 / 1e3);
    let run = [
        marked(rings, rings == QPS),
        marked(seconds, in_time == 1),
        total.to_string(),
    ];
    Ok((run, slowest))
}

fn for_other_qps(lab: &Lab) -> Result<()> {
    let (mut posts, mut others) = (Vec::new(), Vec::new());
    for (situation, word) in SITUATIONS {
        for (driver, capability) in DRIVERS {
            let name = [situation, driver].map(str::to_owned);
            let (run, [post, ..]) = watch(lab, capability, word, "posts")?;
            posts.push([&name[..], &run, &[marked(post, post <= POST_TARGET)]].concat());
            let (run, [_, slowest @ ..]) = watch(lab, capability, word, "others")?;
            let slowest = slowest.map(|commands| marked(commands, commands <= OTHER_TARGET));
            others.push([&name[..], &run, &slowest].concat());
        }
    }
    let run = [
        "10,000 QPs that",
        "Driver",
        "With a ring",
        "Seconds",
        "All commands",
    ];
    table::print(
        "Commands for other QPs, in a program that only posts on a QP that has its ring. It runs until the pool has shrunk, or for 5 s among stuck sends. *: over 8 in one post, or out of time.",
        &[&run[..], &["Slowest post"]].concat(),
        &posts,
    );
    let calls = [
        "poll_cq",
        "req_notify_cq",
        "query_port",
        "create_qp",
        "destroy_qp",
    ];
    table::print(
        "The same in a program that makes other calls: the slowest of each, less its own command. *: over 64 in one call, or out of time.",
        &[run, calls].concat(),
        &others,
    );
    Ok(())
}

fn first_posts(lab: &Lab) -> Result<()> {
    let mut lines = Vec::new();
    for (driver, capability) in DRIVERS {
        let [total, most] = ask(lab, capability, "HNS_DCA=1", &format!("first {NEW_QPS}"))?;
        let mean = total as f64 / NEW_QPS as f64;
        lines.push(vec![
            driver.to_owned(),
            format!("{mean:.1}"),
            most.to_string(),
        ]);
    }
    table::print(
        "Commands in a first post, with those for its own ring, among 600 new QPs whose unsignalled sends are unfinished.",
        &["Driver", "Mean", "Slowest"],
        &lines,
    );
    Ok(())
}

pub fn run(lab: &Lab) -> Result<()> {
    for_other_qps(lab)?;
    first_posts(lab)
}
