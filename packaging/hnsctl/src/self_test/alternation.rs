//! Requests that use the ring of extended SGEs, among requests that do not.
//!
//! The vendor says that every WQE must carry the current index into that ring, even one that puts
//! nothing there. A card that is given a stale one would read the wrong SGEs for a later request.

use anyhow::{Context as _, Result, ensure};

use super::traffic::{DESTINATION, MARGIN, SOURCE, compare, pattern, post_in_lists, request};
use crate::verbs::{Loopback, Operation, Outcome, Request, Shape, Side, Span};

const LAPS: usize = 3;
const SGE_BYTES: usize = 16;
/// The SGEs that fit in an RC WQE.
const OWN_SGES: usize = 2;
/// The part of the source, and of the destination, that each request of a round has to itself.
const STRIDE: usize = 512;
const SOURCES: usize = SOURCE.next_multiple_of(size_of::<u64>());
const DESTINATIONS: usize = DESTINATION.next_multiple_of(size_of::<u64>());

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// With this many SGEs.
    Write(usize),
    Read,
    /// With this many bytes, or as many as the QP takes.
    InlineSend(usize),
    FetchAdd,
    CompareSwap,
}

/// Their number is odd, so a WQE is of another kind on each lap. Gathers alternate with the others
/// even on a QP that takes no long inline data.
const KINDS: [Kind; 17] = [
    Kind::Write(Shape::SGES),
    Kind::Write(1),
    Kind::Write(3),
    Kind::InlineSend(8),
    Kind::Write(Shape::SGES),
    Kind::FetchAdd,
    Kind::Write(Shape::SGES),
    Kind::Read,
    Kind::Write(3),
    Kind::CompareSwap,
    Kind::Write(Shape::SGES),
    Kind::Write(OWN_SGES),
    Kind::InlineSend(256),
    Kind::Write(1),
    Kind::InlineSend(33),
    Kind::InlineSend(32),
    Kind::InlineSend(200),
];
/// The requests that are outstanding together.
const ROUND: usize = 3 * KINDS.len();
/// The lengths of the lists in which they are posted. On HIP09 a lone request is a direct WQE.
const LISTS: [usize; 5] = [1, 1, 4, 1, 7];

/// One request of a round.
struct Step {
    kind: Kind,
    operation: Operation,
    local: Vec<Span>,
    remote: Span,
}

impl Step {
    /// The request at `index`. `expected` holds the destinations, and is given what it will do there.
    fn plan(index: usize, inline_limit: usize, sources: &[u8], expected: &mut [u8]) -> Self {
        let (kind, start) = (KINDS[index % KINDS.len()], index * STRIDE + MARGIN);
        let from = |offset, length| Span::new(SOURCES + start + offset, length);
        let to = |offset, length| Span::new(DESTINATIONS + start + offset, length);
        let expected = &mut expected[start..];
        let mut gather = |pieces: &[Span]| {
            let bytes = |piece: &Span| &sources[piece.offset - SOURCES..][..piece.length];
            let bytes: Vec<u8> = pieces.iter().flat_map(bytes).copied().collect();
            expected[..bytes.len()].copy_from_slice(&bytes);
            to(0, bytes.len())
        };
        let (operation, local, remote) = match kind {
            Kind::Write(sges) => {
                let piece = |number| from(100 * number, 5 + index + number);
                let pieces: Vec<_> = (0..sges).rev().map(piece).collect();
                let remote = gather(&pieces);
                (Operation::Write, pieces, remote)
            }
            Kind::Read => {
                let remote = from(0, 5 + index);
                (Operation::Read, vec![gather(&[remote])], remote)
            }
            Kind::InlineSend(length) => {
                let piece = from(0, length.min(inline_limit));
                (Operation::InlineSend, vec![piece], gather(&[piece]))
            }
            Kind::FetchAdd | Kind::CompareSwap => {
                let word = |bytes: &[u8]| u64::from_ne_bytes(std::array::from_fn(|at| bytes[at]));
                let (compare, swap) = (word(expected), word(&sources[start..]));
                let (operation, new) = match kind {
                    Kind::FetchAdd => (Operation::FetchAdd(swap), compare.wrapping_add(swap)),
                    _ => (Operation::CompareSwap { compare, swap }, swap),
                };
                expected[..16].copy_from_slice([new, compare].map(u64::to_ne_bytes).as_flattened());
                (operation, vec![to(8, 8)], to(0, 8))
            }
        };
        Self {
            kind,
            operation,
            local,
            remote,
        }
    }

    fn is_send(&self) -> bool {
        self.operation == Operation::InlineSend
    }

    /// How many entries it takes in the ring of extended SGEs.
    fn extended_sges(&self) -> usize {
        match self.remote.length.div_ceil(SGE_BYTES) {
            entries if self.is_send() && entries > OWN_SGES => entries,
            _ => self.local.len().saturating_sub(OWN_SGES),
        }
    }
}

/// Goes on until the ring of extended SGEs has been gone round [`LAPS`] times. The send ring has been
/// gone round more often by then.
pub fn run(pair: &mut Loopback<'_>) -> Result<()> {
    let inline_limit = pair.longest_inline();
    // No verb tells the ring's size. Each WQE has a share of it, and the C provider gives it a page
    // at least.
    let share = pair.sge_limit().max(pair.inline_limit() / SGE_BYTES);
    let ring =
        (Shape::DEPTH * share.next_power_of_two()).max(crate::verbs::page_size() / SGE_BYTES);
    let (mut used, mut number) = (0, 0);
    while used < LAPS * ring {
        used += round(pair, inline_limit, number).with_context(|| format!("round {number}"))?;
        number += 1;
    }
    Ok(())
}

/// Returns how many extended SGEs it has used.
fn round(pair: &mut Loopback<'_>, inline_limit: usize, number: usize) -> Result<usize> {
    let sources = pattern(2 * number, ROUND * STRIDE);
    let mut expected = pattern(2 * number + 1, ROUND * STRIDE);
    pair.store(SOURCES, &sources);
    pair.store(DESTINATIONS, &expected);
    let steps: Vec<_> = (0..ROUND)
        .map(|index| Step::plan(index, inline_limit, &sources, &mut expected))
        .collect();

    let mut requests: Vec<Request<'_>> = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        if step.is_send() {
            pair.post_recv(Side::Responder, index as u64, &[step.remote])?;
        }
        requests.push(request(index, step.operation, &step.local, step.remote));
    }
    let mut lists = LISTS;
    lists.rotate_left(number % LISTS.len());
    post_in_lists(pair, &requests, &lists)?;

    let name = |index: usize| format!("request {index}, {:?}", steps[index].kind);
    for (index, step) in steps.iter().enumerate() {
        let complete = |side| pair.complete(side, index as u64, Outcome::SUCCESS);
        complete(Side::Requester).with_context(|| name(index))?;
        if step.is_send() {
            let length = complete(Side::Responder).with_context(|| name(index))?;
            ensure!(
                length == step.remote.length,
                "{}: {length} bytes were received",
                name(index)
            );
        }
    }
    let found = pair.load(DESTINATIONS, expected.len());
    for (index, (found, expected)) in found
        .chunks(STRIDE)
        .zip(expected.chunks(STRIDE))
        .enumerate()
    {
        compare(found, expected).with_context(|| name(index))?;
    }
    Ok(steps.iter().map(Step::extended_sges).sum())
}
