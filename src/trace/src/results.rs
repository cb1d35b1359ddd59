//! The driver's results that gpuwatch tells apart, as a record's `result` has them.

pub const SUCCESS: i32 = 0;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALISED: i32 = 3;
pub const STUB_LIBRARY: i32 = 34;
pub const DEVICE_UNAVAILABLE: i32 = 46;
pub const NO_DEVICE: i32 = 100;
pub const INVALID_DEVICE: i32 = 101;
pub const ECC_UNCORRECTABLE: i32 = 214;
pub const SYSTEM_NOT_READY: i32 = 802;
pub const DRIVER_MISMATCH: i32 = 803;
pub const COMPAT_NOT_SUPPORTED: i32 = 804;
