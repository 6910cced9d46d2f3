// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides what each key does, and how a page fills the screen. Nothing here reads from the
//! terminal or writes to it.

use crossterm::event::KeyCode;
use oxprof_profile::{Holder, Sweep};
use oxprof_symbols::Search;
use oxprof_views::page::{Page, Topic};
use oxprof_views::text::{Cell, Screen, Style, width};
use oxprof_views::{Analysis, Key, Order};

/// The lists that Tab cycles through. The last is only for an event that measures waiting.
const LISTS: [Key; 6] = [
    Key::Function,
    Key::Process,
    Key::Thread,
    Key::File,
    Key::Cgroup,
    Key::State,
];
/// The orders that `s` cycles through.
const ORDERS: [Order; 4] = [Order::Own, Order::Total, Order::Count, Order::Name];

/// What the loop around the browser must do after a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// Draw the same page again.
    Redraw,
    /// Call [`Browser::load`], and then draw.
    Reload,
    /// Pause a live view, or resume it.
    Pause,
    /// Forget the samples of a live view.
    Zero,
    Quit,
}

/// The user's position on a page that is shown, or that they can go back to.
#[derive(Debug, Default)]
struct Visit {
    /// The topic that a row led to. It is `None` for the list from which browsing starts.
    topic: Option<Topic>,
    /// Only the rows that contain this text are shown.
    search: String,
    /// The index of the selected row.
    cursor: usize,
    /// The link of the selected row. The cursor moves with that row when a reload reorders rows.
    followed: Option<Topic>,
}

/// The state of browsing: the current page, the way back, and the user's choices.
///
/// A browser keeps no samples. When a key needs another page, [`Self::press`] returns
/// [`Effect::Reload`], and the caller passes the current samples to [`Self::load`].
#[derive(Debug, Default)]
pub(super) struct Browser {
    /// Whether the samples are live, so that the keys for pausing and zeroing apply.
    live: bool,
    /// Finds the files that annotating needs.
    files: Search,
    /// The topic of `page`, if that is a listing. Making one reads files, so it is not made again.
    listed: Option<(Topic, String)>,
    visit: Visit,
    /// The pages from which the user came, the most recent last.
    history: Vec<Visit>,
    /// How often Tab was pressed. It indexes [`LISTS`], and wraps around.
    list: usize,
    /// How often `s` was pressed. It indexes [`ORDERS`], and wraps around.
    order: usize,
    /// How often `e` was pressed. It indexes the events, and wraps around.
    event: usize,
    /// The number of events that had samples at the last load.
    events: usize,
    /// Whether keys are being typed into the search.
    typing: bool,
    title: Cell,
    page: Page,
    /// The index of the row at the top of the screen.
    first_row: usize,
    /// The number of rows that fitted when the page was last drawn.
    rows_shown: usize,
}

impl Holder for Browser {
    fn mark(&self, sweep: &mut Sweep) {
        let visits = self.history.iter().chain([&self.visit]);
        let topics = visits.flat_map(|it| [&it.topic, &it.followed]);
        (topics.chain(&self.page.links).flatten()).for_each(|topic| topic.mark(sweep));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        let visits = self.history.iter_mut().chain([&mut self.visit]);
        let topics = visits.flat_map(|it| [&mut it.topic, &mut it.followed]);
        (topics.chain(&mut self.page.links).flatten()).for_each(|topic| topic.renumber(sweep));
    }
}

impl Browser {
    pub fn new(live: bool, files: Search) -> Self {
        Self {
            live,
            files,
            ..Self::default()
        }
    }

    /// Makes the current page again from `analysis`, with `title` as its first line.
    pub fn load(&mut self, analysis: &Analysis<'_>, title: &str) {
        self.title = Cell::styled(title, Style::Bold);
        self.events = analysis.views().count();
        let Some(view) = analysis.views().nth(self.event % self.events.max(1)) else {
            self.page = Page::default();
            self.page.heading = "No samples yet".to_owned();
            return;
        };
        let has_cgroups = view
            .profile
            .processes
            .rows()
            .iter()
            .any(|it| it.cgroup.len() > 1);
        let lists = Vec::from_iter(LISTS.into_iter().filter(|key| match key {
            Key::State => view.measures_waiting(),
            Key::Cgroup => has_cgroups,
            _ => true,
        }));
        let (visit, list) = (&mut self.visit, Topic::List(lists[self.list % lists.len()]));
        let topic = visit.topic.as_ref().unwrap_or(&list);
        let listing =
            matches!(topic, Topic::Listing(..)).then(|| (topic.clone(), visit.search.clone()));
        if std::mem::replace(&mut self.listed, listing) == self.listed && self.listed.is_some() {
            return;
        }
        let order = ORDERS[self.order % ORDERS.len()];
        self.page = Page::new(
            &view,
            topic,
            order,
            crate::output::screen().width,
            &self.files,
        );
        self.page.search(&visit.search);
        if self.listed.is_some() && visit.search.is_empty() {
            visit.cursor = self.page.first;
        }
        let links = &self.page.links;
        if visit.followed.is_some() && links.get(visit.cursor) != Some(&visit.followed) {
            let moved_to = links.iter().position(|link| *link == visit.followed);
            visit.cursor = moved_to.unwrap_or(visit.cursor);
        }
    }

