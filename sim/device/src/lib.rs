//! A register-level model of HIP08 and HIP09.
