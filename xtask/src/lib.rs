//! Builds, tests, measures and packages the project.
