//! Asynchronous event files and completion channels.
//!
//! Destroying an object takes back its unread events, and reports how many were read: libibverbs
//! waits for that many to be acknowledged.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::os::fd::RawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use hns_core::Result;
use hns_core::verbs::{Cookie, Event};
use hns_kernel_abi::uverbs::{AsyncEventDesc, CompEventDesc};
use hns_sim_protocol::{EVENT_FILE_PERMISSIONS, FileId};
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::{Call, EBADF, Endpoint};
use crate::linux::pipes;
use crate::linux::unread::Unread;
use crate::port;

/// Of `enum ib_event_type`.
const DEVICE_FATAL: u32 = 8;
const PORT_ACTIVE: u32 = 9;
const PORT_ERROR: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Async,
    Completion,
}

pub struct EventFile {
    kind: Kind,
    /// The device file that it was opened through.
    owner: FileId,
    pipe: Arc<fs::File>,
    /// Events for which the pipe has no room yet.
    backlog: Mutex<Unread<AsyncEventDesc>>,
}

impl EventFile {
    /// Gives the caller a new event file. Its first asynchronous one is its default.
    pub fn open(call: &Call, kind: Kind) -> Result<RawFd> {
        let owner = call.file.id;
        let make = |_, pipe: &_| {
            Arc::new(Self {
                kind,
                owner,
                pipe: Arc::clone(pipe),
                backlog: Mutex::default(),
            })
        };
        let (descriptor, file) = call.uverbs.pipes.open(call.task, Endpoint::Events, make)?;
        let mark = fs::Permissions::from_mode(EVENT_FILE_PERMISSIONS);
        file.pipe.set_permissions(mark).map_err(|_| EBADF)?;
        if kind == Kind::Async {
            call.file.async_events.get_or_init(|| file);
        }
        Ok(descriptor)
    }

    /// The event file behind one of the caller's descriptors.
    pub fn find(call: &Call, descriptor: RawFd, kind: Kind) -> Result<Arc<Self>> {
        match call.uverbs.pipes.find(call.task.file_id(descriptor)?) {
            Some(Endpoint::Events(file)) if (file.kind, file.owner) == (kind, call.file.id) => {
                Ok(file)
            }
            _ => Err(EBADF),
        }
    }

    /// A completion event is the first word of an asynchronous one.
    fn record_size(&self) -> usize {
        match self.kind {
            Kind::Async => size_of::<AsyncEventDesc>(),
            Kind::Completion => size_of::<CompEventDesc>(),
        }
    }

    fn push(&self, element: u64, event_type: u32) {
        self.backlog.lock().push(
            element,
            AsyncEventDesc {
                element,
                event_type,
                reserved: 0,
            },
        );
        self.flush();
    }

    pub fn is_completion_channel(&self) -> bool {
        self.kind == Kind::Completion
    }

    pub fn device_failed(&self) {
        self.push(0, DEVICE_FATAL);
    }

    pub fn port_changed(&self, up: bool) {
        self.push(
            port::NUMBER.into(),
            if up { PORT_ACTIVE } else { PORT_ERROR },
        );
    }

    /// Moves as much of the backlog into the pipe as fits.
    pub fn flush(&self) {
        let mut backlog = self.backlog.lock();
        while let Some((_, event)) = backlog.first() {
            match (&*self.pipe).write(&event.as_bytes()[..self.record_size()]) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => break,
                // Written, or there is nobody left to read it.
                _ => backlog.remove_first(),
            }
        }
    }

    /// Takes back the unread events of `element`, and returns their number.
    fn withdraw(&self, element: u64) -> u32 {
        let mut backlog = self.backlog.lock();
        let is_its = |record: &[u8]| record.starts_with(element.as_bytes());
        // Emptying the pipe hides the others' events for a moment, so it is done only if need be.
        // The pipe holds at most 64 KiB, and what is kept of that goes back in one write.
        let unread = match pipes::peek(&self.pipe) {
            Ok(unread) if !unread.chunks(self.record_size()).any(is_its) => Vec::new(),
            _ => pipes::take_back(&self.pipe),
        };
        let mut kept = Vec::with_capacity(unread.len());
        let others = unread
            .chunks(self.record_size())
            .filter(|record| !is_its(record));
        others.for_each(|record| kept.extend_from_slice(record));
        _ = (&*self.pipe).write_all(&kept);
        let withdrawn =
            (unread.len() - kept.len()) / self.record_size() + backlog.withdraw(element).len();
        drop(backlog);
        self.flush();
        withdrawn as u32
    }
}

