// SPDX-License-Identifier: MIT OR Apache-2.0

//! The whole terminal, for as long as a value lives.

use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(super) enum Input {
    Key(KeyCode),
    Resized,
    /// Ctrl-C, or a signal that asks for an end.
    Ended,
}

/// Dropping it gives the terminal back as it was.
pub(super) struct Terminal {
    signalled: Arc<AtomicBool>,
}

impl Terminal {
    pub fn open() -> io::Result<Self> {
        let signalled = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&signalled))?;
        }
        terminal::enable_raw_mode()?;
        let terminal = Self { signalled };
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(terminal)
    }

    pub fn draw(&mut self, lines: &[String]) -> io::Result<()> {
        let mut frame = Vec::new();
        queue!(frame, terminal::BeginSynchronizedUpdate)?;
        for (line, row) in lines.iter().zip(0..=u16::MAX) {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            frame.extend_from_slice(line.as_bytes());
        }
        queue!(frame, terminal::EndSynchronizedUpdate)?;
        let mut out = io::stdout().lock();
        out.write_all(&frame)?;
        out.flush()
    }

    /// Waits at most `patience` for input.
    pub fn wait(&mut self, patience: Duration) -> io::Result<Option<Input>> {
        if self.signalled.load(Ordering::Relaxed) {
            return Ok(Some(Input::Ended));
        }
        if !event::poll(patience)? {
            return Ok(None);
        }
        Ok(match event::read()? {
            Event::Key(key) if key.modifiers.contains(KeyModifiers::CONTROL) => match key.code {
                KeyCode::Char('c' | 'd') => Some(Input::Ended),
                KeyCode::Char('h') => Some(Input::Key(KeyCode::Backspace)),
                _ => Some(Input::Resized),
            },
            Event::Key(key) if key.kind != KeyEventKind::Release => Some(Input::Key(key.code)),
            Event::Resize(..) => Some(Input::Resized),
            _ => None,
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}
