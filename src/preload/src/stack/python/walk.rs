//! Follows a thread's frames: quickly for an address hash or a fingerprint, and in full for a stack
//! not seen before.

use gpuwatch_trace::Frame;

use super::layout::{Layout, Position};
use super::memory::Memory;
use super::{Frames, Reader, lines};
use crate::hash::mix;

const MOST_FRAMES: usize = 512;
const MOST_CHARACTERS: usize = 1024;
const MOST_TABLE_BYTES: usize = 16 << 20;
/// Frames with this owner or a higher one are the interpreter's own.
const FIRST_INTERNAL_OWNER: u8 = 3;
/// From 3.14 the low bits of a frame's references are tags.
const TAG_BITS: usize = 3;

/// What the walk reads from a frame before it follows any of its pointers.
#[derive(Clone, Copy)]
struct Link {
    frame: usize,
    code: usize,
    /// The interpreter's own frame, which has no code.
    internal: bool,
}

/// Calls `visit` with each frame. Says whether it got to the outermost.
///
/// Finalisation frees the state of daemon threads while they run, but only after it has set its
/// flag. So the flag is checked between loading a pointer and following it: a pointer that was
/// loaded from freed memory is never followed.
#[inline(always)]
fn each_link(
    reader: &Reader,
    memory: &impl Memory,
    thread: usize,
    most: usize,
    mut visit: impl FnMut(Link) -> Option<()>,
) -> Option<bool> {
    let layout = reader.layout;
    let checked = |pointer: usize| reader.running().then_some(pointer);
    let mut frame = checked(memory.word(thread + layout.thread_frame)?)?;
    if let Some(offset) = layout.c_frame_frame.filter(|_| frame != 0) {
        frame = checked(memory.word(frame + offset)?)?;
    }
    for _ in 0..most {
        if frame == 0 {
            return Some(true);
        }
        let internal = match layout.owner {
            Some(owner) => memory.array::<1>(frame + owner)?[0] >= FIRST_INTERNAL_OWNER,
            None => false,
        };
        let code = memory.word(frame + layout.code)?;
        let previous = checked(memory.word(frame + layout.previous)?)?;
        visit(Link {
            frame,
            code,
            internal,
        })?;
        frame = previous;
    }
    Some(frame == 0)
}

/// Calls `visit` with each frame that runs a code object, and with that object.
#[inline(always)]
pub fn each_frame(
    reader: &Reader,
    memory: &impl Memory,
    thread: usize,
    most: usize,
    mut visit: impl FnMut(usize, usize) -> Option<()>,
) -> Option<bool> {
    let (object_type, code_type) = (reader.layout.object_type, reader.code_type);
    each_link(reader, memory, thread, most, |link| {
        let code = link.code & !TAG_BITS;
        if !link.internal && code != 0 && memory.word(code + object_type)? == code_type {
            visit(link.frame, code)?;
        }
        Some(())
    })
}

/// Hashes each frame's code and instruction by address alone. It reads nothing but the frames.
#[inline(always)]
pub fn address_hash(reader: &Reader, memory: &impl Memory, thread: usize) -> Option<u64> {
    let (instruction, mut key) = (reader.layout.instruction, 0u64);
    each_link(reader, memory, thread, MOST_FRAMES, |link| {
        let place = memory.word(link.frame + instruction)?;
        key = mix(key ^ link.code as u64, place as u64);
        Some(())
    })?;
    Some(key)
}

/// The frame's place in its bytecode, in bytes; negative before the first instruction.
#[inline(always)]
pub fn position(layout: &Layout, memory: &impl Memory, frame: usize, code: usize) -> Option<isize> {
    let start = match layout.position {
        Position::Index(unit) => {
            return Some(memory.integer(frame + layout.instruction)? as isize * unit);
        }
        Position::Pointer(bytecode) => code + bytecode,
        Position::ThreadCopy { index, copies } => {
            let (index, copies) = (
                memory.integer(frame + index)? as usize,
                memory.word(code + copies)?,
            );
            // The array is its length, then its entries.
            (index < memory.word(copies)?).then(|| memory.word(copies + 8 + 8 * index))??
        }
    };
    Some(memory.word(frame + layout.instruction)?.wrapping_sub(start) as isize)
}

