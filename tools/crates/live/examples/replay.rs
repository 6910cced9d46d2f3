// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the recorder on a raw stream instead of the driver, so that its cost can be profiled.
//!
//! `valgrind --tool=callgrind replay RAW OUTPUT` counts its instructions. Files are taken from
//! their paths without a check, so the names are good for nothing else.

use anyhow::{Context, Result};
use oxprof_live::{CookieFiles, Keeping, Pipeline, PipelineOptions, SamplingConfig, Store};
use oxprof_profile::Cookie;
use oxprof_stream::{Buffer, Record, each_record};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

#[derive(Default)]
struct Paths(HashMap<Cookie, String>);

impl CookieFiles for Paths {
    fn locate(&self, cookie: Cookie) -> io::Result<File> {
        File::open(self.0.get(&cookie).ok_or(ErrorKind::NotFound)?)
    }
}

/// Collects the path of each cookie. Leave this function out of the cost: in a real run the driver
/// opens the files.
#[inline(never)]
fn find_paths(raw: File) -> Result<Paths> {
    let mut paths = Paths::default();
    each_record(raw, |record| {
        if let Record::Cookie(cookie) = record {
            paths.0.insert(cookie.cookie, cookie.path.to_string());
        }
        Ok(())
    })?;
    Ok(paths)
}

fn main() -> Result<()> {
    let argument = |index| {
        std::env::args_os()
            .nth(index)
            .context("usage: replay RAW OUTPUT")
    };
    let paths = find_paths(File::open(argument(1)?)?)?;
    let (raw, mut store) = (
        File::open(argument(1)?)?,
        Store::create(argument(2)?.as_ref(), Keeping::All)?,
    );
    let (config, options) = (SamplingConfig::default(), PipelineOptions::default());
    let mut pipeline = Pipeline::new(Arc::new(paths), &config, options);
    let mut buffer = Buffer::default();
    while buffer.fill(&raw)? > 0 {
        pipeline.feed(&mut buffer, &mut store)?;
        pipeline.poll(&mut store)?;
        store.tidy(&mut pipeline)?;
    }
    let profile = pipeline.finish(&mut store)?;
    let (profile, bytes) = store.finish(profile)?;
    println!("{} samples in {bytes} bytes", profile.counts.recorded);
    Ok(())
}
