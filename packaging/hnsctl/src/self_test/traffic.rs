//! The checks of a pair of QPs, with every byte compared.

use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};

use crate::verbs::{Loopback, Operation, Outcome, Request, Shape, Side, Span, Transport};

/// On both sides of what fits a WQE, a page and a packet; the last needs a table of many pages.
const LENGTHS: [usize; 6] = [1, 32, 33, 4096, 4097, (1 << 20) + 3];
/// Sources lie in the first half of the buffer, and destinations in the second.
const HALF: usize = 2 << 20;
pub const BUFFER: usize = 2 * HALF;
/// Odd, and not alike within a page, so that a wrong page or offset cannot pass.
pub const SOURCE: usize = 4001;
pub const DESTINATION: usize = HALF + 8191;
/// How much is checked on each side of a destination.
pub const MARGIN: usize = 64;
/// Where the network header goes that comes before a datagram.
const HEADER: Span = Span::new(HALF, 40);
/// The bytes of each message in a burst.
const SLOT: usize = 24;

/// Bytes that depend on their position, with no short period.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let byte = |position: usize| {
        let mixed = (position as u64 + 1 + ((seed as u64) << 32)).wrapping_mul(GOLDEN_RATIO);
        (mixed ^ mixed >> 32)
            .wrapping_mul(GOLDEN_RATIO)
            .to_be_bytes()[0]
    };
    (0..length).map(byte).collect()
}

pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        None => Ok(()),
        Some(at) => bail!(
            "byte {} is {:#04x}, not {:#04x}",
            at as isize - MARGIN as isize,
            found[at],
            expected[at]
        ),
    }
}

/// Fills `pieces`, and spoils [`DESTINATION`]. Returns what that must hold, with its margins, once
/// they have been moved there.
fn prepare(pair: &mut Loopback<'_>, pieces: &[Span], seed: usize) -> Vec<u8> {
    let length: usize = pieces.iter().map(|piece| piece.length).sum();
    let expected = pattern(seed, length + 2 * MARGIN);
    let mut before = expected.clone();
    before[MARGIN..][..length].iter_mut().for_each(|b| *b = !*b);
    pair.store(DESTINATION - MARGIN, &before);
    let mut rest = &expected[MARGIN..];
    for piece in pieces {
        pair.store(piece.offset, &rest[..piece.length]);
        rest = &rest[piece.length..];
    }
    expected
}

fn holds(pair: &Loopback<'_>, expected: &[u8]) -> Result<()> {
    compare(&pair.load(DESTINATION - MARGIN, expected.len()), expected)
}

pub fn request(id: usize, operation: Operation, local: &[Span], remote: Span) -> Request<'_> {
    Request {
        id: id as u64,
        operation,
        local,
        remote,
        signalled: true,
    }
}

/// Runs one request to its end.
fn execute(pair: &Loopback<'_>, request: Request<'_>, outcome: Outcome) -> Result<()> {
    pair.post(Side::Requester, &[request])?;
    pair.complete(Side::Requester, request.id, outcome)
        .map(drop)
}

/// Sends `pieces` into the buffers `parts`, which make up [`DESTINATION`].
fn send(
    pair: &mut Loopback<'_>,
    operation: Operation,
    pieces: &[Span],
    parts: &[Span],
    seed: usize,
) -> Result<()> {
    let expected = prepare(pair, pieces, seed);
    let header = (pair.shape.transport == Transport::Ud).then_some(HEADER);
    let parts: Vec<_> = header.iter().chain(parts).copied().collect();
    pair.post_recv(Side::Responder, seed as u64, &parts)?;
    execute(
        pair,
        request(seed, operation, pieces, HEADER),
        Outcome::SUCCESS,
    )?;
    let length = pair
        .complete(Side::Responder, seed as u64, Outcome::SUCCESS)
        .context("the receive")?;
    ensure!(
        length == parts.iter().map(|part| part.length).sum::<usize>(),
        "{length} bytes were received"
    );
    holds(pair, &expected)
}

/// Moves `pieces` to [`DESTINATION`], and checks them there, and the margins around them.
fn transfer(
    pair: &mut Loopback<'_>,
    operation: Operation,
    pieces: &[Span],
    seed: usize,
) -> Result<()> {
    let destination = [Span::new(
        DESTINATION,
        pieces.iter().map(|piece| piece.length).sum(),
    )];
    let request = match operation {
        Operation::Send | Operation::InlineSend => {
            return send(pair, operation, pieces, &destination, seed);
        }
        Operation::Read => request(seed, operation, &destination, pieces[0]),
        _ => request(seed, operation, pieces, destination[0]),
    };
    let expected = prepare(pair, pieces, seed);
    execute(pair, request, Outcome::SUCCESS)?;
    holds(pair, &expected)
}

