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
    let first_line = i64::from(first_line);
    let line = match format {
        LineFormat::Increments => Some(from_increments(table, first_line, offset)),
        LineFormat::Ranges => from_ranges(table, first_line, offset),
        LineFormat::Locations => from_locations(table, first_line, offset),
    };
    u32::try_from(line?).ok().filter(|&line| line > 0)
}

fn from_increments(table: &[u8], mut line: i64, offset: usize) -> i64 {
    let mut start = 0;
    for pair in table.chunks_exact(2) {
        start += usize::from(pair[0]);
        if start > offset {
            break;
        }
        line += i64::from(pair[1] as i8);
    }
    line
}

fn from_ranges(table: &[u8], mut line: i64, offset: usize) -> Option<i64> {
    let mut end = 0;
    for pair in table.chunks_exact(2) {
        let step = Some(pair[1] as i8).filter(|&step| step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        end += usize::from(pair[0]);
        if offset < end {
            return step.map(|_| line);
        }
    }
    None
}

fn from_locations(table: &[u8], mut line: i64, offset: usize) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let mut end = 0;
    // The first byte of an entry, and no other, has its top bit set.
    for (index, &head) in table
        .iter()
        .enumerate()
        .filter(|(_, head)| **head & 0x80 != 0)
    {
        let form = head >> 3 & 0xf;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&table[index + 1..])?,
            _ => 0,
        };
        end += 2 * (usize::from(head & 7) + 1);
        if offset < end {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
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
