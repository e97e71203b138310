//! The memory that DCA saves, and the instructions that it costs.

use anyhow::Result;
use hns_bench_client::{Locking, Row};

use crate::case::Case;
use crate::client::{Lab, Provider};
use crate::counts;
use crate::table::{self, judged, marked};
use crate::{Options, chart};

const MIB: f64 = (1 << 20) as f64;
const INSTRUCTION_TARGET: f64 = 1.05;
const CALLS_TARGET: f64 = 0.01;
const SWEEP_TARGET: (usize, f64) = (8192, 30.0);
/// The least that a program's memory without DCA may be, as a multiple of its memory with it.
const SAVES: f64 = 10.0;
const NO_WORSE: f64 = 1.0 / 1.1;

/// Valkey 8.0's RDMA server gives each QP 1,024 sends of the device's most SGEs, and 1,024 receives.
/// Its CQ and its buffers for each connection are left out.
const VALKEY: &str = "unsignalled,events,deep-receives,most-sges";

/// Each program, the client's words for it, its QPs, and its target.
const PROGRAMS: [(&str, &str, usize, f64); 7] = [
    ("signals one request in 16", "unsignalled", 1000, SAVES),
    ("has a receive queue for each QP", "receives", 1000, SAVES),
    ("waits for events", "events", 1000, SAVES),
    ("does all three", "unsignalled,receives,events", 1000, SAVES),
    ("has 500 QPs like Valkey 8's", VALKEY, 500, SAVES),
    ("closes 7 of 8 small QPs", "small,closing", 1000, NO_WORSE),
    ("keeps every small QP busy", "small,busy", 1000, NO_WORSE),
];
/// Each driver, and the capability of `hns-sim` that stands for it.
pub const DRIVERS: [(&str, &str); 2] = [("ours", "dca"), ("openEuler's", "openeuler-dca")];

/// Growth of memory, in MiB.
#[derive(Clone, Copy)]
pub struct Growth {
    pub process: f64,
    pub with_driver: f64,
}

/// One size of the workload.
pub struct Sweep {
    pub qps: usize,
    pub ordinary: Growth,
    pub dca: Growth,
}

/// Makes one request of a new client. `settings` are its variables, with spaces between them.
pub fn ask<const N: usize>(
    lab: &Lab,
    driver: &str,
    settings: &str,
    request: &str,
) -> Result<[u64; N]> {
    let wrapper = Vec::from_iter(["env"].into_iter().chain(settings.split(' ')));
    // Under `hns-sim` a direct-WQE page is a resident page, which would flatter DCA.
    let options = ["--enable", driver, "--disable", "direct-wqe"];
    let mut client = lab.start(Provider::Ours, &options, &wrapper)?;
    let answer = client.ask(request)?;
    client.finish()?;
    Ok(answer)
}

pub fn quiet(lab: &Lab) -> Result<()> {
    let mut lines = Vec::new();
    for (program, words, qps, target) in PROGRAMS {
        for (driver, capability) in DRIVERS {
            let ordinary: [u64; 3] = ask(
                lab,
                capability,
                "HNS_DCA=0",
                &format!("quiet {words} {qps} 3"),
            )?;
            // openEuler's driver waits a second of its own, and cannot serve a QP with a receive queue.
            let (seconds, target) = match capability {
                "dca" => (3, target),
                _ if words.contains("receives") => (4, NO_WORSE),
                _ => (4, target),
            };
            let dca: [u64; 3] = ask(
                lab,
                capability,
                "HNS_DCA=1",
                &format!("quiet {words} {qps} {seconds}"),
            )?;
            let mut line = vec![program.to_owned(), driver.to_owned()];
            for (ordinary, dca) in ordinary.into_iter().zip(dca).take(2) {
                let ratio = ordinary as f64 / dca as f64;
                line.extend([ordinary, dca].map(|bytes| format!("{:.2}", bytes as f64 / MIB)));
                line.push(judged(ratio, ratio >= target));
            }
            let [without, with, estimate] =
                [ordinary[0], dca[0], ordinary[2]].map(|bytes| bytes as f64 / MIB);
            line.extend(estimated(without - with, estimate));
            lines.push(line);
        }
    }
    table::print(
        "Memory growth in MiB, 3 s after 1,000 QPs fall quiet, or 4 s on openEuler's driver. *: misses its target.",
        &[
            "A program that",
            "Driver",
            "Resident",
            "with DCA",
            "Ratio",
            "Pinned",
            "with DCA",
            "Ratio",
            "Saved",
            "Estimate",
        ],
        &lines,
    );
    Ok(())
}

