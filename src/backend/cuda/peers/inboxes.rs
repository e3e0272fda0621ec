//! How a rank comes to address its peers' inboxes: by CUDA IPC in other processes, and directly in its own.

use std::sync::{Arc, Mutex, Weak};

use rankwise_kernels::cuda::{Buffer, Device, DevicePtr, Imported, IpcHandle};
use serde::{Deserialize, Serialize};

use crate::backend::cuda::group::Place;
use crate::backend::{BackendError, Result};
use crate::sync::lock;

/// The inboxes of this process's ranks.
static LOCAL: Mutex<Vec<Weak<Buffer<u64>>>> = Mutex::new(Vec::new());

/// Fails unless `device` can store into the GPUs at all `places`.
pub(super) fn check_links(device: &Device, places: &[Place]) -> Result<()> {
    for Place { rank, gpu, .. } in places {
        if !device.is_linked_to(*gpu)? {
            return Err(BackendError::Unsupported(format!(
                "the GPU of rank {rank} is not visible, or not linked with native atomics, as by NVLink"
            )));
        }
    }
    Ok(())
}

/// What a rank tells the others of its inbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Address {
    pointer: u64,
    handle: IpcHandle,
}

/// A rank's inbox, mapped for this one. One of another process must be closed before that frees it.
pub(super) enum Inbox {
    Local(Arc<Buffer<u64>>),
    Imported(Imported<u64>),
}

impl Address {
    /// Offers `inbox` to the ranks of this process, and to `other_processes`.
    pub fn of(inbox: &Arc<Buffer<u64>>, other_processes: bool) -> Result<Self> {
        let handle = if other_processes { inbox.export()? } else { IpcHandle::default() };
        let mut local = lock(&LOCAL);
        local.retain(|inbox| inbox.strong_count() > 0);
        local.push(Arc::downgrade(inbox));
        Ok(Self { pointer: inbox.ptr().address(), handle })
    }

    pub fn open(self, device: &Device, is_local: bool) -> Result<Inbox> {
        if !is_local {
            return Ok(Inbox::Imported(Imported::open(device, self.handle)?));
        }
        let local = lock(&LOCAL).clone();
        let inbox = local.iter().filter_map(Weak::upgrade).find(|inbox| inbox.ptr().address() == self.pointer);
        let inbox = inbox.ok_or_else(|| BackendError::Unsupported("a peer has left".into()))?;
        device.reach(inbox.device())?;
        Ok(Inbox::Local(inbox))
    }
}

impl Inbox {
    pub fn ptr(&self) -> DevicePtr<u64> {
        match self {
            Self::Local(buffer) => buffer.ptr(),
            Self::Imported(imported) => imported.ptr(),
        }
    }
}
