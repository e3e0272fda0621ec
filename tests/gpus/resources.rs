//! The caller's own streams and NCCL communicators.

use std::ffi::{c_int, c_void};

use rankwise::Token;
use rankwise::backend::cuda::{CudaResources, CudaStream, NcclCommunicator, Ownership};
use rankwise::runtime::{
    LlmInferenceRuntime, ModelSource, ParallelExecutionConfig, Prompt, Request, RuntimeConfig, RuntimeError,
    SamplingOptions,
};
use rankwise_kernels::cuda::{Device, Stream};

use crate::job::{gpus, model};

fn answer(sizes: [usize; 3], local_rank_resources: &[CudaResources]) -> Result<Vec<Token>, RuntimeError> {
    let (model, parallel) = (model(), ParallelExecutionConfig::default().with_sizes(sizes));
    let config = RuntimeConfig {
        parallel: ParallelExecutionConfig { local_rank_resources: local_rank_resources.into(), ..parallel },
        max_model_len: 64.try_into().ok(),
        max_num_seqs: 2.try_into().ok(),
        max_num_batched_tokens: 16.try_into().ok(),
        ..RuntimeConfig::default()
    };
    let runtime = LlmInferenceRuntime::load(ModelSource::RandomWeights(model.path().to_str().unwrap()), config)?;
    let sampling = SamplingOptions { temperature: Some(0.0), ..SamplingOptions::default() };
    let request = Request { sampling, max_tokens: Some(4), ..Request::new(Prompt::Tokens(vec![Token(5), Token(9)])) };
    let tokens = runtime.handle_request(request).unwrap().token_ids;
    runtime.shutdown().map(|()| tokens)
}

#[test]
#[ignore = "needs a GPU"]
fn a_borrowed_stream_serves_a_rank_and_outlives_it() {
    let stream = Stream::new(&Device::open(0).unwrap()).unwrap();
    // SAFETY: each is null or outlives the runtimes.
    let wrap = |raw| unsafe { CudaStream::new(0, raw, Ownership::Borrowed) };
    assert!(wrap(std::ptr::null_mut()).unwrap_err().to_string().contains("default stream"));
    let resources = CudaResources { stream: Some(wrap(stream.raw().cast()).unwrap()), ..CudaResources::default() };
    assert!(answer([2, 1, 1], std::slice::from_ref(&resources)).unwrap_err().to_string().contains("2 ranks"));
    assert_eq!(answer([1; 3], &[resources]).unwrap(), answer([1; 3], &[]).unwrap());
    stream.synchronize().unwrap();
}

/// The communicators of GPUs 0 and 1, made as a caller would make them.
fn communicators(nccl: &libloading::Library, ownership: Ownership) -> [NcclCommunicator; 2] {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Id([u8; 128]);
    type Init = unsafe extern "C" fn(*mut *mut c_void, c_int, Id, c_int) -> c_int;
    // SAFETY: the signatures are those of `nccl.h`, and nothing else uses the communicators.
    unsafe {
        let (mut id, init) = (Id([0; 128]), *nccl.get::<Init>("ncclCommInitRank").unwrap());
        assert_eq!(nccl.get::<unsafe extern "C" fn(*mut Id) -> c_int>("ncclGetUniqueId").unwrap()(&mut id), 0);
        let join = move |rank| {
            let mut raw = std::ptr::null_mut();
            std::mem::forget(Device::open(rank).unwrap());
            assert_eq!(init(&mut raw, 2, id, rank as c_int), 0);
            NcclCommunicator::new(raw, ownership).unwrap()
        };
        [0, 1].map(|rank| std::thread::spawn(move || join(rank))).map(|thread| thread.join().unwrap())
    }
}

#[test]
#[ignore = "needs two GPUs"]
fn communicators_are_checked_and_end_only_if_they_are_owned() {
    if gpus() < 2 {
        return eprintln!("SKIPPED: NCCL cannot join threads on one GPU");
    }
    // SAFETY: NCCL's initializers have no preconditions.
    let nccl = unsafe { libloading::Library::new("libnccl.so.2") }.unwrap();
    let as_tensor = |it| CudaResources { tensor: Some(it), ..CudaResources::default() };
    let as_pipeline = |it| CudaResources { pipeline: Some(it), ..CudaResources::default() };

    let borrowed = communicators(&nccl, Ownership::Borrowed);
    let [first, second] = borrowed.clone().map(as_tensor);
    let refusal = answer([2, 1, 1], &[second.clone(), first.clone()]).unwrap_err().to_string();
    assert!(refusal.contains("but must be rank"), "{refusal}");
    assert_eq!(answer([2, 1, 1], &[first, second]).unwrap(), answer([2, 1, 1], &[]).unwrap());
    assert_eq!(answer([1, 2, 1], &borrowed.clone().map(as_pipeline)).unwrap(), answer([1, 2, 1], &[]).unwrap());
    assert!(!borrowed.iter().any(NcclCommunicator::is_aborted));

    let owned = communicators(&nccl, Ownership::Owned);
    answer([2, 1, 1], &owned.clone().map(as_tensor)).unwrap();
    assert!(owned.iter().all(NcclCommunicator::is_aborted));
    assert!(answer([2, 1, 1], &owned.map(as_tensor)).unwrap_err().to_string().contains("earlier runtime"));
}
