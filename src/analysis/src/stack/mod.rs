//! Frames, stacks, and the place in the user's code that stands for a stack.

mod traits;

pub(crate) use traits::StackTraits;

use std::fmt;
use std::sync::Arc;

use crate::frameworks::python::{self, Owner, within_packages};
use crate::frameworks::{Sign, native_signs, python_signs};
use crate::words::file_name;

output! {
    /// One frame: Python's has `file`, a native one has `library`.
    #[derive(Default, Eq, Hash)]
    pub struct Frame {
        /// The function. Native names are demangled.
        pub function: Option<String>,
        /// The Python source file.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub file: Option<String>,
        /// The line in that file.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub line: Option<u32>,
        /// The shared object or executable.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub library: Option<String>,
        /// The call's address in it, as `addr2line` takes it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offset: Option<u64>,
        #[serde(skip)]
        pub(crate) owner: Owner,
        #[serde(skip)]
        pub(crate) signs: Vec<Sign>,
        /// The PyTorch operator that it is the entry of.
        #[serde(skip)]
        pub(crate) operator: Option<String>,
    }

    /// The stack of one call.
    #[derive(Default, Eq, Hash)]
    pub struct Stack {
        /// Python frames, innermost first.
        pub python: Vec<Arc<Frame>>,
        /// Native frames, innermost first.
        pub native: Vec<Arc<Frame>>,
        /// The kernel's name of the thread.
        pub thread: Option<String>,
        /// Whether it is the process's first thread.
        pub main_thread: bool,
        /// Whether PyTorch's gradient mode was on.
        pub grad: Option<bool>,
        /// Whether outer frames were left out.
        pub truncated: bool,
        #[serde(skip)]
        pub(crate) library: Option<String>,
        #[serde(skip)]
        pub(crate) traits: StackTraits,
    }

    /// A place in the user's code.
    #[derive(Eq, Hash, PartialOrd, Ord)]
    pub struct Site {
        /// The source file or, for native code, the library or executable.
        pub file: String,
        /// The line; null in native code.
        pub line: Option<u32>,
        /// The function.
        pub function: Option<String>,
        /// For native code: the call's address, as `addr2line` takes it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offset: Option<u64>,
        /// The text of the line, if the file was at hand when the report was made.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub source: Option<String>,
        /// Whether the file was changed after the run began, so that `source` may be another line.
        #[serde(skip)]
        pub source_changed: bool,
        /// `file` for people: from the job's directory or the package's root, where it lies within.
        #[serde(skip)]
        pub short_file: String,
    }
}

impl Frame {
    /// The same frame, demangled and with `signs` filled in. The trace's word on its owner stands,
    /// unless the path says more.
    pub(crate) fn with_signs(mut self) -> Self {
        self.function = self.function.map(demangle);
        self.signs = match &self.library {
            Some(library) => native_signs(library, self.function.as_deref().unwrap_or("")),
            None => python_signs(self.path(), self.name()),
        };
        self.owner = match (self.owner, python::owner(self.path(), &self.signs)) {
            (Owner::Generated, _) | (Owner::Package, Owner::User) => self.owner,
            (_, by_path) => by_path,
        };
        self
    }

    pub(crate) fn is(&self, sign: Sign) -> bool {
        self.signs.contains(&sign)
    }

    /// Whether it is Python code of the user's own, not a package's or the interpreter's.
    pub fn is_users(&self) -> bool {
        self.file.is_some() && self.owner == Owner::User
    }

    pub(crate) fn path(&self) -> &str {
        self.file
            .as_deref()
            .or(self.library.as_deref())
            .unwrap_or("")
    }

    /// A Python function's name without its class.
    pub(crate) fn name(&self) -> &str {
        let function = self.function.as_deref().unwrap_or("");
        function.rsplit('.').next().unwrap_or(function)
    }

    /// The frame as a place in the code, without its source text.
    pub fn site(&self) -> Site {
        let file = self.path();
        let short = match self.file {
            Some(_) => within_packages(file).unwrap_or(file),
            None => file_name(file),
        };
        Site {
            file: file.to_owned(),
            line: self.line,
            function: self.function.clone(),
            offset: self.offset,
            source: None,
            source_changed: false,
            short_file: short.to_owned(),
        }
    }
}

