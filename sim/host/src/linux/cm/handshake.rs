//! Connecting and disconnecting. A message arrives at once unless a link is down. One that wants an
//! answer is sent again until it has that, or has been sent too often.

use std::time::Duration;

use hns_core::{Errno, Result};
use hns_kernel_abi::uverbs::qp_type;
use nix::libc;
use zerocopy::FromZeros;

use super::abi::{Connect, DatagramParameters, Event, EventKind, Parameters};
use super::network::{Handle, Network, Stage};
use crate::log;

// Linux's own figures, for RoCE.
const TRIES: u8 = 16;
/// The exponent of how long the other side may take to answer, and of that once it has sent an MRA (message receipt
/// acknowledgement).
const ANSWER_TIME: u8 = 20;
const DECISION_TIME: u8 = 24;
const MOST_RETRIES: u8 = 7;

// The private data that each message carries, whatever was put in.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECTION_DATA: u8 = 148;
const DATAGRAM_REQUEST_DATA: u8 = 180;
const DATAGRAM_REPLY_DATA: u8 = 136;

// The reasons for a rejection.
const GAVE_UP: u8 = 4;
const NO_SUCH_SERVICE: u8 = 8;
const STALE_CONNECTION: u8 = 10;
pub const BY_THE_PROGRAM: u8 = 28;
pub const UNSUPPORTED_OPTION: u8 = 35;
// And for datagrams.
const NO_DATAGRAM_SERVICE: i32 = 1;
const DATAGRAMS_REFUSED: i32 = 2;

/// Linux's rounding of 4.096 µs times two to the `exponent`.
fn time(exponent: u8) -> Duration {
    Duration::from_millis(1 << exponent.saturating_sub(8).min(31))
}

/// `parameters` as they travel in a message with `room` for private data.
fn padded(mut parameters: Parameters, room: u8) -> Result<Parameters> {
    let used = parameters.private_data_len;
    parameters.private_data[used.into()..].fill(0);
    parameters.private_data_len = room;
    parameters.retry_count = parameters.retry_count.min(MOST_RETRIES);
    parameters.rnr_retry_count = parameters.rnr_retry_count.min(MOST_RETRIES);
    (used <= room).then_some(parameters).ok_or(Errno::EINVAL)
}

/// The event for a request or a reply, in which what one side can issue is what the other must serve.
fn offer(kind: EventKind, connect: &Connect) -> Event {
    let given = connect.parameters;
    let seen = Parameters {
        responder_resources: given.initiator_depth,
        initiator_depth: given.responder_resources,
        qkey: 0,
        valid: 0,
        ..given
    };
    Event {
        ece: connect.ece,
        ..Event::new(kind, 0).with(&seen)
    }
}

fn datagram_data(parameters: &Parameters) -> DatagramParameters {
    DatagramParameters {
        private_data: parameters.private_data,
        private_data_len: parameters.private_data_len,
        ..DatagramParameters::new_zeroed()
    }
}

impl Network {
    fn gets_through(&self, handle: Handle) -> bool {
        [self[handle].card, self.far_card(handle)]
            .iter()
            .all(|card| card.is_some_and(|card| self.links[usize::from(card)]))
    }

    /// The other end with its stage, if that still is the other end.
    fn peer(&self, handle: Handle) -> Option<(Handle, Stage)> {
        let peer = self[handle].peer?;
        let stage = self.get(peer)?.stage;
        (!matches!(stage, Stage::Over | Stage::Removed)).then_some((peer, stage))
    }

    /// An id's peer and that peer's stage, if a message can reach it.
    fn reachable_peer(&self, handle: Handle) -> Option<(Handle, Stage)> {
        self.peer(handle).filter(|_| self.gets_through(handle))
    }

    fn end(&mut self, handle: Handle, event: Event) {
        self.enter(handle, Stage::Over);
        self.tell(handle, event);
    }

    /// Enters a stage that has a message, and sends that.
    fn begin(&mut self, handle: Handle, stage: Stage) {
        self.enter(handle, stage);
        self.send(handle);
    }

