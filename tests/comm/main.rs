//! `HostComm` on every transport, with real processes.

mod conformance;
mod failure;
mod generate;
mod job;
mod patience;
mod program;
