//! Call sites. Each frame and each site is written once, before the first line that uses it.

use crate::{FrameId, Micros, SiteId, is_default};

data! {
    /// One frame: Python's has `file`, a native one has `library`.
    pub struct Frame {
        /// When it was first seen.
        pub t: Micros,
        /// Counts up from 0 in each process.
        pub id: FrameId,
        /// The Python function's name, or the native symbol, still mangled.
        #[serde(default, skip_serializing_if = "is_default")]
        pub function: Option<String>,
        /// The Python source file, as the interpreter names it.
        #[serde(default, skip_serializing_if = "is_default")]
        pub file: Option<String>,
        /// The line in that file.
        #[serde(default, skip_serializing_if = "is_default")]
        pub line: Option<u32>,
        /// Whether the file is outside `site-packages`, but an installer's `RECORD` lists its package.
        #[serde(default, skip_serializing_if = "is_default")]
        pub installed: bool,
        /// The path of the shared object or executable.
        #[serde(default, skip_serializing_if = "is_default")]
        pub library: Option<String>,
        /// The call's address in that object, as `addr2line` takes it.
        #[serde(default, skip_serializing_if = "is_default")]
        pub offset: Option<u64>,
    }

    /// A stack on a thread. Sites that differ only in `native`, `grad` or `capturing` are the same
    /// line of Python.
    pub struct Site {
        /// When it was first seen.
        pub t: Micros,
        /// Counts up from 0 in each process.
        pub id: SiteId,
        /// Python frames, innermost first. Empty on a thread that runs no Python.
        #[serde(default, skip_serializing_if = "is_default")]
        pub python: Vec<FrameId>,
        /// Native frames, innermost first, from the driver's caller on. Empty if not unwound:
        /// never for tensors, and not for driver calls past the rate budget.
        #[serde(default, skip_serializing_if = "is_default")]
        pub native: Vec<FrameId>,
        /// The kernel's name of the thread, such as `pt_autograd_0`.
        #[serde(default, skip_serializing_if = "is_default")]
        pub thread: Option<String>,
        /// Whether it is the process's first thread.
        #[serde(default, skip_serializing_if = "is_default")]
        pub main: bool,
        /// Whether PyTorch's gradient mode was on; null without PyTorch.
        #[serde(default, skip_serializing_if = "is_default")]
        pub grad: Option<bool>,
        /// Whether outer frames were left out because the stack is very deep.
        #[serde(default, skip_serializing_if = "is_default")]
        pub truncated: bool,
        /// Whether the thread is one of autograd's, which run backward passes.
        #[serde(default, skip_serializing_if = "is_default")]
        pub autograd: bool,
        /// For a block from the driver: whether the process was capturing a CUDA graph.
        #[serde(default, skip_serializing_if = "is_default")]
        pub capturing: bool,
    }
}

impl Frame {
    /// The PyTorch operator that a native frame is the entry of, such as `matmul`.
    pub fn operator(&self) -> Option<&str> {
        /// An overload's name follows its operator's. Most begin with a capital, and these do not.
        const OVERLOADS: [&str; 8] = [
            "_dtype",
            "_device",
            "_other",
            "_dim",
            "_int",
            "_out",
            "_memory_format",
            "_self",
        ];
        let mangled = self.function.as_deref()?.strip_prefix("_ZN2at4_ops")?;
        let rest = mangled.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let length = mangled[..mangled.len() - rest.len()].parse().ok()?;
        let (name, method) = rest.split_at_checked(length)?;
        let begins_overload = |&(at, _): &(usize, &str)| {
            let is_word = |word| name[at..].strip_prefix(word).is_some_and(ends_word);
            name[at + 1..].starts_with(char::is_uppercase) || OVERLOADS.into_iter().any(is_word)
        };
        let overload = name
            .match_indices('_')
            .filter(|(at, _)| *at > 0)
            .find(begins_overload);
        let end = overload.map_or(name.len(), |(at, _)| at);
        method.starts_with("4callE").then(|| &name[..end])
    }
}

fn ends_word(rest: &str) -> bool {
    rest.is_empty() || rest.starts_with('_')
}
