//! The time that `hnsctl inspect` takes, and whether it holds up the process.

use anyhow::Result;

use crate::client::Lab;
use crate::dca::ask;
use crate::table::{self, judged};

pub fn run(lab: &Lab) -> Result<()> {
    let mut lines = Vec::new();
    for (qps, format) in [(100, "text"), (100_000, "text"), (100_000, "json")] {
        let [elapsed, sleeps] = ask(lab, "dca", "HNS_DCA=0", &format!("inspect {qps} {format}"))?;
        let seconds = elapsed as f64 / 1e9;
        let time = judged(seconds, seconds < 2.0);
        lines.push(vec![
            qps.to_string(),
            format.into(),
            time,
            sleeps.to_string(),
        ]);
    }
    table::print(
        "hnsctl inspect, which waits 1.2 s between its two looks. *: 2 s or more.",
        &["QPs", "Format", "Seconds", "Sleeps of a polling thread"],
        &lines,
    );
    Ok(())
}
