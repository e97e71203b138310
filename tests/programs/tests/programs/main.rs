//! Other people's programs, unmodified, under `hns-sim`.

mod arm64;
mod daemon;
mod examples;
mod manager;
mod middleware;
mod operating;
mod perftest;
mod pyverbs;
mod releases;
mod served;
mod stage;
mod startup;
