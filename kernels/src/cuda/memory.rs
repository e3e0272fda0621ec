//! Device memory and pinned host memory.

use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::Pod;
use cudarc::driver::{result, sys};

use super::{CudaError, Device, Result, Stream};

/// A device address of `T`s, laid out as a pointer in kernel parameters.
#[derive(Debug)]
#[repr(transparent)]
pub struct DevicePtr<T>(u64, PhantomData<T>);

impl<T> Clone for DevicePtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePtr<T> {}

impl<T> DevicePtr<T> {
    /// The null pointer.
    pub const NULL: Self = Self::new(0);

    /// Wraps an address.
    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The address.
    pub fn address(self) -> u64 {
        self.0
    }

    /// The address `count` elements further on.
    pub fn at(self, count: usize) -> Self {
        Self::new(self.0 + (count * size_of::<T>()) as u64)
    }

    /// The same address, of another type.
    pub fn cast<U>(self) -> DevicePtr<U> {
        DevicePtr::new(self.0)
    }
}

impl<T: Pod> DevicePtr<T> {
    /// Queues a copy of `values` to this address. The driver stages ordinary memory before it returns; it reads
    /// [`Pinned`] memory later, so that must stay unchanged until the stream has passed the copy.
    ///
    /// # Safety
    /// There must be room for `values` here until the stream has passed the copy.
    pub unsafe fn write(self, stream: &Stream, values: &[T]) -> Result<()> {
        // SAFETY: the caller vouches for the target, and freeing pinned memory waits for the device.
        Ok(unsafe { result::memcpy_htod_async(self.0, values, stream.raw()) }?)
    }

    /// Waits for `stream`, and returns `len` elements from this address.
    ///
    /// # Safety
    /// There must be that many.
    pub unsafe fn read(self, stream: &Stream, len: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(len);
        // SAFETY: the caller vouches for the source, and a copy to ordinary memory returns only when it is done.
        unsafe { result::memcpy_dtoh_async(&mut values, self.0, stream.raw()) }?;
        stream.synchronize()?;
        Ok(values)
    }
}

/// An owned array in device memory.
#[derive(Debug)]
pub struct Buffer<T> {
    ptr: DevicePtr<T>,
    len: usize,
    device: Device,
}

impl<T: Pod> Buffer<T> {
    /// `len` elements that hold arbitrary bits.
    pub fn uninitialized(device: &Device, len: usize) -> Result<Self> {
        device.bind()?;
        let bytes = len.saturating_mul(size_of::<T>()).max(1);
        // SAFETY: any bits are a valid `T`.
        let address = unsafe { result::malloc_sync(bytes) }.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => CudaError::OutOfMemory(bytes),
            _ => error.into(),
        })?;
        device.count_bytes((len * size_of::<T>()) as isize);
        Ok(Self { ptr: DevicePtr::new(address), len, device: device.clone() })
    }

    /// `len` elements that are zero for whatever is queued on `stream` afterwards.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        let buffer = Self::uninitialized(stream.device(), len)?;
        buffer.fill_bytes(stream, 0)?;
        Ok(buffer)
    }

    /// A copy of `values`, for whatever is queued on `stream` afterwards.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let buffer = Self::uninitialized(stream.device(), values.len())?;
        buffer.write(stream, 0, values)?;
        Ok(buffer)
    }

    /// Queues setting every byte to `byte`.
    pub fn fill_bytes(&self, stream: &Stream, byte: u8) -> Result<()> {
        // SAFETY: the range is the allocation, and freeing it waits for the device.
        Ok(unsafe { result::memset_d8_async(self.ptr.0, byte, self.len * size_of::<T>(), stream.raw()) }?)
    }

    /// Queues a copy of `values` to `offset`, as [`DevicePtr::write`] does.
    pub fn write(&self, stream: &Stream, offset: usize, values: &[T]) -> Result<()> {
        assert!(offset + values.len() <= self.len, "a write past the end of a device buffer");
        // SAFETY: the range lies in the allocation, and freeing it waits for the device.
        unsafe { self.ptr.at(offset).write(stream, values) }
    }

    /// Waits for `stream`, and returns the contents.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.read(stream, 0, self.len)
    }

    /// Waits for `stream`, and returns the `len` elements from `offset`.
    pub fn read(&self, stream: &Stream, offset: usize, len: usize) -> Result<Vec<T>> {
        assert!(offset + len <= self.len, "a read past the end of a device buffer");
        // SAFETY: the range lies in the allocation.
        unsafe { self.ptr.at(offset).read(stream, len) }
    }

    /// The address of the first element.
    pub fn ptr(&self) -> DevicePtr<T> {
        self.ptr
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the driver waits for work that uses it.
        self.device.release(|| unsafe { result::free_sync(self.ptr.0) });
        self.device.count_bytes(-((self.len * size_of::<T>()) as isize));
    }
}

/// Page-locked host memory, which copies read asynchronously and kernels can address.
#[derive(Debug)]
pub struct Pinned<T> {
    values: NonNull<[T]>,
    device: Device,
}

// SAFETY: the memory is owned, as a `Box`'s is.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    /// `len` zeros.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        device.bind()?;
        let bytes = (len * size_of::<T>()).max(1);
        // SAFETY: on success the driver returns `bytes` writable, page-aligned bytes, and zeros are a valid `T`.
        let start = unsafe {
            let start = NonNull::new_unchecked(result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)?);
            start.cast::<u8>().write_bytes(0, bytes);
            start
        };
        Ok(Self { values: NonNull::slice_from_raw_parts(start.cast(), len), device: device.clone() })
    }

    /// The address that kernels use, which unified addressing makes the host's.
    pub fn ptr(&self) -> DevicePtr<T> {
        DevicePtr::new(self.values.addr().get() as u64)
    }
}

impl<T> std::ops::Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is ours and initialized; whoever launches a kernel on it vouches for the order.
        unsafe { self.values.as_ref() }
    }
}

impl<T> std::ops::DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { self.values.as_mut() }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the driver waits for work that uses it.
        self.device.release(|| unsafe { result::free_host(self.values.as_ptr().cast()) });
    }
}
