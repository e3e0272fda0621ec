//! The MPI transport: each chunk is one message, tagged by group and lane, on a private copy of `MPI_COMM_WORLD`.
//!
//! No call here blocks once the group has formed, so a waiting rank sleeps and watches the world's health as it does
//! on any other transport.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator, Root};

use super::call::Call;
use super::error::{CommError, Result};
use super::net::exit;
use super::wait::{Event, NAP, Wait};
use super::wire::{Header, Spread, Wire};
use super::world::{Lane, Network};
use crate::sync::lock;

const CHUNK: usize = 256 << 10;
/// The call, the total and the length.
const HEADER_WORDS: usize = 3;
const MAX_ID: usize = 1024;

/// Held during every call into MPI, as `MPI_THREAD_SERIALIZED` demands.
static LIBRARY: Mutex<()> = Mutex::new(());

pub(super) fn require() -> Result<()> {
    Ok(())
}

/// Runs `body` on `MPI_COMM_WORLD`, starting MPI unless the program has, and checking that it sees the same job.
fn with_world<R>(n_ranks: usize, rank: usize, body: impl FnOnce(SimpleCommunicator) -> R) -> Result<R> {
    let _library = lock(&LIBRARY);
    if let Some(universe) = mpi::initialize_with_threading(mpi::Threading::Serialized) {
        std::mem::forget(universe);
        exit::add_handler(finalize);
    }
    let world = SimpleCommunicator::world();
    let (its_rank, its_size) = (world.rank() as usize, world.size() as usize);
    if (its_rank, its_size) != (rank, n_ranks) {
        let library = mpi::environment::library_version().unwrap_or_default();
        let library = library.split([',', '\n', '\0']).next().unwrap_or_default().replace('\t', " ");
        return Err(CommError::Mismatch(format!(
            "this is rank {rank} of {n_ranks}, but its MPI library ({library}) sees rank {its_rank} of {its_size}; \
             start it with that library's own mpirun, or use --comm auto"
        )));
    }
    Ok(body(world))
}

