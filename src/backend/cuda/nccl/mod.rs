//! Device collectives and the hand-off between stages over NCCL.

mod api;
mod settings;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwise_kernels::cuda::{Buffer, Device, DevicePtr, Stream};

pub(super) use self::api::Communicator;
use self::api::{Api, Handle, UniqueId};
pub use self::api::{NCCL_LIBRARY, has_nccl};
pub use self::settings::configure_nccl;
use super::DeviceCollectives;
use super::collectives::StageLink;
use super::watcher::{WATCH_PERIOD, Watcher};
use crate::backend::{BackendError, Result};
use crate::comm::HostComm;

/// `ncclUint8`, `ncclFloat32` and `ncclSum`.
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// A call that has not returned this long after a failure is waiting for the failed rank.
const CALL_PATIENCE: Duration = Duration::from_secs(1);

/// One rank's use of an NCCL communicator, which is aborted as soon as any rank of the job fails.
pub(super) struct Nccl {
    _watcher: Watcher,
    shared: Arc<Shared>,
    /// Those of all the ranks, if NCCL has said.
    transports: BTreeSet<String>,
}

struct Shared {
    communicator: Arc<Communicator>,
    /// Held during each call.
    calling: Mutex<()>,
    comm: HostComm,
}

/// What a communicator is for.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Collectives,
    HandOff,
}

impl Nccl {
    /// Joins the ranks of `comm`, each on its stream's device, for messages of up to `most_values`, through the
    /// caller's communicator if there is one. *Collective.*
    ///
    /// NCCL picks an algorithm by size, and allocates and connects for each on first use. That happens here, before
    /// the KV cache is sized, and not while a graph is being captured.
    pub fn join(
        comm: &HostComm,
        stream: &Stream,
        duty: Duty,
        most_values: usize,
        callers: Option<&Arc<Communicator>>,
    ) -> Result<Self> {
        let values = Buffer::<f32>::zeroed(stream, most_values.max(comm.n_ranks()))?;
        let logged = settings::log().len();
        if comm.all_gather(&callers.is_some())?.contains(&callers.is_none()) {
            return Err(BackendError::Unsupported(
                "only some ranks of a group were given an NCCL communicator; give one to all or to none".into(),
            ));
        }
        let communicator = match callers {
            Some(callers) => check_place(callers, comm, stream).map(|()| callers.clone())?,
            None => Arc::new(create(comm)?),
        };
        let shared = Arc::new(Shared { communicator, calling: Mutex::new(()), comm: comm.clone() });
        let (watched, ended) = (shared.clone(), shared.clone());
        let device = stream.device().clone();
        let _watcher = Watcher::start(comm, move || watched.fault(), move || ended.end(&device));
        let mut nccl = Self { _watcher, shared, transports: BTreeSet::new() };

        let connected = match duty {
            Duty::Collectives => nccl.connect_all(stream, &values),
            Duty::HandOff => nccl.connect_neighbours(stream, &values),
        };
        connected.and_then(|()| Ok(stream.synchronize()?)).inspect_err(|error| _ = comm.abort(error))?;
        let transports = settings::transports(settings::log().get(logged..).unwrap_or_default());
        nccl.transports.extend(comm.all_gather(&transports)?.into_iter().flatten());
        Ok(nccl)
    }

    /// NCCL, and how it reaches the ranks.
    pub fn describe(&self) -> String {
        if self.transports.is_empty() {
            return "NCCL (NCCL_DEBUG=INFO shows its transport)".into();
        }
        format!("NCCL via {}", Vec::from_iter(self.transports.iter().map(String::as_str)).join(" and "))
    }

    fn connect_all(&self, stream: &Stream, values: &Buffer<f32>) -> Result<()> {
        // SAFETY: the buffer has a value for each rank, and outlives the communicator if the wait is not reached.
        unsafe {
            sizes_up_to(values.len()).try_for_each(|len| self.sum(stream, values.ptr(), len))?;
            self.all_gather(stream, values.ptr().cast(), size_of::<f32>())
        }
    }

    fn connect_neighbours(&self, stream: &Stream, values: &Buffer<f32>) -> Result<()> {
        for len in sizes_up_to(values.len()) {
            // SAFETY: the buffer is that long, and outlives the communicator if the wait is not reached.
            unsafe {
                if self.rank() > 0 {
                    self.receive(stream, values.ptr(), len)?;
                }
                if self.rank() + 1 < self.n_ranks() {
                    self.send(stream, values.ptr(), len)?;
                }
            }
        }
        Ok(())
    }
}

