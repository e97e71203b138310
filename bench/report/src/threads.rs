//! How the data path scales from one thread to two.

use anyhow::Result;

use crate::Options;
use crate::client::{Lab, Provider};
use crate::table::{self, judged, median};

const TARGET: f64 = 1.8;

fn scaling(lab: &Lab, verb: &str, rounds: u16) -> Result<f64> {
    let mut options = vec!["--plain-doorbells"];
    if verb == "post_send" {
        // On the card the doorbell is no memory. Here it would be a cache line that all threads
        // write, so each QP gets its own page, as HIP09 does by default.
        options.extend(["--enable", "direct-wqe"]);
    }
    let mut client = lab.start(Provider::Ours, &options, &[])?;
    let mut rate = |threads| {
        client
            .ask(&format!("threads {verb} {threads}"))
            .map(|[operations, time]| operations as f64 / time as f64)
    };
    let ratios = (0..rounds)
        .map(|_| Ok(rate(2)? / rate(1)?))
        .collect::<Result<Vec<_>>>()?;
    client.finish()?;
    Ok(median(ratios))
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let mut lines = Vec::new();
    for verb in ["post_send", "post_recv", "poll_cq", "arithmetic"] {
        let ratio = scaling(lab, verb, options.rounds)?;
        lines.push(vec![verb.to_owned(), judged(ratio, ratio >= TARGET)]);
    }
    let title = "Two threads' rate over one's, each on its own QP and CQ. Arithmetic shows the machine's best. *: under 1.8.";
    table::print(title, &["Work", "Ours"], &lines);
    Ok(())
}
