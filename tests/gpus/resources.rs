//! The caller's own streams and NCCL communicators.

use std::ffi::{c_int, c_void};

use rankwise::Token;
use rankwise::backend::cuda::{CudaResources, CudaStream, NCCL_LIBRARY, NcclCommunicator, Ownership};
use rankwise::comm::{self, JoinOptions, Joined};
use rankwise::runtime::{
    LlmInferenceRuntime, ModelSource, ParallelExecutionConfig, Prompt, Request, RuntimeConfig, RuntimeError,
    SamplingOptions,
};
use rankwise_kernels::cuda::{Device, Stream};

use crate::harness::{rankwise, run};
use crate::job::{AS_HOSTS, gpus, model};

fn answer(sizes: [usize; 3], local_rank_resources: &[CudaResources]) -> Result<Vec<Token>, RuntimeError> {
    answer_in(ParallelExecutionConfig::default().with_sizes(sizes), local_rank_resources)
}

/// The tokens, or none in a process that lacks rank 0.
fn answer_in(
    parallel: ParallelExecutionConfig,
    local_rank_resources: &[CudaResources],
) -> Result<Vec<Token>, RuntimeError> {
    let model = model();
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
    let tokens =
        if runtime.owns_global_rank(0) { runtime.handle_request(request).unwrap().token_ids } else { Vec::new() };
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

type NcclId = [u8; 128];

fn load_nccl() -> libloading::Library {
    // SAFETY: NCCL's initializers have no preconditions.
    unsafe { libloading::Library::new(NCCL_LIBRARY) }.unwrap()
}

fn new_id(nccl: &libloading::Library) -> NcclId {
    let mut id = [0; 128];
    // SAFETY: the signature is that of `nccl.h`.
    let status = unsafe { nccl.get::<unsafe extern "C" fn(*mut NcclId) -> c_int>("ncclGetUniqueId").unwrap()(&mut id) };
    assert_eq!(status, 0);
    id
}

/// One of two ranks' communicators, made as a caller would make it.
fn communicator(nccl: &libloading::Library, id: NcclId, rank: usize, ownership: Ownership) -> NcclCommunicator {
    #[repr(C)]
    struct Id(NcclId);
    type Init = unsafe extern "C" fn(*mut *mut c_void, c_int, Id, c_int) -> c_int;
    let mut raw = std::ptr::null_mut();
    std::mem::forget(Device::open(rank % gpus()).unwrap());
    // SAFETY: the signature is that of `nccl.h`, and nothing else uses the communicator.
    unsafe {
        assert_eq!(nccl.get::<Init>("ncclCommInitRank").unwrap()(&mut raw, 2, Id(id), rank as c_int), 0);
        NcclCommunicator::new(raw, ownership).unwrap()
    }
}

/// The communicators of GPUs 0 and 1.
fn communicators(nccl: &libloading::Library, ownership: Ownership) -> [NcclCommunicator; 2] {
    let id = new_id(nccl);
    std::thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || communicator(nccl, id, rank, ownership))).map(|it| it.join().unwrap())
    })
}

fn as_tensor(communicator: NcclCommunicator) -> CudaResources {
    CudaResources { tensor: Some(communicator), ..CudaResources::default() }
}

fn as_pipeline(communicator: NcclCommunicator) -> CudaResources {
    CudaResources { pipeline: Some(communicator), ..CudaResources::default() }
}

#[test]
#[ignore = "needs two GPUs"]
fn communicators_are_checked_and_end_only_if_they_are_owned() {
    if gpus() < 2 {
        return eprintln!("SKIPPED: NCCL cannot join threads on one GPU");
    }
    let nccl = load_nccl();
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

/// It launches itself as two ranks.
#[test]
#[ignore = "needs a GPU"]
fn processes_use_the_callers_communicators() {
    let Some(job) = comm::join(&JoinOptions::default()).unwrap() else {
        let mut command = rankwise();
        command.args(["launch", "-n", "2", "--timeout", "120"]).args(AS_HOSTS).arg(std::env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "processes_use_the_callers_communicators"]);
        let ran = run(command.env("RANKWISE_DEVICE_COLLECTIVES", "nccl"), "");
        return assert!(ran.status == 0 && ran.stdout.matches("1 passed").count() == 2, "{}{}", ran.stdout, ran.stderr);
    };
    let (nccl, rank) = (load_nccl(), job.comm.rank());
    let make = |rank, ownership| {
        let ids = job.comm.all_gather(&new_id(&nccl).to_vec()).unwrap();
        communicator(&nccl, ids[0][..].try_into().unwrap(), rank, ownership)
    };
    // A refusal ends its group, so each runtime has its own.
    let answer = |sizes, resources: Option<CudaResources>| {
        let mut id = JoinOptions::default().group_id(true).unwrap();
        id.share(&job.comm, 0).unwrap();
        let group = Joined { comm: id.create_communicator(2, rank, 0).unwrap(), ..job.clone() };
        answer_in(ParallelExecutionConfig::process(group).with_sizes(sizes), resources.as_slice())
    };

    let borrowed = make(rank, Ownership::Borrowed);
    assert_eq!(answer([2, 1, 1], Some(as_tensor(borrowed.clone()))).unwrap(), answer([2, 1, 1], None).unwrap());
    assert_eq!(answer([1, 2, 1], Some(as_pipeline(borrowed.clone()))).unwrap(), answer([1, 2, 1], None).unwrap());
    assert!(!borrowed.is_aborted());

    let owned = make(rank, Ownership::Owned);
    answer([2, 1, 1], Some(as_tensor(owned.clone()))).unwrap();
    assert!(owned.is_aborted());
    for (unfit, why) in [(owned, "earlier runtime"), (make(1 - rank, Ownership::Borrowed), "but must be rank")] {
        let refusal = answer([2, 1, 1], Some(as_tensor(unfit))).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}
