//! The memory that DCA saves, and the instructions that it costs.

use anyhow::Result;
use hns_bench_client::Row;

use crate::client::{Lab, Provider};
use crate::instructions::{self, Case};
use crate::table::{self, judged};
use crate::{Options, chart};

const MIB: f64 = (1 << 20) as f64;
const INSTRUCTION_TARGET: f64 = 1.2;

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

fn growth(lab: &Lab, qps: usize, setting: &str) -> Result<Growth> {
    // Direct WQE would cost each ordinary QP a mapping, of which a process may have only so many.
    let options = [
        "--qps",
        "131072",
        "--enable",
        "dca",
        "--disable",
        "direct-wqe",
    ];
    let mut client = lab.start(
        Provider::Ours,
        &options,
        &["env".as_ref(), setting.as_ref()],
    )?;
    let [process, driver] = client.ask(&format!("idle {qps}"))?;
    client.finish()?;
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
        let figures = [
            compared(ordinary.process, dca.process),
            compared(ordinary.with_driver, dca.with_driver),
        ];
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

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let cases = [false, true].map(|lockless| Case {
        row: Row::PostAndPoll,
        lockless,
    });
    let ordinary = instructions::native(lab, Provider::Ours, &cases, &["HNS_DCA=0"])?;
    let attached = instructions::native(lab, Provider::Ours, &cases, &["HNS_DCA=1"])?;
    let line = |(case, (ordinary, dca)): (&Case, (f64, f64))| {
        let ratio = judged(dca / ordinary, dca / ordinary <= INSTRUCTION_TARGET);
        vec![
            case.to_string(),
            format!("{ordinary:.0}"),
            format!("{dca:.0}"),
            ratio,
        ]
    };
    let lines: Vec<_> = cases
        .iter()
        .zip(ordinary.into_iter().zip(attached))
        .map(line)
        .collect();
    table::print(
        "Instructions of one request at a time. *: over 1.2.",
        &["Verbs", "Ordinary QP", "Attached DCA QP", "Ratio"],
        &lines,
    );

    let sweeps = memory(lab, &[1024, 2048, 4096, 8192, 16_384, 32_768, 65_536])?;
    if let Some(directory) = &options.charts {
        chart::memory(&directory.join("dca-memory.svg"), &sweeps)?;
    }
    Ok(())
}
