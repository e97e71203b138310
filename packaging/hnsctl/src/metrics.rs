//! `hnsctl metrics`: each process's figures, in the text format that node_exporter's textfile collector reads.
//!
//! The two crates for the format do not fit. `prometheus` has only the Apache licence, which does not mix with
//! the GPL's version 2, and `prometheus-client` writes OpenMetrics and does not escape a label.

use std::io::{self, BufWriter, Write};

use anyhow::Result;

use crate::processes;
use crate::snapshot::{Registry, Snapshot, Totals, Unreadable};

/// A process's values of one metric, each with its `kind` label or an empty one.
type Values = Vec<(&'static str, u64)>;
/// A name, a help text, and how to get the values. A name that ends in `_total` is a counter.
type Metric = (&'static str, &'static str, fn(&Snapshot) -> Values);

#[rustfmt::skip]
const METRICS: [Metric; 8] = [
    ("objects", "The verbs objects that a process has.", objects),
    ("memory_bytes", "Its memory that the device uses.", memory),
    ("error_completions_total", "Polled completions with an error.", errors),
    ("refused_posts_total", "Posts that have returned an error.", |it| only(it.totals.refused_posts)),
    ("dca_saved_bytes", "The rings that DCA does without.", |it| only(it.dca_saves())),
    ("dca_attaches_total", "Rings that DCA has attached.", |it| only(it.totals.dca_attaches)),
    ("dca_waits_total", "Posts that have had to wait for a ring.", |it| only(it.totals.dca_waits)),
    ("dca_failures_total", "Posts that have got no ring.", |it| only(it.totals.dca_failures)),
];

fn only(value: u64) -> Values {
    vec![("", value)]
}

fn objects(snapshot: &Snapshot) -> Values {
    let regions = snapshot.contexts.iter().map(|it| u64::from(it.regions));
    vec![
        ("context", snapshot.contexts.len() as u64),
        ("qp", snapshot.qps.len() as u64),
        ("cq", snapshot.cqs.len() as u64),
        ("srq", snapshot.srqs.len() as u64),
        ("mr", regions.sum()),
    ]
}

fn memory(snapshot: &Snapshot) -> Values {
    let bytes = snapshot.footprint();
    vec![
        ("send_rings", bytes.send_rings),
        ("receive_rings", bytes.receive_rings),
        ("cqs", bytes.cqs),
        ("regions", bytes.regions),
    ]
}

fn errors(snapshot: &Snapshot) -> Values {
    vec![
        ("failed", snapshot.totals.error_completions),
        ("flushed", snapshot.totals.flushed_completions),
    ]
}

/// The format has three escapes. Any other control character is spelt out, so that it cannot steer a terminal.
fn escape(label: &str) -> String {
    let escaped = |character: char| match character {
        '\\' | '"' | '\n' => character.escape_default().to_string(),
        _ if character.is_control() => format!("\\{}", character.escape_default()),
        _ => character.to_string(),
    };
    label.chars().map(escaped).collect()
}

/// The process's labels, and its values of each metric, unless all are zero.
fn measure(pid: u32, registry: &Registry) -> Result<Option<(String, [Values; 8])>, Unreadable> {
    let snapshot = registry.list()?;
    let command = escape(&processes::command_of(pid)?);
    let labels = format!(r#"pid="{pid}",command="{command}""#);
    let is_user = !snapshot.is_empty() || snapshot.totals != Totals::default();
    Ok(is_user.then(|| (labels, METRICS.map(|(.., values)| values(&snapshot)))))
}

fn describe(name: &str, help: &str, out: &mut impl Write) -> io::Result<()> {
    let is_counter = name.ends_with("_total");
    let kind = if is_counter { "counter" } else { "gauge" };
    writeln!(out, "# HELP hns_rs_{name} {help}")?;
    writeln!(out, "# TYPE hns_rs_{name} {kind}")
}

pub fn print(out: &mut impl Write) -> Result<()> {
    let (mut users, mut unreadable, mut out) = (Vec::new(), 0, BufWriter::new(out));
    for pid in processes::others()? {
        match Registry::of(pid).map(|registry| measure(pid, &registry)) {
            Ok(Ok(user)) => users.extend(user),
            // A process whose mappings may not be read is not counted, since it may have nothing to do with RDMA.
            Ok(Err(Unreadable::System(_))) | Err(Unreadable::OtherVersion) => unreadable += 1,
            _ => {}
        }
    }
    for (index, (name, help, _)) in METRICS.into_iter().enumerate() {
        describe(name, help, &mut out)?;
        for (labels, values) in &users {
            for &(kind, value) in &values[index] {
                match kind {
                    "" => writeln!(out, "hns_rs_{name}{{{labels}}} {value}")?,
                    _ => writeln!(out, "hns_rs_{name}{{{labels},kind=\"{kind}\"}} {value}")?,
                }
            }
        }
    }
    let help = "Processes on the Rust provider that are left out, since they run another version or may not be read.";
    describe("unreadable_processes", help, &mut out)?;
    writeln!(out, "hns_rs_unreadable_processes {unreadable}")?;
    Ok(out.flush()?)
}
