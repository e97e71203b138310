//! A QP's use of an SRQ, through which the SRQ knows the CQs that its requests complete on.

use super::Srq;
use crate::cq::Cq;
use crate::errno::Result;
use crate::heap::{Ref, Use};
use crate::sync::Mutex;

/// In the order of their addresses, each with how many of the SRQ's QPs receive on it.
#[derive(Default)]
pub struct ReceiveCqs(Mutex<Vec<(Use<Cq>, usize)>>);

fn search(all: &[(Use<Cq>, usize)], cq: Ref<Cq>) -> std::result::Result<usize, usize> {
    all.binary_search_by_key(&&raw const *cq, |(listed, _)| &raw const **listed)
}

pub struct Attachment {
    srq: Use<Srq>,
    cq: Ref<Cq>,
}

impl Attachment {
    /// For a QP that receives on `cq`.
    pub fn new(srq: Ref<Srq>, cq: Ref<Cq>) -> Result<Self> {
        let mut all = srq.receive_cqs.0.lock();
        match search(&all, cq) {
            Ok(index) => all[index].1 += 1,
            Err(index) => {
                all.try_reserve(1)?;
                all.insert(index, (Use::new(cq), 1));
            }
        }
        let srq = Use::new(srq);
        Ok(Self { srq, cq })
    }

    /// Completes the SRQ's oldest request, in place of a device that is gone. Returns its id. That waits
    /// while any of the CQs holds a receive, which may be a message that one of these requests has got.
    pub fn flush_oldest(&self) -> Option<u64> {
        let Srq {
            ring, receive_cqs, ..
        } = &*self.srq;
        let all = ring.is_busy().then(|| receive_cqs.0.lock())?;
        ring.flush_oldest(|| !all.iter().any(|(cq, _)| cq.holds_receive()))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut all = self.srq.receive_cqs.0.lock();
        if let Ok(index) = search(&all, self.cq) {
            all[index].1 -= 1;
            if all[index].1 == 0 {
                all.remove(index);
            }
        }
    }
}
