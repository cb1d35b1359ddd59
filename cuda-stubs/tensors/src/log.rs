//! The requests of one process on one GPU, in the file `tensors/PID-ORDINAL` of `GPUSIM_DIR`.
//!
//! A record is six little-endian numbers of 64 bits:
//!
//! | Field | Meaning |
//! |---|---|
//! | `block` | The address of a block of the large pool, or 0 |
//! | `bytes` | Its size, negative for a free. With no block: -1 if the job emptied the cache |
//! | `stream` | The stream that a new block is for |
//! | `small` | The most that blocks of the small pool have taken since the last record |
//! | `reserved` | What the allocator has of the GPU |
//! | `splits` | The size from which it keeps blocks whole; 0 if it has expandable segments |
//!
//! The small pool's blocks are most of a job's requests and little of its memory, so they get a
//! record only when they set a new high.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use sim_core::MIB;
use sim_core::books::MAX_GPUS;

const LARGEST_SMALL: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;

struct Log {
    file: Option<File>,
    small: u64,
    /// The most since the last record, and the most ever written.
    small_high: u64,
    small_written: u64,
    reserved: u64,
}

fn logs() -> MutexGuard<'static, [Option<Log>; MAX_GPUS]> {
    static LOGS: Mutex<[Option<Log>; MAX_GPUS]> = Mutex::new([const { None }; MAX_GPUS]);
    LOGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `c10::cuda::CUDAStream`.
#[repr(C)]
struct Stream {
    device: u64,
    id: u64,
}

/// The allocator keeps the blocks of each stream apart.
fn current_stream(ordinal: u8) -> u64 {
    type Ask = Option<unsafe extern "C" fn(i8) -> Stream>;
    // SAFETY: the mangled name spells this signature, and the library is loaded, as it has called.
    static ASK: LazyLock<Ask> = LazyLock::new(|| unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let library = libc::dlopen(c"libc10_cuda.so".as_ptr(), flags);
        let name = c"_ZN3c104cuda20getCurrentCUDAStreamEa";
        std::mem::transmute::<*mut libc::c_void, Ask>(libc::dlsym(library, name.as_ptr()))
    });
    // SAFETY: it reads a variable of this thread's, and does not call the allocator.
    ASK.map_or(0, |ask| unsafe { ask(ordinal as i8) }.id)
}

/// From the allocator's settings, which it reads before its first request.
static SPLITS: LazyLock<u64> = LazyLock::new(|| {
    let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let settings = names.into_iter().find_map(|name| std::env::var(name).ok());
    let settings = settings.unwrap_or_default().replace(' ', "");
    let value = |name| settings.split(',').find_map(|it| it.strip_prefix(name));
    let mebibytes = value("max_split_size_mb:").and_then(|it| it.parse::<u64>().ok());
    match value("expandable_segments:") {
        Some("True") => 0,
        _ => mebibytes.map_or(u64::MAX, |it| it.saturating_mul(MIB)),
    }
});

impl Log {
    fn open(ordinal: u8) -> Self {
        let file = std::env::var_os("GPUSIM_DIR").and_then(|state| {
            let folder = PathBuf::from(state).join("tensors");
            fs::create_dir_all(&folder).ok()?;
            File::create(folder.join(format!("{}-{ordinal}", std::process::id()))).ok()
        });
        Self {
            file,
            small: 0,
            small_high: 0,
            small_written: 0,
            reserved: 0,
        }
    }

    fn write(&mut self, block: u64, bytes: i64, stream: u64) {
        let small = self.small_high.next_multiple_of(SMALL_SEGMENT);
        let fields = [block, bytes as u64, stream, small, self.reserved, *SPLITS];
        let record = fields.map(u64::to_le_bytes);
        let written = self
            .file
            .as_ref()
            .map(|mut it| it.write_all(record.as_flattened()));
        if !matches!(written, Some(Ok(()))) {
            sim_core::notes::lost_requests();
        }
        (self.small_high, self.small_written) = (self.small, self.small_written.max(small));
    }
}

pub fn block(ordinal: u8, address: u64, bytes: i64, reserved: u64) {
    let mut logs = logs();
    let Some(log) = logs.get_mut(usize::from(ordinal)) else {
        return;
    };
    let log = log.get_or_insert_with(|| Log::open(ordinal));
    let has_grown = reserved > std::mem::replace(&mut log.reserved, reserved);
    if bytes.unsigned_abs() > LARGEST_SMALL {
        let stream = if bytes > 0 {
            current_stream(ordinal)
        } else {
            0
        };
        return log.write(address, bytes, stream);
    }
    log.small = log.small.saturating_add_signed(bytes);
    log.small_high = log.small_high.max(log.small);
    if has_grown || log.small > log.small_written {
        log.write(0, 0, 0);
    }
}

pub fn cache_emptied() {
    for log in logs().iter_mut().flatten() {
        log.write(0, -1, 0);
    }
}
