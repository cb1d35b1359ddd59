//! Starting and stopping the library, and its device handles.

use sim_core::config::{Config, choice, number};
use sim_core::ffi::{Error, Status, finish};
use sim_core::node::{Locked, Node};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

pub const UNINITIALIZED: Error = 1;
pub const INVALID_ARGUMENT: Error = 2;
pub const NOT_SUPPORTED: Error = 3;
pub const NOT_FOUND: Error = 6;
pub const DRIVER_NOT_LOADED: Error = 9;

/// A card, or one MIG slice of it.
#[derive(Clone, Copy, PartialEq)]
pub struct Device {
    pub card: usize,
    pub slice: Option<usize>,
}

impl Device {
    pub fn handle(self) -> u64 {
        0x5a00_0000_0000
            + (self.card as u64) * 0x1000
            + self.slice.map_or(0, |s| s as u64 + 1) * 0x10
    }
}

/// What the list of a GPU's processes has.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    All,
    /// Every process, with no bytes, as driver 560 answers in a container.
    ZeroBytes,
    /// Only the processes of the caller's container.
    Container,
}

pub struct Nvml {
    pub listing: Listing,
    pub config: Config,
    node: Node,
    /// Added to every pid, as if NVML answered from another PID namespace.
    pub pid_shift: u64,
    /// Eight-byte words in a `_v3` process record: three, but four in some drivers.
    pub v3_words: usize,
}

impl Nvml {
    fn start() -> Result<Self, String> {
        let config = Config::from_env()?;
        Ok(Self {
            node: Node::open(&config.dir)?,
            config,
            listing: choice(
                "GPUSIM_NVML_LISTS",
                &[
                    ("all", Listing::All),
                    ("zero-bytes", Listing::ZeroBytes),
                    ("container", Listing::Container),
                ],
            )?,
            pid_shift: number("GPUSIM_NVML_PID_SHIFT", 0)?,
            v3_words: match number("GPUSIM_NVML_V3_BYTES", 24)? {
                bytes @ (24 | 32) => bytes as usize / 8,
                bytes => return Err(format!("GPUSIM_NVML_V3_BYTES={bytes} is neither 24 nor 32")),
            },
        })
    }

    pub fn books(&self) -> Locked<'_> {
        let mut books = self.node.lock();
        books.reap();
        books
    }

    /// The cards, then the slices.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        let cards = (0..self.config.cards).map(|card| Device { card, slice: None });
        let slices = self.config.gpus.iter().filter(|gpu| gpu.slice.is_some());
        cards.chain(slices.map(|gpu| Device {
            card: gpu.card,
            slice: gpu.slice,
        }))
    }

    pub fn device(&self, handle: u64) -> Status<Device> {
        self.devices()
            .find(|device| device.handle() == handle)
            .ok_or(INVALID_ARGUMENT)
    }

    /// The machine's GPUs that make up `device`: all its slices, for a card in MIG mode.
    pub fn parts(&self, device: Device) -> impl Iterator<Item = usize> {
        (0..self.config.gpus.len()).filter(move |&index| {
            let gpu = &self.config.gpus[index];
            gpu.card == device.card && (device.slice.is_none() || gpu.slice == device.slice)
        })
    }
}

static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
static USERS: AtomicU32 = AtomicU32::new(0);

pub fn enter(call: impl FnOnce(&Nvml) -> Status) -> Status {
    match NVML.get() {
        Some(Some(nvml)) if USERS.load(SeqCst) > 0 => call(nvml),
        _ => Err(UNINITIALIZED),
    }
}

fn init() -> Status {
    if std::env::var_os("GPUSIM_NVML").is_some_and(|value| value == "broken") {
        return Err(DRIVER_NOT_LOADED);
    }
    let start = || {
        Nvml::start()
            .inspect_err(|message| eprintln!("gpusim: {message}"))
            .ok()
    };
    NVML.get_or_init(start).as_ref().ok_or(DRIVER_NOT_LOADED)?;
    USERS.fetch_add(1, SeqCst);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit() -> i32 {
    finish("nvmlInit", init())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> i32 {
    finish("nvmlInit_v2", init())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(_flags: u32) -> i32 {
    finish("nvmlInitWithFlags", init())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> i32 {
    let users = USERS.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
    finish("nvmlShutdown", users.map(drop).or(Err(UNINITIALIZED)))
}
