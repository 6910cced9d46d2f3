// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof arcs`: counts every call that an instrumented program makes.
//!
//! The command runs with the hooks' library preloaded. Each of its processes counts its calls in a
//! table, which is a file in a scratch directory and so survives a crash. When the command has
//! ended, the tables are turned into one recording for each process.

use crate::{input, shell, tell};
use anyhow::{Context, Result, bail};
use oxprof_arcfile::{ArcTable, Moment, layout};
use oxprof_counter::{Counter, Event};
use oxprof_host::Child;
use oxprof_host::process::ProcDir;
use oxprof_host::signals::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use oxprof_host::signals::Signals;
use oxprof_recording::Writer;
use oxprof_symbols::Search;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const LIBRARY: &str = "liboxprof_arcs.so";
/// How many recordings are announced one by one.
const MAX_LISTED: usize = 10;

/// Count every call of a program that was built with -finstrument-functions
///
/// Needs neither the driver nor root. Exits as the command does.
#[derive(clap::Args)]
pub struct Args {
    /// What costs count: time, task-clock, cycles, instructions, branch-misses, cache-misses,
    /// page-faults and so on [default: $PROF_EVENT, or time]
    #[arg(short, long)]
    event: Option<String>,

    /// The recording. Each further process gets its own, FILE.PID
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    output: PathBuf,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let inherited = || {
        std::env::var(layout::EVENT_VARIABLE)
            .ok()
            .filter(|name| !name.is_empty())
    };
    let event = match args.event.or_else(inherited) {
        Some(name) => Event::parse(&name).with_context(|| format!("cannot count {name:?}"))?,
        None => Event::Time,
    };
    Counter::open(event)?;
    let library = super::record::library::find(LIBRARY)?;
    let writer = Writer::create(&args.output)?;
    let scratch = tempfile::Builder::new().prefix("oxprof-arcs.").tempdir();
    let scratch = scratch.context("cannot make a directory for the counts; set TMPDIR")?;

    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env(layout::EVENT_VARIABLE, event.to_string());
    preload(&mut command, library, scratch.path())?;
    let program = Path::new(&args.command[0]).display();
    // These signals are meant for the command. oxprof outlives them to write the recording.
    let signals = Signals::catch([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let (child, pid) = Child::spawn(command, &signals, Ok)?;
    let status = child.supervise(&signals)?;
    let (ticks, time) = oxprof_counter::moment();

    let mut sandboxes = Vec::new();
    let saved = processes(scratch.path(), pid, &mut sandboxes).and_then(|processes| {
        save(
            &processes,
            &sandboxes,
            pid,
            Moment { ticks, time },
            writer,
            &args.output,
        )?;
        Ok(processes.len())
    });
    match saved {
        Ok(0) if !sandboxes.is_empty() => bail!("{} ({status})", sandboxes[0]),
        Ok(0) => bail!(
            "{program} called no instrumented function ({status}); build it with \
             -finstrument-functions, and link it dynamically"
        ),
        Ok(_) => {}
        Err(error) => {
            let kept = scratch.keep();
            bail!(
                "{error:#}; `oxprof report -i` can read the counts in {}",
                kept.display()
            )
        }
    }
    if status.signal().is_some() {
        tell(format_args!("{program} was ended by {status}"));
    }
    Ok(shell::exit_code(status))
}

/// Sets the environment so that `command` preloads `library`, which keeps its tables in `scratch`.
fn preload(command: &mut Command, mut library: PathBuf, scratch: &Path) -> Result<()> {
    // Spaces and colons separate the entries of LD_PRELOAD, and cannot be quoted. A path that has
    // one is replaced by a link.
    if library
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|byte| b" :".contains(byte))
    {
        let link = scratch.join(LIBRARY);
        std::os::unix::fs::symlink(&library, &link)?;
        library = link;
    }
    let mut prepend = |name: &str, mut value: OsString| {
        if let Some(old) = std::env::var_os(name) {
            value.extend([":".as_ref(), old.as_os_str()]);
        }
        command.env(name, value);
    };
    prepend("LD_PRELOAD", library.into());
    // AddressSanitizer would refuse to start behind another library.
    prepend("ASAN_OPTIONS", "verify_asan_link_order=0".into());
    command.env(layout::DIRECTORY_VARIABLE, scratch);
    Ok(())
}

/// The tables in `directory`, grouped by process. A process has one table for each program that it
/// ran. The process with the ID `command` comes first, and the others follow from oldest to newest.
///
/// A process that counted nothing is left out. If it entered a sandbox, in which it may have run an
/// instrumented program, its warning is added to `sandboxes`.
fn processes(
    directory: &Path,
    command: u32,
    sandboxes: &mut Vec<String>,
) -> Result<Vec<Vec<ArcTable>>> {
    let mut by_pid = BTreeMap::<u32, Vec<ArcTable>>::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if !entry
            .file_name()
            .as_bytes()
            .starts_with(layout::NAME_PREFIX.as_bytes())
        {
            continue;
        }
        match ArcTable::open(&entry.path()) {
            Ok(table) if table.has_arcs() => by_pid.entry(table.pid()).or_default().push(table),
            Ok(table) => sandboxes.extend(table.sandbox_warning()),
            // The process was killed while it was still setting its table up.
            Err(error) => tell(format_args!("{}: {error:#}", entry.path().display())),
        }
    }
    let mut processes: Vec<_> = by_pid.into_values().collect();
    processes
        .iter_mut()
        .for_each(|tables| tables.sort_by_key(ArcTable::start));
    processes.sort_by_key(|tables| (tables[0].pid() != command, tables[0].start()));
    Ok(processes)
}

/// Writes the first process with `writer`, and each of the others beside `output`. The first also
/// gets `warnings`.
fn save(
    processes: &[Vec<ArcTable>],
    warnings: &[String],
    command: u32,
    now: Moment,
    writer: Writer,
    output: &Path,
) -> Result<()> {
    let mut first = Some(writer);
    for (index, tables) in processes.iter().enumerate() {
        let pid = tables[0].pid();
        let running = pid != command && ProcDir::open(pid).is_ok_and(|it| it.is_alive());
        let ended = (pid == command || running).then_some(now);
        let mut profile = oxprof_arcfile::profile(tables, ended, &Search::default())?;
        if index == 0 {
            warnings.iter().for_each(|warning| profile.warn(warning));
        }
        if running {
            profile.warn(format!(
                "process {pid} outlived the command, so its later calls are missing; have the \
                 command wait for it"
            ));
        }
        let mut path = output.to_owned();
        let writer = match first.take() {
            Some(writer) => writer,
            // The output is something like /dev/null, and further recordings cannot go beside it.
            None if !output.is_file() => return Ok(()),
            None => {
                path.as_mut_os_string().push(format!(".{pid}"));
                Writer::create(&path)?
            }
        };
        writer.finish(&profile)?;
        profile.warnings.iter().for_each(tell);
        if index >= MAX_LISTED {
            continue;
        }
        let calls: u64 = profile.arcs.iter().map(|arc| arc.calls).sum();
        let name = profile.processes.rows().last().map(|process| &process.name);
        tell(format_args!(
            "wrote {}: {calls} calls on {} arcs of {}",
            path.display(),
            profile.arcs.len(),
            name.cloned().unwrap_or_default(),
        ));
    }
    if processes.len() > MAX_LISTED {
        let more = processes.len() - MAX_LISTED;
        tell(format_args!(
            "wrote {more} more, each as {}.PID",
            output.display()
        ));
    }
    Ok(())
}
