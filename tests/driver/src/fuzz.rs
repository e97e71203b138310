//! The bodies of the fuzz targets. Any input is a valid script; a panic is a finding.

mod device;
mod verbs;

use arbitrary::Unstructured;
use hns_device::Chip;
use hns_sim::platform::Scatter;

pub use device::device;
pub use verbs::verbs;

use crate::Setup;

/// Keeps one run short, whatever its length.
const MAX_STEPS: usize = 256;

/// Draws values from the input, and zeros once it has run out.
struct Script<'a>(Unstructured<'a>);

impl<'a> Script<'a> {
    fn new(input: &'a [u8]) -> Self {
        Self(Unstructured::new(input))
    }

    fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    fn any<T: arbitrary::Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.choose_index(limit).unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn one_of<'b, T>(&mut self, objects: &'b [T]) -> Option<&'b T> {
        objects.get(self.below(objects.len()))
    }

    fn rarely(&mut self) -> bool {
        self.any::<u8>() >= 240
    }

    /// Mostly `sane`, so that scripts get past the first check. Otherwise a number at an edge, or any.
    fn mostly(&mut self, sane: u64) -> u64 {
        if !self.rarely() {
            return sane;
        }
        let (power, any) = (1_u64 << self.below(64), self.any());
        self.pick(&[
            0,
            power,
            power - 1,
            power.wrapping_neg(),
            sane.wrapping_add(1),
            sane ^ power,
            any,
        ])
    }

    fn setup(&mut self, chip: Chip) -> Setup {
        let mut setup = Setup::new(chip);
        let hip09 = chip == Chip::Hip09;
        let features = &mut setup.config.features;
        features.owner_mode = self.any();
        features.rq_inline = self.any();
        features.cqe_inline = hip09 && self.any();
        features.srq_record = self.any();
        features.cq_record = !self.rarely();
        setup.config.qps = 256;
        setup.settings.scatter =
            self.pick(&[Scatter::Pages, Scatter::Blocks(14), Scatter::Contiguous]);
        setup
    }
}
