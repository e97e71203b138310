//! How other threads tell a queue's user that something has changed, without waiting for it.
//!
//! The user meets news twice. Its free run is closed, so a new post takes the slow path, which
//! looks. And it looks after it has published, for news that came during the call. That second look
//! is a plain load: the sender runs the heavy fence instead.

use crate::sync::{Acquire, AtomicBool, AtomicU16, Relaxed, Release, fence};

#[repr(C)]
pub struct Inbox {
    /// The end of the free run; 0 while it is closed. Only the queue's user stores anything else.
    pub(super) stop: AtomicU16,
    news: AtomicBool,
    /// Whether the queue's user is waiting for the lock that senders of news hold.
    is_waiting: AtomicBool,
}

impl Default for Inbox {
    /// It starts with news, so that the first post finds out how things stand.
    fn default() -> Self {
        Self {
            stop: AtomicU16::new(0),
            news: AtomicBool::new(true),
            is_waiting: AtomicBool::new(false),
        }
    }
}

impl Inbox {
    /// Returns whether there was no news before. If so, and the queue may be in use, the heavy
    /// fence must follow. Then comes [`Self::close`].
    #[must_use]
    pub fn leave_news(&self) -> bool {
        !self.news.swap(true, Relaxed)
    }

    /// Sends the queue's own user down the slow path. That needs no fence.
    pub fn leave_own_news(&self) {
        self.news.store(true, Relaxed);
        self.close();
    }

    /// Lets the queue's user post up to `stop`, unless there is news. Returns whether it may.
    #[inline(always)]
    pub(super) fn open(&self, stop: u16) -> bool {
        self.stop.store(stop, Relaxed);
        let news = self.has_news_after_stores();
        if news {
            self.close();
        }
        !news
    }

    /// Sends the next post down the slow path.
    #[inline(always)]
    pub fn close(&self) {
        self.stop.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.news.load(Relaxed)
    }

    /// If there is none, whoever leaves some will see this thread's stores so far.
    #[inline(always)]
    pub fn has_news_after_stores(&self) -> bool {
        fence::light();
        self.has_news()
    }

    /// Runs `lock`, which takes the lock that senders of news hold. Meanwhile it shows the queue's user
    /// as waiting.
    pub fn wait_for<T>(&self, lock: impl FnOnce() -> T) -> T {
        self.is_waiting.store(true, Release);
        let guard = lock();
        self.is_waiting.store(false, Relaxed);
        guard
    }

    /// For the holder of that lock: whether the queue's user can do nothing until it is released.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Acquire)
    }

    /// For the queue's user, under the lock that senders of news hold.
    pub fn clear(&self) {
        self.news.store(false, Relaxed);
    }
}
