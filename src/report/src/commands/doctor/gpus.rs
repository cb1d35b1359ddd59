//! The driver, its GPUs and NVML, all tried without gpuwatch: what fails here is not its doing.

use std::cmp::Reverse;
use std::env;

use gpuwatch_analysis::words::{bytes, count};
use gpuwatch_trace::results::*;

use super::checklist::Checklist;
use super::child::{Children, Trouble};
use super::probe::{Failed, Machine, Probe, Route};

const ASK_FOR_GPUS: &str = "on a GPU machine, ask for GPUs: `docker run --gpus all`, \
    `srun --gpus=1`, or the limit nvidia.com/gpu in Kubernetes";
const CHECK_THE_DRIVER: &str =
    "see whether `nvidia-smi` works, and look for NVRM or Xid lines in `dmesg`";

/// A driver that has allocated memory on `gpu`.
#[derive(Clone, Copy)]
pub struct Driver {
    pub gpu: i32,
    pub has_proc_address: bool,
}

/// What the driver's error means, and what to do.
fn explain(failed: &Failed) -> (String, &'static str) {
    let (meaning, remedy) = match failed.status {
        None => (
            "this libcuda.so.1 is incomplete",
            "take the folder that holds it out of LD_LIBRARY_PATH",
        ),
        Some(OUT_OF_MEMORY) => (
            "the GPU is full",
            "see what holds it with `nvidia-smi`, or choose another with CUDA_VISIBLE_DEVICES",
        ),
        Some(STUB_LIBRARY) => (
            "this libcuda.so.1 is the toolkit's stub",
            "take the stubs folder out of LD_LIBRARY_PATH",
        ),
        Some(DEVICE_UNAVAILABLE) => (
            "the GPU is busy, or in an exclusive mode",
            "wait for its process to end, or choose another with CUDA_VISIBLE_DEVICES",
        ),
        Some(INVALID_DEVICE) => (
            "a GPU is named wrongly",
            "list each GPU once in CUDA_VISIBLE_DEVICES",
        ),
        Some(SYSTEM_NOT_READY) => (
            "the system is not ready",
            "on a machine with NVSwitch, start nvidia-fabricmanager",
        ),
        Some(DRIVER_MISMATCH | COMPAT_NOT_SUPPORTED) => (
            "libcuda.so.1 does not suit the kernel's driver",
            "take any CUDA compat folder off the library path; after a driver update, reboot",
        ),
        Some(_) => return (failed.to_string(), CHECK_THE_DRIVER),
    };
    (format!("{failed}: {meaning}"), remedy)
}

fn fail_with(checklist: &mut Checklist, topic: &str, trouble: &Trouble) {
    let more_time = match trouble {
        Trouble::Hung(_) => "; if it is only slow, raise --timeout",
        _ => "",
    };
    checklist.fail(
        topic,
        format_args!("without gpuwatch, a process that calls the driver {trouble}"),
        format_args!("{CHECK_THE_DRIVER}{more_time}"),
    );
}

fn no_gpu(checklist: &mut Checklist) {
    match env::var_os(gpuwatch_trace::variables::CUDA_VISIBLE_DEVICES) {
        Some(list) => checklist.warn(
            "GPUs",
            format_args!("no GPU is visible, and CUDA_VISIBLE_DEVICES is {list:?}"),
            "unset CUDA_VISIBLE_DEVICES, or list GPUs that `nvidia-smi -L` shows",
        ),
        None => checklist.warn("GPUs", "the driver sees no GPU", ASK_FOR_GPUS),
    }
}

pub fn check(checklist: &mut Checklist, children: &Children) -> Option<Driver> {
    let machine = match children.ask::<Result<Machine, String>>(&Probe::Driver) {
        Ok(Ok(machine)) => machine,
        Ok(Err(reason)) => {
            let text = format!("no GPU: the NVIDIA driver does not load ({reason})");
            checklist.warn("driver", text, ASK_FOR_GPUS);
            return None;
        }
        Err(trouble) => {
            fail_with(checklist, "driver", &trouble);
            return None;
        }
    };
    let version = match machine.version {
        Some(version) => format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        None => "an unknown CUDA version".to_owned(),
    };
    let gpus = match machine.gpus {
        Err(failed) if failed.status != Some(NO_DEVICE) => {
            let (text, remedy) = explain(&failed);
            checklist.fail("driver", format_args!("{text} ({version})"), remedy);
            return None;
        }
        gpus => gpus.unwrap_or_default(),
    };
    checklist.ok("driver", format_args!("libcuda.so.1 for {version}"));
    if gpus.is_empty() {
        no_gpu(checklist);
        return None;
    }

    checklist.ok("GPUs", format_args!("{} visible", count(gpus.len(), "GPU")));
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let facts = [&gpu.name, &gpu.total_bytes.map(bytes), &gpu.uuid];
        let facts = facts.map(|fact| fact.as_deref().unwrap_or("unknown"));
        checklist.more(format_args!("{ordinal}: {}", facts.join(", ")));
    }
    match &machine.nvml {
        Ok(()) => checklist.ok("NVML", "libnvidia-ml.so.1 answers"),
        Err(reason) => checklist.warn(
            "NVML",
            format_args!("reports will lack context sizes and outside processes ({reason})"),
            "make `nvidia-smi` work; in a container, add utility to NVIDIA_DRIVER_CAPABILITIES",
        ),
    }

    // A context takes hundreds of MiB, which a job that is running may need.
    let roomiest = (0..)
        .zip(&gpus)
        .min_by_key(|(_, gpu)| Reverse(gpu.free_bytes));
    let (gpu, route) = (roomiest?.0, Route::Dlsym);
    match children.ask::<Result<(), Failed>>(&Probe::Allocate { gpu, route }) {
        Ok(Ok(())) => {
            return Some(Driver {
                gpu,
                has_proc_address: machine.has_proc_address,
            });
        }
        Ok(Err(failed)) => {
            let (text, remedy) = explain(&failed);
            let text = format!("on GPU {gpu}, without gpuwatch, {text}");
            checklist.fail("context", text, remedy);
        }
        Err(trouble) => fail_with(checklist, "context", &trouble),
    }
    None
}
