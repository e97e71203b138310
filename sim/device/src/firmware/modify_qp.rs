//! The one command that changes a QP, and what each change of state sets in motion.

use hns_hw::context::{QpState, Qpc, Transport};
use hns_hw::{Field, PAGE_SIZE};

use super::MAX_MTU;
use super::mailbox::Modification;
use crate::Chip;
use crate::engine::Engine;
use crate::memory::Table;
use crate::queue::{QpFields, QpRings};
use crate::trace::describe;
use crate::violation::Outcome;

impl Modification<Qpc> {
    fn sets(&self, field: Field<Qpc>) -> bool {
        !self.keep.is_set(field)
    }
}

impl Engine<'_> {
    pub(super) fn modify_qp(&mut self, qpn: u32, input: u64) -> Outcome {
        use QpState as S;
        let mut qp = self.slot::<Qpc>(qpn)?;
        let len = self.state.tables.entry_bytes(Table::Qpc);
        let mut old: Qpc = self.read_layout(qp.address, len)?;
        let change = self.read_modification::<Qpc>(qpn, input)?;
        // The vendor's driver does not reset QP 1 when it destroys it, and later takes the new one to INIT.
        if qpn == 1 && old.state() != S::INIT && change.applied_to(old).state() == S::INIT {
            self.state.scheduler.forget(qpn);
            old = Qpc::ZERO;
        }
        *qp = change.applied_to(old);
        self.trace(|| describe::context("result", qpn, &*qp, &Qpc::ZERO));

        match (old.state(), qp.state()) {
            (_, S::RST) | (S::INIT | S::RTR | S::RTS | S::ERR, S::ERR) => {}
            (S::INIT, S::INIT) | (S::RTR, S::RTR) | (S::RTR | S::RTS, S::RTS) => {}
            (S::RST, S::INIT) => self.check_new_qp(qpn, &qp)?,
            (S::INIT, S::RTR) => self.check_receiver(&qp)?,
            // The driver has not yet heard of an error that the device found.
            (S::ERR, S::RTS) => qp.set(Qpc::QP_ST, S::ERR),
            (S::RST, S::ERR) if self.config.late_flush => return Ok(()),
            (from, to) => {
                return Err(violation!(
                    Command,
                    "a QP cannot go from {from:?} to {to:?}"
                ));
            }
        }
        self.check_features(&qp)?;
        if !matches!(qp.state(), S::RST | S::ERR) {
            self.place_rings(&mut qp, &change)?;
        }
        self.write_layout(qp.address, len, &*qp)?;
        self.check_modification_rules(old.state(), &qp);

        if change.sets(Qpc::WQE_SGE_BA) && qp.is_set(Qpc::DCA_MODE) {
            self.state.ring_owners.attach(qpn);
        }
        match qp.state() {
            S::RST => {
                self.state.scheduler.forget(qpn);
                self.state.ring_owners.detach(qpn);
                self.state.direct_wqes.forget(qpn);
            }
            S::RTS if qp.is_set(Qpc::OWNER_MODE) => self.state.scheduler.allow_prefetch(qpn),
            S::ERR if change.sets(Qpc::QP_ST) => {
                self.note_flush(&qp);
                self.flush(&mut qp)?;
                self.begin_slow_flush(qpn);
                if old.state() != S::ERR {
                    self.finish_entering_error(&qp);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn check_new_qp(&mut self, qpn: u32, qpc: &Qpc) -> Outcome {
        let transport = qpc.transport();
        require!(
            transport.name().is_some(),
            Command,
            "no transport {transport:?}"
        );
        self.probe_sccc(qpn)
    }

    pub fn probe_sccc(&mut self, qpn: u32) -> Outcome {
        let congestion = self.locate(Table::Sccc, qpn)?;
        self.probe(
            congestion.ok_or_else(|| violation!(Table, "the QP has no SCCC chunk"))?,
            "SCCC",
        )
    }

    fn check_receiver(&mut self, qpc: &Qpc) -> Outcome {
        let rings = QpRings::of(qpc);
        require!(
            rings.rq.is_none() || 1 << qpc.get(Qpc::RQWS) <= self.config.receive_slots(),
            Command,
            "too many receive SGEs"
        );
        if qpc.transport() != Transport::UD {
            require!(
                (1..=MAX_MTU).contains(&qpc.get(Qpc::MTU)),
                Command,
                "no such MTU"
            );
            self.probe(qpc.get(Qpc::IRRL_BA), "IRRL")?;
            self.probe(qpc.get(Qpc::TRRL_BA), "TRRL")?;
        }
        if qpc.is_set(Qpc::SQ_SHIFT) {
            for (name, ring) in [("sq", Some(rings.sq)), ("sge", rings.sge), ("rq", rings.rq)] {
                ring.inspect(|ring| self.trace_ring(name, ring));
            }
        }
        Ok(())
    }

    fn check_features(&self, qpc: &Qpc) -> Outcome {
        let offered = self.config.features;
        for (name, used, offered) in [
            ("XRC", qpc.transport() == Transport::XRC, offered.xrc),
            (
                "an RQ record",
                qpc.is_set(Qpc::RQ_RECORD_EN),
                offered.qp_record,
            ),
            ("RQ inline", qpc.is_set(Qpc::RQIE), offered.rq_inline),
            ("CQE inline", qpc.is_set(Qpc::CQEIE), offered.cqe_inline),
            (
                "owner mode",
                qpc.is_set(Qpc::OWNER_MODE),
                offered.owner_mode,
            ),
            ("DCA", qpc.is_set(Qpc::DCA_MODE), offered.dca),
        ] {
            require!(offered || !used, Command, "{name} is not offered");
        }
        Ok(())
    }

    /// Takes in the "current page" fields, which name the pages that hold each ring's position.
    fn place_rings(&mut self, qpc: &mut Qpc, change: &Modification<Qpc>) -> Outcome {
        let QpRings { sq, sge, rq } = QpRings::of(qpc);
        // HIP08's free-MR QPs never tell their sizes, so their later regions cannot be found.
        let sizes_known = qpc.is_set(Qpc::SQ_SHIFT);
        for (name, ring, current, position) in [
            ("SQ", Some(sq), Qpc::SQ_CUR_BLK_ADDR, Qpc::SQ_CONSUMER_IDX),
            (
                "SQ retry",
                Some(sq),
                Qpc::RX_SQ_CUR_BLK_ADDR,
                Qpc::SQ_CONSUMER_IDX,
            ),
            ("SGE area", sge, Qpc::SQ_CUR_SGE_BLK_ADDR, Qpc::CUR_SGE_IDX),
            ("RQ", rq, Qpc::RQ_CUR_BLK_ADDR, Qpc::RQ_CONSUMER_IDX),
        ] {
            // RESET to INIT sets every field, most of them to zero.
            let page = qpc.get(current);
            let Some(ring) = ring.filter(|_| change.sets(current) && page != 0 && sizes_known)
            else {
                continue;
            };
            let position = qpc.get(position) as u32;
            let mut cached = vec![page];
            if current == Qpc::RQ_CUR_BLK_ADDR && self.config.chip == Chip::Hip08 {
                cached.push(qpc.get(Qpc::RQ_NXT_BLK_ADDR));
            }
            self.check_cached_pages(&ring, position, &cached, name)?;
            if ring.translation.hops == 0 {
                // From here on the field holds the start of the contiguous ring.
                let pages_before = ring.offset(position) & !(PAGE_SIZE as u64 - 1);
                qpc.set(current, page.wrapping_sub(pages_before));
            }
        }
        Ok(())
    }
}
