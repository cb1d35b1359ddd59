//! Follows a thread's frames: quickly for a fingerprint, and in full for a stack not seen before.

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

/// Calls `visit` with each frame and its code object. Says whether it got to the outermost.
///
/// Finalisation frees the state of daemon threads while they run, but only after it has set its
/// flag. So the flag is checked between loading a pointer and following it: a pointer that was
/// loaded from freed memory is never followed.
#[inline(always)]
fn each_frame(
    reader: &Reader,
    memory: &impl Memory,
    thread: usize,
    mut visit: impl FnMut(usize, usize) -> Option<()>,
) -> Option<bool> {
    let layout = &reader.layout;
    let checked = |pointer: usize| reader.running().then_some(pointer);
    let mut frame = checked(memory.word(thread + layout.thread_frame)?)?;
    if let Some(offset) = layout.c_frame_frame.filter(|_| frame != 0) {
        frame = checked(memory.word(frame + offset)?)?;
    }
    for _ in 0..MOST_FRAMES {
        if frame == 0 {
            return Some(true);
        }
        let internal = match layout.owner {
            Some(owner) => memory.array::<1>(frame + owner)?[0] >= FIRST_INTERNAL_OWNER,
            None => false,
        };
        let code = memory.word(frame + layout.code)? & !TAG_BITS;
        let previous = checked(memory.word(frame + layout.previous)?)?;
        if !internal && code != 0 && memory.word(code + layout.object_type)? == reader.code_type {
            visit(frame, code)?;
        }
        frame = previous;
    }
    Some(frame == 0)
}

/// The frame's place in its bytecode, in bytes; negative before the first instruction.
#[inline(always)]
fn position(layout: &Layout, memory: &impl Memory, frame: usize, code: usize) -> Option<isize> {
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

fn text(layout: &Layout, memory: &impl Memory, text: usize) -> Option<String> {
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

/// Hashes the 16 bytes before `end`. For short data those reach back into the object's header,
/// though never to its reference count. If the header changes, one site gets a second fingerprint,
/// which does no harm; a branch on the length would cost more than the rest of the walk.
#[inline(always)]
fn digest_before(memory: &impl Memory, end: usize) -> Option<u64> {
    Some(mix(
        memory.word(end - 16)? as u64,
        memory.word(end - 8)? as u64,
    ))
}

/// A hash of a `str`'s content: Python's own, if it has made one.
#[inline(always)]
fn text_digest(layout: &Layout, memory: &impl Memory, text: usize) -> Option<u64> {
    match memory.word(text + layout.object_size + 8)? {
        usize::MAX => {
            let (data, length, width) = characters(layout, memory, text)?;
            // Only a subclass of `str` keeps its characters apart from its header.
            if data.wrapping_sub(text) > layout.compact_data {
                return Some(data as u64);
            }
            let end = data + length * width;
            let mut digest = digest_before(memory, end)?;
            for end in (data + 16..end).step_by(16) {
                digest = digest.rotate_left(9) ^ digest_before(memory, end)?;
            }
            Some(digest)
        }
        hash => Some(hash as u64),
    }
}

/// Hashes what each frame's code says, not where it is: a freed code object's address is reused.
#[inline(always)]
pub fn fingerprint(reader: &Reader, memory: &impl Memory, thread: usize) -> Option<u64> {
    let layout = &reader.layout;
    let (mut key, mut last_file) = (None, (0, 0));
    each_frame(reader, memory, thread, |frame, code| {
        let filename = memory.word(code + layout.filename)?;
        if filename != last_file.0 {
            last_file = (filename, text_digest(layout, memory, filename)?);
        }
        let name = text_digest(layout, memory, memory.word(code + layout.name)?)?;
        let table = memory.word(code + layout.line_table)?;
        let size = memory.word(table + layout.object_size)?;
        let start = table + layout.bytes_data;
        let table = digest_before(memory, start + size.min(16))?.rotate_left(9)
            ^ digest_before(memory, start + size.min(32))?;
        let first_line = u64::from(memory.integer(code + layout.first_line)? as u32);
        let place =
            position(layout, memory, frame, code)? as u64 ^ first_line << 20 ^ (size as u64) << 44;
        let this = mix(last_file.1 ^ name.rotate_left(21), table ^ place);
        key = Some(
            key.unwrap_or(0u64)
                .rotate_left(7)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                ^ this,
        );
        Some(())
    })?;
    key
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

pub fn decode(reader: &Reader, memory: &impl Memory, thread: usize) -> Option<Frames> {
    let layout = &reader.layout;
    let mut stack = Frames::default();
    let whole = each_frame(reader, memory, thread, |frame, code| {
        let file = text(layout, memory, memory.word(code + layout.filename)?)?;
        let function = text(layout, memory, memory.word(code + layout.name)?)?;
        let table = memory.word(code + layout.line_table)?;
        let table = memory.bytes(
            table + layout.bytes_data,
            memory
                .word(table + layout.object_size)?
                .min(MOST_TABLE_BYTES),
        )?;
        let first_line = memory.integer(code + layout.first_line)?;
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
        }
        Some(())
    })?;
    stack.truncated = !whole;
    Some(stack)
}