/// One kind of event of one object.
struct Stream {
    file: Option<Arc<EventFile>>,
    sent: AtomicU32,
}

impl Stream {
    fn send(&self, element: u64, event_type: u32) {
        if let Some(file) = &self.file {
            self.sent.fetch_add(1, Relaxed);
            file.push(element, event_type);
        }
    }

    /// Returns how many events the program has read.
    fn end(&self, element: u64) -> u32 {
        match (&self.file, self.sent.load(Relaxed)) {
            (Some(file), sent @ 1..) => sent.saturating_sub(file.withdraw(element)),
            _ => 0,
        }
    }
}

struct Listener {
    /// The program's name for the object.
    element: u64,
    asynchronous: Stream,
    completions: Stream,
}

/// Where the events of each CQ, QP and SRQ go.
#[derive(Default)]
pub struct Listeners {
    by_cookie: Mutex<HashMap<usize, Listener>>,
    cookies: AtomicUsize,
}

/// Where a new object's events are to go.
#[derive(Default)]
pub struct EventTarget {
    pub user_handle: u64,
    /// If none is named, the device file's default.
    pub async_events: Option<Arc<EventFile>>,
    pub channel: Option<Arc<EventFile>>,
}

impl EventTarget {
    pub fn default_for(user_handle: u64) -> Self {
        Self {
            user_handle,
            ..Self::default()
        }
    }

    pub fn subscribe(self, call: &Call) -> Subscription {
        let stream = |file| Stream {
            file,
            sent: AtomicU32::new(0),
        };
        let async_events = self
            .async_events
            .or_else(|| call.file.async_events.get().cloned());
        let listener = Listener {
            element: self.user_handle,
            asynchronous: stream(async_events),
            completions: stream(self.channel),
        };
        let listeners = Arc::clone(&call.uverbs.listeners);
        let cookie = Cookie(listeners.cookies.fetch_add(1, Relaxed));
        listeners.by_cookie.lock().insert(cookie.0, listener);
        Subscription { listeners, cookie }
    }
}

impl Listeners {
    pub fn deliver(&self, cookie: Cookie, event: Event) {
        if let Some(listener) = self.by_cookie.lock().get(&cookie.0) {
            match event {
                Event::Completion => listener.completions.send(listener.element, 0),
                Event::Async(event) => listener.asynchronous.send(listener.element, event as u32),
            }
        }
    }
}

/// How many of an object's events the program has read.
#[derive(Default)]
pub struct Reported {
    pub asynchronous: u32,
    pub completions: u32,
}

/// An object's place among the [`Listeners`].
pub struct Subscription {
    listeners: Arc<Listeners>,
    pub cookie: Cookie,
}

impl Subscription {
    /// Stops the events, and takes back those that are unread.
    pub fn end(&self) -> Reported {
        let listener = self.listeners.by_cookie.lock().remove(&self.cookie.0);
        listener.map_or_else(Reported::default, |listener| Reported {
            asynchronous: listener.asynchronous.end(listener.element),
            completions: listener.completions.end(listener.element),
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Only a file that is being closed gets here with events left, and nobody will read those.
        self.listeners.by_cookie.lock().remove(&self.cookie.0);
    }
}
