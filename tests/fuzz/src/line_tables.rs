//! The decoder of CPython's line tables. The preload is never linked, so its file is included.

#[path = "../../../src/preload/src/stack/python/lines.rs"]
mod lines;

use lines::{LineFormat, line_at};

pub fn check(bytes: &[u8]) {
    let Some((first_line, table)) = bytes.split_first_chunk() else {
        return;
    };
    let first_line = i32::from_le_bytes(*first_line);
    for format in [
        LineFormat::Increments,
        LineFormat::Ranges,
        LineFormat::Locations,
    ] {
        for offset in (0..64).chain([1000, table.len() * 16, usize::MAX]) {
            let line = line_at(format, table, first_line, offset);
            assert_ne!(line, Some(0));
            // From 3.10, what follows an instruction's entry cannot change its line.
            if line.is_some() && !matches!(format, LineFormat::Increments) {
                let longer = [table, &[0xff, 0x7f, 0xf7]].concat();
                assert_eq!(line_at(format, &longer, first_line, offset), line);
            }
        }
    }
}
