//! Starts, supervises and logs the ranks of a job.
