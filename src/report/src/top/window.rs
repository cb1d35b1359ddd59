//! The terminal as a window on some text, which is given back as it was found.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGTSTP};

use crate::terminal::{Ink, Style};

/// How soon a signal is noticed.
const GLANCE: Duration = Duration::from_millis(200);

pub enum Wish {
    Redraw,
    Refresh,
    Quit,
}

pub struct Window {
    /// The first line that is shown.
    scroll: usize,
    rows: usize,
    told_to_quit: Arc<AtomicBool>,
}

fn take_over() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(
        io::stdout(),
        terminal::EnterAlternateScreen,
        terminal::DisableLineWrap,
        cursor::Hide
    )
}

fn give_back() {
    let _ = execute!(
        io::stdout(),
        cursor::Show,
        terminal::EnableLineWrap,
        terminal::LeaveAlternateScreen
    );
    let _ = terminal::disable_raw_mode();
}

/// Columns and rows. A new pseudo-terminal can have none of either.
fn size() -> io::Result<(usize, usize)> {
    Ok(match terminal::window_size()? {
        size if size.columns == 0 || size.rows == 0 => (80, 24),
        size => (size.columns.into(), size.rows.into()),
    })
}

impl Window {
    pub fn open() -> io::Result<Self> {
        let window = Self {
            scroll: 0,
            rows: 0,
            told_to_quit: Arc::default(),
        };
        for signal in [SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&window.told_to_quit))?;
        }
        take_over()?;
        Ok(window)
    }

    pub fn columns(&self) -> io::Result<usize> {
        Ok(size()?.0)
    }

    pub fn show(&mut self, text: &str) -> io::Result<()> {
        let lines: Vec<&str> = text.trim_end().lines().collect();
        self.rows = size()?.1.saturating_sub(1);
        self.scroll = self.scroll.min(lines.len().saturating_sub(self.rows));
        let mut help = "q quits".to_owned();
        if lines.len() > self.rows {
            help += &format!(
                "  ↑↓ lines {}-{} of {}",
                self.scroll + 1,
                self.scroll + self.rows,
                lines.len()
            );
        }
        let help = Style::of_stdout().paint(Ink::Faint, &help);
        let shown = lines[self.scroll..]
            .iter()
            .copied()
            .chain(std::iter::repeat(""))
            .take(self.rows);
        // One write, so that no half-drawn screen shows.
        let mut frame = Vec::new();
        for (line, row) in shown.chain([&*help]).zip(0..) {
            queue!(
                frame,
                cursor::MoveTo(0, row),
                Clear(ClearType::UntilNewLine)
            )?;
            frame.extend(line.as_bytes());
        }
        let mut out = io::stdout().lock();
        out.write_all(&frame).and_then(|()| out.flush())
    }

    pub fn wait(&mut self, until: Instant) -> io::Result<Wish> {
        while !self.told_to_quit.load(Ordering::Relaxed) {
            let Some(left) = until.checked_duration_since(Instant::now()) else {
                return Ok(Wish::Refresh);
            };
            if event::poll(left.min(GLANCE))? {
                return match event::read()? {
                    Event::Key(key) => self.press(key),
                    _ => Ok(Wish::Redraw),
                };
            }
        }
        Ok(Wish::Quit)
    }

    fn press(&mut self, key: KeyEvent) -> io::Result<Wish> {
        let control = key.modifiers.contains(KeyModifiers::CONTROL);
        self.scroll = match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(Wish::Quit),
            KeyCode::Char('c' | 'd') if control => return Ok(Wish::Quit),
            KeyCode::Char('z') if control => {
                give_back();
                signal_hook::low_level::raise(SIGTSTP)?;
                take_over()?;
                self.scroll
            }
            KeyCode::Down | KeyCode::Char('j') => self.scroll + 1,
            KeyCode::Up | KeyCode::Char('k') => self.scroll.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scroll + self.rows,
            KeyCode::PageUp => self.scroll.saturating_sub(self.rows),
            KeyCode::Home => 0,
            KeyCode::End => usize::MAX,
            _ => self.scroll,
        };
        Ok(Wish::Redraw)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        give_back();
    }
}
