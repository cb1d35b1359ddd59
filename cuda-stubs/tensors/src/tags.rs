//! A number that the job's Python can attach to a block. It is 0 again when the address is reused.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

fn tags() -> MutexGuard<'static, BTreeMap<u64, u64>> {
    static BY_ADDRESS: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
    BY_ADDRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusim_tensor_tag(address: u64) -> u64 {
    tags().get(&address).copied().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusim_set_tensor_tag(address: u64, tag: u64) {
    match tag {
        0 => tags().remove(&address),
        _ => tags().insert(address, tag),
    };
}
