// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof script`, which prints the samples for the programs that read `perf script`.

use crate::options::{self, Filters};
use crate::{input, output};
use anyhow::Result;
use oxprof_profile::text::printable;
use oxprof_views::script::{self, Field};
use std::process::ExitCode;

/// Print each sample with its stack, as `perf script` does
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// Print these fields, as in comm,tid,ip,sym; or add and remove some, as in +pid,-period
    #[arg(short = 'F', long, value_name = "FIELDS", value_parser = fields, allow_hyphen_values = true,
          default_value = "-pid", hide_default_value = true)]
    fields: Fields,
    /// Begin with comments that describe the run
    #[arg(long)]
    header: bool,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    inline: bool,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone)]
struct Fields(Vec<Field>);

fn fields(text: &str) -> Result<Fields, String> {
    let usual = Field::ALL
        .iter()
        .map(|it| it.1)
        .filter(|&it| it != Field::Pid);
    let mut chosen = Vec::from_iter(usual.filter(|_| text.starts_with(['+', '-'])));
    // A tracepoint's own fields are not recorded, so asking for them adds nothing.
    for word in text
        .split(',')
        .map(str::trim)
        .filter(|it| it.trim_start_matches(['+', '-']) != "trace")
    {
        let known = Field::ALL
            .iter()
            .find(|it| it.0 == word.trim_start_matches(['+', '-']));
        let names = || format!("the fields are {}", Field::ALL.map(|it| it.0).join(", "));
        let &(_, field) = known.ok_or_else(names)?;
        chosen.retain(|&it| it != field);
        chosen.extend((!word.starts_with('-')).then_some(field));
    }
    Ok(Fields(chosen))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (search, mut inputs) = (args.search.get(), args.input.files()?);
    let mut tally = script::tally(args.filters.resolve(&mut inputs)?);
    let profile = inputs.read(Some(&search), &mut tally)?;
    let analysis = input::analyse(&profile, tally, options::detail(args.inline), &search)?;
    oxprof_views::losses(&profile).iter().for_each(crate::tell);
    output::print(|out| {
        let about = &profile.about;
        let facts = [
            ("hostname", about.host.to_string()),
            ("os release", about.kernel.to_string()),
            ("nrcpus online", about.cpus.to_string()),
            ("cmdline", oxprof_views::report::subject(&profile)),
        ];
        for (key, value) in facts.iter().filter(|_| args.header) {
            writeln!(out, "# {key} : {}", printable(value.as_bytes()))?;
        }
        script::write(&analysis, &args.fields.0, out)
    })
}