    /// Acts on `key`, and returns what the caller must do next.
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
                self.selected()
                    .into_iter()
                    .for_each(|topic| self.open(topic));
                Effect::Reload
            }
            KeyCode::Char('a') => {
                let function = self.selected().or(self.visit.topic.clone());
                function
                    .and_then(|it| it.listing())
                    .into_iter()
                    .for_each(|topic| self.open(topic));
                Effect::Reload
            }
            KeyCode::Char('t') => {
                match self.visit.topic {
                    Some(Topic::Tree(bottom_up)) => {
                        self.visit = Visit::default();
                        self.visit.topic = Some(Topic::Tree(!bottom_up));
                    }
                    _ => self.open(Topic::Tree(false)),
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
                self.visit = Visit::default();
                Effect::Reload
            }
            KeyCode::Char('s') => {
                self.order += 1;
                self.search(|_| {})
            }
            KeyCode::Char('e') => {
                (self.event, self.listed) = (self.event + 1, None);
                Effect::Reload
            }
            KeyCode::Char(' ') => Effect::Pause,
            KeyCode::Char('z') => Effect::Zero,
            KeyCode::Char('q') => Effect::Quit,
            _ => Effect::Redraw,
        }
    }

    /// The topic that the row at the cursor leads to.
    fn selected(&self) -> Option<Topic> {
        self.page.links.get(self.visit.cursor).cloned().flatten()
    }

    /// Goes on to the page about `topic`, from which Escape comes back.
    pub fn open(&mut self, topic: Topic) {
        (self.typing, self.visit.followed) = (false, self.selected());
        self.history.push(std::mem::take(&mut self.visit));
        self.visit.topic = Some(topic);
    }

    /// Applies `edit` to the text of the search, and moves the cursor back to the first row.
    fn search(&mut self, edit: impl FnOnce(&mut String)) -> Effect {
        edit(&mut self.visit.search);
        (self.visit.cursor, self.visit.followed) = (0, None);
        Effect::Reload
    }

    /// Moves the cursor down by `rows`, or up if that is negative.
    fn step(&mut self, rows: isize) -> Effect {
        let last = self.page.links.len().saturating_sub(1);
        let cursor = self.visit.cursor.saturating_add_signed(rows).min(last);
        self.visit.cursor = cursor;
        // In the first row the cursor follows nothing, so it stays on whatever is costliest.
        let link = self.page.links.get(cursor).filter(|_| cursor > 0);
        self.visit.followed = link.cloned().flatten();
        Effect::Redraw
    }

    /// Returns exactly as many lines as the screen has, and scrolls so that the cursor is on them.
    pub fn render(&mut self, screen: &Screen) -> Vec<String> {
        let height = screen.height.unwrap_or(24);
        let mut lines = self.head(screen);
        lines.truncate(height.saturating_sub(3));
        self.rows_shown = height.saturating_sub(lines.len() + 2).max(1);
        let last = self.page.links.len().saturating_sub(1);
        let cursor = self.visit.cursor.min(last);
        self.visit.cursor = cursor;
        let least_first = (cursor + 1).saturating_sub(self.rows_shown);
        self.first_row = self.first_row.clamp(least_first, cursor);
        let rows = self.page.table.lay_out(screen.width, self.first_row);
        for (index, pieces) in rows.take(1 + self.rows_shown).enumerate() {
            // The line with the index 0 holds the headings.
            if index != 1 + cursor - self.first_row {
                lines.push(screen.line(&pieces));
                continue;
            }
            // The selected row is in reverse video, which the end of a colour would switch off.
            let colour = false;
            let line = Screen { colour, ..*screen }.line(&pieces);
            let padding = screen.width.unwrap_or(0).saturating_sub(width(&line));
            lines.push(format!("\x1b[7m{line}{:padding$}\x1b[0m", ""));
        }
        lines.resize(height - 1, String::new());
        lines.push(screen.line(&[self.footer()]));
        lines
    }

    /// Returns one screenful from the top of the page, without a cursor or the line of keys.
    pub fn render_once(&self, screen: &Screen) -> Vec<String> {
        let rows = self.page.table.lay_out(screen.width, 0);
        let rows = rows.map(|pieces| screen.line(&pieces));
        let lines = self.head(screen).into_iter().chain(rows);
        lines.take(screen.height.unwrap_or(24)).collect()
    }

    /// Returns the lines above the table.
    fn head(&self, screen: &Screen) -> Vec<String> {
        let mut heading = self.page.heading.clone();
        if !self.visit.search.is_empty() {
            heading += &format!(", with \"{}\"", self.visit.search);
        }
        let rest = [Cell::default(), Cell::styled(heading, Style::Bold)];
        let cells = [std::slice::from_ref(&self.title), &self.page.summary, &rest].concat();
        cells.into_iter().map(|it| screen.line(&[it])).collect()
    }

    /// Returns the last line: the search while it is typed, and otherwise the keys that apply.
    fn footer(&self) -> Cell {
        if self.typing {
            return format!("/{}_", self.visit.search).into();
        }
        let keys = [
            ("q quit", true),
            ("Enter open", true),
            ("Esc back", !self.history.is_empty()),
            ("a annotate", true),
            ("t tree", true),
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
