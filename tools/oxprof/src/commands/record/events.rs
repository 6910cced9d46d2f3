// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options `-e` and `--filter`. As in perf, a filter belongs to the events of the `-e` before it.

use anyhow::{Result, ensure};
use clap::error::{Error, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command};
use oxprof_live::probes::Tracefs;
use oxprof_live::{EventSpec, SampleSource};
use oxprof_views::matches;

#[derive(Clone, Debug)]
pub struct Events(Vec<EventSpec>);

impl clap::Args for Events {
    fn augment_args(command: Command) -> Command {
        let event = Arg::new("events")
            .short('e')
            .long("event")
            .value_name("EVENT");
        let event = event
            .value_delimiter(',')
            .value_parser(clap::value_parser!(EventSpec));
        let filter = Arg::new("filter").long("filter").value_name("CONDITION");
        command.args([
            event.help("Sample these events, which `oxprof list` names [default: cycles, or else timer]"),
            filter.help("Count only the hits of the tracepoint before it that meet this, as in 'count > 64'"),
        ].map(|it| it.action(ArgAction::Append)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Events {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        // Each `-e` with the position of its first event.
        let mut positions = matches.indices_of("events").into_iter().flatten();
        let lists = matches
            .get_occurrences::<EventSpec>("events")
            .into_iter()
            .flatten();
        let mut lists = Vec::from_iter(lists.map(|list| {
            let list = Vec::from_iter(list.cloned());
            (positions.by_ref().take(list.len()).min(), list)
        }));
        let filters = matches.get_many::<String>("filter").into_iter().flatten();
        for (filter, position) in filters.zip(matches.indices_of("filter").into_iter().flatten()) {
            let before = lists.iter_mut().rfind(|it| it.0 < Some(position));
            let are_tracepoints = |it: &&mut (_, Vec<EventSpec>)| {
                it.1.iter()
                    .all(|it| matches!(it.source, SampleSource::Tracepoint(_)))
            };
            let misplaced = || {
                Error::raw(
                    ErrorKind::ArgumentConflict,
                    "--filter must follow the -e of a tracepoint",
                )
            };
            for spec in &mut before.filter(are_tracepoints).ok_or_else(misplaced)?.1 {
                let both = spec
                    .filter
                    .take()
                    .map(|earlier| format!("({earlier}) && ({filter})"));
                spec.filter = both.or_else(|| Some(filter.clone()));
            }
        }
        Ok(Self(lists.into_iter().flat_map(|it| it.1).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Events {
    /// The events, with each tracepoint that a `*` stands for.
    pub fn expand(self) -> Result<Vec<EventSpec>> {
        let mut all = Vec::new();
        for spec in self.0 {
            match &spec.source {
                SampleSource::Tracepoint(pattern) if pattern.contains('*') => {
                    let mut names = Tracefs::open()?.tracepoints();
                    names.retain(|name| matches(pattern, name));
                    ensure!(
                        !names.is_empty(),
                        "no tracepoint matches {pattern}; `oxprof list` names them"
                    );
                    all.extend(names.into_iter().map(|name| EventSpec {
                        source: SampleSource::Tracepoint(name.clone()),
                        name,
                        ..spec.clone()
                    }));
                }
                _ => all.push(spec),
            }
        }
        Ok(all)
    }
}
