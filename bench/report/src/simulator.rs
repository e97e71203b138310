//! How fast `hns-sim` is, and whether an operation's cost grows with the number of other objects.

use anyhow::Result;

use crate::Options;
use crate::client::{Lab, Provider};
use crate::table::{self, judged, median};

/// The client's name for each row, ours, and a small and a large number of other objects.
const ROWS: [(&str, &str, [usize; 2]); 3] = [
    ("rnr", "a post, while other QPs wait on RNR", [30, 1000]),
    ("events", "ibv_destroy_qp, with unread events", [200, 4000]),
    ("ids", "rdma_destroy_id, with unread events", [1000, 10_000]),
];

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let mut client = lab.start(Provider::Ours, &[], &[])?;
    let mut microseconds = |request: String| {
        let round = |_| {
            client
                .ask(&request)
                .map(|[count, time]| time as f64 / count as f64 / 1e3)
        };
        anyhow::Ok(median(
            (0..options.rounds.min(5))
                .map(round)
                .collect::<Result<Vec<_>>>()?,
        ))
    };
    let mut lines = Vec::new();
    for (work, name, [few, many]) in ROWS {
        let (small, large) = (
            microseconds(format!("simulator {work} {few}"))?,
            microseconds(format!("simulator {work} {many}"))?,
        );
        let ratio = judged(large / small, large <= 2.0 * small);
        lines.push(vec![
            name.into(),
            format!("{small:.0} at {few}"),
            format!("{large:.0} at {many}"),
            ratio,
        ]);
    }
    table::print(
        "Microseconds under hns-sim. *: over 2.",
        &["Operation", "Few", "Many", "Ratio"],
        &lines,
    );
    let mut lines = Vec::new();
    for bytes in [8, 4096, 1 << 20] {
        let each = microseconds(format!("rate {bytes}"))?;
        lines.push(vec![
            bytes.to_string(),
            format!("{:.0}", 1e6 / each),
            format!("{:.1}", f64::from(bytes) / each),
        ]);
    }
    table::print(
        "RDMA writes under hns-sim, one at a time.",
        &["Bytes", "A second", "MB a second"],
        &lines,
    );
    client.finish()
}
