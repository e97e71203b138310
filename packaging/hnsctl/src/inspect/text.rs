//! A report as text: the findings, the memory, and then a table for each kind of object.

use std::io::{Result, Write};

use humansize::{BINARY, SizeFormatter};
use tabwriter::TabWriter;

use super::{Finding, INTERVAL, Report, Saving};
use crate::snapshot::{Cq, Qp, Queue, Srq};

/// How many objects a finding names.
const NAMED: usize = 5;

fn size(bytes: u64) -> impl std::fmt::Display {
    SizeFormatter::new(bytes, BINARY.decimal_places(1))
}

fn qps(count: usize) -> String {
    format!("{count} QP{}", if count == 1 { "" } else { "s" })
}

fn print_finding(finding: &Finding, out: &mut impl Write) -> Result<()> {
    let Finding {
        device,
        object,
        numbers,
        text,
        ..
    } = finding;
    let named = Vec::from_iter(numbers.iter().take(NAMED).map(u32::to_string)).join(", ");
    match numbers.len() {
        0 if device.is_empty() => writeln!(out, "! {object}: {text}."),
        0 => writeln!(out, "! {device}: {text}."),
        1 => writeln!(out, "! {device}, {object} {named}: {text}."),
        2..=NAMED => writeln!(out, "! {device}, {object}s {named}: {text}."),
        count => writeln!(
            out,
            "! {device}, {object}s {named} and {} more: {text}.",
            count - NAMED
        ),
    }
}

fn print_saving(saving: &Saving, out: &mut impl Write) -> Result<()> {
    let (idle, all) = (saving.idle_qps, saving.idle_qps + saving.busy_qps);
    match saving.is_on {
        true => write!(out, "DCA     is on, and saves {}", size(saving.saves))?,
        false => write!(
            out,
            "DCA     is off, and would save {}",
            size(saving.would_save)
        )?,
    }
    if saving.is_on && saving.would_save != 0 {
        write!(
            out,
            ", and with HNS_DCA=1 would save {} more",
            size(saving.would_save)
        )?;
    }
    write!(out, " of send rings and wr_ids")?;
    if saving.assumes_support {
        write!(out, " if the chip and the kernel driver offer it")?;
    }
    match all {
        0 => writeln!(out, ".")?,
        _ => writeln!(out, ". Idle for {INTERVAL:?}: {idle} of {}.", qps(all))?,
    }
    (saving.obstacles.iter())
        .try_for_each(|(why, &count)| writeln!(out, "        {} cannot use it: {why}.", qps(count)))
}

fn counts(queue: &Queue) -> String {
    format!(
        "{}\t{}\t{}/{}",
        queue.posted, queue.completed, queue.outstanding, queue.depth
    )
}

const QP_HEADING: &str = "QP\tDEVICE\tTYPE\tSTATE\tPEER\tSENDS\tCOMPLETED\tOUTSTANDING\tRECEIVES\tCOMPLETED\tOUTSTANDING\tCQS\tDCA\tLAST ERROR";
const SRQ_HEADING: &str = "SRQ\tDEVICE\tRECEIVES\tCOMPLETED\tOUTSTANDING";
const CQ_HEADING: &str = "CQ\tDEVICE\tFILL\tPOLLED\tARMED";

fn qp_row(qp: &Qp) -> String {
    let peer = (qp.peer.as_ref()).map_or("-".into(), |peer| {
        format!("{} QP {}", peer.address, peer.qp)
    });
    let receives = match (&qp.receives, qp.srq) {
        (Some(queue), _) => counts(queue),
        (None, Some(srq)) => format!("SRQ {srq}\t-\t-"),
        (None, None) => "-\t-\t-".into(),
    };
    let error = qp.last_error.map_or("-".into(), |error| {
        let request = error
            .wr_id
            .map_or("not yet polled".into(), |id| format!("wr_id {id:#x}"));
        format!("{}, {request}", error.name())
    });
    let number = |cq: Option<u32>| cq.map_or("-".into(), |cq| cq.to_string());
    let (send_cq, recv_cq) = (number(qp.send_cq), number(qp.recv_cq));
    let (id, sends) = (&qp.id, counts(&qp.sends));
    let (transport, state, dca) = (qp.transport.name(), qp.state.name(), qp.dca.name());
    format!(
        "{}\t{}\t{transport}\t{state}\t{peer}\t{sends}\t{receives}\t{send_cq},{recv_cq}\t{dca}\t{error}",
        id.number, id.device
    )
}

fn srq_row(Srq { id, receives, .. }: &Srq) -> String {
    format!("{}\t{}\t{}", id.number, id.device, counts(receives))
}

fn cq_row(cq: &Cq) -> String {
    let armed = if cq.is_armed { "yes" } else { "no" };
    format!(
        "{}\t{}\t{}/{}\t{}\t{armed}",
        cq.id.number, cq.id.device, cq.fill, cq.depth, cq.polled
    )
}

fn print_table<T>(
    out: &mut impl Write,
    heading: &str,
    objects: &[T],
    row: fn(&T) -> String,
) -> Result<()> {
    if objects.is_empty() {
        return Ok(());
    }
    let mut table = TabWriter::new(out);
    writeln!(table, "\n{heading}")?;
    for object in objects {
        writeln!(table, "{}", row(object))?;
    }
    table.flush()
}

/// Replaces what a terminal of this size shows. The report is cut to fit, so that its findings stay in view.
pub fn show(
    report: &Report<'_>,
    (rows, columns): (usize, usize),
    out: &mut impl Write,
) -> Result<()> {
    let mut text = Vec::new();
    print(report, &mut text)?;
    write!(out, "\x1b[H\x1b[J")?;
    let mut used = 0;
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        used += line.len().div_ceil(columns);
        if used >= rows {
            return write!(out, "...");
        }
        out.write_all(line)?;
    }
    Ok(())
}

pub fn print(report: &Report<'_>, out: &mut impl Write) -> Result<()> {
    let Report {
        snapshot, memory, ..
    } = report;
    // A process picks its own name, which must not steer the terminal.
    writeln!(
        out,
        "Process {} ({})",
        report.pid,
        report.command.escape_debug()
    )?;
    if snapshot.is_empty() {
        return writeln!(
            out,
            "It has no device open. What a forked child has inherited shows in its parent."
        );
    }
    for finding in &report.findings {
        print_finding(finding, out)?;
    }
    if report.findings.is_empty() {
        writeln!(out, "Nothing looks wrong.")?;
    }
    let [sends, receives, cqs, regions] = [
        memory.send_rings,
        memory.receive_rings,
        memory.cqs,
        memory.regions,
    ]
    .map(size);
    writeln!(
        out,
        "\nMemory  send rings {sends}, receive rings {receives}, CQs {cqs}, regions {regions}"
    )?;
    print_saving(&report.dca, out)?;
    let totals = &snapshot.totals;
    writeln!(
        out,
        "So far  error completions {}, flushed {}, refused posts {}",
        totals.error_completions, totals.flushed_completions, totals.refused_posts
    )?;

    print_table(out, QP_HEADING, &snapshot.qps, qp_row)?;
    print_table(out, SRQ_HEADING, &snapshot.srqs, srq_row)?;
    print_table(out, CQ_HEADING, &snapshot.cqs, cq_row)
}
