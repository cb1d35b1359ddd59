//! Decodes CPython's line tables. `PyCode_Addr2Line` is not safe without the GIL.
//!
//! This file stands alone, and gives an answer or `None` for any bytes at all.

#[derive(Clone, Copy, Debug)]
pub enum LineFormat {
    /// 3.9: pairs of a step in the bytecode and a step in lines.
    Increments,
    /// 3.10: pairs of a range's length and a step in lines, or -128 for a range with no line.
    Ranges,
    /// 3.11 and later: entries of varying length that hold columns too.
    Locations,
}

/// The line of the instruction at byte `offset`; `None` if it has none.
pub fn line_at(format: LineFormat, table: &[u8], first_line: i32, offset: usize) -> Option<u32> {
    find_stretch(format, table, first_line, |end, line| {
        (offset < end).then_some(line)
    })?
}

/// Gives `visit` each stretch of the bytecode, by its end and its line, until that answers.
pub fn find_stretch<T>(
    format: LineFormat,
    table: &[u8],
    first_line: i32,
    mut visit: impl FnMut(usize, Option<u32>) -> Option<T>,
) -> Option<T> {
    const NO_LOCATION: u8 = 15;
    let (mut end, mut line) = (0, i64::from(first_line));
    let valid = |line: i64| u32::try_from(line).ok().filter(|&line| line > 0);
    let mut pairs = table
        .chunks_exact(2)
        .map(|pair| (usize::from(pair[0]), pair[1] as i8));
    match format {
        LineFormat::Increments => {
            let found = pairs.find_map(|(length, step)| {
                (end, line) = (end + length, line + i64::from(step));
                visit(end, valid(line - i64::from(step)))
            });
            found.or_else(|| visit(usize::MAX, valid(line)))
        }
        LineFormat::Ranges => pairs.find_map(|(length, step)| {
            let step = Some(step).filter(|&step| step != i8::MIN);
            (end, line) = (end + length, line + i64::from(step.unwrap_or(0)));
            visit(end, step.and(valid(line)))
        }),
        LineFormat::Locations => {
            // The first byte of an entry, and no other, has its top bit set.
            let mut heads = table.iter().enumerate().filter(|head| head.1 & 0x80 != 0);
            heads.find_map(|(index, &head)| {
                let form = head >> 3 & 0xf;
                line += match form {
                    10..=12 => i64::from(form - 10),
                    13 | 14 => match signed_varint(&table[index + 1..]) {
                        Some(step) => step,
                        None => return Some(None),
                    },
                    _ => 0,
                };
                end += 2 * (usize::from(head & 7) + 1);
                visit(end, valid(line).filter(|_| form != NO_LOCATION)).map(Some)
            })?
        }
    }
}

/// Six bits to a byte, least first, with 0x40 for "more"; the lowest bit is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 0x3f) << (6 * index);
        if byte & 0x40 == 0 {
            return Some(if value & 1 == 0 {
                value >> 1
            } else {
                -(value >> 1)
            });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::LineFormat::*;
    use super::*;

    #[test]
    fn each_format_steps_forward_back_and_over_code_without_a_line() {
        let lines =
            |format, table: &[u8]| [0, 2, 4, 6].map(|offset| line_at(format, table, 10, offset));
        assert_eq!(
            lines(Increments, &[0, 1, 2, 127, 0, 3, 4, 0xfe]),
            [Some(11), Some(141), Some(141), Some(139)]
        );
        assert_eq!(
            lines(Ranges, &[2, 1, 2, 0x80, 2, 0xff]),
            [Some(11), None, Some(10), None]
        );
        // One line on; no location; 64 lines on, as a two-byte varint; one back, in the long form.
        let table = [0xd8, 0, 1, 0xf8, 0xe8, 0x40, 0x02, 0xf0, 0x03, 0, 1, 1];
        assert_eq!(
            lines(Locations, &table),
            [Some(11), None, Some(75), Some(74)]
        );
    }
}
