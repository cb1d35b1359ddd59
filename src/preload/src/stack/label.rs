//! What a call site says of its thread.

use std::ffi::CStr;

use crate::hash::mix;
use crate::sys;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Label {
    /// Zero until it has been asked for.
    pub tid: u32,
    pub main: bool,
    pub autograd: bool,
    /// Set only in a copy, for a request that is made while a graph is captured.
    pub capturing: bool,
    /// Equal for threads that are alike as call sites.
    pub key: u64,
    name: [u8; 16],
}

impl Label {
    /// Asks the kernel. `autograd` marks a thread of autograd's that its name does not give away.
    pub fn of_this_thread(autograd: bool) -> Self {
        let mut name = [0; 16];
        // SAFETY: the kernel writes 16 bytes at most.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        let (tid, bits) = (sys::tid(), u128::from_ne_bytes(name));
        let main = tid == sys::pid();
        let autograd = autograd || name.starts_with(b"pt_autograd");
        let key =
            mix(bits as u64, (bits >> 64) as u64) ^ u64::from(main) ^ u64::from(autograd) << 62;
        Self {
            tid,
            main,
            autograd,
            capturing: false,
            key,
            name,
        }
    }

    pub fn while_capturing(self) -> Self {
        Self {
            capturing: true,
            key: self.key ^ 1 << 63,
            ..self
        }
    }

    pub fn name(&self) -> Option<String> {
        let name = CStr::from_bytes_until_nul(&self.name).ok()?;
        (!name.is_empty()).then(|| name.to_string_lossy().into_owned())
    }
}
