//! What one line of a table measures, and the card that it needs.

use anyhow::{Context, Result, ensure};
use hns_bench_client::{Completions, Locking, Request, Row};

use crate::Options;
use crate::client::Client;

/// A row, and how its queues are locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub row: Row,
    pub locking: Locking,
}

/// The modelled card that a case runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Card {
    Plain,
    DirectWqe,
    CqeInline,
    /// On a kernel with neither a reset page nor a say in inline receives.
    OldHip08,
}

impl Card {
    /// `hns-sim`'s options for measuring a provider alone. The C one has direct WQE only on arm64,
    /// so elsewhere it rings a doorbell in those rows.
    pub fn options(self, has_direct_wqe: bool) -> &'static [&'static str] {
        match self {
            Self::DirectWqe if has_direct_wqe => &["--plain-doorbells", "--enable=direct-wqe"],
            Self::CqeInline => &["--plain-doorbells", "--enable=cqe-inline"],
            Self::OldHip08 => &[
                "--plain-doorbells",
                "--chip=hip08",
                "--disable=reset-page,ext-sge",
            ],
            _ => &["--plain-doorbells"],
        }
    }
}

impl Case {
    /// Each row whose name contains `text`, under each of `lockings` in turn.
    pub fn matching(text: &str, cold: bool, lockings: &[Locking]) -> Result<Vec<Self>> {
        let mut rows = Row::all();
        rows.retain(|row| {
            *row != Row::PostAndPoll && row.is_cold() == cold && row.to_string().contains(text)
        });
        ensure!(!rows.is_empty(), "no row's name contains `{text}`");
        let cases = |&locking| rows.iter().map(move |&row| Self { row, locking });
        Ok(lockings.iter().flat_map(cases).collect())
    }

    pub fn warm(options: &Options) -> Result<Vec<Self>> {
        let lockings = if options.all_locks {
            &Locking::ALL[..]
        } else {
            &[Locking::OneThread]
        };
        Self::matching(&options.rows, false, lockings)
    }

    pub fn card(self) -> Card {
        match self.row {
            Row::PostSend(Request::Direct) | Row::Builder(Request::Direct) => Card::DirectWqe,
            Row::PollCq(Completions::Inline, _) | Row::StartPoll(Completions::Inline, _) => {
                Card::CqeInline
            }
            Row::Hip08Recv(_) => Card::OldHip08,
            _ => Card::Plain,
        }
    }

    /// Runs one round of `count`. Returns its operations, nanoseconds and measured calls, and if it `is_timed` the
    /// nanoseconds of empty functions.
    pub fn run(self, client: &mut Client, count: usize, is_timed: bool) -> Result<[u64; 4]> {
        let row = Row::all().iter().position(|&row| row == self.row);
        let (row, locking) = (row.context("an unlisted row")?, self.locking as usize);
        let how = if is_timed { "timed" } else { "counted" };
        client.ask(&format!("row {row} {locking} {count} {how}"))
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let locking = match self.locking {
            Locking::OneThread => "",
            Locking::Revoked => ", shared",
            Locking::ThreadDomain => ", TD",
        };
        write!(f, "{}{locking}", self.row)
    }
}

/// Has `measure` take the cases of one card at a time. Its figures come back in the order of `cases`.
pub fn by_card<T>(
    cases: &[Case],
    mut measure: impl FnMut(Card, &[Case]) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let mut figures = Vec::new();
    for card in [
        Card::Plain,
        Card::DirectWqe,
        Card::CqeInline,
        Card::OldHip08,
    ] {
        let own = cases
            .iter()
            .enumerate()
            .filter(|(_, case)| case.card() == card);
        let (places, own): (Vec<usize>, Vec<Case>) = own.unzip();
        if !own.is_empty() {
            figures.extend(places.into_iter().zip(measure(card, &own)?));
        }
    }
    figures.sort_by_key(|&(place, _)| place);
    Ok(figures.into_iter().map(|(_, figure)| figure).collect())
}
