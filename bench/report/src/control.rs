//! The provider's share of the verbs that create, reset and destroy objects.

use anyhow::Result;

use crate::Options;
use crate::client::Lab;
use crate::table::{self, judged, marked, median};

/// The client's name for each row, ours, and the speed-up that it is held to.
const ROWS: [(&str, &str, f64); 8] = [
    ("qp", "create and destroy a QP", 5.0),
    ("cq", "create and destroy a CQ", 5.0),
    ("qps", "create and destroy 4,000 QPs, each", 2.0),
    ("cqs", "create and destroy 4,000 CQs, each", 2.0),
    (
        "destroy",
        "destroy an idle QP, with 4,000 completions in its CQ",
        10.0,
    ),
    (
        "reset",
        "reset a QP whose completion is the last of those",
        0.9,
    ),
    ("open", "open and close the device", 0.9),
    ("post", "a new QP's first post", 0.0),
];

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let mut lines = Vec::new();
    for (work, name, target) in ROWS
        .into_iter()
        .filter(|(_, name, _)| name.contains(&options.rows))
    {
        let pairs = lab.alternate(
            |_| &["--plain-doorbells"],
            options.rounds,
            |client| {
                let [operations, time, faults] = client.ask(&format!("control {work}"))?;
                Ok([time, faults].map(|total| total as f64 / operations as f64))
            },
        )?;
        let of = |provider: usize, figure: usize| {
            median(pairs.iter().map(|pair| pair[provider][figure]))
        };
        let speed_up = median(pairs.iter().map(|[theirs, ours]| theirs[0] / ours[0]));
        lines.push(vec![
            name.to_owned(),
            format!("{:.0}", of(0, 0)),
            format!("{:.0}", of(1, 0)),
            judged(speed_up, speed_up >= target),
            match work {
                "post" => marked(format!("{:.2}", of(1, 1)), of(1, 1) == 0.0),
                _ => String::new(),
            },
        ]);
    }
    let title = "The provider's share of control verbs: their time, less that of the kernel's commands. *: misses its target.";
    table::print(
        title,
        &[
            "Verb",
            "C 65, ns",
            "Ours, ns",
            "Speed-up",
            "Our page faults",
        ],
        &lines,
    );
    Ok(())
}
