//! How the data path scales from one thread to two, and what two threads on one queue cost each other.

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

const WITH_PAGE: &[&str] = &["--plain-doorbells"];
/// Without a reset page, as on mainline Linux, an empty poll has more to check.
const WITHOUT_PAGE: &[&str] = &["--plain-doorbells", "--disable=reset-page"];

/// The client's name for a contended verb, ours, the simulator's options, and the speed-up that it is held to.
type Contended = (&'static str, &'static str, &'static [&'static str], f64);

const CONTENDED: [Contended; 4] = [
    ("post_send", "post_send on one QP", WITH_PAGE, 3.0),
    ("post_list", "post_send of 16 on one QP", WITH_PAGE, 0.0),
    ("poll_cq", "poll_cq on one empty CQ", WITH_PAGE, 8.0),
    ("poll_cq", "the same, with no reset page", WITHOUT_PAGE, 8.0),
];

fn contention(
    lab: &Lab,
    (verb, name, options, target): Contended,
    rounds: u16,
) -> Result<Vec<String>> {
    let turns = lab.alternate(
        |_| options,
        rounds,
        |client| {
            let [calls, time, fewer, ..] = client
                .ask::<5>(&format!("contend {verb} untimed"))?
                .map(|it| it as f64);
            let [.., slow, slowest] = client
                .ask::<5>(&format!("contend {verb} timed"))?
                .map(|it| it as f64);
            Ok([
                time / calls,
                100.0 * fewer / calls,
                slow / 1000.0,
                slowest / 1000.0,
            ])
        },
    )?;
    let of =
        |provider: usize, figure: usize| median(turns.iter().map(|turn| turn[provider][figure]));
    let both = |figure| format!("{:.1}, {:.1}", of(0, figure), of(1, figure));
    let speed_up = median(turns.iter().map(|[theirs, ours]| theirs[0] / ours[0]));
    Ok(vec![
        name.to_owned(),
        both(0),
        judged(speed_up, speed_up >= target),
        both(1),
        both(2),
        both(3),
    ])
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let mut lines = Vec::new();
    for verb in ["post_send", "post_recv", "poll_cq", "arithmetic"] {
        let ratio = scaling(lab, verb, options.rounds)?;
        lines.push(vec![verb.to_owned(), judged(ratio, ratio >= TARGET)]);
    }
    let title = "Two threads' rate over one's, each on its own QP and CQ. Arithmetic is for comparison. *: under 1.8.";
    table::print(title, &["Work", "Ours"], &lines);

    let lines = CONTENDED
        .into_iter()
        .map(|row| contention(lab, row, options.rounds));
    let header = [
        "Verb",
        "ns a call",
        "Speed-up",
        "Lesser share, %",
        "99.9% within, µs",
        "Longest, µs",
    ];
    let title =
        "Two threads on one queue. Each pair of figures is C 65's and ours. *: misses its target.";
    table::print(title, &header, &lines.collect::<Result<Vec<_>>>()?);
    Ok(())
}
