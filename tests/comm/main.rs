//! `HostComm` on every transport, with real processes.

mod conformance;
mod failure;
mod job;
mod program;
