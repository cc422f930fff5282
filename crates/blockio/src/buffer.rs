//! Memory that direct I/O accepts.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{io, mem};

use parking_lot::Mutex;

use crate::sys;

/// What direct I/O and shared blocks need of addresses, offsets and lengths.
pub const ALIGNMENT: usize = 4096;
const HUGE_PAGE_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Memory {
    bytes: Vec<u8>,
    start: usize,
    capacity: usize,
}

impl Memory {
    fn new(capacity: usize) -> Self {
        // Huge pages let a direct write reach the device as a few large segments.
        let huge_bytes = capacity / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let alignment = if huge_bytes > 0 { HUGE_PAGE_BYTES } else { ALIGNMENT };
        let mut bytes = vec![0; capacity + alignment];
        let start = bytes.as_ptr().addr().wrapping_neg() % alignment;
        if huge_bytes > 0 {
            sys::prefer_huge_pages(&mut bytes[start..start + huge_bytes]);
        }
        Self { bytes, start, capacity }
    }
}

/// An empty vector whose memory, if it is large, costs few page faults.
pub fn roomy_vec(capacity: usize) -> Vec<u8> {
    let mut bytes = vec![0; capacity];
    let start = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
    if let Some(aligned) = bytes.get_mut(start..).filter(|rest| rest.len() >= HUGE_PAGE_BYTES) {
        sys::prefer_huge_pages(aligned);
    }
    bytes.clear();
    bytes
}

/// A growable run of bytes that starts on an [`ALIGNMENT`] boundary.
#[derive(Default)]
pub struct Buffer {
    memory: Memory,
    len: usize,
    home: Option<BufferPool>,
}

impl Buffer {
    /// An empty buffer that holds `capacity` bytes without moving.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { memory: Memory::new(capacity), len: 0, home: None }
    }

    /// Appends `bytes` of stale content, and returns them for the caller to overwrite.
    pub fn grow(&mut self, bytes: usize) -> &mut [u8] {
        let old_len = self.len;
        if old_len + bytes > self.memory.capacity {
            let mut larger = Memory::new((old_len + bytes).max(self.memory.capacity * 2));
            larger.bytes[larger.start..][..old_len].copy_from_slice(self);
            self.memory = larger;
        }
        self.len += bytes;
        &mut self[old_len..]
    }

    /// Empties the buffer, and then does as [`Buffer::grow`].
    pub fn reset_to(&mut self, bytes: usize) -> &mut [u8] {
        self.len = 0;
        self.grow(bytes)
    }

    /// Appends a copy of `bytes`.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.grow(bytes.len()).copy_from_slice(bytes);
    }

    /// Appends zeros until the length is a multiple of `unit`.
    pub fn pad_to(&mut self, unit: usize) {
        self.grow(self.len.next_multiple_of(unit) - self.len).fill(0);
    }

    /// Keeps at most the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.bytes[self.memory.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes[self.memory.start..][..self.len]
    }
}

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = &self.home {
            pool.free.lock().push(mem::take(&mut self.memory));
        }
    }
}

/// Reuses buffers, because fresh memory costs a page fault for every page.
///
/// It holds as many as were ever out at once; the queues that carry them set that bound.
#[derive(Clone)]
pub struct BufferPool {
    free: Arc<Mutex<Vec<Memory>>>,
    capacity: usize,
}

impl BufferPool {
    /// A pool of buffers that hold `capacity` bytes without moving.
    pub fn new(capacity: usize) -> Self {
        Self { free: Arc::default(), capacity }
    }

    /// An empty buffer, which comes back when dropped.
    pub fn take(&self) -> Buffer {
        let reused = self.free.lock().pop();
        let memory = reused.unwrap_or_else(|| Memory::new(self.capacity));
        Buffer { memory, len: 0, home: Some(self.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_the_contents_and_the_alignment() {
        let mut buffer = Buffer::default();
        let mut expected = Vec::new();
        for length in [1, 5000, 3 << 20] {
            let bytes = vec![length as u8 | 1; length];
            buffer.extend_from_slice(&bytes);
            expected.extend(bytes);
            assert!(buffer.as_ptr().addr().is_multiple_of(ALIGNMENT));
            assert!(*buffer == *expected);
        }
    }

    #[test]
    fn a_reused_buffer_pads_with_zeros_not_with_old_bytes() {
        let pool = BufferPool::new(8);
        pool.take().extend_from_slice(b"old data");
        let mut buffer = pool.take();
        buffer.extend_from_slice(b"x");
        buffer.pad_to(4);
        assert_eq!(&*buffer, b"x\0\0\0");
    }
}
