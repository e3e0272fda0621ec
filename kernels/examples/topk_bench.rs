//! `rankwise bench topk` without the rest of Rankwise, as a small binary to carry to a GPU host.
//!
//! `topk_bench [grid|shapes|distributions|paths|cpu]...`

use std::io::Write;

use rankwise_kernels::topk::bench;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let suites: Vec<_> = std::env::args().skip(1).map(|name| name.parse()).collect::<Result<_, _>>()?;
    bench::run(&suites, |report| Ok(writeln!(std::io::stdout(), "{report}")?))
}
