//! One thread posts while another moves the QP to ERR.
//!
//! The card learns the send queue's producer index both from doorbells and from the command that
//! starts a flush. The vendor says that flush completions go wrong if the two cross.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use super::traffic::{DESTINATION, SOURCE, request};
use crate::verbs::{Loopback, Operation, Outcome, Shape, Side, Span};

/// A fast device gets more rounds than these, for as long as [`DURATION`].
const ROUNDS: usize = 32;
const DURATION: Duration = Duration::from_millis(500);
/// Neither the send queue nor the CQ is ever full, so no post may be refused.
const OUTSTANDING: usize = Shape::DEPTH - 8;
const FROM: [Span; 1] = [Span::new(SOURCE, 8)];
const TO: Span = Span::new(DESTINATION, 8);

pub fn run(pair: &mut Loopback<'_>) -> Result<()> {
    let start = Instant::now();
    for number in (0..).take_while(|&number| number < ROUNDS || start.elapsed() < DURATION) {
        round(pair, number).with_context(|| format!("round {number}"))?;
        pair.reconnect()?;
    }
    Ok(())
}

fn round(pair: &Loopback<'_>, number: usize) -> Result<()> {
    let mut queue = Queue {
        pair,
        posted: 0,
        completed: 0,
        is_flushing: false,
    };
    let (fail, may_fail) = (pair.failer(Side::Requester), &AtomicBool::new(false));
    thread::scope(|scope| {
        let mover = thread::Builder::new().spawn_scoped(scope, move || {
            while !may_fail.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            fail()
        });
        let mover = mover.context("cannot start a thread")?;
        // The move meets the queue at a different depth in each round, and lone requests or lists.
        let (head_start, list) = (number * 7 % OUTSTANDING, [1, 1, 3][number % 3]);
        let mut post = || -> Result<()> {
            while !mover.is_finished() {
                may_fail.store(queue.posted >= head_start, Ordering::Relaxed);
                match queue.posted - queue.completed < OUTSTANDING {
                    true => queue.post(list)?,
                    false => queue.complete()?,
                }
                // The C provider's lock is not fair, so posts without a pause can keep the move out.
                if queue.posted > 2 * Shape::DEPTH {
                    thread::yield_now();
                }
            }
            Ok(())
        };
        let posting = post();
        may_fail.store(true, Ordering::Relaxed);
        mover.join().expect("a move to ERR does not panic")?;
        posting
    })?;

    // An old C provider notes the new state late, and leaves a request unflushed until the next post.
    // That must not pass for a fault of the card, which would excuse ours.
    if pair.context.has_our_provider() {
        queue.drain()?;
    }
    // A completion that is repeated would come before this request's.
    queue.post(1)?;
    queue.drain()?;
    ensure!(
        queue.is_flushing,
        "a request posted after the move to ERR was a success"
    );
    pair.expect_none(Side::Requester)
}

/// The requester's send queue. Requests are numbered from 0.
struct Queue<'a> {
    pair: &'a Loopback<'a>,
    posted: usize,
    completed: usize,
    is_flushing: bool,
}

impl Queue<'_> {
    fn post(&mut self, count: usize) -> Result<()> {
        let write = |index| request(self.posted + index, Operation::Write, &FROM, TO);
        let list: Vec<_> = (0..count).map(write).collect();
        self.pair.post(Side::Requester, &list)?;
        self.posted += count;
        Ok(())
    }

    /// The oldest request must be the next to complete. None may succeed once one has been flushed.
    fn complete(&mut self) -> Result<()> {
        let completion = self.pair.next_completion(Side::Requester);
        let checked = completion.and_then(|completion| {
            self.is_flushing |= completion.outcome == Outcome::FLUSHED;
            let expected = match self.is_flushing {
                true => Outcome::FLUSHED,
                false => Outcome::SUCCESS,
            };
            completion.expect(self.completed as u64, expected)
        });
        checked.with_context(|| format!("request {} of {}", self.completed, self.posted))?;
        self.completed += 1;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        (self.completed..self.posted).try_for_each(|_| self.complete())
    }
}
