// SPDX-License-Identifier: MIT OR Apache-2.0

//! The subcommands of `oxprof`, one module each.
//!
//! A module has a struct `Args` with the command's options, and a function `run`. The doc comments
//! on `Args` and on its fields are the text of `--help` and of the manual page. To add a command,
//! write such a module and add it to the three lists in this file.

mod annotate;
mod arcs;
mod autofdo;
mod bundle;
mod classic;
mod completions;
mod diff;
mod doctor;
mod dump;
mod export;
mod info;
mod inject;
mod list;
mod manual;
mod record;
mod report;
mod script;
mod top;
mod view;

use std::process::ExitCode;

// The help lists the commands in this order.
#[derive(clap::Subcommand)]
pub enum Command {
    Record(record::Args),
    List(list::Args),
    Report(report::Args),
    Annotate(annotate::Args),
    View(view::Args),
    Top(top::Args),
    Diff(diff::Args),
    Export(export::Args),
    Script(script::Args),
    Info(info::Args),
    Dump(dump::Args),
    #[command(alias = "archive")]
    Bundle(bundle::Args),
    Arcs(arcs::Args),
    Inject(inject::Args),
    Autofdo(autofdo::Args),
    Classic(classic::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Manual(manual::Args),
}

impl Command {
    /// Runs the command, and returns the status with which the process should exit.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record(args) => record::run(args),
            Self::List(args) => list::run(args),
            Self::Report(args) => report::run(args),
            Self::Annotate(args) => annotate::run(args),
            Self::View(args) => view::run(args),
            Self::Script(args) => script::run(args),
            Self::Top(args) => top::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Export(args) => export::run(args),
            Self::Info(args) => info::run(args),
            Self::Dump(args) => dump::run(args),
            Self::Bundle(args) => bundle::run(args),
            Self::Arcs(args) => arcs::run(args),
            Self::Inject(args) => inject::run(args),
            Self::Autofdo(args) => autofdo::run(args),
            Self::Classic(args) => classic::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Completions(args) => completions::run(args),
            Self::Manual(args) => manual::run(args),
        }
    }
}
