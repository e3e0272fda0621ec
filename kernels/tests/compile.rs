//! Every kernel compiles for every supported architecture. Needs NVRTC but no GPU.

use rankwise_kernels::DType;
use rankwise_kernels::cuda::{Source, Target};
use rankwise_kernels::topk::{self, Path};

fn compile(source: &Source, target: Target) {
    match source.compile(target) {
        Ok(image) => assert!(!image.is_empty()),
        Err(error) => panic!("{error}"),
    }
}

/// The type and the path select separate code, so each target compiles each of both, in pairs that rotate.
#[test]
fn top_k_compiles() {
    for (turn, target) in Target::SUPPORTED.into_iter().enumerate() {
        let third = if target.is_hopper_or_later() { Path::Cluster(2) } else { Path::Block };
        let dtypes = [DType::F32, DType::F16, DType::Bf16].into_iter().cycle().skip(turn);
        for (path, dtype) in [Path::Block, Path::Global(2), third].into_iter().zip(dtypes) {
            compile(&topk::kernel_source(dtype, path), target);
        }
        compile(&topk::bench::kernel_source(), target);
    }
}

/// The kernels for picks are the plain ones and more.
#[test]
fn the_sampler_compiles() {
    for target in Target::SUPPORTED {
        compile(&rankwise_kernels::sampler::gpu::kernel_source(true), target);
    }
    compile(&rankwise_kernels::sampler::gpu::kernel_source(false), Target::Native(90));
}

#[test]
fn the_decoder_compiles() {
    let shapes = [(DType::Bf16, 4096, 128), (DType::F16, 576, 64)].into_iter().cycle();
    for (target, (dtype, hidden, head_dim)) in Target::SUPPORTED.into_iter().zip(shapes) {
        let sources = rankwise_kernels::decoder::Specialization::new(dtype, hidden, head_dim).unwrap().sources(target);
        sources.iter().for_each(|source| compile(source, target));
    }
}

#[test]
fn the_encoder_compiles() {
    let shapes = [(DType::Bf16, 768, 64), (DType::F16, 1152, 72)].into_iter().cycle();
    for (target, (dtype, hidden, head_dim)) in Target::SUPPORTED.into_iter().zip(shapes) {
        let spec = rankwise_kernels::decoder::Specialization::for_encoder(dtype, hidden, head_dim).unwrap();
        spec.encoder_sources(target).iter().for_each(|source| compile(source, target));
    }
}

#[test]
fn the_peer_exchange_compiles() {
    let shapes = [(2, 4096, DType::Bf16), (3, 576, DType::F16), (8, 8192, DType::Bf16)].into_iter().cycle();
    for (target, (ranks, hidden, dtype)) in Target::SUPPORTED.into_iter().zip(shapes) {
        compile(&rankwise_kernels::peer::Shape { ranks, hidden, dtype }.source().unwrap(), target);
    }
}
