//! The doctor's output: a line for each check as it ends, a remedy under each problem, a verdict.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use gpuwatch_analysis::words::count;

use crate::terminal::{self, Color, Style};

/// The width of the mark and the topic.
const MARGIN: usize = 24;
/// Where less than this is left beside them, the text goes below.
const LEAST_TEXT_WIDTH: usize = 30;
const NARROW_MARGIN: usize = 6;

pub struct Checklist {
    style: Style,
    failures: usize,
    warnings: usize,
}

/// A closed pipe is no reason to stop: the exit status is still wanted.
fn print(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

impl Checklist {
    pub fn new() -> Self {
        Self {
            style: Style::of_stdout(),
            failures: 0,
            warnings: 0,
        }
    }

    fn row(&self, color: Color, mark: &str, topic: &str, text: impl Display) {
        let (text, mark) = (text.to_string(), format!("{mark:4}"));
        let mut lead = format!("{}  {topic:16}  ", self.style.paint(color, &mark));
        let (width, mut margin) = (self.width(), MARGIN);
        if width < MARGIN + LEAST_TEXT_WIDTH {
            if !topic.is_empty() {
                print(lead.trim_end());
            }
            (margin, lead) = (NARROW_MARGIN, " ".repeat(NARROW_MARGIN));
        }
        for line in terminal::wrap(&terminal::clean(&text), width - margin) {
            print(format_args!("{lead}{line}"));
            lead = " ".repeat(margin);
        }
    }

    fn width(&self) -> usize {
        self.style.width.unwrap_or(usize::MAX)
    }

    pub fn ok(&mut self, topic: &str, text: impl Display) {
        self.row(Color::Good, "ok", topic, text);
    }

    /// One more line of the check above.
    pub fn more(&mut self, text: impl Display) {
        self.row(Color::Plain, "", "", text);
    }

    pub fn skip(&mut self, topic: &str, text: impl Display) {
        self.row(Color::Faint, "skip", topic, text);
    }

    /// Recording works, and gives less than it could.
    pub fn warn(&mut self, topic: &str, text: impl Display, remedy: impl Display) {
        self.warnings += 1;
        self.row(Color::Warning, "warn", topic, text);
        self.more(format_args!("fix: {remedy}"));
    }

    pub fn fail(&mut self, topic: &str, text: impl Display, remedy: impl Display) {
        self.failures += 1;
        self.row(Color::Error, "FAIL", topic, text);
        self.more(format_args!("fix: {remedy}"));
    }

    pub fn finish(&self, recording_was_tried: bool) -> ExitCode {
        let verdict = match (self.failures, self.warnings) {
            (0, _) if !recording_was_tried => {
                "No GPU is usable here, so recording was not tried. Nothing else failed.".to_owned()
            }
            (0, 0) => "Recording works here.".to_owned(),
            (0, warnings) => format!("Recording works here, with {}.", count(warnings, "warning")),
            (failures, _) => format!("{} failed.", count(failures, "check")),
        };
        print("");
        for line in terminal::wrap(&verdict, self.width()) {
            print(self.style.paint(Color::Strong, line));
        }
        ExitCode::from(u8::from(self.failures > 0))
    }
}
