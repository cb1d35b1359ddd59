//! The tensor that a thread last set out to allocate.

use gpuwatch_trace::RefusedTensor;

const MOST_DIMENSIONS: usize = 16;

/// The arguments of a call of PyTorch's, which may have returned since. `hooks::shapes` writes
/// them by their offsets.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Making {
    return_address: usize,
    /// The address of its sizes, which are its caller's.
    sizes: usize,
    rank: usize,
    /// 255 if the call does not say.
    dtype: u8,
}

/// A `c10::ScalarType`. Their numbers are in saved files, and never change.
fn dtype_name(number: u8) -> Option<&'static str> {
    const FIRST: &str = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 \
        complex128 bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 \
        bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64";
    FIRST.split(' ').nth(number.into())
}

impl Making {
    /// `calls` are those on this thread's stack. Memory that is asked for in any other way, such as
    /// a library's workspace, is no tensor's.
    pub fn if_among(self, calls: &[usize]) -> Option<RefusedTensor> {
        let is_running = calls.contains(&self.return_address.checked_sub(1)?);
        // SAFETY: the call has not returned, so its caller still has the sizes.
        let size = |place| unsafe { *(self.sizes as *const u64).add(place) };
        (is_running && self.rank <= MOST_DIMENSIONS).then(|| RefusedTensor {
            shape: (0..self.rank).map(size).collect(),
            dtype: dtype_name(self.dtype).map(Into::into),
        })
    }
}