    fn send(&mut self, handle: Handle) {
        let (stage, peer) = (self[handle].stage, self.peer(handle));
        let deciding = matches!(
            (stage, peer),
            (Stage::Requesting, Some((_, Stage::Requested)))
                | (Stage::Replying, Some((_, Stage::Answered)))
        );
        let patient = deciding
            && self[handle].tries > 0
            && !self[handle].is_datagram()
            && self.gets_through(handle);
        self[handle].tries += 1;
        let id = &self[handle];
        let wait = match (patient, id.is_passive || id.is_datagram()) {
            (true, _) => time(DECISION_TIME) + 2 * time(id.packet_life_time),
            (false, false) => time(ANSWER_TIME) + 2 * time(id.packet_life_time),
            (false, true) => time(ANSWER_TIME),
        };
        self.set_timer(handle, Some(wait));
        match (stage, peer) {
            _ if !self.gets_through(handle) => {
                log::explain("the connection manager has lost a message: a link is down")
            }
            (Stage::Requesting, None) => self.receive_request(handle),
            (Stage::Replying, Some((peer, Stage::Requesting))) => {
                if self.end_stale_connection(handle) {
                    return self.end(
                        handle,
                        rejection(STALE_CONNECTION, Parameters::new_zeroed()),
                    );
                }
                self.note_remote_qp(peer, handle);
                (self[peer].theirs, self[peer].their_psn) =
                    (self[handle].own, self[handle].own_psn);
                self.enter(peer, Stage::Answered);
                self.tell(peer, offer(EventKind::ConnectResponse, &self[handle].own));
            }
            (Stage::Replying, Some((_, Stage::Established))) => self.establish(handle),
            (
                Stage::Leaving,
                Some((peer, Stage::Established | Stage::Replying | Stage::Leaving)),
            ) => {
                self.enter(peer, Stage::Left);
                self.tell(peer, Event::new(EventKind::Disconnected, 0));
            }
            (Stage::Leaving, None | Some((_, Stage::TimeWait))) => self.finish_leaving(handle, 0),
            _ => {}
        }
    }

    fn own_qp(&self, handle: Handle) -> (u8, u32) {
        let id = &self[handle];
        (id.card.unwrap_or(0), id.own.parameters.qp_num)
    }

    /// If the QP that `sender` names has a connection already, ends that and returns true.
    fn end_stale_connection(&mut self, sender: Handle) -> bool {
        let qp = self.own_qp(sender);
        let Some(&old) = self.remote_qps.get(&qp) else {
            return false;
        };
        log::explain(format_args!("QP {:#x} has another connection", qp.1));
        if self[old].stage == Stage::Established {
            self.begin(old, Stage::Leaving);
        }
        true
    }

    fn note_remote_qp(&mut self, receiver: Handle, sender: Handle) {
        let qp = self.own_qp(sender);
        self.remote_qps.insert(qp, receiver);
        self[receiver].remote_qp = Some(qp);
    }

    pub fn time_out(&mut self, handle: Handle) {
        let timed_out = -libc::ETIMEDOUT;
        match self[handle].stage {
            Stage::Resolving => {
                self.enter(handle, Stage::Bound);
                self.tell(handle, Event::new(EventKind::AddressError, timed_out));
            }
            Stage::TimeWait => self.end(handle, Event::new(EventKind::TimewaitExit, 0)),
            _ if self[handle].tries < TRIES => self.send(handle),
            Stage::Leaving => self.finish_leaving(handle, timed_out),
            _ => self.end(handle, Event::new(EventKind::Unreachable, timed_out)),
        }
    }

    pub fn connect(&mut self, handle: Handle, mut request: Connect) -> Result {
        let id = &mut self[handle];
        if id.stage != Stage::Routed || request.parameters.valid == 0 {
            return Err(Errno::EINVAL);
        }
        let room = if id.is_datagram() {
            DATAGRAM_REQUEST_DATA
        } else {
            REQUEST_DATA
        };
        request.parameters = padded(request.parameters, room)?;
        (id.own, id.retry_count) = (request, request.parameters.retry_count);
        self.begin(handle, Stage::Requesting);
        Ok(())
    }