fn each_length(
    pair: &mut Loopback<'_>,
    operation: Operation,
    lengths: impl IntoIterator<Item = usize>,
) -> Result<()> {
    lengths.into_iter().try_for_each(|length| {
        transfer(pair, operation, &[Span::new(SOURCE, length)], length)
            .with_context(|| format!("{length} bytes"))
    })
}

pub fn sends(pair: &mut Loopback<'_>) -> Result<()> {
    let most = match pair.shape.transport {
        Transport::Ud => pair.mtu,
        _ => usize::MAX,
    };
    each_length(
        pair,
        Operation::Send,
        LENGTHS.map(|length| length.min(most)),
    )
}

pub fn writes(pair: &mut Loopback<'_>) -> Result<()> {
    each_length(pair, Operation::Write, LENGTHS)
}

pub fn reads(pair: &mut Loopback<'_>) -> Result<()> {
    each_length(pair, Operation::Read, LENGTHS)
}

/// On both sides of what fits a WQE of either kind, as far as the QP allows.
pub fn inline_sends(pair: &mut Loopback<'_>) -> Result<()> {
    let most = pair.longest_inline();
    let lengths = [1, 8, 9, 32, 33, most].map(|length| length.min(most));
    each_length(pair, Operation::InlineSend, lengths)
}

/// The device may put a short message into its completion, or over its receive WQE. The provider then
/// copies it, into one buffer or two.
pub fn short_receives(pair: &mut Loopback<'_>) -> Result<()> {
    let lengths = [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65];
    each_length(pair, Operation::Send, lengths)?;
    lengths.into_iter().skip(1).try_for_each(|length| {
        let first = length / 2;
        let parts = [
            Span::new(DESTINATION, first),
            Span::new(DESTINATION + first, length - first),
        ];
        send(
            pair,
            Operation::Send,
            &[Span::new(SOURCE, length)],
            &parts,
            length,
        )
        .with_context(|| format!("{length} bytes into two buffers"))
    })
}

/// More SGEs than a WQE holds, in falling order.
pub fn gather(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = |index| Span::new(index * 2 * SOURCE, SOURCE + index);
    let pieces: Vec<_> = (0..Shape::SGES).rev().map(piece).collect();
    transfer(pair, Operation::Write, &pieces, 0)
}

pub fn atomics(pair: &mut Loopback<'_>) -> Result<()> {
    const START: u64 = 0x0123_4567_ffff_ffff;
    const OTHER: u64 = 0xfedc_ba98_7654_3210;
    let (result, target) = (Span::new(0, 8), Span::new(HALF, 8));
    let swap = |compare, swap| Operation::CompareSwap { compare, swap };
    pair.store(target.offset, &START.to_ne_bytes());
    for (operation, old, new) in [
        (Operation::FetchAdd(1), START, START + 1),
        (swap(START, OTHER), START + 1, START + 1),
        (swap(START + 1, OTHER), START + 1, OTHER),
    ] {
        execute(
            pair,
            request(0, operation, &[result], target),
            Outcome::SUCCESS,
        )?;
        for (span, expected) in [(result, old), (target, new)] {
            let found = pair.load(span.offset, span.length);
            let expected = expected.to_ne_bytes();
            ensure!(
                found == expected,
                "{operation:x?} left {found:02x?}, not {expected:02x?}"
            );
        }
    }
    Ok(())
}

/// Goes round every ring more than twice, so that each owner bit changes both ways.
pub fn ring_wrap(pair: &mut Loopback<'_>) -> Result<()> {
    each_length(pair, Operation::Send, 1..=2 * Shape::DEPTH + 1)
}

/// Posts `count` writes with no poll between, in lists whose lengths are `lists` in turn. Of each
/// `signal` the last asks for a completion. Returns what must then arrive.
pub fn burst(
    pair: &mut Loopback<'_>,
    count: usize,
    lists: &[usize],
    signal: usize,
    seed: usize,
) -> Result<Vec<u8>> {
    let sources: Vec<_> = (0..count)
        .map(|index| Span::new(SOURCE + 2 * SLOT * index, SLOT))
        .collect();
    let expected = prepare(pair, &sources, seed);
    let write = |index: usize| {
        let to = Span::new(DESTINATION + SLOT * index, SLOT);
        Request {
            signalled: (index + 1) % signal == 0,
            ..request(index, Operation::Write, &sources[index..=index], to)
        }
    };
    let requests: Vec<_> = (0..count).map(write).collect();
    post_in_lists(pair, &requests, lists)?;
    Ok(expected)
}

