//! What each post and poll is held to.

use hns_bench_client::{COLD, Completions, Locking, Receives, Request, Row};

use crate::case::Case;

/// A share of infinity, or a speed-up of 0, is no limit.
pub struct Target {
    /// Our instructions over C 65's, on this machine and on arm64.
    pub share: f64,
    pub share_on_arm64: f64,
    /// C 65's time over ours, and its modelled cycles on arm64 over ours.
    pub speed_up: f64,
    pub speed_up_on_arm64: f64,
    /// Where the calls take half of C's time, a row may instead come this close to empty functions.
    pub of_floor: f64,
}

pub fn of(Case { row, locking }: Case) -> Target {
    use Request::{Atomic, Cold, Direct, Inline, List, OneSge};
    let classic = Target {
        share: 0.50,
        share_on_arm64: 0.55,
        speed_up: 2.0,
        speed_up_on_arm64: 2.0,
        of_floor: 0.0,
    };
    let extended = Target {
        share: 0.65,
        share_on_arm64: f64::INFINITY,
        of_floor: 1.25,
        ..classic
    };
    let target = match row {
        // C has it only on arm64.
        Row::PostSend(Direct) => Target {
            share: f64::INFINITY,
            speed_up: 0.0,
            ..classic
        },
        Row::Builder(Direct) => Target {
            share: f64::INFINITY,
            speed_up: 0.0,
            ..extended
        },
        Row::PostSend(Cold(COLD)) => Target {
            speed_up: 2.5,
            ..classic
        },
        Row::PostSend(Inline(33..) | Atomic) | Row::PollCq(Completions::Inline, _) => Target {
            share: 0.55,
            ..classic
        },
        Row::Hip08Recv(Receives { .. }) => Target {
            share: f64::INFINITY,
            speed_up: 1.5,
            ..classic
        },
        Row::Builder(Cold(_)) => Target {
            of_floor: 0.0,
            ..extended
        },
        Row::Builder(OneSge | Inline(..=32)) => Target {
            share: 0.45,
            ..extended
        },
        Row::Builder(List) => Target {
            share: 0.60,
            speed_up_on_arm64: 0.0,
            ..extended
        },
        Row::Builder(_) => extended,
        Row::StartPoll(..) => Target {
            speed_up_on_arm64: 0.0,
            ..extended
        },
        Row::PostSrqRecv(_) => Target {
            share: 0.65,
            ..classic
        },
        _ => classic,
    };
    match locking {
        // Both providers then pay the same atomic instruction.
        Locking::Revoked => Target {
            share: f64::INFINITY,
            share_on_arm64: f64::INFINITY,
            speed_up: 0.0,
            speed_up_on_arm64: 0.0,
            ..target
        },
        _ => target,
    }
}

/// The most cache misses that a cold row may have.
pub fn most_misses(row: Row) -> f64 {
    match row {
        Row::PollCq(..) => 3.3,
        Row::Builder(_) => 7.5,
        // It must also read how far the poller has come.
        Row::Refill => 7.5,
        _ => 5.5,
    }
}
