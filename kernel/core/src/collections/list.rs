//! Doubly linked lists whose links live in the elements, so that joining one cannot fail.

/// An element's neighbours, by their keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Links<K> {
    previous: Option<K>,
    next: Option<K>,
}

impl<K> Links<K> {
    pub(crate) const NONE: Self = Self {
        previous: None,
        next: None,
    };

    pub(crate) fn next(self) -> Option<K> {
        self.next
    }
}

/// Storage in which each key has links.
pub(crate) trait Linked<K> {
    fn links(&mut self, key: K) -> &mut Links<K>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct List<K> {
    first: Option<K>,
    last: Option<K>,
}

impl<K: Copy> List<K> {
    pub(crate) const EMPTY: Self = Self {
        first: None,
        last: None,
    };

    pub(crate) fn first(&self) -> Option<K> {
        self.first
    }

    /// Appends a key that is on no list.
    pub(crate) fn push(&mut self, store: &mut impl Linked<K>, key: K) {
        *store.links(key) = Links {
            previous: self.last,
            next: None,
        };
        match self.last.replace(key) {
            Some(last) => store.links(last).next = Some(key),
            None => self.first = Some(key),
        }
    }

    /// Removes a key that is on this list.
    pub(crate) fn remove(&mut self, store: &mut impl Linked<K>, key: K) {
        let Links { previous, next } = *store.links(key);
        match previous {
            Some(previous) => store.links(previous).next = next,
            None => self.first = next,
        }
        match next {
            Some(next) => store.links(next).previous = previous,
            None => self.last = previous,
        }
    }
}
