//! Terminal habits: colour, width, and text that cannot drive the terminal.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use unicode_width::UnicodeWidthStr;

/// How text is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Style {
    pub colour: bool,
    /// Where sentences wrap. Without it each stays on one line, as `grep` needs.
    pub width: Option<usize>,
}

/// What a piece of text is, for its colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Color {
    Plain,
    Strong,
    Faint,
    Error,
    Warning,
    Note,
    Good,
    /// Arrows and gutters.
    Guide,
}

const WIDEST: usize = 120;

impl Style {
    /// For a file or a pipe.
    pub fn plain() -> Self {
        Self {
            colour: false,
            width: None,
        }
    }

    /// Minds `NO_COLOR`, `CLICOLOR_FORCE`, `TERM` and `COLUMNS`.
    pub fn of_stdout() -> Self {
        let stream = &io::stdout();
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let capable = stream.is_terminal() && var("TERM").is_none_or(|term| term != "dumb");
        let forced = var("CLICOLOR_FORCE").is_some_and(|value| value != "0");
        let measured = rustix::termios::tcgetwinsize(stream)
            .ok()
            .map(|size| usize::from(size.ws_col));
        let columns = var("COLUMNS")
            .and_then(|columns| columns.parse().ok())
            .or(measured);
        Self {
            colour: (capable || forced) && var("NO_COLOR").is_none(),
            width: columns
                .filter(|&columns| columns > 0)
                .map(|columns| columns.clamp(20, WIDEST)),
        }
    }

    /// `text` in its colour. It must be [`clean`] already.
    pub fn paint<'t>(&self, color: Color, text: &'t str) -> Cow<'t, str> {
        let code = match color {
            _ if !self.colour || text.is_empty() => return text.into(),
            Color::Plain => return text.into(),
            Color::Strong => "1",
            Color::Faint => "2",
            Color::Error => "1;31",
            Color::Warning => "1;33",
            Color::Note => "1;36",
            Color::Good => "1;32",
            Color::Guide => "1;34",
        };
        format!("\x1b[{code}m{text}\x1b[0m").into()
    }
}

/// Whether a character controls the terminal, or reorders a line.
pub fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with those characters spelled out as escapes.
pub fn clean(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => safe.push(' '),
            _ if is_unsafe(c) => safe.extend(c.escape_default()),
            _ => safe.push(c),
        }
    }
    safe.into()
}

/// `text` in lines of at most `width` columns. A word that is longer stays whole.
pub fn wrap(text: &str, width: usize) -> Vec<&str> {
    if text.len() <= width {
        return vec![text];
    }
    let (mut lines, mut start, mut end) = (Vec::new(), 0, 0);
    for space in text
        .match_indices(' ')
        .map(|(place, _)| place)
        .chain([text.len()])
    {
        if end > start && text[start..space].width() > width {
            lines.push(&text[start..end]);
            start = end + 1;
        }
        end = space;
    }
    lines.push(&text[start..]);
    lines
}

/// Prints a line on stderr. If that is closed, nobody is listening.
pub fn complain(line: &str) {
    let _ = writeln!(io::stderr(), "{}", clean(line));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_trace_cannot_drive_the_terminal() {
        assert_eq!(
            clean("a\x1b[2J\r\n\u{9b}\u{202e}é"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}é"
        );
    }

    #[test]
    fn wrapping_keeps_words_whole() {
        assert_eq!(
            wrap("aa bb cc /a/long/path d", 5),
            ["aa bb", "cc", "/a/long/path", "d"]
        );
    }
}