    fn refuse(&mut self, active: Handle, reason: u8) {
        let data = Parameters::new_zeroed();
        let event = match (self[active].is_datagram(), reason) {
            (true, NO_SUCH_SERVICE) => datagram_refusal(NO_DATAGRAM_SERVICE, data),
            (true, _) => datagram_refusal(DATAGRAMS_REFUSED, data),
            (false, _) => rejection(reason, data),
        };
        self.end(active, event);
    }

    /// The listener for `active`'s request for a QP of `kind`, or the reason to refuse it.
    fn choose_listener(&mut self, active: Handle, kind: u8) -> Result<Handle, u8> {
        if !self[active].is_datagram() && self.end_stale_connection(active) {
            return Err(STALE_CONNECTION);
        }
        let address = self[active].destination.ok_or(NO_SUCH_SERVICE)?;
        let mut reason = NO_SUCH_SERVICE;
        for listener in self.listeners(self[active].space, address) {
            if self.listens_at(listener, address) && [0, kind].contains(&self[listener].qp_type) {
                return Ok(listener);
            }
            reason = BY_THE_PROGRAM;
        }
        log::explain(format_args!("rdma_connect: nobody listens at {address}"));
        Err(reason)
    }

    fn receive_request(&mut self, active: Handle) {
        let (id, card) = (&self[active], self.far_card(active));
        let (space, source, destination, request) = (id.space, id.source, id.destination, id.own);
        let (is_datagram, psn, service) = (id.is_datagram(), id.own_psn, id.traffic_class);
        let life_time = self.ack_timeout(active).saturating_sub(1);
        let kind = match id.qp_type {
            qp_type::XRC_INI => qp_type::XRC_TGT,
            other => other,
        };
        let listener = match self.choose_listener(active, kind) {
            Ok(listener) => listener,
            Err(reason) => return self.refuse(active, reason),
        };
        match self[listener].backlog {
            0 if is_datagram => return self.refuse(active, BY_THE_PROGRAM),
            // The request is dropped, and will come again.
            0 => return,
            _ => self[listener].backlog -= 1,
        }

        let passive = self.create(self[listener].channel, 0, space, kind);
        let id = &mut self[passive];
        (id.stage, id.card, id.source, id.destination) =
            (Stage::Requested, card, destination, source);
        (id.peer, id.theirs, id.their_psn) = (Some(active), request, psn);
        (id.retry_count, id.is_passive) = (request.parameters.retry_count, true);
        (id.traffic_class, id.packet_life_time) = (service, life_time);
        if !is_datagram {
            self.note_remote_qp(passive, active);
        }
        self[active].peer = Some(passive);
        let event = match is_datagram {
            true => {
                Event::new(EventKind::ConnectRequest, 0).with(&datagram_data(&request.parameters))
            }
            false => offer(EventKind::ConnectRequest, &request),
        };
        self.queue(
            listener,
            Event {
                id: passive,
                ..event
            },
        );
    }

    /// The passive side's reply, or with no parameters the active side's last word.
    /// One that fails becomes a rejection.
    pub fn accept(&mut self, handle: Handle, uid: u64, reply: Connect) -> Result {
        let outcome = self.reply(handle, uid, reply);
        outcome.inspect_err(|_| _ = self.reject(handle, BY_THE_PROGRAM, Parameters::new_zeroed()))
    }

