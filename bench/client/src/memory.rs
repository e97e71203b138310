//! What objects and idle connections cost in memory.

use std::any::Any;
use std::fs;

use hns_verbs::simulator::Control;
use hns_verbs::{Access, Buffer, Op, Path, QpSpec, Rig, Wr};

use crate::model::{commands, drain, with_model};

/// A figure of /proc/self/status, in bytes.
pub fn status(name: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/status").expect("procfs");
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .expect(name);
    line.trim_matches([':', ' ', '\t', 'k', 'B'])
        .parse::<u64>()
        .expect("kilobytes")
        * 1024
}

/// The bytes that the driver has pinned.
pub fn pinned() -> u64 {
    match std::env::var_os("HNS_SIM_DIR") {
        Some(_) => with_model(Control::counts)["pinned_pages"] * hns_verbs::page_size() as u64,
        None => status("VmPin"),
    }
}

fn driver_bytes() -> u64 {
    let counts = with_model(Control::counts);
    counts["dma_bytes"] + counts["heap_bytes"]
}

/// Creates `count` objects and destroys them. Returns how much anonymous memory they took, and
/// how many commands.
pub fn objects(rig: &Rig, kind: &str, count: usize) -> [u64; 2] {
    let (cq, buffer) = (rig.cq(64), Buffer::new(4096));
    let create = |_| -> Box<dyn Any> {
        match kind {
            "QP" => Box::new(rig.qp(&QpSpec::default(), &cq)),
            "CQ" => Box::new(rig.cq(64)),
            "MR" => Box::new(rig.pd.register(&buffer, Access::ALL).expect("ibv_reg_mr")),
            _ => panic!("unknown object: {kind}"),
        }
    };
    let (commands_before, before) = (commands(), status("RssAnon"));
    let objects: Vec<_> = (0..count).map(create).collect();
    let growth = status("RssAnon") - before;
    drop(objects);
    [growth, commands() - commands_before]
}

/// Connects `count` RC QPs on an SRQ, then sweeps over them with a few busy at a time. Returns the
/// growth of the process's peak resident memory, and of the driver's memory.
pub fn idle_connections(rig: &Rig, count: usize) -> [u64; 2] {
    const DEPTH: u32 = 1024;
    const BUSY: usize = 64;
    const WRITES: usize = 8;
    let (before, driver_before) = (status("VmRSS"), driver_bytes());
    let (cq, mr) = (rig.cq((BUSY * WRITES) as u32), rig.memory(4096));
    let srq = rig.pd.create_srq(64, 1).expect("ibv_create_srq");
    let spec = QpSpec {
        send_wr: DEPTH,
        recv_wr: 0,
        srq: Some(&srq),
        ..QpSpec::default()
    };
    let connect = |_| {
        let qp = rig.qp(&spec, &cq);
        qp.connect(qp.number(), &Path::default());
        qp
    };
    let qps: Vec<_> = (0..count).map(connect).collect();

    let writes = vec![Wr::new(0, Op::Write(mr.at(2048)), [mr.sge(0, 64)]); WRITES];
    for (sweep, busy) in qps.chunks(BUSY).enumerate() {
        let sent = mr.fill(0, 64, sweep as u64);
        for qp in busy {
            qp.post_send(&writes).expect("ibv_post_send");
        }
        drain(&cq, busy.len() * WRITES);
        mr.assert_holds(2048, &sent);
    }
    [status("VmHWM") - before, driver_bytes() - driver_before]
}
