//! Where each version of CPython keeps what the walker needs, on 64-bit machines.

use super::lines::LineFormat;

/// Byte offsets, by the structure that they are in.
#[derive(Clone, Copy)]
pub struct Layout {
    /// `PyThreadState`: its current frame, or the `_PyCFrame` that points to it.
    pub thread_frame: usize,
    pub c_frame_frame: Option<usize>,
    /// Its innermost `_PyErr_StackItem`, and in one of those the exception and the next outward.
    pub handled: usize,
    pub handled_item: (usize, usize),

    /// The frame.
    pub previous: usize,
    pub code: usize,
    pub instruction: usize,
    pub globals: usize,
    pub locals: usize,
    /// From 3.12, some frames are the interpreter's own, and have no code.
    pub owner: Option<usize>,

    /// `_PyRuntime`: the thread that is finalising the interpreter, or null.
    pub finalizing: usize,

    /// The code object.
    pub filename: usize,
    pub name: usize,
    pub first_line: usize,
    pub line_table: usize,
    pub line_format: LineFormat,
    pub position: Position,

    /// Any object, a `bytes` and a `str`.
    pub object_type: usize,
    pub object_size: usize,
    pub bytes_data: usize,
    pub text_state: usize,
    /// The bit of the state at which `kind`, `compact` and `ascii` start.
    pub text_state_shift: u32,
    pub ascii_data: usize,
    pub compact_data: usize,
    /// From 3.12 an `int`'s size field holds its sign in the low three bits.
    pub integer_size_shift: u32,
}

/// How a frame says where it is in its bytecode.
#[derive(Clone, Copy)]
pub enum Position {
    /// A 32-bit index, in units of this many bytes.
    Index(isize),
    /// A pointer into the bytecode, which is at this offset in the code object.
    Pointer(usize),
    /// A pointer into this thread's copy: the frame's index into the code object's array of them.
    ThreadCopy { index: usize, copies: usize },
}

const V3_9: Layout = Layout {
    finalizing: 16,
    thread_frame: 24,
    c_frame_frame: None,
    handled: 144,
    handled_item: (8, 24),
    previous: 24,
    globals: 48,
    code: 32,
    instruction: 104,
    locals: 360,
    owner: None,
    filename: 104,
    name: 112,
    first_line: 40,
    line_table: 120,
    line_format: LineFormat::Increments,
    position: Position::Index(1),
    object_type: 8,
    object_size: 16,
    bytes_data: 32,
    text_state: 32,
    text_state_shift: 2,
    ascii_data: 48,
    compact_data: 72,
    integer_size_shift: 0,
};

const V3_10: Layout = Layout {
    instruction: 96,
    locals: 352,
    line_format: LineFormat::Ranges,
    position: Position::Index(2),
    ..V3_9
};

const V3_11: Layout = Layout {
    finalizing: 24,
    thread_frame: 56,
    c_frame_frame: Some(8),
    handled: 120,
    handled_item: (0, 8),
    globals: 8,
    previous: 48,
    instruction: 56,
    locals: 72,
    filename: 112,
    name: 120,
    first_line: 72,
    line_table: 136,
    line_format: LineFormat::Locations,
    position: Position::Pointer(184),
    ..V3_9
};

const V3_12: Layout = Layout {
    c_frame_frame: Some(0),
    handled: 104,
    globals: 24,
    previous: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    position: Position::Pointer(192),
    ascii_data: 40,
    compact_data: 56,
    integer_size_shift: 3,
    ..V3_11
};

/// Where the groups of `_Py_DebugOffsets` start, in words. Each group's first word is a size.
struct Groups {
    thread: usize,
    frame: usize,
    code: usize,
    object: usize,
    bytes: usize,
    text: usize,
}

const GROUPS_3_13: Groups = Groups {
    thread: 19,
    frame: 28,
    code: 34,
    object: 44,
    bytes: 64,
    text: 67,
};
const GROUPS_3_14: Groups = Groups {
    thread: 22,
    frame: 31,
    code: 39,
    object: 50,
    bytes: 74,
    text: 77,
};

impl Layout {
    /// The layout of a version such as `3.12.4`, whose `_PyRuntime` is at `runtime`. Pre-releases
    /// and later versions have none: a wrong guess would crash the job.
    pub fn of(version: &str, runtime: usize, traces_references: bool) -> Option<Self> {
        let (minor, patch) = version.strip_prefix("3.")?.split_once('.')?;
        patch.trim_end_matches('+').parse::<u32>().ok()?;
        match minor {
            "9" | "10" | "11" | "12" if traces_references => None,
            "9" => Some(V3_9),
            "10" => Some(V3_10),
            "11" => Some(V3_11),
            "12" => Some(V3_12),
            "13" => Self::published(runtime, 13, &GROUPS_3_13),
            "14" => Self::published(runtime, 14, &GROUPS_3_14),
            _ => None,
        }
    }

    /// From 3.13 the interpreter publishes its offsets, at the start of `_PyRuntime`.
    fn published(runtime: usize, minor: usize, at: &Groups) -> Option<Self> {
        // SAFETY: `_PyRuntime` is an aligned static of many kilobytes, whose start never changes.
        let word = |index: usize| unsafe { *(runtime as *const usize).add(index) };
        if word(0).to_ne_bytes() != *b"xdebugpy" || word(1) >> 16 != 0x300 + minor {
            return None;
        }
        let thread_copies = minor >= 14 && word(2) != 0;
        let layout = Self {
            finalizing: word(4),
            thread_frame: word(at.thread + 4),
            c_frame_frame: None,
            handled: word(at.thread + 4) + 48,
            previous: word(at.frame + 1),
            code: word(at.frame + 2),
            instruction: word(at.frame + 3),
            locals: word(at.frame + 4),
            owner: Some(word(at.frame + 5)),
            filename: word(at.code + 1),
            name: word(at.code + 2),
            line_table: word(at.code + 4),
            first_line: word(at.code + 5),
            position: match thread_copies {
                true => Position::ThreadCopy {
                    index: word(at.frame + 7),
                    copies: word(at.code + 10),
                },
                false => Position::Pointer(word(at.code + 9)),
            },
            object_type: word(at.object + 1),
            object_size: word(at.bytes + 1),
            bytes_data: word(at.bytes + 2),
            text_state: word(at.text + 1),
            // Free-threaded 3.14 gives the `interned` field a whole byte.
            text_state_shift: if thread_copies { 8 } else { 2 },
            ascii_data: word(at.text + 3),
            compact_data: word(at.text + 3) + 16,
            ..V3_12
        };
        // These hold in every known build, and would not if a patch release moved the table.
        let consistent = layout.name == layout.filename + 8
            && layout.object_size == word(at.object)
            && layout.object_size == word(at.text + 2)
            && layout.previous == layout.code + 8;
        consistent.then_some(layout)
    }
}
