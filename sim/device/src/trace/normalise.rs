//! Takes out of a trace what may differ between two correct runs.
//!
//! An object's number becomes its rank in order of first mention, so that a wrong reference still
//! shows. A virtual address becomes an offset into its key's region. A bus address or a UDP port
//! becomes 1 if it is set.

use std::collections::HashMap;

use hns_hw::context::{QpState, Transport};

use super::Record;
use crate::memory::mpt_index;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Class {
    Qp,
    Cq,
    Srq,
    Key,
    Pd,
    Xrcd,
}

type Object = (Class, u64);

#[derive(Default)]
pub(super) struct Normaliser {
    ranks: HashMap<Object, u64>,
    mentioned: HashMap<Class, u64>,
    /// The device never hears of a domain's end, so its rank lasts as long as it has members.
    domains: HashMap<Object, Vec<Object>>,
    members: HashMap<Object, usize>,
    /// Where the region of each MPT entry starts, unless it is addressed by bus address.
    starts: HashMap<u64, u64>,
}

fn index_of(key: u64) -> u64 {
    mpt_index(key as u32).into()
}

/// The object whose context `record` is.
fn subject(record: &Record) -> Option<Object> {
    let class = match record.family() {
        "qpc" => Class::Qp,
        "cqc" => Class::Cq,
        "srqc" => Class::Srq,
        "mpt" => Class::Key,
        _ => return None,
    };
    Some((class, record.get("NUMBER")?))
}

/// Whether a context's field refers to nothing, given the kind of its object.
fn is_vacant(record: &Record, name: &str) -> bool {
    let is = |field, value| record.get(field) == Some(value);
    match name {
        "SRQN" => is("SRQ_EN", 0),
        "XRCD" | "XRC_CQN" => is("SRQ_TYPE", 0),
        "PD" | "TX_CQN" => is("XRC_QP_TYPE", 1),
        "RX_CQN" => is("TST", Transport::XRC.bits()),
        _ => false,
    }
}

/// The object that a field names.
fn referent(record: &Record, name: &str, value: u64) -> Option<Object> {
    match name {
        _ if is_vacant(record, name) => None,
        "NUMBER" => subject(record),
        // QP 0 stands for none and QP 1 is well known. Key 0 is reserved.
        "QPN" | "DQPN" => (value > 1).then_some((Class::Qp, value)),
        "LKEY" | "RKEY" | "BOUND_LKEY" | "INV_KEY" | "NEW_KEY" => {
            (value != 0).then_some((Class::Key, index_of(value)))
        }
        "CQN" | "RX_CQN" | "TX_CQN" | "XRC_CQN" => Some((Class::Cq, value)),
        "SRQN" | "XRC_SRQN" => Some((Class::Srq, value)),
        "PD" => Some((Class::Pd, value)),
        "XRCD" => Some((Class::Xrcd, value)),
        "QKEY_XRCD" if record.get("XRC_QP_TYPE") == Some(1) => Some((Class::Xrcd, value)),
        _ => None,
    }
}

fn is_opaque(name: &str) -> bool {
    name.ends_with("_BA") || name.ends_with("_ADDR") || matches!(name, "PA0" | "PA1" | "UDPSPN")
}

impl Normaliser {
    /// Takes a trace's records in order.
    pub fn normalise(&mut self, record: &Record) -> Record {
        self.note_region(record);
        let fields = record
            .fields
            .iter()
            .map(|(name, value)| (name.clone(), self.value(record, name, *value)))
            .collect();
        if let Some(object) = subject(record) {
            self.note_life(object, record);
        }
        Record {
            kind: record.kind.clone(),
            fields,
        }
    }

    fn value(&mut self, record: &Record, name: &str, value: u64) -> u64 {
        if let Some(object) = referent(record, name, value) {
            return *self.ranks.entry(object).or_insert_with(|| {
                let count = self.mentioned.entry(object.0).or_insert(1);
                *count += 1;
                *count
            });
        }
        match name {
            "VA" | "ADDR" => {
                let key = record.get("RKEY").or(record.get("LKEY"));
                let start = key.and_then(|key| self.starts.get(&index_of(key)));
                start.map_or(0, |start| value.wrapping_sub(*start))
            }
            "SLOT" | "DIP_CTX_IDX" => 0,
            _ if is_opaque(name) => (value != 0).into(),
            _ => value,
        }
    }

    fn note_region(&mut self, record: &Record) {
        let key = match record.kind.as_str() {
            "mpt:create" if record.get("PA") == Some(0) => record.get("LKEY"),
            "wqe:FAST_REG_PMR" => record.get("RKEY"),
            "wqe:BIND_MW" => record.get("NEW_KEY"),
            _ => None,
        };
        self.starts.extend(key.map(index_of).zip(record.get("VA")));
    }

    fn note_life(&mut self, object: Object, record: &Record) {
        let ends =
            record.kind.ends_with(":destroy") || record.get("QP_ST") == Some(QpState::RST.bits());
        let named = record
            .fields
            .iter()
            .filter_map(|(name, value)| referent(record, name, *value));
        let joined: Vec<_> = named
            .filter(|(class, _)| !ends && matches!(class, Class::Pd | Class::Xrcd))
            .collect();
        for domain in &joined {
            *self.members.entry(*domain).or_default() += 1;
        }
        for domain in self.domains.insert(object, joined).unwrap_or_default() {
            let members = self.members.entry(domain).or_default();
            *members -= 1;
            if *members == 0 {
                self.ranks.remove(&domain);
            }
        }
        if ends {
            self.ranks.remove(&object);
            if object.0 == Class::Key {
                self.starts.remove(&object.1);
            }
        }
    }
}
