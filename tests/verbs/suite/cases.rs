//! The cases, by subject. Unless one says otherwise it has a connected RC pair, 64 deep.

mod allocation;
mod atomics;
mod cq;
mod creation;
mod data;
mod datagrams;
mod dca;
mod domains;
mod event_races;
mod events;
mod flush;
mod footprint;
mod hnsdv;
mod inline;
mod inspection;
mod library;
mod protection;
mod receive;
mod refusals;
mod regions;
mod removal;
mod send_queue;
mod situations;
mod srq;
mod threads;
mod xrc;

use crate::case::Case;

pub fn all() -> impl Iterator<Item = &'static Case> {
    let subjects = [
        data::CASES,
        refusals::CASES,
        protection::CASES,
        send_queue::CASES,
        inline::CASES,
        atomics::CASES,
        receive::CASES,
        srq::CASES,
        cq::CASES,
        events::CASES,
        flush::CASES,
        datagrams::CASES,
        xrc::CASES,
        regions::CASES,
        creation::CASES,
        domains::CASES,
        allocation::CASES,
        threads::CASES,
        event_races::CASES,
        situations::CASES,
        library::CASES,
        footprint::CASES,
        hnsdv::CASES,
        dca::pool::CASES,
        dca::rings::CASES,
        dca::environment::CASES,
        dca::workloads::CASES,
        dca::random::CASES,
        dca::commands::CASES,
        dca::fork::CASES,
        dca::neighbours::CASES,
        dca::quiet_time::CASES,
        dca::resources::CASES,
        dca::signals::CASES,
        dca::turns::CASES,
        dca::reset::CASES,
        removal::CASES,
        inspection::CASES,
    ];
    subjects.into_iter().flatten()
}

/// Whether a case is of a subject that runs between two cards.
pub fn is_about_traffic(case: &Case) -> bool {
    let subjects = [
        data::CASES,
        protection::CASES,
        send_queue::CASES,
        inline::CASES,
        atomics::CASES,
        receive::CASES,
        datagrams::CASES,
        flush::CASES,
    ];
    subjects
        .into_iter()
        .flatten()
        .any(|other| other.path == case.path)
}

/// What nearly every case uses.
mod prelude {
    pub use hns_verbs::*;

    pub(crate) use crate::case::cases;
    pub use crate::case::{Feature, linux_is_before, open, open_for, open_with, rounds};
    pub(crate) use crate::clock;
    pub use crate::fixtures::*;
}
