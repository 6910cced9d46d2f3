// SPDX-License-Identifier: MIT OR Apache-2.0

//! What each key does, and how a page fills the screen. Nothing here touches a terminal.

use super::page::{Page, Topic};
use crate::health::{Health, run_notes};
use crate::report::summary;
use crate::text::{Cell, Column, Screen, Style, Table, width};
use crate::{Data, Key, Order};
use crossterm::event::KeyCode;

const LISTS: [Key; 4] = [Key::Function, Key::Process, Key::Thread, Key::File];
const ORDERS: [Order; 4] = [Order::Own, Order::Total, Order::Count, Order::Name];

/// More notes than this would crowd out the rows. `report` has them all.
const MOST_NOTES: usize = 2;

/// What a key asks of the loop around the browser.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Redraw,
    /// Call [`Browser::load`], then redraw.
    Reload,
    Pause,
    Zero,
    Quit,
}

/// A page that the user is on, or will come back to.
#[derive(Debug)]
struct Visit {
    topic: Topic,
    search: String,
    cursor: usize,
    /// The row that the cursor follows when rows change places.
    followed: Option<Topic>,
}

impl Visit {
    fn new(topic: Topic) -> Self {
        Self {
            topic,
            search: String::new(),
            cursor: 0,
            followed: None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Browser {
    live: bool,
    visit: Visit,
    history: Vec<Visit>,
    /// These count key presses, and wrap around their choices.
    list: usize,
    order: usize,
    event: usize,
    events: usize,
    typing: bool,
    header: Vec<Cell>,
    page: Page,
    first_row: usize,
    rows_shown: usize,
}

impl Browser {
    pub fn new(live: bool) -> Self {
        Self {
            live,
            visit: Visit::new(Topic::List(LISTS[0])),
            history: Vec::new(),
            list: 0,
            order: 0,
            event: 0,
            events: 0,
            typing: false,
            header: Vec::new(),
            page: Page::default(),
            first_row: 0,
            rows_shown: 1,
        }
    }

    /// Makes the current page from `data`.
    pub fn load(&mut self, data: &Data<'_>, title: &str) {
        self.header = vec![Cell::styled(title, Style::Bold)];
        self.events = data.views().count();
        let Some(view) = data.views().nth(self.event % self.events.max(1)) else {
            let heading = "No samples yet".to_owned();
            self.page = Page {
                heading,
                ..Page::default()
            };
            return;
        };
        self.header.push(summary::total(&view).into());
        let notes = run_notes(data.profile)
            .into_iter()
            .chain(Health::of(&view).notes(&view));
        let notes = notes.map(|note| Cell::styled(format!("! {note}"), Style::Warm));
        self.header.extend(notes.take(MOST_NOTES));

        let Page {
            heading,
            table,
            links,
        } = Page::new(&view, &self.visit.topic, ORDERS[self.order % ORDERS.len()]);
        let search = self.visit.search.to_lowercase();
        let found = |cells: &[Cell]| {
            let mut cells = cells.iter().zip(&table.columns);
            cells.any(|(cell, column)| {
                matches!(column, Column::Text(_) | Column::Figure("PID" | "TID"))
                    && cell.text.to_lowercase().contains(&search)
            })
        };
        let rows = table.rows.into_iter().zip(links);
        let (rows, links): (_, Vec<_>) = rows.filter(|(cells, _)| found(cells)).unzip();
        let visit = &mut self.visit;
        let still_there = links
            .get(visit.cursor)
            .is_some_and(|link| *link == visit.followed);
        if visit.followed.is_some() && !still_there {
            visit.cursor = links
                .iter()
                .position(|link| *link == visit.followed)
                .unwrap_or(visit.cursor);
        }
        let table = Table {
            columns: table.columns,
            rows,
        };
        self.page = Page {
            heading,
            table,
            links,
        };
    }

    pub fn press(&mut self, key: KeyCode) -> Effect {
        let page = self.rows_shown as isize;
        match key {
            KeyCode::Char(c) if self.typing && !c.is_control() => self.search(|text| text.push(c)),
            KeyCode::Backspace if self.typing => self.search(|text| _ = text.pop()),
            KeyCode::Enter if self.typing => {
                self.typing = false;
                Effect::Redraw
            }
            KeyCode::Esc if self.typing || !self.visit.search.is_empty() => {
                self.typing = false;
                self.search(String::clear)
            }
            KeyCode::Char('/') => {
                self.typing = true;
                self.search(String::clear)
            }
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-page),
            KeyCode::PageDown => self.step(page),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => {
                if let Some(Some(topic)) = self.page.links.get(self.visit.cursor) {
                    self.typing = false;
                    self.visit.followed = Some(topic.clone());
                    self.history.push(std::mem::replace(
                        &mut self.visit,
                        Visit::new(topic.clone()),
                    ));
                }
                Effect::Reload
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => {
                if let Some(visit) = self.history.pop() {
                    self.visit = visit;
                }
                Effect::Reload
            }
            KeyCode::Tab => {
                self.list += 1;
                self.history.clear();
                self.visit = Visit::new(Topic::List(LISTS[self.list % LISTS.len()]));
                Effect::Reload
            }
            KeyCode::Char('s') => {
                self.order += 1;
                self.search(|_| {})
            }
            KeyCode::Char('e') => {
                self.event += 1;
                Effect::Reload
            }
            KeyCode::Char(' ') => Effect::Pause,
            KeyCode::Char('z') => Effect::Zero,
            KeyCode::Char('q') => Effect::Quit,
            _ => Effect::Redraw,
        }
    }

    /// Edits the search, and begins again from the first row.
    fn search(&mut self, edit: impl FnOnce(&mut String)) -> Effect {
        edit(&mut self.visit.search);
        (self.visit.cursor, self.visit.followed) = (0, None);
        Effect::Reload
    }

    fn step(&mut self, rows: isize) -> Effect {
        let last = self.page.links.len().saturating_sub(1);
        let cursor = self.visit.cursor.saturating_add_signed(rows).min(last);
        self.visit.cursor = cursor;
        // At the top, the user is watching whatever is costliest.
        self.visit.followed = self
            .page
            .links
            .get(cursor)
            .filter(|_| cursor > 0)
            .cloned()
            .flatten();
        Effect::Redraw
    }

    /// Exactly as many lines as the screen has.
    pub fn render(&mut self, screen: &Screen) -> Vec<String> {
        let height = screen.height.unwrap_or(24);
        let mut lines = self.head(screen);
        lines.truncate(height.saturating_sub(3));
        self.rows_shown = height.saturating_sub(lines.len() + 2).max(1);
        let cursor = self
            .visit
            .cursor
            .min(self.page.links.len().saturating_sub(1));
        self.visit.cursor = cursor;
        self.first_row = self
            .first_row
            .clamp((cursor + 1).saturating_sub(self.rows_shown), cursor);
        let rows = self.page.table.lay_out(screen.width, self.first_row);
        for (index, pieces) in rows.take(1 + self.rows_shown).enumerate() {
            lines.push(match index > 0 && self.first_row + index - 1 == cursor {
                true => {
                    let line = Screen {
                        colour: false,
                        ..*screen
                    }
                    .line(&pieces);
                    let padding = screen.width.unwrap_or(0).saturating_sub(width(&line));
                    format!("\x1b[7m{line}{:padding$}\x1b[0m", "")
                }
                false => screen.line(&pieces),
            });
        }
        lines.resize(height - 1, String::new());
        lines.push(screen.line(&[self.footer()]));
        lines
    }

    /// The top of the page, without a cursor or help.
    pub fn render_once(&self, screen: &Screen) -> Vec<String> {
        let rows = self.page.table.lay_out(screen.width, 0);
        let lines = self
            .head(screen)
            .into_iter()
            .chain(rows.map(|it| screen.line(&it)));
        lines.take(screen.height.unwrap_or(24)).collect()
    }

    fn head(&self, screen: &Screen) -> Vec<String> {
        let mut heading = self.page.heading.clone();
        if !self.visit.search.is_empty() {
            heading += &format!(", with \"{}\"", self.visit.search);
        }
        let rest = [Cell::default(), Cell::styled(heading, Style::Bold)];
        let cells = self.header.iter().chain(&rest);
        cells
            .map(|cell| screen.line(std::slice::from_ref(cell)))
            .collect()
    }

    fn footer(&self) -> Cell {
        if self.typing {
            return format!("/{}_", self.visit.search).into();
        }
        let keys = [
            ("q quit", true),
            ("Enter open", true),
            ("Esc back", !self.history.is_empty()),
            ("/ search", true),
            ("s sort", true),
            ("Tab group", true),
            ("e event", self.events > 1),
            ("Space pause", self.live),
            ("z zero", self.live),
        ];
        let keys: Vec<_> = keys.iter().filter(|it| it.1).map(|it| it.0).collect();
        Cell::styled(keys.join("  "), Style::Dim)
    }
}
