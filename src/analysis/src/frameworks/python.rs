//! Whose code a Python file is.

use super::signs::Sign;

/// The likeliest to be the user's comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Owner {
    User,
    /// `python -c`, standard input or `exec`.
    Inline,
    Package,
    Framework,
    Generated,
    #[default]
    Interpreter,
}

/// What tells PyTorch's own folder from a user's that is also called `torch`.
#[rustfmt::skip]
const TORCH_PARTS: &[&str] = &[
    "nn/", "cuda/", "autograd/", "optim/", "distributed/", "utils/", "multiprocessing/", "amp/",
    "_", "serialization.py", "storage.py", "functional.py",
];

/// A path from its package's root, if it is installed.
pub(crate) fn within_packages(file: &str) -> Option<&str> {
    let found = file.rsplit_once("site-packages/");
    Some(found.or_else(|| file.rsplit_once("dist-packages/"))?.1)
}

/// What follows `lib/python3` in a path of the standard library.
pub(crate) fn within_standard_library(file: &str) -> Option<&str> {
    let found = file.rsplit_once("/lib/python3");
    Some(found.or_else(|| file.rsplit_once("/lib64/python3"))?.1)
}

pub(crate) fn is_inline(file: &str) -> bool {
    matches!(file, "<string>" | "<stdin>")
}

/// Whether a command line is that of a child which `multiprocessing` spawned.
pub fn is_spawned(command: &[String]) -> bool {
    command
        .iter()
        .any(|argument| argument.starts_with("from multiprocessing."))
}

pub(crate) fn owner(file: &str, signs: &[Sign]) -> Owner {
    let is_torch = |rest: &str| TORCH_PARTS.iter().any(|part| rest.starts_with(part));
    match within_packages(file) {
        _ if is_inline(file) => Owner::Inline,
        _ if file.starts_with("<ipython") || file.starts_with("<python-input") => Owner::User,
        _ if file.starts_with('<') || file.is_empty() => Owner::Interpreter,
        Some(rest) if rest.starts_with("torch/") => Owner::Framework,
        Some(_) => Owner::Package,
        None if within_standard_library(file).is_some() => Owner::Interpreter,
        // Cython adds frames to a traceback, with the paths that its sources had when they were built.
        None if [".pyx", ".pxd", ".pxi"]
            .iter()
            .any(|end| file.ends_with(end)) =>
        {
            Owner::Package
        }
        // Packages are also installed in folders that are not called `site-packages`.
        None => match file.rsplit_once("/torch/") {
            Some((_, rest)) if is_torch(rest) => Owner::Framework,
            _ if signs.contains(&Sign::Loader) => Owner::Package,
            _ if signs.contains(&Sign::CollectivePackage) => Owner::Package,
            _ => Owner::User,
        },
    }
}

/// The exception that Ctrl-C raises. If nothing catches it, Python ends itself by that signal.
pub(crate) const INTERRUPT: &str = "KeyboardInterrupt";

/// Whether a native function is the interpreter's loop.
pub(crate) fn evaluates(symbol: &str) -> bool {
    symbol.starts_with("_PyEval")
}
