//! Asks NVML who is on a GPU. Only the recorder's second thread does: NVML can take seconds.

use std::ffi::{CStr, CString, c_char, c_void};

use gpuwatch_trace::{Nvml, NvmlProcess};

const SUCCESS: i32 = 0;
const MOST_PROCESSES: usize = 1024;
const UNTOUCHED: u64 = 0xa5a5_a5a5_a5a5_a5a5;

type Device = usize;

/// NVML, loaded and initialised. It is never shut down: the job may be using it too.
pub struct Library(*mut c_void);

impl Library {
    pub fn load() -> Result<Self, String> {
        // SAFETY: the name is a C string.
        let library = Self(unsafe { libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW) });
        if library.0.is_null() {
            return Err("libnvidia-ml.so.1 could not be loaded".to_owned());
        }
        // SAFETY: that is the function's signature.
        let status = unsafe {
            let init = library.function::<unsafe extern "C" fn() -> i32>(c"nvmlInit_v2");
            init.ok_or("NVML has no nvmlInit_v2")?()
        };
        match status {
            SUCCESS => Ok(library),
            status => Err(format!("nvmlInit_v2 failed with error {status}")),
        }
    }

    /// # Safety
    /// `F` must be the function pointer type of `name`.
    unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open for good, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.0, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }

    /// # Safety
    /// `name` must take an `A` and a pointer to a `T`.
    unsafe fn get<A, T: Default>(&self, name: &CStr, argument: A) -> Option<T> {
        let mut result = T::default();
        // SAFETY: the caller vouches for the signature.
        let status = unsafe {
            self.function::<unsafe extern "C" fn(A, *mut T) -> i32>(name)?(argument, &mut result)
        };
        (status == SUCCESS).then_some(result)
    }

    /// Fills in what NVML knows; the time, the ordinal and the ledger's figure are the caller's.
    pub fn survey(&self, uuid: &str) -> Option<Nvml> {
        let name = CString::new(uuid).ok()?;
        // SAFETY: these are the documented signatures; `nvmlMemory_t` is total, free and used.
        let (device, memory, index) = unsafe {
            let device: Device =
                self.get::<*const c_char, _>(c"nvmlDeviceGetHandleByUUID", name.as_ptr())?;
            let memory: Option<[u64; 3]> = self.get(c"nvmlDeviceGetMemoryInfo", device);
            (
                device,
                memory,
                self.get::<_, u32>(c"nvmlDeviceGetIndex", device),
            )
        };
        Some(Nvml {
            index: index.filter(|_| !uuid.starts_with("MIG-")),
            total_bytes: memory.map(|[total, _, _]| total),
            reserved_bytes: self.reserved(device),
            free_bytes: memory.map(|[_, free, _]| free),
            processes: self.processes(device),
            ..Nvml::default()
        })
    }

    /// A process can be in several of NVML's lists, each time with all its memory.
    fn processes(&self, device: Device) -> Option<Vec<NvmlProcess>> {
        type Flag = fn(&mut NvmlProcess) -> &mut bool;
        let lists: [(_, Flag); 3] = [
            (Some(self.list(device, "Compute")?), |it| &mut it.compute),
            (self.list(device, "MPSCompute"), |it| &mut it.mps),
            (self.list(device, "Graphics"), |it| &mut it.graphics),
        ];
        let mut all: Vec<NvmlProcess> = Vec::new();
        for (list, flag) in lists {
            for (pid, bytes) in list.into_iter().flatten() {
                // In a container, several processes can be listed under one pid.
                let known = all.iter_mut().position(|it| it.pid == pid && !*flag(it));
                let place = known.unwrap_or_else(|| {
                    all.push(NvmlProcess {
                        pid,
                        ..NvmlProcess::default()
                    });
                    all.len() - 1
                });
                let process = &mut all[place];
                *flag(process) = true;
                process.compute |= process.mps;
                process.bytes = process.bytes.max(bytes);
            }
        }
        Some(all)
    }

    fn reserved(&self, device: Device) -> Option<u64> {
        /// `nvmlMemory_v2_t`: its size and version, then total, reserved, free and used.
        type Memory = [u64; 5];
        let mut memory: Memory = [size_of::<Memory>() as u64 | 2 << 24, 0, 0, 0, 0];
        // SAFETY: that is the function's signature.
        let status = unsafe {
            self.function::<unsafe extern "C" fn(Device, *mut Memory) -> i32>(
                c"nvmlDeviceGetMemoryInfo_v2",
            )?(device, &mut memory)
        };
        (status == SUCCESS).then_some(memory[2])
    }

    /// Pids and their bytes. Every version's record starts with those two. The first version's
    /// is 16 bytes long; later ones are 24, or 32 in some drivers, under the same name.
    fn list(&self, device: Device, sort: &str) -> Option<Vec<(u32, Option<u64>)>> {
        type List = unsafe extern "C" fn(Device, *mut u32, *mut u64) -> i32;
        ["", "_v3", "_v2"].iter().find_map(|version| {
            let name =
                CString::new(format!("nvmlDeviceGet{sort}RunningProcesses{version}")).ok()?;
            let mut words = vec![UNTOUCHED; MOST_PROCESSES * 4];
            let mut count = MOST_PROCESSES as u32;
            // SAFETY: that is the signature, and the buffer holds `count` of the largest record.
            let status =
                unsafe { self.function::<List>(&name)?(device, &mut count, words.as_mut_ptr()) };
            let count = (count as usize).min(MOST_PROCESSES);
            let stride = match *version {
                "" => 2,
                _ if words[count * 3..count * 4]
                    .iter()
                    .all(|&word| word == UNTOUCHED) =>
                {
                    3
                }
                _ => 4,
            };
            let entry = |record: &[u64]| {
                (
                    record[0] as u32,
                    (record[1] != u64::MAX).then_some(record[1]),
                )
            };
            (status == SUCCESS).then(|| words.chunks(stride).take(count).map(entry).collect())
        })
    }
}