fn sizes_up_to(most: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(most), |len| (*len > 256).then_some(len / 4))
}

/// *Collective.*
fn create(comm: &HostComm) -> Result<Communicator> {
    let (api, mut id) = (Api::get()?, UniqueId([0; 128]));
    if comm.rank() == 0 {
        // SAFETY: the call fills `id`.
        api.check(unsafe { (api.unique_id)(&mut id) })?;
    }
    comm.broadcast_slice(&mut id.0, 0)?;
    // NCCL waits without limit for a rank that is not coming, so all must be known to have come this far.
    comm.sync(true)?;
    let mut handle = 0;
    // SAFETY: the call fills `handle`, for the device that is current on this thread, and nothing else has it.
    unsafe {
        api.check((api.init_rank)(&mut handle, comm.n_ranks() as c_int, id, comm.rank() as c_int))?;
        Communicator::new(handle, true)
    }
}

fn check_place(callers: &Communicator, comm: &HostComm, stream: &Stream) -> Result<()> {
    let refuse =
        |problem| Err(BackendError::Unsupported(format!("rank {}'s NCCL communicator {problem}", comm.world_rank())));
    if callers.is_ended() {
        return refuse("was ended by an earlier runtime; create another".into());
    }
    let (mut found, wanted) = ([0; 3], [comm.rank(), comm.n_ranks(), stream.device().ordinal()].map(|it| it as c_int));
    for (query, value) in callers.api.place.iter().zip(&mut found) {
        // SAFETY: the handle is live, and the call writes one integer.
        callers.api.check(unsafe { query(callers.handle, value) })?;
    }
    let show = |[rank, n_ranks, gpu]: [c_int; 3]| format!("rank {rank} of {n_ranks} on GPU {gpu}");
    if found == wanted { Ok(()) } else { refuse(format!("is {}, but must be {}", show(found), show(wanted))) }
}

impl Shared {
    fn call(&self, call: impl FnOnce(&Api, Handle) -> c_int) -> Result<()> {
        let (_calling, Communicator { api, handle, .. }) = (self.calling.lock(), &*self.communicator);
        // The handle is aborted only after the group has failed, or when no more calls can come.
        self.comm.check()?;
        api.check(call(api, *handle))
    }

    fn fault(&self) -> Option<String> {
        let (mut status, Communicator { api, handle, .. }) = (0, &*self.communicator);
        // SAFETY: only the watcher's thread ends the handle, and NCCL allows this query during other calls.
        unsafe { (api.async_error)(*handle, &mut status) };
        api.check(status).err().map(|error| error.to_string())
    }

    /// A borrowed communicator is ended only by a failure, as nothing else would end its kernels.
    fn end(&self, device: &Device) {
        if !self.communicator.is_owned && self.comm.check().is_ok() {
            return;
        }
        let failed = Instant::now();
        while self.calling.try_lock().is_err() && failed.elapsed() < CALL_PATIENCE {
            std::thread::sleep(WATCH_PERIOD);
        }
        // NCCL may go back to the thread's GPU afterwards, and on a thread that has none would open the first.
        let _ = device.bind();
        self.communicator.end();
    }
}

impl DeviceCollectives for Nccl {
    fn rank(&self) -> usize {
        self.shared.comm.rank()
    }

    fn n_ranks(&self) -> usize {
        self.shared.comm.n_ranks()
    }

    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()> {
        let (mine, all, stream) = (all.at(self.rank() * bytes).address(), all.address(), stream.raw() as Handle);
        // SAFETY: the caller vouches for the size, and this is NCCL's in-place form.
        self.shared.call(|api, handle| unsafe { (api.all_gather)(mine, all, bytes, UINT8, handle, stream) })
    }

    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, stream) = (values.address(), stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.all_reduce)(at, at, len, FLOAT32, SUM, handle, stream) })
    }

    fn can_capture(&self) -> bool {
        true
    }
}

impl StageLink for Nccl {
    unsafe fn send(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, to, stream) = (values.address(), self.rank() as c_int + 1, stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.send)(at, len, FLOAT32, to, handle, stream) })
    }

    unsafe fn receive(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, from, stream) = (values.address(), self.rank() as c_int - 1, stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.recv)(at, len, FLOAT32, from, handle, stream) })
    }

    fn can_capture(&self) -> bool {
        true
    }
}
