//! What makes a simulated job's figures unsure. Each is a line of the file `notes` in `GPUSIM_DIR`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;

/// The job made a call that is not simulated.
pub fn not_simulated(call: &'static str) {
    note("not-simulated", call);
}

/// The log of PyTorch's requests could not be written.
pub fn lost_requests() {
    note("lost", "requests");
}

fn note(sort: &str, name: &'static str) {
    static MADE: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let is_new = MADE.try_lock().map_or(true, |mut made| made.insert(name));
    if let Some(folder) = std::env::var_os("GPUSIM_DIR").filter(|_| is_new) {
        let file = std::fs::File::options()
            .append(true)
            .create(true)
            .open(Path::new(&folder).join("notes"));
        let _ = file.and_then(|mut file| file.write_all(format!("{sort} {name}\n").as_bytes()));
    }
}

/// Exports functions that only say that they are not simulated, and return an error.
#[macro_export]
macro_rules! not_simulated {
    ($error:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            $crate::notes::not_simulated(stringify!($name));
            $crate::ffi::finish(stringify!($name), Err($error))
        }
    )*};
}