/// Finalizing waits for all ranks, so it comes after the goodbyes, and not at all after a failure.
extern "C" fn finalize(status: c_int, _: *mut c_void) {
    if status == 0 && exit::leave_all() && !mpi::environment::is_finalized() {
        std::mem::forget(lock(&LIBRARY));
        // SAFETY: MPI is running, and the lock keeps other threads out of it for good.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Hands rank 0's `id` to all ranks.
pub(super) fn share(n_ranks: usize, rank: usize, id: Option<String>) -> Result<String> {
    let mut bytes = format!("{:MAX_ID$.MAX_ID$}", id.unwrap_or_default()).into_bytes();
    with_world(n_ranks, rank, |world| world.process_at_rank(0).broadcast_into(&mut bytes[..]))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub(super) fn network(n_ranks: usize, rank: usize) -> Result<Box<dyn Network>> {
    with_world(n_ranks, rank, |world| -> Box<dyn Network> {
        // Freeing a communicator is collective, so this one lasts until MPI ends.
        let comm = std::mem::ManuallyDrop::new(world.duplicate()).as_raw();
        let (mut max_tag, mut found) = (std::ptr::null::<c_int>(), 0);
        // SAFETY: both communicators are valid, and the attribute's value is a pointer to an int, where it is found.
        let max_tag = unsafe {
            ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN);
            ffi::MPI_Comm_get_attr(world.as_raw(), ffi::MPI_TAG_UB as c_int, (&raw mut max_tag).cast(), &raw mut found);
            if found != 0 { *max_tag } else { i16::MAX.into() }
        };
        Box::new(Mpi { comm, max_tag })
    })
}

#[derive(Clone, Copy)]
struct Mpi {
    comm: MPI_Comm,
    max_tag: c_int,
}

// SAFETY: the handle is only used under the library's lock.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

impl Network for Mpi {
    fn wire(&self, lane: Lane, ranks: &[usize], me: usize, wait: &Wait) -> Result<Box<dyn Wire>> {
        let tag = c_int::try_from(2 * wait.context + lane as u64).ok().filter(|&tag| tag <= self.max_tag);
        let tag = tag.ok_or_else(|| CommError::System("the job has made more groups than MPI has tags".into()))?;
        let transfers = || ranks.iter().map(|&rank| Transfer { rank, words: Vec::new(), request: None }).collect();
        let mut wire = MpiWire { mpi: *self, tag, me, outgoing: transfers(), incoming: transfers() };
        for from in (0..ranks.len()).filter(|&from| from != me && (lane == Lane::Collectives || from == 0)) {
            wire.incoming[from].words = vec![0; HEADER_WORDS + CHUNK / 8];
            wire.expect(from);
        }
        Ok(Box::new(wire))
    }

    fn panicked(&self) {
        let _library = lock(&LIBRARY);
        // Given any other communicator, MPICH ends only this process.
        SimpleCommunicator::world().abort(101);
    }
}

/// A buffer, and the request that MPI may be using it for.
struct Transfer {
    rank: usize,
    words: Vec<u64>,
    /// With the code that starting it returned.
    request: Option<(MPI_Request, c_int)>,
}

// SAFETY: the request is only used under the library's lock.
unsafe impl Send for Transfer {}

impl Transfer {
    /// `call` is given the buffer, its length in bytes, the other rank and a place for the request.
    fn start(&mut self, call: impl FnOnce(*mut c_void, c_int, c_int, *mut MPI_Request) -> c_int) {
        let _library = lock(&LIBRARY);
        // SAFETY: a constant of the library.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        let bytes = size_of_val(&self.words[..]) as c_int;
        let code = call(self.words.as_mut_ptr().cast(), bytes, self.rank as c_int, &raw mut request);
        self.request = Some((request, code));
    }
}

impl Event for Transfer {
    fn poll(&mut self) -> Result<bool> {
        let Some((request, code)) = &mut self.request else { return Ok(true) };
        let (_library, mut done) = (lock(&LIBRARY), 0);
        if *code == 0 {
            // SAFETY: the request is live, and its buffer is untouched while it is.
            *code = unsafe { ffi::MPI_Test(request, &raw mut done, ffi::RSMPI_STATUS_IGNORE) };
        }
        if *code != 0 {
            return Err(CommError::System(format!("an MPI transfer with rank {} failed with code {code}", self.rank)));
        }
        Ok(self.request.take_if(|_| done != 0).is_some())
    }

    /// MPI has nothing to sleep on, so this adds at most an eighth to the wait.
    fn sleep(&mut self, waited: Duration) -> Result<()> {
        std::thread::sleep((waited / 8).min(NAP / 2));
        Ok(())
    }

    fn in_flight(&self) -> Duration {
        Duration::from_millis(400)
    }
}

struct MpiWire {
    mpi: Mpi,
    tag: c_int,
    me: usize,
    outgoing: Vec<Transfer>,
    /// A receive is always posted for each member's next chunk, so members that all post at once get through.
    incoming: Vec<Transfer>,
}

impl MpiWire {
    fn expect(&mut self, from: usize) {
        let (comm, tag) = (self.mpi.comm, self.tag);
        // SAFETY: the transfer keeps its buffer until the request completes, or else leaks it.
        self.incoming[from].start(|buffer, bytes, rank, request| unsafe {
            ffi::MPI_Irecv(buffer, bytes, ffi::RSMPI_UINT8_T, rank, tag, comm, request)
        });
    }
}

impl Wire for MpiWire {
    fn chunk(&self) -> usize {
        CHUNK
    }

    fn post(&mut self, header: Header, data: &[u8], spread: Spread, wait: &Wait) -> Result<()> {
        let (comm, tag) = (self.mpi.comm, self.tag);
        for (member, transfer) in self.outgoing.iter_mut().enumerate().filter(|&(member, _)| member != self.me) {
            let data = &data[spread.range(member, data.len())];
            transfer.words.resize(HEADER_WORDS + data.len().div_ceil(8), 0);
            transfer.words[..HEADER_WORDS].copy_from_slice(&[header.call.0, header.total, data.len() as u64]);
            bytemuck::cast_slice_mut(&mut transfer.words[HEADER_WORDS..])[..data.len()].copy_from_slice(data);
            // SAFETY: the transfer keeps its buffer until the request completes, or else leaks it.
            transfer.start(|buffer, bytes, rank, request| unsafe {
                ffi::MPI_Isend(buffer, bytes, ffi::RSMPI_UINT8_T, rank, tag, comm, request)
            });
        }
        // MPI moves data only inside its calls, and this rank may not make another for a long time.
        self.outgoing.iter_mut().try_for_each(|transfer| wait.for_peer(transfer.rank, transfer))
    }

    fn fetch(&mut self, from: usize, wait: &Wait) -> Result<(Header, &[u8])> {
        let transfer = &mut self.incoming[from];
        wait.for_peer(transfer.rank, transfer)?;
        let (head, data) = transfer.words.split_at(HEADER_WORDS);
        let header = Header { call: Call(head[0]), total: head[1] };
        Ok((header, &bytemuck::cast_slice(data)[..CHUNK.min(head[2] as usize)]))
    }

    fn release(&mut self, from: usize) {
        self.expect(from);
    }
}

impl Drop for MpiWire {
    fn drop(&mut self) {
        if !mpi::environment::is_finalized() {
            for transfer in &mut self.incoming {
                if let Some((request, 0)) = &mut transfer.request {
                    let _library = lock(&LIBRARY);
                    // SAFETY: the request is live.
                    unsafe { ffi::MPI_Cancel(request) };
                }
                let _ = transfer.poll();
            }
        }
        for unfinished in self.incoming.iter_mut().chain(&mut self.outgoing).filter(|t| t.request.is_some()) {
            std::mem::take(&mut unfinished.words).leak();
        }
    }
}