impl Stack {
    /// A stack of one Python frame.
    pub(crate) fn from_frame(frame: &Arc<Frame>) -> Self {
        let stack = Self {
            python: vec![Arc::clone(frame)],
            ..Self::default()
        };
        stack.with_traits(false, false)
    }

    /// Whether any Python frame has that sign.
    pub(crate) fn has(&self, sign: Sign) -> bool {
        self.python.iter().any(|frame| frame.is(sign))
    }

    /// The operator that Python called. Its kernel may be Python again.
    pub(crate) fn operator(&self) -> Option<&str> {
        let is_python = |frame: &Frame| frame.function.as_deref().is_some_and(python::evaluates);
        let within = self.native.iter().skip_while(|it| it.operator.is_none());
        let within = within.take_while(|frame| !is_python(frame));
        within.filter_map(|frame| frame.operator.as_deref()).last()
    }

    /// The library that asked the driver, such as `NCCL`.
    pub fn library(&self) -> Option<&str> {
        self.library.as_deref()
    }

    /// Whether a library asked the driver for itself, and not for PyTorch's caching allocator.
    pub(crate) fn is_librarys(&self) -> bool {
        self.library.is_some() && !self.traits.caching_allocator
    }

    /// Whether it is of one of autograd's own threads, whose frames mean little to a user.
    pub fn is_backward_thread(&self) -> bool {
        self.traits.backward && !self.main_thread && self.is_without_user()
    }

    /// Whether no Python code runs but the framework's, what it generated and the interpreter's.
    pub(crate) fn is_without_user(&self) -> bool {
        self.python
            .iter()
            .all(|frame| frame.owner >= Owner::Framework)
    }

    /// The frame that stands for the stack: the innermost of the user's own, where there is one.
    pub fn user_frame(&self) -> Option<&Arc<Frame>> {
        match self.traits.user {
            Some(place) => self.python.get(place),
            None => self.asking_frame().or(self.native.first()),
        }
    }

    /// The frame that calls the outermost module: the innermost of the user's own, if there is one.
    pub(crate) fn caller(&self) -> Option<&Arc<Frame>> {
        let outside = &self.python[self.traits.module_call? + 1..];
        outside.iter().min_by_key(|frame| frame.owner)
    }

    /// The user's frame as a place in the code, without its source text.
    pub fn site(&self) -> Option<Site> {
        self.user_frame().map(|frame| frame.site())
    }
}

/// A native symbol for people, without its parameters.
fn demangle(symbol: String) -> String {
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    let plain = (symbol.starts_with("_Z") && symbol.len() <= 1024).then(|| {
        cpp_demangle::Symbol::new(symbol.as_bytes())
            .ok()?
            .demangle(&options)
            .ok()
    });
    plain.flatten().unwrap_or(symbol)
}

impl Site {
    /// The same place, with `short_file` counted from the process's directory if it lies within.
    pub(crate) fn seen_from(mut self, cwd: Option<&str>) -> Self {
        let within = cwd.and_then(|cwd| self.short_file.strip_prefix(cwd)?.strip_prefix('/'));
        let short = within.unwrap_or(&self.short_file);
        self.short_file = short.trim_start_matches("./").to_owned();
        self
    }

    /// The place for a table: as it is displayed, without a long path's directories.
    pub fn brief(&self) -> String {
        let long = self.short_file.starts_with('/') || self.short_file.len() > 40;
        let file = if long {
            file_name(&self.short_file)
        } else {
            &self.short_file
        };
        let function = self
            .function
            .as_deref()
            .map(|name| crate::words::shorten(name, 40));
        Self {
            short_file: file.to_owned(),
            function,
            ..self.clone()
        }
        .to_string()
    }

    /// The place without its function, such as `train.py:41` or `libnccl.so.2+0x1a2b`.
    pub fn place(&self) -> String {
        match (self.line, self.offset) {
            (Some(line), _) => format!("{}:{line}", self.short_file),
            (None, Some(offset)) => format!("{}+{offset:#x}", self.short_file),
            (None, None) => self.short_file.clone(),
        }
    }
}

impl fmt::Display for Site {
    /// Such as `train.py:41 in resume`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.function.as_deref() {
            None | Some("<module>") => write!(f, "{}", self.place()),
            Some(function) => write!(f, "{} in {function}", self.place()),
        }
    }
}
