//! How libraries say that their own pool has refused a request. Only the sizes are kept.

use gpuwatch_trace::{Pool, PoolRefusal};

/// Reads the size of the request, from the text after a row's words.
type Reader = fn(&str) -> Option<Size>;

/// Bytes, and whether the library rounded them for people.
type Size = (u64, bool);

/// A message that has all of these parts, with the request after the last. The first row wins.
/// Each is named by the source file that makes it.
#[rustfmt::skip]
const MESSAGES: &[(Pool, &[&str], Reader)] = &[
    // tensorflow/core/framework/op_kernel.cc
    (Pool::Tensorflow, &["/device:GPU:", "OOM when allocating tensor with shape["], tensor),
    // xla/stream_executor/integrations/tf_allocator_adapter.cc
    (Pool::Xla, &["Out of memory while trying to allocate "], size),
    // xla/stream_executor/stream_executor_memory_allocator.cc
    (Pool::Xla, &["on device ordinal ", "Failed to allocate request for "], in_brackets),
    // cupy/cuda/memory.pyx
    (Pool::Cupy, &[" bytes (allocated so far: ", "Out of memory allocating "], size),
    // xla/pjrt/cpu
    (Pool::XlaHost, &[" bytes.", ": Out of memory allocating "], size),
    // rmm/mr/pool_memory_resource, arena_memory_resource and limiting_resource_adaptor
    (Pool::Rmm, &["Maximum pool size exceeded (failed to allocate "], size),
    (Pool::Rmm, &["Exceeded memory limit (failed to allocate "], size),
    (Pool::Rmm, &["RMM failure at", "Maximum pool size exceeded"], unknown),
    // onnxruntime/core/framework/bfc_arena.cc
    (Pool::OnnxRuntime, &["Available memory of ", " is smaller than requested bytes of "], size),
    // c10/cuda/CUDAMallocAsyncAllocator.cpp
    (Pool::PytorchAsync, &["would exceed allowed memory. (out of memory)", "\nRequested               : "], size),
    // c10/cuda/CUDACachingAllocator.cpp, as it lists the GPU's processes for its error
    (Pool::PytorchNvml, &["CUDACachingAllocator.cpp", "NVML_SUCCESS == r INTERNAL ASSERT FAILED"], unknown),
];

/// The words before the pool's limit, before what it had given out, and before the GPU's number.
const LIMIT: &[&str] = &[
    "limit set to: ",
    "memory fraction)\n                        : ",
];
const USED: &[&str] = &["allocated so far: ", "Currently allocated     : "];
const GPU: &[&str] = &["/device:GPU:", "on device ordinal ", " on device "];

/// XLA lists its largest buffers after the words that matter.
const MOST_BYTES: usize = 64 << 10;

pub fn refusal(class: &str, message: &str) -> Option<PoolRefusal> {
    let mut ends = (0..=message.len().min(MOST_BYTES)).rev();
    let message = ends.find_map(|end| message.get(..end))?;
    let after = |words: &&str| Some(message.split_once(words)?.1);
    let has_all = |parts: &[&str]| parts.iter().all(|part| message.contains(part));
    let &(pool, parts, read) = MESSAGES.iter().find(|row| has_all(row.1))?;
    let request = read(after(parts.last()?)?);
    let figure = |words: &[&str]| Some(size(words.iter().find_map(after)?)?.0);
    Some(PoolRefusal {
        // TensorFlow's compiled functions run on XLA, in TensorFlow's own pool.
        pool: match (pool, class) {
            (Pool::Xla, "ResourceExhaustedError") => Pool::Tensorflow,
            _ => pool,
        },
        bytes: request.map(|(bytes, _)| bytes),
        rounded: request.is_some_and(|(_, rounded)| rounded),
        limit_bytes: figure(LIMIT),
        used_bytes: figure(USED),
        gpu: figure(GPU).and_then(|number| number.try_into().ok()),
        nvml: None,
    })
}

fn unknown(_: &str) -> Option<Size> {
    None
}

/// Such as `1,024 bytes`, `1024`, `8.00GiB` or `10.371208 GiB`.
fn size(text: &str) -> Option<Size> {
    let end = text.find(|c: char| !c.is_ascii_digit() && !",.".contains(c));
    let (number, rest) = text.split_at(end.unwrap_or(text.len()));
    let number = number.trim_end_matches(['.', ',']).replace(',', "");
    let units = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let rest = rest.strip_prefix(' ').unwrap_or(rest);
    match units.iter().position(|unit| rest.starts_with(unit)) {
        Some(place) => {
            let unit = (1u64 << (10 * (place + 1))) as f64;
            Some(((number.parse::<f64>().ok()? * unit).round() as u64, true))
        }
        None => Some((number.split('.').next()?.parse().ok()?, false)),
    }
}

/// Such as `8.00GiB (8589934592B)`.
fn in_brackets(text: &str) -> Option<Size> {
    size(text.split_once('(')?.1)
}

/// Such as `32,512,512] and type float on`.
fn tensor(text: &str) -> Option<Size> {
    let (shape, rest) = text.split_once("] and type ")?;
    let element: u64 = match rest.split(' ').next()? {
        "bool" | "int8" | "uint8" => 1,
        "half" | "bfloat16" | "int16" | "uint16" => 2,
        "float" | "int32" | "uint32" => 4,
        "double" | "int64" | "uint64" | "complex64" => 8,
        "complex128" => 16,
        _ => return None,
    };
    let mut lengths = shape.split(',').filter(|length| !length.is_empty());
    let bytes = lengths.try_fold(element, |all, length| all.checked_mul(length.parse().ok()?))?;
    Some((bytes, false))
}
