//! Fetches and unpacks Debian packages into a cache, without root.