/// Posts `requests` in lists whose lengths are `lists` in turn.
pub fn post_in_lists(pair: &Loopback<'_>, requests: &[Request<'_>], lists: &[usize]) -> Result<()> {
    let (mut rest, mut lists) = (requests, lists.iter().cycle());
    while let Some(&length) = lists.next().filter(|_| !rest.is_empty()) {
        let list;
        (list, rest) = rest.split_at(length.min(rest.len()));
        pair.post(Side::Requester, list)?;
    }
    Ok(())
}

/// Waits for data of which no completion tells.
pub fn arrives(pair: &Loopback<'_>, expected: &[u8]) -> Result<()> {
    for _ in 0..1000 {
        if holds(pair, expected).is_ok() {
            break;
        }
        thread::sleep(Duration::from_millis(10));
    }
    holds(pair, expected)
}

/// On HIP09 a lone request goes as a direct WQE, and a list by the doorbell. Here they follow each
/// other while the device is busy, round the ring's end.
pub fn lone_and_listed(pair: &mut Loopback<'_>) -> Result<()> {
    const COUNT: usize = Shape::DEPTH - 4;
    (0..4).try_for_each(|round| {
        let expected = burst(pair, COUNT, &[1, 1, 1, 3, 1, 2], COUNT, round)?;
        pair.complete(Side::Requester, COUNT as u64 - 1, Outcome::SUCCESS)?;
        holds(pair, &expected)
    })
}

/// We report one entry more than the C provider, since the model can use every one.
pub fn full_cq(pair: &mut Loopback<'_>) -> Result<()> {
    let count = pair.cq_depth().min(Shape::DEPTH);
    (0..2).try_for_each(|round| {
        let expected = burst(pair, count, &[count], 1, round)?;
        arrives(pair, &expected)?;
        // A write's completion comes a little after its data.
        thread::sleep(Duration::from_millis(20));
        (0..count as u64).try_for_each(|id| {
            pair.complete(Side::Requester, id, Outcome::SUCCESS)
                .map(drop)
        })?;
        pair.expect_none(Side::Requester)
    })
}

/// What a QP has when it fails is flushed, and so is what is posted afterwards.
pub fn flush(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = [Span::new(SOURCE, SLOT)];
    transfer(pair, Operation::Write, &piece, 0)?;
    (0..2).try_for_each(|id| pair.post_recv(Side::Responder, id, &piece))?;
    pair.fail(Side::Responder)?;
    pair.post_recv(Side::Responder, 2, &piece)?;
    for id in 0..3 {
        pair.complete(Side::Responder, id, Outcome::FLUSHED)
            .context("a receive")?;
    }
    pair.fail(Side::Requester)?;
    (1..3).try_for_each(|id| {
        execute(
            pair,
            request(id, Operation::Write, &piece, piece[0]),
            Outcome::FLUSHED,
        )
    })
}

pub fn bad_key(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = [Span::new(SOURCE, MARGIN)];
    let length = prepare(pair, &piece, 0).len();
    let before = pair.load(DESTINATION - MARGIN, length);
    let write = request(
        0,
        Operation::WriteWithBadKey,
        &piece,
        Span::new(DESTINATION, MARGIN),
    );
    execute(pair, write, Outcome::REFUSED)?;
    holds(pair, &before)
}

/// Has the responder send too, while it has a receive waiting, and then uses that receive.
pub fn receive_outlasts(
    pair: &mut Loopback<'_>,
    seed: usize,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (piece, to) = (
        [Span::new(SOURCE, SOURCE)],
        [Span::new(DESTINATION, SOURCE)],
    );
    let expected = prepare(pair, &piece, seed);
    pair.post_recv(Side::Responder, 1, &to)?;
    pair.post(
        Side::Responder,
        &[request(
            2,
            Operation::Write,
            &piece,
            Span::new(HALF / 2, SOURCE),
        )],
    )?;
    pair.complete(Side::Responder, 2, Outcome::SUCCESS)?;
    meanwhile()?;
    execute(
        pair,
        request(3, Operation::Send, &piece, HEADER),
        Outcome::SUCCESS,
    )?;
    pair.complete(Side::Responder, 1, Outcome::SUCCESS)
        .context("the receive")?;
    holds(pair, &expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_pages_in_the_wrong_order_are_noticed() {
        const PAGE: usize = 4096;
        let expected = pattern(0, MARGIN + 2 * PAGE);
        let mut found = expected.clone();
        compare(&found, &expected).unwrap();
        found[MARGIN..].rotate_left(PAGE);
        let error = compare(&found, &expected).unwrap_err().to_string();
        assert!(error.starts_with("byte 0 is"), "{error}");
    }
}
