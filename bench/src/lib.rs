//! Measures the cost of verbs through libibverbs.
