// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof doctor`: checks what recording needs, and gives the fix for whatever is missing. It
//! changes nothing, and does not even mount oprofilefs.

use super::record::library;
use anyhow::Result;
use oxprof_host::{machine, maps};
use oxprof_live::driver::{self, Control, MOUNT_POINT};
use oxprof_live::offered_events;
use oxprof_live::perf::Access;
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, File};
use oxprof_symbols::{Elf, Search};
use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;

/// The last line of this text lists the series of Linux that the driver supports.
const KERNEL_SERIES: &str = include_str!("../../../packaging/kernel-series");

/// The result of one check. The text of a result that is not good ends with the fix.
enum Verdict {
    /// Nothing is to be done.
    Good(String),
    /// Recording works, but could give more.
    Limited(String),
    /// Recording does not work.
    Bad(String),
}

use Verdict::{Bad, Good, Limited};

/// Check that this machine is ready to be profiled, and say how to fix what is not
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let mut out = io::stdout().lock();
    for (topic, verdict) in examine() {
        let (mark, text) = match verdict {
            Good(text) => ("ok", text),
            Limited(text) => ("note", text),
            Bad(text) => {
                status = ExitCode::FAILURE;
                ("FAIL", text)
            }
        };
        writeln!(out, "{mark:<5} {topic:<10} {}", printable(text.as_bytes()))?;
    }
    Ok(status)
}

fn verdict(checked: Result<()>, good: &str) -> Verdict {
    checked.map_or_else(|error| Bad(format!("{error:#}")), |()| Good(good.into()))
}

/// Makes every check, and returns each result with its topic.
fn examine() -> Vec<(&'static str, Verdict)> {
    let loaded = driver::check_module();
    let control = Control::find();
    let driver = [
        ("kernel", kernel(loaded.is_ok())),
        ("lockdown", lockdown(loaded.is_ok())),
        ("module", verdict(loaded, "oprofile is loaded")),
        ("mount", mount(control.as_ref())),
        (
            "rights",
            verdict(driver::check_rights(), "this user may profile"),
        ),
        (
            "namespace",
            verdict(driver::check_namespace(), "process IDs are the host's"),
        ),
    ];
    // Recording needs only one of the two back ends.
    let perf = perf_events();
    let has_driver = !driver.iter().any(|it| matches!(it.1, Bad(_)));
    let can_record = has_driver || !matches!(perf, Bad(_));
    let backends = [("perf", perf)].into_iter().chain(driver);
    let backends = backends.map(|(topic, verdict)| match verdict {
        Bad(text) if can_record => (topic, Limited(text)),
        verdict => (topic, verdict),
    });
    let choice = match (has_driver, can_record) {
        (true, _) => Good("the driver".into()),
        (_, true) => {
            Limited("perf events; the notes from \"kernel\" on say what the driver lacks".into())
        }
        _ => Bad("none works; mend either perf events or the driver".into()),
    };
    let rest = [
        ("events", offered(control.as_ref())),
        ("libraries", libraries()),
        ("symbols", symbols()),
    ];
    [("back end", choice)]
        .into_iter()
        .chain(backends)
        .chain(rest)
        .collect()
}

fn perf_events() -> Verdict {
    match Access::probe() {
        Err(error) => Bad(format!("{error:#}")),
        Ok(Access {
            machine: true,
            kernel: true,
            ..
        }) => Good("every process and the kernel can be sampled".into()),
        Ok(Access { kernel, .. }) => Limited(format!(
            "this user's processes can be sampled, {}; use sudo for more",
            if kernel {
                "also in the kernel"
            } else {
                "in user space"
            }
        )),
    }
}

fn kernel(loaded: bool) -> Verdict {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let config = fs::read_to_string(format!("/boot/config-{release}"));
    let supported = Vec::from_iter(KERNEL_SERIES.lines().last().unwrap_or("").split(' '));
    let series = Vec::from_iter(release.split(|c: char| !c.is_ascii_digit()).take(2)).join(".");
    if loaded {
        Good(format!("Linux {release}"))
    } else if !supported.contains(&&series[..]) {
        Bad(format!(
            "this is Linux {release}, and the driver needs {}",
            supported.join(" or ")
        ))
    } else if config.is_ok_and(|text| !text.lines().any(|line| line == "CONFIG_RUST=y")) {
        Bad(format!(
            "Linux {release} was built without Rust; boot one with CONFIG_RUST=y"
        ))
    } else {
        Good(format!("Linux {release}"))
    }
}

fn lockdown(loaded: bool) -> Verdict {
    if machine::is_locked_down("confidentiality") {
        Bad("the kernel forbids profiling; boot it without lockdown=confidentiality".into())
    } else if machine::is_locked_down("integrity") && !loaded {
        Limited("only signed modules load; sign oprofile.ko, or turn Secure Boot off".into())
    } else {
        Good("it does not stand in the way".into())
    }
}

fn mount(control: Option<&Control>) -> Verdict {
    match control {
        Some(control) => verdict(
            control.check_free(),
            &format!("oprofilefs is on {MOUNT_POINT}"),
        ),
        None => Limited(format!(
            "oprofilefs is not mounted; `oxprof record` does that itself, or run `sudo mount -m \
             -t oprofilefs nodev {MOUNT_POINT}`"
        )),
    }
}

fn offered(control: Option<&Control>) -> Verdict {
    let names: Vec<_> = offered_events(control).iter().map(|it| it.0).collect();
    match names.len() {
        1 => Limited(
            "only the timer; for counters, use real hardware or give the guest a PMU (`-cpu host` \
             with KVM)"
                .into(),
        ),
        _ => Good(names.join(", ")),
    }
}

fn libraries() -> Verdict {
    let names = ["liboxprof_arcs.so", "liboxprof_jvmti.so"];
    match names.into_iter().find_map(|name| library::find(name).err()) {
        Some(error) => Limited(format!("{error:#}")),
        None => Good(names.join(", ")),
    }
}

/// Checks whether debug files can be found for the distribution's binaries, by trying the C
/// library.
fn symbols() -> Verdict {
    let own = maps::own();
    let mut paths = maps::parse(&own).map(|mapping| mapping.path);
    let libc = paths
        .find(|path| path.contains_str("/libc.so"))
        .and_then(|path| {
            Some(File {
                path: path.into(),
                build_id: Elf::open(path.to_path().ok()?).ok()?.build_id().to_vec(),
                ..File::default()
            })
        });
    let Some(libc) = libc else {
        return Limited("there is no C library to judge by; install your debug packages".into());
    };
    if let Some((path, _)) = Search::default().find(&libc).dwarf() {
        Good(format!("the C library's are in {}", path.display()))
    } else if std::env::var("DEBUGINFOD_URLS").is_ok_and(|urls| !urls.trim().is_empty()) {
        Good("reports ask the servers in DEBUGINFOD_URLS for missing ones".into())
    } else {
        Limited(format!(
            "{} has no debug file, so its inner functions show as offsets; install libc6-dbg or \
             its like, or set DEBUGINFOD_URLS",
            libc.path
        ))
    }
}
