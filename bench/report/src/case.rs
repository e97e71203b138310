//! What one line of a table measures, and the card that it needs.

use anyhow::{Context, Result, ensure};
use hns_bench_client::{Completions, Request, Row};

use crate::client::Client;

/// A row, with or without a thread domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub row: Row,
    pub lockless: bool,
}

/// The modelled card that a case runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Card {
    Plain,
    DirectWqe,
    CqeInline,
}

impl Card {
    /// `hns-sim`'s options for measuring a provider alone. The C one has direct WQE only on arm64,
    /// so elsewhere it rings a doorbell in those rows.
    pub fn options(self, has_direct_wqe: bool) -> &'static [&'static str] {
        match self {
            Self::DirectWqe if has_direct_wqe => &["--plain-doorbells", "--enable=direct-wqe"],
            Self::CqeInline => &["--plain-doorbells", "--enable=cqe-inline"],
            _ => &["--plain-doorbells"],
        }
    }
}

impl Case {
    /// Every warm case whose row's name contains `text`: first all with locks, then all without.
    pub fn warm(text: &str) -> Result<Vec<Self>> {
        let rows = rows(text, false)?;
        let cases = |lockless| rows.iter().map(move |&row| Self { row, lockless });
        Ok(cases(false).chain(cases(true)).collect())
    }

    /// Every such cold case. A lock changes no miss, so all have one.
    pub fn cold(text: &str) -> Result<Vec<Self>> {
        let locked = |row| Self {
            row,
            lockless: false,
        };
        Ok(rows(text, true)?.into_iter().map(locked).collect())
    }

    pub fn card(self) -> Card {
        match self.row {
            Row::PostSend(Request::Direct) | Row::Builder(Request::Direct) => Card::DirectWqe,
            Row::PollCq(Completions::Inline, _) | Row::StartPoll(Completions::Inline, _) => {
                Card::CqeInline
            }
            _ => Card::Plain,
        }
    }

    /// Runs one round of `count`. Returns its operations, nanoseconds and measured calls.
    pub fn run(self, client: &mut Client, count: usize) -> Result<[u64; 3]> {
        let index = Row::all()
            .iter()
            .position(|&row| row == self.row)
            .context("an unlisted row")?;
        client.ask(&format!(
            "row {index} {} {count}",
            if self.lockless { "lockless" } else { "locked" }
        ))
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.row, if self.lockless { ", TD" } else { "" })
    }
}

fn rows(text: &str, cold: bool) -> Result<Vec<Row>> {
    let mut rows = Row::all();
    rows.retain(|row| {
        *row != Row::PostAndPoll && row.is_cold() == cold && row.to_string().contains(text)
    });
    ensure!(!rows.is_empty(), "no row's name contains `{text}`");
    Ok(rows)
}

/// Has `measure` take the cases of one card at a time. Its figures come back in the order of `cases`.
pub fn by_card<T>(
    cases: &[Case],
    mut measure: impl FnMut(Card, &[Case]) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let mut figures = Vec::new();
    for card in [Card::Plain, Card::DirectWqe, Card::CqeInline] {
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