/// A `str`'s characters: where they are, how many, and how wide.
#[inline(always)]
fn characters(layout: &Layout, memory: &impl Memory, text: usize) -> Option<(usize, usize, usize)> {
    let state = memory.integer(text + layout.text_state)? as u32 >> layout.text_state_shift;
    let (width, compact, ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
    let data = match (compact, ascii) {
        (true, true) => text + layout.ascii_data,
        (true, false) => text + layout.compact_data,
        (false, _) => memory.word(text + layout.compact_data)?,
    };
    let length = memory.word(text + layout.object_size)?.min(MOST_CHARACTERS);
    (matches!(width, 1 | 2 | 4) && data != 0).then_some((data, length, width as usize))
}

pub fn text(layout: &Layout, memory: &impl Memory, text: usize) -> Option<String> {
    let (data, length, width) = characters(layout, memory, text)?;
    let character = |unit: &[u8]| {
        let point = unit
            .iter()
            .rev()
            .fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(
        memory
            .bytes(data, length * width)?
            .chunks_exact(width)
            .map(character)
            .collect(),
    )
}

/// Folds the 16 bytes before `end`. For short data those reach back into the object's header,
/// though never to its reference count. If the header changes, one site gets a second fingerprint,
/// which does no harm; a branch on the length would cost more than the rest of the walk.
#[inline(always)]
fn fold_before(memory: &impl Memory, end: usize) -> Option<usize> {
    Some(
        memory
            .word(end - 16)?
            .rotate_left(29)
            .wrapping_add(memory.word(end - 8)?),
    )
}

/// Folds a `str`'s address, length and last 32 bytes, where the names of files differ.
#[inline(always)]
fn fold_text(layout: &Layout, memory: &impl Memory, text: usize) -> Option<usize> {
    const COMPACT_ASCII: u32 = 8 | 16;
    let state = memory.integer(text + layout.text_state)? as u32 >> layout.text_state_shift;
    let (data, length) = if state & COMPACT_ASCII == COMPACT_ASCII {
        (
            text + layout.ascii_data,
            memory.word(text + layout.object_size)?,
        )
    } else {
        match characters(layout, memory, text)? {
            (data, length, width) if data == text + layout.compact_data => (data, length * width),
            // A subclass of `str` keeps its characters apart, with no header before them.
            _ => return Some(text),
        }
    };
    let earlier = fold_before(memory, data + length.saturating_sub(16))?;
    Some(
        (text ^ length << 48 ^ earlier)
            .rotate_left(13)
            .wrapping_add(fold_before(memory, data + length)?),
    )
}

/// Hashes what each frame's code says, and not only where it is: a freed code object's address is
/// reused. To be confused, two functions must have the same name, first line and start of their
/// line table, in files whose paths end alike and came to lie at the same address.
#[inline(always)]
pub fn fingerprint(reader: &Reader, memory: &impl Memory, thread: usize) -> Option<u64> {
    let layout = reader.layout;
    let mut key = 0u64;
    each_frame(reader, memory, thread, MOST_FRAMES, |frame, code| {
        let file = fold_text(&layout, memory, memory.word(code + layout.filename)?)?;
        // Python interns a function's name, which leaves its hash after its length.
        let name = memory.word(code + layout.name)?;
        let name = name ^ memory.word(name + layout.object_size + 8)?;
        let table = memory.word(code + layout.line_table)?;
        let (start, size) = (
            table + layout.bytes_data,
            memory.word(table + layout.object_size)?,
        );
        let lines = fold_before(memory, start + size.min(16))?.rotate_left(13)
            ^ fold_before(memory, start + size.min(32))?;
        let first_line = memory.integer(code + layout.first_line)? as u32 as usize;
        let place =
            position(&layout, memory, frame, code)? as usize ^ first_line << 20 ^ size << 44;
        let this = mix(
            (file ^ name.rotate_left(32)) as u64,
            lines.wrapping_add(name) as u64,
        );
        key = mix(key ^ this, place as u64);
        Some(())
    })?;
    (key != 0).then_some(key)
}

/// The address of the outermost module that is being called. It is only compared, never followed.
pub fn module(reader: &Reader, memory: &impl Memory, thread: usize, call: usize) -> Option<usize> {
    let mut outermost = None;
    each_link(reader, memory, thread, MOST_FRAMES, |link| {
        if !link.internal && link.code & !TAG_BITS == call {
            outermost = Some(link.frame);
        }
        Some(())
    })?;
    Some(memory.word(outermost? + reader.layout.locals)? & !TAG_BITS)
}

/// The value of a frame's second local, if it is a small `int` that is not negative.
fn second_argument(reader: &Reader, memory: &impl Memory, frame: usize) -> Option<u32> {
    let layout = &reader.layout;
    let value = memory.word(frame + layout.locals + 8)? & !1;
    if value == 0
        || value & TAG_BITS != 0
        || memory.word(value + layout.object_type)? != reader.integer_type
    {
        return None;
    }
    match memory.word(value + layout.object_size)? >> layout.integer_size_shift {
        0 => Some(0),
        1 => memory
            .integer(value + layout.object_size + 8)?
            .try_into()
            .ok(),
        _ => None,
    }
}

/// A code object's table of lines, and its first line.
pub fn line_table(layout: &Layout, memory: &impl Memory, code: usize) -> Option<(Vec<u8>, i32)> {
    let table = memory.word(code + layout.line_table)?;
    let length = memory.word(table + layout.object_size)?;
    let bytes = memory.bytes(table + layout.bytes_data, length.min(MOST_TABLE_BYTES))?;
    Some((bytes, memory.integer(code + layout.first_line)?))
}

pub fn decode(reader: &Reader, memory: &impl Memory, thread: usize) -> Option<Frames> {
    let layout = &reader.layout;
    let mut stack = Frames::default();
    let whole = each_frame(reader, memory, thread, MOST_FRAMES, |frame, code| {
        let file = text(layout, memory, memory.word(code + layout.filename)?)?;
        let function = text(layout, memory, memory.word(code + layout.name)?)?;
        let (table, first_line) = line_table(layout, memory, code)?;
        let line = match usize::try_from(position(layout, memory, frame, code)?) {
            Ok(offset) => lines::line_at(layout.line_format, &table, first_line, offset),
            Err(_) => u32::try_from(first_line).ok(),
        };
        if function == "_wrap" && file.ends_with("torch/multiprocessing/spawn.py") {
            stack.spawn_index = second_argument(reader, memory, frame);
        }
        // From 3.13 a specialised call of a class leaves a frame that belongs to no source.
        if line.is_some() || function != "__init__" {
            stack.frames.push(Frame {
                function: Some(function),
                file: Some(file),
                line,
                ..Frame::default()
            });
            if stack.frames.last().is_some_and(Frame::calls_module) {
                stack.module_call = Some(code);
            }
        }
        Some(())
    })?;
    stack.truncated = !whole;
    Some(stack)
}
