// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes over the terminal, draws on it and reads its keys.

use super::browser::{Browser, Effect};
use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The terminal in raw mode, showing its alternate screen. Dropping this value restores both.
pub(super) struct Terminal {
    /// Set by SIGINT and SIGTERM. They are caught so that the terminal is restored before exit.
    signalled: Arc<AtomicBool>,
}

impl Terminal {
    /// Takes over the terminal. Returns `None` unless standard input and output are both terminals.
    pub fn open() -> io::Result<Option<Self>> {
        if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
            return Ok(None);
        }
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
        Ok(Some(terminal))
    }

    /// Draws the browser's page. The whole frame is written at once, so that it does not flicker.
    pub fn draw(&mut self, browser: &mut Browser) -> io::Result<()> {
        let lines = browser.render(&crate::output::screen());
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

    /// Waits at most `timeout` for input, and passes a key on to `browser`. Returns what must be
    /// done as a result, or `None` if nothing happened.
    pub fn wait(&mut self, browser: &mut Browser, timeout: Duration) -> io::Result<Option<Effect>> {
        if self.signalled.load(Ordering::Relaxed) {
            return Ok(Some(Effect::Quit));
        }
        if !event::poll(timeout)? {
            return Ok(None);
        }
        Ok(Some(match event::read()? {
            Event::Key(key) if key.modifiers.contains(KeyModifiers::CONTROL) => match key.code {
                KeyCode::Char('c' | 'd') => Effect::Quit,
                // Some terminals send Ctrl-H for the Backspace key.
                KeyCode::Char('h') => browser.press(KeyCode::Backspace),
                _ => Effect::Reload,
            },
            Event::Key(key) if key.kind != KeyEventKind::Release => browser.press(key.code),
            Event::Resize(..) => Effect::Reload,
            _ => return Ok(None),
        }))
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
