//! Reaching the memory of other GPUs and other processes.

use bytemuck::Pod;
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_P2PAttribute as Attribute, CUresult};

use super::{Buffer, Device, DevicePtr, Result};

impl Device {
    /// Whether kernels here can store into the GPU with this [`uuid`](Self::uuid), with system-scope atomicity. That
    /// takes a link such as NVLink, and a GPU that this process can see.
    pub fn is_linked_to(&self, uuid: [u8; 16]) -> Result<bool> {
        for ordinal in 0..result::device::get_count()? {
            let other = result::device::get(ordinal)?;
            if result::device::get_uuid(other)?.bytes != bytemuck::cast::<_, [std::ffi::c_char; 16]>(uuid) {
                continue;
            }
            let has = |attribute| -> Result<bool> {
                let mut value = 0;
                // SAFETY: both devices came from the driver, and the call writes one integer.
                unsafe { sys::cuDeviceGetP2PAttribute(&mut value, attribute, self.handle(), other) }.result()?;
                Ok(value != 0)
            };
            return Ok(other == self.handle()
                || has(Attribute::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)?
                    && has(Attribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)?);
        }
        Ok(false)
    }

    /// Lets kernels here use what this process has allocated on `other`.
    pub fn reach(&self, other: &Self) -> Result<()> {
        if other.context() == self.context() {
            return Ok(());
        }
        self.bind()?;
        // SAFETY: both contexts are retained.
        match unsafe { sys::cuCtxEnablePeerAccess(other.context(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => Ok(status.result()?),
        }
    }
}

/// What another process of the machine opens a [`Buffer`] by.
pub type IpcHandle = [[u8; 32]; 2];

impl<T: Pod> Buffer<T> {
    /// The handle for [`Imported::open`].
    pub fn export(&self) -> Result<IpcHandle> {
        self.device().bind()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address starts an allocation, and the call fills the handle.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.ptr().address()) }.result()?;
        Ok(bytemuck::cast(handle.reserved))
    }
}

/// Another process's buffer, mapped for a device of this one.
#[derive(Debug)]
pub struct Imported<T> {
    ptr: DevicePtr<T>,
    device: Device,
}

impl<T> Imported<T> {
    /// Maps the buffer that `handle` was [exported](Buffer::export) from.
    pub fn open(device: &Device, handle: IpcHandle) -> Result<Self> {
        device.bind()?;
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and the call writes one address.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result()?;
        Ok(Self { ptr: DevicePtr::new(address), device: device.clone() })
    }

    /// The address of the first element.
    pub fn ptr(&self) -> DevicePtr<T> {
        self.ptr
    }
}

impl<T> Drop for Imported<T> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the wait ends the work that uses it.
        self.device.release(|| unsafe {
            let _ = result::ctx::synchronize();
            sys::cuIpcCloseMemHandle(self.ptr.address())
        });
    }
}
