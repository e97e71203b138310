//! The queues that the rows run on.

use std::thread;

use hns_bench_client::Locking;
use hns_verbs::sys::ibv_recv_wr;
use hns_verbs::{Api, Cq, CqSpec, End, Mr, Op, Path, Pd, QKEY, Qp, QpSpec, QpType, Rig, Srq, Wr};

use crate::loops::List;
use crate::meter::Targets;
use crate::model::{drain, ring};

/// The depth of each queue in a row that has many.
pub const SHALLOW: u32 = 64;
/// More calls than our lock takes to settle on a thread, once a receive queue could have been filled.
const SETTLING_CALLS: usize = 80;

/// A domain to make queues in, and some memory for their requests.
pub struct Bench {
    rig: Rig,
    locking: Locking,
    /// The parent domain of [`Locking::ThreadDomain`].
    parent: Option<Pd>,
    pub depth: u32,
    pub mr: Mr,
}

impl Bench {
    pub fn new(rig: &Rig, api: Api, locking: Locking, depth: usize) -> Self {
        let rig = Rig::new(rig.context.with_api(api));
        let parent = (locking == Locking::ThreadDomain).then(|| {
            let td = rig.context.alloc_td(0).expect("ibv_alloc_td");
            (rig.pd.parent_domain(Some(&td))).expect("ibv_alloc_parent_domain")
        });
        Self {
            mr: rig.memory(4096),
            rig,
            locking,
            parent,
            depth: depth as u32,
        }
    }

    fn pd(&self) -> &Pd {
        self.parent.as_ref().unwrap_or(&self.rig.pd)
    }

    /// Brings the locks of new queues to the state that they have in a program that has run for a while. The row
    /// posts sends, unless it gives the depth of its `receives`.
    pub fn settle(&self, targets: Targets, receives: Option<u32>) -> Targets {
        let calls = SETTLING_CALLS + receives.unwrap_or(0) as usize;
        let settle = || targets.take_locks(calls, receives.is_some());
        match self.locking {
            Locking::Revoked => thread::scope(|all| _ = all.spawn(settle)),
            _ => settle(),
        }
        targets
    }

    pub fn cq(&self) -> Cq {
        let spec = CqSpec {
            parent: self.parent.as_ref(),
            ..CqSpec::of(2 * self.depth)
        };
        self.rig.cq_with(&spec)
    }

    pub fn srq(&self, sges: u32) -> Srq {
        (self.pd().create_srq(self.depth, sges)).expect("ibv_create_srq")
    }

    /// A QP with only a send queue.
    pub fn sender_spec(&self) -> QpSpec<'static> {
        QpSpec {
            send_wr: self.depth,
            recv_wr: 0,
            recv_sge: 0,
            ..QpSpec::default()
        }
    }

    /// A QP connected to itself.
    pub fn looped(&self, spec: &QpSpec, send_cq: &Cq, recv_cq: &Cq) -> Qp {
        let qp = (self.pd().create_qp(spec, send_cq, recv_cq)).expect("ibv_create_qp");
        qp.connect(qp.number(), &Path::default());
        qp
    }

    pub fn sender(&self, cq: &Cq) -> Qp {
        self.looped(&self.sender_spec(), cq, cq)
    }

    /// So many shallow QPs, with a receive queue each if `receives`.
    pub fn crowd(&self, qps: usize, receives: bool, cq: &Cq) -> Vec<Qp> {
        let spec = QpSpec {
            send_wr: SHALLOW,
            recv_wr: SHALLOW * u32::from(receives),
            recv_sge: receives.into(),
            ..self.sender_spec()
        };
        (0..qps).map(|_| self.looped(&spec, cq, cq)).collect()
    }

    /// A QP that sends to its own receive queue, or to `srq`.
    pub fn receiver(&self, kind: QpType, recv_sge: u32, srq: Option<&Srq>) -> End {
        let recv_wr = if srq.is_some() { 0 } else { self.depth };
        let spec = QpSpec {
            kind,
            recv_wr,
            recv_sge,
            srq,
            ..self.sender_spec()
        };
        let (send_cq, recv_cq) = (self.cq(), self.cq());
        End {
            qp: self.looped(&spec, &send_cq, &recv_cq),
            send_cq,
            recv_cq,
            mr: self.mr.clone(),
        }
    }

    pub fn write(&self, sges: usize, len: usize) -> Wr {
        let sges = (0..sges).map(|index| self.mr.sge(64 * index, len));
        Wr::new(0, Op::Write(self.mr.at(2048)), sges)
    }

    pub fn send(&self, len: usize) -> Wr {
        Wr::new(0, Op::Send, [self.mr.sge(0, len)])
    }

    /// A datagram that `qp` sends to itself.
    pub fn datagram(&self, qp: &Qp) -> Wr {
        let ah = self.pd().create_ah(self.rig.context.own_address());
        self.send(64)
            .to(&ah.expect("ibv_create_ah"), qp.number(), QKEY)
    }

    /// A list of `count` receives, each of `sges` buffers that have room for a datagram.
    pub fn receives(&self, sges: u32, count: usize) -> List<ibv_recv_wr> {
        List::receives(
            (0..sges as usize).map(|index| self.mr.sge(1024 + 128 * index, 128)),
            count,
        )
    }

    /// Uses up a full queue of a [`Self::receiver`]'s receives, with copies of `wr`.
    pub fn deliver(&self, end: &End, wr: &Wr) {
        run_on_each([&end.qp], wr, self.depth as usize);
        drain(&end.send_cq, self.depth as usize);
    }
}

/// Posts `wr` so many times on each QP, and has the model do all that the QP has.
pub fn run_on_each<'a>(qps: impl IntoIterator<Item = &'a Qp>, wr: &Wr, times: usize) {
    let mut list = List::sends(wr, 1);
    for qp in qps {
        list.post(&Targets::qp(qp), times);
        ring();
    }
}
