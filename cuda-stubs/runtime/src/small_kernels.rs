//! The few kernels of PyTorch's that really run, on the host and for small tensors only.
//!
//! Object collectives work out their sizes on the GPU, with fills, concatenations and a little
//! arithmetic, and would go astray on garbage. A kernel is known by its mangled name, which
//! also spells the types of its parameters. Their layouts are those of the pinned PyTorch, so every
//! address that is read from one is checked against the driver's blocks before it is used.

use crate::driver::Driver;
use sim_core::LARGEST_REAL_COPY;
use sim_core::ffi::{Out, fetch};
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

const MOST_ELEMENTS: usize = 4096;
/// The tensors that one launch of a concatenation can take.
const CAT_BATCH: usize = 128;

#[derive(Clone, Copy)]
enum Kernel {
    /// Not launched yet: the address of its name.
    Unread(usize),
    Other,
    /// Of elements of this size.
    Fill(usize),
    /// In one dimension, likewise.
    Concatenate(usize),
    /// The rest work on 64-bit integers.
    Compare,
    Add,
    AddNumber,
    Reduce(fn(i64, i64) -> i64),
}

fn kernels() -> MutexGuard<'static, HashMap<u64, Kernel>> {
    static BY_ADDRESS: LazyLock<Mutex<HashMap<u64, Kernel>>> = LazyLock::new(Mutex::default);
    BY_ADDRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub extern "C" fn __cudaRegisterFunction(_binary: u64, function: u64, name: usize) {
    kernels().insert(function, Kernel::Unread(name));
}

fn recognise(name: &str) -> Option<Kernel> {
    let after = |part: &str| Some(name.split_once(part)?.1);
    let contiguous = name.contains("vectorized_elementwise_kernel")
        || name.contains("unrolled_elementwise_kernel")
            && name.contains("Trivial")
            && name.contains("StoreWithoutCast");
    if let Some(element) = after("11FillFunctorI").filter(|_| contiguous) {
        let sizes = [
            ("d", 8),
            ("l", 8),
            ("f", 4),
            ("i", 4),
            ("s", 2),
            ("N3c104Half", 2),
            ("N3c108BFloat16", 2),
            ("a", 1),
            ("h", 1),
            ("b", 1),
        ];
        let (_, size) = sizes.iter().find(|(code, _)| element.starts_with(code))?;
        Some(Kernel::Fill(*size))
    } else if name.contains("CatArrayBatchedCopy") && name.contains("_contig") {
        let (size, rest) = after("10OpaqueTypeILj")?.split_once("EEE")?;
        rest.starts_with("jLi1ELi128ELi1E")
            .then_some(Kernel::Concatenate(size.parse().ok()?))
    } else if contiguous && name.contains("14CompareFunctorIlE") {
        Some(Kernel::Compare)
    } else if contiguous && name.contains("15CUDAFunctor_addIlE") {
        Some(Kernel::Add)
    } else if contiguous && name.contains("21CUDAFunctorOnSelf_addIlE") {
        Some(Kernel::AddNumber)
    } else if !name.contains("reduce_kernel") {
        None
    } else if name.contains("11sum_functorIlllE") {
        Some(Kernel::Reduce(i64::wrapping_add))
    } else {
        name.contains("13MaxNanFunctorIlE")
            .then_some(Kernel::Reduce(i64::max))
    }
}

struct Launch<'a> {
    driver: &'a Driver,
    parameters: *const *const u8,
}

