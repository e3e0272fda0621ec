//! The top-k benchmark without the rest of Rankwise: `topk_bench [grid|shapes|distributions|paths|cpu]...`

use rankwise_kernels::cuda::{Device, Stream};
use rankwise_kernels::topk::bench::{self, BenchError, Row, Suite, Timer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for name in std::env::args().skip(1) {
        let suite = match name.as_str() {
            "grid" => Suite::Grid,
            "shapes" => Suite::Shapes,
            "distributions" => Suite::Distributions,
            "paths" => Suite::Paths,
            "cpu" => {
                println!("{}", bench::time_cpu(50, 131_072));
                continue;
            }
            _ => return Err(format!("there is no suite named {name}").into()),
        };
        let stream = Stream::new(&Device::open(0)?)?;
        let timer = Timer::new(&stream)?;
        println!("{}", Row::HEADER);
        let summary = bench::run(&timer, &suite.cells(&timer), |row| {
            println!("{row}");
            Ok::<_, BenchError>(())
        })?;
        println!("{summary}");
    }
    Ok(())
}