/// The resident MiB that DCA has saved, and what `hnsctl inspect` expected, which is to be within a tenth of that.
pub fn estimated(saved: f64, estimate: f64) -> [String; 2] {
    [
        format!("{saved:.2}"),
        judged(
            estimate,
            (estimate - saved.max(0.0)).abs() <= saved.max(0.0) / 10.0,
        ),
    ]
}

pub fn turns(lab: &Lab) -> Result<()> {
    let mut lines = Vec::new();
    for qps in [33, 300, 3000] {
        let mut line = vec![qps.to_string()];
        for (_, capability) in DRIVERS {
            let [calls, messages] = ask(lab, capability, "HNS_DCA=1", &format!("turns {qps}"))?;
            let each = calls as f64 / messages as f64;
            line.push(marked(format!("{each:.3}"), each <= CALLS_TARGET));
        }
        lines.push(line);
    }
    table::print(
        "System calls for each message, once warm, with QPs used in turn. *: over 0.01.",
        &["QPs", "Our driver", "openEuler's"],
        &lines,
    );
    Ok(())
}

fn growth(lab: &Lab, qps: usize, setting: &str) -> Result<Growth> {
    let [process, driver] = ask(lab, "dca", setting, &format!("idle {qps}"))?;
    Ok(Growth {
        process: process as f64 / MIB,
        with_driver: (process + driver) as f64 / MIB,
    })
}

/// Measures and prints the memory of each number of QPs.
fn memory(lab: &Lab, sizes: &[usize]) -> Result<Vec<Sweep>> {
    let sweep = |&qps| {
        Ok(Sweep {
            qps,
            ordinary: growth(lab, qps, "HNS_DCA=0")?,
            dca: growth(lab, qps, "HNS_DCA=1")?,
        })
    };
    let sweeps = sizes.iter().map(sweep).collect::<Result<Vec<_>>>()?;
    let line = |&Sweep { qps, ordinary, dca }: &Sweep| {
        let compared = |ordinary: f64, dca: f64| {
            [ordinary, dca, ordinary / dca].map(|figure| format!("{figure:.1}"))
        };
        let mut figures = [
            compared(ordinary.process, dca.process),
            compared(ordinary.with_driver, dca.with_driver),
        ];
        if qps == SWEEP_TARGET.0 && ordinary.process / dca.process < SWEEP_TARGET.1 {
            figures[0][2].push('*');
        }
        [qps.to_string()]
            .into_iter()
            .chain(figures.concat())
            .collect()
    };
    let title = "Peak memory growth in MiB: RC QPs of depth 1,024 on an SRQ, swept 64 at a time with 8 writes each.";
    let header = [
        "QPs",
        "Process",
        "with DCA",
        "Ratio",
        "Process and driver",
        "with DCA",
        "Ratio",
    ];
    table::print(title, &header, &sweeps.iter().map(line).collect::<Vec<_>>());
    Ok(sweeps)
}

pub fn attached(lab: &Lab) -> Result<()> {
    let cases = [Locking::OneThread, Locking::ThreadDomain].map(|locking| Case {
        row: Row::PostAndPoll,
        locking,
    });
    let ordinary = counts::instructions(lab, Provider::Ours, &cases, &["HNS_DCA=0"])?;
    let attached = counts::instructions(lab, Provider::Ours, &cases, &["HNS_DCA=1"])?;
    let line = |(index, case): (usize, &Case)| {
        let (ordinary, dca) = (ordinary[index], attached[index]);
        let ratio = judged(dca / ordinary, dca / ordinary <= INSTRUCTION_TARGET);
        vec![
            case.to_string(),
            format!("{ordinary:.0}"),
            format!("{dca:.0}"),
            ratio,
        ]
    };
    let lines: Vec<_> = cases.iter().enumerate().map(line).collect();
    table::print(
        "Instructions of one request at a time. *: over 1.05.",
        &["Verbs", "Ordinary QP", "Attached DCA QP", "Ratio"],
        &lines,
    );
    Ok(())
}

pub fn sweep(lab: &Lab, options: &Options) -> Result<()> {
    let sweeps = memory(lab, &[1024, 2048, 4096, 8192, 16_384])?;
    if let Some(directory) = &options.charts {
        chart::memory(&directory.join("dca-memory.svg"), &sweeps)?;
    }
    Ok(())
}
