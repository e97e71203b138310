//! What a pool counts, for `hnsdv_query_dca`, the log and `hnsctl`.

#![forbid(unsafe_code)]

use hns_kernel_abi::registry::Context;

use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::heap::Ref;
use crate::log::Log;

pub struct Statistics {
    /// The listing of the pool's context.
    listed: Ref<Context>,
    /// The most that the pool's QPs would have taken without DCA.
    peak_demand: u64,
    pub attaches: u64,
    pub reclaims: u64,
}

impl Statistics {
    pub fn new(listed: Ref<Context>, limit: u64, keeps_receives: bool) -> Self {
        listed.has_pool.set(1);
        listed.keeps_receives.set(keeps_receives.into());
        listed.pool_limit.set(limit.try_into().unwrap_or(u32::MAX));
        Self {
            listed,
            peak_demand: 0,
            attaches: 0,
            reclaims: 0,
        }
    }

    pub fn publish(&mut self, size: u64, demand: u64) {
        let listed = &self.listed;
        self.peak_demand = self.peak_demand.max(demand);
        listed.pool_size.set(size);
        listed.pool_peak.set(listed.pool_peak.get().max(size));
        listed.pool_demand.set(demand);
    }

    pub fn report(&self, now: &hnsdv_dca_counters, log: &Log) {
        let peak = self.listed.pool_peak.get();
        log.note(format_args!(
            "DCA counters: pool_size {}, free_size {}, attached_qps {}, attaches {}, reclaims {}, peak_size {peak}, saved_at_peak {}",
            now.pool_size, now.free_size, now.attached_qps, now.attaches, now.reclaims, self.peak_demand.saturating_sub(peak)
        ));
    }
}
