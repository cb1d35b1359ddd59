//! What the census reads of the interpreter's structures, while it holds the GIL.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::Position;
use super::memory::{Direct, Memory};
use super::{Reader, lines, reader, walk};

#[derive(Clone, Copy)]
pub struct Version {
    pub minor: u32,
    pub patch: u32,
    pub free_threaded: bool,
}

impl Version {
    /// From a text such as `3.13.1t`.
    fn parse(text: &str) -> Option<Self> {
        let (minor, patch) = text.strip_prefix("3.")?.split_once('.')?;
        Some(Self {
            minor: minor.parse().ok()?,
            patch: patch.trim_end_matches(['+', 't']).parse().ok()?,
            free_threaded: text.ends_with('t'),
        })
    }
}

static OBJECT_HEADER: AtomicUsize = AtomicUsize::new(0);

/// `None` unless the interpreter's structures are known.
pub fn version() -> Option<Version> {
    OBJECT_HEADER.store(reader()?.layout.object_size, Relaxed);
    Version::parse(&super::found()?.version)
}

/// The bytes that every object begins with, once [`version`] has answered.
#[inline]
pub fn object_header() -> usize {
    OBJECT_HEADER.load(Relaxed)
}

/// # Safety
/// All that is read through it must be kept alive by the GIL.
unsafe fn access() -> Option<(&'static Reader, Direct)> {
    // SAFETY: the caller vouches for it.
    Some((reader()?, unsafe { Direct::new() }))
}

pub struct RunningFrame {
    pub code: usize,
    pub globals: usize,
    pub slots: usize,
    pub offset: usize,
}

/// A thread's frames, innermost first.
///
/// # Safety
/// The caller holds the GIL, and `thread` is a `PyThreadState`.
pub unsafe fn running_frames(thread: usize) -> Vec<RunningFrame> {
    const DEEPEST: usize = 1 << 14;
    let mut found = Vec::new();
    // SAFETY: frames change only under the GIL.
    if let Some((reader, memory)) = unsafe { access() } {
        let layout = &reader.layout;
        walk::each_frame(reader, &memory, thread, DEEPEST, |frame, code| {
            // From 3.13 a specialised call of a class leaves a frame with no source and no globals.
            if walk::text(layout, &memory, memory.word(code + layout.filename)?)? != "__init__" {
                found.push(RunningFrame {
                    code,
                    globals: memory.word(frame + layout.globals)?,
                    slots: frame + layout.locals,
                    offset: walk::position(layout, &memory, frame, code)?.max(0) as usize,
                });
            }
            Some(())
        });
    }
    found
}

/// The frame of a frame object, which may have ended.
///
/// # Safety
/// The caller holds the GIL, and `object` is a frame object whose code is `code`.
pub unsafe fn frame_of(object: usize, code: usize) -> Option<RunningFrame> {
    // SAFETY: the caller vouches for it.
    let (Reader { layout, .. }, memory) = unsafe { access() }?;
    let frame = match layout.position {
        Position::Index(_) => object,
        // From 3.11 the object only points to the frame, after its header and `f_back`.
        _ => memory.word(object + layout.object_size + 8)?,
    };
    Some(RunningFrame {
        code,
        globals: memory.word(frame + layout.globals)?,
        slots: frame + layout.locals,
        offset: walk::position(layout, &memory, frame, code)?.max(0) as usize,
    })
}

/// What a thread's `except` blocks are handling, innermost first. Some are null or `None`.
///
/// # Safety
/// The caller holds the GIL, and `thread` is a `PyThreadState`.
pub unsafe fn handled_exceptions(thread: usize) -> impl Iterator<Item = usize> {
    let mut found = Vec::new();
    // SAFETY: the chain changes only under the GIL.
    if let Some((reader, memory)) = unsafe { access() } {
        let (value, previous) = reader.layout.handled_item;
        let mut next = memory.word(thread + reader.layout.handled);
        while let Some(item) = next.filter(|&item| item != 0) {
            found.extend(memory.word(item + value));
            next = memory.word(item + previous);
        }
    }
    found.into_iter()
}

/// The addresses of a code object's file name and its own name.
///
/// # Safety
/// `code` is a code object that stays alive.
pub unsafe fn code_texts(code: usize) -> [usize; 2] {
    // SAFETY: the caller vouches for the object.
    let read = unsafe { access() }.map(|(reader, memory)| {
        [reader.layout.filename, reader.layout.name].map(|it| memory.word(code + it).unwrap_or(0))
    });
    read.unwrap_or_default()
}

/// # Safety
/// `code` is a code object that stays alive.
pub unsafe fn code_file(code: usize) -> Option<String> {
    // SAFETY: the caller vouches for the object.
    let (Reader { layout, .. }, memory) = unsafe { access() }?;
    walk::text(layout, &memory, memory.word(code + layout.filename)?)
}

/// A code object's bytecode in stretches: where each ends, and its line.
///
/// # Safety
/// `code` is a code object that stays alive.
pub unsafe fn code_lines(code: usize) -> Vec<(usize, Option<u32>)> {
    let mut found = Vec::new();
    // SAFETY: the caller vouches for the object.
    if let Some((Reader { layout, .. }, memory)) = unsafe { access() }
        && let Some((table, first_line)) = walk::line_table(layout, &memory, code)
    {
        lines::find_stretch(layout.line_format, &table, first_line, |end, line| {
            found.push((end, line));
            None::<()>
        });
    }
    found
}
