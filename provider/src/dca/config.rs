//! A pool's settings, from `hnsdv_open_device` or from the environment.

#![forbid(unsafe_code)]

use hns_kernel_abi::dca::DEFAULT_IDLE;

use crate::abi::hnsdv::hnsdv_context_attr;
use crate::abi::hnsdv::hnsdv_context_attr_flags::HNSDV_CONTEXT_FLAGS_DCA;
use crate::abi::hnsdv::hnsdv_context_comp_mask::*;
use crate::environment::{parse_milliseconds, parse_size, parse_switch, variable};
use crate::errno::{Errno, Result};
use crate::log::Log;
use crate::os::page_size;

/// openEuler's default, for a program that opens its own pool.
const PROGRAMS_UNIT_PAGES: u64 = 16;
/// The kernel takes a chunk's length as 32 bits.
pub const LARGEST_CHUNK: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The step by which the pool grows: whole system pages.
    pub unit: u64,
    /// The pool's largest size: whole units.
    pub max: u64,
    /// The free bytes to keep, which are `u64::MAX` if the pool never shrinks.
    pub min: u64,
    /// Whether QPs use the pool without asking to.
    pub every_qp: bool,
    /// The milliseconds for which a QP is quiet before it gives its ring back.
    pub idle: u64,
}

impl Config {
    /// `None` if nobody asks for DCA. A pool that the program asks for ignores the environment's sizes.
    pub fn choose(attr: Option<&hnsdv_context_attr>, log: &Log) -> Result<Option<Self>> {
        const DCA: u64 = HNSDV_CONTEXT_FLAGS_DCA as u64;
        const PRIME: u64 = HNSDV_CONTEXT_MASK_DCA_PRIME_QPS as u64;
        const UNIT: u64 = HNSDV_CONTEXT_MASK_DCA_UNIT_SIZE as u64;
        const MAX: u64 = HNSDV_CONTEXT_MASK_DCA_MAX_SIZE as u64;
        const MIN: u64 = HNSDV_CONTEXT_MASK_DCA_MIN_SIZE as u64;
        let page = page_size() as u64;
        let every_qp = variable(c"HNS_DCA", parse_switch).unwrap_or(false);
        if let Some(attr) = attr {
            log.supported("hnsdv's flags", attr.flags, DCA)
                .or(Err(Errno::EINVAL))?;
            log.supported(
                "hnsdv's comp_mask",
                attr.comp_mask,
                PRIME | UNIT | MAX | MIN,
            )
            .or(Err(Errno::EINVAL))?;
        }
        let config = match attr.filter(|attr| attr.flags & DCA != 0) {
            Some(attr) => {
                let given = |bit, value| (attr.comp_mask & bit != 0).then_some(value);
                Self::sized(
                    page,
                    given(UNIT, attr.dca_unit_size.into()).unwrap_or(PROGRAMS_UNIT_PAGES * page),
                    given(MAX, attr.dca_max_size),
                    given(MIN, attr.dca_min_size),
                )
            }
            None if every_qp => {
                let [unit, max, min] = [
                    c"HNS_DCA_UNIT_SIZE",
                    c"HNS_DCA_MAX_SIZE",
                    c"HNS_DCA_MIN_SIZE",
                ]
                .map(|name| variable(name, parse_size));
                // With steps of a page, the pool is no larger than the rings would be.
                Self::sized(page, unit.unwrap_or(page), max, min.or(Some(0)))
            }
            None => return Ok(None),
        };
        if config.is_none() {
            log.note(format_args!("DCA is off, since its unit size is 0"));
        }
        let idle = variable(c"HNS_DCA_IDLE", parse_milliseconds).unwrap_or(DEFAULT_IDLE);
        Ok(config.map(|config| Self {
            every_qp,
            idle,
            ..config
        }))
    }

    fn sized(page: u64, unit: u64, max: Option<u64>, min: Option<u64>) -> Option<Self> {
        let unit = unit.min(LARGEST_CHUNK).next_multiple_of(page);
        let in_units = |bytes: u64| bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX);
        (unit != 0).then(|| Self {
            unit,
            max: max.map_or(u64::MAX, in_units),
            min: min.map_or(u64::MAX, in_units),
            every_qp: false,
            idle: DEFAULT_IDLE,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unit_is_whole_pages_and_the_limits_whole_units() {
        for page in [4096, 16384, 65536] {
            let config = Config::sized(page, page + 1, Some(2 * page + 1), Some(1)).unwrap();
            assert_eq!(
                (config.unit, config.max, config.min),
                (2 * page, 4 * page, 2 * page)
            );
            assert_eq!(
                Config::sized(page, page, Some(u64::MAX), None).unwrap().max,
                u64::MAX
            );
            assert_eq!(Config::sized(page, 0, Some(1), None), None);
        }
    }
}