impl Launch<'_> {
    /// A field of one of the kernel's parameters.
    fn field<T>(&self, parameter: usize, offset: usize) -> T {
        // SAFETY: the kernel's name says that it has this parameter, and of which type.
        unsafe {
            self.parameters
                .add(parameter)
                .read()
                .add(offset)
                .cast::<T>()
                .read_unaligned()
        }
    }

    /// The elements at an address, if they are few and lie in one block of the driver's.
    fn elements<T>(&self, address: u64, count: usize) -> Option<*mut T> {
        let bytes = (count * size_of::<T>()) as u64;
        let last = address.checked_add(bytes.checked_sub(1)?)?;
        let known =
            |at| fetch(|start| self.driver.cuMemGetAddressRange(start, Out::null(), at)).is_ok();
        (bytes <= LARGEST_REAL_COPY && known(address) && known(last)).then_some(address as *mut T)
    }

    fn count(&self) -> Option<usize> {
        Some(self.field::<u32>(0, 0) as usize).filter(|&count| count <= MOST_ELEMENTS)
    }

    fn fill(&self, size: usize) -> Option<()> {
        let bytes = self.count()? * size;
        let out = self.elements::<u8>(self.field(2, 0), bytes)?;
        // SAFETY: `elements` has found that many there.
        (0..bytes).for_each(|at| unsafe { out.add(at).write(self.field(1, at % size)) });
        Some(())
    }

    /// The third parameter has the addresses of the result, then of `N` operands.
    fn each<const N: usize, T>(&self, operation: impl Fn([i64; N]) -> T) -> Option<()> {
        let count = self.count()?;
        let out = self.elements::<T>(self.field(2, 0), count)?;
        let operands =
            (1..=N).map(|operand| self.elements::<i64>(self.field(2, 8 * operand), count));
        let operands: [_; N] = operands.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        for at in 0..count {
            // SAFETY: `elements` has found that many at each.
            unsafe {
                out.add(at).write_unaligned(operation(
                    operands.map(|operand| operand.add(at).read_unaligned()),
                ))
            };
        }
        Some(())
    }

    fn compare(&self) -> Option<()> {
        let test = [i64::ge, i64::gt, i64::le, i64::lt]
            .get(self.field::<u32>(1, 0) as usize)
            .copied()?;
        self.each(|[left, right]| test(&left, &right))
    }

    /// The second term is scaled by the second parameter's first field.
    fn add(&self, left: i64, right: i64) -> i64 {
        left.wrapping_add(right.wrapping_mul(self.field(1, 0)))
    }

    fn reduce(&self, operation: fn(i64, i64) -> i64) -> Option<()> {
        // Offsets in `ReduceOp`.
        let [inputs, outputs, dimensions, stride] =
            [20, 24, 80, 384].map(|at| self.field::<u32>(0, at) as usize);
        if (outputs, dimensions, stride) != (1, 1, 8) && (inputs, outputs) != (1, 1)
            || inputs > MOST_ELEMENTS
        {
            return None;
        }
        let (input, out) = (
            self.elements::<i64>(self.field(0, 992), inputs)?,
            self.elements::<i64>(self.field(0, 1000), 1)?,
        );
        // SAFETY: `elements` has found that many at each.
        unsafe {
            out.write_unaligned(
                (0..inputs)
                    .map(|at| input.add(at).read_unaligned())
                    .reduce(operation)?,
            )
        };
        Some(())
    }

    /// The second parameter has an array for each of: addresses, offsets, sizes, element counts.
    fn concatenate(&self, size: usize, tensors: usize) -> Option<()> {
        for tensor in 0..tensors.min(CAT_BATCH) {
            let bytes_in = |array: usize| {
                self.field::<u32>(1, CAT_BATCH * (8 + 4 * array) + 4 * tensor) as usize * size
            };
            let (offset, bytes) = (bytes_in(0), bytes_in(2));
            if bytes > 0 {
                let from = self.elements::<u8>(self.field(1, 8 * tensor), bytes)?;
                let to = self.elements::<u8>(self.field(0, 0), offset + bytes)?;
                // SAFETY: `elements` has found that many at each.
                unsafe { std::ptr::copy(from, to.add(offset), bytes) };
            }
        }
        Some(())
    }
}

/// Runs a kernel that has just been launched, if it is one of these. `rows` is its grid's height.
pub fn run(driver: &Driver, function: u64, rows: u32, parameters: u64) -> Option<()> {
    let mut kernels = kernels();
    let known = kernels.get_mut(&function)?;
    if let Kernel::Unread(name) = *known {
        // SAFETY: the name is a constant of the library that registered the kernel and launches it now.
        let name = unsafe { CStr::from_ptr(name as *const c_char) };
        let name = name.to_string_lossy();
        *known = recognise(&name).unwrap_or(Kernel::Other);
    }
    let kernel = *known;
    drop(kernels);
    let launch = Launch {
        driver,
        parameters: parameters as _,
    };
    match kernel {
        Kernel::Fill(size) => launch.fill(size),
        Kernel::Concatenate(size) => launch.concatenate(size, rows as usize),
        Kernel::Compare => launch.compare(),
        Kernel::Add => launch.each(|[left, right]| launch.add(left, right)),
        Kernel::AddNumber => launch.each(|[left]| launch.add(left, launch.field(1, 8))),
        Kernel::Reduce(operation) => launch.reduce(operation),
        Kernel::Unread(_) | Kernel::Other => None,
    }
}