    fn reply(&mut self, handle: Handle, uid: u64, mut reply: Connect) -> Result {
        let room = if self[handle].is_datagram() {
            DATAGRAM_REPLY_DATA
        } else {
            REPLY_DATA
        };
        let is_reply = reply.parameters.valid != 0 || self[handle].is_datagram();
        match (self[handle].stage, is_reply) {
            (Stage::Answered, false) => {
                self.enter(handle, Stage::Established);
                if let Some((peer, Stage::Replying)) = self.reachable_peer(handle) {
                    self.establish(peer);
                }
            }
            (Stage::Requested, true) => {
                reply.parameters = padded(reply.parameters, room)?;
                reply.parameters.retry_count = 0;
                (self[handle].uid, self[handle].own) = (uid, reply);
                if !self[handle].is_datagram() {
                    self.begin(handle, Stage::Replying);
                    return Ok(());
                }
                if let Some((peer, Stage::Requesting)) = self.reachable_peer(handle) {
                    let found = DatagramParameters {
                        qp_num: reply.parameters.qp_num,
                        qkey: super::answers::QKEY,
                        ah_attr: self.way_to_peer(peer),
                        ..datagram_data(&reply.parameters)
                    };
                    self.end(peer, Event::new(EventKind::Established, 0).with(&found));
                }
                self.enter(handle, Stage::Over);
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    fn establish(&mut self, handle: Handle) {
        self.enter(handle, Stage::Established);
        self.tell(handle, Event::new(EventKind::Established, 0));
    }

    /// The program has seen traffic, and need not wait for the active side's last word.
    pub fn notify(&mut self, handle: Handle) -> Result {
        match self[handle].stage {
            Stage::Replying => self.establish(handle),
            Stage::Established => return Err(Errno(libc::EISCONN)),
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    pub fn reject(&mut self, handle: Handle, reason: u8, data: Parameters) -> Result {
        use Stage::*;
        let event = match (self[handle].stage, self[handle].is_datagram()) {
            (Requested, true) => {
                datagram_refusal(DATAGRAMS_REFUSED, padded(data, DATAGRAM_REPLY_DATA)?)
            }
            (Requesting | Answered | Requested | Replying, false) => {
                rejection(reason, padded(data, REJECTION_DATA)?)
            }
            _ => return Err(Errno::EINVAL),
        };
        // Until it has the reply, the active side lacks its peer's number. Only giving up does without that.
        let is_addressed = self[handle].stage != Requesting || reason == GAVE_UP;
        if let Some((peer, Requesting | Answered | Requested | Replying | Established | Leaving)) =
            self.reachable_peer(handle).filter(|_| is_addressed)
        {
            self.end(peer, event);
        }
        self.enter(handle, Over);
        Ok(())
    }

    pub fn disconnect(&mut self, handle: Handle) -> Result {
        use Stage::*;
        match self[handle].stage {
            Idle | Bound | Resolving | Resolved | Routed => return Err(Errno::EINVAL),
            Listening if self[handle].card.is_none() => return Err(Errno::EINVAL),
            Established => self.begin(handle, Leaving),
            Left => {
                if let Some((peer, Leaving)) = self.reachable_peer(handle) {
                    self.finish_leaving(peer, 0);
                }
                self.wait_out(handle);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish_leaving(&mut self, handle: Handle, status: i32) {
        self.tell(handle, Event::new(EventKind::Disconnected, status));
        self.wait_out(handle);
    }

    fn wait_out(&mut self, handle: Handle) {
        self.enter(handle, Stage::TimeWait);
        self.set_timer(handle, Some(time(self.ack_timeout(handle))));
    }

    /// Says what an id that is about to go owes its peer. At each stage one of the two applies, at most.
    pub fn take_leave(&mut self, handle: Handle) {
        let reason = if self[handle].stage == Stage::Requesting {
            GAVE_UP
        } else {
            BY_THE_PROGRAM
        };
        _ = self.reject(handle, reason, Parameters::new_zeroed());
        if (self[handle].qp_type, self[handle].stage) != (qp_type::XRC_TGT, Stage::Established) {
            _ = self.disconnect(handle);
        }
    }
}

fn rejection(reason: u8, mut data: Parameters) -> Event {
    data.private_data_len = REJECTION_DATA;
    Event::new(EventKind::Rejected, reason.into()).with(&data)
}

fn datagram_refusal(status: i32, mut data: Parameters) -> Event {
    data.private_data_len = DATAGRAM_REPLY_DATA;
    Event::new(EventKind::Unreachable, status).with(&datagram_data(&data))
}
