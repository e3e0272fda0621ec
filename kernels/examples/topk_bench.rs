//! `rankwise bench topk` without the rest of Rankwise, as a small binary to carry to a GPU host.
//!
//! `topk_bench [grid|shapes|distributions|extremes|scales|paths|cpu]...`

use std::error::Error;
use std::io::Write;

use rankwise_kernels::topk::bench;

fn run() -> Result<(), Box<dyn Error>> {
    let suites: Vec<_> = std::env::args().skip(1).map(|name| name.parse()).collect::<Result<_, _>>()?;
    bench::run(&suites, |report| Ok(writeln!(std::io::stdout(), "{report}")?))
}

fn main() -> Result<(), String> {
    run().map_err(|error| error.to_string())
}
